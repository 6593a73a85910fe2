package plan

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"waybill/internal/pg"
)

// MaxProblems bounds what is said of problems: one missing role can concern every table.
const MaxProblems = 100

// Judge turns the failures of the last pass into problems, a wait or an error.
// It returns the new problems that are worth a warning.
func (p *Planner) Judge() (warnings []string, err error) {
	if p.result.More {
		return nil, nil
	}
	p.result.Waiting = ""
	var broken *failure
	var cause, awaited, other string
	for _, k := range slices.SortedFunc(maps.Keys(p.failures), key.compare) {
		f := p.failures[k]
		text := "cannot " + f.action + " " + describe(p, k) + ": " + f.err.Error()
		_, waits := errors.AsType[*awaitedError](f.err)
		secondary := errors.Is(f.err, errNotYet)
		switch {
		case waits && f.structural:
			p.result.Waiting = cmp.Or(p.result.Waiting, text)
		case f.structural && (broken == nil || errors.Is(broken.err, errNotYet) && !secondary):
			broken, cause = &f, text
		case waits:
			awaited = cmp.Or(awaited, text)
		case !secondary && p.wanted.get(k).is(kindSchema, kindExtension, kindCollation, kindEnum, kindDomain, kindRange, kindComposite, kindOther):
			other = cmp.Or(other, text)
		}
		if secondary || f.structural {
			continue
		}
		lasting := p.state.Phase == Complete && !waits && (p.Settling || !Rows.Covers(f.err))
		var alarm string
		if goal := p.state.goal(k); goal != nil && lasting && !goal.has(attrMeant) {
			alarm = p.entryFor(goal, f).String()
		}
		if lasting && p.state.problems[k].text != text && len(p.state.problems) < MaxProblems {
			warnings = append(warnings, text)
		}
		p.state.setProblem(k, problem{text, Rows.Covers(f.err), alarm})
	}
	switch {
	case broken == nil || p.result.Waiting != "":
		return warnings, nil
	case awaited != "": // which may be all that is wrong
		p.result.Waiting = awaited + "; meanwhile " + cause
		return warnings, nil
	case other != "":
		cause += "; also " + other
	}
	return warnings, &pg.UserError{What: "the target refused a schema change", Cause: cause, Err: broken.err,
		Next: "remove the obstacle on the target, or make the same change there; the link then goes on by itself"}
}

func describe(p *Planner, k key) string {
	if have := p.applied.get(k); have != nil {
		return p.applied.label(have)
	}
	if o := p.wanted.get(k); o != nil {
		return p.wanted.label(o)
	}
	return "a dropped object"
}

// AwaitsRows reports whether some DDL is put off until all rows have arrived.
func (s *State) AwaitsRows() bool {
	for k := range s.unsettled {
		p, refused := s.problems[k]
		if p.needsRows || !refused && s.wanted.get(k).is(kindMatview, kindCheck) {
			return true
		}
	}
	return false
}

// Owes reports whether another plan could change anything.
func (s *State) Owes() bool { return len(s.unsettled) > 0 }

// Lags reports whether anything that the source has may be unapplied.
func (s *State) Lags() bool { return len(s.unsettled) > 0 || s.Holding.All || !s.Selection.All() }

// WouldDrop names the tables, views, functions and the like that following a catalog would drop from the target.
func WouldDrop(s *State, catalog *Objects, rebased bool) []string {
	addresses := catalog.byAddress()
	var labels []string
	for k, have := range s.applied.byKey {
		gone := catalog.get(k) == nil
		if rebased {
			gone = addresses[s.applied.address(have)] == nil && !s.applied.carriesRows(have)
		}
		if gone && !have.has(attrKept) && s.applied.get(have.parent).is(kindSchema) {
			labels = append(labels, s.applied.label(have))
		}
	}
	slices.Sort(labels)
	return labels
}
