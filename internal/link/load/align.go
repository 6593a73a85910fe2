package load

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// The lanes in this file are held at exactly the position of the snapshot.

// Aligning says how far Align goes.
type Aligning struct {
	Poll       bool // also compare the tables that have no stream
	MayPreload bool // leave large tables to a Preloader
}

// Align does for a lane what the stream could not: DDL that fired no event, and the rows of
// tables that are new, rewritten, unpublished or drifted.
//
// If the target refuses, the lane is stuck. Its other tables go on streaming, and the work stays owed.
func Align(ctx context.Context, l *lane.Lane, snapshot *source.Snapshot, how Aligning) error {
	settled, err := align(ctx, l, snapshot, how, l.TakePreload())
	if err == nil && settled {
		defer l.Report()
		if err := match(ctx, l, snapshot); err != nil {
			return err
		}
		err = l.RequireProgress()
	}
	if err != nil {
		l.TakePreload()
	}
	if state.Lasting(err) == nil || ctx.Err() != nil {
		return err
	}
	reason := l.Storable(fmt.Sprintf("%s cannot be brought into line with its source: %v", l.Target.Name, err))
	if _, earlier := l.State(); reason != earlier {
		l.Source.Log.Warn("blocked", "to", l.Target.Name, "reason", reason)
	}
	err = l.Record(ctx, cursor.Unreconciled(reason))
	l.Report()
	l.Lease.Repeat()
	return err
}

// align reports false if it had nothing to do, or must wait for other source shards.
func align(ctx context.Context, l *lane.Lane, snapshot *source.Snapshot, how Aligning, preload *lane.Preload) (settled bool, err error) {
	wasStale := len(l.Stored().Stale) > 0
	if snapshot.Catalog != nil {
		effects, err := l.Alter(ctx, func() (schema.Effects, error) { return l.Converge(ctx, snapshot.Catalog) })
		if err != nil {
			return false, err
		}
		l.Note(cursor.Altered{Waiting: effects.Waiting})
		if effects.Waiting != "" {
			return false, nil
		}
	}
	drift := l.Stored().Drift
	if how.MayPreload {
		drifted := slices.DeleteFunc(l.Leaves(), func(leaf schema.Leaf) bool { return drift[leaf.OID] == nil })
		if _, err := PostponeRepairs(ctx, l, drifted, true); err != nil {
			return false, err
		}
	}
	stored, now := *l.Stored(), snapshot.Published
	owed := slices.DeleteFunc(l.Leaves(), func(leaf schema.Leaf) bool {
		_, polled := now.Polled[leaf.OID]
		// A new entry in the publication means that the table's changes went unsent for a time.
		republished := now.Membership[leaf.OID] != stored.Published[leaf.OID]
		whole := republished || stored.IsStale(leaf.OID) || polled && how.Poll || stored.IsDamaged(leaf.OID)
		return !whole
	})
	if snapshot.Catalog == nil && len(owed)+len(stored.Drift) == 0 && len(now.Membership) == len(stored.Published) {
		return false, nil
	}
	r, compared := &reconciler{lane: l, job: l.Job(snapshot.Export)}, slices.Clone(owed)
	if preload != nil {
		owed, err = r.finishPreload(ctx, preload, snapshot, owed)
	} else if how.MayPreload {
		owed, r.unread, err = postpone(ctx, l, snapshot, owed, drift)
	}
	if err != nil {
		return false, err
	}
	damaged, others := byDamage(l, owed)
	if err := r.recover(ctx, others, 0); err != nil {
		return false, err
	}
	if err := r.repair(ctx, snapshot, damaged); err != nil {
		return false, err
	}
	for table, keys := range stored.Drift {
		leaf, exists := l.Mirror.Table(table)
		if !exists || keys == nil {
			continue
		}
		err := r.each(ctx, []schema.Leaf{leaf}, func(scopes []reconcile.Scope) (reconcile.Outcome, error) { return r.job.Mend(ctx, scopes[0], keys) })
		if err != nil {
			return false, err
		}
	}
	if r.outcome.Rows() > 0 || preload != nil {
		compared = slices.DeleteFunc(compared, func(leaf schema.Leaf) bool {
			return cmp.Or(preload, l.Preload).Records(leaf.OID) && now.Membership[leaf.OID] == stored.Published[leaf.OID]
		})
		if err := l.NoteReconciled(ctx, snapshot, compared, wasStale); err != nil {
			return false, err
		}
	}
	if l.Preload != nil {
		l.Note(cursor.Postponed(r.unread))
	} else {
		l.Note(cursor.Reconciled(r.unread))
	}
	return true, nil
}
