package link

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"waybill/internal/fault"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pgtest"
	"waybill/internal/reconcile"
	"waybill/internal/task"
)

const (
	tickTable = "CREATE TABLE tick (n serial PRIMARY KEY);"
	bigTable  = "CREATE TABLE big AS SELECT g AS id, repeat('x', 900) AS pad FROM generate_series(1, 6000) g; ALTER TABLE big ADD PRIMARY KEY (id);"
)

// whileLoading returns a context in which the first load of a large table meets a write, and lasts until the stream has shipped a tick.
func (p *pair) whileLoading(write string) context.Context {
	var met bool
	p.t.Cleanup(func() {
		if !met {
			p.t.Error("the table was loaded with the lane held")
		}
	})
	return after(p.t, "preloaded", func() error {
		if !met {
			met = true
			p.source.Exec(write)
			p.target.Await("SELECT max(n) FROM tick", p.source.Value("INSERT INTO tick DEFAULT VALUES RETURNING n"))
		}
		return nil
	})
}

func TestOtherTablesStreamWhileALargeOneIsLoaded(t *testing.T) {
	t.Parallel()
	for name, write := range map[string]string{
		"changes are replayed": "UPDATE big SET pad = 'late' WHERE id = 1; DELETE FROM big WHERE id = 2; UPDATE big SET id = 2 WHERE id = 3",
		"too many to keep":     "UPDATE big SET pad = repeat(id::text, 2000); DELETE FROM big WHERE id = 2",
		"truncated":            "UPDATE big SET pad = 'late' WHERE id = 1; TRUNCATE big; INSERT INTO big VALUES (7, 'after')",
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t, tickTable)
			p.once()
			p.source.Exec(bigTable)
			pgtest.Must(t, Once(p.whileLoading(write), p.spec))
			pgtest.Equal(t, p.source, p.target)
		})
	}
}

// repairWith repairs through a node that runs in ctx, and gives up if that ends.
func (p *pair) repairWith(ctx context.Context) (*reconcile.Report, error) {
	ctx, stop := context.WithCancel(ctx)
	node := make(chan error)
	go func() { node <- Run(ctx, p.spec) }()
	defer func() { stop(); <-node }()
	pgtest.Must(p.t, Wait(ctx, p.spec))
	return verify.Run(ctx, p.spec, state.VerifyOptions{Repair: true})
}

func TestOtherTablesStreamWhileALargeOneIsRepaired(t *testing.T) {
	p := newPair(t, tickTable+bigTable)
	p.once()
	p.target.Exec("UPDATE big SET pad = 'mine' WHERE id > 5000")
	report, err := p.repairWith(p.whileLoading("UPDATE big SET pad = 'late' WHERE id IN (1, 6000)"))
	if want := (reconcile.Outcome{Updated: 1000, Saved: 1000}); err != nil || !report.Equal() || report.Repaired != want {
		t.Fatalf("got %s, error %v", asJSON(report), err)
	}
	pgtest.Equal(t, p.source, p.target)

	t.Log("a repair that could save nothing leaves the table streaming")
	p.target.Exec("UPDATE big SET pad = 'mine' WHERE id > 5000")
	dataDir := p.spec.DataDir
	p.spec.DataDir = os.DevNull
	_, err = p.repairWith(patient(t))
	failsWith(t, err, os.DevNull)
	p.target.Expect("SELECT drift, stale FROM waybill.lane WHERE drift <> 'null' OR cardinality(stale) > 0", "")
	p.spec.DataDir = dataDir

	t.Log("a repair that is cut short still saves what it overwrites")
	p.target.Exec("UPDATE big SET pad = 'mine too' WHERE id > 5000")
	ctx, kill := context.WithCancelCause(patient(t))
	_, err = p.repairWith(fault.With(ctx, func(step string) error {
		if step == "preloading" {
			kill(fault.ErrKilled)
		}
		return nil
	}))
	if !errors.Is(context.Cause(ctx), fault.ErrKilled) {
		t.Fatal(err)
	}
	p.once()
	if saved := pgtest.SavedRows(t, p.spec.DataDir); strings.Count(saved, `"mine"`) != 1000 || strings.Count(saved, `"mine too"`) != 1000 {
		t.Errorf("saved %d rows", strings.Count(saved, "\n"))
	}
}

