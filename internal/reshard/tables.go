package reshard

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/reconcile"
	"waybill/internal/site"
)

// errChanged means that the new shard's copy can no longer be trusted to follow the log.
var errChanged = errors.New("the copy has to be compared again")

// tables is a placement's tables at one moment.
type tables struct {
	roots  []pg.Name
	leaves []*pg.Table // as the old owner has them

	outward []site.ForeignKey // to every-shard tables, as the new shard has them

	// A shape changes with whatever alters a table's rows and fires no row trigger:
	// a TRUNCATE, a rewrite, a column or a partition that comes or goes.
	fromShape, toShape []leafShape
}

type leafShape struct {
	OID          change.OID
	Schema, Name string
	Columns      string
	Storage      string
	Triggers     string // those of this move
}

const shapeSQL = `
SELECT c.oid, n.nspname, c.relname,
  (SELECT string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attname)
   FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
  format('%s %s %s %s', c.oid, c.relfilenode, c.relnatts,
    ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = c.oid AND (indisprimary OR indisreplident) ORDER BY 1)),
  ARRAY(SELECT format('%s %s', oid, xmin) FROM pg_trigger WHERE tgrelid = c.oid AND starts_with(tgname, $2) ORDER BY 1)::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind = 'r' AND CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid ELSE c.oid END
  IN (SELECT to_regclass(name) FROM unnest($1::text[]) name)
ORDER BY 1, 2`

// placedOn is the placement with its tables as one shard calls them now.
func (m *mover) placedOn(ctx context.Context, q pg.Querier) (*site.Placed, error) {
	own, err := site.ReadMap(ctx, q, m.site)
	if err != nil {
		return nil, err
	}
	if err := own.RequireWholeKeys(); err != nil {
		return nil, err
	}
	placed := own.Named(m.placed.Name)
	if !slices.Equal(placed.Columns(), m.placed.Columns()) {
		return nil, &pg.UserError{
			What: "a key column of placement " + placed.Name + " is being renamed",
			Next: "run this again once every shard has the new name",
		}
	}
	return placed, nil
}

func (m *mover) shape(ctx context.Context, q pg.Querier) ([]leafShape, error) {
	placed, err := m.placedOn(ctx, q)
	if err != nil {
		return nil, err
	}
	var roots []string
	for _, table := range placed.Tables {
		roots = append(roots, table.SQL())
	}
	rows, _ := q.Query(ctx, shapeSQL, roots, m.log().name()+"_") // CollectRows reports the error
	shape, err := pgx.CollectRows(rows, pgx.RowToStructByPos[leafShape])
	if err != nil {
		return nil, fmt.Errorf("describe the tables of %s: %w", m.placed.Name, err)
	}
	return shape, nil
}

// survey describes the placement's tables, which both shards must have alike.
func (m *mover) survey(ctx context.Context) (t tables, err error) {
	if t.fromShape, err = m.shape(ctx, m.from.conn); err != nil {
		return t, err
	}
	if t.toShape, err = m.shape(ctx, m.to.conn); err != nil {
		return t, err
	}
	var names []pg.Name
	for _, leaf := range t.fromShape {
		names = append(names, pg.Name{Schema: leaf.Schema, Name: leaf.Name})
		if !slices.ContainsFunc(t.toShape, leaf.like) {
			return t, &pg.UserError{
				What:  fmt.Sprintf("cannot move %s to %s", m, m.to.Name),
				Cause: fmt.Sprintf("it has no table %s with the columns (%s)", names[len(names)-1], leaf.Columns),
				Next:  "give both shards the same schema",
			}
		}
	}
	placed, err := m.placedOn(ctx, m.from.conn)
	if err != nil {
		return t, err
	}
	m.placed, t.roots = placed, slices.Clone(placed.Tables)
	if _, err := m.outwardKeys(ctx, m.from); err != nil {
		return t, err
	}
	if t.outward, err = m.outwardKeys(ctx, m.to); err != nil {
		return t, err
	}
	described, err := pg.LoadTables(ctx, m.from.conn, slices.Concat(names, t.roots)...)
	if err != nil {
		return t, err
	}
	for _, name := range names {
		if described[name] == nil {
			return t, fmt.Errorf("%w: table %s is gone", errChanged, name)
		}
		t.leaves = append(t.leaves, described[name])
	}
	if err := pg.RequireSafeReads(ctx, m.from.conn, t.leaves...); err != nil {
		return t, err
	}
	t.roots = slices.DeleteFunc(t.roots, func(name pg.Name) bool { return described[name] == nil })
	if len(t.roots) == 0 {
		return t, &pg.UserError{What: fmt.Sprintf("shard %s has none of the tables of placement %s", m.from.Name, m.placed.Name), Next: "create them, or if a link fills this site, run " + m.site.Command("sync", "--once")}
	}
	return t, nil
}

