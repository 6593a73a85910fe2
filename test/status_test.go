package test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
	"waybill/internal/progress"
	"waybill/test/harness"
)

// awaitCheck waits for an exit status of status --check, and some words of its output.
func awaitCheck(t *testing.T, w *harness.Waybill, want int, words ...string) (output string) {
	t.Helper()
	pgtest.Eventually(t, func() error {
		time.Sleep(100 * time.Millisecond) // each look is a process
		result := w.Run("status", "--check")
		output = result.Output()
		for _, word := range words {
			if !strings.Contains(output, word) {
				return fmt.Errorf("no %q in: %s", word, output)
			}
		}
		if result.Status != want {
			return fmt.Errorf("it exited %d: %s", result.Status, output)
		}
		return nil
	})
	return output
}

func TestCheckCoversAFileAndShowsAMonitorNoRow(t *testing.T) {
	t.Parallel()
	const secret = "s3cret"
	var down atomic.Bool
	hook := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, _ *http.Request) {
		if down.Load() {
			http.Error(out, secret, http.StatusServiceUnavailable)
		}
	}))
	defer hook.Close()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(`CREATE TABLE a (id text PRIMARY KEY, n int); INSERT INTO a VALUES ('s3cret', 1);
		CREATE TABLE b AS TABLE a; CREATE TABLE c AS TABLE a; CREATE TABLE events (at timestamptz) PARTITION BY RANGE (at);
		CREATE TABLE events_0 PARTITION OF events FOR VALUES FROM ('2020-06-01 00:00Z') TO ('2020-06-02 00:00Z');
		INSERT INTO events VALUES ('2020-06-01 12:00Z'); CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)`)
	cold := filepath.Join(t.TempDir(), "cold")
	role := "monitor_of_" + source.Name
	for _, db := range []*pgtest.DB{source, target} {
		db.Exec("CREATE ROLE " + role + " LOGIN IN ROLE pg_monitor")
	}
	const file = `{listen: off, sites: {east: %q, west: %q}, links: {dr: {from: east, to: west}},
groups: {log: {catalog: stream, tables: [public.events],
  stages: [{name: hot, site: east, segment: 1d, ttl: 7d}, {name: cold, store: %q, segment: 30d}]}},
topics: {mail: {site: east, store: database, subscriptions: {mailer: {webhook: %q}}}}}`
	w := harness.Config(t, fmt.Sprintf(file, source.URL(), target.URL(), cold, hook.URL))
	monitor := harness.Config(t, fmt.Sprintf(file, source.URLAs(role), target.URLAs(role), cold, hook.URL))
	w.Must("lifecycle", "run")
	requireText(t, w.Expect(1, "status", "--check").Stdout, "Not healthy: link dr, topic mail")
	node := w.Start("run")
	awaitCheck(t, w, 0, "Healthy: 1 link, 1 group, 1 topic")
	if shown := awaitCheck(t, monitor, 0, "Healthy: 1 link, 1 group, 1 topic"); strings.Contains(shown, "follow") {
		t.Errorf("an unlogged table is no cause for a warning: %s", shown)
	}
	pgtest.Must(t, os.Rename(cold, cold+".lost"))
	awaitCheck(t, monitor, 1, "missing or damaged")
	pgtest.Must(t, os.Rename(cold+".lost", cold))
	pgtest.Eventually(t, func() error { // a heartbeat between the looks at the two sides makes the lag zero
		if result := w.Run("status", "--check", "--max-lag", "1ms"); result.Status != 1 || !strings.Contains(result.Stdout, "behind") {
			return fmt.Errorf("it exited %d: %s", result.Status, result.Output())
		}
		return nil
	})

	w.Must("pause")
	requireText(t, w.Expect(1, "status", "--check", "dr").Stdout, "paused")
	w.Must("resume")
	if reason := w.Status().Reason; strings.Contains(reason, "no node") {
		t.Errorf("with a node running: %s", reason)
	}

	target.Exec("ALTER TABLE waybill.topic_state ADD CONSTRAINT frozen CHECK (false) NOT VALID")
	down.Store(true)
	source.Exec("SELECT waybill.send('mail', '\"s3cret\"', now(), key => 's3cret')")
	awaitCheck(t, w, 1, "the standby of a topic is out of date", "frozen", "503")
	shown := awaitCheck(t, monitor, 1, "Not healthy: link dr, topic mail")
	target.Exec("ALTER TABLE waybill.topic_state DROP CONSTRAINT frozen")
	awaitHealth(w, health.Healthy)

	target.Exec("UPDATE a SET n = 2; DELETE FROM b; DELETE FROM c; ALTER TABLE a ADD extra int")
	w.Expect(1, "verify")
	requireText(t, w.Status().Reason, "public.a, public.b, public.c differ", "DROP COLUMN")
	requireText(t, w.Must("status").Stdout, "(id)=(s3cret)", "(limit 8.0 GiB)")
	target.Exec("ALTER TABLE a ADD CHECK (n < 9)")
	source.Exec("UPDATE a SET n = 10")
	requireText(t, monitor.AwaitState(health.Blocked).Reason, "public.a, public.b, public.c differ")
	shown += monitor.Expect(1, "status", "--check", "--json").Output() + monitor.Must("status").Output() +
		monitor.Must("topic", "status").Output() + monitor.Must("lifecycle", "status").Output()
	for _, db := range []*pgtest.DB{source, target} {
		for _, table := range db.Query("SELECT oid::regclass FROM pg_class WHERE relnamespace = 'waybill'::regnamespace AND " +
			"has_any_column_privilege('" + role + "', oid, 'SELECT') AND relkind IN ('r', 'p', 'v')") {
			shown += strings.Join(db.Query("TABLE "+table), "\n")
		}
	}
	if strings.Contains(shown, secret) {
		t.Errorf("a monitor sees a row's value in:\n%s", shown)
	}
	node.Stop()
}

