// Package link replicates one site to another. It has the commands that run,
// steer and end a link; its sub-packages do the work, and docs/architecture.md describes them.
//
// Invariant: every command works whether or not a node is running.
package link

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"waybill/internal/job"
	"waybill/internal/link/handover"
	"waybill/internal/link/reader"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// Spec is a link as its user describes it.
type Spec = state.Spec

// How often a node looks for another reversal, and fences the tables that the reverse link has made.
const refenceEvery = 5 * time.Second

// Run keeps a link going until ctx ends. It returns early only with an error that trying again cannot mend.
func Run(ctx context.Context, spec Spec) error {
	return runTurning(ctx, spec, func(int) bool { return true })
}

// RunReader is Run for one source shard, which is the unit that nodes share out.
// A node starts a failed job again, which would create a dropped link anew. So this waits until someone else does.
func RunReader(ctx context.Context, spec Spec, sourceShard string) error {
	i := spec.From.Index(sourceShard)
	if i < 0 {
		return fmt.Errorf("site %s has no shard %s", spec.From.Name, sourceShard)
	}
	for {
		err := runTurning(ctx, spec, func(shard int) bool { return shard%len(spec.From.Shards) == i })
		if !errors.Is(err, state.ErrDropped) {
			return err
		}
		slog.Warn("take the link out of the file, or this node will create it anew when it is restarted", "link", spec.Name, "reason", err)
		if err := awaitLink(ctx, spec); err != nil {
			return err
		}
	}
}

func awaitLink(ctx context.Context, spec Spec) error {
	for {
		if err := pg.Sleep(ctx, job.Promptly.Last); err != nil {
			return err
		}
		if l, err := state.FindCurrent(ctx, spec); err == nil && !l.Dropping {
			return nil
		}
	}
}

// runTurning runs a link's readers, and after each reversal those of its
// successor. This process's share is every reader whose position passes mine.
func runTurning(ctx context.Context, spec Spec, mine func(shard int) bool) error {
	d := state.Orient(ctx, spec)
	if d.Turned && d.Name == "" {
		return d.HandedOver()
	}
	for {
		next, err := reversalOf(ctx, spec, d, runOneWay(ctx, spec, d, mine))
		if err != nil {
			return err
		}
		d = next
		from, to := d.Titles()
		slog.Info("the link was reversed", "from", from, "to", to)
	}
}

// reversalOf finds the direction that has replaced d, or else returns the error with which d ended.
func reversalOf(ctx context.Context, given Spec, d state.Direction, ended error) (state.Direction, error) {
	// To a reader a reversal looks like a drop. Only the target's home, where it is decided, can tell them apart.
	for failures := 0; ; failures++ {
		next := state.Orient(ctx, given)
		switch {
		case ctx.Err() != nil:
			return d, context.Cause(ctx)
		case next.Generation() > d.Generation(), next.Restored:
			return next, nil
		case !isOver(ended) || next.Saw(d.To.Home()):
			return d, ended
		}
		if err := pg.Sleep(ctx, pg.Backoff(failures, job.Promptly.First, job.Promptly.Last)); err != nil {
			return d, err
		}
	}
}

func isOver(err error) bool {
	return errors.Is(err, handover.ErrTurned) || errors.Is(err, state.ErrDropped)
}

func runOneWay(ctx context.Context, given Spec, d state.Direction, mine func(shard int) bool) error {
	err := job.Run(ctx, job.Promptly, func(ctx context.Context) error { return handover.Rejoin(ctx, d) }, func(f job.Failure) error {
		if isOver(f.Err) {
			return f.Err
		}
		if f.New {
			slog.Warn("waiting for the old source to rejoin", "reason", f.Err.Error())
		}
		return nil
	})
	if err != nil {
		return err
	}
	if d.Ended() {
		slog.Info("a one-way switchover has ended the link, so there is nothing left to run", "link", d.Name)
		<-ctx.Done()
		return nil
	}
	tasks, ctx := task.WithContext(ctx)
	for shard := range d.From.Shards {
		if mine(shard) {
			tasks.Go(func() error { return reader.Run(ctx, d.Spec, shard, d.Last != nil) })
		}
	}
	if d.Last != nil {
		tasks.Go(func() error { return watchDirection(ctx, given, d, mine(0)) })
	}
	return tasks.Wait()
}

// watchDirection notices the next reversal even if this process has no reader to be told of it.
func watchDirection(ctx context.Context, given Spec, d state.Direction, refence bool) error {
	for pause := refenceEvery; ; {
		if err := pg.Sleep(ctx, pause); err != nil {
			return err
		}
		began := time.Now()
		if now := state.Orient(ctx, given); now.Generation() > d.Generation() || now.Restored {
			return handover.ErrTurned
		}
		if refence {
			if err := handover.Refence(ctx, d); err != nil && ctx.Err() == nil && !pg.Unavailable(err) {
				slog.Warn("cannot fence the old source's new tables", "error", err)
			}
		}
		pause = max(refenceEvery, 20*min(time.Since(began), time.Second)) // at most a twentieth of the time
	}
}
