package schema

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/schema/plan"
)

const (
	publishedTables = "SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_publication_tables"
	fullTables      = "SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class WHERE relreplident = 'f'"
)

func (l *lane) publish() Published {
	l.t.Helper()
	published, err := Publish(l.ctx, l.from, "waybill_test", l.options.Selection, []pg.Name{pg.MarkerTable})
	pgtest.Must(l.t, err)
	return published
}

// installed is a lane of which only the source is used.
func installed(t *testing.T, db *pgtest.DB, schema string) *lane {
	l := newLane(t, db, db)
	db.Exec(schema)
	l.install()
	return l
}

func TestPublishedTablesStayUpdatable(t *testing.T) {
	l := installed(t, pgtest.Source(t), `CREATE TABLE keyless (n int); CREATE TABLE deferred (n int PRIMARY KEY DEFERRABLE);
		CREATE TABLE mine (n int); ALTER TABLE mine REPLICA IDENTITY FULL; CREATE UNLOGGED TABLE scratch (n int); CREATE TABLE skipped (n int);
		CREATE TABLE split (n int PRIMARY KEY) PARTITION BY HASH (n); CREATE TABLE leaf PARTITION OF split FOR VALUES WITH (MODULUS 1, REMAINDER 0);
		CREATE TABLE indexed (n int NOT NULL); CREATE UNIQUE INDEX by_n ON indexed (n); ALTER TABLE indexed REPLICA IDENTITY USING INDEX by_n;
		CREATE DOMAIN code AS int; CREATE TABLE typed (id code PRIMARY KEY, n int); CREATE TABLE rekeyed (id int PRIMARY KEY, n int)`)
	l.options.Selection.Exclude = []string{"skipped"}
	first := l.publish()
	l.source.Expect(publishedTables, "ddl_log deferred indexed keyless leaf marker mine rekeyed typed")
	l.source.Expect(fullTables, "deferred keyless mine")
	if !first.Created || len(first.Added) != 7 || !first.Binary || !slices.Equal(slices.Collect(maps.Values(first.Polled)), []string{"it is unlogged"}) {
		t.Fatalf("first: %+v", first)
	}

	l.source.Exec(`ALTER TABLE split DROP CONSTRAINT split_pkey; DROP INDEX by_n; DROP DOMAIN code CASCADE;
		ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (n); ALTER TABLE keyless REPLICA IDENTITY NOTHING;
		UPDATE split SET n = 1; UPDATE indexed SET n = 1; UPDATE typed SET n = 1; UPDATE keyless SET n = 1`)
	l.source.Expect(fullTables, "deferred indexed keyless leaf mine typed")
	if again := l.publish(); again.Created || len(again.Added) != 0 || !maps.Equal(again.Membership, first.Membership) {
		t.Fatalf("again: %+v", again)
	}

	l.source.Exec("ALTER PUBLICATION waybill_test DROP TABLE mine; ALTER TABLE typed RENAME TO skipped_too; ALTER TABLE rekeyed ADD r regclass")
	l.options.Selection.Exclude = []string{"skipped*"}
	if later := l.publish(); len(later.Added) != 1 || later.Membership[later.Added[0]] == first.Membership[later.Added[0]] || later.Binary {
		t.Fatalf("later: %+v", later)
	}
	l.source.Expect(publishedTables, "ddl_log deferred indexed keyless leaf marker mine rekeyed")

	l.source.Exec(`ALTER TABLE ONLY "public".Rekeyed ADD z int, SET UNLOGGED; ALTER TABLE leaf SET UNLOGGED`)
	if polled := l.publish().Polled; len(polled) != 3 {
		t.Fatalf("polled: %v", polled)
	}

	l.source.Exec("CREATE PUBLICATION theirs FOR TABLE keyless")
	pgtest.Must(t, Unpublish(l.ctx, l.from, "waybill_test"))
	pgtest.Must(t, Uninstall(l.ctx, l.from))
	l.source.Expect(fullTables, "keyless mine")
	l.source.Expect("SELECT to_regnamespace('waybill'), count(*) FROM pg_event_trigger", "NULL|0")
}

func TestGeneratedColumnsInTheIdentity(t *testing.T) {
	for _, db := range []*pgtest.DB{pgtest.Source(t), pgtest.Target(t)} {
		l := installed(t, db, `CREATE TABLE keyed (n int, id int GENERATED ALWAYS AS (n + 1) STORED PRIMARY KEY);
			CREATE TABLE keyless (n int, m int GENERATED ALWAYS AS (n + 1) STORED)`)
		l.publish()
		db.Exec("UPDATE keyed SET n = 1; UPDATE keyless SET n = 1")
		if pg.Major(l.from.PgConn()) < 18 {
			db.Expect(fullTables, "keyed keyless")
			continue
		}
		l.events()
		db.Exec("ALTER TABLE keyless ADD v int GENERATED ALWAYS AS (n + 2) VIRTUAL; UPDATE keyless SET n = 1")
		if !slices.ContainsFunc(l.events(), func(e Event) bool { return e.Doubt }) || len(l.publish().Polled) != 1 {
			t.Fatal("a table that left the publication went unnoticed")
		}
	}
}

