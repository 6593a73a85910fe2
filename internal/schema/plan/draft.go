package plan

import (
	"slices"

	"waybill/internal/pg"
)

// Draft returns a state for creating what Start found missing, in few round trips. Its steps do not read back what
// they have made, so it is thrown away, and AwaitRows records the target as it turned out.
func Draft(s *State) *State {
	draft := clone(s)
	draft.Phase, draft.early, draft.before = Created, true, s.applied
	draft.review()
	return draft
}

// NeedsScript reports a catalog whose tables only pg_dump creates exactly. A catalog does not say all that an heir has
// of its own, and nothing of what is left to be done by hand.
func NeedsScript(catalog *Objects) bool {
	for _, o := range catalog.byKey {
		if o.has(attrInherits) || o.has(attrByHand) && !o.has(attrMeant) {
			return true
		}
	}
	return false
}

// Leftovers returns a state for dropping what an interrupted first copy has made, and the tables among that. Like a Draft it is
// thrown away. Schemas and extensions stay, and so does whatever the target had before.
func Leftovers(s *State, actual *Objects) (undoing *State, tables []pg.Name) {
	undoing = clone(s)
	AwaitRows(undoing, actual)
	for k, o := range s.wanted.byKey {
		made := undoing.applied.get(k) != nil && s.applied.get(k) == nil
		isWhole := o.parent == key{} || s.wanted.get(o.parent).is(kindSchema)
		switch {
		case undoing.applied.get(k) == nil:
			undoing.removeTree(undoing.wanted, k)
		case made && isWhole && !o.is(kindSchema, kindExtension):
			undoing.removeTree(undoing.wanted, k)
			if o.is(kindTable) && !o.has(attrPartitionKey) {
				tables = append(tables, s.wanted.name(o))
			}
		}
	}
	return undoing, tables
}

// Lacks reports an object that a draft could not create, and that pg_dump would have before the rows.
func (s *State) Lacks() bool {
	for k := range s.unsettled {
		if goal := s.goal(k); goal != nil && s.applied.get(k) == nil && !goal.is(kindCheck) {
			return true
		}
	}
	return false
}

// drafted is a step of a draft, without the questions that would keep it from sharing a round trip.
func (p *Planner) drafted(k key, step Step) Step {
	step.Ways = slices.Clone(step.Ways)
	for i := range step.Ways {
		step.Ways[i].Read = Lookup{}
	}
	if step.Evaluates != nil && p.runsNoCode(p.wanted.get(k)) {
		step.Evaluates = nil
	}
	return step
}

// runsNoCode judges DDL that creates or changes a table or a part of one.
func (p *Planner) runsNoCode(o *object) bool {
	if o.is(kindCheck) && p.wanted.namesCode(o.get(attrDefinition)) {
		return false
	}
	tables := []*object{p.wanted.owned(o)}
	for sibling := range p.wanted.below[o.ref(attrPartitionOf)] { // a new partition narrows the default one
		if p.wanted.get(sibling).text(attrBound) == "DEFAULT" {
			tables = append(tables, p.wanted.get(sibling))
		}
	}
	for _, table := range slices.Clone(tables) {
		tables = append(tables, p.applied.heirs(table.key)...)
	}
	return !slices.ContainsFunc(tables, func(table *object) bool { return !p.isInert(table, maxDepth) })
}

// isInert reports a table that DDL can alter without running a user's code: the draft has made it, so it has no rows,
// and none of the expressions that PostgreSQL would simplify names any code. The same must hold of its ancestors.
func (p *Planner) isInert(table *object, depth int) bool {
	if !table.is(kindTable) || p.state.before.get(table.key) != nil || depth == 0 {
		return false
	}
	texts := []string{table.get(attrPartitionKey)}
	for _, column := range p.wanted.parts(table.key, kindColumn) {
		texts = append(texts, column.text(attrGenerated))
		if table.has(attrPartitionKey) { // a bound is a value of the key's type
			texts = append(texts, column.text(attrType))
		}
	}
	for _, check := range p.applied.parts(table.key, kindCheck) {
		texts = append(texts, check.get(attrDefinition))
	}
	return !slices.ContainsFunc(texts, p.wanted.namesCode) && !slices.ContainsFunc(table.ancestors(), func(k key) bool {
		return !p.isInert(p.wanted.get(k), depth-1)
	})
}

// bornNotNull is the clause that spares a draft a statement for each such column of a new table.
func (s *State) bornNotNull(column *object) string {
	switch name := column.text(attrNotNull); {
	case s.before == nil || !column.has(attrNotNull):
		return ""
	case name != "":
		return " CONSTRAINT " + pg.Ident(name) + " NOT NULL"
	}
	return " NOT NULL"
}