func TestAFirstCopyShowsItsProgressAndASteadyError(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	const table = "CREATE TABLE item (v text, id int PRIMARY KEY);"
	source.Exec(table + "INSERT INTO item SELECT repeat('x', 100), 2 * i FROM generate_series(1, 20000) i; ANALYZE item")
	target.Exec(table + `CREATE FUNCTION picky(id int) RETURNS boolean LANGUAGE sql RETURN id <> 14;
		ALTER TABLE item ADD CONSTRAINT picky CHECK (picky(id))`)
	w := harness.Link(t, source.URL(), target.URL())
	w.Args = append(w.Args, "--ignore", "constraint:*", "--ignore", "function:*")
	node := w.Start("sync")
	requireText(t, w.AwaitState(health.Blocked).Reason, "public.item", "(id)=(14)", "picky", "mend that on target")
	for range 10 {
		if status := w.Status(); status.State != health.Blocked {
			t.Fatalf("between two attempts: %+v", status)
		}
	}
	node.Stop()

	target.Exec("ALTER TABLE item DROP CONSTRAINT picky")
	node = w.Start("sync", "--max-rows-per-second", "2000")
	p := w.AwaitStatus(func(s health.Status) bool { return s.Progress != nil && s.Progress.SecondsLeft != nil }).Progress
	if p.Activity != progress.Copying || p.TablesDone != 0 || p.TablesTotal != 1 || p.RowsDone == 0 || p.RowsTotal < 19000 {
		t.Errorf("progress is %+v", p)
	}
	node.Stop()

	verify := w.Start("verify")
	w.Start("sync")
	if result := verify.Wait(); result.Status != 0 {
		t.Errorf("a verify that started with the node: %s", result.Output())
	}
	awaitHealth(w, health.Healthy)
}

func TestStatusRecallsADivergedTargetThatIsAway(t *testing.T) {
	t.Parallel()
	server := pgtest.NewServer(t, pgtest.TargetInstall(t))
	source, target := pgtest.Source(t), pgtest.NewDB(t, server)
	source.Exec("CREATE TABLE a (id text PRIMARY KEY); INSERT INTO a VALUES ('s3cret'), ('other')")
	w := harness.Link(t, source.URL(), target.URL())
	w.Must("sync", "--once")
	target.Exec("DELETE FROM a WHERE id = 's3cret'")
	w.Expect(1, "verify")
	pgtest.Must(t, server.Stop())
	if s := w.Status(); s.Health != health.Diverged || s.KnownAt == nil || s.RowsApplied != 2 || s.LagSeconds != nil || s.Lanes[0].Available {
		t.Errorf("status is %+v", s)
	}
	requireText(t, w.Must("status").Stdout, "as of", "it differed from its source in public.a", "1 missing")
	source.Expect("SELECT count(*) FROM waybill.reader WHERE memo::text ~ 's3cret'", "0")

	t.Log("a clean verification takes the difference back")
	pgtest.Must(t, server.Start(t.Context()))
	target.Session().Exec("INSERT INTO a VALUES ('s3cret')")
	w.Must("verify")
	pgtest.Must(t, server.Stop())
	if s := w.Status(); s.Health != health.Unavailable || s.KnownAt == nil {
		t.Errorf("status is %+v", s)
	}

	t.Log("a memo as its first version has it")
	source.Exec(`UPDATE waybill.reader SET memo = '{"version": 1, "read_at": "2026-12-31T12:00:00Z", "diverged": false,
		"totals": {"rows_applied": 7}, "safe_time": "2026-12-31T11:59:59Z", "verified_at": null, "history_seconds": 0, "history_bytes": 0,
		"lanes": [{"from": "source", "to": "target", "cursor": "0/10", "rows_applied": 7, "last_ship_time": null, "verified_at": null, "differences": null}]}'`)
	if s := w.Status(); s.Health != health.Unavailable || s.RowsApplied != 7 || s.SafeTime == nil || s.Lanes[0].Cursor != 16 {
		t.Errorf("status is %+v", s)
	}
}
