package lifecycle

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
)

// condition is the user's SQL for choosing rows. The empty one chooses all.
type condition string

// SQL is never NULL. The line break ends a comment.
func (c condition) SQL() string {
	if c == "" {
		return "true"
	}
	return "((" + string(c) + "\n) IS TRUE)"
}

// lendPath lets the rest of a transaction find the names and operators that the application's sessions would.
func (c condition) lendPath(ctx context.Context, tx pgx.Tx) error {
	path, err := pg.OperatorPath(ctx, tx, string(c))
	if err == nil {
		_, err = tx.Exec(ctx, path.SetSQL())
	}
	return err
}

// within runs work in a transaction in which the condition can be read.
func (c condition) within(ctx context.Context, conn *pgx.Conn, work func(pgx.Tx) error) error {
	return pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
		if err := c.lendPath(ctx, tx); err != nil {
			return err
		}
		return work(tx)
	})
}

// fits reports whether a table has the condition's columns. It refuses anything but one whole
// expression: text that closed a parenthesis, or began a statement, could not stand in brackets too.
func (c condition) fits(ctx context.Context, sh *shard, table *partition.Table) (bool, error) {
	if err := partition.RequireVisible(ctx, sh.control, table.Name); err != nil {
		return false, fmt.Errorf("%s: %w", sh.Name, err)
	}
	if c == "" {
		return true, nil
	}
	err := c.within(ctx, sh.control, func(tx pgx.Tx) error {
		sql := fmt.Sprintf("SELECT ARRAY[%s\n] FROM %s WHERE %s", string(c), table.Name.SQL(), c.SQL())
		_, err := tx.Conn().PgConn().Prepare(ctx, "", sql, nil)
		return err
	})
	if err == nil || pg.Code(err) == pg.UndefinedColumn {
		return err == nil, nil
	}
	return false, &pg.UserError{
		What: fmt.Sprintf("--where cannot be read for %s on %s", table.Name, sh.Name),
		Next: `write one condition on the table's own columns, such as "customer_id = 7"`, Err: err,
	}
}

// reads reports whether the condition, which fits a table, cannot do without one of its columns.
func (c condition) reads(ctx context.Context, sh *shard, table *partition.Table, column string) (bool, error) {
	var others []string
	for _, other := range table.Columns {
		if other.Name != column {
			others = append(others, other.Name)
		}
	}
	err := c.within(ctx, sh.control, func(tx pgx.Tx) error {
		sql := fmt.Sprintf("SELECT FROM (SELECT %s FROM %s) %s WHERE %s", pg.Idents(others), table.Name.SQL(), pg.Ident(table.Name.Name), c.SQL())
		_, err := tx.Conn().PgConn().Prepare(ctx, "", sql, nil)
		return err
	})
	if pg.Code(err) == pg.UndefinedColumn || pg.Missing(err) {
		return true, nil
	}
	return false, err
}

func (c condition) fitsNone(tables []pg.Name) error {
	names := make([]string, len(tables))
	for i, name := range tables {
		names[i] = name.String()
	}
	return &pg.UserError{
		What: fmt.Sprintf("--where %q names a column that does not exist in %s", string(c), strings.Join(names, " or ")),
		Next: "correct it; text goes in single quotes",
	}
}
