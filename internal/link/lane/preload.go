package lane

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/link/source"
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

	// Recorded has those that were streaming until the snapshot, if the lane keeps history. Their history goes on:
	// loaded or not, the target has their rows as of the snapshot, and the recorder has the changes since.
	Recorded []change.OID

	// Keys has, for each table in which only some known rows are wrong, their keys.
	Keys map[change.OID][][]string

	// Whoever does the loading sets Loaded and Repaired, and then closes Ended.
	Ended    chan struct{}
	Loaded   bool
	Repaired reconcile.Outcome

	kept      []change.Change // the changes that were skipped, unless they are incomplete
	keptBytes int
	lacksSome bool
	shapes    map[change.OID]*change.Relation // of the changes that were kept
}

// BeginPreload leaves some tables to a load from a snapshot, at which the lane is held. inStep have had every change until then.
func (l *Lane) BeginPreload(snapshot *source.Snapshot, tables, inStep []change.OID) {
	l.Preload = &Preload{
		Fingerprint: snapshot.Fingerprint, Published: snapshot.Published.Membership, Horizon: snapshot.Xmin,
		Changed: map[change.OID]bool{}, Keys: map[change.OID][][]string{}, Ended: make(chan struct{}), shapes: map[change.OID]*change.Relation{},
	}
	for _, table := range tables {
		l.Preload.Changed[table] = false
	}
	if l.KeepsHistory() {
		l.Preload.Recorded = inStep
	}
}

// Has reports that it loads a table. A nil Preload loads none.
func (p *Preload) Has(table change.OID) bool {
	if p == nil {
		return false
	}
	_, loading := p.Changed[table]
	return loading
}

// Records reports that a table's history has every change since the snapshot.
func (p *Preload) Records(table change.OID) bool {
	return p.recordsAny() && slices.Contains(p.Recorded, table)
}

func (p *Preload) recordsAny() bool { return p != nil && len(p.Recorded) > 0 }

// canKeep takes usable, which is false for a change that the stream could not have applied.
func (p *Preload) canKeep(c change.Change, usable bool) bool {
	reshaped := p.Records(c.Relation.OID) && cmp.Or(p.shapes[c.Relation.OID], c.Relation) != c.Relation
	return usable && !reshaped && !p.lacksSome && c.Op != change.Truncate && p.keptBytes+c.Size() <= maxKeptBytes
}

// skip keeps a change to one of its tables for Replay, if it can, and returns it in the form that is kept.
func (p *Preload) skip(c change.Change, usable bool) change.Change {
	p.Changed[c.Relation.OID] = true
	if !p.canKeep(c, usable) {
		p.kept, p.lacksSome = nil, true
		return c
	}
	c.Old, c.New = slices.Clone(c.Old), slices.Clone(c.New) // or they would keep the stream's buffers
	p.kept, p.keptBytes, p.shapes[c.Relation.OID] = append(p.kept, c), p.keptBytes+c.Size(), c.Relation
	return c
}

// skipPreloaded is addRow for a table that is being loaded.
func (b *batcher) skipPreloaded(ctx context.Context, bound *binding, c change.Change, usable bool) error {
	l, p := b.lane, b.lane.Preload
	if p.recordsAny() && !p.canKeep(c, usable) {
		if err := b.catchUp(ctx); err != nil {
			return err
		}
		return b.addRow(ctx, c)
	}
	c = p.skip(c, usable)
	switch {
	case bound.history == nil:
	case bound.table == nil || !p.Records(c.Relation.OID):
		l.recorder.Miss(bound.history)
	default:
		if err := b.makeRoom(ctx, bound.history); err != nil {
			return err
		}
		l.recorder.Defer(bound.history, c)
	}
	return nil
}

// catchUp comes before anything that history could not follow during a Preload. The lane waits for the load, and the recorded tables stream again.
func (b *batcher) catchUp(ctx context.Context) error {
	l, p := b.lane, b.lane.Preload
	if !p.recordsAny() {
		return nil
	}
	if err := l.awaitPreload(ctx, "history needs a large table, which is being repaired"); err != nil {
		return err
	}
	if err := b.write(ctx); err != nil {
		return err
	}
	if l.abandonPreload(); !p.Loaded {
		return nil
	}
	l.Note(cursor.CaughtUp(p.Recorded))
	for _, c := range p.kept {
		if !p.Records(c.Relation.OID) {
			continue
		}
		bound, err := b.bind(ctx, c.Relation)
		if err != nil {
			return err
		}
		if bound.table == nil {
			l.Note(cursor.Staled{c.Relation.OID})
			continue
		}
		b.open().Add(bound.table, c)
	}
	return b.write(ctx) // where the recorder will look for the next old rows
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

// awaitPreload holds the lane, for a reason, until the load has ended.
func (l *Lane) awaitPreload(ctx context.Context, reason string) error {
	l.Lease.Report(string(cursor.AtBarrier), reason)
	defer l.Report()
	select {
	case <-l.Preload.Ended:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// abandonPreload follows the load's end. The next sync point does not build on it.
func (l *Lane) abandonPreload() { l.CountRepair(l.TakePreload().Repaired) }

// outlastPreload comes before the lane's share changes. A range's next owner must not meet the load, which is then of no use.
func (l *Lane) outlastPreload(ctx context.Context) error {
	if l.Preload == nil {
		return nil
	}
	err := l.awaitPreload(ctx, "a range has moved, and first a large table must be loaded")
	if err == nil {
		l.abandonPreload()
	}
	return err
}

// TakePreload ends the lane's part in it. The batch must be empty.
func (l *Lane) TakePreload() (p *Preload) {
	if p, l.Preload = l.Preload, nil; p != nil && l.recorder != nil {
		l.recorder.EndDeferring()
		l.ForgetTables()
	}
	return p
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
