package partition

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// Follow makes another database able to hold the table's rows: it creates the
// table there with the same indexes, or adds the columns that it lacks. It
// never drops a column, since older rows have values in it. In a column that it
// adds, those rows get what history says.
func (t *Table) Follow(ctx context.Context, from pg.Querier, to *pgx.Conn, history History) error {
	if err := t.followTypes(ctx, from, to); err != nil {
		return err
	}
	columns, err := t.definitions(ctx, from, to)
	if err != nil {
		return err
	}
	target, err := pg.LoadTable(ctx, to, t.Name)
	if _, absent := errors.AsType[*pg.NoTableError](err); absent {
		return t.createIn(ctx, from, to, columns)
	}
	if err != nil {
		return err
	}
	changes, err := t.changes(target, columns, history)
	if err != nil || len(changes) == 0 {
		return err
	}
	return pg.WithShortLocks(ctx, to, "alter "+t.Name.String(), func(tx pgx.Tx) error {
		sql := "ALTER TABLE " + t.Name.SQL() + " " + strings.Join(changes, ", ")
		for _, c := range t.Columns {
			if target.Column(c.Name) == nil && history.Column(c.Name).Expression != "" {
				sql += "; ALTER TABLE " + t.Name.SQL() + " ALTER " + pg.Ident(c.Name) + " DROP EXPRESSION"
			}
		}
		return t.addColumns(ctx, tx, target, sql)
	})
}

// constant matches the defaults that mean the same in every database.
var constant = regexp.MustCompile(`^('([^']|'')*'(::[\w ."\[\](),]+)?|[0-9.]+|true|false)$`)

// definition is the SQL for a column.
type definition struct{ column, withDefault string }

// definitions gives the SQL for each column. A generated column becomes a plain
// one that keeps its values.
func (t *Table) definitions(ctx context.Context, from pg.Querier, to *pgx.Conn) (map[string]definition, error) {
	type detail struct{ Name, Type, Default string }
	rows, _ := from.Query(ctx, `SELECT attname::text, format_type(atttypid, atttypmod), coalesce(pg_get_expr(adbin, adrelid), '')
		FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
		WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped`, t.OID) // CollectRows reports the error
	details, err := pgx.CollectRows(rows, pgx.RowToStructByPos[detail])
	if err != nil {
		return nil, err
	}
	definitions := map[string]definition{}
	for _, d := range details {
		sql := pg.Ident(d.Name) + " " + d.Type
		collated, err := t.Collations[d.Name].follow(ctx, from, to)
		if err != nil {
			return nil, err
		}
		if collated {
			sql += t.Collations[d.Name].Clause()
		}
		defined := definition{sql, sql}
		if constant.MatchString(d.Default) {
			defined.withDefault += " DEFAULT " + t.unchecked(d.Name, d.Default)
		}
		definitions[d.Name] = defined
	}
	for _, c := range t.Columns {
		if definitions[c.Name].column == "" {
			return nil, fmt.Errorf("column %s of %s was changed just now; run again", pg.Ident(c.Name), t.Name)
		}
	}
	return definitions, nil
}

// unchecked spells a column's constant so that parsing it runs no domain's check.
func (t *Table) unchecked(column, value string) string {
	end := strings.LastIndex(value, "'::")
	if c := t.Column(column); c == nil || !c.CheckedInput || end < 0 {
		return value
	}
	return value[:end] + "'::text" + value[end+1:]
}