func (a leafShape) like(b leafShape) bool {
	return a.Schema == b.Schema && a.Name == b.Name && a.Columns == b.Columns
}

// requireShape returns errChanged unless the tables that q sees are as they were.
func (m *mover) requireShape(ctx context.Context, q pg.Querier, shard string, was []leafShape) error {
	now, err := m.shape(ctx, q)
	if err == nil && !slices.Equal(now, was) {
		return fmt.Errorf("%w: a table on %s was truncated, rewritten or altered", errChanged, shard)
	}
	return err
}

func (m *mover) scopes(t tables) []reconcile.Scope {
	scopes := make([]reconcile.Scope, len(t.leaves))
	for i, leaf := range t.leaves {
		scopes[i] = reconcile.Scope{Table: leaf.Name, View: m.rowsOf(leaf.Root)}
	}
	return scopes
}

// deleteBlocks is how much of a table one transaction of deleteRange reads: 16 MiB.
const deleteBlocks = 2048

// deleteRange removes the range's rows from a shard that does not own them, unseen by any link.
func (m *mover) deleteRange(ctx context.Context, e end, activity string) error {
	leaves, err := m.shape(ctx, e.conn)
	if err != nil {
		return err
	}
	placed, err := m.placedOn(ctx, e.conn)
	if err != nil {
		return err
	}
	task := progress.Start(ctx, activity, 0, progress.Rows)
	defer task.Done()
	for _, leaf := range leaves {
		name := pg.Name{Schema: leaf.Schema, Name: leaf.Name}
		table, err := pg.LoadTable(ctx, e.conn, name)
		if err != nil {
			return err
		}
		via := table.Confinement(pg.AllColumns)
		var blocks int64
		err = pg.WithShortLocks(ctx, e.conn, "read "+name.String(), func(tx pgx.Tx) error {
			return tx.QueryRow(ctx, "SELECT pg_relation_size($1::text::regclass) / current_setting('block_size')::int", name.SQL()).Scan(&blocks)
		})
		for first, done := int64(0), false; err == nil && !done; first += deleteBlocks {
			part := fmt.Sprintf("ctid >= '(%d,0)' AND ctid < '(%d,0)'", first, first+deleteBlocks)
			if done = first+deleteBlocks >= blocks; done {
				part = "true" // a VACUUM FULL may have moved rows behind the earlier parts
			}
			err = pg.WithShortLocks(ctx, e.conn, "delete from "+name.String(), func(tx pgx.Tx) error {
				if _, err := tx.Exec(ctx, pg.OriginMove.MarkSQL()); err != nil {
					return err
				}
				// Another table may have taken the name since it was listed.
				deleted, err := via.Exec(ctx, e.conn.PgConn(), fmt.Sprintf("DELETE FROM ONLY %s WHERE %s AND tableoid = %d AND (%s) IS TRUE",
					via.Table().SQL(), part, leaf.OID, placed.For(table.Root).Rows(m.r.Set()).Where()))
				task.Add(deleted)
				return err
			})
		}
		if err != nil {
			return fmt.Errorf("delete the range's rows from %s on %s: %w", name, e.Name, err)
		}
	}
	return nil
}
