package apply

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// missingRow is read as a setting when a strict statement finds too few rows. No
// setting can have this name, so the server raises an error that quotes it and
// skips the COMMIT which is already on its way.
const missingRow = "waybill: the target lacks a row, so the batch is written again"

// asArrays is the shape.rows of a statement that takes one array for each column.
const asArrays = 0

// shape is everything that decides a statement's text.
type shape struct {
	sql string // a statement given as text, with no other field set

	table   *Table
	via     pg.Confinement
	op      change.Op
	rows    int // how many rows of parameters it takes, or asArrays
	moved   bool
	strict  bool      // a missing row is an error, not a result
	unsent  columnSet // what an update leaves as it is
	filters columnSet // what narrows the search for a row that has no key
}

// columnSet holds positions in a tuple. It is a string so that it can be part of a map's key.
type columnSet string

func (s columnSet) has(at int) bool { return at/8 < len(s) && s[at/8]&(1<<(at%8)) != 0 }

// selectColumns returns the columns that pass a test.
func selectColumns(columns []int, test func(at int) bool) columnSet {
	var bits []byte
	for _, at := range columns {
		if test(at) {
			for len(bits) <= at/8 {
				bits = append(bits, 0)
			}
			bits[at/8] |= 1 << (at % 8)
		}
	}
	return columnSet(bits)
}

// parameter says where one of a row's parameters comes from.
type parameter struct {
	column int
	old    bool
}

// builder writes the SQL of one shape. The table is t, and the rows given are
// u(n, c0, c1, ...), numbered from 0. Parameters have their columns' base types,
// and assignment then applies lengths and domains just as it did on the source.
type builder struct {
	shape
	parameters []parameter
}

// statement returns the SQL, and the parameters that it takes for each row. An
// update or a delete returns nothing if it found every row, and otherwise, unless
// it is strict, an array of the numbers of those that it did find.
func (s shape) statement() (string, []parameter) {
	if s.table == nil {
		return s.sql, nil
	}
	b := builder{s, s.takes()}
	if s.via.Needed() {
		return b.submit(b.write()), b.parameters
	}
	return b.write(), b.parameters
}

func (b builder) write() string {
	switch {
	case b.op == change.Insert:
		return b.insert()
	case b.op == change.Update:
		return b.counted(b.update())
	case b.table.identity == byRow && b.rows != 1:
		return b.counted(b.deleteEqualRows())
	}
	return b.counted("hit AS (" + b.delete("", b.number()) + ")")
}

func (s shape) takes() []parameter {
	var parameters []parameter
	if s.op != change.Insert {
		for _, at := range s.table.match {
			parameters = append(parameters, parameter{column: at, old: true})
		}
	}
	for _, at := range s.table.written {
		if s.op == change.Insert || s.op == change.Update && !s.unsent.has(at) && (s.moved || !s.table.inKey(at)) {
			parameters = append(parameters, parameter{column: at})
		}
	}
	return parameters
}

func (b builder) counted(with string) string {
	outcome := "array_agg(n)"
	if b.strict {
		outcome = "current_setting(" + pg.Literal(missingRow) + ")"
	}
	return fmt.Sprintf("WITH %s SELECT %s FROM hit HAVING count(*) <> %s", with, outcome, b.count())
}

func (b builder) insert() string {
	names, values := make([]string, len(b.parameters)), make([]string, len(b.parameters))
	for i, p := range b.parameters {
		names[i], values[i] = b.column(p).Name, b.value(i)
	}
	if b.rows == 1 {
		return b.insertInto(names, values)
	}
	return b.insertInto(names, values) + " FROM " + b.given()
}

func (b builder) insertInto(names, values []string) string {
	if len(names) == 0 {
		return "INSERT INTO " + b.via.Table().SQL() + " SELECT"
	}
	return fmt.Sprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT %s", b.via.Table().SQL(), pg.Idents(names), strings.Join(values, ", "))
}

