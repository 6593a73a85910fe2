package load

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// Resync is a recovery on request, of some tables or all. The lane is held at the snapshot.
// If it has postponed some tables, FinishResync must follow at the next sync point.
func Resync(ctx context.Context, l *lane.Lane, snapshot *source.Snapshot, options state.ResyncOptions) (_ reconcile.Outcome, postponed bool, err error) {
	chosen := schema.Selection{Tables: options.Tables}
	leaves := slices.DeleteFunc(l.Leaves(), func(leaf schema.Leaf) bool { return !chosen.Includes(leaf.Name, leaf.Root) })
	if len(leaves) == 0 && len(options.Tables) > 0 {
		return reconcile.Outcome{}, false, &pg.UserError{
			What: fmt.Sprintf("no table of this link matches %q", options.Tables), Next: "check the patterns of --table",
		}
	}
	horizon, err := state.HorizonAt(ctx, snapshot.Conn, l.Source.Key.Link, options.Since)
	if err != nil {
		return reconcile.Outcome{}, false, err
	}
	quick := leaves
	if horizon == 0 && len(leaves) < len(l.Leaves()) { // the other tables need not wait
		if quick, err = PostponeRepairs(ctx, l, leaves, false); err != nil {
			return reconcile.Outcome{}, false, err
		}
	}
	l.TakeRepaired() // that was no work of this resync's
	l.Lease.Report(string(cursor.Recovering), "resync was asked for")
	defer l.Report()
	r := &reconciler{lane: l}
	outcome, err := l.Saving(snapshot.Export, "resync", func(j reconcile.Job) (reconcile.Outcome, error) {
		r.job = j
		err := l.Mending(ctx, func() error { return r.recover(ctx, quick, horizon) })
		return r.outcome, err
	})
	l.Note(cursor.Staled(r.unread), cursor.Counted{Recoveries: 1, RowsRecovered: outcome.Rows()})
	l.ForgetTables()
	return outcome, len(quick) < len(leaves), errors.Join(err, l.Store(ctx))
}

// FinishResync counts what the sync point has written to the tables that Resync postponed.
func FinishResync(ctx context.Context, l *lane.Lane) (reconcile.Outcome, error) {
	outcome := l.TakeRepaired()
	l.Note(cursor.Counted{RowsRecovered: outcome.Rows()})
	return outcome, l.Store(ctx)
}
