package rows

import (
	"slices"
	"strings"

	"waybill/internal/change"
)

// Rule is the part of a table, or of a partition tree, that a link carries. A nil Rule carries all of it.
type Rule struct {
	Schema string `json:"schema"`
	Table  string `json:"table"`

	// These are as the user wrote them.
	Where string   `json:"where,omitempty"`
	Omit  []string `json:"omit,omitempty"`
	Keep  []string `json:"keep,omitempty"` // columns that came after Omit, and are carried

	// These were learnt from the source.
	Condition Condition `json:"condition,omitempty"` // Where, as the server prints it
	Reads     []Operand `json:"reads,omitempty"`     // by Condition
	Known     []string  `json:"known,omitempty"`     // the table's columns when the rule first omitted any
	Subject   string    `json:"subject,omitempty"`   // tells the table from any other, whatever it is called; "" until learnt
	Parts     []Part    `json:"parts,omitempty"`     // its partitions, and those that it once had: they keep the rule
}

// Part is a table that has the rule of another.
type Part struct {
	Schema  string `json:"schema"`
	Table   string `json:"table"`
	Subject string `json:"subject"`
}

// Operand is a column that a condition reads.
type Operand struct {
	Name    string `json:"name"`
	Collate string `json:"collate,omitempty"` // a clause, if it has a collation
}

// Active is false for what a link remembers of a rule that was removed.
func (r *Rule) Active() bool { return r != nil && (r.Where != "" || len(r.Omit) > 0) }

// Omits reports whether the rule leaves out any column.
func (r *Rule) Omits() bool { return r != nil && len(r.Omit) > 0 }

// Carries reports whether a column reaches the target. One that nobody has decided on does not.
func (r *Rule) Carries(column string) bool {
	return !r.Omits() || !slices.Contains(r.Omit, column) && (slices.Contains(r.Known, column) || slices.Contains(r.Keep, column))
}

// Undecided reports a column that came after the rule, and that the rule does not name.
func (r *Rule) Undecided(column string) bool {
	return !r.Carries(column) && !slices.Contains(r.Omit, column)
}

// View is the source's rows that the rule carries.
func (r *Rule) View() View {
	if r == nil || r.Where == "" {
		return All
	}
	return r.Condition
}

// String changes with whatever the rule carries.
func (r *Rule) String() string {
	if !r.Active() {
		return ""
	}
	return "where " + r.View().Where() + " omit " + strings.Join(r.Omit, ", ") + " keep " + strings.Join(r.Keep, ", ")
}

// SaysSame reports whether two rules are written alike.
func (r *Rule) SaysSame(other *Rule) bool {
	return r != nil && other != nil && r.Where == other.Where && slices.Equal(r.Omit, other.Omit) && slices.Equal(r.Keep, other.Keep)
}

// Rules is a link's.
type Rules []Rule

// For returns the active rule of a table, or nil.
func (rules Rules) For(schema, table string) *Rule {
	if r := rules.Remembered(schema, table); r.Active() {
		return r
	}
	return nil
}

// Covering is For that also finds the rule of which a table is a part.
func (rules Rules) Covering(schema, table string) *Rule {
	if r := rules.For(schema, table); r != nil {
		return r
	}
	named := func(p Part) bool { return p.Schema == schema && p.Table == table }
	if at := slices.IndexFunc(rules, func(r Rule) bool { return r.Active() && slices.ContainsFunc(r.Parts, named) }); at >= 0 {
		return &rules[at]
	}
	return nil
}

// Remembered is For that also finds a rule which was removed.
func (rules Rules) Remembered(schema, table string) *Rule {
	if at := slices.IndexFunc(rules, func(r Rule) bool { return r.Schema == schema && r.Table == table }); at >= 0 {
		return &rules[at]
	}
	return nil
}

// Active lists the rules in force.
func (rules Rules) Active() Rules {
	return slices.DeleteFunc(slices.Clone(rules), func(r Rule) bool { return !r.Active() })
}

// SaySame reports whether two lists of rules are written alike, in any order.
func (rules Rules) SaySame(other Rules) bool {
	return len(rules.Active()) == len(other.Active()) &&
		!slices.ContainsFunc(rules.Active(), func(r Rule) bool { return !r.SaysSame(other.For(r.Schema, r.Table)) })
}

// Replacing is the rules with what was learnt of the earlier ones, as far as that holds.
func (rules Rules) Replacing(earlier Rules) (next Rules) {
	for _, r := range rules {
		switch old := earlier.For(r.Schema, r.Table); {
		case r.SaysSame(old):
			r = *old
		case old.Omits():
			r.Known, r.Parts = old.Known, old.Parts
		case old != nil:
			r.Parts = old.Parts
		}
		next = append(next, r)
	}
	for _, old := range earlier {
		if rules.For(old.Schema, old.Table) == nil {
			next = append(next, Rule{Schema: old.Schema, Table: old.Table, Known: old.Known, Subject: old.Subject, Parts: old.Parts})
		}
	}
	return next
}

// Projection takes the columns that a rule omits out of one relation's changes. It is not for concurrent use.
type Projection struct {
	Relation *change.Relation // without them

	kept   []int // nil if that is all
	values []change.Value
}

// Project prepares to narrow the changes to rel.
func (r *Rule) Project(rel *change.Relation) *Projection {
	narrow, kept := *rel, []int{}
	narrow.Columns = nil
	for i, column := range rel.Columns {
		if r.Carries(column.Name) {
			narrow.Columns, kept = append(narrow.Columns, column), append(kept, i)
		}
	}
	if len(kept) == len(rel.Columns) {
		return &Projection{Relation: rel}
	}
	return &Projection{Relation: &narrow, kept: kept}
}

// Of returns the change as the target is to see it.
func (p *Projection) Of(c change.Change) change.Change {
	if p.kept == nil {
		return c
	}
	return change.Change{Op: c.Op, Crosses: c.Crosses, Relation: p.Relation, Old: p.narrow(c.Old), New: p.narrow(c.New)}
}

func (p *Projection) narrow(row change.Tuple) change.Tuple {
	if row == nil {
		return nil
	}
	p.values = row.Values(p.values)
	for to, from := range p.kept {
		p.values[to] = p.values[from]
	}
	return change.NewTuple(p.values[:len(p.kept)]...)
}
