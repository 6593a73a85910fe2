package link

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

const (
	standByPoll = 500 * time.Millisecond
	retryLimit  = 3 * time.Second

	// A command that runs a reader for itself waits this long for a server to come back.
	commandPatience = 30 * time.Second
)

var (
	errOwned   = errors.New("another node owns this reader")
	errPaused  = errors.New("the link is paused")
	errRestart = errors.New("starting again from the stored position")
	errDropped = errors.New("the link was dropped")
)

// refusal is an error that trying again cannot mend.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// Run keeps a link going until ctx ends. It returns early only with an error
// that trying again cannot mend.
func Run(ctx context.Context, spec Spec) error {
	return runTurning(ctx, spec, func(int) bool { return true })
}

// RunReader is Run for one source shard, which is the unit that nodes share out.
func RunReader(ctx context.Context, spec Spec, sourceShard string) error {
	i := slices.IndexFunc(spec.From.Shards, func(shard pg.Endpoint) bool { return shard.Name == sourceShard })
	if i < 0 {
		return fmt.Errorf("site %s has no shard %s", spec.From.Name, sourceShard)
	}
	return runTurning(ctx, spec, func(shard int) bool { return shard == i })
}

func runReaders(ctx context.Context, spec Spec, forCommand bool) error {
	readers, ctx := errgroup.WithContext(ctx)
	for i := range spec.From.Shards {
		readers.Go(func() error { return newReader(spec, i, forCommand).run(ctx) })
	}
	return readers.Wait()
}

// reader consumes one source shard's slot, in one session after another.
type reader struct {
	spec   Spec
	shard  int
	source pg.Endpoint
	log    *slog.Logger

	// forCommand is set when the reader runs only to answer a command. It then
	// fails where a node would keep trying, and verifies nothing unasked.
	forCommand bool

	throttle   *rate.Limiter // nil if unlimited
	textOnly   atomic.Bool   // a type with no safe binary form has turned up
	linked     atomic.Bool   // the link is known to exist, so an outage is not a mistyped address
	standingBy atomic.Bool   // another node owns the reader
	started    time.Time     // when a session last reached both sides

	// overlapped is the source as of the last overlap. No later feed tries one on a transaction that had ended by then.
	overlapped atomic.Pointer[change.Snapshot]

	weighed atomic.Pointer[weighing]
	link    atomic.Pointer[link]
	session atomic.Pointer[session]
}

func newReader(spec Spec, shard int, forCommand bool) *reader {
	r := &reader{spec: spec, shard: shard, source: spec.From.Shards[shard], forCommand: forCommand}
	if r.log = slog.With("from", r.source.Name); spec.Name != "" {
		r.log = slog.With("link", spec.Name, "from", r.source.Name)
	}
	if spec.MaxRowsPerSecond > 0 {
		share := max(1, spec.MaxRowsPerSecond/int64(len(spec.From.Shards)))
		r.throttle = rate.NewLimiter(rate.Limit(share), int(max(1, share/10)))
	}
	return r
}

func (r *reader) run(ctx context.Context) error {
	tasks, ctx := errgroup.WithContext(ctx)
	guard := &budgetGuard{reader: r}
	tasks.Go(func() error { return guard.run(ctx) })
	tasks.Go(func() error { return r.retry(ctx) })
	return tasks.Wait()
}

func (r *reader) retry(ctx context.Context) error {
	var reported string
	failingSince := time.Now()
	for attempt := 0; ; attempt++ {
		began := time.Now()
		err := r.attempt(ctx)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		r.standingBy.Store(errors.Is(err, errOwned))
		// An attempt that only waited for a server to answer is no progress, however long it took.
		if time.Since(began) > 2*retryLimit && (r.started.After(began) || !pg.Unavailable(err)) {
			attempt, failingSince, reported = 0, time.Now(), ""
		}
		if r.givesUp(ctx, err, time.Since(failingSince)) {
			return err
		}
		pause := pg.Backoff(attempt, 20*time.Millisecond, retryLimit)
		level := slog.LevelWarn
		switch {
		case errors.Is(err, errOwned), errors.Is(err, errPaused):
			attempt, failingSince, pause, level = 0, time.Now(), standByPoll, slog.LevelInfo
		case passing(err):
			level = slog.LevelDebug
		}
		if err.Error() != reported {
			reported = err.Error()
			r.log.Log(ctx, level, "waiting", "reason", reported)
		}
		if err := pg.Sleep(ctx, pause); err != nil {
			return err
		}
	}
}

// passing reports an error that is part of normal work: the next session knows better.
func passing(err error) bool {
	code := pg.Code(err)
	return errors.Is(err, errRestart) || errors.Is(err, reconcile.ErrRewritten) || errors.Is(err, schema.ErrChanged) ||
		errors.Is(err, capture.ErrTakenBack) || errors.Is(err, capture.ErrNeedsText) || errors.Is(err, capture.ErrPublicationGone) ||
		errors.Is(err, capture.ErrSlotGone) || code == notOwner || pg.Locked(err) || code == pg.ObjectInUse
}

func (r *reader) givesUp(ctx context.Context, err error, failingFor time.Duration) bool {
	if _, refused := errors.AsType[refusal](err); refused {
		return true
	}
	switch {
	case errors.Is(err, errOwned), errors.Is(err, errPaused):
		return false
	case r.forCommand:
		return failingFor > commandPatience || !passing(err) && (r.started.IsZero() || !pg.Unavailable(err))
	}
	return !r.linked.Load() && !r.isRegistered(ctx)
}

func (r *reader) attempt(ctx context.Context) error {
	l, err := r.locate(ctx)
	if err != nil {
		return err
	}
	if l.Paused {
		return errPaused
	}
	err = newSession(r, l).run(ctx)
	if errors.Is(err, capture.ErrNeedsText) {
		r.textOnly.Store(true)
	}
	return err
}

// locate finds the link, and creates it unless this reader has seen it before.
func (r *reader) locate(ctx context.Context) (*link, error) {
	known, look := r.link.Load(), find
	if known == nil {
		look = findOrCreate
	}
	l, err := look(ctx, r.spec)
	switch {
	case known != nil && (errors.Is(err, errNoLink) || err == nil && (l.Dropping || l.ID != known.ID)):
		// This reader may have made its slot again while the link was being dropped.
		return nil, refusal{errors.Join(errDropped, releaseSource(ctx, r.source, known.ID))}
	case err != nil:
		return nil, err
	case l.Dropping:
		return nil, refusal{&pg.UserError{What: "the link is partly dropped", Next: "run " + r.spec.Command("drop") + " again"}}
	}
	r.link.Store(l)
	r.linked.Store(true)
	return l, nil
}

// admit waits until max_rows_per_second allows this many rows.
func (r *reader) admit(ctx context.Context, rows int) error {
	for r.throttle != nil && rows > 0 {
		n := min(rows, r.throttle.Burst())
		if err := r.throttle.WaitN(ctx, n); err != nil {
			return err
		}
		rows -= n
	}
	return nil
}
