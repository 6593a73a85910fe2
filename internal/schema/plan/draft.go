package plan

import "slices"

// Draft returns a state for creating what Start found missing, in few round trips. Its steps do not read back what
// they have made, so it is thrown away, and AwaitRows records the target as it turned out.
func Draft(s *State) *State {
	draft := clone(s)
	draft.Phase, draft.early, draft.before = Created, true, s.applied
	draft.review()
	return draft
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
	o := p.wanted.get(k)
	bringsCode := o.is(kindCheck) && p.wanted.namesCode(o.get(attrDefinition))
	if step.Evaluates != nil && !bringsCode && p.isInert(p.wanted.owned(o), maxDepth) {
		step.Evaluates = nil
	}
	return step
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
