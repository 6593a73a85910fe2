package reader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"waybill/internal/capture"
	"waybill/internal/job"
	"waybill/internal/link/lane"
	"waybill/internal/link/load"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// A lane that is this far behind the others catches up on its own.
const stragglerGap = 15 * time.Second

// session is a reader's work from one connection to its source until something
// breaks. It keeps nothing that the next session cannot read from the databases.
type session struct {
	source *source.Shard
	tasks  *task.Group
	busy   atomic.Int32 // long jobs that a restart would cut short
}

func (r *reader) runSession(ctx context.Context, s *source.Shard) (err error) {
	ctx, restart := context.WithCancelCause(ctx)
	defer restart(nil)
	s.Restart = restart
	// It takes every lane whose target answers. Atomic lanes stall together.
	lanes, err := lane.ClaimAll(ctx, s, s.Link.Consistency != state.Atomic)
	if err != nil {
		return err
	}
	defer func() {
		err = cmp.Or(context.Cause(ctx), err)
		s.Close()
		lane.Close(err, lanes...)
	}()
	if !r.memory.ForCommand {
		for _, l := range lanes {
			l.Lease.Note(state.WALLimitNote, strconv.FormatInt(cmp.Or(r.spec.MaxRetainedWAL, state.DefaultMaxRetainedWAL), 10))
		}
	}
	r.standingBy.Store(false)
	r.session.Store(s)
	defer r.session.Store(nil)

	if err := lane.Prepare(ctx, s, lanes); err != nil {
		return err
	}
	if r.leavesSlot && r.prepared.IsZero() && s.Unguarded { // no process enforces max_retained_wal between commands
		s.Log.Warn("max_slot_wal_keep_size is not set on the source: while no node runs, the slot keeps WAL without limit; " +
			"set it, or when you are done run " + s.Link.Command("drop"))
	}
	r.prepared = time.Now()

	tasks, tasksCtx := task.WithContext(ctx)
	tasks.Go(func() error { return (&session{source: s, tasks: tasks}).serve(tasksCtx, lanes) })
	return tasks.Wait()
}

// serve feeds the lanes that can go on together from the slot, and lets each of the others straggle.
func (s *session) serve(ctx context.Context, lanes []*lane.Lane) error {
	together := s.leaders(lanes)
	lane.Close(nil, slices.DeleteFunc(slices.Clone(lanes), func(l *lane.Lane) bool { return slices.Contains(together, l) })...)
	for target := range s.source.Link.To.Shards {
		if !slices.ContainsFunc(together, func(l *lane.Lane) bool { return l.Index == target }) {
			s.straggle(ctx, target)
		}
	}
	if err := s.load(ctx, together); err != nil {
		return err
	}
	s.tasks.Go(func() error { return s.source.Beats.Run(ctx, s.source.Pins.Heartbeats) })
	return s.feed(ctx, together, false)
}

func (s *session) load(ctx context.Context, lanes []*lane.Lane) error {
	s.busy.Add(1)
	defer s.busy.Add(-1)
	return load.Run(ctx, s.source, lanes)
}

// leaders picks the lanes that need not wait for a copy, a recovery or a long catch-up.
func (s *session) leaders(lanes []*lane.Lane) []*lane.Lane {
	current := slices.DeleteFunc(slices.Clone(lanes), func(l *lane.Lane) bool { return l.Stored().NeedsLoad() || l.Stored().Blocked != "" })
	if len(current) == 0 || s.source.Link.Consistency == state.Atomic {
		return lanes
	}
	newest := slices.MaxFunc(current, func(a, b *lane.Lane) int { return a.Stored().Last.Time.Compare(b.Stored().Last.Time) }).Stored().Last
	return slices.DeleteFunc(current, func(l *lane.Lane) bool {
		last := l.Stored().Last
		return last.XID != 0 && newest.Time.Sub(last.Time) > stragglerGap
	})
}

var errCaughtUp = fmt.Errorf("a lane has caught up with the others: %w", state.ErrRestart)

// straggle brings one lane up to date from a copy of the slot, while the others
// go on. Then it restarts the session, which feeds them all from one stream again.
func (s *session) straggle(ctx context.Context, target int) {
	s.tasks.Go(func() error {
		return job.Run(ctx, job.Promptly, func(ctx context.Context) error { return s.catchUpAlone(ctx, target) }, func(f job.Failure) error {
			passing := state.Passing(f.Err)
			if errors.Is(f.Err, errCaughtUp) || s.source.Memory.ForCommand && !passing && !errors.Is(f.Err, job.ErrOwned) {
				return f.Err
			}
			if f.New && !passing {
				s.source.Log.Warn("a lane is waiting, and the others go on", "to", s.source.Link.To.Shards[target].Name, "reason", f.Err.Error())
			}
			s.noteFailure(f.Err)
			return nil
		})
	})
}

func (s *session) catchUpAlone(ctx context.Context, target int) (err error) {
	lanes, err := lane.Claim(ctx, s.source, []int{target}, false)
	if err != nil {
		return err
	}
	defer func() { lane.Close(err, lanes...) }()
	identity, err := pg.Identity(ctx, lanes[0].Conn)
	if err != nil {
		return err
	}
	if !slices.Contains(s.source.Echoes, pg.Origin(identity)) {
		return errCaughtUp // a new target: the session must learn to know its echoes
	}
	if err := lane.Judge(ctx, s.source, lanes); err != nil {
		return err
	}
	if err := s.load(ctx, lanes); err != nil {
		return err
	}
	return s.feed(ctx, lanes, true)
}

// noteFailure acts on what one lane's failure says about the whole session.
func (s *session) noteFailure(err error) {
	if errors.Is(err, capture.ErrNeedsText) || errors.Is(err, capture.ErrPublicationGone) {
		s.source.Restart(err)
	}
}
