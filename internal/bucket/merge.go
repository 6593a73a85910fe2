package bucket

import (
	"context"
	"errors"
	"io"
	"slices"

	"waybill/internal/bucket/frame"
)

// input is a merge's own view of a bucket, which goes on delivering meanwhile.
type input struct {
	of     *bucket
	held   holdings
	head   []Entry
	pages  []page // those after head
	reader io.ReaderAt
	damage error
}

// merge replaces the smallest run of neighbours with one bucket. Their
// snapshots become garbage only once the new one is stored.
func (t *Tracker) merge(ctx context.Context) error {
	inputs := t.chooseInputs(ctx)
	if len(inputs) == 0 {
		return nil
	}
	merged, contents := &bucket{first: inputs[0].of.first, held: holdings{}}, holdings{}
	for _, in := range inputs {
		merged.last = max(merged.last, in.of.last)
		contents.addAll(in.held)
	}
	s, err := t.write(ctx, merged, contents, func(w *snapshotWriter) error { return interleave(ctx, w, slices.Clone(inputs)) })
	if err != nil {
		for _, in := range inputs {
			if in.damage != nil {
				t.locked(func() { t.rebuild(in.of, in.damage) })
				return nil
			}
		}
		return err
	}
	t.locked(func() {
		merged.snapshot = s
		due := int64(Never)
		for _, in := range inputs {
			if t.remove(in.of) {
				merged.held.addAll(in.of.held) // less what was popped during the write
				due = min(due, in.of.due())
				t.discard(in.of.snapshot)
				t.stats.Merged++
			}
		}
		merged.seek(due)
		t.insert(merged)
	})
	return t.load(ctx, merged, longAgo)
}

// chooseInputs picks the neighbours that hold the fewest entries. Under a high
// limit it takes more than two, which leaves room for several new buckets: else
// each new one would be merged into the same growing neighbour.
func (t *Tracker) chooseInputs(ctx context.Context) []*input {
	t.mu.Lock()
	defer t.mu.Unlock()
	stored := t.stored()
	if len(stored) <= t.options.MaxBuckets {
		return nil
	}
	width := min(2+t.options.MaxBuckets/8, 8)
	before := make([]int64, len(stored)+1) // entries in the buckets before each
	for i, b := range stored {
		before[i+1] = before[i] + b.held.count()
	}
	best := 0
	for i := range len(stored) - width + 1 {
		if before[i+width]-before[i] < before[best+width]-before[best] {
			best = i
		}
	}
	inputs := make([]*input, width)
	for i, b := range stored[best : best+width] {
		inputs[i] = &input{
			of: b, held: holdings{}.addAll(b.held), reader: t.storage.Reader(ctx, b.snapshot.name),
			pages: b.snapshot.pages[max(b.next-1, 0):], // from head's page, or the one before
		}
	}
	return inputs
}

// interleave writes the inputs' entries in order, with one page of each in memory.
func interleave(ctx context.Context, w *snapshotWriter, inputs []*input) error {
	for len(inputs) > 0 {
		earliest := 0
		for i, in := range inputs {
			if len(in.head) == 0 {
				earliest = i
				break
			}
			if in.head[0].Compare(inputs[earliest].head[0]) < 0 {
				earliest = i
			}
		}
		switch in := inputs[earliest]; {
		case len(in.head) > 0:
			w.add(in.head[0])
			in.head = in.head[1:]
		case len(in.pages) == 0:
			inputs = slices.Delete(inputs, earliest, earliest+1)
		default:
			if err := errors.Join(ctx.Err(), in.advance()); err != nil {
				return err
			}
		}
	}
	return nil
}

func (in *input) advance() error {
	entries, err := in.pages[0].read(in.reader)
	if errors.Is(err, frame.ErrDamaged) {
		in.damage = err
	}
	in.head = slices.DeleteFunc(entries, func(e Entry) bool { return !in.held.has(e) })
	in.pages = in.pages[1:]
	return err
}
