package link

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/fault"
	"waybill/internal/link/handover"
	"waybill/internal/link/health"
	"waybill/internal/pgtest"
)

// application is a session that, unlike pgtest's, cannot be taken for one of Waybill's.
func application(t *testing.T, db *pgtest.DB) (exec func(sql string), name string) {
	conn, err := pgconn.Connect(t.Context(), db.URL())
	pgtest.Must(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) }) // the database may have gone first
	return func(sql string) { pgtest.Must(t, conn.Exec(t.Context(), sql).Close()) }, fmt.Sprintf("process %d ", conn.PID())
}

// hooks returns options whose hooks add their names to a list.
func hooks(called *[]string) handover.Options {
	hook := func(name string) handover.Hook {
		return func(context.Context, handover.Pause) error {
			*called = append(*called, name)
			return nil
		}
	}
	return handover.Options{BeforeFence: hook("pause"), AfterOpen: hook("open"), OnAbort: hook("abort")}
}

func TestLinksSwitchTogetherOrNotAtAll(t *testing.T) {
	a := newPair(t, ledgerSchema)
	b := pairOf(t, pgtest.Source(t), pgtest.Target(t), ledgerSchema)
	a.spec.Name, b.spec.Name = "a", "b"
	for _, p := range []*pair{a, b} {
		startNode(t, p.spec)
	}
	var called []string
	options := hooks(&called)
	attempt := func(ctx context.Context, wantHooks string, wantFenced bool) error {
		t.Helper()
		called = nil
		_, err := handover.Switchover(ctx, options, a.spec, b.spec)
		if got := strings.Join(called, " "); got != wantHooks || fenced(a.source) != wantFenced || fenced(b.source) != wantFenced {
			t.Fatalf("after %v: hooks %q; fenced: %v and %v", err, got, fenced(a.source), fenced(b.source))
		}
		return err
	}
	a.wait()
	b.wait()

	t.Log("another tool's slot is a finding, in a dry run and in a real one")
	b.source.Exec("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')")
	for _, options.DryRun = range []bool{true, false} {
		if err := attempt(patient(t), "", false); !errors.Is(err, handover.ErrFindings) {
			t.Fatal(err)
		}
	}
	b.source.Exec("SELECT pg_drop_replication_slot('debezium')")

	t.Log("one link cannot drain in time")
	exec, session := application(t, b.target)
	logged := a.source.Value("SELECT coalesce(array_agg(id), '{}') FROM waybill.ddl_log") // the node may prune them
	options.Timeout = 5 * time.Second
	stall := after(t, "prepared", func() error {
		exec("BEGIN; LOCK audit")
		return b.source.Try(addEntry)
	})
	failsWith(t, attempt(stall, "pause abort", false), session)
	exec("COMMIT")
	a.source.Expect("SELECT event FROM waybill.ddl_log WHERE id <> ALL ('"+logged+"')", "") // the fence's triggers are no change of schema
	options.Timeout = 0

	t.Log("a kill just after the decision, which only the first link has")
	a.wait()
	b.wait()
	if err := attempt(killedAt(t, "decided"), "pause", true); !errors.Is(err, fault.ErrKilled) {
		t.Fatal(err)
	}
	failing := after(t, "caught up", func() error { return errors.New("no luck") })
	failsWith(t, attempt(failing, "", true), "decided but not finished")
	options.Back = true
	failsWith(t, attempt(patient(t), "", true), "cut short")
	options.Back = false
	pgtest.Must(t, attempt(patient(t), "open", true))
	if status := health.Of(t.Context(), b.spec); status.SafeTime == nil || status.From != "target" {
		t.Errorf("status is %s", asJSON(status))
	}
	pgtest.Must(t, attempt(patient(t), "", true))
	for _, p := range []*pair{a.turn(), b.turn()} {
		p.source.Exec(addEntry)
		p.wait()
	}
}

