package schema

import (
	"context"
	"errors"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/schema/schematest"
)

const relationNames = `SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class
	WHERE relnamespace = 'public'::regnamespace AND relkind NOT IN ('i', 'I')`

func TestUnseenDDLMakesOnlyTheAffectedTablesStale(t *testing.T) {
	l := started(t, `CREATE TYPE mood AS ENUM ('low', 'high'); CREATE DOMAIN moods AS mood[];
		CREATE TABLE a (id int PRIMARY KEY, x text, y text); CREATE TABLE b (id int PRIMARY KEY, m moods);
		INSERT INTO a VALUES (1, 'x', 'y')`)
	for _, step := range []struct{ sql, stale string }{
		{"VACUUM FULL a", ""},
		{"TRUNCATE b", ""},
		{"ALTER TABLE a ADD z int DEFAULT 5; ALTER TABLE a RENAME x TO w; CREATE INDEX ON b (m)", ""},
		{"ALTER TABLE a ALTER y TYPE text USING upper(y)", "a"},
		{"ALTER TABLE a DROP y, ADD y text", "a"},
		{"ALTER TABLE a RENAME y TO t; ALTER TABLE a RENAME w TO y; ALTER TABLE a RENAME t TO w", "a"},
		{"ALTER TABLE a ALTER y TYPE varchar", "a"},
		{"ALTER TABLE a ADD r float8 DEFAULT random()", "a"},
		{"ALTER TYPE mood RENAME VALUE 'low' TO 'down'", "b"},
		{"EXPLAIN ANALYZE CREATE TABLE c AS SELECT 1 AS one", "c"},
	} {
		var reported Effects
		l.mirror.BeforeCommit = func(_ context.Context, effects Effects) error {
			reported.merge(effects)
			return nil
		}
		effects := l.converge(step.sql)
		if got := l.staleNames(effects); got != step.stale || l.staleNames(reported) != step.stale {
			t.Fatalf("%s: stale %q, reported %q, want %q", step.sql, got, l.staleNames(reported), step.stale)
		}
		l.reconcile(effects)
	}
	l.requireEqual()
}

func TestWhatTheTargetRefusesIsNamedAndRetried(t *testing.T) {
	l := started(t, "CREATE TABLE item (id int PRIMARY KEY, n int); INSERT INTO item VALUES (1, 1), (2, 2)")
	role := newRole(t, "", l.source)
	l.target.Exec("UPDATE item SET n = 1")
	effects := l.apply("ALTER TABLE item OWNER TO "+role, "CREATE UNIQUE INDEX one_n ON item (n)", "ALTER TABLE item ADD m int")
	if !effects.Unsettled {
		t.Fatal("the index does not ask for Settle")
	}
	l.converge()
	requireContains(t, l.notFollowed(), "CREATE ROLE "+pg.Ident(role), "index public.one_n")

	l.target.Exec("CREATE ROLE " + role + "; UPDATE item SET n = id")
	l.open()
	l.reconcile(Effects{})
	l.requireEqual()
}

func TestAStructuralRefusalIsAnErrorAndDestroysNothing(t *testing.T) {
	l := started(t, "CREATE TABLE item (id int PRIMARY KEY, n int)")
	for _, step := range []struct{ obstacle, sql, want, survives, remedy string }{
		{"CREATE VIEW report AS SELECT n FROM item", "ALTER TABLE item DROP n", `cannot drop column "n" of table public.item`,
			"SELECT count(*) + 1 FROM report", "DROP VIEW report"},
		{"CREATE TABLE mine AS SELECT 1 AS id", "CREATE TABLE mine (id int)", "rows that Waybill did not put there",
			"TABLE mine", "TRUNCATE mine"},
	} {
		l.target.Exec(step.obstacle)
		l.source.Exec(step.sql)
		events := l.events()
		_, err := l.tryApply(events)
		if _, ok := errors.AsType[*pg.UserError](err); !ok {
			t.Fatalf("%s: %v", step.sql, err)
		}
		requireContains(t, err.Error(), step.want)
		l.target.Expect(step.survives, "1")
		l.target.Exec(step.remedy)
		l.open()
		_, err = l.tryApply(events)
		pgtest.Must(t, err)
	}
	l.requireEqual()
}

