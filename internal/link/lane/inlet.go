package lane

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"waybill/internal/change"
	"waybill/internal/serial"
)

const (
	changesPerSlab = 2048
	pieceBytes     = 512 << 10

	// A queue is dropped once it has kept idle lanes waiting this long.
	overflowAfter = 2 * time.Second

	// A lane that a transaction does not touch still hears of one in this many, so its cursor moves.
	cursorEvery = 4096
)

// ErrOverflow ends a worker that holds the others back.
var ErrOverflow = errors.New("its queue passed queue_limit, so it catches up from retained WAL")

// Inlet is the end of a worker's queue that belongs to the stream's goroutine.
type Inlet struct {
	ResumeAt change.LSN // the oldest of the lanes' cursors

	queue     *queue
	serves    []bool     // by target shard
	resumedAt change.LSN // the newest of the cursors
	resumed   bool       // every lane has been sent its first evidence
	parked    atomic.Bool

	slab       []routed
	pieceStart int
	pieceBytes int
	split      bool // earlier pieces of this transaction have gone
	stalled    time.Duration
}

func (in *Inlet) serve(target int, cursor change.LSN) {
	in.serves[target] = true
	in.ResumeAt, in.resumedAt = min(in.ResumeAt, cursor), max(in.resumedAt, cursor)
}

// collect adds a change to the present piece, and returns the piece's size.
func (in *Inlet) collect(c routed) int {
	if len(in.slab) == cap(in.slab) {
		piece := in.slab[in.pieceStart:]
		in.slab, in.pieceStart = append(make([]routed, 0, max(changesPerSlab, 2*len(piece))), piece...), 0
	}
	in.slab = append(in.slab, c)
	in.pieceBytes += c.Size()
	return in.pieceBytes
}

func (in *Inlet) cutPiece(txn change.Txn, last bool) entry {
	e := entry{txn: txn, changes: slices.Clip(in.slab[in.pieceStart:]), bytes: in.pieceBytes + entryOverhead, last: last}
	in.pieceStart, in.pieceBytes, in.split = len(in.slab), 0, !last
	if e.bytes > pieceBytes/4 {
		in.slab, in.pieceStart = nil, 0 // or the slab would keep these large rows alive
	}
	return e
}

// Place puts a stop after what has been sent so far.
func (in *Inlet) Place(s *Stop) { in.queue.offer(entry{stop: s}) }

// Fanout hands one stream's changes to its workers. It belongs to the stream's goroutine.
type Fanout struct {
	Inlets []*Inlet

	// Full is told before the stream waits for room.
	Full func()

	count int
}

// Resumed reports that every lane has been sent the transaction at its cursor, or a later one.
func (f *Fanout) Resumed() bool {
	return !slices.ContainsFunc(f.Inlets, func(in *Inlet) bool { return !in.resumed })
}

// Send adds one of txn's changes to the piece that each lane into target is collecting.
func (f *Fanout) Send(ctx context.Context, txn change.Txn, target int, c change.Change) error {
	for _, in := range f.Inlets {
		if target != EveryShard && !in.serves[target] || txn.LSN < in.ResumeAt {
			continue
		}
		if size := in.collect(routed{c, target}); size >= pieceBytes {
			if err := f.push(ctx, in, in.cutPiece(txn, false)); err != nil {
				return err
			}
		}
	}
	return nil
}

// End ends txn. barrier is the one that it holds, or nil.
func (f *Fanout) End(ctx context.Context, txn change.Txn, barrier *serial.Barrier) error {
	f.count++
	for _, in := range f.Inlets {
		// Even with no rows, the first transaction is the evidence that the lane waits for.
		wanted := in.pieceBytes > 0 || in.split || !in.resumed || f.count%cursorEvery == 0
		if !wanted || txn.LSN < in.ResumeAt {
			continue
		}
		in.resumed = txn.LSN >= in.resumedAt
		e := in.cutPiece(txn, true)
		e.barrier = barrier
		if err := f.push(ctx, in, e); err != nil {
			return err
		}
	}
	return nil
}

// Wake starts the workers on whatever is waiting.
func (f *Fanout) Wake() {
	for _, in := range f.Inlets {
		in.queue.wake()
	}
}

// push waits for room. If all lanes are slow the stream waits with them, and
// the WAL is their queue. One that holds the others back is dropped.
func (f *Fanout) push(ctx context.Context, in *Inlet, e entry) error {
	if in.queue.offer(e) {
		if in.stalled > 0 && !in.queue.isHalfFull() {
			in.stalled = 0
		}
		return nil
	}
	f.Full()
	for !in.queue.offer(e) {
		began := time.Now()
		f.Wake()
		select {
		case <-in.queue.room:
		case <-time.After(wakeTick):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if !in.parked.Load() && slices.ContainsFunc(f.Inlets, func(other *Inlet) bool { return other.queue.isIdle() }) {
			in.stalled += time.Since(began)
		}
		if in.stalled > overflowAfter {
			in.queue.drop()
			in.queue.overflow()
		}
	}
	return nil
}
