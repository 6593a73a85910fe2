package link

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/serial"
	"waybill/internal/site"
)

const (
	pieceBytes = 512 << 10

	// A queue is dropped once it has kept idle lanes waiting this long.
	overflowAfter = 2 * time.Second

	// A lane that a transaction does not touch still hears of one in this many, so its cursor moves.
	cursorEvery = 4096
)

var errOverflow = errors.New("its queue passed queue_limit, so it catches up from retained WAL")

// feed decodes one stream, once, for any number of lanes.
type feed struct {
	*session
	appliers []*applier
	borrowed bool // it reads a copy of the slot
	binary   bool
	attached atomic.Int32
	chores   chan struct{} // wakes upkeep
	errands  chan struct{} // wakes the verifier
	unseen   unseen
	holding  sync.Mutex // one sync point at a time

	sequences atomic.Pointer[[]schema.Sequence] // as last set on the targets

	// gate is held from each Begin to its Commit, so a snapshot can be taken between transactions.
	gate    sync.Mutex
	meeting *meeting

	dispatch
}

// dispatch belongs to the stream's goroutine.
type dispatch struct {
	ctx    context.Context
	router *router
	txn    change.Txn
	inTxn  bool
	count  int
	first  bool   // no change of txn has been seen
	echo   bool   // txn came from one of the link's targets, and must not go back
	moving bool   // txn is a range move's copy or clean-up
	beat   string // the id of the link's heartbeat in txn

	barrier *serial.Barrier // the one in txn
}

func newFeed(s *session, lanes []*lane, borrowed bool) *feed {
	f := &feed{
		session: s, borrowed: borrowed, binary: !s.textOnly.Load(),
		chores: make(chan struct{}, 1), errands: make(chan struct{}, 1),
	}
	groups := slices.Collect(slices.Chunk(lanes, 1))
	if s.link.Consistency == Atomic {
		groups = [][]*lane{lanes}
	}
	for _, group := range groups {
		f.appliers = append(f.appliers, newApplier(f, group, int(cmp.Or(s.spec.QueueLimit, DefaultQueueLimit))))
	}
	for _, l := range lanes {
		// Text can be saved as it is, and lets the target say what is wrong with a value.
		f.binary = f.binary && l.record.CarefulUntil == 0
		l.attendant.onRequest(func() { signal(f.chores); signal(f.errands) })
	}
	f.attached.Store(int32(len(groups)))
	f.router = newRouter(f, lanes[0].mirror.Leaves())
	return f
}

func (f *feed) run(ctx context.Context) error {
	stream := capture.Stream{
		Source: f.source, Slot: f.slot, Publication: f.link.publication(), SpoolDir: filepath.Join(f.spec.DataDir, "spool"),
		Binary: f.binary, Borrow: f.borrowed, Bulk: true, Confirmed: f.pins.confirmable,
	}
	lanes := f.lanes()
	if len(lanes) < len(f.link.To.Shards) {
		stream.From = slices.MinFunc(f.appliers, func(a, b *applier) int { return cmp.Compare(a.resumeAt, b.resumeAt) }).resumeAt
	}
	stream.Bulk = !slices.ContainsFunc(lanes, func(l *lane) bool { return l.record.Blocked != "" })

	handler := newOverlap(f)

	tasks, feedCtx := errgroup.WithContext(ctx)
	for _, a := range f.appliers {
		var applierCtx context.Context
		applierCtx, a.cancel = context.WithCancelCause(feedCtx)
		tasks.Go(func() error { return f.detach(ctx, feedCtx, a, a.run(applierCtx)) })
	}
	tasks.Go(func() error { return f.upkeep(feedCtx) })
	tasks.Go(func() error { return f.runErrands(feedCtx) })
	tasks.Go(func() error { return f.serveHolds(feedCtx) })
	tasks.Go(func() error {
		f.ctx = feedCtx
		defer f.leaveTxn()
		defer f.router.close()
		return stream.Run(feedCtx, handler)
	})
	return tasks.Wait()
}

// detach lets the other lanes go on without one that has failed.
func (f *feed) detach(sessionCtx, feedCtx context.Context, a *applier, err error) error {
	f.noteFailure(err)
	if f.attached.Add(-1) == 0 || feedCtx.Err() != nil || f.forCommand && !passing(err) && !errors.Is(err, errOverflow) {
		return err
	}
	l := a.lanes[0]
	if !passing(err) {
		f.log.Warn("a lane has stopped, and the others go on", "to", l.target.Name, "reason", err)
	}
	l.close(err)
	f.straggle(sessionCtx, l.index)
	return nil
}

