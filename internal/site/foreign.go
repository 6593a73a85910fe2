package site

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// ForeignKey is one as its user wrote it, without the copies that partitions inherit.
type ForeignKey struct {
	Name          string   `json:"name"`
	On            pg.Name  `json:"on"`         // the table or partition that has it
	References    pg.Name  `json:"references"` // the one that it names
	Table         pg.Name  `json:"table"`      // the root of On
	Parent        pg.Name  `json:"parent"`     // the root of References
	Columns       []string `json:"columns"`
	ParentColumns []string `json:"parent_columns"`
	Operators     []string `json:"operators"` // each takes the parent's column first
	Valid         bool     `json:"valid"`
	Definition    string   `json:"definition"`
}

const foreignKeysSQL = `
SELECT json_build_object('name', conname, 'on', conrelid::regclass, 'references', confrelid::regclass,
  'table', coalesce(pg_partition_root(conrelid), conrelid::regclass),
  'parent', coalesce(pg_partition_root(confrelid), confrelid::regclass),
  'columns', parts.own, 'parent_columns', parts.theirs, 'operators', parts.operators,
  'valid', convalidated, 'definition', pg_get_constraintdef(k.oid))
FROM pg_constraint k JOIN pg_namespace n ON n.oid = k.connamespace, LATERAL (
  SELECT array_agg(a.attname ORDER BY place), array_agg(b.attname ORDER BY place),
    array_agg(format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname) ORDER BY place)
  FROM unnest(conkey, confkey, conpfeqop) WITH ORDINALITY part(own, theirs, operator, place)
  JOIN pg_attribute a ON (a.attrelid, a.attnum) = (conrelid, part.own)
  JOIN pg_attribute b ON (b.attrelid, b.attnum) = (confrelid, part.theirs)
  JOIN pg_operator o ON o.oid = part.operator) parts(own, theirs, operators)
WHERE contype = 'f' AND conparentid = 0 AND ` + pg.UserSchemas + `
ORDER BY conrelid::regclass::text, conname`

// ReadForeignKeys lists a database's.
func ReadForeignKeys(ctx context.Context, q pg.Querier) ([]ForeignKey, error) {
	rows, _ := q.Query(ctx, foreignKeysSQL, pg.Once) // CollectRows reports the error
	keys, err := pgx.CollectRows(rows, pgx.RowTo[ForeignKey])
	if err != nil {
		return nil, fmt.Errorf("read the foreign keys: %w", err)
	}
	return keys, nil
}

func (k ForeignKey) String() string { return fmt.Sprintf("foreign key %s of %s", k.Name, k.On) }

// Referring is the column that refers to one of the parent's, or "".
func (k ForeignKey) Referring(parentColumn string) string {
	if at := slices.Index(k.ParentColumns, parentColumn); at >= 0 {
		return k.Columns[at]
	}
	return ""
}

// Joins is SQL that holds for a row called t and its parent, called p.
func (k ForeignKey) Joins() string {
	var matches []string
	for i, column := range k.Columns {
		matches = append(matches, fmt.Sprintf("p.%s %s t.%s", pg.Ident(k.ParentColumns[i]), k.Operators[i], pg.Ident(column)))
	}
	return strings.Join(matches, " AND ")
}

// Orphaned is SQL that holds for a row, called t, whose parent is not there.
func (k ForeignKey) Orphaned() string {
	return fmt.Sprintf("num_nulls(%s) = 0 AND NOT EXISTS (SELECT FROM %s p WHERE %s)", pg.Idents(k.Columns), k.References.SQL(), k.Joins())
}

// Tears reports whether the map can put a row and its parent on different shards.
func (m *Map) Tears(k ForeignKey) (o Obstacle, torn bool) {
	child, parent := m.Placed(k.Table), m.Placed(k.Parent)
	o.Table, o.Fix = k.Table, "waybill range plan prints a placement that keeps them together, and the SQL that it needs"
	switch {
	case parent == nil:
		return o, false
	case child == nil:
		o.What = fmt.Sprintf("%s, which is on every shard, refers to %s, which placement %s spreads over them", k, k.Parent, parent.Name)
	case child.Name != parent.Name:
		o.What = fmt.Sprintf("%s refers to %s, and placements %s and %s move apart", k, k.Parent, child.Name, parent.Name)
	case !slices.EqualFunc(child.Columns(), parent.Columns(), func(own, theirs string) bool { return k.Referring(theirs) == own }):
		o.What = fmt.Sprintf("%s lacks %s of placement %s, so a row and its parent in %s can be on different shards",
			k, strings.Join(child.Columns(), ", "), child.Name, k.Parent)
	}
	return o, o.What != ""
}