// update cannot assign to a GENERATED ALWAYS identity column, so rows in which
// one changes are deleted and inserted again.
func (b builder) update() string {
	var assignments, steady []string
	for i, p := range b.parameters {
		name := pg.Ident(b.column(p).Name)
		switch {
		case p.old:
		case b.column(p).IdentityAlways:
			steady = append(steady, fmt.Sprintf("t.%s IS NOT DISTINCT FROM %s", name, b.value(i)))
		case b.column(p).Lax: // a value that stays is not checked again, as on the source
			assignments = append(assignments, fmt.Sprintf("%s = CASE WHEN record_image_eq(ROW(%s), ROW(%s)) THEN t.%[1]s ELSE %[3]s::%s END",
				name, b.stored(i), b.value(i), b.column(p).Type))
		default:
			assignments = append(assignments, name+" = "+b.value(i))
		}
	}
	if steady == nil {
		return "hit AS (" + b.assign(assignments, "") + ")"
	}
	names := b.table.target.Stored()
	returned, values := []string{b.number()}, make([]string, len(names))
	for i, name := range names {
		value := "t." + pg.Ident(name)
		if at := slices.Index(b.parameters, parameter{column: b.table.relation.Index(name)}); at >= 0 {
			value = b.value(at)
		}
		values[i] = "v" + strconv.Itoa(i)
		returned = append(returned, value+" AS "+values[i])
	}
	same := "(" + strings.Join(steady, " AND ") + ")"
	return fmt.Sprintf("kept AS (%s), gone AS (%s), back AS (%s FROM gone), hit AS (SELECT n FROM kept UNION ALL SELECT n FROM gone)",
		b.assign(assignments, " AND "+same), b.delete(" AND NOT "+same, strings.Join(returned, ", ")), b.insertInto(names, values))
}

// assign only looks for the row if there is nothing to set.
func (b builder) assign(assignments []string, condition string) string {
	if assignments == nil {
		return fmt.Sprintf("SELECT %s FROM %s t%s%s", b.number(), b.only(), b.locate(","), condition)
	}
	return fmt.Sprintf("UPDATE %s t SET %s%s%s RETURNING %s", b.only(), strings.Join(assignments, ", "), b.locate(" FROM"), condition, b.number())
}

func (b builder) delete(condition, returning string) string {
	return fmt.Sprintf("DELETE FROM %s t%s%s RETURNING %s", b.only(), b.locate(" USING"), condition, returning)
}

// locate ties t to the rows given. join is the statement's word for another relation.
//
// A plain join would be left to statistics, and for a table that was empty when
// it was last vacuumed, every row would be compared with every key. Neither form
// here can be merged or hashed, which leaves one plan: an index look-up for each
// key, in the order given. The lateral form is a quarter slower.
func (b builder) locate(join string) string {
	switch {
	case b.table.identity != byKey:
		return " WHERE t.ctid = (" + b.findEqualRow() + ")"
	case b.rows == 1:
		return " WHERE " + b.keyEquals(b.value(0))
	case b.column(b.parameters[0]).Listable:
		return fmt.Sprintf("%s %s WHERE %s", join, b.given(), b.keyEquals("ANY (ARRAY["+b.value(0)+"])"))
	}
	return fmt.Sprintf("%s %s, LATERAL (SELECT t.ctid AS place FROM %s t WHERE %s OFFSET 0) found WHERE t.ctid = found.place",
		join, b.given(), b.only(), b.keyEquals(b.value(0)))
}

// keyEquals compares the key's first column with first, and the others with their values.
func (b builder) keyEquals(first string) string {
	conditions := make([]string, len(b.table.match))
	for i, part := range b.table.target.Key {
		value := first
		if i > 0 {
			value = b.value(i)
		}
		conditions[i] = fmt.Sprintf("%s %s %s", b.stored(i), part.Equals, value)
	}
	return strings.Join(conditions, " AND ")
}

