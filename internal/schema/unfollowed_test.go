package schema

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/localpg"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

// requireNamed wants a difference for each entry, and nothing else. It leaves the lane ignoring them.
func (l *lane) requireNamed(entries ...string) {
	l.t.Helper()
	differences, _ := l.compare()
	for _, text := range entries {
		entry, err := pg.ParseIgnore(text)
		pgtest.Must(l.t, err)
		requireContains(l.t, differences, entry.Hint())
		l.options.Selection.Ignore = append(l.options.Selection.Ignore, entry)
	}
	l.requireNoFinding()
}

// requireNewFingerprint runs a statement on the source.
func (l *lane) requireNewFingerprint(sql string) {
	l.t.Helper()
	before, err := Fingerprint(l.ctx, l.from)
	pgtest.Must(l.t, err)
	l.source.Exec(sql)
	if now, err := Fingerprint(l.ctx, l.from); err != nil || now == before {
		l.t.Errorf("%s left the fingerprint as it was; error %v", sql, err)
	}
}

func TestWhatJoinsAnExtensionIsKeptAndNamed(t *testing.T) {
	// The target has a later release of citext, and the same of tcn.
	l := started(t, `CREATE EXTENSION citext VERSION '1.4'; CREATE EXTENSION tcn;
		CREATE FUNCTION early() RETURNS int LANGUAGE sql RETURN 1; ALTER EXTENSION citext ADD FUNCTION early();
		CREATE FUNCTION g() RETURNS int LANGUAGE sql RETURN 1; CREATE FUNCTION "user"() RETURNS int LANGUAGE sql RETURN 1;
		CREATE TYPE mood AS ENUM ('a'); CREATE TYPE pair AS (a int); CREATE VIEW v AS SELECT 1 AS n; CREATE SEQUENCE s;
		CREATE COLLATION plain FROM "C"; CREATE TEXT SEARCH CONFIGURATION words (COPY = simple)`)
	before := l.target.Value("SELECT 'g'::regproc::oid")
	const present = `SELECT to_regproc('g'), to_regproc('"user"'), to_regtype('mood'), to_regtype('pair'), to_regclass('v'), to_regclass('s'),
		to_regcollation('plain'), (SELECT cfgname FROM pg_ts_config WHERE cfgname = 'words')`
	each := func(verb string) (sql string) {
		for _, object := range []string{"FUNCTION g()", "TYPE mood", "TYPE pair", "VIEW v", "SEQUENCE s", "COLLATION plain", "TEXT SEARCH CONFIGURATION words"} {
			sql += "ALTER EXTENSION citext " + verb + " " + object + ";"
		}
		return sql
	}
	fingerprint, err := Fingerprint(l.ctx, l.from)
	pgtest.Must(t, err)
	l.apply("ALTER EXTENSION citext ADD FUNCTION g()")
	if now, err := Fingerprint(l.ctx, l.from); err != nil || now == fingerprint {
		t.Errorf("the fingerprint is as before; error %v", err)
	}
	l.converge("ALTER EXTENSION citext DROP FUNCTION g()", each("ADD"), "CREATE OR REPLACE FUNCTION g() RETURNS int LANGUAGE sql RETURN 2")
	l.target.Expect(present, l.source.Value(present))
	l.source.Exec(`ALTER EXTENSION tcn ADD FUNCTION "user"()`)
	_, err = l.mirror.Rebase(l.ctx, l.catalog())
	pgtest.Must(t, err)
	l.target.Expect(present, l.source.Value(present))
	if l.alarm() == "" {
		t.Error("the link would be healthy")
	}
	l.target.Exec("ALTER EXTENSION citext ADD FUNCTION g()") // which does not make the two alike
	l.requireNamed("function:public.early", "function:public.g", "function:public.user", "type:public.mood", "type:public.pair", "view:public.v",
		"sequence:public.s", "collation:public.plain", "object:text search configuration public.words")

	t.Log("out of the extension, they are carried")
	l.options.Selection.Ignore = nil
	l.target.Exec("ALTER EXTENSION citext DROP FUNCTION g()")
	l.converge(each("DROP"), `ALTER EXTENSION citext DROP FUNCTION early(); ALTER EXTENSION tcn DROP FUNCTION "user"()`)
	l.target.Expect("SELECT early(), g(), 'g'::regproc::oid", "1|2|"+before)
	l.requireNoFinding()
	if problems := l.notFollowed(); problems != "" {
		t.Fatal(problems)
	}
}

