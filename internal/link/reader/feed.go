package reader

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/sequence"
	"waybill/internal/task"
)

// feed is one stream, decoded once for any number of lanes, and the goroutines that look after those.
type feed struct {
	session  *session
	source   *source.Shard
	borrowed bool // it reads a copy of the slot
	workers  []*lane.Worker
	attached atomic.Int32
	points   *syncPoints

	// Each wakes one goroutine.
	upkeep, errands, pins, topics chan struct{}

	unsupplied verify.Unsupplied
	sequences  atomic.Pointer[[]sequence.Position] // as last set on the targets
}

// feed hands the lanes to their workers, and runs until the last of those has failed.
func (s *session) feed(ctx context.Context, lanes []*lane.Lane, borrowed bool) error {
	f := &feed{
		session: s, source: s.source, borrowed: borrowed,
		upkeep: make(chan struct{}, 1), errands: make(chan struct{}, 1), pins: make(chan struct{}, 1),
		topics: make(chan struct{}, 1),
	}
	has := func(test func(*cursor.Stored) bool) bool {
		return slices.ContainsFunc(lanes, func(l *lane.Lane) bool { return test(l.Stored()) })
	}
	stream := s.source.Stream()
	stream.Borrow, stream.Confirmed = borrowed, s.source.Pins.Confirmable
	stream.Bulk = !has(func(r *cursor.Stored) bool { return r.Blocked != "" })
	// Text can be saved as it is, and lets the target say what is wrong with a value.
	stream.Binary = !s.source.Memory.TextOnly.Load() && !s.source.Link.KeepsHistory() &&
		!has(func(r *cursor.Stored) bool { return r.IsolateUntil != 0 })
	if len(lanes) < len(s.source.Link.To.Shards) {
		stream.From = slices.MinFunc(lanes, func(a, b *lane.Lane) int { return cmp.Compare(a.Stored().Last.LSN, b.Stored().Last.LSN) }).Stored().Last.LSN
	}

	groups := slices.Collect(slices.Chunk(lanes, 1))
	if s.source.Link.Consistency == state.Atomic {
		groups = [][]*lane.Lane{lanes}
	}
	fed := &lane.Stream{Binary: stream.Binary, Unseen: &source.Unseen{Beats: s.source.Beats}, Owing: func() { task.Signal(f.upkeep) }}
	for _, group := range groups {
		f.workers = append(f.workers, lane.NewWorker(group, fed))
	}
	f.attached.Store(int32(len(groups)))
	f.points = &syncPoints{source: s.source, workers: f.workers, unseen: fed.Unseen}
	for _, l := range lanes {
		l.Lease.OnRequest(f.wakeAll)
	}
	task.Signal(f.pins) // the others look at once by themselves

	tasks, feedCtx := task.WithContext(ctx)
	in := newIntake(feedCtx, f, lanes)
	defer in.router.close()
	for i, w := range f.workers {
		tasks.Go(func() error { return f.detach(ctx, feedCtx, groups[i], w.Run(feedCtx)) })
	}
	tasks.Go(func() error { return f.keepUp(feedCtx) })
	tasks.Go(func() error { return f.runErrands(feedCtx) })
	tasks.Go(func() error { return f.servePins(feedCtx) })
	tasks.Go(func() error { return f.copyTopics(feedCtx) })
	tasks.Go(func() error { return stream.Run(feedCtx, in) })
	return tasks.Wait()
}

func (f *feed) wakeAll() {
	for _, sleeper := range []chan struct{}{f.upkeep, f.errands, f.pins} {
		task.Signal(sleeper)
	}
}

// detach lets the other lanes go on without one whose worker has failed.
func (f *feed) detach(sessionCtx, feedCtx context.Context, lanes []*lane.Lane, err error) error {
	f.session.noteFailure(err)
	last := f.attached.Add(-1) == 0
	if last || feedCtx.Err() != nil || f.source.Memory.ForCommand && !state.Passing(err) && !errors.Is(err, lane.ErrOverflow) {
		return err
	}
	if !state.Passing(err) {
		f.source.Log.Warn("a lane has stopped, and the others go on", "to", lanes[0].Target.Name, "reason", err)
	}
	lane.Close(err, lanes...)
	f.session.straggle(sessionCtx, lanes[0].Index)
	return nil
}

// lanes lists those that are still attached.
func (f *feed) lanes() []*lane.Handle {
	var lanes []*lane.Handle
	for _, w := range f.workers {
		if w.Attached() {
			lanes = append(lanes, w.Handles...)
		}
	}
	return lanes
}

// isStuck reports that the target has refused the last try at some lane's stale tables.
func (f *feed) isStuck() bool {
	return slices.ContainsFunc(f.lanes(), func(h *lane.Handle) bool { return h.Standing().Stuck })
}

// doze waits for a signal, or for at most limit.
func doze(ctx context.Context, wake <-chan struct{}, limit time.Duration) error {
	select {
	case <-wake:
	case <-time.After(limit):
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}
