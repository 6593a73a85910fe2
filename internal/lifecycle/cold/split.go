package cold

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// A column keeps its Parquet type in every file. A value which that type cannot
// hold exactly is split: the column has the nearest value, or NULL if there is
// none, and a second column has PostgreSQL's text for it.

// freeScale is the scale of a numeric that declares none. It leaves 20 digits before the point, enough for any bigint.
const freeScale = 18

// number is the column for a numeric type with a modifier, which is -1 if it has none.
func number(c Column, modifier int32) Column {
	c.Form, c.Precision, c.Scale = decimalForm, int(modifier-4)>>16, int(modifier-4)&0xffff
	if _, fits := c.form(); fits {
		c.splits = c.List
		return c
	}
	c.Precision, c.splits = int128Digits, true
	if c.Scale > freeScale {
		c.Scale, c.Trimmed = freeScale, true
	}
	return c
}

// maySplit reports whether a column that is whole can make room for more values by a split.
func (c Column) maySplit() bool {
	return !c.splits && (c.List || c.Form == decimalForm || strings.HasPrefix(c.Form, "timestamp"))
}

// withExact adds, after all others, the second column of each one that is split and has none yet.
func withExact(columns []Column) []Column {
	for i, c := range columns {
		if !c.splits || c.Exact != "" {
			continue
		}
		name := c.Name + "__exact"
		for slices.ContainsFunc(columns, func(other Column) bool { return strings.EqualFold(other.Name, name) }) {
			name += "_"
		}
		columns[i].Exact = name
		columns = append(columns, Column{Name: name, Type: "text", Form: textForm, Of: c.Name, computed: c.exactSQL()})
	}
	return columns
}

const latestTimestamp = "'294247-01-01'" // Parquet's microseconds end a few days later

func (c Column) inRange(value string) string {
	if c.Trimmed { // it must stay in range when it is rounded
		return fmt.Sprintf("abs(%s::numeric) < %s", value, strings.Repeat("9", c.Precision-c.Scale))
	}
	return fmt.Sprintf("abs(%s::numeric) < 1e%d", value, c.Precision-c.Scale)
}

// nearestSQL selects what a split column itself holds.
func (c Column) nearestSQL() string {
	name := pg.Ident(c.Name)
	if c.List {
		return fmt.Sprintf("CASE WHEN %s IS NOT NULL THEN ARRAY(SELECT %s FROM unnest(%[1]s) element(value))::%[3]s END",
			name, c.nearest("element.value"), c.wireType())
	}
	return c.nearest(name)
}

func (c Column) nearest(value string) string {
	switch {
	case c.Form == decimalForm && c.Precision < int128Digits:
		return fmt.Sprintf("nullif(%s::numeric, 'NaN')::text", value)
	case c.Form == decimalForm:
		return fmt.Sprintf("CASE WHEN %s THEN round(%s::numeric, %d)::text END", c.inRange(value), value, c.Scale)
	case strings.HasPrefix(c.Form, "timestamp"):
		return fmt.Sprintf("CASE WHEN %s >= %s THEN 'infinity' ELSE %[1]s::%[3]s END", value, latestTimestamp, c.Form)
	}
	return value
}

// exactSQL selects the text of the values that the column does not hold as they are.
func (c Column) exactSQL() string {
	name := pg.Ident(c.Name)
	var inexact string
	switch {
	case c.money || c.List && (c.Form == decimalForm || strings.HasPrefix(c.Form, "timestamp")):
		return name + "::text"
	case c.List:
		inexact = fmt.Sprintf("array_ndims(%s) > 1 OR array_lower(%[1]s, 1) <> 1", name)
	case c.Trimmed:
		inexact = fmt.Sprintf("NOT %s OR scale(%s) > least(min_scale(%[2]s), %d)", c.inRange(name), name, c.Scale)
	case c.Form == decimalForm:
		inexact = "NOT " + c.inRange(name)
	default:
		inexact = name + " >= " + latestTimestamp
	}
	return "CASE WHEN " + inexact + " THEN " + name + "::text END"
}

// splitNumber is the positions of a split decimal and of its exact text.
type splitNumber struct{ nearest, exact int }

func splitNumbers(columns []Column) (numbers []splitNumber) {
	for i, c := range columns {
		if c.Exact != "" && c.Form == decimalForm && !c.List {
			numbers = append(numbers, splitNumber{i, position(columns, c.Exact)})
		}
	}
	return numbers
}

func position(columns []Column, name string) int {
	return slices.IndexFunc(columns, func(c Column) bool { return c.Name == name })
}

// beyond reports that a row's decimal is no fair stand-in for its number.
func (n splitNumber) beyond(row [][]byte) bool {
	return row[n.exact] != nil && (row[n.nearest] == nil || tiny(row[n.exact]))
}

// tiny reports a number that rounding leaves with fewer digits than a double has.
func tiny(text []byte) bool {
	const zeros = "000000"
	fraction, small := bytes.CutPrefix(bytes.TrimPrefix(text, []byte("-")), []byte("0."+zeros))
	return small && len(bytes.TrimRight(fraction, "0")) > freeScale-len(zeros)
}
