package link

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"waybill/internal/pg"
)

const (
	rejoinPoll = 500 * time.Millisecond

	// How often a node fences the tables that the reverse link has made since.
	refenceEvery = 5 * time.Second
)

var errTurned = errors.New("the link was reversed")

// runTurning runs a link's readers, and after each reversal those of its
// successor. This process's share is every reader whose position, counted round
// the Spec's source shards, passes mine.
func runTurning(ctx context.Context, spec Spec, mine func(shard int) bool) error {
	b := orient(ctx, spec)
	if err := b.refuseStaleFlags(); err != nil {
		return err
	}
	for {
		err := b.run(ctx, spec, func(shard int) bool { return mine(shard % len(spec.From.Shards)) })
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		next := orient(ctx, spec)
		if next.generation() <= b.generation() {
			return err
		}
		b = next
		from, to := b.titles()
		slog.Info("the link was reversed", "from", from, "to", to)
	}
}

func (b bearing) run(ctx context.Context, given Spec, mine func(shard int) bool) error {
	if err := b.awaitFollower(ctx); err != nil {
		return err
	}
	tasks, ctx := errgroup.WithContext(ctx)
	for shard := range b.From.Shards {
		if mine(shard) {
			tasks.Go(func() error {
				r := newReader(b.Spec, shard, false)
				r.linked.Store(b.last != nil)
				return r.run(ctx)
			})
		}
	}
	if b.last != nil {
		tasks.Go(func() error { return b.watch(ctx, given, mine(0)) })
	}
	return tasks.Wait()
}

// watch notices the next reversal even if this process has no reader to be told of it.
func (b bearing) watch(ctx context.Context, given Spec, refence bool) error {
	for pause := refenceEvery; ; {
		if err := pg.Sleep(ctx, pause); err != nil {
			return err
		}
		began := time.Now()
		if orient(ctx, given).generation() > b.generation() {
			return errTurned
		}
		if refence {
			if err := b.refence(ctx); err != nil && ctx.Err() == nil && !pg.Unavailable(err) {
				slog.Warn("cannot fence the old source's new tables", "error", err)
			}
		}
		pause = max(refenceEvery, upkeepShare*min(time.Since(began), time.Second))
	}
}

// refence extends a fence that is up to the tables that lack it.
func (b bearing) refence(ctx context.Context) error {
	if b.last == nil {
		return nil
	}
	return onEach(ctx, b.To, "fence new tables", func(conn *pgx.Conn) error {
		if raised, err := b.last.fence().Raised(ctx, conn); err != nil || !raised {
			return err
		}
		return b.last.fence().Install(ctx, conn)
	})
}

// awaitFollower waits for an old source to come back, and sets it to follow.
func (b bearing) awaitFollower(ctx context.Context) error {
	var reported string
	for {
		err := b.rejoin(ctx)
		if err == nil || errors.Is(err, errTurned) || errors.Is(err, errDropped) {
			return err
		}
		if err.Error() != reported && ctx.Err() == nil {
			reported = err.Error()
			slog.Warn("waiting for the old source to rejoin", "reason", reported)
		}
		if err := pg.Sleep(ctx, rejoinPoll); err != nil {
			return err
		}
	}
}

// rejoin does the old source's part of a handover, if that is still to do.
func (b bearing) rejoin(ctx context.Context) error {
	if b.last == nil || b.last.Joined {
		return nil
	}
	// Without this, a host that hangs would keep the lock from a command for as long as each try takes.
	if err := errors.Join(glance(ctx, b.To.Shards, func(context.Context, int, *pgx.Conn) error { return nil })...); err != nil {
		return err
	}
	return withHandoverLock(ctx, b.From, func(home *pgx.Conn) error {
		rows, err := readHandovers(ctx, home)
		if err != nil {
			return err
		}
		at := slices.IndexFunc(rows, func(h handover) bool { return h.Family == b.last.Family })
		switch {
		case at < 0:
			return errDropped
		case rows[at].Generation > b.generation():
			return errTurned
		case !rows[at].Finished && !rows[at].Planned:
			return b.unfinished()
		}
		b.last = &rows[at]
		if err := b.last.stopRetired(ctx, b); err != nil {
			return err
		}
		return b.join(ctx)
	})
}

// dropHandovers removes a family's fences and records, and those of its links that are not in use.
func (d *Dropped) dropHandovers(ctx context.Context, b bearing, family string, others ...string) error {
	// The leader goes last: its row is how the next drop finds the rest.
	for _, shard := range slices.Concat(b.To.Shards, b.From.Shards) {
		left := ""
		if b.last != nil {
			left = "its fence or the old link's slot may remain; " + b.dropAgain()
		}
		if err := d.visit(ctx, shard, left, func(conn *pgx.Conn) error { return forgetHandovers(ctx, conn, family, b.Spec, others) }); err != nil {
			return err
		}
	}
	return nil
}
