package schema

import (
	"errors"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/schema/plan"
)

// installed is a lane of which only the source is used.
func installed(t *testing.T, db *pgtest.DB, schema string) *lane {
	l := newLane(t, db, db)
	db.Exec(schema)
	l.install()
	return l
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
	statements := script.Choose(plan.NewState(""), plan.NewObjects(), nil)
	sql := strings.Join(statements, "\n")
	if requireContains(t, sql, "2020-01-01 00:00:00+00"); strings.Contains(sql, "waybill") {
		t.Fatal(sql)
	}
}
