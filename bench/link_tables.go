package main

import (
	"context"
	"errors"
	"fmt"
	"log"
)

// manyTables runs once at each size: it looks for growth that is worse than linear, which noise does not hide.
func manyTables(ctx context.Context, e *env) error {
	const growth = 10
	few, err := withTables(ctx, e, e.scaled(200))
	if err != nil {
		return err
	}
	many, err := withTables(ctx, e, e.scaled(200)*growth)
	if err != nil {
		return err
	}
	for i := range few {
		e.atMost(fmt.Sprintf("%s, then %s", few[i], many[i]), many[i].elapsed.Seconds()/few[i].elapsed.Seconds(), "x", growth)
	}
	return nil
}

const quickly = "SET synchronous_commit = off"

// forEach runs sql with each number up to n in place of its %s, one transaction at a time.
func forEach(n int, sql string) string {
	return fmt.Sprintf("DO $$ BEGIN FOR i IN 1..%d LOOP EXECUTE format('%s', i); COMMIT; END LOOP; END $$", n, sql)
}

func withTables(ctx context.Context, e *env, tables int) (figures []figure, err error) {
	r, err := e.ownSource(ctx, quickly,
		forEach(tables, "CREATE TABLE t%s (id int PRIMARY KEY, n int); INSERT INTO t%1$s SELECT k, %1$s FROM generate_series(1, 10) k"))
	if err != nil {
		return nil, err
	}
	for _, step := range []struct {
		name, sql string
		command   []string
	}{
		{"first copy", "", []string{"sync", "--once"}},
		{"an update of each table", forEach(tables, "UPDATE t%s SET n = -n WHERE id = 1"), []string{"sync", "--once"}},
		{"an idle sync", "", []string{"sync", "--once"}},
		{"one ALTER TABLE", "ALTER TABLE t1 ADD COLUMN note text", []string{"sync", "--once"}},
		{"verify of rows only", "", []string{"verify", "--rows-only"}},
		{"verify", "", []string{"verify"}},
		{"check, which compares definitions", "", []string{"check"}},
	} {
		if err := r.from.exec(ctx, quickly, step.sql); err != nil {
			return nil, err
		}
		s, err := r.waybill(ctx, step.command...)
		if err != nil {
			return nil, err
		}
		figures = append(figures, figure{name: fmt.Sprintf("%s, %d tables:", step.name, tables), sample: s})
		log.Printf("  %s", figures[len(figures)-1])
	}
	const everyRow = `(SELECT query_to_xml(format('SELECT t::text FROM %I t ORDER BY id', tablename), false, true, '')
		FROM pg_tables WHERE schemaname = 'public')`
	return figures, errors.Join(requireEqual(ctx, []string{everyRow}, r.from, r.to), r.unlink(ctx), r.from.drop(ctx))
}
