package test

import (
	"math/rand/v2"
	"path/filepath"
	"testing"
	"time"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

// auditBalances reads the target until the test ends. Every read that succeeds must show a state that the source once had.
func auditBalances(t *testing.T, target *pgtest.DB) {
	auditor, stop, reads := target.Session(), make(chan struct{}), make(chan int)
	go func() {
		n := 0
		for {
			if rows, err := auditor.TryQuery(harness.Balanced); err == nil { // the server may be down
				if n++; rows[0] != "t" {
					t.Error("the target's balances disagree")
				}
			}
			select {
			case <-stop:
				reads <- n
				return
			case <-time.After(100 * time.Millisecond):
			}
		}
	}()
	t.Cleanup(func() {
		if close(stop); <-reads == 0 {
			t.Error("the balances were never read")
		}
	})
}

// awaitProgress returns once the target has a transaction that it lacked before.
func awaitProgress(target *pgtest.DB) {
	target.Await("SELECT count(*) > "+target.Value("SELECT count(*) FROM pgbench_history")+" FROM pgbench_history", "t")
}

func bank(t *testing.T, source, target *pgtest.DB) *harness.Waybill {
	t.Helper()
	harness.InitPgbench(t, source)
	w := linked(t, source, target, "")
	auditBalances(t, target)
	return w
}

func TestKillsLoseAndDoubleNothing(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	w := bank(t, source, target)
	load := harness.StartPgbench(t, source, 200)
	random := rand.New(rand.NewPCG(1, 2))
	for kill := range 12 {
		node := w.Start("sync")
		if kill%2 == 1 { // or else it dies while it starts
			awaitProgress(target)
		}
		time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)
		if !node.Running() {
			t.Fatal("the node gave up")
		}
		node.Kill()
	}
	harness.StopPgbench(source, load)
	w.Must("sync", "--once")
	pgtest.Equal(t, source, target)
	if status := w.Status(); status.Recoveries != 0 || status.RowsDrifted != 0 {
		t.Errorf("the stream alone should have been enough: %+v", status)
	}
}

func TestServerCrashesLoseAndDoubleNothing(t *testing.T) {
	t.Parallel()
	source := pgtest.NewDB(t, pgtest.NewServer(t, pgtest.SourceInstall(t)))
	target := pgtest.NewDB(t, pgtest.NewServer(t, pgtest.TargetInstall(t)))
	w := bank(t, source, target)
	node := w.Start("sync")
	for _, db := range []*pgtest.DB{source, target, target, source} {
		load := harness.StartPgbench(t, source, 200)
		awaitProgress(target)
		pgtest.Must(t, db.Server.Crash())
		pgtest.Must(t, db.Server.Start(t.Context()))
		harness.StopPgbench(source, load)
	}
	w.Must("wait")
	pgtest.Equal(t, source, target)
	if !node.Running() {
		t.Fatal("the node gave up")
	}
}

func TestCutAndSlowConnections(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	direct := bank(t, source, target)
	var routes [2]*proxy.Proxy
	for i, db := range []*pgtest.DB{source, target} {
		var err error
		routes[i], err = proxy.New(db.Server.Port)
		pgtest.Must(t, err)
		t.Cleanup(routes[i].Close)
		routes[i].SetRoundTrip(20 * time.Millisecond)
	}
	w := harness.Link(t, routes[0].Via(source.URL()), routes[1].Via(target.URL()))
	w.Start("sync")
	load := harness.StartPgbench(t, source, 200)
	for _, route := range routes {
		awaitProgress(target)
		route.Cut()
		w.AwaitStatus(func(s health.Status) bool { return s.Health == health.Unavailable })
		route.Mend()
	}
	awaitProgress(target)
	harness.StopPgbench(source, load)
	direct.Must("wait")
	pgtest.Equal(t, source, target)
}

func TestCopyResumesAfterAKill(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	// Writing row 900 of "slow" waits for a lock, which only the target's gate holds.
	source.Exec(`CREATE FUNCTION pass(id int) RETURNS boolean LANGUAGE sql
			AS 'SELECT id <> 900 OR pg_catalog.pg_advisory_xact_lock_shared(900) IS NOT NULL';
		CREATE TABLE quick (id int PRIMARY KEY, n int) WITH (fillfactor = 10); -- too large to share a batch
		INSERT INTO quick SELECT i, 0 FROM generate_series(1, 20000) i;
		CREATE TABLE keyless AS SELECT i % 100 AS n FROM generate_series(1, 10000) i;
		CREATE TABLE slow (id int PRIMARY KEY CHECK (pass(id))); INSERT INTO slow SELECT generate_series(1, 1000)`)
	gate := target.Session()
	gate.Exec("SELECT pg_advisory_lock(900)")
	w := harness.Link(t, source.URL(), target.URL())
	node := w.Start("sync")
	target.Await("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 900 AND NOT granted", "1")
	target.Await("SELECT count(*) FROM quick", "20000")
	if status := w.Status(); status.State != health.Copying {
		t.Errorf("the state is %s", status.State)
	}
	const version = "SELECT xmin FROM quick WHERE id = 5000"
	copied := target.Value(version)
	node.Kill()

	source.Exec(`UPDATE quick SET n = 1 WHERE id <= 10; DELETE FROM quick WHERE id = 11; INSERT INTO quick VALUES (0, 0);
		DELETE FROM keyless WHERE n = 7; DELETE FROM slow WHERE id < 5; UPDATE slow SET id = -id WHERE id = 500`)
	gate.Exec("SELECT pg_advisory_unlock(900)")
	w.Must("sync", "--once")
	pgtest.Equal(t, source, target)
	target.Expect(version, copied)
	target.Expect("SELECT count(*) FROM pg_indexes WHERE schemaname = 'public'", "2")
}

func TestFirstCopyAndVerificationsUnderLoad(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	harness.InitPgbench(t, source)
	load := harness.StartPgbench(t, source, 200)
	w := harness.Link(t, source.URL(), target.URL())
	w.Start("sync")
	w.Must("wait")
	auditBalances(t, target)
	for range 20 {
		w.Must("verify", "--rows-only")
	}

	source.Exec("INSERT INTO pgbench_accounts VALUES (424242, 1, 0, 'intact')") // beyond the keys that pgbench updates
	w.Must("wait")
	target.Exec("UPDATE pgbench_accounts SET filler = 'damaged' WHERE aid = 424242")
	requireText(t, w.Expect(1, "verify").Stdout, "pgbench_accounts", "424242", "filler")
	if status := w.Status(); status.Health != health.Diverged {
		t.Errorf("after a difference, health is %s", status.Health)
	}
	w.Must("verify", "--repair")
	requireText(t, pgtest.SavedRows(t, filepath.Join(w.Dir, "waybill-data")), "damaged")
	w.AwaitStatus(func(s health.Status) bool { return s.Health == health.Healthy })

	if !load.Running() {
		t.Fatalf("the application failed:\n%s", load.Output())
	}
	harness.StopPgbench(source, load)
	w.Must("wait")
	pgtest.Equal(t, source, target)
}
