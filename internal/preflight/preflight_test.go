package preflight_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"waybill/internal/localpg"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/preflight"
	"waybill/internal/schema"
	"waybill/internal/site"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func between(t *testing.T, from, to string) preflight.Input {
	t.Helper()
	source, err := pg.ParseEndpoint("source", from)
	pgtest.Must(t, err)
	target, err := pg.ParseEndpoint("target", to)
	pgtest.Must(t, err)
	return preflight.Input{From: site.Plain(source), To: site.Plain(target)}
}

func text(t *testing.T, report *preflight.Report) string {
	t.Helper()
	var out strings.Builder
	pgtest.Must(t, report.WriteText(&out))
	return out.String()
}

// find returns the one finding whose first line, "severity: shard: what", holds every word.
func find(t *testing.T, report *preflight.Report, words ...string) preflight.Finding {
	t.Helper()
	var found []preflight.Finding
next:
	for _, f := range report.Findings {
		for _, word := range words {
			if !strings.Contains(fmt.Sprintf("%s: %s", f.Severity, f), word) {
				continue next
			}
		}
		found = append(found, f)
	}
	if len(found) != 1 {
		t.Fatalf("%d findings with %q in:\n%s", len(found), words, text(t, report))
	}
	return found[0]
}

func requireReady(t *testing.T, in preflight.Input) *preflight.Report {
	t.Helper()
	report := preflight.Check(t.Context(), in)
	pgtest.Must(t, report.Err())
	return report
}

func TestCostsAreWarnings(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.NewDB(t, pgtest.Target(t).Server, "ENCODING 'LATIN1'")
	source.Exec(`CREATE TABLE keyed (id int PRIMARY KEY); CREATE TABLE keyless (a int); CREATE UNLOGGED TABLE scratch (a int);
		CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
		CREATE ROLE tenant; ALTER TABLE keyed OWNER TO tenant`)
	target.Exec("CREATE ROLE tenant; CREATE TABLE keyed (id int PRIMARY KEY); CREATE TABLE unrelated AS SELECT 1")
	in := between(t, source.URL(), target.URL())
	in.Selection = schema.Selection{Tables: []string{"public.*", "oders"}}

	report := requireReady(t, in)
	find(t, report, "warning: source", "REPLICA IDENTITY FULL", ": public.deferred, public.keyless")
	find(t, report, "warning: source", "unlogged", "public.scratch")
	find(t, report, "warning: source", "max_slot_wal_keep_size")
	find(t, report, "warning: source", `"oders" matches no table`)
	find(t, report, "warning: target", "LATIN1", "UTF8")
	if out := text(t, report); len(report.Findings) != 5 || !strings.Contains(out, "copy 4 tables") || !strings.Contains(out, "Ready to sync") {
		t.Error(out)
	}
}

