package reshard

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/pg"
	"waybill/internal/reference"
	"waybill/internal/sequence"
	"waybill/internal/site"
	"waybill/internal/task"
)

const (
	// A chore is done this often, or less if that would take more than a tenth of the time, up to a limit.
	choreEvery = time.Second
	choreShare = 10
	longestNap = 5 * time.Second

	// abortGrace is how long a move that was killed before its fence is left for its user to abort.
	abortGrace = 15 * time.Second

	// recompareEvery is how long a copy of the reference tables is trusted while the home's rows stay the same.
	recompareEvery = time.Minute
)

// Tend is a node's care of a sharded site, until ctx ends. Each chore runs by itself, so a shard that is down holds up no other's.
func Tend(ctx context.Context, s site.Site) error {
	chores := []func(context.Context) error{s.Depose, func(ctx context.Context) error { return finishMoves(ctx, s) }}
	if s.IDs == site.Interleave || len(s.Reference) > 0 {
		chores = append(chores, func(ctx context.Context) error { return keepSetUp(ctx, s) })
	}
	for _, shard := range s.Shards[1:] {
		if len(s.Reference) > 0 {
			chores = append(chores, (&referenceCopy{site: s, shard: shard}).follow)
		}
	}
	tasks, ctx := task.WithContext(ctx)
	for _, chore := range chores {
		tasks.Go(func() error { return repeat(ctx, s, chore) })
	}
	return tasks.Wait()
}

func repeat(ctx context.Context, s site.Site, chore func(context.Context) error) error {
	policy := job.Policy{First: choreEvery, Last: 10 * time.Second, Settled: time.Minute}
	for {
		var began time.Time
		err := job.Run(ctx, policy, func(ctx context.Context) error {
			began = time.Now()
			return chore(ctx)
		}, func(f job.Failure) error {
			if f.New {
				slog.Warn("waiting", "site", s.Name, "reason", f.Err.Error())
			}
			return nil
		})
		if err != nil {
			return err
		}
		if err := pg.Sleep(ctx, min(max(choreEvery, choreShare*time.Since(began)), longestNap)); err != nil {
			return err
		}
	}
}

// keepSetUp extends what range setup does to the tables and sequences that a migration has made since.
func keepSetUp(ctx context.Context, s site.Site) error {
	if fed, err := isFed(ctx, s); err != nil || fed {
		return err
	}
	m, err := Prepare(ctx, s, s.Home())
	if _, empty := errors.AsType[*pg.NoTableError](err); empty {
		return nil
	}
	if err != nil {
		return err
	}
	failures := task.Each(s.Shards, func(_ int, shard pg.Endpoint) error {
		if err := s.FenceShard(ctx, shard); !errors.Is(err, site.ErrNoMap) || ownsRange(m, shard.Name) {
			return err
		}
		return nil
	})
	return errors.Join(errors.Join(failures...), sequence.Interleave(ctx, s))
}

func ownsRange(m *site.Map, shard string) bool {
	for _, p := range m.Placements() {
		if len(p.Owned(shard)) > 0 {
			return true
		}
	}
	return false
}

// referenceCopy is one shard's copy of the reference tables.
type referenceCopy struct {
	site  site.Site
	shard pg.Endpoint

	stamp string // the home's, before the last refresh
	at    time.Time
}

func (c *referenceCopy) follow(ctx context.Context) error {
	m, err := c.site.Load(ctx)
	if errors.Is(err, site.ErrNoMap) || err == nil && !ownsRange(m, c.shard.Name) {
		return nil // a move brings it up to date first
	}
	if err != nil {
		return err
	}
	tables, lacking, err := referenceTables(ctx, c.site, c.shard)
	if err != nil || len(tables.Roots) == 0 {
		c.stamp = ""
		return cmp.Or(err, lacking)
	}
	return cmp.Or(c.refresh(ctx, tables), lacking)
}

func (c *referenceCopy) refresh(ctx context.Context, tables reference.Tables) error {
	stamp, err := tables.Stamp(ctx)
	if err != nil || stamp == c.stamp && time.Since(c.at) < recompareEvery {
		return err
	}
	if err := c.site.RequireTogether(ctx, tables.Home, c.shard); err != nil {
		return err
	}
	// A difference that no change on the home explains may be the only copy of something.
	var saveIn string
	if c.stamp == "" || stamp == c.stamp {
		saveIn = c.site.DataDir
	}
	if err := tables.Refresh(ctx, c.shard, saveIn); err != nil {
		return err
	}
	c.stamp, c.at = stamp, time.Now()
	return nil
}

// finishMoves takes up the moves that no process is running.
func finishMoves(ctx context.Context, s site.Site) error {
	current, err := s.Load(ctx)
	if errors.Is(err, site.ErrNoMap) {
		return nil
	}
	if err != nil {
		return err
	}
	var failures []error
	for _, p := range current.Placements() {
		for _, r := range p.Ranges {
			if r.Move != nil {
				failures = append(failures, finishMove(ctx, s, p, r))
			}
		}
	}
	return errors.Join(failures...)
}

func finishMove(ctx context.Context, s site.Site, p *site.Placed, r site.Range) error {
	m, err := newMover(s, p, r, r.Move.From, r.Move.To)
	if err != nil {
		return err
	}
	var last job.Status
	err = m.from.Briefly(ctx, func(conn *pgx.Conn) (err error) {
		last, err = m.owner.job.Status(ctx, conn)
		return err
	})
	// A move that failed or was interrupted before its fence harms nobody, and is its user's to resume or abort.
	killed := last.Owner != "" && last.State != job.Stopped && last.Age > abortGrace.Seconds()
	if err != nil || last.Alive() || last.Owned && last.Owner == "" || r.Move.Phase == site.Copying && !killed {
		return err
	}
	slog.Info("finishing a move that was cut short", "range", m.String(), "to", r.Move.To)
	m.owner.name = nodeOwner
	_, err = m.complete(ctx)
	if errors.Is(err, errOvertaken) {
		return nil
	}
	return err
}