func TestSwitchoverNoticesWhatGetsPastTheFence(t *testing.T) {
	p := newPair(t, ledgerSchema)
	p.spec.Name = "dr"
	stop := startNode(t, p.spec)
	p.wait()
	oneWay := handover.Options{OneWay: true}
	for sql, want := range map[string]string{
		"SET LOCAL session_replication_role = replica; COMMENT ON TABLE entry IS 'late'": "schema",
		"SELECT lo_unlink(lo_create(0)), lo_create(0)":                                   "large object",
		"SET LOCAL session_replication_role = replica; " + addEntry:                      "replica mode",
	} {
		_, err := handover.Switchover(after(t, "noted", func() error { return p.source.Try(sql) }), oneWay, p.spec)
		failsWith(t, err, want)
		p.source.Exec("SELECT lo_unlink(oid) FROM pg_largeobject_metadata; " + addEntry)
		p.wait()
	}

	t.Log("a write into a large object changes no catalog that every role can read")
	p.source.Exec("SELECT lo_from_bytea(4242, 'early')")
	late := after(t, "noted", func() error { return p.source.Try("SELECT lo_put(4242, 0, 'later')") })
	_, err := handover.Switchover(late, oneWay, p.spec)
	failsWith(t, err, "a write to a large object")

	t.Log("--back undoes a switchover that was killed before its decision")
	if _, err := handover.Switchover(killedAt(t, "fenced"), oneWay, p.spec); !errors.Is(err, fault.ErrKilled) {
		t.Fatal(err)
	}
	_, err = handover.Switchover(patient(t), handover.Options{Back: true}, p.spec)
	pgtest.Must(t, err)
	p.source.Exec(addEntry)

	t.Log("one way leaves no slot on either side")
	_, err = handover.Switchover(patient(t), oneWay, p.spec)
	pgtest.Must(t, err)
	pgtest.Equal(t, p.source, p.target)
	p.target.Expect("SELECT encode(lo_get(4242), 'escape')", "later")
	for _, db := range []*pgtest.DB{p.source, p.target} {
		db.Await("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "0")
	}
	if !fenced(p.source) {
		t.Fatal("the old source takes writes")
	}
	failsWith(t, p.turn().trySwitch(patient(t)), "one-way")
	stop()
	p.dropLeavesNothing()
}

func TestASwitchoverComparesRowsThatNoVerificationVouchesFor(t *testing.T) {
	p := newPair(t, ledgerSchema+"; CREATE TABLE scratch ()")
	p.spec.ExcludeTables = []string{"public.scratch"}
	p.source.Exec("DROP TRIGGER record ON entry")
	pgtest.Must(t, Once(patient(t), p.spec))
	p.target.Exec("DELETE FROM entry WHERE id = 7")
	result, err := handover.Switchover(patient(t), handover.Options{DryRun: true}, p.spec)
	pgtest.Must(t, err)
	if told := asJSON(result); !strings.Contains(told, "will compare them first") || !strings.Contains(told, "public.scratch") {
		t.Errorf("the dry run says %s", told)
	}
	failsWith(t, p.trySwitch(patient(t)), "diverged")
	p.source.Exec(addEntry)
}

func TestTheTargetTakesNoWriteThatWouldMissTheWayBack(t *testing.T) {
	p := newPair(t, ledgerSchema)
	p.spec.Name = "dr"
	p.once()
	failsWith(t, p.trySwitch(after(t, "drained", func() error { return errors.New("no luck") })), "no luck")
	if fenced(p.source) || fenced(p.target) {
		t.Fatal("a switchover that was called off has left a fence up")
	}
	p.once()
	pgtest.Must(t, p.trySwitch(fault.With(patient(t), func(step string) error {
		if step == "fenced" || step == "confirmed" || step == "stopped" {
			_ = p.target.Try(addEntry) // as a client would that the source has refused
		}
		return nil
	})))
	p.turn().follows()
}