func TestWhatPgUpgradeRestoredIsNamedOnlyIfTheSameReleaseLacksIt(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	l.source.Exec("CREATE EXTENSION pg_stat_statements VERSION '1.4'; CREATE EXTENSION tcn; CREATE EXTENSION hstore")
	// As after pg_upgrade, each object is made by one command and added by the next. Later releases lack
	// pg_stat_statements_reset(), and later servers have another name for hstore's cast to json.
	l.source.Exec(`CREATE FUNCTION mine() RETURNS int LANGUAGE sql RETURN 1;
		UPDATE pg_depend SET objsubid = objsubid WHERE deptype <> 'e' AND objid >= 16384;
		UPDATE pg_depend SET objsubid = objsubid WHERE deptype = 'e' AND objid >= 16384; ALTER EXTENSION tcn ADD FUNCTION mine`)
	l.start()
	l.target.Expect("SELECT to_regprocedure('pg_stat_statements_reset()'), to_regproc('mine')", "NULL|NULL")
	if problems := l.notFollowed(); strings.Contains(problems, "pg_stat_statements") || !strings.Contains(problems, "mine") {
		t.Errorf("not followed: %s", problems)
	}
	l.requireNamed("function:public.mine")
}

func TestChangesToWhatIsBuiltInAreNamed(t *testing.T) {
	l := started(t, "CREATE TABLE moved AS SELECT 1 AS n")
	const mapping = "ALTER TEXT SEARCH CONFIGURATION english ALTER MAPPING FOR asciiword WITH simple"
	for _, sql := range []string{
		mapping, "ALTER TEXT SEARCH CONFIGURATION russian DROP MAPPING FOR url", "ALTER TEXT SEARCH DICTIONARY german_stem (stopwords)",
		"CREATE FUNCTION pg_catalog.nvl(int, int) RETURNS int LANGUAGE sql AS 'SELECT coalesce($1, $2)'",
		"CREATE DOMAIN pg_catalog.number AS numeric", "ALTER TABLE moved SET SCHEMA information_schema",
		"CREATE OPERATOR pg_catalog.=== (function = int4eq, leftarg = int, rightarg = int)",
	} {
		l.requireNewFingerprint(sql)
	}
	l.converge()
	l.target.Expect("TABLE moved", "1")
	requireContains(t, l.notFollowed(), "pg_catalog.english", "pg_catalog.nvl")

	l.target.Exec(mapping + "; DROP TABLE moved; CREATE FUNCTION pg_catalog.nvl(int, int) RETURNS int LANGUAGE sql AS 'SELECT $1'")
	l.requireNamed("object:text search configuration pg_catalog.russian", "object:text search dictionary pg_catalog.german_stem",
		"function:pg_catalog.nvl", "type:pg_catalog.number", "table:information_schema.moved",
		"object:operator pg_catalog.===(integer,integer)")
}