func (t *Table) changes(target *pg.Table, definitions map[string]definition, history History) ([]string, error) {
	var changes []string
	for _, c := range t.Columns {
		switch held := target.Column(c.Name); {
		case held == nil:
			changes = append(changes, "ADD COLUMN "+definitions[c.Name].column+t.olderRows(c, history.Column(c.Name)))
		case held.Type != c.Type:
			return nil, &pg.UserError{
				What: fmt.Sprintf("column %s of %s is %s there, and %s in the stage before", pg.Ident(c.Name), t.Name, held.Type, c.Type),
				Next: fmt.Sprintf("run ALTER TABLE %s ALTER COLUMN %s TYPE %s%s there, with the same USING clause if the first stage's had one",
					t.Name, pg.Ident(c.Name), c.Type, t.Collations[c.Name].Clause()),
			}
		}
	}
	for _, held := range target.Columns {
		if c := t.Column(held.Name); held.NotNull && (c == nil || !c.NotNull) && !inKey(target, held.Name) {
			changes = append(changes, "ALTER COLUMN "+pg.Ident(held.Name)+" DROP NOT NULL")
		}
	}
	return changes, nil
}

// olderRows is the clause that gives an added column its values in the rows that are there.
func (t *Table) olderRows(c pg.Column, tracked TrackedColumn) string {
	switch {
	case tracked.Expression != "":
		return " GENERATED ALWAYS AS (" + tracked.Expression + ") STORED"
	case tracked.Older != nil:
		return " DEFAULT " + t.unchecked(c.Name, pg.Literal(*tracked.Older)+"::"+c.Type)
	}
	return ""
}

func inKey(t *pg.Table, column string) bool {
	for _, part := range t.Key {
		if part.Column == column {
			return true
		}
	}
	return false
}

const indexesSQL = `SELECT ARRAY(
  SELECT coalesce(
    (SELECT format('ALTER TABLE %s ADD CONSTRAINT %I %s', i.indrelid::regclass, conname, pg_get_constraintdef(c.oid))
     FROM pg_constraint c WHERE c.conindid = i.indexrelid AND c.conrelid = i.indrelid AND c.contype IN ('p', 'u', 'x')),
    pg_get_indexdef(i.indexrelid))
  FROM pg_index i WHERE i.indrelid = $1 AND i.indisvalid ORDER BY i.indexrelid)`

func (t *Table) createIn(ctx context.Context, from pg.Querier, to *pgx.Conn, definitions map[string]definition) error {
	var indexes []string
	if err := from.QueryRow(ctx, indexesSQL, t.OID).Scan(&indexes); err != nil {
		return err
	}
	columns := make([]string, len(t.Columns))
	for i, c := range t.Columns {
		if columns[i] = definitions[c.Name].withDefault; c.NotNull {
			columns[i] += " NOT NULL"
		}
	}
	if err := ensureSchema(ctx, to, t.Name.Schema); err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, to, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, fmt.Sprintf("CREATE TABLE %s (%s) PARTITION BY RANGE (%s)", t.Name.SQL(), strings.Join(columns, ", "), t.Axis.Column))
		for i := 0; i < len(indexes) && err == nil; i++ {
			err = tryIndex(ctx, tx, indexes[i])
		}
		return err
	})
}

// tryIndex goes on without an index that needs a function or an operator class which the database lacks.
func tryIndex(ctx context.Context, tx pgx.Tx, sql string) error {
	err := pgx.BeginFunc(ctx, tx, func(attempt pgx.Tx) error {
		_, err := attempt.Exec(ctx, sql)
		return err
	})
	if pg.Missing(err) || pg.Code(err) == pg.UndefinedObject {
		slog.Warn("the next stage goes without an index", "index", sql, "cause", err)
		return nil
	}
	return err
}

// Rename gives a later stage's table the name that the first stage's has taken.
func Rename(ctx context.Context, tx pgx.Tx, from, to pg.Name) error {
	if from.Schema != to.Schema {
		if err := ensureSchema(ctx, tx.Conn(), to.Schema); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, "ALTER TABLE "+from.SQL()+" SET SCHEMA "+pg.Ident(to.Schema)); err != nil {
			return err
		}
		from.Schema = to.Schema
	}
	if from == to {
		return nil
	}
	_, err := tx.Exec(ctx, "ALTER TABLE "+from.SQL()+" RENAME TO "+pg.Ident(to.Name))
	return err
}
