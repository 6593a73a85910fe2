// Package reader consumes one source shard's slot, and feeds it to that shard's lanes.
//
// A change travels one way: from the intake, through the router, into the queue of a lane's worker.
//
// Invariant: the slot is confirmed only as far as every lane has durably committed,
// unless the WAL budget has given a lane up, which then recovers.
package reader

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/job"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// reader works in sessions, one after another.
type reader struct {
	spec   state.Spec
	shard  int
	source pg.Endpoint
	log    *slog.Logger
	memory *source.Memory

	found      *state.Link // spares the first session a look
	leavesSlot bool        // its command ends with the slot in place, and nothing to watch it
	linked     bool        // the link is known to exist, so an outage is not a mistyped address
	prepared   time.Time   // when a session last reached both sides
	standingBy atomic.Bool // another node owns the reader

	link    atomic.Pointer[state.Link]
	session atomic.Pointer[source.Shard]
}

func newReader(spec state.Spec, shard int, forCommand bool) *reader {
	return &reader{
		spec: spec, shard: shard, source: spec.From.Shards[shard],
		log: source.Logger(spec, shard), memory: source.NewMemory(spec, forCommand),
	}
}

// Run reads a source shard until ctx ends. It returns early only with an error
// that trying again cannot mend. linked says that the link is known to exist.
func Run(ctx context.Context, spec state.Spec, shard int, linked bool) error {
	r := newReader(spec, shard, false)
	r.linked = linked
	return r.run(ctx)
}

// StandIn runs all of a link's readers while a command waits for their answers.
// If a node is running they only stand by. If they fail, work's context ends with their error.
func StandIn(ctx context.Context, l *state.Link, work func(context.Context) error) error {
	ctx, finish := context.WithCancelCause(ctx)
	reading := task.Go(func() error {
		err := runForCommand(ctx, l.Spec, l)
		_ = pg.Sleep(ctx, 200*time.Millisecond) // an answer given just before the failure still counts
		finish(err)
		return nil
	})
	err := work(ctx)
	finish(nil)
	return cmp.Or(err, reading.Wait())
}

// SeeOut runs a link's readers as StandIn does, until ctx ends, for a command that is about to retire the link.
func SeeOut(ctx context.Context, spec state.Spec) error { return runForCommand(ctx, spec, nil) }

// runForCommand takes the link from a command that has just found it, and will leave it in place. Otherwise found is nil.
func runForCommand(ctx context.Context, spec state.Spec, found *state.Link) error {
	readers, ctx := task.WithContext(ctx)
	for shard := range spec.From.Shards {
		r := newReader(spec, shard, true)
		if r.leavesSlot = found != nil; found != nil && !found.Paused && !found.Dropping {
			r.found = new(*found)
		}
		readers.Go(func() error { return r.run(ctx) })
	}
	return readers.Wait()
}

func (r *reader) run(ctx context.Context) error {
	tasks, ctx := task.WithContext(ctx)
	tasks.Go(func() error { return (&budget{reader: r}).run(ctx) })
	tasks.Go(func() error {
		lastWorked := time.Now()
		return job.Run(ctx, job.Promptly, func(ctx context.Context) error {
			began := time.Now()
			err := r.attempt(ctx)
			// An attempt that only waited for a server to answer is no progress, however long it took.
			worked := time.Since(began) > job.Promptly.Settled && (r.prepared.After(began) || !pg.Unavailable(err))
			if worked || errors.Is(err, job.ErrStandBy) {
				lastWorked = time.Now()
			}
			return err
		}, func(f job.Failure) error { return r.failed(ctx, f, time.Since(lastWorked)) })
	})
	return tasks.Wait()
}

