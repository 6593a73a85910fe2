package lifecycle

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"waybill/internal/blob"
	"waybill/internal/lifecycle/cold"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// coldFile is a file of the cold stage, and what its footer says.
// Of a file that the store has archived, only the window is known, and that may be too long.
type coldFile struct {
	cold.Entry
	table  pg.Name
	window segment.Window
	rows   int64
}

const footerReaders = 8

func (s *session) coldFiles(ctx context.Context, st *stage) ([]coldFile, error) {
	entries, err := cold.List(ctx, st.store, s.Name)
	if err != nil {
		return nil, err
	}
	files := make([]coldFile, len(entries))
	archived := make([]bool, len(entries))
	readers, reading := task.WithContext(ctx)
	readers.SetLimit(footerReaders)
	for i, entry := range entries {
		readers.Go(func() error {
			err := cold.With(reading, st.store, entry.Key, func(f *cold.File) error {
				files[i] = coldFile{Entry: entry, table: f.Table, window: f.Window(), rows: f.Rows}
				return nil
			})
			archived[i] = errors.Is(err, blob.ErrArchived)
			if archived[i] || errors.Is(err, blob.ErrNotFound) {
				return nil
			}
			return err
		})
	}
	err = readers.Wait()
	if err == nil && slices.Contains(archived, true) {
		var longest time.Duration
		longest, err = s.longestColdSegment(ctx, files)
		for i, entry := range entries {
			if archived[i] && err == nil {
				files[i] = coldFile{Entry: entry, window: s.windowByName(st, entry.Segment, longest)}
			}
		}
	}
	return slices.DeleteFunc(files, func(f coldFile) bool { return f.Key == "" }), err // it vanished after the listing
}

// coldSegmentSeconds is 0 for a group without a cold stage.
func (s Spec) coldSegmentSeconds() int64 {
	last := s.Stages[len(s.Stages)-1]
	if !last.Cold() {
		return 0
	}
	return int64(last.Segment.Longest() / time.Second)
}

// longestColdSegment goes by the group's record, and for the time before that by the files that can be read.
func (s *session) longestColdSegment(ctx context.Context, readable []coldFile) (time.Duration, error) {
	var seconds int64
	if s.home().installed {
		err := s.home().control.QueryRow(ctx, `SELECT coalesce(max((to_jsonb(g) -> 'longest_cold_segment')::int8), 0)
			FROM waybill.lifecycle_groups g WHERE name = $1`, s.Name).Scan(&seconds) // status does not migrate
		if err != nil {
			return 0, err
		}
	}
	longest := time.Duration(seconds) * time.Second
	for _, f := range readable {
		if f.window.From.After(segment.Min) && f.window.To.Before(segment.Max) {
			longest = max(longest, f.window.To.Sub(f.window.From).Round(time.Minute)-time.Hour) // less a change of the clocks
		}
	}
	return longest, nil
}

// windowByName covers all that a file may hold. Its name has the start, but the segments may since have been shortened.
func (s *session) windowByName(st *stage, name string, longest time.Duration) segment.Window {
	axis := segment.Axis{Kind: segment.Timestamp, Zone: s.zone()}
	start, err := segment.ParseName(name)
	if err != nil {
		return segment.Always
	}
	points := axis.Grid(st.Segment).Cell(start)
	if longest > st.Segment.Longest() || !points.From.Equal(start) {
		points = segment.Window{From: start, To: start.Add(max(longest, st.Segment.Longest()) + time.Hour)}
	}
	return axis.Moments(points)
}

// bySegment groups files, oldest segment first.
func bySegment(files []coldFile) [][]coldFile {
	named := map[string][]coldFile{}
	for _, f := range files {
		named[f.Segment] = append(named[f.Segment], f)
	}
	var segments [][]coldFile
	for _, name := range slices.Sorted(maps.Keys(named)) {
		segments = append(segments, named[name])
	}
	return segments
}
