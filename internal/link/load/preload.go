package load

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/fault"
	"waybill/internal/history"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// A lane that is held applies nothing. So a large table is first loaded with the lane
// streaming, and the next sync point adds only what has changed in it meanwhile.

const (
	// largeTable takes about as long to load as one more sync point takes to make.
	largeTable = 4 << 20

	// hugeTable takes about a second to read, which mending even one of its rows does.
	hugeTable = 256 << 20
)

// larger lists the tables that are streamed, and have more than some bytes on the source.
func larger(ctx context.Context, l *lane.Lane, leaves []schema.Leaf, published cursor.Membership, bytes int64) (large []change.OID, err error) {
	var streamed []change.OID
	for _, leaf := range leaves {
		if published[leaf.OID] != 0 && l.Layout().Supplied(leaf) != nil {
			streamed = append(streamed, leaf.OID)
		}
	}
	if len(streamed) == 0 {
		return nil, nil
	}
	err = l.Source.Endpoint.Briefly(ctx, func(conn *pgx.Conn) error {
		return pg.ReadAndUnlock(ctx, conn, func() error {
			return conn.QueryRow(ctx, "SELECT ARRAY(SELECT id FROM unnest($1::oid[]) id WHERE pg_table_size(id) > $2)",
				pg.Once, streamed, bytes).Scan(&large)
		})
	})
	if err != nil && !pg.Locked(err) {
		return nil, fmt.Errorf("measure the tables to load: %w", err)
	}
	return large, nil
}

// PostponeRepairs leaves those of the tables to the next sync point whose repair would now hold up a stream for long, and
// returns the others. fewKeys says that the rows which differ are all known. The lane's next commit stores the debt.
func PostponeRepairs(ctx context.Context, l *lane.Lane, leaves []schema.Leaf, fewKeys bool) (quick []schema.Leaf, err error) {
	if !l.Streams() {
		return leaves, nil
	}
	limit := int64(largeTable)
	if fewKeys {
		limit = hugeTable
	}
	large, err := larger(ctx, l, leaves, l.Stored().Published, limit)
	// From here on a table would not stream until it is repaired. A repair with the lane held can fail and do no harm.
	if len(large) == 0 || !history.CanSave(l.Source.Link.DataDir) {
		return leaves, err
	}
	for _, table := range large {
		l.Note(cursor.Drifted{Table: table})
	}
	return slices.DeleteFunc(slices.Clone(leaves), func(leaf schema.Leaf) bool { return slices.Contains(large, leaf.OID) }), nil
}

// postpone takes the large tables out of those that are owed, and leaves them to a Preload.
// drift has the keys that were known to be wrong.
func postpone(ctx context.Context, l *lane.Lane, snapshot *source.Snapshot, owed []schema.Leaf, drift map[change.OID][][]string,
) (rest []schema.Leaf, large []change.OID, err error) {
	if large, err = larger(ctx, l, owed, snapshot.Published.Membership, largeTable); len(large) == 0 {
		return owed, nil, err
	}
	stored := l.Stored()
	inStep := slices.DeleteFunc(slices.Clone(large), func(table change.OID) bool {
		return stored.IsStale(table) || stored.Published[table] != snapshot.Published.Membership[table]
	})
	l.BeginPreload(snapshot, large, inStep)
	for _, table := range inStep {
		l.Preload.Keys[table] = drift[table]
	}
	return slices.DeleteFunc(owed, func(leaf schema.Leaf) bool { return slices.Contains(large, leaf.OID) }), large, nil
}

// byDamage separates the tables whose rows must be saved before they are overwritten.
func byDamage(l *lane.Lane, leaves []schema.Leaf) (damaged, others []schema.Leaf) {
	for _, leaf := range leaves {
		if l.Stored().IsDamaged(leaf.OID) {
			damaged = append(damaged, leaf)
		} else {
			others = append(others, leaf)
		}
	}
	return damaged, others
}

// Preloader returns the work that Align has left for after the lane's release, or nil.
// If that fails, the next Align does the whole of it, and reports the trouble.
func Preloader(l *lane.Lane, snapshot *source.Snapshot) func(context.Context) {
	preload, h := l.Preload, l.Handle
	if preload == nil {
		return nil
	}
	damaged, others := byDamage(l, slices.DeleteFunc(l.Leaves(), func(leaf schema.Leaf) bool { return !preload.Has(leaf.OID) }))
	toRepair, toLoad := l.Layout().Scopes(damaged, l.Target.Name), l.Layout().Scopes(others, l.Target.Name)
	keys := map[pg.Name][][]string{}
	for _, leaf := range damaged {
		keys[leaf.Name] = preload.Keys[leaf.OID]
	}
	return func(ctx context.Context) {
		defer close(preload.Ended)
		if fault.At(ctx, "preloading") != nil {
			return
		}
		_, err := h.Job(snapshot.Export).Equalize(ctx, toLoad)
		if err == nil {
			preload.Repaired, _, err = h.SavingAside(snapshot.Export, "repair", func(j reconcile.Job) (reconcile.Outcome, error) {
				return repairAside(ctx, j, toRepair, keys)
			})
		}
		preload.Loaded = err == nil && fault.At(ctx, "preloaded") == nil
	}
}

// repairAside mends the given keys of a table, or all of it if it has none.
func repairAside(ctx context.Context, j reconcile.Job, scopes []reconcile.Scope, keys map[pg.Name][][]string) (reconcile.Outcome, error) {
	hasKeys := func(scope reconcile.Scope) bool { return keys[scope.Table] != nil }
	total, err := j.Equalize(ctx, slices.DeleteFunc(slices.Clone(scopes), hasKeys))
	for _, scope := range scopes {
		if err == nil && hasKeys(scope) {
			var done reconcile.Outcome
			done, err = j.Mend(ctx, scope, keys[scope.Table])
			total.Add(done)
		}
	}
	return total, err
}

// finishPreload reconciles the tables that a Preload has loaded, and returns the others.
func (r *reconciler) finishPreload(ctx context.Context, preload *lane.Preload, snapshot *source.Snapshot, owed []schema.Leaf) ([]schema.Leaf, error) {
	r.lane.CountRepair(preload.Repaired)
	if !preload.Loaded || preload.Fingerprint != snapshot.Fingerprint { // DDL can change rows under their old xmin
		return owed, nil
	}
	var changed, others []schema.Leaf
	var tables []change.OID
	for _, leaf := range owed {
		switch skipped, loaded := preload.Changed[leaf.OID]; {
		case !loaded || preload.Published[leaf.OID] != snapshot.Published.Membership[leaf.OID]:
			others = append(others, leaf)
		case skipped:
			changed, tables = append(changed, leaf), append(tables, leaf.OID)
		}
	}
	if replayed, err := r.lane.Replay(ctx, preload, tables); err != nil || replayed {
		return others, err
	}
	return others, r.recover(ctx, changed, preload.Horizon)
}

// repair is recover by digest for damaged tables. It saves what it overwrites.
func (r *reconciler) repair(ctx context.Context, snapshot *source.Snapshot, damaged []schema.Leaf) error {
	saving := &reconciler{lane: r.lane}
	outcome, _, err := r.lane.SavingAside(snapshot.Export, "repair", func(j reconcile.Job) (reconcile.Outcome, error) {
		saving.job = j
		err := saving.recover(ctx, damaged, 0)
		return saving.outcome, err
	})
	r.lane.CountRepair(outcome)
	r.outcome.Add(outcome)
	r.unread = append(r.unread, saving.unread...)
	return err
}