// failed logs why a session ended, and returns that error if the reader gives up.
func (r *reader) failed(ctx context.Context, f job.Failure, failingFor time.Duration) error {
	r.standingBy.Store(errors.Is(f.Err, job.ErrOwned))
	_, refused := errors.AsType[state.Refusal](f.Err)
	level, givesUp := slog.LevelWarn, refused
	switch {
	case refused:
	case errors.Is(f.Err, job.ErrStandBy):
		level = slog.LevelInfo
	case r.memory.ForCommand:
		outage := pg.Unavailable(f.Err) && !r.prepared.IsZero()
		givesUp = failingFor > state.CommandPatience || !state.Passing(f.Err) && !outage
	default:
		givesUp = !r.linked && !r.isRegistered(ctx)
	}
	if givesUp {
		return f.Err
	}
	if state.Passing(f.Err) || r.memory.ForCommand && errors.Is(f.Err, job.ErrOwned) {
		level = slog.LevelDebug
	}
	if f.New {
		r.log.Log(ctx, level, "waiting", "reason", f.Err.Error())
	}
	return nil
}

func (r *reader) isRegistered(ctx context.Context) bool {
	var found []state.Registration
	err := r.source.With(ctx, func(conn *pgx.Conn) (err error) {
		found, err = state.RegisteredFor(ctx, conn, r.spec)
		return err
	})
	return err == nil && len(found) > 0
}

func (r *reader) attempt(ctx context.Context) error {
	l, err := r.locate(ctx)
	if err != nil {
		return err
	}
	if l.Paused {
		return state.ErrPaused
	}
	err = r.runSession(ctx, source.New(l, r.shard, r.memory))
	if errors.Is(err, capture.ErrNeedsText) {
		r.memory.TextOnly.Store(true)
	}
	return err
}

// locate finds the link, and creates it unless this reader has seen it before.
func (r *reader) locate(ctx context.Context) (*state.Link, error) {
	known, look := r.link.Load(), state.Find
	if known == nil {
		look = state.FindOrCreate
	}
	l, err := r.found, error(nil)
	if r.found = nil; l == nil {
		l, err = look(ctx, r.spec)
	}
	switch {
	case known != nil && (errors.Is(err, state.ErrNoLink) || err == nil && (l.Dropping || l.ID != known.ID)):
		return nil, r.leave(ctx, known, err != nil)
	case err != nil:
		return nil, err
	case l.Dropping:
		return nil, state.Refusal{Err: fmt.Errorf("%w, but only in part; run %s again", state.ErrDropped, r.spec.Command("drop"))}
	}
	if err := l.LearnRules(ctx); err != nil {
		return nil, err
	}
	r.recallParts(ctx, l)
	r.link.Store(l)
	r.linked = true
	return l, nil
}

var errTargetReplaced = errors.New("the target no longer knows the link, as if it had been replaced; the next start makes a first copy")

// leave removes a link that has ended from the source, since this reader may have made its slot again meanwhile.
// forgotten says that the target has no record of it.
func (r *reader) leave(ctx context.Context, ended *state.Link, forgotten bool) error {
	d := state.Orient(ctx, r.spec)
	if !d.Saw(r.spec.To.Home()) {
		return state.ErrRestart // it may have been a failover
	}
	why := state.ErrDropped
	err := r.source.With(ctx, func(conn *pgx.Conn) error {
		entry, err := state.ReadRegistration(ctx, conn, ended.ID)
		if err != nil {
			return err
		}
		if forgotten && entry.Link != "" && !d.Turned { // a drop clears the source first
			why = errTargetReplaced
		}
		// A rejoin knows the old source by its identity, which goes with the last of Waybill's tables. It clears the rest itself.
		if rejoining, err := pg.Version(ctx, conn, state.HandoverTable); err != nil || d.Turned && rejoining == 0 {
			return err
		}
		return state.Unregister(ctx, conn, ended.ID)
	})
	return state.Refusal{Err: errors.Join(why, err)}
}

// recallParts leaves a source that is away to the session, which starts over if the link's parts are not the shard's.
func (r *reader) recallParts(ctx context.Context, l *state.Link) {
	if len(l.Ruled.Active()) == 0 {
		return
	}
	_ = r.source.Briefly(ctx, func(conn *pgx.Conn) error {
		entry, err := state.ReadRegistration(ctx, conn, l.ID)
		l.Ruled = entry.Recall(l.Ruled)
		return err
	})
}