// given is the relation u.
func (b builder) given() string {
	names := []string{"n"}
	for i := range b.parameters {
		names = append(names, "c"+strconv.Itoa(i))
	}
	alias := " u(" + strings.Join(names, ", ") + ")"
	if b.rows == asArrays {
		// In a select list, unlike in FROM, unnest leaves composite values whole.
		columns := []string{"generate_series(0, " + b.count() + " - 1)"}
		for i := range b.parameters {
			columns = append(columns, "unnest("+b.array(i)+")")
		}
		return "(SELECT " + strings.Join(columns, ", ") + ")" + alias
	}
	rows := make([]string, b.rows)
	for row := range rows {
		fields := []string{strconv.Itoa(row)}
		for i := range b.parameters {
			fields = append(fields, b.placeholder(row, i))
		}
		rows[row] = "(" + strings.Join(fields, ", ") + ")"
	}
	return "(VALUES " + strings.Join(rows, ", ") + ")" + alias
}

func (b builder) count() string {
	if b.rows == asArrays {
		return "cardinality(" + b.array(0) + ")"
	}
	return strconv.Itoa(b.rows)
}

func (b builder) number() string {
	if b.rows == 1 {
		return "0 AS n"
	}
	return "u.n"
}

func (b builder) placeholder(row, i int) string {
	return b.parameter(row*len(b.parameters)+i+1, b.column(b.parameters[i]), "")
}

func (b builder) array(i int) string { return b.parameter(i+1, b.column(b.parameters[i]), "[]") }

// parameter is $n as a value of the column's base type, with dimensions after it.
func (b builder) parameter(n int, column *pg.Column, dimensions string) string {
	typeName := column.BaseType + dimensions
	if b.via.Needed() {
		return literalOf(n, column, typeName)
	}
	return fmt.Sprintf("$%d::%s", n, typeName)
}

// value is the i'th parameter of the row at hand.
func (b builder) value(i int) string {
	if b.rows == 1 {
		return b.placeholder(0, i)
	}
	return "u.c" + strconv.Itoa(i)
}

// stored is the table's column for the i'th parameter, in the same type. A
// domain over an enum has no equality operator without the cast.
func (b builder) stored(i int) string {
	column := b.column(b.parameters[i])
	if column.BaseOID == column.TypeOID {
		return "t." + pg.Ident(column.Name)
	}
	return "t." + pg.Ident(column.Name) + "::" + column.BaseType
}

func (b builder) column(p parameter) *pg.Column { return b.table.columns[p.column] }

func (b builder) only() string { return "ONLY " + b.via.Table().SQL() }

// truncateSQL empties tables and no others. PostgreSQL refuses to truncate a
// table that one outside the statement refers to, even in replica mode, and one
// with deferred checks pending. Their rows are then deleted.
func truncateSQL(tables []*Table, name func(*Table) pg.Name) string {
	var whole []string
	var partial, fallback strings.Builder
	seen := map[*Table]bool{}
	for _, t := range tables {
		if seen[t] {
			continue
		}
		seen[t] = true
		only := "ONLY " + name(t).SQL()
		if t.where != "" || name(t) != t.Name() { // a view cannot be truncated
			fmt.Fprintf(&partial, "DELETE FROM %s WHERE (%s); ", only, cmp.Or(t.where, "true"))
			continue
		}
		whole = append(whole, only)
		fmt.Fprintf(&fallback, "DELETE FROM %s; ", only)
	}
	body := partial.String()
	if whole != nil {
		body += fmt.Sprintf("BEGIN TRUNCATE %s; EXCEPTION WHEN feature_not_supported OR object_in_use THEN %sEND; ", strings.Join(whole, ", "), &fallback)
	}
	// The pragma keeps a column named found from being taken for PL/pgSQL's variable.
	return "DO " + pg.Literal("#variable_conflict use_column\nBEGIN "+body+"END")
}
