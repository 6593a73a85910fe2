package link

import (
	"context"
	"slices"
	"sync"
	"time"

	"waybill/internal/change"
	"waybill/internal/serial"
)

const (
	maxBatchBytes = 12 << 20

	// The feed wakes an applier when it runs dry or has this much. The tick covers a slow trickle.
	wakeBytes = 4 << 20
	wakeTick  = 100 * time.Millisecond

	entryOverhead = 128
)

// everyLane addresses a change to all target shards.
const everyLane = -1

// routed is a change and the target shard that it goes to.
type routed struct {
	change.Change
	target int
}

// entry is a source transaction, a piece of a large one, or a stop between two.
type entry struct {
	txn     change.Txn
	changes []routed
	bytes   int
	last    bool // the transaction ends here
	stop    *stop
	barrier *serial.Barrier // set if the transaction opens or closes an epoch
}

// queue carries entries in commit order, and is bounded in bytes. What an
// applier has taken counts until it is done.
type queue struct {
	limit       int
	ready, room chan struct{}

	mu      sync.Mutex
	entries []entry
	waiting int // bytes not yet taken
	bytes   int
	changes int
	dropped bool
}

func newQueue(limit int) *queue {
	return &queue{limit: limit, ready: make(chan struct{}, 1), room: make(chan struct{}, 1)}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// offer reports false if the entry does not fit. One larger than the limit fits an empty queue.
func (q *queue) offer(e entry) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	limit := q.limit
	if !e.last {
		limit = min(limit, 2*maxBatchBytes) // the rest of a large transaction is just as quick to get from its spool
	}
	if q.dropped {
		return true
	}
	if e.stop == nil && q.bytes > 0 && q.bytes+e.bytes > limit {
		return false
	}
	if len(q.entries) == cap(q.entries) {
		q.entries = slices.Grow(q.entries, max(16, len(q.entries))) // append alone grows a long slice by only a quarter
	}
	q.entries = append(q.entries, e)
	q.waiting, q.bytes, q.changes = q.waiting+e.bytes, q.bytes+e.bytes, q.changes+len(e.changes)
	if e.stop != nil || q.waiting >= wakeBytes {
		signal(q.ready)
	}
	return true
}

// wake starts the applier on whatever is waiting.
func (q *queue) wake() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.entries) > 0 {
		signal(q.ready)
	}
}

// take waits for entries, and returns up to a batch of them.
func (q *queue) take(ctx context.Context, tick <-chan time.Time, maxChanges int) ([]entry, error) {
	for {
		select {
		case <-q.ready:
		case <-tick:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		if entries := q.cut(maxChanges); len(entries) > 0 {
			return entries, nil
		}
	}
}

func (q *queue) cut(maxChanges int) []entry {
	q.mu.Lock()
	defer q.mu.Unlock()
	var n, bytes, changes int
	for ; n < len(q.entries) && bytes <= min(maxBatchBytes, q.limit/2) && changes < maxChanges; n++ {
		bytes, changes = bytes+q.entries[n].bytes, changes+len(q.entries[n].changes)
	}
	taken := q.entries[:n:n]
	if q.entries, q.waiting = q.entries[n:], q.waiting-bytes; len(q.entries) > 0 {
		signal(q.ready)
	}
	return taken
}

// done frees the room of entries that were taken.
func (q *queue) done(entries []entry) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, e := range entries {
		q.bytes, q.changes = q.bytes-e.bytes, q.changes-len(e.changes)
	}
	clear(entries) // their array outlives them
	signal(q.room)
}

// drop discards the queue for good. Its lane will read the changes again from the source's WAL.
func (q *queue) drop() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.entries, q.dropped = nil, true
	signal(q.room)
}

// load is how much the queue holds.
func (q *queue) load() (bytes, changes int, dropped bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.dropped {
		return 0, 0, true
	}
	return q.bytes, q.changes, false
}
