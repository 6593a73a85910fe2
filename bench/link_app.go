package main

import (
	"context"
	"errors"
	"fmt"
)

const appTables = 20

// appTable has wide rows and five indexes.
const appTable = `CREATE TABLE app%s (id int8 PRIMARY KEY, token uuid UNIQUE, owner int, state text, created timestamptz, title text, details jsonb);
	CREATE INDEX ON app%1$s (owner, created); CREATE INDEX ON app%1$s (state); CREATE INDEX ON app%1$s (title)`

// appTransactions each add three rows to a table, change an earlier one and sometimes delete another. Few keys repeat.
const appTransactions = `DO $$
DECLARE tbl text; next int8;
BEGIN
  FOR i IN 0..%d - 1 LOOP
    tbl := 'app' || 1 + i %% %d;
    next := 3 * (i / %[2]d);
    EXECUTE format($sql$
      WITH changed AS (UPDATE %%1$s SET state = 'paid', details = details || '{"paid": true}' WHERE id = $2),
        deleted AS (DELETE FROM %%1$s WHERE id = $2 - 1 AND $1 %%%% 4 = 0)
      INSERT INTO %%1$s SELECT id, gen_random_uuid(), random() * 10000, 'new', now(), md5(id::text) || ' ' || md5(random()::text),
        jsonb_build_object('lines', ARRAY[id, id + 1, id + 2], 'note', repeat(md5(random()::text), 12))
      FROM generate_series($1, $1 + 2) id$sql$, tbl) USING next, (random() * (next - 1))::int8;
    COMMIT;
  END LOOP;
END $$`

func appBacklog(ctx context.Context, e *env) error {
	source, err := e.newDB(ctx, e.source)
	if err == nil {
		err = source.exec(ctx, forEach(appTables, appTable), createMark)
	}
	if err != nil {
		return err
	}
	p, err := e.newPair(ctx, source)
	if err != nil {
		return err
	}
	var tables []string
	for i := range appTables {
		tables = append(tables, fmt.Sprint("app", i+1))
	}
	err = e.drainPair(ctx, p, tables, forEach(appTables, "TRUNCATE app%s"), 1.5, func(source *db) error {
		return source.exec(ctx, quickly, "SET enable_seqscan = off", fmt.Sprintf(appTransactions, e.scaled(50_000), appTables))
	})
	return errors.Join(err, p.ours.unlink(ctx), p.builtIn.unsubscribe(ctx), source.drop(ctx))
}

// largeObjects has no peer, since built-in replication leaves them out.
func largeObjects(ctx context.Context, e *env) error {
	r, err := e.ownSource(ctx, quickly, fmt.Sprintf(`DO $$ BEGIN FOR i IN 1..%d LOOP
		PERFORM lo_from_bytea(1000000 + i, convert_to(repeat(md5(i::text), 32), 'UTF8')); COMMIT; END LOOP; END $$`, e.scaled(100_000)))
	if err != nil {
		return err
	}
	for _, step := range []struct{ name, sql string }{
		{"first copy", ""}, {"a sync with none changed", ""}, {"a sync with one changed", "SELECT lo_put(1000001, 0, 'changed')"},
	} {
		if err := r.from.exec(ctx, step.sql); err != nil {
			return err
		}
		s, err := r.once(ctx)
		if err != nil {
			return err
		}
		e.note("%s", figure{name: step.name, sample: s})
	}
	const pages = "(SELECT loid, pageno, data FROM pg_largeobject)"
	return errors.Join(requireEqual(ctx, []string{pages}, r.from, r.to), r.unlink(ctx), r.from.drop(ctx))
}
