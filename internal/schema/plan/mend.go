package plan

import "slices"

// Admit corrects what a state has applied by differences that were found on the target, so that the next
// plan removes them. It leaves what only the target has, and what no statement could mend without losing rows.
func (s *State) Admit(differences []Difference) {
	for _, d := range differences {
		if d.goal != nil && s.applied.get(d.goal.key) != nil {
			s.admit(s.applied.get(d.goal.key), d)
		}
	}
}

func (s *State) admit(have *object, d Difference) {
	if d.actual == nil {
		s.forget(have.key)
		return
	}
	all := settingsOf(d.goal, d.actual)
	at := slices.IndexFunc(all, func(s setting) bool { return s.name == d.attribute || s.companion == d.attribute })
	switch {
	case have.is(kindStatement): // the target has set this for itself
	case at >= 0 && d.attribute != attrConstraint:
		s.record(admitted(have, d, all[at]))
	case have.is(kindIndex, kindCheck, kindForeignKey, kindTrigger, kindPolicy, kindStatistics, kindEventTrigger, kindMatview, kindOther):
		s.replace(have.with(attrConstraint, d.actual.get(attrConstraint)))
	}
}

// ConvertsRows reports that mending the difference would replace the values of a column.
func (d Difference) ConvertsRows() bool {
	return d.goal.is(kindColumn) && slices.Contains([]attribute{attrType, attrCollation, attrGenerated}, d.attribute)
}

// replace has an object dropped and made again.
func (s *State) replace(have *object) {
	s.rekey(have.with(attrShape, "?"), s.retiredKey(have.key))
}

// admitted is have with one setting as the target has it.
func admitted(have *object, d Difference, which setting) *object {
	switch {
	case which.tie, which.name == attrContents && !d.actual.has(attrContents):
		return which.copied(have, nil) // the target's keys would mean nothing here
	case which.stamped && d.actual.has(which.name):
		return have.with(which.name, "? "+d.actual.text(which.name))
	}
	return which.copied(have, d.actual)
}

// Presume returns a state that takes all of a catalog to be applied, for Admit to correct.
func Presume(catalog *Objects, sel Selection) *State {
	s := Wanting(catalog, sel, nil)
	s.Released = true
	var goals []*object
	for k := range catalog.byKey {
		if goal := s.goal(k); goal != nil {
			goals = append(goals, goal)
		}
	}
	for _, goal := range goals {
		s.applied.put(goal)
	}
	return s
}
