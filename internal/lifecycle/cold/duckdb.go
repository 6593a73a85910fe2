package cold

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/rows"
)

// Shown is a column as a DuckDB view shows it, whatever form it has in each file.
type Shown struct {
	Column
	base   string   // its PostgreSQL type, without domains
	labels []string // of an enum

	// Approximate makes a number a double, since a decimal cannot hold all of its values.
	Approximate bool
}

// Show describes a table's columns.
func Show(ctx context.Context, conn *pgx.Conn, table *pg.Table) ([]Shown, error) {
	columns, err := Export{Conn: conn, Columns: table.Columns, Rows: rows.Query{From: table.Name.SQL(), View: rows.All}}.chooseForms(ctx)
	shown := make([]Shown, len(columns))
	for i := 0; i < len(columns) && err == nil; i++ {
		shown[i] = Shown{Column: columns[i], base: table.Columns[i].BaseType}
		err = conn.QueryRow(ctx, "SELECT ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = $1 ORDER BY enumsortorder)",
			table.Columns[i].BaseOID).Scan(&shown[i].labels)
	}
	return shown, err
}

// Literal quotes text for DuckDB, which knows no backslash escapes.
func Literal(text string) string { return "'" + strings.ReplaceAll(text, "'", "''") + "'" }

// Literals is a list of them.
func Literals(texts []string) string {
	quoted := make([]string, len(texts))
	for i, text := range texts {
		quoted[i] = Literal(text)
	}
	return strings.Join(quoted, ", ")
}

// The types of DuckDB, by form, and by PostgreSQL's name for those that are stored as text.
var (
	duckTypes = map[string]string{
		"bool": "BOOLEAN", "int2": "SMALLINT", "int4": "INTEGER", "int8": "BIGINT", "float4": "FLOAT", "float8": "DOUBLE",
		"bytea": "BLOB", "uuid": "UUID", "date": "DATE", "time": "TIME", "timestamp": "TIMESTAMP", "timestamptz": "TIMESTAMPTZ",
		textForm: "VARCHAR", jsonForm: "JSON",
	}
	parsedTypes = map[string]string{"interval": "INTERVAL", "interval[]": "INTERVAL[]", "time with time zone": "TIMETZ", "oid": "UINTEGER"}
)

// DuckType is the column's type in the view.
func (s Shown) DuckType() string {
	name := duckTypes[s.Form]
	switch {
	case s.Form == decimalForm && s.Approximate:
		name = "DOUBLE"
	case s.Form == decimalForm:
		name = fmt.Sprintf("DECIMAL(%d, %d)", s.Precision, s.Scale)
	case len(s.labels) > 0:
		name = "ENUM(" + Literals(s.labels) + ")"
	case parsedTypes[s.base] != "":
		name = parsedTypes[s.base]
	}
	if s.List {
		return name + "[]"
	}
	return name
}

// From is the view's SQL for a file's column.
func (s Shown) From(stored Column) string {
	name := pg.Ident(stored.Name)
	switch {
	case stored.Form == textForm && !stored.List:
		return s.FromText(name)
	case s.Approximate && stored.Exact != "" && !stored.List:
		return fmt.Sprintf("coalesce(TRY_CAST(%s AS DOUBLE), %s::DOUBLE)", pg.Ident(stored.Exact), name)
	}
	return name + "::" + s.DuckType()
}

// FromText is the view's SQL for a value that is given as PostgreSQL's text.
func (s Shown) FromText(text string) string {
	switch {
	case s.money:
		text = "regexp_replace(" + text + ", '[^0-9.-]', '', 'g')"
	case s.List || s.base == "interval[]":
		text = "'[' || regexp_replace(" + text + `, '^(\[[-\d:\[\]]*=)?\{+|\}+$|\}+(,)\{+', '\2', 'g') || ']'`
	case s.Form == "bytea":
		text = "unhex(substr(" + text + ", 3))"
	case s.base == "bpchar" || s.base == "character":
		text = "rtrim(" + text + ", ' ')" // PostgreSQL does not count the padding
	case strings.HasPrefix(s.Form, "timestamp"):
		return "coalesce(TRY_CAST(" + text + " AS " + s.DuckType() + "), CASE WHEN " + text + " IS NOT NULL THEN 'infinity' END::" + s.DuckType() + ")"
	}
	if strings.HasPrefix(s.base, "interval") {
		text = "replace(" + text + ", '+', '')"
	}
	return "(" + text + ")::" + s.DuckType()
}

// Outliers names the columns that have a number which their decimal cannot show.
// Version 1 kept such columns as text, and does not say, so there they are read.
func (f *File) Outliers() ([]string, error) {
	names := slices.Clone(f.Beyond)
	for i, c := range f.Columns {
		if c.Form != textForm || !strings.HasPrefix(c.Type, "numeric") || strings.HasSuffix(c.Type, "]") {
			continue
		}
		found, err := f.hasOutlier(i)
		if err != nil {
			return nil, err
		}
		if found {
			names = append(names, c.Name)
		}
	}
	return names, nil
}

func (f *File) hasOutlier(column int) (found bool, err error) {
	c := f.cursor(column)
	for n := int64(0); n < f.Rows && !found && err == nil; n++ {
		var text []byte
		text, err = c.next()
		whole, _, _ := bytes.Cut(text, []byte("."))
		found = len(whole) >= int128Digits-freeScale || bytes.ContainsAny(whole, "NI") || tiny(text)
	}
	return found, errors.Join(err, c.close())
}