func TestWhatInitdbAndScriptsMakeIsNotNamed(t *testing.T) {
	for _, install := range localpg.Find(t.Context(), "initdb") {
		role := "target"
		if install.Major == pgtest.SourceInstall(t).Major {
			role = "source"
		}
		db := pgtest.NewDB(t, pgtest.Shared(t, role, install))
		here := "ARRAY(SELECT oid FROM pg_database WHERE datname = current_database())"
		db.Exec("CREATE EXTENSION citext; CREATE EXTENSION pg_stat_statements VERSION '1.4'; CREATE EXTENSION seg; CREATE EXTENSION postgres_fdw")
		db.Exec("ALTER EXTENSION pg_stat_statements UPDATE")
		for _, description := range db.Query(strings.ReplaceAll(describeSQL["statements"], "$1", here)) {
			isMember := strings.Contains(description, " of extension ")
			if strings.Contains(description, "surely") || !isMember && strings.Contains(description, "by_hand,t,meant,NULL") {
				t.Errorf("PostgreSQL %d has %s", install.Major, description)
			}
		}
	}
}

func TestANameLikeWaybillsHidesNothing(t *testing.T) {
	l := started(t, `CREATE TABLE t (id int PRIMARY KEY); CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
		CREATE TRIGGER waybill_number BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION f();
		CREATE FUNCTION e() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
		CREATE EVENT TRIGGER waybill_watch ON table_rewrite EXECUTE FUNCTION e();
		CREATE FOREIGN DATA WRAPPER far; CREATE SERVER waybill_depot FOREIGN DATA WRAPPER far;
		CREATE PUBLICATION waybill_events; CREATE PUBLICATION waybill_publications FOR TABLE t`)
	l.apply("CREATE TRIGGER waybill_stamp BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION f()",
		`CREATE FUNCTION waybill.fence() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
		CREATE TRIGGER waybill_fence_x BEFORE UPDATE ON t EXECUTE FUNCTION waybill.fence();
		CREATE PUBLICATION waybill_abcdefghijkl FOR TABLE t, waybill.ddl_log; CREATE PUBLICATION waybill_mnopqrstuvwx`)
	l.target.Expect(`SELECT string_agg(name, ' ' ORDER BY name) FROM (SELECT tgname FROM pg_trigger UNION ALL SELECT evtname FROM pg_event_trigger
		UNION ALL SELECT srvname FROM pg_foreign_server) o(name) WHERE name ~ '^waybill'`, "waybill_depot waybill_number waybill_stamp waybill_watch")
	l.requireNamed("publication:waybill_events", "publication:waybill_publications")
}

func TestRowsThatOnlyTheTargetHasUnderACarriedTableAreADifference(t *testing.T) {
	l := started(t, "CREATE TABLE sale (id int) PARTITION BY LIST (id); CREATE TABLE log (id int)")
	l.target.Exec(`CREATE SCHEMA attic; CREATE TABLE attic.deep PARTITION OF sale FOR VALUES IN (1) PARTITION BY LIST (id);
		CREATE TABLE attic.leaf PARTITION OF attic.deep DEFAULT; CREATE TABLE near PARTITION OF sale FOR VALUES IN (2);
		CREATE TABLE spare PARTITION OF sale FOR VALUES IN (3); CREATE TABLE own (id int); CREATE TABLE kid () INHERITS (own, log);
		CREATE TABLE own_kid () INHERITS (own)`)
	if differences, _ := l.compare(); differences != "" {
		t.Fatalf("with no rows, found:\n%s", differences)
	}
	l.target.Exec("INSERT INTO sale VALUES (1), (2); INSERT INTO kid VALUES (1); INSERT INTO own_kid VALUES (1)")
	l.mend()
	found, err := l.comparison().CompareNow(l.ctx, l.from, l.to)
	pgtest.Must(t, err)
	if len(found.Differences) != 3 {
		t.Fatalf("found %v", found.Differences)
	}
	for _, f := range found.Differences {
		l.options.Selection.Ignore = append(l.options.Selection.Ignore, f.Ignore)
	}
	if differences, _ := l.compare(); differences != "" {
		t.Fatalf("though ignored, found:\n%s", differences)
	}
	for _, f := range found.Differences {
		l.target.Exec(f.Fix)
	}
	l.target.Expect("SELECT (SELECT count(*) FROM sale), (SELECT count(*) FROM log), (TABLE attic.leaf), (TABLE near), (TABLE kid)", "0|0|1|2|1")
}

