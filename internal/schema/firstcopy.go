package schema

import (
	"context"
	"iter"
	"log/slog"
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// Create makes what the target lacks of the source's tables, types, functions
// and views. Objects that it has already are used as they are, unless a table holds rows
// that are not expected. After a crash it can be called again, with a newer snapshot's schema.
// It calls dump only for what it cannot make from the catalog, such as a base type.
func (m *Mirror) Create(ctx context.Context, catalog *Catalog, dump func() (*Script, error)) error {
	if m.own.Revision != 0 && !m.Knows(catalog) { // what an earlier call made would pass for the present definitions
		if err := m.draw(ctx, (*run).findLeftovers); err != nil {
			return err
		}
	}
	var draft *plan.State
	err := m.draw(ctx, func(r *run) (*plan.State, error) {
		err := r.start(catalog)
		if err == nil && !plan.NeedsScript(catalog.objects) {
			draft = plan.Draft(m.own)
		}
		return draft, err
	})
	if err == nil && (draft == nil || draft.Lacks()) {
		err = m.restore(ctx, dump)
	}
	if err != nil {
		return err
	}
	_, err = m.rounds(ctx, func(r *run) error {
		r.firstCopy, r.headChanged, r.bulk = true, true, true
		plan.AwaitRows(m.own, r.survey())
		return nil
	})
	return err
}

func (r *run) start(catalog *Catalog) error {
	r.firstCopy, r.headChanged = true, true
	existing := plan.Start(r.m.own, catalog.objects, r.survey())
	if r.m.options.Adopts {
		return nil
	}
	return r.refuseRows(existing)
}

func (r *run) findLeftovers() (*plan.State, error) {
	undoing, tables := plan.Leftovers(r.m.own, r.survey())
	return undoing, r.refuseRows(tables)
}

// draw executes the plan of the state that begin returns, if any. That state is not kept, so one plan can span many
// transactions. What the target refuses is tried again, and named, with the real state.
func (m *Mirror) draw(ctx context.Context, begin func(*run) (*plan.State, error)) (err error) {
	var planner *plan.Planner
	var foreseen plan.Plan
	next, stop := iter.Pull(func(yield func(plan.Step) bool) { planner.Steps()(yield) })
	defer stop()
	for more := true; more && err == nil; {
		_, err = m.transact(ctx, func(r *run) error {
			if planner == nil {
				state, err := begin(r)
				if more = state != nil; err != nil || !more {
					return err
				}
				planner = plan.NewPlanner(state, plan.Options{Major: pg.Major(r.conn), Stale: map[change.OID]bool{}})
				foreseen = plan.Foresee(state, planner.Options)
			}
			r.beforeLoss = nil // it drops only empty tables
			ahead := r.foresee(foreseen)
			for n := 0; r.fatal == nil && (n < m.budget || ahead.isAhead()); n++ {
				var step plan.Step
				if step, more = next(); !more {
					break
				}
				planner.Report(ahead.execute(step))
			}
			ahead.settle()
			foreseen = ahead.foreseen
			return r.fatal
		})
	}
	return err
}

// restore runs pg_dump's statements for whatever the target still lacks.
func (m *Mirror) restore(ctx context.Context, dump func() (*Script, error)) error {
	script, err := dump()
	if err != nil {
		return err
	}
	var statements []string
	_, err = m.transact(ctx, func(r *run) error {
		statements = script.Choose(m.own, r.survey(), r.isLesser)
		return nil
	})
	for some := range slices.Chunk(statements, m.budget) {
		if err == nil {
			_, err = m.transact(ctx, func(r *run) error { return r.restore(some) })
		}
	}
	return err
}

func (r *run) refuseRows(tables []pg.Name) error {
	if len(tables) == 0 {
		return nil
	}
	if err := pg.Prime(r.ctx, r.db, tables...); err != nil {
		return err
	}
	var filled []string
	for _, table := range tables {
		row, err := r.value("SELECT true FROM ONLY " + table.SQL() + " LIMIT 1")
		if err != nil {
			return &pg.UserError{What: "cannot tell whether the target's table " + table.String() + " is empty", Err: err,
				Next: "connect as its owner, or drop it"}
		}
		if row != "" {
			filled = append(filled, table.String())
		}
	}
	slices.Sort(filled)
	if len(filled) > 0 {
		return &pg.UserError{
			What:  "the target already holds rows that Waybill did not put there",
			Cause: "they are in " + strings.Join(filled, ", "),
			Next:  "pass --adopt, empty or drop those tables, or leave them out with --exclude-table; nothing was overwritten",
		}
	}
	return nil
}

// restore runs pg_dump's statements. For one that fails, the planner tries its own, and names what is wrong.
func (r *run) restore(statements []string) error {
	steps := make(plan.Plan, len(statements))
	for i, sql := range statements {
		steps[i] = plan.Step{Action: sql, Ways: []plan.Way{{SQL: sql}}}
	}
	ahead := r.foresee(steps)
	for i, sql := range statements {
		if ahead.did(steps[i]) {
			continue
		}
		if err := r.define(sql, pg.Confinement{}); err != nil {
			slog.Debug("the target refused a statement from pg_dump", "error", err)
		}
	}
	ahead.settle()
	return r.fatal
}

// Adopt starts from a target that has the catalog's schema already, from the
// home shard or from having been the source. Whatever it lacks is created.
func (m *Mirror) Adopt(ctx context.Context, catalog *Catalog) error {
	_, err := m.rounds(ctx, func(r *run) error {
		r.firstCopy, r.headChanged, m.queue = true, true, nil
		plan.Adopt(m.own, catalog.objects, r.survey(), len(m.options.Sources) > 1)
		return saveQueue(ctx, m.conn, m.options.Link, m.options.Source, nil)
	})
	return err
}

// Survey is the slow half of Adopt, and touches nothing of the target's users. Until Accept, no Release acts on it.
func (m *Mirror) Survey(ctx context.Context, catalog *Catalog) error {
	_, err := m.transact(ctx, func(r *run) error {
		r.firstCopy, r.headChanged = true, true
		plan.Adopt(m.own, catalog.objects, r.survey(), len(m.options.Sources) > 1)
		m.own.Phase = Empty
		return nil
	})
	return err
}

// Accept is the other half.
func (m *Mirror) Accept(ctx context.Context) error {
	_, err := m.rounds(ctx, func(r *run) error {
		r.firstCopy, r.headChanged, m.own.Phase = true, true, Complete
		return nil
	})
	return err
}

// Finish follows the copy of the rows. It builds indexes and analyzes tables on
// several connections, and then creates the rest and fills materialized views.
// A constraint that the rows do not meet yet waits for Settle. It can be called again after a crash.
func (m *Mirror) Finish(ctx context.Context, target pg.Endpoint) error {
	leaves, roots := plan.FinishingJobs(m.own)
	b := &builder{target: target, built: map[string]bool{}}
	if err := b.run(ctx, m.conn, leaves); err != nil {
		return err
	}
	_, err := m.rounds(ctx, func(r *run) error {
		r.headChanged, r.settling, r.bulk = true, true, true
		plan.Finish(m.own, b.built)
		return nil
	})
	if err != nil {
		return err
	}
	return b.run(ctx, m.conn, roots)
}

// Refill has the next Settle refresh every materialized view, since rows came after Finish.
func (m *Mirror) Refill(ctx context.Context) error {
	_, err := m.transact(ctx, func(*run) error {
		plan.ForgetContents(m.own)
		return nil
	})
	return err
}
