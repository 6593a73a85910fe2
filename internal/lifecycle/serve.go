package lifecycle

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"waybill/internal/job"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// errNextRun ends the retries of a run when the schedule's next one comes sooner.
var errNextRun = errors.New("the next run is due")

// Serve runs a group on its schedule, and checks its files, until ctx ends. It makes up a run that was
// missed while no node was up, and retries one that failed. It never returns nil.
func Serve(ctx context.Context, spec Spec) error {
	if err := spec.Validate(); err != nil {
		return err
	}
	schedule, err := spec.schedule()
	if err != nil {
		return err
	}
	if schedule == nil {
		return patrol(ctx, spec)
	}
	stopPatrol := task.Background(ctx, func(ctx context.Context) { _ = patrol(ctx, spec) }) // it ends only with ctx
	defer stopPatrol()
	due := schedule.Next(time.Now())
	if last := lastReport(ctx, spec); last != nil && len(last.Errors) > 0 {
		due = time.Now()
	} else if last != nil {
		due = earlier(due, schedule.Next(last.GeneratedAt))
	}
	run := func(ctx context.Context) error {
		report := Run(ctx, spec)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		report.log(spec.Name)
		due = schedule.Next(time.Now())
		if len(report.Errors) > 0 {
			return errors.New(report.Errors[0])
		}
		return nil
	}
	failed := func(f job.Failure) error {
		if task.OnlyPanic(f.Err) != nil {
			return f.Err
		}
		if time.Until(due) < f.Pause {
			return errNextRun
		}
		return nil
	}
	for {
		if err := pg.Sleep(ctx, time.Until(due)); err != nil {
			return err
		}
		if err := job.Run(ctx, job.Seldom, run, failed); err != nil && !errors.Is(err, errNextRun) {
			return err
		}
	}
}

// lastReport is nil if the group has never run, or if that cannot be told now.
func lastReport(ctx context.Context, spec Spec) (last *Report) {
	s := newSession(spec, true)
	defer s.close(ctx)
	err := s.connectHome(ctx)
	if err == nil {
		last, err = storedReport(ctx, s.home().control, spec.Name)
	}
	if err != nil {
		slog.Warn("cannot tell when the group last ran", "group", spec.Name, "cause", err)
	}
	return last
}

func (r *Report) log(group string) {
	for _, failure := range r.Errors {
		slog.Error("a lifecycle run failed", "cause", failure)
	}
	if len(r.Segments) > 0 {
		slog.Info("finished a lifecycle run", "group", group, "rows_moved", r.Summary.RowsMoved,
			"segments_deleted", r.Summary.SegmentsDeleted, "segments_retained", r.Summary.SegmentsRetained)
	}
}