func TestPublishOutwaitsEarlierWritersEvenAcrossACrash(t *testing.T) {
	l := installed(t, pgtest.Source(t), "CREATE TABLE a (id int PRIMARY KEY)")
	writer := l.source.Session()
	writer.Exec("BEGIN; INSERT INTO a VALUES (1)")
	var pid uint32
	publish := func(ctx context.Context) <-chan error {
		done, conn := make(chan error, 1), l.source.Connect()
		pid = conn.PgConn().PID()
		go func() {
			published, err := Publish(ctx, conn, "waybill_test", Selection{}, nil)
			if err == nil && len(published.Added) != 1 {
				err = errors.New("the table is not reported as added")
			}
			done <- err
		}()
		pgtest.Eventually(t, func() (err error) {
			var watching bool
			err = l.from.QueryRow(l.ctx, "SELECT query ~ 'pg_locks' FROM pg_stat_activity WHERE pid = $1", pid).Scan(&watching)
			if err == nil && !watching {
				err = errors.New("Publish is not waiting")
			}
			return err
		})
		return done
	}
	ctx, crash := context.WithCancel(l.ctx)
	done := publish(ctx)
	if crash(); <-done == nil {
		t.Fatal("Publish returned while the writer ran")
	}
	done = publish(l.ctx)
	l.source.Exec("INSERT INTO a VALUES (2)")
	writer.Exec("PREPARE TRANSACTION 'slow'")
	// Publish looks a second time only if its first look at the prepared transaction told it to wait.
	for range 2 {
		now := l.source.Value("SELECT clock_timestamp()")
		l.source.Await(fmt.Sprintf("SELECT query ~ 'pg_locks' AND query_start > '%s' FROM pg_stat_activity WHERE pid = %d", now, pid), "t")
	}
	writer.Exec("COMMIT PREPARED 'slow'")
	pgtest.Must(t, <-done)
}

func TestTheTriggerNeverFailsDDL(t *testing.T) {
	l := installed(t, pgtest.Source(t), "CREATE TABLE a (id int)")
	l.source.Exec("ALTER FUNCTION waybill.ddl_reach RENAME TO broken")
	l.events()
	l.source.Exec("ALTER TABLE a ADD b int")
	if events := l.events(); len(events) != 1 || !events[0].Doubt {
		t.Fatalf("events: %+v", events)
	}
	l.source.Exec("DROP TABLE waybill.ddl_log; ALTER TABLE a ADD c int; DROP TABLE a")
}

func TestTheTriggerPinsSettingsAndNeedsNoRights(t *testing.T) {
	l := started(t, "CREATE SCHEMA app; CREATE TYPE app.mood AS ENUM ('low'); CREATE TABLE app.a (id int); INSERT INTO app.a VALUES (1)")
	role := newRole(t, "", l.source, l.target)
	l.apply("ALTER SCHEMA app OWNER TO " + role + "; ALTER TABLE app.a OWNER TO " + role)
	l.source.Session().Exec(`SET session_replication_role = replica; SET ROLE ` + role + `; SET search_path = app; SET DateStyle = 'SQL, DMY';
		SET TimeZone = 'Asia/Tokyo'; SET extra_float_digits = -9; SET IntervalStyle = sql_standard; SET quote_all_identifiers = on;
		ALTER TABLE a ADD d date DEFAULT '01/02/2020', ADD m mood DEFAULT 'low', ADD f float8 DEFAULT pi(), ADD i interval DEFAULT '-1 2:00'; CREATE INDEX ON a (d)`)
	if effects := l.apply("SELECT"); effects.Doubt || len(effects.Stale) > 0 {
		t.Fatalf("effects: %+v", effects)
	}
	l.requireEqual()
}

// A command that takes a weak lock must not log what another transaction is changing.
func TestConcurrentDDLIsNotUndone(t *testing.T) {
	l := started(t, "CREATE TABLE a (id int, n int); CREATE INDEX old ON a (id)")
	slow := l.source.Session()
	slow.Exec("BEGIN; CREATE INDEX slow ON a (n)")
	l.apply("ALTER INDEX old RENAME TO renamed; CREATE INDEX quick ON a (id, n)")
	slow.Exec("COMMIT")
	l.apply("SELECT")
	l.requireEqual()
}

