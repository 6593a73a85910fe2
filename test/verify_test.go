package test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
	"waybill/internal/reconcile"
	"waybill/test/harness"
)

func TestVerifyUnderLoad(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	harness.InitPgbench(t, source)
	source.Exec("CREATE TABLE quiet (id int PRIMARY KEY, v text); INSERT INTO quiet SELECT i, i FROM generate_series(1, 9) i")
	source.Exec("INSERT INTO pgbench_accounts VALUES (424242, 1, 0, '')")
	w := harness.Link(t, source.URL(), target.URL())
	w.Must("sync", "--once")
	w.Start("sync")
	load := harness.StartPgbench(t, source, 200)

	for range 20 {
		w.Must("verify", "--rows-only")
	}
	w.Must("verify")

	// This account is beyond the keys that the load updates.
	const damage = "UPDATE pgbench_accounts SET bid = 7 WHERE aid = 424242"
	target.Exec(damage)
	requireText(t, w.Expect(1, "verify").Stdout, "public.pgbench_accounts", "0 missing, 0 extra, 1 changed", "(aid)=(424242) in bid")

	target.Exec(`DELETE FROM quiet WHERE id = 1; UPDATE quiet SET v = 'mine' WHERE id = 2; INSERT INTO quiet VALUES (10, 'stray');
		INSERT INTO pgbench_history (delta) VALUES (0), (0);
		CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''fired''; END';
		CREATE TRIGGER refuse BEFORE INSERT OR UPDATE OR DELETE ON quiet FOR EACH ROW EXECUTE FUNCTION refuse()`)
	untouched := target.Value("SELECT xmin FROM quiet WHERE id = 3")
	w.Must("verify", "--repair")
	w.Must("verify")
	target.Expect("SELECT xmin FROM quiet WHERE id = 3", untouched)
	requireText(t, harness.Saved(t, w), `"v":"mine"`, `"v":"stray"`, `"delta":"0"`)

	harness.StopPgbench(source, load)
	w.Must("wait")
	pgtest.Equal(t, source, target)
}

func TestVerifyNamesEveryKindOfDifference(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(`CREATE TABLE item (id serial PRIMARY KEY, v int); INSERT INTO item (v) SELECT generate_series(1, 500);
		CREATE INDEX by_v ON item (v); CREATE TABLE typed (n int)`)
	w := harness.Link(t, source.URL(), target.URL())
	w.Must("sync", "--once")

	target.Exec("UPDATE pg_index SET indisready = false WHERE indexrelid = 'by_v'::regclass")
	target.Exec("WITH gone AS (DELETE FROM item WHERE id = 1 RETURNING *) INSERT INTO item SELECT * FROM gone")
	target.Exec("UPDATE pg_index SET indisready = true WHERE indexrelid = 'by_v'::regclass")
	w.Must("verify", "--rows-only")
	requireText(t, w.Expect(1, "verify").Stdout, "index public.by_v")

	target.Exec("UPDATE item SET v = -v WHERE id > 200; SELECT setval('item_id_seq', 5)")
	before := target.Contents()
	var output struct{ Links []reconcile.Report }
	result := w.Expect(1, "verify", "--json")
	pgtest.Must(t, json.Unmarshal([]byte(result.Stdout), &output))
	report := output.Links[0]
	if len(report.Tables) != 1 || report.Tables[0].Changed != 300 || len(report.Tables[0].Rows) >= 300 {
		t.Fatalf("want a true total and a bounded listing:\n%s", result.Stdout)
	}
	requireText(t, result.Stdout, "item_id_seq")
	pgtest.SameLines(t, before, target.Contents())

	w.Must("verify", "--repair")
	pgtest.Equal(t, source, target)
	target.Expect("SET LOCAL enable_seqscan = off; SELECT id FROM item WHERE v = 1", "1")
	target.Expect("SELECT last_value >= 500 FROM item_id_seq", "t")

	target.Exec("ALTER TABLE typed ALTER n TYPE int8")
	requireText(t, w.Expect(1, "verify").Stdout, "public.typed", "bigint")
}

