package plan

import (
	"strings"

	"waybill/internal/pg"
)

// A statement stands for something that is no object, such as a setting of the
// database or a grant on an extension's function. It has no OID to look up, so
// the target's are all read before a plan, and matched by name.

// AwaitsStatements reports whether the next plan needs Recognise.
func (s *State) AwaitsStatements() bool {
	for k := range s.unsettled {
		if s.goal(k).is(kindStatement) || s.applied.get(k).is(kindStatement) {
			return true
		}
	}
	return false
}

// Recognise takes in the target's statements, so that only those are run which change
// something. One that is not as Waybill left it is the target's own, and is left alone.
func (s *State) Recognise(actual *Objects, database string) {
	s.database = database
	releases := actual.releases()
	for k := range s.unsettled {
		have, goal, found := s.applied.get(k), s.goal(k), actual.get(k) // its key comes from its name
		if !have.is(kindStatement) && !goal.is(kindStatement) {
			continue
		}
		untouched := have != nil && found.get(attrStatement) == have.get(attrStatement)
		switch {
		case goal.has(attrAdded) && lacksMember(goal, found, releases):
			s.forget(k)
		case goal.has(attrAdded):
			s.record(goal)
		case goal.has(attrByHand) && !goal.has(attrMeant) && found.get(attrValue) != goal.get(attrValue):
			s.forget(k) // a namesake does not stand in for it
		case found == nil, goal == nil && !untouched, goal == nil && have.has(attrByHand):
			s.forget(k)
		case goal != nil && (!untouched || goal.has(attrByHand)):
			s.record(goal)
		}
	}
}

// inDatabase completes a statement for one database.
func inDatabase(statement, database string) string {
	return strings.NewReplacer("%%", "%", "%d", pg.Ident(database)).Replace(statement)
}

func setStatement(p *Planner, _, goal *object) []Way {
	if goal.has(attrAdded) {
		return refuse(errAdded)
	}
	if goal.has(attrByHand) {
		return refuse(errByHand)
	}
	ways := statement(inDatabase(goal.get(attrStatement), p.state.database))
	if goal.has(attrRole) {
		return append([]Way{withoutRole(goal.get(attrRole))}, ways...)
	}
	return ways
}
