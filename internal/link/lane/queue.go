package lane

import (
	"context"
	"slices"
	"sync"
	"time"

	"waybill/internal/change"
	"waybill/internal/serial"
	"waybill/internal/task"
)

const (
	maxBatchBytes = 12 << 20

	// The stream wakes a worker when it runs dry or has this much. The tick covers a slow trickle.
	wakeBytes = 4 << 20
	wakeTick  = 100 * time.Millisecond

	entryOverhead = 128
)

// EveryShard addresses a change to all target shards.
const EveryShard = -1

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
	stop    *Stop
	barrier *serial.Barrier // set if the transaction opens or closes an epoch
}

func size(entries []entry) (bytes int) {
	for i := range entries {
		bytes += entries[i].bytes
	}
	return bytes
}

// queue carries entries in commit order, and is bounded in bytes. What a
// worker has taken counts until it is done.
type queue struct {
	limit       int
	ready, room chan struct{}
	overflowed  context.Context // ends if the stream gives the queue up
	overflow    context.CancelFunc

	mu      sync.Mutex
	entries []entry
	waiting int // bytes not yet taken
	bytes   int
	changes int
	dropped bool
}

func newQueue(limit int) *queue {
	q := &queue{limit: limit, ready: make(chan struct{}, 1), room: make(chan struct{}, 1)}
	q.overflowed, q.overflow = context.WithCancel(context.Background())
	return q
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
		task.Signal(q.ready)
	}
	return true
}

// wake starts the worker on whatever is waiting.
func (q *queue) wake() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.entries) > 0 {
		task.Signal(q.ready)
	}
}

// take waits for entries, and returns up to a batch of them; or none, if answered is closed first.
func (q *queue) take(ctx context.Context, tick <-chan time.Time, answered <-chan struct{}, maxChanges int) ([]entry, error) {
	for {
		select {
		case <-answered:
			return nil, nil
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
		task.Signal(q.ready)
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
	task.Signal(q.room)
}

// drop discards the queue for good. Its lane will read the changes again from the source's WAL.
func (q *queue) drop() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.entries, q.dropped = nil, true
	task.Signal(q.room)
}

// load is how much the queue holds.
func (q *queue) load() (bytes int, dropped bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.dropped {
		return 0, true
	}
	return q.bytes, false
}

func (q *queue) isIdle() bool {
	bytes, dropped := q.load()
	return bytes == 0 && !dropped
}

func (q *queue) isHalfFull() bool {
	bytes, _ := q.load()
	return bytes > q.limit/2
}

// backlog is the number of changes read and not yet applied.
func (q *queue) backlog() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.dropped {
		return 0
	}
	return q.changes
}