func TestCreateUsesEmptyTablesAndRefusesFilledOnes(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	l.source.Exec("CREATE TABLE a (id int PRIMARY KEY, v text DEFAULT 'source'); CREATE TABLE b (id int); CREATE TABLE c (id int); CREATE VIEW d AS TABLE a")
	l.target.Exec(`CREATE TABLE a (extra int, v text DEFAULT 'target', id int PRIMARY KEY); CREATE TABLE b (id int);
		INSERT INTO a (id) VALUES (1); INSERT INTO b VALUES (1)`)
	err := l.create()
	if err == nil {
		t.Fatal("filled tables were accepted")
	}
	requireContains(t, err.Error(), "public.a, public.b")
	l.target.Expect(relationNames, "a b")

	l.target.Exec("TRUNCATE a, b")
	l.start()
	l.converge()
	l.target.Expect(relationNames, "a b c d")
	l.target.Expect("INSERT INTO a (id) VALUES (1) RETURNING extra, v", "NULL|target")
}

func TestDDLDuringTheFirstCopyIsFollowedByFinish(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	l.source.Exec("CREATE TABLE a (id int PRIMARY KEY, n int UNIQUE); CREATE TABLE b (a int REFERENCES a); INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)")
	l.install()
	pgtest.Must(t, l.create())
	l.converge("ALTER TABLE a RENAME TO z; ALTER TABLE z DROP n; CREATE INDEX ON b (a)")
	l.target.Expect("SELECT count(*) FROM pg_indexes WHERE schemaname = 'public'", "0")
	l.target.Exec("INSERT INTO b VALUES (1)")
	for range 2 { // as after a crash, with z's rows still to be recovered
		l.open()
		pgtest.Must(t, l.mirror.Finish(l.ctx, l.endpoint))
	}
	requireContains(t, l.notFollowed(), "b_a_fkey")
	l.target.Exec("INSERT INTO z VALUES (1)")
	l.reconcile(Effects{})
	l.requireEqual()
}

func TestSelectionBringsWhatItsTablesNeed(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	l.source.Exec(`CREATE SCHEMA lib; CREATE TYPE lib.mood AS ENUM ('low'); CREATE FUNCTION lib.one() RETURNS int LANGUAGE sql RETURN 1;
		CREATE TABLE other (id serial PRIMARY KEY, shared serial); CREATE VIEW of_other AS TABLE other;
		CREATE TABLE keep (id int DEFAULT nextval('other_shared_seq'), m lib.mood, n int DEFAULT lib.one() REFERENCES other) PARTITION BY LIST (id);
		CREATE TABLE part PARTITION OF keep DEFAULT; CREATE VIEW of_keep AS TABLE keep; CREATE TABLE keep_not (id int)`)
	l.options.Selection = Selection{Tables: []string{"keep*"}, Exclude: []string{"*_not"}}
	l.start()
	l.target.Expect(relationNames, "keep of_keep other_shared_seq part")
	l.target.Expect("INSERT INTO keep DEFAULT VALUES RETURNING id, n", "1|1")

	if stale := l.staleNames(l.apply("CREATE TABLE ignored (id int)", "ALTER TABLE other RENAME TO keep_too")); stale != "keep_too" {
		t.Fatalf("stale: %q", stale)
	}
	l.options.Selection = Selection{Tables: []string{"ignored", "keep_too"}}
	l.open()
	if stale := l.staleNames(l.converge("DROP TABLE keep CASCADE")); stale != "ignored" || len(l.mirror.Leaves()) != 2 {
		t.Fatalf("stale %q, leaves %v", stale, l.mirror.Leaves())
	}
	l.target.Expect("SELECT count(*) FROM keep", "1")
}