func TestANamesakeDoesNotStandInForWhatIsNotCarried(t *testing.T) {
	l := started(t, `CREATE TABLE t (id int PRIMARY KEY, json int); CREATE TABLE other (id int); CREATE SCHEMA empty;
		CREATE TABLE whole (id int) PARTITION BY LIST (id); CREATE FOREIGN DATA WRAPPER far; CREATE SERVER there FOREIGN DATA WRAPPER far`)
	const subscription = "CREATE SUBSCRIPTION feed CONNECTION 'password=hush' PUBLICATION %s WITH (connect = false, slot_name = NONE)"
	// Each has the statement for the source, and then its arguments there and on the target.
	cases := [][3]string{
		{"CREATE PUBLICATION feed FOR TABLE %s", "t", "t, other"},
		{"CREATE PUBLICATION feed FOR TABLE %s", "t, whole", "t"},
		{"CREATE PUBLICATION feed WITH (publish = '%s')", "insert", "delete"},
		{subscription, "one", "two"},
		{"CREATE USER MAPPING FOR PUBLIC SERVER there OPTIONS (%s)", "user 'ann', password 'hush'", "user 'bob', password 'hush'"},
		{"CREATE USER MAPPING FOR PUBLIC SERVER there OPTIONS (%s)", "secret 'hush'", "sslkey 'hush'"},
	}
	if pg.Major(l.from.PgConn()) >= 15 {
		cases = append(cases, [3]string{"CREATE PUBLICATION feed FOR TABLE t %s", "(id)", "(id, json)"},
			[3]string{"CREATE PUBLICATION feed %s", "FOR TABLES IN SCHEMA empty", ""})
	}
	const remove = "DROP PUBLICATION IF EXISTS feed; DROP SUBSCRIPTION IF EXISTS feed; DROP USER MAPPING IF EXISTS FOR PUBLIC SERVER there"
	defer l.source.Exec(remove)
	defer l.target.Exec(remove)
	replace := func(db *pgtest.DB, sql, arguments string) {
		db.Exec(remove)
		db.Exec(fmt.Sprintf(sql, arguments))
	}
	for _, c := range cases {
		replace(l.source, c[0], c[1])
		replace(l.target, c[0], c[2])
		l.converge()
		if differences, _ := l.compare(); differences == "" || l.alarm() == "" || strings.Contains(differences+l.notFollowed(), "hush") {
			t.Fatalf("for %q, the alarm is %q and the differences are %q", c, l.alarm(), differences)
		}
	}
	last := cases[len(cases)-1]
	replace(l.target, last[0], last[1])
	if l.converge(); l.alarm() != "" {
		t.Fatalf("the alarm stays: %s", l.alarm())
	}
	l.requireNoFinding()
	if pg.Major(l.from.PgConn()) < 15 {
		return // it has no row filters
	}

	t.Log("a change in place shows in the fingerprint")
	l.source.Exec("CREATE USER MAPPING FOR PUBLIC SERVER there")
	for _, sql := range []string{"ALTER PUBLICATION feed ADD TABLES IN SCHEMA public", "ALTER USER MAPPING FOR PUBLIC SERVER there OPTIONS (user 'ann')"} {
		l.requireNewFingerprint(sql)
	}

	t.Log("a row filter goes by its meaning")
	const filtered = "CREATE PUBLICATION feed FOR TABLE t (id, json) WHERE (%s)"
	replace(l.source, filtered, "id BETWEEN 1 AND 9 AND id <> 5")
	replace(l.target, filtered, l.source.Value("SELECT rowfilter FROM pg_publication_tables WHERE pubname = 'feed'"))
	l.requireNoFinding()
	replace(l.target, filtered, "id BETWEEN 1 AND 9 AND id <> 6")
	l.requireNamed("publication:feed")
}
