package partition

import (
	"context"
	"errors"

	"waybill/internal/pg"
)

// ErrManaged reports a table whose partitions another tool makes.
var ErrManaged = errors.New("pg_partman makes its partitions")

const partmanConfigsSQL = `SELECT ARRAY(SELECT c.oid::regclass::text FROM pg_class c
	JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = 'parent_table'
	WHERE c.relname = 'part_config' AND c.relkind = 'r'
	AND has_schema_privilege(c.relnamespace, 'USAGE') AND has_table_privilege(c.oid, 'SELECT'))`

// refuseManaged keeps our partitions out of pg_partman's tables. It reads times
// from their names, and one that it cannot read stops its maintenance.
func (t *Table) refuseManaged(ctx context.Context, q pg.Querier) error {
	var configs []string
	if err := q.QueryRow(ctx, partmanConfigsSQL).Scan(&configs); err != nil {
		return err
	}
	for _, config := range configs {
		var managed bool
		err := q.QueryRow(ctx, "SELECT EXISTS (SELECT FROM "+config+" WHERE parent_table = $1)", t.Name.Schema+"."+t.Name.Name).Scan(&managed)
		if err != nil {
			return err
		}
		if managed {
			return &pg.UserError{What: "it must not get one from Waybill", Next: "have pg_partman create it, or delete the table's row from " + config, Err: ErrManaged}
		}
	}
	return nil
}
