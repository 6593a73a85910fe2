package bucket

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"waybill/internal/bucket/frame"
)

// Pop removes and returns, in order, up to limit entries that are due by now.
// Entries that come with an error are popped too.
func (t *Tracker) Pop(ctx context.Context, now int64, limit int) ([]Entry, error) {
	var due []Entry
	for {
		var spent *bucket
		var missing []LedgerID
		t.locked(func() {
			if missing = t.missing.ledgers(); len(missing) == 0 {
				due, spent = t.popLoaded(due, now, limit)
			}
		})
		var err error
		switch {
		case len(missing) > 0:
			err = t.replay(ctx, missing)
		case spent != nil:
			err = t.load(ctx, spent, now)
		default:
			return due, nil
		}
		if err != nil {
			return due, err
		}
	}
}

// popLoaded pops until nothing more is wanted, or a bucket needs its next segment.
func (t *Tracker) popLoaded(due []Entry, now int64, limit int) ([]Entry, *bucket) {
	var ripe []*bucket
	for _, b := range t.buckets {
		if len(b.head) == 0 {
			return due, b
		}
		if b.head[0].Due <= now {
			ripe = append(ripe, b)
		}
	}
	for len(due) < limit {
		var b *bucket
		if len(ripe) > 0 {
			b = slices.MinFunc(ripe, func(x, y *bucket) int { return x.head[0].Compare(y.head[0]) })
		}
		heap := t.mutable.heap
		switch {
		case len(heap) > 0 && heap[0].Due <= now && (b == nil || heap[0].Compare(b.head[0]) < 0):
			due = append(due, t.mutable.pop())
			t.stats.Delayed--
		case b != nil && b.head[0].Due <= now:
			due = append(due, b.head[0])
			b.held.remove(b.head[0])
			t.stats.Delayed--
			if b.head = b.head[1:]; len(b.head) == 0 {
				return due, b
			}
		default:
			return due, nil
		}
	}
	return due, nil
}

// load gives a bucket whose head is empty its next segment, or retires it if it has none.
func (t *Tracker) load(ctx context.Context, b *bucket, now int64) error {
	for {
		s, next := t.nextPage(b)
		if s == nil {
			return nil
		}
		entries, err := s.pages[next].read(t.storage.Reader(ctx, s.name))
		if err != nil && !errors.Is(err, frame.ErrDamaged) {
			return fmt.Errorf("read bucket snapshot %s: %w", s.name, err)
		}
		t.locked(func() {
			switch {
			case b.next != next || len(b.head) > 0: // another caller loaded it meanwhile
			case err != nil:
				t.rebuild(b, err)
			default:
				b.takeSegment(entries, now, t.options.SegmentSpan.Microseconds())
			}
		})
	}
}

// nextPage says which page load must read, or returns nil if none.
func (t *Tracker) nextPage(b *bucket) (*snapshot, int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case len(b.head) > 0 || !slices.Contains(t.buckets, b):
	case len(b.held) == 0:
		t.remove(b)
		t.discard(b.snapshot)
	case b.next == len(b.snapshot.pages):
		t.rebuild(b, errors.New("it lacks entries that it lists"))
	default:
		return b.snapshot, b.next
	}
	return nil, 0
}

// replay reads missing entries from their ledgers into the mutable bucket.
func (t *Tracker) replay(ctx context.Context, ledgers []LedgerID) error {
	for _, ledger := range ledgers {
		if err := t.MakeRoom(ctx); err != nil {
			return err
		}
		entries, err := t.storage.Replay(ctx, ledger)
		if err != nil {
			return fmt.Errorf("replay ledger %d: %w", ledger, err)
		}
		t.locked(func() {
			wanted := t.missing[ledger]
			if wanted == nil {
				return // cleared meanwhile
			}
			delete(t.missing, ledger)
			t.stats.Delayed -= int64(wanted.GetCardinality())
			t.add(slices.DeleteFunc(entries, func(e Entry) bool { return !wanted.Contains(e.Index) }))
		})
	}
	return nil
}
