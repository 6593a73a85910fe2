package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/task"
)

// onlyMonitors reports a role that may not read the group's tables, since those can quote users' rows.
func (s *session) onlyMonitors(ctx context.Context) bool {
	if len(s.stages[0].shards) == 0 || !s.home().installed {
		return false
	}
	var mayRead bool
	err := s.home().control.QueryRow(ctx, "SELECT has_table_privilege('waybill.lifecycle_groups', 'SELECT')").Scan(&mayRead)
	return err == nil && !mayRead // the next statement meets the error too
}

// describeToMonitor lists no segments, and knows of the files only what the last run found.
func (s *session) describeToMonitor(ctx context.Context, status *Status) error {
	var seen struct {
		LastRun *time.Time `json:"last_run"`
		Summary Summary    `json:"summary"`
		Errors  int        `json:"errors"`
		Damaged int        `json:"damaged"`
	}
	if err := s.home().control.QueryRow(ctx, "SELECT waybill.monitor_group($1)", s.Name).Scan(&seen); err != nil {
		return fmt.Errorf("read the group as a member of pg_monitor: %w", err)
	}
	status.Hidden, status.LastRun = true, seen.LastRun
	status.SeriesGapRows, status.SegmentsRetained = seen.Summary.SeriesGapRows, seen.Summary.SegmentsRetained
	for range seen.Errors {
		status.Errors = append(status.Errors, "an error that this role may not see")
	}
	for range seen.Damaged {
		status.Faults = append(status.Faults, "a file that this role may not see is damaged")
	}
	for _, st := range s.stages {
		shown := st.describe()
		err := errors.Join(s.findWriter(ctx, st), errors.Join(task.Each(st.Site.Shards, func(_ int, shard pg.Endpoint) error {
			return shard.Briefly(ctx, func(conn *pgx.Conn) error { return conn.Ping(ctx) })
		})...))
		if err != nil {
			shown.Error = err.Error()
		}
		shown.Location = cmp.Or(st.Store, st.Site.Name)
		status.Stages = append(status.Stages, shown)
	}
	return s.describeSchedule(ctx, status)
}
