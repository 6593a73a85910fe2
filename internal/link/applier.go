package link

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"waybill/internal/change"
)

const changesPerSlab = 2048

// applier drains one queue into the lanes that commit together: one lane, or
// all of a reader's under atomic consistency.
type applier struct {
	feed   *feed
	lanes  []*lane
	serves []bool // by target shard
	queue  *queue
	cancel context.CancelCauseFunc
	ended  chan struct{}
	parked atomic.Bool
	midTxn bool

	inlet
}

// inlet belongs to the stream's goroutine.
type inlet struct {
	resumeAt, resumedAt change.LSN // the oldest and the newest of the lanes' cursors
	resumed             bool       // every lane has been sent its first evidence

	slab       []routed
	pieceStart int
	pieceBytes int
	split      bool // earlier pieces of this transaction have gone
	stalled    time.Duration
}

func newApplier(f *feed, lanes []*lane, queueLimit int) *applier {
	a := &applier{
		feed: f, lanes: lanes, serves: make([]bool, len(f.link.To.Shards)), queue: newQueue(queueLimit), ended: make(chan struct{}),
	}
	a.resumeAt = math.MaxUint64
	for _, l := range lanes {
		a.serves[l.index], l.feed = true, f
		a.resumeAt, a.resumedAt = min(a.resumeAt, l.cursor.last.LSN), max(a.resumedAt, l.cursor.last.LSN)
		l.attendant.watch(a.queue)
	}
	return a
}

// collect adds a change to the present piece, and returns the piece's size.
func (in *inlet) collect(c routed) int {
	if len(in.slab) == cap(in.slab) {
		piece := in.slab[in.pieceStart:]
		in.slab, in.pieceStart = append(make([]routed, 0, max(changesPerSlab, 2*len(piece))), piece...), 0
	}
	in.slab = append(in.slab, c)
	in.pieceBytes += c.Size()
	return in.pieceBytes
}

func (in *inlet) collecting() bool { return in.pieceBytes > 0 || in.split }

func (in *inlet) cutPiece(txn change.Txn, last bool) entry {
	e := entry{txn: txn, changes: slices.Clip(in.slab[in.pieceStart:]), bytes: in.pieceBytes + entryOverhead, last: last}
	in.pieceStart, in.pieceBytes, in.split = len(in.slab), 0, !last
	if e.bytes > pieceBytes/4 {
		in.slab, in.pieceStart = nil, 0 // or the slab would keep these large rows alive
	}
	return e
}

func (a *applier) isIdle() bool {
	bytes, _, dropped := a.queue.load()
	return bytes == 0 && !dropped
}

func (a *applier) isHalfFull() bool {
	bytes, _, _ := a.queue.load()
	return bytes > a.queue.limit/2
}

// run applies entries until something fails. It never returns nil.
func (a *applier) run(ctx context.Context) (err error) {
	defer close(a.ended)
	defer a.queue.drop()
	defer a.cancel(nil)
	for _, l := range a.lanes {
		if !a.feed.pins.setFed(l.index, true) {
			return fmt.Errorf("its WAL was given up since the lane was judged: %w", errRestart)
		}
		defer a.feed.pins.setFed(l.index, false)
		if err := l.start(ctx); err != nil {
			return err
		}
	}
	maxChanges := math.MaxInt
	if a.feed.throttle != nil {
		maxChanges = a.feed.throttle.Burst()
	}
	tick := time.NewTicker(wakeTick)
	defer tick.Stop()
	for err == nil {
		var entries []entry
		if entries, err = a.queue.take(ctx, tick.C, maxChanges); err == nil {
			err = a.apply(ctx, entries)
			a.queue.done(entries)
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// apply commits entries as one batch, unless one of them ends a batch or they stop short of a commit.
func (a *applier) apply(ctx context.Context, entries []entry) error {
	for _, e := range entries {
		if err := a.accept(ctx, e); err != nil {
			return err
		}
	}
	if !a.midTxn {
		return a.commit(ctx)
	}
	return a.each(ctx, (*lane).flush)
}

func (a *applier) accept(ctx context.Context, e entry) error {
	// Smaller transactions do not wait for a large one that follows them.
	if e.stop != nil || !a.midTxn && !e.last {
		if err := a.commit(ctx); err != nil {
			return err
		}
	}
	if e.stop != nil {
		return a.park(ctx, e.stop)
	}
	if e.barrier != nil {
		return a.cross(ctx, e)
	}
	if err := a.feed.admit(ctx, len(e.changes)); err != nil {
		return err
	}
	var boundary bool
	for _, l := range a.lanes {
		if err := l.ship(ctx, e, !a.midTxn); err != nil {
			return l.explain(ctx, err)
		}
		boundary = boundary || l.boundary
	}
	if a.midTxn = !e.last; boundary && e.last {
		return a.commit(ctx)
	}
	return nil
}

func (a *applier) each(ctx context.Context, step func(*lane, context.Context) error) error {
	for _, l := range a.lanes {
		if err := step(l, ctx); err != nil {
			return l.explain(ctx, err)
		}
	}
	return nil
}

func (a *applier) commit(ctx context.Context) error {
	if a.spansShards() {
		if err := a.commitAtomically(ctx); err != nil {
			return err
		}
	}
	if err := a.each(ctx, (*lane).commit); err != nil {
		return err
	}
	return a.each(ctx, (*lane).afterCommit)
}

// park lends the lanes to whoever placed the stop. Cancellation cannot cut that short, since they may be in use.
func (a *applier) park(ctx context.Context, s *stop) error {
	for _, l := range a.lanes {
		if s.durable && l.undurable {
			if err := l.save(ctx); err != nil {
				return err
			}
		}
	}
	a.parked.Store(true)
	defer a.parked.Store(false)
	close(s.arrived)
	<-s.released
	return s.failure
}