func TestOtherTablesStreamWhileALargeOneIsResynced(t *testing.T) {
	p := newPair(t, tickTable+bigTable)
	p.once()
	p.target.Exec("UPDATE big SET pad = 'mine' WHERE id > 5000")
	outcome, err := Resync(p.whileLoading("UPDATE big SET pad = 'late' WHERE id IN (1, 6000)"), p.spec, state.ResyncOptions{Tables: []string{"big"}})
	if want := (reconcile.Outcome{Updated: 1000, Saved: 1000}); err != nil || outcome != want {
		t.Fatalf("got %+v, error %v", outcome, err)
	}
	pgtest.Equal(t, p.source, p.target)
	p.target.Expect("SELECT rows_recovered FROM waybill.lane", "1000")
}

func TestALargeRepairThatTheTargetRefusesStaysBlockedUntilThatIsMended(t *testing.T) {
	p := newPair(t, tickTable+bigTable)
	p.once()
	p.target.Exec("UPDATE big SET pad = 'mine' WHERE id > 5000; ALTER TABLE big ADD CONSTRAINT picky CHECK (id < 6000 OR pad = 'mine')")
	var refused atomic.Bool // the node tries too, so a count of tries would not tell which was the repair's
	var meanwhile health.Status
	ctx, stop := context.WithCancel(fault.With(patient(t), func(step string) error {
		if step == "preloading" && refused.CompareAndSwap(true, false) {
			for range 2 { // so that status has a report that was made during this try
				p.target.Await("SELECT max(seen_at) > '"+p.target.Value("SELECT now()")+"' FROM waybill.job_status", "t")
			}
			meanwhile = health.Of(t.Context(), p.spec)
			p.target.Exec("ALTER TABLE big DROP CONSTRAINT picky")
		}
		return nil
	}))
	node := task.Go(func() error { return Run(ctx, p.spec) })
	defer func() { stop(); <-node.Done() }()
	pgtest.Must(t, Wait(ctx, p.spec))
	_, err := verify.Run(ctx, p.spec, state.VerifyOptions{Repair: true})
	failsWith(t, err, "picky")
	refused.Store(true)
	pgtest.Eventually(t, func() error { return Wait(ctx, p.spec) })
	pgtest.Equal(t, p.source, p.target)
	stop()
	if <-node.Done(); meanwhile.State != health.Blocked {
		t.Errorf("during a later try, status was %s", asJSON(meanwhile))
	}
}

func TestOtherTablesStreamWhileAHugeOneGetsAMissingRow(t *testing.T) {
	// 256 MiB of pages that are nearly empty.
	p := newPair(t, tickTable+`CREATE TABLE big (id int PRIMARY KEY, pad text) WITH (fillfactor = 10); ALTER TABLE big ALTER pad SET STORAGE PLAIN;
		INSERT INTO big SELECT g, repeat('x', 500) FROM generate_series(1, 33000) g`)
	p.once()
	p.target.Exec("DELETE FROM big WHERE id = 7; UPDATE big SET pad = 'mine' WHERE id = 9")
	p.source.Exec("UPDATE big SET pad = 'changed' WHERE id = 7")
	pgtest.Must(t, Once(p.whileLoading("UPDATE big SET pad = 'late' WHERE id = 8"), p.spec))
	p.target.Expect("SELECT string_agg(pad, ' ' ORDER BY id) FROM big WHERE id IN (7, 8, 9)", "changed late mine") // only a repair overwrites the last
}
