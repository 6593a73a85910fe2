package keyspace

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Predicate is SQL that is true for the rows whose key is in set and false for
// all others, never NULL. It calls only built-in functions. row qualifies the
// column names, as "new." does in a trigger, and is usually empty.
func (k Key) Predicate(set Set, row string) string {
	switch {
	case len(set) == 0:
		return "false"
	case len(set) == 1 && set[0].Start == "":
		return "true"
	case k.Hashed:
		return k.hashPredicate(set, row)
	}
	var terms []string
	for in := range set.Pieces() {
		terms = append(terms, k.intervalPredicate(in, row))
	}
	return "(" + strings.Join(terms, " OR ") + ")"
}

// intervalPredicate leads with plain comparisons of the first column, which an index can answer.
func (k Key) intervalPredicate(in Interval, row string) string {
	start, errStart := k.decode(in.Start)
	end, errEnd := k.decode(in.End)
	if errStart != nil || errEnd != nil {
		panic(fmt.Sprintf("keyspace: interval %x is not of key %s", in, k)) // stored bounds pass Check first
	}
	facingNull := end
	if k.Parts[0].Descending {
		facingNull = start
	}
	var terms []string
	notNull := len(facingNull) > 0 && !facingNull[0].null
	if notNull {
		terms = append(terms, k.Parts[0].name(row)+" IS NOT NULL")
	}
	if len(start) > 0 {
		terms = append(terms, beyond(k.Parts, start, true, notNull, row))
	}
	if len(end) > 0 {
		terms = append(terms, beyond(k.Parts, end, false, notNull, row))
	}
	return strings.Join(terms, " AND ")
}

// beyond is "at or after bound" if after is set, and otherwise "before bound".
func beyond(parts []Part, bound []datum, after, notNull bool, row string) string {
	part := parts[0]
	greater := after != part.Descending
	if len(bound) == 1 {
		return part.compare(bound[0], greater, after, notNull, row)
	}
	return part.compare(bound[0], greater, true, notNull, row) + " AND (" +
		part.compare(bound[0], greater, false, notNull, row) + " OR " + beyond(parts[1:], bound[1:], after, false, row) + ")"
}

// compare is a comparison in which NULL is the greatest value. notNull says
// that an enclosing condition has ruled NULL out.
func (p Part) compare(d datum, greater, orEqual, notNull bool, row string) string {
	name := p.name(row)
	switch {
	case d.null && greater && orEqual:
		return name + " IS NULL"
	case d.null && !greater && !orEqual:
		return name + " IS NOT NULL"
	case d.null:
		return strconv.FormatBool(orEqual)
	}
	operator, nulls := "<", " AND "+name+" IS NOT NULL"
	if greater {
		operator, nulls = ">", " OR "+name+" IS NULL"
	}
	if orEqual {
		operator += "="
	}
	test := p.operand(row) + " " + operator + " " + literal(p.Type.format(d)) + "::" + string(p.Type)
	if notNull {
		return test
	}
	return "(" + test + nulls + ")"
}

func (p Part) name(row string) string {
	return row + `"` + strings.ReplaceAll(p.Column, `"`, `""`) + `"`
}

func (p Part) operand(row string) string {
	if p.Type.textual() {
		return p.name(row) + ` COLLATE "C"`
	}
	return p.name(row)
}

func literal(text string) string {
	quoted := "'" + strings.ReplaceAll(text, "'", "''") + "'"
	if strings.Contains(text, `\`) {
		return "E" + strings.ReplaceAll(quoted, `\`, `\\`)
	}
	return quoted
}

// hashPredicate hashes each row once, and finds it among the set's edges by binary search.
func (k Key) hashPredicate(set Set, row string) string {
	hash, shift := k.hashSQL(row)
	// SQL's number is signed and shifted, so the circle of hashes is cut in another place.
	inside := func(n int64) bool { return set.At([]byte(HashPosition(uint64(n) + shift))) }
	edges := []int64{int64(-shift)}
	for _, step := range set {
		if step.Start != "" {
			edges = append(edges, int64(hashOf(step.Start)-shift))
		}
	}
	slices.Sort(edges)
	var list []string
	for _, edge := range edges {
		if edge != math.MinInt64 && inside(edge) != inside(edge-1) {
			list = append(list, strconv.FormatInt(edge, 10))
		}
	}
	outside := 0
	if inside(math.MinInt64) {
		outside = 1
	}
	// With <>, the planner expects many rows, where = would make it expect almost none.
	return fmt.Sprintf("((width_bucket(%s, '{%s}'::int8[]) & 1) <> %d)", hash, strings.Join(list, ","), outside)
}

// hashSQL is an int8 expression that, plus shift, is the row's hash.
func (k Key) hashSQL(row string) (sql string, shift uint64) {
	if len(k.Parts) == 1 {
		// Combining one column only adds a constant, and the bounds can do that instead.
		return fmt.Sprintf("coalesce(%s, %d)", k.Parts[0].hashSQL(row), -combineConst), combineConst
	}
	// int8 raises an error where C wraps around, so the sums are numeric.
	const wrap = "((%s + %d + 46116860184273879040) %% 18446744073709551616 - 9223372036854775808)::int8"
	sql = "coalesce(" + fmt.Sprintf(wrap, k.Parts[0].hashSQL(row)+"::numeric", combineConst) + ", 0)"
	for _, part := range k.Parts[1:] {
		sum := fmt.Sprintf("%s::numeric + (%s << 54) + ((%[2]s >> 7) & %d)", part.hashSQL(row), sql, 1<<57-1)
		sql = "(" + sql + " # coalesce(" + fmt.Sprintf(wrap, sum, combineConst) + ", 0))"
	}
	return sql, 0
}

// hashSQL is the column's hash, or NULL.
func (p Part) hashSQL(row string) string {
	function := map[Type]string{
		Integer: "hashint8extended", String: "hashtextextended", Padded: "hashbpcharextended",
		UUID: "uuid_hash_extended", Timestamp: "timestamp_hash_extended",
	}[p.Type]
	if function != "" {
		return fmt.Sprintf("%s(%s, %d)", function, p.operand(row), hashSeed)
	}
	// SQL cannot call these types' functions in every version. A record of one column hashes as that column.
	return fmt.Sprintf("(CASE WHEN %s IS NOT NULL THEN hash_record_extended(ROW(%[1]s), %d) END)", p.name(row), hashSeed)
}
