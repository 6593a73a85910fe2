package schema

import (
	"errors"
	"fmt"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

const baseType = `CREATE TYPE small;
	CREATE FUNCTION small_in(cstring) RETURNS small LANGUAGE internal IMMUTABLE STRICT AS 'int4in';
	CREATE FUNCTION small_out(small) RETURNS cstring LANGUAGE internal IMMUTABLE STRICT AS 'int4out';
	CREATE TYPE small (INPUT = small_in, OUTPUT = small_out, LIKE = int4);`

func TestAFirstCopyRunsAnOrdinaryRolesCodeWithItsRights(t *testing.T) {
	// A failure would not tell, since the step is then tried again. A sequence outlasts that.
	const watch = `CREATE SEQUENCE witness; CREATE TYPE mood AS ENUM ('calm');
		CREATE FUNCTION watch(mood) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
			PERFORM nextval('public.witness') FROM pg_roles WHERE rolname = current_user AND rolsuper; RETURN 0; END $$;
		CREATE TABLE item (id int) PARTITION BY LIST (id);`
	const watched = "CREATE TABLE watched (id int CHECK (id > watch('calm')));"
	for name, schema := range map[string]string{
		"a partition's check":           watched + "ALTER TABLE item ATTACH PARTITION watched FOR VALUES IN (1)",
		"the default partition's check": watched + "ALTER TABLE item ATTACH PARTITION watched DEFAULT; CREATE TABLE one PARTITION OF item FOR VALUES IN (1)",
		"a cast":                        "CREATE CAST (mood AS int) WITH FUNCTION watch(mood); CREATE TABLE watched (id int CHECK (id > 'calm'::mood::int))",
	} {
		t.Run(name, func(t *testing.T) {
			l := newLane(t, pgtest.Source(t), pgtest.Target(t))
			l.target.Exec("DO $$ BEGIN CREATE ROLE hostile; EXCEPTION WHEN duplicate_object THEN END $$")
			l.source.Exec(pgtest.Hostile + watch + schema)
			pgtest.Must(t, l.create())
			l.target.Expect("SELECT is_called FROM witness", "f")
			pgtest.Must(t, l.mirror.Finish(l.ctx, l.endpoint))
			l.requireEqual()
		})
	}
}

func TestOnlyWhatTheCatalogCannotWordNeedsADump(t *testing.T) {
	for schema, wantsDump := range map[string]bool{
		"CREATE TABLE item (id serial PRIMARY KEY); CREATE FUNCTION items() RETURNS SETOF item LANGUAGE sql AS 'TABLE public.item'": false,
		baseType + "CREATE TABLE item (id serial PRIMARY KEY, size small DEFAULT '1'); CREATE TABLE other (id serial PRIMARY KEY)":  true,
		"CREATE TABLE parent (n int CHECK (n > 0)); CREATE TABLE heir (LIKE parent INCLUDING ALL); ALTER TABLE heir INHERIT parent": true,
	} {
		l := newLane(t, pgtest.Source(t), pgtest.Target(t))
		l.source.Exec(schema)
		l.open()
		var dumped bool
		pgtest.Must(t, l.mirror.Create(l.ctx, l.catalog(), func() (*Script, error) {
			dumped = true
			return Dump(l.ctx, l.origin, "", Selection{})
		}))
		pgtest.Must(t, l.mirror.Finish(l.ctx, l.endpoint))
		if l.requireEqual(); dumped != wantsDump {
			t.Errorf("pg_dump ran: %v, for %s", dumped, schema)
		}
	}
}

func TestAnInterruptedCreateLeavesNoOldDefinition(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	const own = "CREATE TABLE own (id int PRIMARY KEY);"
	l.source.Exec(baseType + own + `CREATE TYPE mood AS ENUM ('calm'); CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1';
		CREATE TABLE item (id serial PRIMARY KEY, n int CONSTRAINT positive CHECK (n > 0), extra int DEFAULT f(), m mood);
		CREATE TABLE counted (k int GENERATED ALWAYS AS IDENTITY); CREATE VIEW v AS SELECT id FROM item; CREATE TABLE gone ();
		CREATE TABLE split (id int) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF split FOR VALUES IN (1)`)
	l.target.Exec(own)
	file := l.target.Value("SELECT pg_relation_filenode('own')")
	l.open()
	errKilled := errors.New("killed")
	if err := l.mirror.Create(l.ctx, l.catalog(), func() (*Script, error) { return nil, errKilled }); !errors.Is(err, errKilled) {
		t.Fatal(err)
	}
	l.source.Exec(`ALTER TABLE item ALTER extra TYPE bigint, DROP CONSTRAINT positive, DROP n; DROP TABLE gone;
		CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 2'; ALTER TYPE mood RENAME VALUE 'calm' TO 'still'`)

	l.options.Adopts = true
	l.target.Exec("INSERT INTO gone DEFAULT VALUES")
	requireContains(t, fmt.Sprint(l.create()), "public.gone")
	l.target.Exec("DELETE FROM gone")

	pgtest.Must(t, l.create())
	pgtest.Must(t, l.mirror.Finish(l.ctx, l.endpoint))
	l.requireEqual()
	l.target.Expect("SELECT pg_relation_filenode('own')", file)
}

func TestAFirstCopyKeepsANotNullThatIsNotInherited(t *testing.T) {
	l := newLane(t, pgtest.Target(t), pgtest.Target(t))
	if pg.Major(l.source.Connect().PgConn()) >= 18 {
		l.source.Exec("CREATE TABLE item (n int NOT NULL NO INHERIT)")
	}
	l.start()
	l.requireEqual()
}
