package lane

import (
	"context"
	"errors"
	"slices"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/reconcile"
)

// maxKeptBytes bounds the changes that a Preload keeps in memory.
const maxKeptBytes = 32 << 20

// Preload is the bulk of some stale tables' reconcile, done while the lane streams its other
// tables. They stay stale, so a crash loses only time. It lasts from one sync point to the next.
type Preload struct {
	// Of the snapshot that it loads.
	Fingerprint string
	Published   cursor.Membership
	Horizon     change.XID

	// Changed has each of the tables, and says whether the lane has since skipped a change to it.
	Changed map[change.OID]bool

	// Whoever does the loading sets Loaded and Repaired, and then closes Ended.
	Ended    chan struct{}
	Loaded   bool
	Repaired reconcile.Outcome

	kept      []change.Change // the changes that were skipped, unless they are incomplete
	keptBytes int
	lacksSome bool
}

// Has reports that it loads a table. A nil Preload loads none.
func (p *Preload) Has(table change.OID) bool {
	if p == nil {
		return false
	}
	_, loading := p.Changed[table]
	return loading
}

// noteSkipped keeps a change for Replay. usable is false for one that the stream could not have applied.
func (p *Preload) noteSkipped(c change.Change, usable bool) {
	if !p.Has(c.Relation.OID) {
		return
	}
	p.Changed[c.Relation.OID] = true
	p.keptBytes += c.Size()
	if p.lacksSome || !usable || c.Op == change.Truncate || p.keptBytes > maxKeptBytes {
		p.kept, p.lacksSome = nil, true
		return
	}
	c.Old, c.New = slices.Clone(c.Old), slices.Clone(c.New) // or they would keep the stream's buffers
	p.kept = append(p.kept, c)
}

// Replay applies the changes that some tables have had since a Preload's snapshot, which spares reading them again.
// It reports false, and has written nothing, if it lacks some or the target refuses them.
func (l *Lane) Replay(ctx context.Context, p *Preload, tables []change.OID) (bool, error) {
	if p.lacksSome || len(tables) == 0 {
		return false, nil
	}
	batch, bindings := apply.NewBatch(), map[*change.Relation]*binding{}
	for _, c := range p.kept {
		leaf, known := l.Mirror.Table(c.Relation.OID)
		if !known || !slices.Contains(tables, leaf.OID) {
			continue
		}
		if bindings[c.Relation] == nil {
			bindings[c.Relation] = &binding{}
			if err := l.lookUp(ctx, bindings[c.Relation], c.Relation, leaf); err != nil || bindings[c.Relation].table == nil {
				return false, err
			}
		}
		batch.Add(bindings[c.Relation].table, c)
	}
	err := l.writer.Apply(ctx, l.head(), batch, l.tail())
	if _, rejected := errors.AsType[*apply.RejectedError](err); rejected || errors.Is(err, apply.ErrDrift) || !batch.Fits() {
		return false, l.writer.Rollback(ctx)
	}
	if err != nil {
		return false, err
	}
	l.committed()
	return true, nil
}

// outlastPreload comes before the lane's share changes. A range's next owner must not meet the load, which is then of no use.
func (l *Lane) outlastPreload(ctx context.Context) error {
	if l.Preload == nil {
		return nil
	}
	l.Lease.Report(string(cursor.AtBarrier), "a range has moved, and first a large table must be loaded")
	select {
	case <-l.Preload.Ended:
		l.CountRepair(l.Preload.Repaired)
		l.Preload = nil
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// CountRepair notes what a reconcile of damaged tables has written.
func (l *Lane) CountRepair(outcome reconcile.Outcome) {
	l.repaired.Add(outcome)
	l.Note(cursor.Counted{RowsSaved: outcome.Saved})
}

// TakeRepaired is what CountRepair has heard of since the last call.
func (l *Lane) TakeRepaired() (outcome reconcile.Outcome) {
	outcome, l.repaired = l.repaired, reconcile.Outcome{}
	return outcome
}
