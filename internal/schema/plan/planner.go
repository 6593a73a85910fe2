package plan

import (
	"cmp"
	"errors"
	"iter"
	"slices"

	"waybill/internal/change"
)

// Options is what a plan depends on besides its state.
type Options struct {
	Major    int      // the target's version
	Peers    []*State // the link's other source shards
	Settling bool     // all rows have arrived

	// Stale holds the tables whose rows may differ from the source's. The planner adds to it.
	Stale map[change.OID]bool

	// Lift, if set, asks only for the checks behind a rejection to be dropped.
	Lift *Rejection

	// OwnTransaction allows a stop for a commit: after Budget statements, or a new enum label.
	OwnTransaction bool
	Budget         int
}

// Result is what the steps so far ask of the caller.
type Result struct {
	Executed int    // statements that changed the target
	EndBatch bool   // a new enum label cannot be used before a commit
	More     bool   // the work goes on after a commit
	Waiting  string // DDL that other source shards have yet to send
}

// Planner plans one transaction's effort to make the applied objects equal their goals.
//
// It makes passes over the unsettled objects in an order that is usually right,
// and passes again while that gets anywhere. So it needs no dependency graph.
type Planner struct {
	Options
	state           *State
	wanted, applied *Objects // the state's
	result          Result

	yield   func(Step) bool // nil once the caller wants no more steps
	outcome Outcome         // of the latest step

	failures map[key]failure // of the latest pass
	progress int             // counts changes, with or without SQL
	occupied map[place]key   // names that objects have yet to give up
	swept    map[key]bool
	filled   map[key]string // for a column that came with its ancestor's, what the old rows got
}

type failure struct {
	action     string
	aspect     attribute // what was to be set; "" if the step was about the whole object
	err        error
	structural bool // rows cannot be applied past it
}

// errNotYet is the failure of a step that comes after another, which names its own problem.
var errNotYet = errors.New("something that it depends on could not be changed")

// NewPlanner returns a planner that records each step's outcome in s.
func NewPlanner(s *State, options Options) *Planner {
	return &Planner{Options: options, state: s, filled: map[key]string{}}
}

// Steps gives the steps in order. Report each one's outcome before taking the
// next. A caller that leaves early must roll back, and discard the state.
func (p *Planner) Steps() iter.Seq[Step] {
	return func(yield func(Step) bool) {
		p.yield, p.swept = yield, map[key]bool{}
		p.wanted, p.applied = p.state.wanted, p.state.applied
		if p.Lift != nil {
			p.liftRejecting()
			return
		}
		p.state.rebind()
		p.takeOver()
		for p.yield != nil && !p.result.More {
			before := p.progress
			p.pass()
			if p.progress == before {
				p.escalate()
			}
			if p.progress == before {
				p.liftChecks()
			}
			if p.progress == before {
				return
			}
		}
	}
}

// Report takes the outcome of the latest step.
func (p *Planner) Report(outcome Outcome) { p.outcome = outcome }

// Result sums up the steps so far.
func (p *Planner) Result() Result { return p.result }

var errUnreported = errors.New("the step was not executed")

// emit hands out a step on one object, and returns its outcome.
func (p *Planner) emit(action string, k key, evaluates *Evaluation, ways ...Way) Outcome {
	if len(ways) == 0 {
		return Outcome{}
	}
	p.outcome = Outcome{Err: errUnreported}
	if p.yield != nil {
		step := Step{Action: action + " " + describe(p, k), Ways: ways, Evaluates: evaluates, Author: p.author(k, ways)}
		if p.state.before != nil {
			step = p.drafted(k, step)
		}
		if !p.yield(step) {
			p.yield = nil
		}
	}
	if p.outcome.Sent && p.outcome.Err == nil {
		p.result.Executed++
	}
	return p.outcome
}

func (p *Planner) pass() {
	p.failures = map[key]failure{}
	agenda := p.agenda()
	p.each(agenda, func(k key) { p.configure(k, beforeDrops) })
	p.each(dropOrder(p, agenda), p.drop)
	p.park(agenda)
	p.each(agenda, p.rename)
	p.each(agenda, func(k key) {
		if p.OwnTransaction && p.result.EndBatch && !p.wanted.get(k).is(kindEnum, kindLabel) {
			p.result.More = true // what follows may use the new label
			return
		}
		p.create(k)
		p.configure(k, withObject)
	})
	p.each(agenda, func(k key) { p.configure(k, afterObjects) })
}

func (p *Planner) each(agenda []key, step func(key)) {
	for _, k := range agenda {
		if p.OwnTransaction && p.result.Executed >= p.Budget {
			p.result.More = true
		}
		if p.result.More || p.yield == nil {
			return
		}
		step(k)
	}
}

// agenda lists the unsettled objects in order of creation, after striking off those that need no more SQL.
func (p *Planner) agenda() []key {
	var positions []position
	for k := range p.state.unsettled {
		have, goal := p.applied.get(k), p.state.goal(k)
		switch {
		case have == nil && goal == nil || have != nil && goal != nil && matches(have, goal):
			if !have.equal(goal) {
				p.state.record(goal)
			}
			p.state.setProblem(k, problem{})
			delete(p.state.unsettled, k)
		case p.state.problems[k].needsRows && !p.OwnTransaction && goal != nil:
			// A lane must not repeat a failed index build at every DDL.
		case cmp.Or(goal, have).is(kindStatement) && !p.OwnTransaction:
			// The target's statements are read only when whole catalogs are compared.
		case goal != nil:
			positions = append(positions, p.wanted.position(goal))
		default:
			positions = append(positions, p.applied.position(have))
		}
	}
	slices.SortFunc(positions, position.compare)
	agenda := make([]key, len(positions))
	for i, p := range positions {
		agenda[i] = p.key
	}
	return agenda
}

// dropOrder has dependents first, but an ancestor before the heirs that may not drop what it gives them.
func dropOrder(p *Planner, agenda []key) []key {
	var positions []position
	for _, k := range agenda {
		if have := p.applied.get(k); have != nil && p.state.goal(k) == nil {
			positions = append(positions, p.applied.position(have))
		}
	}
	slices.SortFunc(positions, func(p, q position) int {
		return cmp.Or(cmp.Compare(q.rank, p.rank), cmp.Compare(p.depth, q.depth), q.compare(p))
	})
	order := make([]key, len(positions))
	for i, p := range positions {
		order[i] = p.key
	}
	return order
}

// note counts a change as progress, or keeps its failure for Judge.
func (p *Planner) note(k key, action string, structural bool, err error) {
	p.noteStep(k, failure{action: action, err: err, structural: structural})
}

func (p *Planner) noteStep(k key, f failure) {
	if f.err == nil {
		p.progress++
	} else if earlier, failed := p.failures[k]; !failed || f.structural && !earlier.structural {
		p.failures[k] = f
	}
}

// blockedBy is the error of a step that must wait for another object's.
func (p *Planner) blockedBy(k key) error {
	if waits, ok := errors.AsType[*awaitedError](p.failures[k].err); ok {
		return waits
	}
	return errNotYet
}

// markStale marks a table and those below it.
func (p *Planner) markStale(table key) {
	p.Stale[table.oid] = true
	for _, heir := range p.applied.heirs(table) {
		p.Stale[heir.key.oid] = true
	}
}