func TestWithoutASuperuser(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	role := newRole(t, "LOGIN REPLICATION", l.source, l.target)
	for _, db := range []*pgtest.DB{l.source, l.target} {
		db.Exec("GRANT CREATE ON DATABASE " + db.Name + " TO " + role + "; ALTER SCHEMA public OWNER TO " + role)
	}
	l.source.Exec("SET ROLE " + role + `; CREATE TABLE a (id int PRIMARY KEY) PARTITION BY HASH (id);
		CREATE TABLE a0 PARTITION OF a FOR VALUES WITH (MODULUS 1, REMAINDER 0); CREATE TABLE b (a int REFERENCES a);
		CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'fired'; END$$;
		CREATE TRIGGER refuse BEFORE INSERT ON a FOR EACH ROW EXECUTE FUNCTION refuse();
		CREATE VIEW v AS TABLE b; CREATE RULE nothing AS ON DELETE TO v DO INSTEAD NOTHING;
		CREATE TRIGGER refuse INSTEAD OF INSERT ON v FOR EACH ROW EXECUTE FUNCTION refuse();
		ALTER TABLE b ENABLE ROW LEVEL SECURITY; GRANT SELECT ON b TO pg_monitor WITH GRANT OPTION;
		GRANT USAGE ON SCHEMA public TO pg_monitor; SET ROLE pg_monitor; GRANT SELECT ON b TO PUBLIC; SET ROLE ` + role)
	l.origin, l.from = connectAs(t, l.source, role)
	l.endpoint, l.to = connectAs(t, l.target, role)
	l.options.Hold = true
	if events, err := Install(l.ctx, l.from); events || err != nil {
		t.Fatalf("events %v, %v", events, err)
	}
	l.start()
	requireContains(t, l.notFollowed(), "grantor:public.b")
	l.target.Exec("GRANT pg_monitor TO " + role)
	l.converge(`ALTER TABLE b FORCE ROW LEVEL SECURITY; CREATE TRIGGER later BEFORE INSERT ON b EXECUTE FUNCTION refuse();
		CREATE OR REPLACE TRIGGER refuse BEFORE INSERT OR UPDATE ON a FOR EACH ROW EXECUTE FUNCTION refuse()`)
	_, err := l.to.Exec(l.ctx, "INSERT INTO public.b VALUES (7); INSERT INTO public.a0 VALUES (1); TRUNCATE public.a, public.b")
	pgtest.Must(t, err)

	pgtest.Must(t, Release(l.ctx, l.to, "link"))
	l.source.Exec("RESET ROLE")
	l.requireEqual()
	pgtest.Must(t, Forget(l.ctx, l.to, "link"))
	l.target.Expect("SELECT link FROM waybill.mirror UNION SELECT link FROM waybill.mirror_object", "")
}

func TestTriggersThatFireInReplicaModeAreHeld(t *testing.T) {
	l := started(t, `CREATE TABLE a (id int); CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'fired'; END$$;
		CREATE TRIGGER one BEFORE INSERT ON a EXECUTE FUNCTION refuse(); CREATE TRIGGER two BEFORE INSERT ON a EXECUTE FUNCTION refuse();
		ALTER TABLE a ENABLE ALWAYS TRIGGER one`)
	l.apply("ALTER TABLE a ENABLE REPLICA TRIGGER two")
	_, err := l.to.Exec(l.ctx, "INSERT INTO public.a VALUES (1); TRUNCATE public.a")
	pgtest.Must(t, err)
	pgtest.Must(t, Release(l.ctx, l.to, "link"))
	l.requireEqual()
}

func TestRebaseMatchesByNameAndDropsNoRows(t *testing.T) {
	const common = `CREATE TYPE mood AS ENUM ('low'); CREATE FUNCTION f(mood) RETURNS int LANGUAGE sql RETURN 1;
		CREATE TABLE a (id serial PRIMARY KEY, m mood DEFAULT 'low') PARTITION BY HASH (id);
		CREATE TABLE a0 PARTITION OF a FOR VALUES WITH (MODULUS 1, REMAINDER 0); CREATE VIEW v AS TABLE a; INSERT INTO a DEFAULT VALUES;`
	l := started(t, common+"CREATE TABLE lost AS SELECT 7 AS n; ALTER TABLE a ADD gone int NOT NULL DEFAULT 8; CREATE INDEX ON a (m)")
	const index = "SELECT relfilenode FROM pg_class WHERE relname = 'a0_pkey'"
	before := l.target.Value(index)
	l.source = pgtest.Source(t)
	l.from = l.source.Connect()
	l.source.Exec("CREATE TABLE fresh (id int);" + common)
	l.install()
	effects, err := l.mirror.Rebase(l.ctx, l.catalog())
	pgtest.Must(t, err)
	if stale := l.staleNames(effects); stale != "a0 fresh" {
		t.Fatalf("stale: %q", stale)
	}
	l.target.Expect("SELECT n, gone FROM lost, a", "7|8")
	l.target.Expect(index, before)
	requireContains(t, l.notFollowed(), "table public.lost", `column "gone"`)

	l.target.Exec("DROP TABLE lost; ALTER TABLE a DROP gone")
	l.open()
	l.converge("ALTER TABLE a RENAME m TO mood")
	l.requireEqual()
}

