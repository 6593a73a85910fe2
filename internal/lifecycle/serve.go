package lifecycle

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

const (
	firstRetry = 30 * time.Second
	lastRetry  = 30 * time.Minute
)

// Serve runs a group on its schedule until ctx ends. It makes up a run that was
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
		<-ctx.Done()
		return context.Cause(ctx)
	}
	due := schedule.Next(time.Now())
	if last := lastReport(ctx, spec); last != nil && len(last.Errors) > 0 {
		due = time.Now()
	} else if last != nil {
		due = earlier(due, schedule.Next(last.GeneratedAt))
	}
	for failures := 0; ; {
		if err := pg.Sleep(ctx, time.Until(due)); err != nil {
			return err
		}
		report := Run(ctx, spec)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		report.log(spec.Name)
		if due = schedule.Next(time.Now()); len(report.Errors) == 0 {
			failures = 0
			continue
		}
		due = earlier(due, time.Now().Add(pg.Backoff(failures, firstRetry, lastRetry)))
		failures++
	}
}

// lastReport is nil if the group has never run, or if that cannot be told now.
func lastReport(ctx context.Context, spec Spec) (last *Report) {
	err := spec.Stages[0].Site.Home().With(ctx, func(conn *pgx.Conn) (err error) {
		last, err = storedReport(ctx, conn, spec.Name)
		return err
	})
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