func TestEveryObstacleComesInOneRunAndItsFixRemovesIt(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(`CREATE ROLE reader LOGIN; CREATE ROLE "Auditor"; CREATE ROLE bystander; CREATE EXTENSION pageinspect; CREATE EXTENSION hstore;
		CREATE SCHEMA "Odd ""one"""; CREATE TABLE "Odd ""one""".closed (id int PRIMARY KEY);
		CREATE TABLE patient (id int PRIMARY KEY); GRANT SELECT ON patient TO reader, "Auditor";
		ALTER TABLE patient ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
		CREATE TABLE left_out (id int); ALTER TABLE left_out OWNER TO bystander;
		CREATE TABLE taken (id int PRIMARY KEY)`)
	target.Exec(`CREATE ROLE writer LOGIN; CREATE TABLE taken AS SELECT 1 AS id; GRANT SELECT ON taken TO writer;
		REVOKE CREATE ON SCHEMA public FROM PUBLIC`)
	in := between(t, source.URLAs("reader"), target.URLAs("writer"))
	in.Selection = schema.Selection{Exclude: []string{"left_out"}}

	fix := func(db *pgtest.DB, f preflight.Finding) {
		_, sql, explained := strings.Cut(f.Fix, "run\n")
		if !explained {
			sql = f.Fix
		}
		db.Exec(sql)
	}
	report := preflight.Check(t.Context(), in)
	find(t, report, "warning: source", "event triggers")
	find(t, report, "warning: source", "drops a table", "replica identity")
	find(t, report, "warning: target", "session_replication_role")
	fix(source, find(t, report, "obstacle: source", "REPLICATION"))
	fix(source, find(t, report, "obstacle: source", "CREATE privilege"))
	fix(source, find(t, report, "obstacle: source", "row-level security", "public.patient"))
	fix(source, find(t, report, "obstacle: source", "to read", `"Odd ""one""".closed`))
	fix(source, find(t, report, "obstacle: source", "must own", "public.taken"))
	fix(target, find(t, report, "obstacle: target", "CREATE privilege"))
	fix(target, find(t, report, "obstacle: target", "missing here: Auditor, reader"))
	fix(target, find(t, report, "obstacle: target", "in schema public"))
	fix(target, find(t, report, "obstacle: target", "hold rows", "public.taken"))
	fix(target, find(t, report, "obstacle: target", "must own", "public.taken"))
	fix(target, find(t, report, "obstacle: target", "row-level security", "public.patient"))
	find(t, report, "obstacle: target", "may not create these extensions", ": pageinspect")
	fix(target, find(t, preflight.Check(t.Context(), in), "obstacle: target", "may not create these extensions", ": pageinspect"))

	report = requireReady(t, in)
	find(t, report, "warning: source", "event triggers")
	for _, db := range []*pgtest.DB{source, target} {
		db.Expect("SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'waybill%'", "0")
	}
	target.Expect("SELECT count(*) FROM pg_extension WHERE extname = 'hstore'", "0")
}

func TestServerSettings(t *testing.T) {
	t.Parallel()
	server := pgtest.NewServer(t, pgtest.SourceInstall(t), "wal_level=replica", "max_replication_slots=1", "max_wal_senders=0",
		"max_prepared_transactions=0", "max_slot_wal_keep_size=1GB")
	source, first, second := pgtest.NewDB(t, server), pgtest.NewDB(t, server), pgtest.Target(t)
	source.Exec("SELECT pg_create_physical_replication_slot('in_use')")
	in := between(t, source.URL(), first.URL())
	in.To.Shards, in.Atomic = append(in.To.Shards, second.Endpoint("second")), true

	report := preflight.Check(t.Context(), in)
	for _, setting := range []string{"wal_level", "max_replication_slots", "max_wal_senders", "max_prepared_transactions"} {
		if f := find(t, report, "obstacle", setting); !strings.Contains(f.Fix, "ALTER SYSTEM SET "+setting) {
			t.Errorf("the fix for %s is %q", setting, f.Fix)
		}
	}
	if len(report.Findings) != 4 {
		t.Error(text(t, report))
	}
}

func TestMoreTablesThanLocks(t *testing.T) {
	t.Parallel()
	source := pgtest.NewDB(t, pgtest.NewServer(t, pgtest.SourceInstall(t), "max_locks_per_transaction=10", "max_connections=10"))
	source.Exec("DO $$ BEGIN FOR i IN 1..101 LOOP EXECUTE format('CREATE TABLE t%s ()', i); COMMIT; END LOOP; END $$")
	find(t, requireReady(t, between(t, source.URL(), pgtest.Target(t).URL())), "warning: source", "locks 101 tables")
}

func TestWhatTheTargetsServerLacks(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	// Renaming in the catalog stands in for files that only the source's machine has.
	source.Exec(`CREATE EXTENSION hstore; UPDATE pg_extension SET extname = 'exotic' WHERE extname = 'hstore';
		CREATE COLLATION pg_catalog.klingon (locale = 'C'); CREATE TABLE t (a text COLLATE klingon PRIMARY KEY)`)
	report := preflight.Check(t.Context(), between(t, source.URL(), target.URL()))
	find(t, report, "obstacle: target", "extensions", "exotic")
	find(t, report, "obstacle: target", "collations", "klingon")
}

