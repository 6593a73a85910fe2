package test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
	"waybill/test/harness"
)

const (
	slotCount = "SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"

	// leftovers counts whatever Waybill can create in a database.
	leftovers = `SELECT (SELECT count(*) FROM pg_namespace WHERE nspname = 'waybill') + (SELECT count(*) FROM pg_publication)
		+ (SELECT count(*) FROM pg_event_trigger) + (SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'waybill%') + (` + slotCount + ")"

	items = "CREATE TABLE item (id int PRIMARY KEY, n int); INSERT INTO item SELECT i, 0 FROM generate_series(1, 100) i;"
)

// linked fills the source, and syncs it once.
func linked(t *testing.T, source, target *pgtest.DB, sql string) *harness.Waybill {
	t.Helper()
	source.Exec(sql)
	w := harness.Link(t, source.URL(), target.URL())
	w.Must("sync", "--once")
	return w
}

func TestCheckChangesNothing(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(items + "CREATE TABLE keyless (n int)")
	w := harness.Link(t, source.URL(), target.URL())
	requireText(t, w.Must("check").Stdout, "copy 2 tables", "public.keyless")
	source.Expect(leftovers, "0")
	source.Expect("SELECT relreplident FROM pg_class WHERE relname = 'keyless'", "d")
	target.Expect(leftovers, "0")

	w.Must("sync", "--once")
	requireText(t, w.Must("check").Stdout, "go on from where the link stands")
}

func TestTargetRowsAreRefusedByName(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(items + "CREATE TABLE note (id int PRIMARY KEY)")
	target.Exec(`CREATE TABLE item (id int PRIMARY KEY, n int); INSERT INTO item VALUES (1, 42);
		CREATE TABLE note (id int PRIMARY KEY); INSERT INTO note VALUES (7)`)
	before := target.Contents()
	w := harness.Link(t, source.URL(), target.URL())

	requireText(t, w.Expect(1, "check").Stdout, "public.item", "public.note")
	refused := w.Run("sync", "--once")
	if refused.Status <= 0 {
		t.Fatalf("sync exited %d", refused.Status)
	}
	requireText(t, refused.Stderr, "public.item", "public.note")
	pgtest.SameLines(t, before, target.Contents())
	source.Expect(leftovers, "0")

	target.Exec("TRUNCATE item, note")
	w.Must("sync", "--once")
	pgtest.Equal(t, source, target)
}

func TestTablePatterns(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(`CREATE SCHEMA sales; CREATE TABLE sales.orders (id serial PRIMARY KEY); CREATE TABLE sales.tmp_load (id int);
		CREATE TABLE private (id int); INSERT INTO sales.orders DEFAULT VALUES; INSERT INTO sales.tmp_load VALUES (1); INSERT INTO private VALUES (1)`)
	w := harness.Link(t, source.URL(), target.URL())
	sync := []string{"sync", "--once", "--table", "sales.*", "--exclude-table", "*.tmp_*"}
	w.Must(sync...)
	source.Exec(`INSERT INTO sales.orders DEFAULT VALUES; UPDATE private SET id = 2; UPDATE sales.tmp_load SET id = 2;
		CREATE TABLE sales.refunds AS SELECT 5 AS id; CREATE TABLE sales.tmp_more AS SELECT 1; CREATE TABLE secret AS SELECT 1`)
	w.Must(sync...)

	target.Expect("SELECT schemaname, tablename FROM pg_tables WHERE schemaname IN ('public', 'sales') ORDER BY 2", "sales|orders\nsales|refunds")
	target.Expect("SELECT id FROM sales.orders UNION ALL SELECT id FROM sales.refunds ORDER BY 1", "1\n2\n5")
	source.Expect("SELECT relreplident FROM pg_class WHERE relname IN ('private', 'tmp_load')", "d\nd")
	w.Must("verify") // the link remembers its patterns
}

func TestKeylessTablesStayUpdatable(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	w := linked(t, source, target, items+"CREATE TABLE old (n int); INSERT INTO old VALUES (1), (1), (2)")
	source.Exec("UPDATE old SET n = 3 WHERE n = 2; CREATE TABLE new (n int); INSERT INTO new VALUES (1), (1); UPDATE new SET n = 2")
	w.Must("sync", "--once")
	source.Exec("UPDATE new SET n = 3; ALTER TABLE item DROP CONSTRAINT item_pkey; UPDATE item SET n = 1; DELETE FROM item WHERE id = 1")
	w.Must("sync", "--once")
	pgtest.Equal(t, source, target)

	w.Must("drop")
	source.Exec("UPDATE old SET n = 4; DELETE FROM new; UPDATE item SET n = 2")
	source.Expect("SELECT relreplident FROM pg_class WHERE relname = 'old'", "d")
}

func TestSyncNamesTheTransactionThatItWaitsFor(t *testing.T) {
	t.Parallel()
	source, target := ownSource(t, pgtest.SourceInstall(t)), pgtest.Target(t)
	source.Exec(items)
	elsewhere := pgtest.NewDB(t, source.Server)
	pid := elsewhere.Value("BEGIN; SELECT pg_backend_pid() FROM pg_current_xact_id()")
	once := harness.Link(t, source.URL(), target.URL()).Start("sync", "--once")
	once.AwaitOutput("process " + pid + " in database " + elsewhere.Name + ", open for ")
	elsewhere.Exec("COMMIT")
	if result := once.Wait(); result.Status != 0 {
		t.Fatal(result.Output())
	}
	pgtest.Equal(t, source, target)
}

func TestTwoDatabasesInOneCluster(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Source(t)
	w := linked(t, source, target, items)
	w.Start("sync")
	source.Exec("UPDATE item SET n = id; CREATE TABLE later AS SELECT * FROM item")
	w.Must("wait")
	pgtest.Equal(t, source, target)
	w.Must("verify")
}

