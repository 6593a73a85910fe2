package test

import (
	"os"
	"strings"
	"testing"

	"waybill/internal/pgtest"
	"waybill/test/harness"
)

func TestAnOwnersCodeNeverRunsAsASuperuser(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	for _, db := range []*pgtest.DB{source, target} {
		db.Exec("CREATE ROLE author; GRANT CREATE ON SCHEMA public TO author")
	}
	application := source.Session()
	application.Exec(`SET ROLE author;
		CREATE FUNCTION witness(int) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
		  IF (SELECT rolsuper FROM pg_roles WHERE rolname = current_user) THEN RAISE LOG 'lent' USING DETAIL = 'rights ' || 'were lent'; END IF;
		  RETURN true;
		END $$;
		CREATE DOMAIN code AS int CHECK (witness(VALUE));
		CREATE TYPE pair AS (a code, b text);
		CREATE TABLE item (id code PRIMARY KEY, n int CHECK (witness(n)));
		CREATE INDEX ON item (witness(n), n);
		CREATE TABLE nested (id pair PRIMARY KEY, list code[]);
		CREATE TABLE sealed (LIKE item INCLUDING ALL);
		CREATE TABLE plain (id int PRIMARY KEY, n int);
		CREATE TABLE split (id int) PARTITION BY LIST (witness(id));
		CREATE TABLE piece (id int);
		CREATE DOMAIN later AS int; CREATE TABLE lax AS SELECT 1::later AS id;
		INSERT INTO item SELECT i, i FROM generate_series(1, 50) i;
		INSERT INTO nested SELECT (id, 'a "b"')::pair, ARRAY[id] FROM item;
		INSERT INTO sealed TABLE item; INSERT INTO plain TABLE item; INSERT INTO piece VALUES (1);
		CREATE MATERIALIZED VIEW summary AS SELECT witness(id) FROM item;
		ALTER TABLE sealed ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY`)
	w := harness.Link(t, source.URL(), target.URL())
	for _, sql := range []string{
		"",
		`UPDATE item SET n = -n; UPDATE nested SET list = '{7}'; DELETE FROM nested WHERE (id).a = 9;
		ALTER TABLE plain ADD CHECK (witness(n)), ADD g boolean GENERATED ALWAYS AS (witness(n)) STORED, ADD c code DEFAULT 3;
		ALTER TABLE plain ALTER id TYPE code; ALTER TABLE item ALTER n TYPE int2; INSERT INTO plain VALUES (51);
		ALTER DOMAIN later ADD CHECK (witness(VALUE));
		ALTER TABLE split ATTACH PARTITION piece FOR VALUES IN (true); INSERT INTO split VALUES (2)`,
	} {
		application.Exec(sql)
		w.Must("sync", "--once")
		pgtest.Equal(t, source, target)
	}
	const constraints = "SELECT string_agg(conname, ' ' ORDER BY conname) FROM pg_constraint WHERE contype = 'c' AND convalidated AND connamespace = 'public'::regnamespace"
	target.Expect(constraints, source.Value(constraints))

	target.Exec(`DELETE FROM sealed WHERE id::int = 1; ALTER TABLE sealed NO FORCE ROW LEVEL SECURITY;
		SET LOCAL ROLE author; DELETE FROM item WHERE id = 1; UPDATE item SET n = 0 WHERE id = 2; INSERT INTO item VALUES (77);
		UPDATE sealed SET n = 0 WHERE id = 2; INSERT INTO sealed VALUES (77); ALTER TABLE sealed FORCE ROW LEVEL SECURITY;
		DELETE FROM nested WHERE (id).a = 1; UPDATE nested SET list = NULL WHERE (id).a = 2`)
	w.Must("verify", "--repair")
	pgtest.Equal(t, source, target)
	if output := w.Must("verify").Output(); strings.Contains(output, "not checked") {
		t.Error(output)
	}

	for _, db := range []*pgtest.DB{source, target} {
		log, err := os.ReadFile(db.Server.Log())
		pgtest.Must(t, err)
		if _, after, lent := strings.Cut(string(log), "rights were lent"); lent {
			t.Errorf("the function ran as a superuser:%.1500s", after)
		}
	}
}
