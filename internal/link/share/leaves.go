package share

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

// ListLeaves lists the selected tables that hold rows.
func ListLeaves(ctx context.Context, q pg.Querier, selection schema.Selection) ([]schema.Leaf, error) {
	rows, _ := q.Query(ctx, `SELECT c.oid, n.nspname, c.relname, coalesce(rn.nspname, n.nspname), coalesce(r.relname, c.relname),
			coalesce(r.oid, c.oid)
		FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		LEFT JOIN pg_class r ON r.oid = CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid END
		LEFT JOIN pg_namespace rn ON rn.oid = r.relnamespace
		WHERE c.relkind = 'r' AND `+pg.UserSchemas+` AND `+pg.UserRelation+`
		ORDER BY 2, 3`, pg.Once) // CollectRows reports the error
	leaves, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (leaf schema.Leaf, err error) {
		err = row.Scan(&leaf.OID, &leaf.Name.Schema, &leaf.Name.Name, &leaf.Root.Schema, &leaf.Root.Name, &leaf.RootOID)
		return leaf, err
	})
	if err != nil {
		return nil, fmt.Errorf("list tables: %w", err)
	}
	return slices.DeleteFunc(leaves, func(leaf schema.Leaf) bool { return !selection.Includes(leaf.Name, leaf.Root) }), nil
}
