package bucket

import (
	"math"
	"slices"
)

const (
	// Never is the due time of nothing: later than any entry's.
	Never = math.MaxInt64

	longAgo = math.MinInt64
)

// bucket is a sealed bucket. Until its snapshot is written, head has all of its entries.
type bucket struct {
	first, last LedgerID
	held        holdings // what it has yet to yield
	head        []Entry  // the earliest of those, in order

	snapshot *snapshot
	next     int // the first page that can hold entries after head's
}

// due is a time before which the bucket yields nothing.
func (b *bucket) due() int64 {
	switch {
	case len(b.head) > 0:
		return b.head[0].Due
	case b.snapshot != nil && b.next < len(b.snapshot.pages):
		return b.snapshot.pages[b.next].firstDue
	}
	return longAgo
}

// seek empties head and goes to the first page that can hold an entry due at or after a time.
func (b *bucket) seek(due int64) {
	b.head, b.next = nil, 0
	for b.next < len(b.snapshot.pages) && b.snapshot.pages[b.next].lastDue < due {
		b.next++
	}
}

// takeSegment makes head the earliest segment that the bucket holds in its next
// page. Segments that are due by now count as one.
func (b *bucket) takeSegment(page []Entry, now, span int64) {
	held := slices.DeleteFunc(page, func(e Entry) bool { return !b.held.has(e) })
	end := slices.IndexFunc(held, func(e Entry) bool { return e.Due > now && e.Due-held[0].Due >= span })
	if end < 0 {
		b.head, b.next = held, b.next+1
		return
	}
	b.head = slices.Clone(held[:end])
}

// mutable is the bucket that takes new entries: a binary heap.
type mutable struct {
	heap []Entry
	held holdings
}

func (m *mutable) push(e Entry) {
	m.heap = append(m.heap, e)
	for i := len(m.heap) - 1; i > 0 && m.heap[i].Compare(m.heap[(i-1)/2]) < 0; i = (i - 1) / 2 {
		m.heap[i], m.heap[(i-1)/2] = m.heap[(i-1)/2], m.heap[i]
	}
}

func (m *mutable) pop() Entry {
	top, end := m.heap[0], len(m.heap)-1
	m.heap[0], m.heap = m.heap[end], m.heap[:end]
	for i, child := 0, 1; child < end; i, child = child, 2*child+1 {
		if child+1 < end && m.heap[child+1].Compare(m.heap[child]) < 0 {
			child++
		}
		if m.heap[i].Compare(m.heap[child]) <= 0 {
			break
		}
		m.heap[i], m.heap[child] = m.heap[child], m.heap[i]
	}
	m.held.remove(top)
	return top
}

// freeze turns the contents into a sealed bucket, and starts afresh.
func (m *mutable) freeze() *bucket {
	slices.SortFunc(m.heap, Entry.Compare)
	ledgers := m.held.ledgers()
	b := &bucket{first: ledgers[0], last: ledgers[len(ledgers)-1], held: m.held, head: m.heap}
	*m = mutable{held: holdings{}}
	return b
}
