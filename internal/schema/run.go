package schema

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// stepsPerTransaction keeps the locks of one transaction within the server's lock table.
const stepsPerTransaction = 500

// run is a Mirror's work in one transaction: it locks, has steps planned and executed, and stores the outcome.
type run struct {
	executor
	manner

	m              *Mirror
	planner        *plan.Planner
	ownTransaction bool
	headChanged    bool
	more           bool // the work goes on after a commit

	effects Effects
	stale   map[change.OID]bool
}

// manner is what the transactions of one call have in common.
type manner struct {
	firstCopy    bool // every table is about to be copied, so none is stale
	settling     bool // all rows have arrived
	bulk         bool // there are likely to be many steps
	alwaysReport bool // BeforeCommit hears of every transaction
}

func (m *Mirror) newRun(ctx context.Context) *run {
	r := &run{m: m, stale: map[change.OID]bool{}, executor: newExecutor(ctx, m.conn)}
	r.beforeLoss, r.preparable = m.BeforeLoss, true
	return r
}

// solve plans and executes the difference between what is wanted and what is applied.
func (r *run) solve() error {
	if r.planner == nil {
		r.planner = plan.NewPlanner(r.m.own, plan.Options{
			Major: pg.Major(r.conn), Peers: r.m.peers,
			Settling: r.settling, OwnTransaction: r.ownTransaction, Budget: r.m.budget, Stale: r.stale,
		})
	}
	if r.ownTransaction {
		r.recognise(r.m.own)
	}
	var foreseen plan.Plan
	if r.bulk {
		foreseen = plan.Foresee(r.m.own, r.planner.Options)
	}
	if err := r.execute(r.planner, foreseen); err != nil {
		return err
	}
	warnings, err := r.planner.Judge()
	for _, text := range warnings {
		slog.Warn("a schema change is not followed yet: " + text)
	}
	result := r.planner.Result()
	r.more, r.effects.EndBatch, r.effects.Waiting = result.More, result.EndBatch, result.Waiting
	r.effects.Changed = r.effects.Changed || result.Executed > 0
	return err
}

// followQueue takes one command at a time, while the names in its description are the target's.
func (r *run) followQueue() error {
	var err error
	var renamed bool
	if r.m.waiting {
		err = r.solve()
	}
	for err == nil && r.effects.Waiting == "" && len(r.m.queue) > 0 {
		renamed = renamed || r.m.own.Renames(r.m.queue[0])
		understood := r.m.own.AbsorbEvent(r.m.queue[0])
		r.effects.Doubt = r.effects.Doubt || !understood
		r.m.queue = r.m.queue[1:]
		err = r.solve()
	}
	// The stored text of whatever is not applied yet may now use an old name.
	r.effects.Doubt = r.effects.Doubt || renamed && r.m.own.Lags()
	return err
}

func (r *run) lockKey() string {
	return fmt.Sprintf("(%d, hashtext(%s))", pg.LockLinks, pg.Literal(r.m.options.Link))
}

// opening begins a transaction of the mirror's own, and does there what lock does.
func (r *run) opening() []pg.Step {
	return []pg.Step{pg.Do(r.ctx, "BEGIN;"+r.m.options.Head+"; SELECT pg_advisory_xact_lock"+r.lockKey()), pg.Into(r.ctx, &r.effects.Changed, r.m.reload)}
}

// lock takes the link's lock until the transaction ends, and brings the states in memory up to date.
func (r *run) lock(wait bool) (locked bool, err error) {
	sql := "SELECT pg_try_advisory_xact_lock" + r.lockKey()
	if wait {
		sql = "SELECT true FROM pg_advisory_xact_lock" + r.lockKey()
	}
	if err = r.db.QueryRow(r.ctx, sql, pg.Once).Scan(&locked); locked {
		r.effects.Changed, err = r.m.reload(r.ctx, r.db)
	}
	if err != nil {
		return false, fmt.Errorf("lock the mirrored schema: %w", err)
	}
	return locked, nil
}

// conclude works out the run's effects, and returns the steps that store what it changed.
func (r *run) conclude(locked bool) (saves []pg.Step, err error) {
	if r.fatal != nil {
		return nil, r.fatal
	}
	if locked {
		r.m.waiting = r.effects.Waiting != ""
		for _, s := range append([]*plan.State{r.m.own}, r.m.peers...) {
			own, rows := s == r.m.own, s.TakeUnsaved()
			if own && (r.effects.Changed || len(rows) > 0) {
				r.publishLeaves()
			}
			if len(rows) > 0 || own && r.headChanged {
				saves = append(saves, save(r.ctx, r.m.options.Link, s, rows)...)
			}
		}
	}
	for _, oid := range slices.Sorted(maps.Keys(r.stale)) {
		if _, ok := r.m.Table(oid); ok && !r.firstCopy {
			r.effects.Stale = append(r.effects.Stale, oid)
		}
	}
	r.effects.Unsettled = r.m.own.AwaitsRows()
	r.m.owes.Store(r.m.own.Owes())
	return saves, nil
}

// publishLeaves makes the present tables visible. One that is new, or in another partition tree, is stale.
func (r *run) publishLeaves() {
	leaves := r.m.own.Leaves()
	r.m.ruled.Store(new(r.m.own.RuledColumns(leaves)))
	before := *r.m.leaves.Swap(&leaves)
	for oid, leaf := range leaves {
		if before[oid].RootOID != leaf.RootOID {
			r.stale[oid] = true
		}
	}
	r.effects.Changed = r.effects.Changed || !maps.Equal(before, leaves)
}
