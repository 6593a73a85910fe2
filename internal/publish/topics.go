package publish

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

// JoinLinks adds the tables of a topic that tx is making to the publications of the database's links.
// So not even its first message can be left behind by the rows of its transaction. They must have replica identities.
func JoinLinks(ctx context.Context, tx pgx.Tx, tables []string) error {
	if _, err := tx.Exec(ctx, schema.SourceLock); err != nil {
		return err
	}
	rows, _ := tx.Query(ctx, `SELECT format('ALTER PUBLICATION %I ADD TABLE %s', p.pubname, t)
		FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid, unnest($1::text[]::regclass[]) t
		WHERE r.prrelid = to_regclass($2) AND pg_has_role(p.pubowner, 'USAGE')
			AND NOT EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = t)`,
		tables, pg.MarkerTable.SQL()) // CollectRows reports the error
	statements, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil || len(statements) == 0 {
		return err
	}
	_, err = tx.Exec(ctx, strings.Join(statements, ";"))
	return err
}
