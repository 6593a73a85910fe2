package load

import (
	"context"
	"slices"
	"time"

	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// recover makes the target equal to the snapshot without the stream. One that is killed starts again from the same horizon.
func (ld *loading) recover(ctx context.Context, l *lane.Lane) (outcome reconcile.Outcome, err error) {
	l.Source.Log.Info("recovering", "to", l.Target.Name, "reason", l.Stored().Recovery)
	if l.Stored().Published == nil {
		// It was lost with the lane's record. The verification that follows covers the guess.
		l.Note(cursor.Published(ld.Published.Membership))
	}
	if l.Mirror.Phase() == schema.Empty { // a range move made this shard
		if err := l.Mirror.Adopt(ctx, ld.Catalog); err != nil {
			return outcome, err
		}
	}
	if err := l.TakeOver(ctx, ld.ranges); err != nil {
		return outcome, err
	}
	if err := l.Record(ctx, cursor.Anchored(ld.loaded.Landmark)); err != nil {
		return outcome, err
	}
	if outcome, err = ld.equalize(ctx, l); err != nil {
		return outcome, err
	}
	if err := l.NoteGap(ctx, ld.Snapshot, "a recovery: "+l.Stored().Recovery); err != nil {
		return outcome, err
	}
	l.Source.Log.Info("recovered", "to", l.Target.Name, "rows", outcome.Rows())
	l.Note(cursor.Counted{Recoveries: 1, RowsRecovered: outcome.Rows()}, ld.loaded)
	return outcome, match(ctx, l, ld.Snapshot)
}

// equalize is the work of a recovery. After a fork, if a person had to accept it, if a table has drifted, or if the
// link keeps history, it first saves whatever it overwrites.
func (ld *loading) equalize(ctx context.Context, l *lane.Lane) (reconcile.Outcome, error) {
	if l.Stored().Forked || len(acceptances(l)) > 0 {
		if err := l.ClaimUnstreamed(ctx); err != nil {
			return reconcile.Outcome{}, err
		}
	}
	converge := func(j reconcile.Job) (reconcile.Outcome, error) { return ld.converge(ctx, l, j, l.Mirror.Converge) }
	switch {
	case l.Stored().Forked:
		return ld.rebase(ctx, l)
	case len(acceptances(l)) > 0:
		return l.Saving(ld.Export, "resync", converge)
	case l.KeepsHistory(), len(l.Stored().Drift) > 0:
		return l.Saving(ld.Export, "recovery", converge)
	}
	return converge(l.Job(ld.Export))
}

func (ld *loading) rebase(ctx context.Context, l *lane.Lane) (reconcile.Outcome, error) {
	label := "fork"
	if l.Stored().Phase != cursor.Ready && l.Source.Link.Adopts {
		label = "adopt"
	}
	return l.Saving(ld.Export, label, func(j reconcile.Job) (reconcile.Outcome, error) {
		// Which rows only the target has is not known yet, so a table that DDL rewrites is saved whole.
		tables := l.SaveRewritten(j)
		// Rebase, since another history has given the same OIDs to other objects.
		outcome, err := ld.converge(ctx, l, j, l.Mirror.Rebase)
		for _, leaf := range l.Leaves() {
			if err == nil && l.Stored().IsStale(leaf.OID) {
				err = tables.Save(ctx, leaf.Name) // it is reloaded later, and by then DDL may have converted it
			}
		}
		outcome.Saved += tables.End()
		return outcome, err
	})
}

// converge follows the schema first, and then the rows: by horizon wherever that is valid.
func (ld *loading) converge(ctx context.Context, l *lane.Lane, j reconcile.Job,
	follow func(context.Context, *schema.Catalog) (schema.Effects, error),
) (reconcile.Outcome, error) {
	if err := ld.followSchema(ctx, l, follow); err != nil {
		return reconcile.Outcome{}, err
	}
	if l.Mirror.Waits() {
		oweAll(l, j.Saver != nil)
		return reconcile.Outcome{}, nil
	}
	within := l.Stored().WithinHorizon(ld.Published.Membership)
	byHorizon := slices.DeleteFunc(l.Leaves(), func(leaf schema.Leaf) bool { return !within(leaf.OID) })
	byDigest := slices.DeleteFunc(l.Leaves(), func(leaf schema.Leaf) bool { return within(leaf.OID) })
	r := &reconciler{lane: l, job: j}
	if err := r.recover(ctx, byHorizon, l.Stored().Horizon); err != nil {
		return r.outcome, err
	}
	if err := r.recover(ctx, byDigest, 0); err != nil {
		return r.outcome, err
	}
	l.Note(cursor.Reconciled(r.unread))
	return r.outcome, nil
}

// peerPatience is how long a recovery waits for other source shards, which often recover at the same time, to send its DDL.
const peerPatience = 2 * time.Second

func (ld *loading) followSchema(ctx context.Context, l *lane.Lane, follow func(context.Context, *schema.Catalog) (schema.Effects, error)) error {
	for attempt, began := 0, time.Now(); ; attempt++ {
		effects, err := l.Alter(ctx, func() (schema.Effects, error) { return follow(ctx, ld.Catalog) })
		if err != nil {
			return err
		}
		if effects.Waiting == "" || time.Since(began) > peerPatience {
			l.Note(cursor.Altered{Waiting: effects.Waiting})
			return nil
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 10*time.Millisecond, 500*time.Millisecond)); err != nil {
			return err
		}
		follow = l.Mirror.Converge
	}
}

// oweAll is for a target whose columns may not yet mean what the source's do. The lane waits for the DDL as it
// would in the stream, without a snapshot, and a sync point then compares the tables. It saves rows if this would have.
func oweAll(l *lane.Lane, saving bool) {
	for _, leaf := range l.Leaves() {
		l.Note(cursor.Staled{leaf.OID})
		if saving {
			l.Note(cursor.Drifted{Table: leaf.OID})
		}
	}
}