// lanes lists those that are still attached.
func (f *feed) lanes() []*lane {
	var lanes []*lane
	for _, a := range f.appliers {
		if _, _, dropped := a.queue.load(); !dropped {
			lanes = append(lanes, a.lanes...)
		}
	}
	return lanes
}

// Begin implements capture.Handler.
func (f *feed) Begin(txn change.Txn) error {
	f.gate.Lock()
	f.txn, f.inTxn, f.first, f.echo, f.moving, f.beat, f.barrier = txn, true, true, false, false, "", nil
	f.count++
	if f.meeting != nil {
		f.meetBefore(txn)
	}
	f.unseen.add(txn, f.beats.latest.Load())
	return nil
}

// Change implements capture.Handler.
func (f *feed) Change(c change.Change) error {
	first := f.first
	f.first = false
	rel := c.Relation
	switch {
	case rel.Schema != "waybill":
		if f.echo {
			return nil
		}
		return f.router.route(f.ctx, c)
	case rel.Name == pg.MarkerTable.Name:
		if first {
			f.echo, f.moving = f.isEcho(c), originOf(c) == pg.OriginMove
		}
		return nil
	case inserts(c, heartbeatTable):
		beat, err := decodeHeartbeat(c)
		if err != nil || beat.link != f.link.ID {
			return err
		}
		f.beat = beat.id
	case inserts(c, site.BarrierTable):
		if err := f.noteBarrier(c); err != nil {
			return err
		}
	case c.Op != change.Insert, (f.echo || f.moving) && rel.Name == schema.LogTable.Name:
		return nil
	case rel.Name == schema.LogTable.Name:
		f.router.forget()
	}
	return f.send(everyLane, c)
}

func originOf(marker change.Change) pg.Origin {
	if values := marker.New.Values(nil); len(values) >= 2 {
		return pg.Origin(values[1].Data)
	}
	return ""
}

// isEcho reports a marker that names one of this link's own targets.
func (s *session) isEcho(marker change.Change) bool {
	origin := originOf(marker)
	return origin != "" && slices.Contains(s.echoes, origin)
}

// send adds a change to the piece that each of its lanes is collecting.
func (f *feed) send(target int, c change.Change) error {
	for _, a := range f.appliers {
		if target != everyLane && !a.serves[target] || f.txn.LSN < a.resumeAt {
			continue
		}
		if a.collect(routed{c, target}) >= pieceBytes {
			if err := f.push(a, a.cutPiece(f.txn, false)); err != nil {
				return err
			}
		}
	}
	return nil
}

// Commit implements capture.Handler.
func (f *feed) Commit() error {
	defer f.leaveTxn()
	for _, a := range f.appliers {
		// Even with no rows, the first transaction is the evidence that the lane waits for.
		wanted := a.collecting() || !a.resumed || f.count%cursorEvery == 0
		if wanted && f.txn.LSN >= a.resumeAt {
			a.resumed = f.txn.LSN >= a.resumedAt
			e := a.cutPiece(f.txn, true)
			e.barrier = f.barrier
			if err := f.push(a, e); err != nil {
				return err
			}
		}
	}
	if f.meeting != nil && f.meeting.beat == f.beat {
		f.meetAfter(f.txn)
	}
	return nil
}

func (f *feed) leaveTxn() {
	if f.inTxn {
		f.inTxn = false
		f.gate.Unlock()
	}
}

// Idle implements capture.Handler.
func (f *feed) Idle() error {
	for _, a := range f.appliers {
		a.queue.wake()
	}
	return nil
}

// push waits for room. If all lanes are slow the stream waits with them, and
// the WAL is their queue. One that holds the others back is dropped.
func (f *feed) push(a *applier, e entry) error {
	if a.queue.offer(e) {
		if a.stalled > 0 && !a.isHalfFull() {
			a.stalled = 0
		}
		return nil
	}
	if m := f.meeting; m != nil && m.placed {
		f.endMeeting(false) // the lanes wait for its heartbeat, which is behind this entry
	}
	for !a.queue.offer(e) {
		began := time.Now()
		for _, other := range f.appliers {
			other.queue.wake()
		}
		select {
		case <-a.queue.room:
		case <-time.After(wakeTick):
		case <-f.ctx.Done():
			return context.Cause(f.ctx)
		}
		if !a.parked.Load() && slices.ContainsFunc(f.appliers, (*applier).isIdle) {
			a.stalled += time.Since(began)
		}
		if a.stalled > overflowAfter {
			a.queue.drop()
			a.cancel(errOverflow)
		}
	}
	return nil
}