func TestNamesInAnyEncoding(t *testing.T) {
	for _, pair := range []struct{ source, target, name string }{
		{"SQL_ASCII", "SQL_ASCII", "caf\xe9"},
		{"LATIN1", "UTF8", "café"},
	} {
		database := func(role, encoding string) *pgtest.DB {
			return pgtest.NewDB(t, pgtest.Shared(t, role, pgtest.SourceInstall(t)), "LOCALE 'C' ENCODING", encoding)
		}
		l := newLane(t, database("source", pair.source), database("source", pair.target))
		named := strings.NewReplacer("$", pair.name).Replace
		l.source.Exec(named(`CREATE TABLE "$" (id int); INSERT INTO "$" VALUES (1)`))
		l.start()
		l.apply(named(`ALTER TABLE "$" ADD "$" text DEFAULT '$'`))
		l.open()
		l.converge(named(`COMMENT ON COLUMN "$"."$" IS '$'`))
		l.target.Expect(named(`SELECT "$", col_description(tableoid, 2) FROM "$"`), named("$|$"))
	}
}

func TestDDLWaitsForATargetLockWithoutQueueingReaders(t *testing.T) {
	l := started(t, "CREATE TABLE a (id int)")
	holder := l.target.Session()
	holder.Exec("BEGIN; TABLE a")
	l.source.Exec("ALTER TABLE a ADD n int")
	events, done := l.events(), make(chan error)
	go func() {
		_, err := l.tryApply(events)
		done <- err
	}()
	l.target.Await("SELECT count(*) FROM pg_locks WHERE relation = 'a'::regclass AND NOT granted", "1")
	l.target.Expect("SELECT count(*) FROM a", "0")
	holder.Exec("COMMIT")
	pgtest.Must(t, <-done)
	l.requireEqual()
}

func TestAPlanChangesNothingAndIsWhatConvergeDoes(t *testing.T) {
	l := started(t, "CREATE TABLE item (id int PRIMARY KEY, old text)")
	l.source.Exec("ALTER TABLE item DROP old, ADD n int NOT NULL DEFAULT 1; CREATE TABLE box (id serial PRIMARY KEY, item int REFERENCES item)")
	steps := l.mirror.Plan(l.catalog())
	l.target.Expect(relationNames, "item")
	l.target.Exec(steps.String())
	schematest.Equal(t, l.source, l.target)
	l.reconcile(l.converge())
	if rest := l.mirror.Plan(l.catalog()); len(rest) > 0 {
		t.Fatal(rest)
	}
}

func TestDDLRunsAnOrdinaryRolesCodeWithItsRights(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	l.target.Exec("DO $$ BEGIN CREATE ROLE hostile; EXCEPTION WHEN duplicate_object THEN END $$")
	l.source.Exec(pgtest.Hostile + "CREATE TABLE item (id int, n int); INSERT INTO item VALUES (1, 1)")
	l.start()
	l.apply("ALTER TABLE item ADD CHECK (ok(id))", "ALTER TABLE item ALTER n TYPE code", "ALTER TABLE item ADD m code")
	l.reconcile(Effects{})
	l.requireEqual()
}

func TestBeforeLossSeesTheRowsThatDDLConverts(t *testing.T) {
	l := started(t, "CREATE TABLE item (n text); INSERT INTO item VALUES ('old')")
	var seen string
	l.mirror.BeforeLoss = func(ctx context.Context, loss Loss) error {
		return l.to.QueryRow(ctx, "SELECT n FROM "+loss.Table.SQL()).Scan(&seen)
	}
	effects := l.converge("ALTER TABLE item ALTER n TYPE int USING 7")
	if seen != "old" || l.staleNames(effects) != "item" {
		t.Fatalf("saw %q, and then %+v", seen, effects)
	}
	l.target.Expect("TABLE item", "NULL")
}
