package lifecycle

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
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

// glimpse is what a member of pg_monitor may see of a group.
type glimpse struct {
	LastRun *time.Time `json:"last_run"`
	Summary Summary    `json:"summary"`
	Errors  int        `json:"errors"`
	Files   []fileMark `json:"files"`
}

// fileMark is a file of the catalog, without its name.
type fileMark struct {
	archivePlace
	Archived, Damaged bool
	Digest            string // of its key
	Bytes             int64
}

func (s *session) glimpse(ctx context.Context) (seen glimpse, err error) {
	if err := s.home().control.QueryRow(ctx, "SELECT waybill.monitor_group($1)", s.Name).Scan(&seen); err != nil {
		return seen, fmt.Errorf("read the group as a member of pg_monitor: %w", err)
	}
	return seen, nil
}

// faultyMarks lists the files that are damaged, or that their store does not have whole.
func (s *session) faultyMarks(ctx context.Context, files []fileMark) ([]fileMark, error) {
	if len(files) == 0 {
		return nil, nil
	}
	ctx, cancel := shareOfTime(ctx)
	defer cancel()
	sizes, listed := map[string]int64{}, map[archivePlace]bool{}
	for _, f := range files {
		if listed[f.archivePlace] {
			continue
		}
		listed[f.archivePlace] = true
		stored, err := s.listBeside(ctx, f)
		if err != nil {
			return nil, err
		}
		for _, found := range stored {
			sizes[fmt.Sprintf("%x", sha256.Sum256([]byte(found.Key)))] = found.Bytes
		}
	}
	faulty := slices.DeleteFunc(files, func(f fileMark) bool { return !f.Damaged && sizes[f.Digest] == f.Bytes })
	if len(faulty) == 0 {
		return nil, nil
	}
	again, err := s.glimpse(ctx) // a run may have replaced them just now
	still := map[fileMark]bool{}
	for _, f := range again.Files {
		still[f] = true
	}
	return slices.DeleteFunc(faulty, func(f fileMark) bool { return !still[f] }), err
}

// listBeside lists the shelf that should have a file.
func (s *session) listBeside(ctx context.Context, f fileMark) (files []file, err error) {
	var on shelf
	if last := s.stages[len(s.stages)-1]; f.Archived {
		on, err = s.archiveAt(ctx, f.archivePlace)
	} else if last.Cold() {
		err = s.connect(ctx, last)
		on = last.shelf()
	}
	if err != nil || on.store == nil {
		return nil, err
	}
	return on.list(ctx, s.Name)
}

// describeToMonitor lists no segments, and names no file.
func (s *session) describeToMonitor(ctx context.Context, status *Status) error {
	seen, err := s.glimpse(ctx)
	if err != nil {
		return err
	}
	status.Hidden, status.LastRun = true, seen.LastRun
	status.SeriesGapRows, status.SegmentsRetained = seen.Summary.SeriesGapRows, seen.Summary.SegmentsRetained
	for range seen.Errors {
		status.Errors = append(status.Errors, "an error that this role may not see")
	}
	faulty, err := s.faultyMarks(ctx, seen.Files)
	if err != nil {
		status.Faults = append(status.Faults, "the files cannot be listed: "+err.Error())
	}
	for range faulty {
		status.Faults = append(status.Faults, "a file that this role may not see is missing or damaged")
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
