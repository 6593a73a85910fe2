package schema

import (
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"strings"

	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// forerunner executes steps before the planner asks for them, many in one round trip. Each has a
// savepoint, so that whatever turns out to be unwanted, or not to go as foreseen, is taken back.
type forerunner struct {
	*executor
	foreseen plan.Plan
	window   int // how many to risk at once

	run         plan.Plan // executed, under open savepoints
	asked, good int       // how many of those the planner has asked for, and how many went as foreseen
}

// smallestWindow follows a surprise, after which more are likely.
const smallestWindow = 4

func (x *executor) foresee(steps plan.Plan) *forerunner {
	return &forerunner{executor: x, foreseen: steps, window: stepsPerTransaction}
}

// execute carries a step out, unless that has been done.
func (f *forerunner) execute(step plan.Step) plan.Outcome {
	outcome := plan.Outcome{Way: step.Expected(), Sent: true}
	if !f.did(step) {
		outcome = f.choose(step, step.Ways)
	}
	if outcome.Sent && outcome.Err == nil && f.fatal == nil {
		slog.Debug("changed the target's schema", "step", step.Action) // its SQL may hold a secret
	}
	return outcome
}

// isAhead reports that it has executed steps which have yet to be asked for.
func (f *forerunner) isAhead() bool { return f.asked < f.good }

// did reports that a step has been executed in its expected way. If not, nothing after it has been either.
func (f *forerunner) did(step plan.Step) bool {
	if f.run != nil && f.confirm(step) {
		return true
	}
	surprised := f.asked == f.good && f.good < len(f.run)
	f.settle()
	at := slices.IndexFunc(f.foreseen, func(s plan.Step) bool { return s.Action == step.Action })
	if at < 0 {
		return false
	}
	f.foreseen = f.foreseen[at:]
	plain := 0
	for !surprised && plain < min(f.window, len(f.foreseen)) && f.isPlain(f.foreseen[plain]) {
		plain++
	}
	if plain < 2 || !reflect.DeepEqual(f.foreseen[0].Ways, step.Ways) {
		f.foreseen = f.foreseen[1:]
		return false
	}
	f.send(f.foreseen[:plain])
	return f.did(step)
}

func (f *forerunner) confirm(step plan.Step) bool {
	if f.asked == f.good || !reflect.DeepEqual(f.run[f.asked].Ways, step.Ways) {
		return false
	}
	f.asked, f.foreseen = f.asked+1, f.foreseen[1:]
	return true
}

// isPlain reports a step that takes nothing but lookups and its SQL.
func (f *forerunner) isPlain(step plan.Step) bool {
	way := step.Expected()
	alone := plan.Way{SQL: way.SQL, Stale: way.Stale, Else: way.Else, On: way.On}
	for _, other := range otherWays(step) {
		if other.NoRole != "" && !f.hasRole(other.NoRole) {
			return false
		}
	}
	return way.SQL != "" && reflect.DeepEqual(way, alone) && step.Evaluates == nil && step.Author == nil && !impliesOperator.MatchString(way.SQL)
}

// otherWays are those that would be taken in place of the expected one.
func otherWays(step plan.Step) []plan.Way {
	return step.Ways[:max(0, slices.IndexFunc(step.Ways, plan.Way.IsUnconditional))]
}

func (f *forerunner) send(run plan.Plan) {
	f.run, f.asked, f.good = run, 0, 0
	if f.fatal != nil {
		return
	}
	var sql strings.Builder
	for i, step := range run {
		fmt.Fprintf(&sql, "SELECT %s;\n%s\n; SAVEPOINT waybill_done_%d;", anyApplies(otherWays(step)), step.Expected().SQL, i+1)
	}
	sql.WriteString("SET LOCAL lock_timeout = 0")
	begin := fmt.Sprintf("SAVEPOINT waybill_ahead; SET LOCAL lock_timeout = %d; SAVEPOINT waybill_done_0", pg.LockTimeout.Milliseconds())
	replies, err := pg.Exchange(f.ctx, f.conn, begin, sql.String())
	if err == nil {
		err = replies[0].Err
	}
	if err == nil && !refusal(replies[1].Err) {
		err = replies[1].Err
	}
	if f.abort(err); err != nil {
		return
	}
	looking := true // at a step's first result
	for _, result := range replies[1].Results {
		if looking && result.Value != "f" {
			break
		}
		if looking = result.Tag.String() == "SAVEPOINT"; looking {
			f.good++
		}
	}
}

// anyApplies is executor.applies in SQL. A way that is for a missing role is out of the question.
func anyApplies(ways []plan.Way) string {
	finds := func(lookup string) string {
		return "EXISTS (SELECT FROM (" + lookup + "\n) lookup(value) WHERE value::text <> '')"
	}
	conditions := []string{"false"}
	for _, way := range ways {
		switch {
		case way.NoRole != "":
		case way.Unless == "":
			conditions = append(conditions, finds(way.If))
		case way.If == "":
			conditions = append(conditions, "NOT "+finds(way.Unless))
		default:
			conditions = append(conditions, finds(way.If)+" AND NOT "+finds(way.Unless))
		}
	}
	return strings.Join(conditions, " OR ")
}

// settle keeps the steps that were asked for, and takes back the others.
func (f *forerunner) settle() {
	if f.run == nil {
		return
	}
	if f.window *= 2; f.asked < len(f.run) { // otherwise the savepoints can wait for the commit
		f.control(fmt.Sprintf("ROLLBACK TO waybill_done_%d; RELEASE waybill_ahead; SET LOCAL lock_timeout = 0", f.asked))
		f.window = smallestWindow
	}
	f.run, f.asked, f.good, f.window = nil, 0, 0, min(f.window, stepsPerTransaction)
}
