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
	base   string    // its PostgreSQL type, without domains
	labels []string  // of an enum
	older  []*string // see SetOlder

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

// From is the view's SQL for a file's column. A text passes through relabel.
func (s Shown) From(file Header, column string, relabel func(text string) string) string {
	stored, name := file.Columns[position(file.Columns, column)], file.reference(column)
	switch {
	case stored.Form == textForm && !stored.List:
		return s.FromText(relabel(name))
	case s.Approximate && stored.Exact != "" && !stored.List:
		return fmt.Sprintf("coalesce(TRY_CAST(%s AS DOUBLE), %s::DOUBLE)", file.reference(stored.Exact), name)
	}
	return name + "::" + s.DuckType()
}

// reference goes by position where names differ only in case, which DuckDB ignores.
func (h Header) reference(name string) string {
	if slices.ContainsFunc(h.Columns, func(c Column) bool { return c.Name != name && strings.EqualFold(c.Name, name) }) {
		return fmt.Sprint("#", position(h.Columns, name)+1)
	}
	return pg.Ident(name)
}

// SetOlder gives the column its value in the files that lack it. PostgreSQL takes an array apart, since DuckDB's syntax differs.
func (s *Shown) SetOlder(ctx context.Context, conn *pgx.Conn, text string) error {
	if s.older = []*string{&text}; s.isList() {
		if err := conn.QueryRow(ctx, "SELECT ARRAY(SELECT unnest($1::text::text[]))", text).Scan(&s.older); err != nil {
			return err
		}
	}
	s.Approximate = s.Approximate || s.Form == decimalForm && slices.ContainsFunc(s.older, func(number *string) bool {
		return number != nil && !s.money && outlier([]byte(strings.TrimPrefix(*number, "-")), s.Precision-s.Scale+1)
	})
	return nil
}

func (s Shown) isList() bool { return s.List || s.base == "interval[]" }

// Older is the view's SQL for that value.
func (s Shown) Older() string {
	if s.older == nil {
		return "NULL::" + s.DuckType()
	}
	element := s
	if s.isList() {
		element.List, element.base = false, strings.TrimSuffix(s.base, "[]")
	}
	values := make([]string, len(s.older))
	for i, text := range s.older {
		if values[i] = "NULL"; text != nil {
			values[i] = element.FromText(Literal(*text))
		}
	}
	if !s.isList() {
		return values[0]
	}
	return "[" + strings.Join(values, ", ") + "]::" + s.DuckType()
}

// FromText is the view's SQL for a value that is given as PostgreSQL's text.
func (s Shown) FromText(text string) string {
	switch {
	case s.money:
		text = "regexp_replace(" + text + ", '[^0-9.-]', '', 'g')"
	case s.isList():
		text = "'[' || regexp_replace(" + text + `, '^(\[[-\d:\[\]]*=)?\{+|\}+$|\}+(,)\{+', '\2', 'g') || ']'`
	case s.Form == "bytea":
		text = "unhex(substr(" + text + ", 3))"
	case s.base == "bpchar" || s.base == "character":
		text = "rtrim(" + text + ", ' ')" // PostgreSQL does not count the padding
	case s.Form == "date":
		text = withEra(text)
	case strings.HasPrefix(s.Form, "timestamp"):
		text = withEra(text)
		return "coalesce(TRY_CAST(" + text + " AS " + s.DuckType() + "), CASE WHEN " + text + " IS NOT NULL THEN 'infinity' END::" + s.DuckType() + ")"
	}
	if strings.HasPrefix(s.base, "interval") {
		text = "replace(" + text + ", '+', '')"
	}
	return "(" + text + ")::" + s.DuckType()
}

// withEra moves BC to where DuckDB reads it. At the end it would be ignored.
func withEra(text string) string {
	return "regexp_replace(" + text + `, '^(\S+)(.*) BC$', '\1 (BC)\2')`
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
		found = outlier(text, int128Digits-freeScale)
	}
	return found, errors.Join(err, c.close())
}

// outlier reports a number that is not finite, is tiny, or has as many digits before its point as a limit.
func outlier(text []byte, limit int) bool {
	whole, _, _ := bytes.Cut(text, []byte("."))
	return len(whole) >= limit || bytes.ContainsAny(whole, "NI") || tiny(text)
}
