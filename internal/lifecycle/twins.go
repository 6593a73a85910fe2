package lifecycle

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

// twins finds the rows that exist in two places by their values, where no receipt can. It
// counts equal rows, so a table without a key keeps those of its duplicates that have no twin.
type twins struct {
	conn    *pgx.Conn // has the hashes of the rows that exist elsewhere
	table   *partition.Table
	columns []string
}

var twinsTable = pg.Name{Schema: "pg_temp", Name: "waybill_twins"}

func newTwins(ctx context.Context, conn *pgx.Conn, table *partition.Table) (twins, error) {
	_, err := conn.Exec(ctx, "DROP TABLE IF EXISTS "+twinsTable.SQL()+"; CREATE TABLE "+twinsTable.SQL()+" (hash bytea)")
	return twins{conn, table, table.Stored()}, err
}

func (t twins) hash() string {
	return "sha256(textsend(ROW(" + pg.Idents(t.columns) + ")::text))"
}

// add takes note of some rows, which another session reads.
func (t twins) add(ctx context.Context, from *pgx.Conn, elsewhere rows.Query) error {
	if from == t.conn {
		_, err := from.Exec(ctx, "INSERT INTO "+twinsTable.SQL()+" SELECT "+t.hash()+" FROM "+elsewhere.SQL())
		return err
	}
	return pipe(ctx, from, "SELECT "+t.hash()+" FROM "+elsewhere.SQL(), t.conn, twinsTable)
}

// among is a query for some columns of those of the rows that have a twin.
func (t twins) among(here rows.Query, columns string) string {
	return fmt.Sprintf(`SELECT %s FROM (SELECT *, row_number() OVER (PARTITION BY hash) nth FROM (SELECT %[1]s, %s hash FROM %s) hashed) numbered
		JOIN (SELECT hash, count(*) FROM %s GROUP BY 1) elsewhere USING (hash) WHERE nth <= count`, columns, t.hash(), here.SQL(), twinsTable.SQL())
}

// remove deletes the rows in a window of a partition that have a twin.
func (t twins) remove(ctx context.Context, p partition.Partition, window segment.Window) (removed int64, err error) {
	here := rows.Query{From: p.Name.SQL(), View: rows.Condition(t.table.Axis.Where(window))}
	doomed := here.And(rows.Condition("(tableoid, ctid) IN (" + t.among(here, "tableoid, ctid") + ")"))
	err = pg.WithShortLocks(ctx, t.conn, "remove rows from "+p.Name.String(), func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, partition.Origin.MarkSQL()); err != nil {
			return err
		}
		write := partition.Write{Events: partition.Delete, Partitions: []partition.Partition{p}, Catalog: tx}
		removed, err = t.table.Remove(ctx, tx, write, doomed.SQL())
		return err
	})
	return removed, err
}

// addFiles takes note of the rows in a shelf's files of the table that reach into some windows.
func (s *session) addFiles(ctx context.Context, t twins, sh *shard, on shelf, subject *string, moments []segment.Window) error {
	files, err := s.inventory(ctx, on)
	if err != nil {
		return err
	}
	for _, f := range files {
		if f.missing || !f.vague && s.tableOf(f) != t.table.Name || !slices.ContainsFunc(moments, f.window().Overlaps) {
			continue
		}
		live := func(h hold) bool { return h.Kept >= f.origin() && h.held().Overlaps(f.window()) }
		if f.Archived && slices.ContainsFunc(s.kept, live) { // rows that were kept have twins there, and must stay
			continue
		}
		if err := s.requireIntact(ctx, on, f); err != nil {
			return err
		}
		if err := s.unpack(ctx, sh, on, f, subject, func(u unpacked) error { return t.add(ctx, u.conn, u.rows) }); err != nil {
			return err
		}
	}
	return nil
}
