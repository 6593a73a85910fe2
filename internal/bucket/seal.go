package bucket

import (
	"context"
	"fmt"
	"io"
	"slices"
)

// maxUnwritten is how many sealed buckets may wait in memory for their snapshots.
const maxUnwritten = 3

// Seal writes the snapshot of each sealed bucket that has none, and then keeps
// only its next segment in memory. Meanwhile the bucket delivers from memory.
func (t *Tracker) Seal(ctx context.Context) error {
	t.sealing.Lock()
	defer t.sealing.Unlock()
	for {
		b, entries, contents := t.nextUnwritten()
		if b == nil {
			return nil
		}
		s, err := t.write(ctx, b, contents, func(w *snapshotWriter) error {
			for _, e := range entries {
				w.add(e)
			}
			return nil
		})
		if err != nil {
			return err
		}
		t.locked(func() { t.adopt(b, s) })
		if err := t.load(ctx, b, longAgo); err != nil {
			return err
		}
	}
}

// MakeRoom seals if writing has fallen behind. Calling it before each Add bounds memory.
func (t *Tracker) MakeRoom(ctx context.Context) error {
	var unwritten int
	t.locked(func() { unwritten = len(t.buckets) - len(t.stored()) })
	if unwritten < maxUnwritten {
		return nil
	}
	return t.Seal(ctx)
}

func (t *Tracker) nextUnwritten() (*bucket, []Entry, holdings) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, b := range t.buckets {
		if b.snapshot == nil && len(b.head) > 0 {
			return b, b.head, holdings{}.addAll(b.held) // Pop only shortens head, so it can be shared
		}
	}
	return nil, nil, nil
}

// adopt puts a bucket on its new snapshot.
func (t *Tracker) adopt(b *bucket, s *snapshot) {
	if !slices.Contains(t.buckets, b) {
		t.discard(s) // all delivered during the write
		return
	}
	due := b.due()
	b.snapshot = s
	b.seek(due)
	if len(t.stored()) > t.options.MaxBuckets {
		signal(t.tidyWanted)
	}
}

// write stores a snapshot for b of the entries that fill adds, which are contents.
func (t *Tracker) write(ctx context.Context, b *bucket, contents holdings, fill func(*snapshotWriter) error) (*snapshot, error) {
	s := &snapshot{}
	t.locked(func() {
		t.written++
		s.name = fmt.Sprintf("%012d-%012d-%s-%d.bucket", b.first, b.last, t.options.Tag, t.written)
	})
	err := t.storage.Put(ctx, s.name, func(to io.Writer) error {
		w := newSnapshotWriter(to, t.options)
		if err := fill(w); err != nil {
			return err
		}
		err := w.finish(contents)
		s.pages = w.pages
		return err
	})
	if err != nil {
		t.locked(func() { t.discard(s) }) // it may have been stored all the same
		return nil, fmt.Errorf("write bucket snapshot %s: %w", s.name, err)
	}
	return s, nil
}
