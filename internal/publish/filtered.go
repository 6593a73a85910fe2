package publish

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/rows"
	"waybill/internal/schema"
)

// To tell that a row has left a rule's filter, or entered it, the stream must have the row as it was.

// narrowSQL lists the tables under $1 whose replica identity lacks one of the columns $2, each with
// the reason why it must not be made full: that could not be undone, or would make the table's updates fail.
const narrowSQL = `
SELECT n.nspname, c.relname, CASE
  WHEN c.relreplident = 'i' THEN 'its replica identity is an index that lacks a column of where'
  WHEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped)
    THEN 'it has a virtual column, so its replica identity cannot be made full'
  WHEN EXISTS (SELECT FROM pg_publication_rel r WHERE to_jsonb(r) ->> 'prattrs' IS NOT NULL
      AND (r.prrelid = c.oid OR r.prrelid IN (SELECT relid FROM pg_partition_ancestors(c.oid))))
    OR EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 's' AND NOT attisdropped)
      AND EXISTS (SELECT FROM pg_publication p JOIN pg_publication_tables t USING (pubname)
        WHERE to_jsonb(p) ->> 'pubgencols' = 'n' AND t.tablename IN (c.relname, (SELECT relname FROM pg_class WHERE oid = to_regclass($1))))
    THEN 'another publication has only some of its columns, so its replica identity cannot be made full'
  ELSE '' END
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind = 'r' AND c.relreplident <> 'f' AND coalesce(pg_partition_root(c.oid), c.oid) = to_regclass($1)
  AND NOT $2::text[] <@ ARRAY(
    SELECT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey[:indnkeyatts - 1])
    WHERE indrelid = c.oid AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)`

type narrowTable struct {
	pg.Name
	obstacle string
}

func findNarrow(ctx context.Context, q pg.Querier, r *rows.Rule) ([]narrowTable, error) {
	var columns []string
	for _, operand := range r.Reads {
		columns = append(columns, operand.Name)
	}
	if columns == nil {
		return nil, nil
	}
	found, _ := q.Query(ctx, narrowSQL, pg.Once, pg.Name{Schema: r.Schema, Name: r.Table}.SQL(), columns) // CollectRows reports the error
	return pgx.CollectRows(found, func(row pgx.CollectableRow) (t narrowTable, err error) {
		err = row.Scan(&t.Schema, &t.Name.Name, &t.obstacle)
		return t, err
	})
}

// IdentityObstacle says why a table cannot be given the replica identity that its rule needs, or is "".
func IdentityObstacle(ctx context.Context, q pg.Querier, r *rows.Rule) (string, error) {
	tables, err := findNarrow(ctx, q, r)
	for _, t := range tables {
		if t.obstacle != "" {
			return t.obstacle, nil
		}
	}
	return "", err
}

// widenIdentities gives a full replica identity to the filtered tables that need one and can bear it.
func (p publisher) widenIdentities(ctx context.Context) error {
	for _, r := range p.sel.Rules.Active() {
		tables, err := findNarrow(ctx, p.conn, &r)
		if err != nil {
			return err
		}
		for _, t := range tables {
			if t.obstacle != "" || !p.sel.Includes(t.Name, pg.Name{Schema: r.Schema, Name: r.Table}) {
				continue
			}
			err := pg.WithShortLocks(ctx, p.conn, "set the replica identity of "+t.String(), func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, schema.SourceLock+";"+fullIdentitySQL(t.Name))
				return err
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// fullIdentitySQL records the identity that Drop is to restore.
func fullIdentitySQL(table pg.Name) string {
	return fmt.Sprintf(`INSERT INTO waybill.full_identity SELECT oid, relreplident FROM pg_class WHERE oid = %s::regclass
		ON CONFLICT DO NOTHING; ALTER TABLE ONLY %s REPLICA IDENTITY FULL`, pg.Literal(table.SQL()), table.SQL())
}
