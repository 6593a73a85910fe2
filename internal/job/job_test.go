package job

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var sweep = Job{Name: "sweep"}

func newDatabase(t *testing.T) *pgtest.DB {
	t.Parallel()
	db := pgtest.Source(t)
	pgtest.Must(t, pg.Migrate(t.Context(), db.Connect()))
	db.Exec("CREATE TABLE swept (n int)")
	return db
}

// acquire returns a lease, and a channel that hears if it is lost.
func acquire(t *testing.T, db *pgtest.DB, owner string) (*Lease, <-chan error, error) {
	lost := make(chan error, 1)
	claim := Claim{Job: sweep, Shard: db.Endpoint("db"), Owner: owner, Lost: func(err error) { lost <- err }}
	lease, err := claim.Acquire(t.Context(), db.Connect())
	if err == nil {
		t.Cleanup(func() { lease.Release("stopped", "") })
	}
	return lease, lost, err
}

func insert(ctx context.Context, l *Lease) error {
	return l.Write(ctx, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, "INSERT INTO public.swept VALUES (1)")
		return err
	})
}

func TestALiveOwnerKeepsItsJobAndAFrozenOneLosesIt(t *testing.T) {
	db := newDatabase(t)
	first, _, err := acquire(t, db, "first")
	pgtest.Must(t, err)
	pgtest.Must(t, insert(t.Context(), first))
	if _, _, err := acquire(t, db, "second"); !errors.Is(err, ErrOwned) {
		t.Fatalf("a second claim got %v", err)
	}

	// It freezes inside a guarded transaction.
	writer := db.Session()
	writer.Exec("BEGIN; " + first.GuardSQL() + "; INSERT INTO swept VALUES (2)")
	enlisted := db.Connect()
	pgtest.Must(t, first.Enlist(t.Context(), enlisted))
	first.stopKeeper()
	conn := db.Connect()
	pgtest.Eventually(t, func() error { return sweep.Lock(t.Context(), conn) })
	second, err := Claim{Job: sweep, Shard: db.Endpoint("db"), Owner: "second"}.Begin(t.Context(), conn)
	pgtest.Must(t, err)
	defer second.Release("stopped", "")

	if err := insert(t.Context(), first); !Lost(err) || writer.Try("COMMIT") == nil {
		t.Errorf("the first owner could still write: %v", err)
	}
	if _, err := enlisted.Exec(t.Context(), "INSERT INTO public.swept VALUES (3)"); err == nil {
		t.Error("the first owner's other session could still write")
	}
	if err := first.Enlist(t.Context(), db.Connect()); !Lost(err) {
		t.Errorf("enlisting a further session: %v", err)
	}
	db.Expect("SELECT n FROM swept", "1")
	if status, err := sweep.Status(t.Context(), conn); err != nil || !status.Alive() || status.Owner != "second" {
		t.Errorf("status is %+v, %v", status, err)
	}
}

func TestAReleasedLeaseCountsAsLost(t *testing.T) {
	lease, _, err := acquire(t, newDatabase(t), "first")
	pgtest.Must(t, err)
	lease.Release(Stopped, "")
	if err := insert(t.Context(), lease); !Lost(err) {
		t.Errorf("a write after the release got %v", err)
	}
}

func TestAnInterruptedOwnerIsTold(t *testing.T) {
	db := newDatabase(t)
	_, lost, err := acquire(t, db, "first")
	pgtest.Must(t, err)
	db.Exec(sweep.InterruptSQL())
	if err := <-lost; !Lost(err) {
		t.Errorf("it was told %v", err)
	}
}

func TestRequestsAreAnsweredAndLapseWithTheirAskers(t *testing.T) {
	db := newDatabase(t)
	lease, _, err := acquire(t, db, "owner")
	pgtest.Must(t, err)
	const shout Kind[string, string] = "shout"
	arrived := make(chan struct{}, 2)
	lease.OnRequest(func() { arrived <- struct{}{} })

	conn, errBusy := db.Connect(), errors.New("busy")
	go func() { <-arrived; lease.Report("busy", "") }()
	_, err = shout.Ask(t.Context(), conn, sweep, "never mind", func(w Wait) error {
		if w.Owned && w.State == "busy" {
			return errBusy
		}
		return nil
	})
	if !errors.Is(err, errBusy) {
		t.Fatalf("the asker got %v", err)
	}
	pg.Close(conn)
	pgtest.Eventually(t, func() error {
		if pending := shout.Pending(lease); len(pending) > 0 {
			return fmt.Errorf("%q is still pending", pending[0].Question)
		}
		return nil
	})

	answered := make(chan error, 1)
	go func() {
		<-arrived
		asked := shout.Pending(lease)[0]
		answered <- asked.Answer(t.Context(), asked.Question+"!", nil)
	}()
	answer, err := shout.Ask(t.Context(), db.Connect(), sweep, "日本😀", func(Wait) error { return nil })
	if err := errors.Join(err, <-answered); err != nil || answer != "日本😀!" {
		t.Errorf("the answer is %q, %v", answer, err)
	}
}

func TestRunBacksOffAndForgetsFailuresOnceSettled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fail := func() error { return errors.New("down") }
		attempts := []func() error{
			fail, fail, fail, func() error { panic("boom") },
			func() error { time.Sleep(2 * time.Minute); return fail() },
			func() error { return ErrOwned }, func() error { return nil },
		}
		var limits []time.Duration
		var news []bool
		err := Run(t.Context(), Patiently, func(context.Context) error { return attempts[len(news)]() }, func(f Failure) error {
			limit := standByPoll
			for limit < f.Pause {
				limit *= 2
			}
			limits, news = append(limits, limit/time.Millisecond), append(news, f.New)
			return nil
		})
		if err != nil || !slices.Equal(limits, []time.Duration{1000, 2000, 4000, 8000, 1000, 500}) ||
			!slices.Equal(news, []bool{true, false, false, true, true, true}) {
			t.Errorf("paused for up to %d ms, with news %v, and ended with %v", limits, news, err)
		}
	})
}
