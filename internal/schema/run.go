package schema

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// stepsPerTransaction keeps the locks of one transaction within the server's lock table.
const stepsPerTransaction = 500

// run is one transaction's effort to make the applied objects equal their goals.
//
// It makes passes over the unsettled objects in an order that is usually right,
// and passes again while that gets anywhere. So it needs no dependency graph.
type run struct {
	*state
	session
	manner

	m              *Mirror
	ownTransaction bool
	headChanged    bool
	more           bool // the work goes on after a commit

	effects  Effects
	stale    map[change.OID]bool
	failures map[key]failure // of the latest pass
	steps    int             // counts progress, with or without SQL
	occupied map[place]key   // names that objects have yet to give up
	swept    map[key]bool
	filled   map[key]string  // for a column that came with its ancestor's, what the old rows got
	roles    map[string]bool // whether the target has each role asked about
}

// manner is what the transactions of one call have in common.
type manner struct {
	firstCopy    bool // every table is about to be copied, so none is stale
	settling     bool // all rows have arrived
	alwaysReport bool // BeforeCommit hears of every transaction
}

type failure struct {
	action     string
	err        error
	structural bool // rows cannot be applied past it
}

// errNotYet is the failure of a step that comes after another, which names its own problem.
var errNotYet = errors.New("something that it depends on could not be changed")

func (m *Mirror) newRun(ctx context.Context) *run {
	return &run{state: m.own, m: m, session: session{ctx: ctx, conn: m.conn.PgConn(), futile: map[string]error{}},
		stale: map[change.OID]bool{}, swept: map[key]bool{}, filled: map[key]string{}, roles: map[string]bool{}}
}

func (r *run) solve() error {
	r.rebind()
	r.takeOver()
	clear(r.futile)
	clear(r.swept)
	for r.fatal == nil && !r.more {
		steps := r.steps
		r.pass()
		if r.steps == steps && !r.escalate() && !r.liftChecks() {
			break
		}
	}
	if r.fatal != nil {
		return r.fatal
	}
	r.effects.Changed = r.effects.Changed || r.executed > 0
	if r.more {
		return nil
	}
	return r.judge()
}

func (r *run) pass() {
	r.failures = map[key]failure{}
	agenda := r.agenda()
	r.each(agenda, func(k key) { r.configure(k, beforeDrops) })
	r.each(r.dropOrder(agenda), r.drop)
	r.park(agenda)
	r.each(agenda, r.rename)
	r.each(agenda, func(k key) {
		if r.ownTransaction && r.effects.EndBatch && !r.wanted.get(k).is(kindEnum, kindLabel) {
			r.more = true // what follows may use the new label
			return
		}
		r.create(k)
		r.configure(k, withObject)
	})
	r.each(agenda, func(k key) { r.configure(k, afterObjects) })
}

func (r *run) each(agenda []key, step func(key)) {
	for _, k := range agenda {
		if r.more = r.more || r.ownTransaction && r.executed >= r.m.budget; r.more || r.fatal != nil {
			return
		}
		step(k)
	}
}

// agenda lists the unsettled objects in order of creation, after striking off those that need no more SQL.
func (r *run) agenda() []key {
	var positions []position
	for k := range r.unsettled {
		have, goal := r.applied.get(k), r.goal(k)
		switch {
		case have == nil && goal == nil || have != nil && goal != nil && matches(have, goal):
			if !have.equal(goal) {
				r.record(goal)
			}
			r.setProblem(k, problem{})
			delete(r.unsettled, k)
		case r.problems[k].needsRows && !r.ownTransaction && goal != nil:
			// A lane must not repeat a failed index build at every DDL.
		case goal != nil:
			positions = append(positions, r.wanted.position(goal))
		default:
			positions = append(positions, r.applied.position(have))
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
func (r *run) dropOrder(agenda []key) []key {
	var positions []position
	for _, k := range agenda {
		if have := r.applied.get(k); have != nil && r.goal(k) == nil {
			positions = append(positions, r.applied.position(have))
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

// report notes how a step went, and returns whether it succeeded.
func (r *run) report(k key, action string, structural bool, err error) bool {
	if err == nil {
		r.steps++
		return true
	}
	if earlier, failed := r.failures[k]; !failed || structural && !earlier.structural {
		r.failures[k] = failure{action, err, structural}
	}
	return false
}

// blockedBy is the error of a step that must wait for another object's.
func (r *run) blockedBy(k key) error {
	if waits, ok := errors.AsType[*awaitedError](r.failures[k].err); ok {
		return waits
	}
	return errNotYet
}

// judge turns the failures of the last pass into problems, a wait or an error.
func (r *run) judge() error {
	r.effects.Waiting = ""
	var broken *failure
	var cause, awaited, other string
	for _, k := range slices.SortedFunc(maps.Keys(r.failures), key.compare) {
		f := r.failures[k]
		text := "cannot " + f.action + " " + r.describe(k) + ": " + reason(f.err)
		_, waits := errors.AsType[*awaitedError](f.err)
		secondary := errors.Is(f.err, errNotYet)
		switch {
		case waits && f.structural:
			r.effects.Waiting = cmp.Or(r.effects.Waiting, text)
		case f.structural && (broken == nil || errors.Is(broken.err, errNotYet) && !secondary):
			broken, cause = &f, text
		case waits:
			awaited = cmp.Or(awaited, text)
		case !secondary && r.wanted.get(k).is(kindSchema, kindExtension, kindCollation, kindEnum, kindDomain, kindRange, kindComposite, kindOther):
			other = cmp.Or(other, text)
		}
		if secondary || f.structural {
			continue
		}
		if r.problems[k].text != text && r.phase == Complete && !waits && (r.settling || !needsRows(f.err)) && len(r.problems) < maxNotFollowed {
			slog.Warn("a schema change is not followed yet: " + text)
		}
		r.setProblem(k, problem{text, needsRows(f.err)})
	}
	switch {
	case broken == nil || r.effects.Waiting != "":
		return nil
	case awaited != "": // which may be all that is wrong
		r.effects.Waiting = awaited + "; meanwhile " + cause
		return nil
	case other != "":
		cause += "; also " + other
	}
	return &pg.UserError{What: "the target refused a schema change", Cause: cause, Err: broken.err,
		Next: "remove the obstacle on the target, or make the same change there; the link then goes on by itself"}
}

func (r *run) describe(k key) string {
	if have := r.applied.get(k); have != nil {
		return r.applied.label(have)
	}
	if o := r.wanted.get(k); o != nil {
		return r.wanted.label(o)
	}
	return "a dropped object"
}

// locate returns o's OID on the target, or "" if it is not there.
func (r *run) locate(o *object) string {
	oid, _ := r.value(r.applied.lookup(o)) // refused only if a function's argument type is missing, and then so is the function
	return oid
}

func (r *run) exists(o *object) bool { return r.locate(o) != "" }

// markStale marks a table and those below it.
func (r *run) markStale(table key) {
	r.stale[table.oid] = true
	for _, heir := range r.applied.heirs(table) {
		r.stale[heir.key.oid] = true
	}
}
