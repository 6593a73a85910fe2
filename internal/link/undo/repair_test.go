package undo_test

import (
	"slices"
	"testing"

	"waybill/internal/fault"
	"waybill/internal/link"
	"waybill/internal/link/state"
	"waybill/internal/link/undo"
	"waybill/internal/pgtest"
)

func TestHistoryGoesOnWhileALargeTableIsRepaired(t *testing.T) {
	t.Parallel()
	const rows = "SELECT id, md5(big::text) FROM big"
	// After each of these but the first, the lane must wait for the repair.
	for name, last := range map[string]string{
		"few changes":      "DELETE FROM big WHERE id < 10",
		"too many to keep": "UPDATE big SET pad = repeat(id::text, 2000)",
		"truncated":        "TRUNCATE big",
		"altered":          "ALTER TABLE big RENAME pad TO filler; UPDATE big SET filler = 'second' WHERE id = 1",
	} {
		t.Run(name, func(t *testing.T) {
			p := newPair(t, `CREATE TABLE tick (n serial PRIMARY KEY); CREATE TABLE big (id int PRIMARY KEY, pad text);
				INSERT INTO big SELECT g, repeat('x', 900) FROM generate_series(1, 6000) g`)
			p.sync()
			p.target.Exec("UPDATE big SET pad = 'mine' WHERE id > 5000")
			var made []string
			var before [][]string
			write := func(sql string) {
				before, made = append(before, p.source.Query(rows)), append(made, p.commit(sql))
			}
			ctx := fault.With(p.ctx, func(step string) error {
				if step != "preloaded" || made != nil {
					return nil
				}
				for _, sql := range []string{"UPDATE big SET pad = 'first' WHERE id IN (1, 6000)", "UPDATE big SET id = -id WHERE id = 6000"} {
					write(sql)
					p.target.Await("SELECT max(n) FROM tick", p.source.Value("INSERT INTO tick DEFAULT VALUES RETURNING n"))
				}
				write(last)
				return nil
			})
			_, err := link.Resync(ctx, p.spec, state.ResyncOptions{Tables: []string{"big"}})
			pgtest.Must(t, err)
			if made == nil {
				t.Fatal("the table was repaired with the lane held")
			}
			write("INSERT INTO big VALUES (0, 'after'); DELETE FROM big WHERE id = -6000")
			p.sync()
			pgtest.Equal(t, p.source, p.target)
			if gaps := p.list(undo.Query{}).Gaps; len(gaps) > 0 {
				t.Errorf("%+v", gaps)
			}
			for i, id := range slices.Backward(made) {
				if r := p.run(undo.Options{Apply: true}, id); !r.Applied {
					t.Fatalf("the undo of change %d: %+v", i, r)
				}
				pgtest.SameLines(t, before[i], p.source.Query(rows))
			}
		})
	}
}
