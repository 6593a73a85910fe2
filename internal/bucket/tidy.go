package bucket

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// Tidy brings the number of buckets within the limit, and deletes snapshots
// that are no longer in use. It trims before it merges, so that it never
// rewrites entries whose ledgers are gone. An error ends the chain, and leaves
// a working tracker. One chain runs at a time.
func (t *Tracker) Tidy(ctx context.Context) error {
	t.chain <- struct{}{}
	defer func() { <-t.chain }()
	var err error
	if t.overLimit() {
		err = t.trim(ctx)
	}
	for err == nil && t.overLimit() {
		err = t.merge(ctx)
	}
	return errors.Join(err, t.deleteGarbage(ctx))
}

func (t *Tracker) overLimit() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.stored()) > t.options.MaxBuckets
}

// trim deletes, one after another, the buckets that end before the first surviving ledger.
func (t *Tracker) trim(ctx context.Context) error {
	first := t.storage.FirstLedger()
	for {
		b, held := t.takeOrphan(first)
		if b == nil {
			return nil
		}
		if err := t.storage.Delete(ctx, b.snapshot.name); err != nil {
			t.locked(func() {
				t.insert(b)
				t.stats.Delayed += held
			})
			return fmt.Errorf("trim bucket %s: %w", b.snapshot.name, err)
		}
		t.locked(func() { t.stats.Trimmed++ })
	}
}

// takeOrphan takes a bucket and its count out of the tracker. Out of use, the
// bucket yields nothing, so the same count restores it.
func (t *Tracker) takeOrphan(first LedgerID) (*bucket, int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, b := range t.stored() {
		if b.last < first {
			held := b.held.count()
			t.remove(b)
			t.stats.Delayed -= held
			return b, held
		}
	}
	return nil, 0
}

func (t *Tracker) deleteGarbage(ctx context.Context) error {
	var names []string
	t.locked(func() { names, t.garbage = t.garbage, nil })
	for i, name := range names {
		if err := t.storage.Delete(ctx, name); err != nil {
			t.locked(func() { t.garbage = append(t.garbage, names[i:]...) })
			return fmt.Errorf("delete bucket snapshot %s: %w", name, err)
		}
	}
	return nil
}

// Clear drops every entry and deletes every snapshot. It waits for a running
// chain, and no other starts until it is done. The entries are gone even if it
// returns an error.
func (t *Tracker) Clear(ctx context.Context) error {
	t.chain <- struct{}{}
	defer func() { <-t.chain }()
	t.sealing.Lock()
	defer t.sealing.Unlock()
	t.locked(func() {
		for _, b := range t.buckets {
			t.discard(b.snapshot)
		}
		t.mutable, t.buckets, t.missing = mutable{held: holdings{}}, nil, holdings{}
		t.stats.Delayed = 0
	})
	stored, err := t.storage.List(ctx)
	if err != nil {
		return fmt.Errorf("list bucket snapshots: %w", err)
	}
	t.locked(func() { t.garbage = slices.Sorted(maps.Keys(stored)) })
	return t.deleteGarbage(ctx)
}
