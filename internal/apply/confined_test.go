package apply

import (
	"testing"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestAnOwnersCodeRunsWithItsOwnRights(t *testing.T) {
	const plain = "CREATE TABLE t (id int PRIMARY KEY, n int);"
	for name, setup := range map[string]string{
		"domain":          "CREATE TABLE t (id code PRIMARY KEY, n code)",
		"array of domain": "CREATE TABLE t (id int PRIMARY KEY, n int, list code[] DEFAULT '{1}')",
		"composite":       "CREATE TYPE pair AS (a code, b text); CREATE TABLE t (id int PRIMARY KEY, n int, p pair DEFAULT '(1,it''s)')",
		"keyless":         "CREATE TABLE t (id int, n code); ALTER TABLE t REPLICA IDENTITY FULL",
		"check":           plain + "ALTER TABLE t ADD CHECK (ok(n))",
		"operator":        plain + "CREATE OPERATOR !! (RIGHTARG = int, FUNCTION = ok); ALTER TABLE t ADD CHECK (!! n)",
		"built-in":        plain + "ALTER TABLE t ADD CHECK (query_to_xml('SELECT public.ok(0)', true, true, '') IS NOT NULL)",
		"generated":       plain + "ALTER TABLE t ADD g boolean GENERATED ALWAYS AS (ok(n)) STORED",
		"index":           plain + "CREATE INDEX ON t (n) WHERE ok(n)",
		"deferred trigger": plain + `CREATE CONSTRAINT TRIGGER g AFTER INSERT OR DELETE ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fire();
			ALTER TABLE t ENABLE ALWAYS TRIGGER g`,
		"truncate trigger": plain + "CREATE TRIGGER g AFTER TRUNCATE ON t EXECUTE FUNCTION fire(); ALTER TABLE t ENABLE REPLICA TRIGGER g",
		"partition key": `CREATE TABLE t (id int, n int) PARTITION BY LIST (ok(id)); CREATE TABLE t1 PARTITION OF t FOR VALUES IN (true);
			ALTER TABLE t1 ADD PRIMARY KEY (id)`,
		"forced row security": plain + "ALTER TABLE t ADD CHECK (ok(n)), ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
		"superuser's table":   "RESET ROLE; CREATE TABLE t (id int PRIMARY KEY, n code)",
	} {
		t.Run(name, func(t *testing.T) {
			from, to := pair(t, pgtest.Hostile+setup)
			described, err := pg.LoadTable(t.Context(), to.conn, pg.Name{Schema: "public", Name: "t"})
			pgtest.Must(t, err)
			format := change.Binary
			if !described.Binary() {
				format = change.Text
			}
			for _, sql := range []string{
				"INSERT INTO t (id) VALUES (0)",
				"TRUNCATE t",
				"INSERT INTO t (id, n) SELECT i, nullif(i, 7) FROM generate_series(1, 40) i",
				"UPDATE t SET n = -n WHERE id < 20; DELETE FROM t WHERE id > 25",
				"UPDATE t SET id = 99 WHERE id = 1; DELETE FROM t WHERE id = 2",
			} {
				from.Exec(sql)
				to.apply(from.peek(format))
				from.advance()
				pgtest.Equal(t, from.DB, to.DB)
			}
			var left string
			pgtest.Must(t, to.conn.QueryRow(t.Context(), `SELECT concat(current_setting('search_path'), to_regclass('left_behind'),
				(SELECT min(name) FROM pg_cursors WHERE is_holdable))`).Scan(&left))
			if left != "pg_catalog, pg_temp" {
				t.Errorf("the session was left with %q", left)
			}
		})
	}
}

func TestConfinedWritesReportDriftAndCanBePrepared(t *testing.T) {
	setup := pgtest.Hostile + "CREATE TABLE t (id code PRIMARY KEY, n int); INSERT INTO t VALUES (1), (2); ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY"
	from := newSource(t, pgtest.Source(t), setup)
	db := pgtest.NewDB(t, pgtest.NewServer(t, pgtest.TargetInstall(t), "max_prepared_transactions=1"))
	db.Exec("CREATE SCHEMA waybill;" + setup + "; RESET ROLE; DELETE FROM t WHERE id = 2")
	to := connectTarget(t, db, "SET session_replication_role = replica")
	to.Prepares = true

	drift, err := to.Write(t.Context(), nil, to.fill(NewBatch(), from.changes("UPDATE t SET n = 5")))
	pgtest.Must(t, err)
	if len(drift) != 1 || drift[0].Rows != 1 || drift[0].Keys[0][0] != "2" {
		t.Errorf("drift is %+v", drift)
	}
	pgtest.Must(t, to.Finish(t.Context(), nil, "PREPARE TRANSACTION 'batch'"))
	to.Exec("COMMIT PREPARED 'batch'")
	to.Expect("TABLE t", "1|5")
	to.Expect("SELECT count(*) FROM pg_class WHERE relnamespace = 'waybill'::regnamespace", "0")
}

func TestTablesWithoutSuchCodeAreNotConfined(t *testing.T) {
	to := newTarget(t, pgtest.Hostile+`CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE TYPE mood AS ENUM ('low');
		CREATE TABLE t (id serial PRIMARY KEY, n positive[], m mood, flag boolean DEFAULT ok(1), name text CHECK (name ~ '^a'),
		  at timestamptz CHECK (at < now()), twice int GENERATED ALWAYS AS (id * 2) STORED, parent int REFERENCES t);
		CREATE INDEX ON t (lower(name)); CREATE TRIGGER g AFTER INSERT ON t EXECUTE FUNCTION fire()`)
	table, err := pg.LoadTable(t.Context(), to.conn, pg.Name{Schema: "public", Name: "t"})
	pgtest.Must(t, err)
	if table.Confinement(pg.AllColumns).Needed() || !table.Binary() {
		t.Error("a plain table left the fast path")
	}
	if !table.Confinement(1).Needed() {
		t.Error("a default would run as a superuser")
	}
}
