package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"waybill/internal/pg"
	"waybill/internal/trust"
)

// A lane that is this far behind the others catches up on its own.
const stragglerGap = 15 * time.Second

// session is a reader's work from one connection to its source until something
// breaks. It keeps nothing that the next session cannot read from the databases.
type session struct {
	*reader
	link    *link
	key     laneKey
	slot    string
	pins    *pins
	restart context.CancelCauseFunc
	tasks   *errgroup.Group

	// Set by prepareSource.
	placing
	history trust.History
	origin  pg.Origin
	echoes  []pg.Origin // the target shards' identities
	events  bool        // the source logs its DDL
	beats   *heartbeats

	adopting bool // the targets already equal the source, so new lanes need no copy

	publishing sync.Mutex
	busy       atomic.Int32 // long jobs that a restart would cut short
}

func newSession(r *reader, l *link) *session {
	return &session{
		reader: r, link: l, key: l.lane(r.shard), slot: l.slot(r.shard), pins: newPins(len(l.To.Shards)),
		restart: func(error) {},
	}
}

func (s *session) run(ctx context.Context) (err error) {
	ctx, s.restart = context.WithCancelCause(ctx)
	defer s.restart(nil)
	lanes, err := s.claimReachable(ctx)
	if err != nil {
		return err
	}
	defer func() {
		if cause := context.Cause(ctx); cause != nil {
			err = cause
		}
		for _, l := range lanes {
			l.close(err)
		}
	}()
	s.standingBy.Store(false)
	s.session.Store(s)
	defer s.session.Store(nil)

	if err := s.source.Briefly(ctx, func(conn *pgx.Conn) error { return s.prepareSource(ctx, conn, lanes) }); err != nil {
		return err
	}
	if s.beats, err = openHeartbeats(ctx, s.source, s.link.ID); err != nil {
		return err
	}
	defer s.beats.close()
	s.started = time.Now()

	tasks, tasksCtx := errgroup.WithContext(ctx)
	s.tasks = tasks
	tasks.Go(func() error { return s.serve(tasksCtx, lanes) })
	return tasks.Wait()
}

// claimReachable takes every lane whose target answers. Atomic lanes stall together.
func (s *session) claimReachable(ctx context.Context) ([]*lane, error) {
	all := make([]int, len(s.link.To.Shards))
	for i := range all {
		all[i] = i
	}
	return s.claim(ctx, all, s.link.Consistency != Atomic)
}

// serve feeds the lanes that can go on together from the slot, and lets each of the others straggle.
func (s *session) serve(ctx context.Context, lanes []*lane) error {
	if err := s.judge(ctx, lanes); err != nil {
		return err
	}
	together := s.leaders(lanes)
	for target := range s.link.To.Shards {
		is := func(l *lane) bool { return l.index == target }
		if slices.ContainsFunc(together, is) {
			continue
		}
		if i := slices.IndexFunc(lanes, is); i >= 0 {
			lanes[i].close(errRestart)
		}
		s.straggle(ctx, target)
	}
	if err := s.rebuild(ctx, together); err != nil {
		return err
	}
	s.tasks.Go(func() error { return s.beats.run(ctx, s.pins) })
	return newFeed(s, together, false).run(ctx)
}

// leaders picks the lanes that need not wait for a copy, a recovery or a long catch-up.
func (s *session) leaders(lanes []*lane) []*lane {
	current := slices.DeleteFunc(slices.Clone(lanes), func(l *lane) bool { return l.needsRebuild() || l.record.Blocked != "" })
	if len(current) == 0 || s.link.Consistency == Atomic {
		return lanes
	}
	newest := slices.MaxFunc(current, func(a, b *lane) int { return a.cursor.last.Time.Compare(b.cursor.last.Time) }).cursor.last.Time
	return slices.DeleteFunc(current, func(l *lane) bool {
		return l.cursor.last.XID != 0 && newest.Sub(l.cursor.last.Time) > stragglerGap
	})
}

// straggle brings one lane up to date from a copy of the slot, while the others
// go on. Then it restarts the session, which feeds them all from one stream again.
func (s *session) straggle(ctx context.Context, target int) {
	s.tasks.Go(func() error {
		var reported string
		for attempt := 0; ; attempt++ {
			err := s.catchUpAlone(ctx, target)
			switch {
			case ctx.Err() != nil, errors.Is(err, errCaughtUp):
				return err
			case s.forCommand && !passing(err) && !errors.Is(err, errOwned):
				return err
			case err.Error() != reported && !passing(err):
				reported = err.Error()
				s.log.Warn("a lane is waiting, and the others go on", "to", s.link.To.Shards[target].Name, "reason", reported)
			}
			s.noteFailure(err)
			if err := pg.Sleep(ctx, pg.Backoff(attempt, 50*time.Millisecond, retryLimit)); err != nil {
				return err
			}
		}
	})
}

var errCaughtUp = fmt.Errorf("a lane has caught up with the others: %w", errRestart)

func (s *session) catchUpAlone(ctx context.Context, target int) (err error) {
	lanes, err := s.claim(ctx, []int{target}, false)
	if err != nil {
		return err
	}
	defer func() { lanes[0].close(err) }()
	if !slices.Contains(s.echoes, lanes[0].identity) {
		return errCaughtUp // a new target: the session must learn to know its echoes
	}
	if err := s.judge(ctx, lanes); err != nil {
		return err
	}
	if err := s.rebuild(ctx, lanes); err != nil {
		return err
	}
	return newFeed(s, lanes, true).run(ctx)
}
