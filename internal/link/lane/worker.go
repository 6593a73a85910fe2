package lane

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
)

// Unplaced stands for the position of a commit that the stream has yet to reach.
const Unplaced = change.LSN(math.MaxUint64)

// ErrOverlapEnded reports that a transaction cannot be applied before its commit has a position.
var ErrOverlapEnded = fmt.Errorf("a large transaction must wait for its commit after all: %w", state.ErrRestart)

// Stream is what a lane knows of the stream that feeds it.
type Stream struct {
	Binary bool
	Unseen *source.Unseen
	Owing  func() // hears that the lane has begun to owe a reconcile
}

// Worker is the goroutine that drains one queue into the lanes that commit
// together: one lane, or all of a reader's under atomic consistency. While it
// runs, others reach those lanes only through a Stop.
type Worker struct {
	Handles []*Handle
	Inlet   *Inlet

	batchers []*batcher
	queue    *queue
	midTxn   bool
	ended    chan struct{}
}

// NewWorker takes the lanes over from the caller.
func NewWorker(lanes []*Lane, stream *Stream) *Worker {
	link := lanes[0].Source.Link
	w := &Worker{queue: newQueue(int(cmp.Or(link.QueueLimit, state.DefaultQueueLimit))), ended: make(chan struct{})}
	w.Inlet = &Inlet{queue: w.queue, serves: make([]bool, len(link.To.Shards)), ResumeAt: math.MaxUint64}
	for _, l := range lanes {
		l.stream = stream
		l.Lease.ReportBacklog(w.queue.backlog)
		w.Handles, w.batchers = append(w.Handles, l.Handle), append(w.batchers, &batcher{lane: l, queue: w.queue})
		w.Inlet.serve(l.Index, l.Stored().Last.LSN)
	}
	return w
}

// Attached reports that the worker still takes changes.
func (w *Worker) Attached() bool {
	_, dropped := w.queue.load()
	return !dropped
}

// Run applies entries until something fails. It never returns nil, and leaves closing the lanes to the caller.
func (w *Worker) Run(ctx context.Context) (err error) {
	defer close(w.ended)
	defer w.queue.drop()
	first := w.batchers[0] // only a lane that commits alone sends batches ahead
	defer first.lane.writer.Abandon()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(w.queue.overflowed, func() { cancel(ErrOverflow) })()

	s := w.Handles[0].Source
	for _, b := range w.batchers {
		if !s.Pins.SetFed(b.lane.Index, true) {
			return fmt.Errorf("its WAL was given up since the lane was judged: %w", state.ErrRestart)
		}
		defer s.Pins.SetFed(b.lane.Index, false)
		if err := b.start(ctx); err != nil {
			return err
		}
	}
	maxChanges := math.MaxInt
	if s.Memory.Throttle != nil {
		maxChanges = s.Memory.Throttle.Burst()
	}
	tick := time.NewTicker(wakeTick)
	defer tick.Stop()
	for err == nil {
		var entries []entry
		if first.awaitTurn() {
			entries, err = w.queue.take(ctx, tick.C, first.lane.writer.Answered(), maxChanges)
		}
		if err == nil {
			err = w.apply(ctx, entries)
			first.free(entries)
		}
	}
	return cmp.Or(context.Cause(ctx), err)
}

func (b *batcher) start(ctx context.Context) error {
	l := b.lane
	l.Source.Pins.Move(l.Index, l.floor, l.Stored().Landmark)
	l.Report()
	if len(l.Source.Link.Keys) > 1 {
		l.Note(cursor.Altered{Waiting: "DDL that other source shards may have yet to send"})
	}
	return b.awaitSchema(ctx)
}

// apply commits entries as one batch, unless one of them ends a batch or they stop short of a commit.
func (w *Worker) apply(ctx context.Context, entries []entry) error {
	if err := w.each(ctx, (*batcher).collect); err != nil {
		return err
	}
	for _, e := range entries {
		if err := w.accept(ctx, e); err != nil {
			return err
		}
	}
	switch {
	case w.midTxn:
		return w.each(ctx, (*batcher).flush)
	case len(w.batchers) == 1 && w.batchers[0].maySendAhead():
		return w.each(ctx, (*batcher).sendAhead)
	}
	return w.commit(ctx)
}

func (w *Worker) accept(ctx context.Context, e entry) error {
	// Smaller transactions do not wait for a large one that follows them.
	if e.stop != nil || !w.midTxn && !e.last {
		if err := w.commit(ctx); err != nil {
			return err
		}
	}
	if e.stop == nil && !w.midTxn {
		w.agreeOnSkip(e.txn)
	}
	switch {
	case e.stop != nil:
		return w.park(ctx, e.stop)
	case e.barrier != nil:
		return w.cross(ctx, e)
	}
	if err := w.Handles[0].Source.Memory.Admit(ctx, len(e.changes)); err != nil {
		return err
	}
	var due bool
	for _, b := range w.batchers {
		if err := b.ship(ctx, e, !w.midTxn); err != nil {
			return b.explain(ctx, err)
		}
		due = due || b.due
	}
	w.midTxn = !e.last
	if due && e.last {
		return w.commit(ctx)
	}
	return nil
}

func (w *Worker) each(ctx context.Context, step func(*batcher, context.Context) error) error {
	for _, b := range w.batchers {
		if err := step(b, ctx); err != nil {
			return b.explain(ctx, err)
		}
	}
	return nil
}

func (w *Worker) commit(ctx context.Context) error {
	if w.spansShards() {
		if err := w.commitAtomically(ctx); err != nil {
			return err
		}
	}
	if err := w.each(ctx, (*batcher).commit); err != nil {
		return err
	}
	return w.each(ctx, (*batcher).afterCommit)
}
