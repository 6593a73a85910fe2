package plan

import (
	"cmp"
	"maps"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// The source can hold rows that its own checks would reject today. Such a check is not valid, or it varies: it reads
// the clock or other tables, or its function was replaced. It is lifted while those rows arrive, and Settle puts it back.

// Rejection is the target's refusal of a table's rows.
type Rejection struct {
	Table change.OID // on the source
	Check string     // "" if a function raised an error instead
}

// Excuses reports whether a check that can be lifted may be behind a rejection.
func (s *State) Excuses(r Rejection) bool { return len(s.rejecting(r)) > 0 }

func (s *State) rejecting(r Rejection) []*object {
	return slices.DeleteFunc(s.applied.checksOn(relationKey(r.Table), maxDepth), func(check *object) bool {
		if r.Check == "" {
			return !check.has(attrVaries)
		}
		return check.name != r.Check || check.has(attrValid) && !check.has(attrVaries)
	})
}

// checksOn lists the checks of a table or a type, and of the domains that it is built from.
func (s *Objects) checksOn(k key, limit int) []*object {
	if s.get(k) == nil || limit == 0 {
		return nil
	}
	checks := s.parts(k, kindCheck)
	for _, user := range append(s.parts(k, kindColumn), s.get(k)) {
		checks = append(checks, s.checksOn(user.ref(attrUses), limit-1)...)
	}
	return checks
}

// liftRejecting follows Options.Lift. A first copy starts again for each
// rejection, so it lifts the other tables' checks of the same name as well.
func (p *Planner) liftRejecting() {
	checks := p.state.rejecting(*p.Lift)
	if p.state.early && p.Lift.Check != "" && len(checks) > 0 {
		for _, leaf := range SortedLeaves(p.state.Leaves()) {
			checks = append(checks, p.state.rejecting(Rejection{leaf.OID, p.Lift.Check})...)
		}
	}
	for _, check := range checks {
		if p.applied.get(check.key) != nil && p.result.Executed < p.Budget {
			p.lift(check)
		}
	}
}

// liftChecks lifts the stale tables' checks that are not valid, without waiting for a rejection.
func (p *Planner) liftChecks() {
	for _, oid := range slices.Sorted(maps.Keys(p.Stale)) {
		for _, check := range p.applied.parts(relationKey(oid), kindCheck) {
			if !check.has(attrValid) && !p.Settling {
				p.lift(check)
			}
		}
	}
}

func (p *Planner) lift(check *object) {
	for _, ancestor := range p.applied.lineage(check.parent) {
		check = cmp.Or(p.applied.named(ancestor, check), check)
	}
	drop := func(c *object) string {
		return p.applied.alter(p.applied.get(c.parent)) + "DROP CONSTRAINT IF EXISTS " + pg.Ident(c.name)
	}
	sql, copies := drop(check), p.applied.copies(check)
	for _, c := range copies {
		if !c.has(attrInherited) { // a child keeps one that it has declared too
			sql += "; " + drop(c)
		}
	}
	if p.emit("lift", check.key, nil, Way{SQL: sql}).Err != nil {
		return // if the rows do break it, the reconciliation says so
	}
	for _, gone := range append(copies, check) {
		p.state.forget(gone.key)
	}
	p.progress++
}