func TestFingerprint(t *testing.T) {
	l := installed(t, pgtest.Source(t), "CREATE TABLE a (id serial, n int DEFAULT 1); CREATE TYPE mood AS ENUM ('low')")
	fingerprint := func() string {
		text, err := Fingerprint(l.ctx, l.from)
		pgtest.Must(t, err)
		return text
	}
	before := fingerprint()
	l.source.Exec(`CREATE TEMP TABLE t (id serial PRIMARY KEY, n text CHECK (n > '')); CREATE TABLE waybill.own (id serial PRIMARY KEY);
		COMMENT ON TABLE t IS 'temporary'; INSERT INTO a DEFAULT VALUES; TRUNCATE a`)
	role := newRole(t, "", l.source)
	l.source.Exec("ALTER TABLE t OWNER TO " + role + "; SET LOCAL ROLE " + role + "; SELECT lo_create(0)")
	l.source.Exec("VACUUM (FREEZE, ANALYZE) a, pg_class, pg_attribute")
	if fingerprint() != before || len(l.events()) != 0 {
		t.Fatal("temporary or Waybill's objects, an unrelated role, rows or a vacuum count as a change")
	}
	for sql := range strings.SplitSeq(`ALTER TABLE a RENAME n TO m; ALTER TABLE a ALTER m SET DEFAULT 2; ALTER SEQUENCE a_id_seq CACHE 5;
		COMMENT ON COLUMN a.m IS 'x'; COMMENT ON COLUMN a.m IS NULL; GRANT SELECT (m) ON a TO PUBLIC; ALTER TYPE mood ADD VALUE 'high';
		ALTER SEQUENCE a_id_seq OWNED BY NONE; CREATE POLICY p ON a; CREATE SCHEMA s; CREATE CAST (mood AS date) WITH INOUT;
		ALTER TYPE mood OWNER TO `+role+`; ALTER ROLE `+role+` RENAME TO renamed_`+role+`; DROP TABLE a`, ";") {
		if l.source.Exec(sql); fingerprint() == before {
			t.Fatalf("%s: the fingerprint stayed", sql)
		}
		before = fingerprint()
	}
}

func TestASnapshotOvertakenByARenameIsRefused(t *testing.T) {
	l := installed(t, pgtest.Source(t), "CREATE TYPE mood AS ENUM (); CREATE TABLE a (x int, y mood); CREATE INDEX ON a (x); CREATE TABLE b (); CREATE SCHEMA s")
	for _, step := range []struct {
		sql  string
		want error
	}{
		{"ALTER TABLE a ADD z int; TRUNCATE a; DROP TABLE b", nil},
		{"ALTER TABLE a RENAME x TO w", ErrChanged},
		{"ALTER TYPE mood RENAME TO humour", ErrChanged},
		{"ALTER SCHEMA s RENAME TO t", ErrChanged},
		{"ALTER TABLE a RENAME TO c", ErrChanged},
	} {
		snapshot, err := pg.ExportSnapshot(l.ctx, l.from)
		pgtest.Must(t, err)
		l.source.Exec(step.sql)
		if _, err := Describe(l.ctx, l.from, Selection{}); !errors.Is(err, step.want) {
			t.Fatalf("%s: %v", step.sql, err)
		}
		if strings.HasSuffix(step.sql, "TO c") {
			if _, err := Dump(l.ctx, l.source.Endpoint("source"), snapshot.ID, Selection{}); !errors.Is(err, ErrChanged) {
				t.Fatalf("dump: %v", err)
			}
		}
		_, err = l.from.Exec(l.ctx, "ROLLBACK")
		pgtest.Must(t, err)
	}
}

func TestDumpOutlastsTimeoutsAndLocks(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("CREATE TABLE a (at timestamptz DEFAULT '2020-01-01 00:00Z'); CREATE SCHEMA waybill; CREATE TABLE waybill.own ()")
	holder := db.Session()
	holder.Exec("BEGIN; LOCK a")
	db.Exec("ALTER DATABASE " + db.Name + " SET statement_timeout = '300ms'; ALTER DATABASE " + db.Name + " SET TimeZone = 'Asia/Tokyo'")
	var script *Script
	done := make(chan error)
	go func() {
		var err error
		script, err = Dump(t.Context(), db.Endpoint("source"), "", Selection{})
		done <- err
	}()
	const waiter = "SELECT pid FROM pg_locks WHERE relation = 'a'::regclass AND NOT granted"
	db.Await("SELECT count(*) FROM ("+waiter+") w", "1")
	db.Await("SELECT count(*) FROM ("+waiter+" AND pid <> 0"+db.Value(waiter)+") w", "1") // a second attempt
	holder.Exec("COMMIT")
	pgtest.Must(t, <-done)
	statements, _ := plan.Start(plan.NewState(""), plan.NewObjects(), plan.NewObjects(), *script)
	sql := strings.Join(statements, "\n")
	if requireContains(t, sql, "2020-01-01 00:00:00+00"); strings.Contains(sql, "waybill") {
		t.Fatal(sql)
	}
}
