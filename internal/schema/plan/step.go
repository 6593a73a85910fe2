// Package plan works out the DDL that gives a target the schema of its source.
//
// A State holds what the source wants and what the target has. A Planner turns
// their difference into Steps. A step is a value that carries its own
// alternatives, so whoever executes it decides nothing; its Outcome goes back into
// the state, from which the next step is planned. Preview gives the whole Plan.
//
// Invariant: nothing here does I/O or reads a clock, and equal states give equal plans.
package plan

import (
	"errors"
	"maps"
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Step is one change to one object.
type Step struct {
	Action string // such as: create table public.item
	Ways   []Way  // the first that applies is taken; if none does, there is nothing to do

	Evaluates *Evaluation // set if the DDL checks or computes rows
	Author    *Author     // set if it runs code even without rows
}

// Way is one means of making a change. One with a condition is for a target that is not as the state says.
type Way struct {
	If, Unless string // it applies only if the one query finds a value, and the other does not
	NoRole     string // it applies only if the target lacks this role

	First    string // SQL that must succeed before anything else, and is no change in itself
	Obstacle error  // the step ends here, with this failure

	SQL     string
	Writer  string   // a query for the exact SQL, where that depends on the target
	Cascade *Cascade // set if the SQL drops whatever depends on something
	Loses   []Table  // the tables whose values the SQL converts or removes
	Stale   bool     // the rows may be left unlike the source's

	Else []Way // for when the target refuses the SQL
	On   Cause // the refusals that Else is for

	Read Lookup // an object to describe afterwards
}

// Loss is values of one table that a statement converts or removes.
type Loss struct {
	Table   pg.Name
	Column  string // "" for all of them
	Dropped bool   // the table goes too
}

// Table is a Loss, with a query that finds its table if the target has it.
type Table struct {
	Loss
	Lookup string
}

// Lookup is a query for an object's OID on the target, and how to describe it.
type Lookup struct {
	SQL    string
	Family Family
}

// Outcome is what came of a step.
type Outcome struct {
	Way    Way    // the last that was taken
	Sent   bool   // its SQL went to the target
	Err    error  // the way's Obstacle, or a *Refusal
	Losses Losses // of its Cascade

	// Actual answers its Read: the object, which has OID on the target, and its parts.
	Actual *Objects
	OID    change.OID
}

// Cause is a set of reasons for a Refusal.
type Cause int

// The causes.
const (
	Rows       Cause = 1 << iota // only other rows, or a commit, can mend it
	Dependents                   // other objects depend on what was to be dropped
	OtherCause

	AnyCause = Rows | Dependents | OtherCause
)

// Refusal is the target's answer to a statement that it will not run.
type Refusal struct {
	Cause  Cause
	Reason string
	Err    error
}

func (r *Refusal) Error() string { return r.Reason }
func (r *Refusal) Unwrap() error { return r.Err }

// Covers reports whether err is a Refusal for one of these causes.
func (c Cause) Covers(err error) bool {
	refusal, ok := errors.AsType[*Refusal](err)
	return ok && refusal.Cause&c != 0
}

func statement(sql string) []Way { return []Way{{SQL: sql}} }

func refuse(err error) []Way { return []Way{{Obstacle: err}} }

// Plan is the steps that a target is expected to need, in order.
type Plan []Step

// Preview plans every step towards a catalog, supposing that the target is as the state says and
// refuses nothing. It changes neither the state nor its peers.
func Preview(s *State, catalog *Objects, options Options) (plan Plan) {
	options.OwnTransaction = false
	s = clone(s)
	s.AbsorbCatalog(catalog)
	blocked := map[string]Step{} // a later pass may get past an obstacle
	for _, step := range Foresee(s, options) {
		way := step.Expected()
		if way.Obstacle != nil {
			blocked[step.Action] = step
			continue
		}
		delete(blocked, step.Action)
		if way.SQL != "" {
			plan = append(plan, step)
		}
	}
	for _, action := range slices.Sorted(maps.Keys(blocked)) {
		plan = append(plan, blocked[action])
	}
	return plan
}

// Foresee lists the steps that a planner would give if each went the expected way. It changes neither the state nor its peers.
func Foresee(s *State, options Options) Plan {
	plan, _ := foresee(s, options)
	return plan
}

func foresee(s *State, options Options) (plan Plan, _ *Planner) {
	options.Stale, options.Peers = maps.Clone(options.Stale), slices.Clone(options.Peers)
	if options.Stale == nil {
		options.Stale = map[change.OID]bool{}
	}
	for i, peer := range options.Peers {
		options.Peers[i] = clone(peer)
	}
	p := NewPlanner(clone(s), options)
	for step := range p.Steps() {
		way := step.Expected()
		p.Report(Outcome{Way: way, Sent: way.SQL != "", Err: way.Obstacle})
		plan = append(plan, step)
	}
	return plan, p
}

func clone(s *State) *State {
	c := *s
	c.wanted, c.applied = NewObjects(), NewObjects()
	for _, o := range s.wanted.byKey {
		c.wanted.put(o)
	}
	for _, o := range s.applied.byKey {
		c.applied.put(o)
	}
	c.problems, c.unsettled, c.unsaved = maps.Clone(s.problems), maps.Clone(s.unsettled), map[key]bool{}
	return &c
}

// Expected is the way that applies if the target is as the state says.
func (s Step) Expected() Way {
	for _, way := range s.Ways {
		if way.IsUnconditional() {
			return way
		}
	}
	return Way{}
}

// IsUnconditional reports a way that applies to any target.
func (w Way) IsUnconditional() bool { return w.If == "" && w.Unless == "" && w.NoRole == "" }

// String gives each step's action and expected SQL, with its alternatives as comments.
func (p Plan) String() string {
	var lines []string
	comment := func(text string) { lines = append(lines, "-- "+strings.Join(strings.Fields(text), " ")) }
	for _, step := range p {
		way := step.Expected()
		if way.Obstacle != nil {
			comment("cannot " + step.Action + ": " + way.Obstacle.Error())
			continue
		}
		comment(step.Action)
		lines = append(lines, strings.TrimRight(way.SQL, "; \n")+";")
		for len(way.Else) > 0 && way.Else[0].SQL != "" {
			way = way.Else[0]
			comment("if refused: " + way.SQL)
		}
	}
	return strings.Join(lines, "\n")
}