func TestLinkedTargetMayHoldRows(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	for _, db := range []*pgtest.DB{source, target} {
		for i := range 30 {
			db.Exec(fmt.Sprintf("CREATE TABLE t%02d (id int PRIMARY KEY); INSERT INTO t%02[1]d VALUES (1)", i))
		}
	}
	in := between(t, source.URL(), target.URL())
	find(t, preflight.Check(t.Context(), in), "obstacle: target", "public.t00", "and 5 more")
	in.Linked = true
	requireReady(t, in)
}

func TestOneDatabaseUnderTwoAddresses(t *testing.T) {
	t.Parallel()
	db := pgtest.Source(t)
	other := fmt.Sprintf("host=127.0.0.1 port=%d user=postgres dbname=%s", db.Server.Port, db.Name)
	find(t, preflight.Check(t.Context(), between(t, db.URL(), other)), "obstacle", "same database")
	requireReady(t, between(t, db.URL(), pgtest.Source(t).URL()))
}

func TestStandby(t *testing.T) {
	t.Parallel()
	standby, err := pgtest.NewServer(t, pgtest.SourceInstall(t)).Standby(t.Context())
	pgtest.Must(t, err)
	pgtest.Own(t, standby)
	find(t, preflight.Check(t.Context(), between(t, standby.URL("postgres"), pgtest.Target(t).URL())), "obstacle: source", "standby")
}

func TestUnreachableSideHidesNeitherTheOtherNorItsPassword(t *testing.T) {
	t.Parallel()
	port, err := localpg.FreePort()
	pgtest.Must(t, err)
	target := pgtest.Target(t)
	target.Exec("CREATE ROLE powerless LOGIN")
	report := preflight.Check(t.Context(), between(t, fmt.Sprintf("postgres://u:hunter2@127.0.0.1:%d/gone", port), target.URLAs("powerless")))
	find(t, report, "obstacle: source", "cannot connect")
	find(t, report, "obstacle: target", "CREATE privilege")
	encoded, err := json.Marshal(report)
	pgtest.Must(t, err)
	if all := string(encoded) + text(t, report) + report.Err().Error(); strings.Contains(all, "hunter2") {
		t.Error(all)
	}
}

func TestPoolerInTheWay(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	report := preflight.Check(t.Context(), between(t, pgtest.PgBouncer(t, source, "transaction"), pgtest.PgBouncer(t, target, "transaction")))
	find(t, report, "obstacle: source", "pooler")
	find(t, report, "obstacle: target", "pooler")

	report = preflight.Check(t.Context(), between(t, source.URL(), pgtest.PgBouncer(t, target, "session")))
	find(t, report, "warning: target", "pooler")
}

func TestARoleThatCouldMoveNoRangeIsNamed(t *testing.T) {
	t.Parallel()
	source, first, second := pgtest.Source(t), pgtest.Target(t), pgtest.Target(t)
	source.Exec("CREATE TABLE tenants (id int PRIMARY KEY)")
	role := "mover_" + second.Name
	second.Exec("CREATE ROLE " + role + " LOGIN; ALTER DATABASE " + second.Name + " OWNER TO " + role)
	ordinary, err := pg.ParseEndpoint("b", second.URLAs(role))
	pgtest.Must(t, err)
	in := preflight.Input{From: site.Plain(source.Endpoint("whole")), Thorough: true, To: site.Site{
		Name: "fleet", Shards: []pg.Endpoint{first.Endpoint("a"), ordinary},
		Placements: []site.Placement{{Name: "tenants", Tables: []pg.Name{{Schema: "public", Name: "tenants"}}, Hash: []string{"id"}}},
	}}
	find(t, preflight.Check(t.Context(), in), "warning: b", "no range can move")
}
