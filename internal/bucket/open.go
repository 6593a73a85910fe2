package bucket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/RoaringBitmap/roaring/v2"

	"waybill/internal/bucket/frame"
	"waybill/internal/task"
)

const parallelReads = 8

// Pending is what a subscription has yet to settle in one ledger.
type Pending struct {
	Indexes *roaring.Bitmap
	// NotBefore is a time before which none of them is due. The later it is,
	// the fewer spent segments Open reads.
	NotBefore int64
}

// Open returns a tracker that holds exactly the pending entries. It reads each
// snapshot's footer and next segment. The first Pop replays the ledgers, if
// any, whose entries are in no sound snapshot.
func Open(ctx context.Context, storage Storage, options Options, pending map[LedgerID]Pending) (*Tracker, error) {
	t := newTracker(storage, options)
	for ledger, p := range pending {
		t.missing.add(ledger, p.Indexes)
	}
	t.stats.Delayed = t.missing.count()
	found, err := t.readFooters(ctx)
	if err != nil {
		return nil, err
	}
	// A merge that was cut short leaves its inputs beside it. The widest claims the entries.
	slices.SortStableFunc(found, func(a, b *bucket) int { return cmp.Compare(b.last-b.first, a.last-a.first) })
	for _, b := range found {
		if b.held = t.missing.take(b.held); len(b.held) == 0 {
			t.discard(b.snapshot)
			continue
		}
		notBefore := int64(Never)
		for ledger := range b.held {
			notBefore = min(notBefore, pending[ledger].NotBefore)
		}
		b.seek(notBefore)
		t.insert(b)
	}
	signal(t.tidyWanted)

	var group task.Group
	group.SetLimit(parallelReads)
	for _, b := range t.stored() {
		group.Go(func() error { return t.load(ctx, b, longAgo) })
	}
	return t, group.Wait()
}

// readFooters returns a bucket for each sound snapshot, holding all that was written to it.
func (t *Tracker) readFooters(ctx context.Context) ([]*bucket, error) {
	sizes, err := t.storage.List(ctx)
	if err != nil {
		return nil, fmt.Errorf("list bucket snapshots: %w", err)
	}
	found := make([]*bucket, len(sizes))
	var group task.Group
	group.SetLimit(parallelReads)
	for i, name := range slices.Sorted(maps.Keys(sizes)) {
		group.Go(func() error {
			b := &bucket{snapshot: &snapshot{name: name}}
			err := t.readFooter(ctx, b, sizes[name])
			if errors.Is(err, frame.ErrDamaged) {
				t.locked(func() { t.noteDamage(b.snapshot, err) })
				return nil
			}
			found[i] = b
			return err
		})
	}
	err = group.Wait()
	return slices.DeleteFunc(found, func(b *bucket) bool { return b == nil }), err
}

func (t *Tracker) readFooter(ctx context.Context, b *bucket, size int64) error {
	footer, err := snapshotFormat.Footer(t.storage.Reader(ctx, b.snapshot.name), size)
	if err == nil {
		b.held, b.snapshot.pages, err = decodeFooter(footer)
	}
	if err != nil {
		return fmt.Errorf("read bucket snapshot %s: %w", b.snapshot.name, err)
	}
	if ledgers := b.held.ledgers(); len(ledgers) > 0 {
		b.first, b.last = ledgers[0], ledgers[len(ledgers)-1]
	}
	return nil
}

func (t *Tracker) noteDamage(s *snapshot, cause error) {
	t.storage.Damaged(s.name, cause)
	t.stats.Rebuilt++
	t.discard(s)
}

// rebuild gives up a bucket's snapshot, and leaves its entries to be replayed.
func (t *Tracker) rebuild(b *bucket, cause error) {
	if t.remove(b) {
		t.missing.addAll(b.held)
		t.noteDamage(b.snapshot, cause)
	}
}