func TestPauseResumeAndWait(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(items)
	w := harness.Link(t, source.URL(), target.URL())
	early := w.Start("wait") // before there is a node, or even a link
	node := w.Start("sync")
	if result := early.Wait(); result.Status != 0 {
		t.Fatal(result.Output())
	}
	pgtest.Equal(t, source, target)

	w.Must("pause")
	source.Exec("UPDATE item SET n = 1")
	w.Expect(2, "wait", "--timeout", "1s")
	if status := w.AwaitState(health.Paused); status.Reason == "" {
		t.Error("a paused link gives no reason")
	}
	node.Kill()
	node = w.Start("sync")
	w.Expect(2, "wait", "--timeout", "1s")
	target.Expect("SELECT sum(n) FROM item", "0")

	w.Must("resume")
	w.Must("wait")
	pgtest.Equal(t, source, target)
	if result := node.Stop(); result.Status != 0 {
		t.Fatalf("after SIGTERM the node exited %d:\n%s", result.Status, result.Output())
	}

	source.Exec("UPDATE item SET n = 2")
	w.Expect(2, "wait", "--timeout", "500ms")
	target.Expect("SELECT sum(n) FROM item", "100")
}

func TestDropLeavesOnlyUsersRows(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	w := linked(t, source, target, items)
	for range 2 {
		w.Must("drop")
		source.Expect(leftovers, "0")
		target.Expect(leftovers, "0")
		pgtest.Equal(t, source, target)
	}
}

func TestDropWithOneSideGone(t *testing.T) {
	t.Parallel()
	for _, gone := range []string{"source", "target"} {
		t.Run(gone, func(t *testing.T) {
			t.Parallel()
			doomed, survivor := pgtest.NewDB(t, pgtest.NewServer(t, pgtest.SourceInstall(t))), pgtest.Source(t)
			source, target := doomed, survivor
			if gone == "target" {
				source, target = survivor, doomed
			}
			w := linked(t, source, target, items)
			pgtest.Must(t, doomed.Server.Crash())

			if status := w.Status(); status.Health != health.Unavailable || status.Reason == "" {
				t.Errorf("status is %+v", status)
			}
			w.Expect(2, "verify")
			w.Must("drop")
			survivor.Expect(leftovers, "0")
			survivor.Expect("SELECT count(*) FROM item", "100")
		})
	}
}

func TestRejectedChangeBlocksUntilMendedOrSkipped(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	w := linked(t, source, target, items)
	const restrict = "ALTER TABLE item ADD CONSTRAINT small CHECK (n < 100) NOT VALID"
	target.Exec(restrict)
	w.Start("sync")

	source.Exec("UPDATE item SET n = 500 WHERE id = 77")
	requireText(t, w.AwaitState(health.Blocked).Reason, "item", "77", "small")
	target.Exec("ALTER TABLE item DROP CONSTRAINT small")
	w.Must("wait")
	pgtest.Equal(t, source, target)

	target.Exec(restrict)
	source.Exec("UPDATE item SET n = 1 WHERE id = 1")
	source.Exec("UPDATE item SET n = 31337 WHERE id = 2")
	source.Exec("UPDATE item SET n = 3 WHERE id = 3")
	w.AwaitStatus(func(s health.Status) bool { return s.State == health.Blocked && strings.Contains(s.Reason, "(2)") })
	w.Must("skip")
	w.Must("wait")
	target.Expect("SELECT n FROM item WHERE id <= 3 ORDER BY id", "1\n0\n3")
	requireText(t, pgtest.SavedRows(t, filepath.Join(w.Dir, "waybill-data")), "31337")
	requireText(t, w.Expect(1, "verify").Stdout, "public.item")
}

func TestRunServesEveryLinkOfAFile(t *testing.T) {
	t.Parallel()
	a, b, c := pgtest.Source(t), pgtest.Source(t), pgtest.Target(t)
	a.Exec(items)
	w := harness.Config(t, fmt.Sprintf(`
listen: 127.0.0.1:0
sites: {a: %q, b: %q, c: "${C_URL}"}
links:
  near: {from: a, to: b}
  far: {from: a, to: c}
`, a.URL(), b.URL()))
	w.Env = []string{"C_URL=" + c.URL()}
	node := w.Start("run")
	w.Must("wait")
	a.Exec("UPDATE item SET n = id")
	w.Must("wait")
	pgtest.Equal(t, a, b)
	pgtest.Equal(t, a, c)
	if result := node.Stop(); result.Status != 0 {
		t.Fatalf("after SIGTERM the node exited %d:\n%s", result.Status, result.Output())
	}

	w.Must("drop", "near")
	a.Exec("DELETE FROM item WHERE id > 50; ALTER TABLE item ADD note text")
	w.Must("sync", "--once", "far")
	pgtest.Equal(t, a, c)
	a.Expect(slotCount, "1")
}

func TestCheckSaysThatALinkOfSomeTablesLeavesMessages(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	harness.Config(t, fmt.Sprintf(`
sites: {east: %q}
topics:
  reminders:
    site: east
    subscriptions: {mailer: {webhook: "http://127.0.0.1:1/never-due", secret: whsec_b25seSB0aGlzIHRlc3QgdXNlcyB0aGlzIGtleQ==}}
`, source.URL())).Must("topic", "setup")
	source.Exec("CREATE TABLE orders (id int PRIMARY KEY)")
	source.Exec("SELECT waybill.send('reminders', '{}', deliver_at => now() + interval '1 day') FROM generate_series(1, 3)")
	requireText(t, harness.Link(t, source.URL(), target.URL()).Must("check", "--table", "orders").Stdout, "reminders holds about 3 pending messages")
}
