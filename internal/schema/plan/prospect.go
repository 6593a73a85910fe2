package plan

import (
	"regexp"
	"slices"
	"strconv"
)

// Prospect is what a first copy makes of a difference that it finds on its target.
type Prospect int

// The prospects.
const (
	Stays   Prospect = iota
	Goes             // the copy creates what is missing
	Hinders          // the source's rows may not fit, until the definition is mended
	Bars             // they may not fit, and no statement of Waybill's could change that
)

func (c *comparison) prospect(d Difference) Prospect {
	switch {
	case d.actual == nil && d.goal.has(attrByHand):
		return Stays
	case d.actual == nil, isPristinePublic(d.actual, d.goal):
		return Goes
	case d.goal == nil && c.isInTheWay(d.actual):
		return Bars
	case d.goal == nil:
		return Stays
	case d.goal.is(kindTable) && slices.Contains([]attribute{attrPartitionKey, attrPartitionOf, attrBound}, d.attribute):
		return Bars
	case !d.goal.is(kindColumn) || !c.source.get(d.goal.parent).is(kindTable):
		return Stays
	case d.attribute == attrNotNull && d.actual.has(attrNotNull):
		return Hinders
	case d.attribute == attrType && !holds(d.actual.text(attrType), d.goal.text(attrType)):
		return Hinders
	}
	return Stays
}

// isInTheWay reports an object of the target's own that could refuse the source's rows, or has a table's name.
func (c *comparison) isInTheWay(o *object) bool {
	parent := c.target.get(o.parent)
	switch {
	case o.is(kindView, kindMatview, kindForeignTable, kindSequence, kindComposite):
		schema := counterpart(c.target, parent, c.source)
		return slices.ContainsFunc(c.source.parts(schema.key, kindTable), func(table *object) bool {
			return table.name == o.name && c.state.goal(table.key) != nil
		})
	case !parent.is(kindTable):
		return false
	case o.is(kindColumn):
		filled := o.has(attrDefault) || o.has(attrGenerated) || o.has(attrIsIdentity)
		return o.has(attrNotNull) && !filled
	}
	return o.is(kindCheck) || o.is(kindIndex) && o.has(attrUnique)
}

// widenings lists types in runs, where each can hold every value of those before it.
var widenings = [][]string{
	{"smallint", "integer", "bigint", "numeric"},
	{"real", "double precision"},
	{"date", "timestamp without time zone", "timestamp with time zone"},
	{"json", "jsonb", "json"},
}

var sized = regexp.MustCompile(`^([^(]*)(?:\((\d+)(?:,(\d+))?\))?(.*)$`)

// holds reports that a column of one type is known to take every value of another.
func holds(wide, narrow string) bool {
	if wide == "text" || wide == "character varying" {
		return true
	}
	for _, run := range widenings {
		if at := slices.Index(run, narrow); at >= 0 && slices.Contains(run[at:], wide) {
			return true
		}
	}
	w, n := sized.FindStringSubmatch(wide), sized.FindStringSubmatch(narrow)
	if w == nil || n == nil || w[1]+w[4] != n[1]+n[4] {
		return false
	}
	wideSize, _ := strconv.Atoi(w[2]) // 0 if it has none
	narrowSize, _ := strconv.Atoi(n[2])
	return w[2] == "" || n[2] != "" && wideSize >= narrowSize && w[3] == n[3]
}
