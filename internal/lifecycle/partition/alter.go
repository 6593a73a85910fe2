package partition

import (
	"context"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// lendSQL gives the statements that make role $2 the owner of the
// tables in tree $1, and those that undo it. A change of owner swallows the role's grants.
const lendSQL = `SELECT
  coalesce(string_agg(format('ALTER TABLE %s OWNER TO %s;', relid, $2::oid::regrole), ''), ''),
  coalesce(string_agg(format('ALTER TABLE %s OWNER TO %s;', relid, relowner::regrole) || array_to_string(ARRAY(
    SELECT format('GRANT %s ON %s TO %s%s;', privilege_type, relid, grantee::regrole, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
    FROM aclexplode(relacl) WHERE grantee = $2), ''), ''), '')
FROM pg_partition_tree($1::oid) JOIN pg_class c ON c.oid = relid WHERE relowner <> $2`

// addColumns runs an ALTER TABLE that gives target the columns that it lacks of t.
// The old rows' values pass the new columns' domains. If that takes an ordinary
// role's code, the role runs the statement, and owns the table for as long.
func (t *Table) addColumns(ctx context.Context, tx pgx.Tx, target *pg.Table, sql string) error {
	var role change.OID
	for _, c := range t.Columns {
		if role != 0 || target.Column(c.Name) != nil {
			continue
		}
		var err error
		if role, err = pg.CodeRole(ctx, tx, 0, c.Type); err != nil {
			return err
		}
	}
	if role != 0 {
		var lend, takeBack string
		if err := tx.QueryRow(ctx, lendSQL, target.OID, role).Scan(&lend, &takeBack); err != nil {
			return err
		}
		sql = lend + pg.Confinement{Role: role}.SQL(sql, pg.RowCount) + ";" + takeBack
	}
	_, err := tx.Exec(ctx, sql)
	return err
}