func TestVerifyWithNoNodeAppliesNothing(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec("CREATE TABLE item (id int PRIMARY KEY)")
	w := harness.Link(t, source.URL(), target.URL())
	w.Must("sync", "--once")
	source.Exec("INSERT INTO item VALUES (1)")
	w.Expect(2, "verify")
	target.Expect("SELECT count(*) FROM item", "0")
	w.Must("sync", "--once")
	w.Must("verify")
}

// linkFile runs commands on one link, which has the given settings as well.
func linkFile(t *testing.T, from, to string, settings ...string) *harness.Waybill {
	return harness.Config(t, fmt.Sprintf("sites:\n  east: %s\n  west: %s\nlinks:\n  dr:\n    from: east\n    to: west\n    %s\n",
		from, to, strings.Join(settings, "\n    ")))
}

func awaitHealth(w *harness.Waybill, want health.Health) health.Status {
	return w.AwaitStatus(func(s health.Status) bool { return s.Health == want })
}

func TestBackgroundVerificationDecidesHealth(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec("CREATE TABLE item (id int PRIMARY KEY, v text); INSERT INTO item VALUES (1, 'one'), (2, 'two')")
	w := linkFile(t, source.URL(), target.URL(), "verify_every: 2s")
	node := w.Start("sync")
	awaitHealth(w, health.Healthy)

	target.Exec("UPDATE item SET v = 'mine' WHERE id = 1")
	requireText(t, awaitHealth(w, health.Diverged).Reason, "item")
	target.Expect("SELECT v FROM item WHERE id = 1", "mine")
	node.Stop()
	if got := w.Status().Health; got != health.Diverged {
		t.Fatalf("with no node, a known difference shows as %s", got)
	}

	w = linkFile(t, source.URL(), target.URL(), "verify_every: 2s", "auto_repair: true")
	w.Start("sync")
	target.Await("SELECT v FROM item WHERE id = 1", "one")
	awaitHealth(w, health.Healthy)
	requireText(t, harness.Saved(t, w), `"v":"mine"`)
}

func TestVerifyBetweenUnlinkedDatabases(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	const schema = "CREATE TABLE item (id int PRIMARY KEY, v text); INSERT INTO item SELECT i, i FROM generate_series(1, 50) i;"
	reader := func(db *pgtest.DB) string {
		role := "reader_" + db.Name
		db.Exec(schema + "CREATE ROLE " + role + " LOGIN; GRANT SELECT ON item TO " + role + "; REVOKE TEMP ON DATABASE " + db.Name + " FROM PUBLIC")
		return db.URLAs(role)
	}
	w := harness.Link(t, reader(source), reader(target))
	w.Must("verify")

	// The change arrives only after verify has seen the difference, and begun to watch its key.
	source.Exec("UPDATE item SET v = 'late' WHERE id = 7")
	holder := target.Session()
	holder.Exec("BEGIN; UPDATE item SET v = 'late' WHERE id = 7")
	scans := "SELECT seq_scan FROM pg_stat_user_tables WHERE relname = 'item'"
	before := target.Value(scans)
	verify := w.Start("verify", "--rows-only")
	target.Await("SELECT ("+scans+") >= "+before+" + 4", "t")
	holder.Exec("COMMIT")
	if result := verify.Wait(); result.Status != 0 {
		t.Fatalf("lag was taken for loss:\n%s", result.Output())
	}

	target.Exec("DELETE FROM item WHERE id = 9")
	requireText(t, w.Expect(1, "verify").Stdout, "missing (id)=(9)")

	target.Exec("INSERT INTO item VALUES (9, 9)")
	for _, db := range []*pgtest.DB{source, target} {
		db.Exec("CREATE TABLE secret (id int)")
		db.Expect("SELECT count(*) FROM pg_namespace WHERE nspname = 'waybill'", "0")
		db.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "0")
	}
	requireText(t, w.Expect(2, "verify").Stderr, "secret")
}
