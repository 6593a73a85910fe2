package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"waybill/internal/blob"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/task"
)

const footerReaders = 8

// inventory compares a shelf with the catalog, and returns the files that should be there. A
// session that may write enters those which the catalog lacks, and ends a rewriting that was cut short.
func (s *session) inventory(ctx context.Context, on shelf) ([]file, error) {
	known, found, err := s.compare(ctx, on)
	if err != nil {
		return nil, err
	}
	open, err := s.openIDs(ctx)
	if err != nil {
		return nil, err
	}
	found = slices.DeleteFunc(found, func(f file) bool {
		_, unproven := open[f.ID]
		return unproven
	})
	if found, err = s.describeAll(ctx, on, known, found); err != nil {
		return nil, err
	}
	files, leftOver := sortOut(known, found)
	for i, f := range files {
		files[i].arriving = open[f.ID]
		if !s.readOnly && !f.vague && slices.ContainsFunc(found, f.same) {
			err = cmp.Or(err, s.record(ctx, on, f))
		}
	}
	for i := 0; i < len(leftOver) && err == nil && !s.readOnly; i++ {
		err = s.deleteFile(ctx, on, leftOver[i].Key)
	}
	return files, err
}

func (f file) same(other file) bool { return f.Key == other.Key }

// compare returns the catalog's files, with what the store says of them, and the store's other files.
func (s *session) compare(ctx context.Context, on shelf) (known, found []file, err error) {
	if known, err = s.catalogued(ctx, on); err != nil {
		return nil, nil, err
	}
	listed, err := on.list(ctx, s.Name)
	if err != nil {
		return nil, nil, err
	}
	stored := byKey(listed)
	for i, f := range known {
		now, exists := stored[f.Key]
		known[i].missing, known[i].modified = !exists, now.modified
		if exists && now.Bytes != f.Bytes {
			known[i].Damage = fmt.Sprintf("it has %d bytes, and had %d", now.Bytes, f.Bytes)
		}
		delete(stored, f.Key)
	}
	if s.readOnly && slices.ContainsFunc(known, file.faulty) { // a run may have replaced them just now
		again, err := s.catalogued(ctx, on)
		if err != nil {
			return nil, nil, err
		}
		still := byKey(again)
		known = slices.DeleteFunc(known, func(f file) bool { return still[f.Key].Bytes != f.Bytes })
	}
	if on.former { // its other files may be copies of the present archive's
		return known, nil, nil
	}
	return known, slices.Collect(maps.Values(stored)), nil
}

func byKey(files []file) map[string]file {
	keyed := make(map[string]file, len(files))
	for _, f := range files {
		keyed[f.Key] = f
	}
	return keyed
}

// openIDs has the open parts of the stages that are connected, and says of each whether it is still attached.
func (s *session) openIDs(ctx context.Context) (map[int64]bool, error) {
	ids := map[int64]bool{}
	for _, st := range s.stages {
		for _, sh := range st.shards {
			open, err := sh.openParts(ctx, s.Name)
			if err != nil {
				return nil, err
			}
			for _, o := range open {
				ids[o.ID] = !o.Detached
			}
		}
	}
	return ids, nil
}

// describeAll reads what the catalog does not know.
func (s *session) describeAll(ctx context.Context, on shelf, known, found []file) ([]file, error) {
	readers, reading := task.WithContext(ctx)
	readers.SetLimit(footerReaders)
	for i := range found {
		f := &found[i]
		if f.vague = on.archived() && s.readOnly; f.vague { // too slow for a status
			continue
		}
		readers.Go(func() error {
			err := on.describe(reading, f)
			f.vague, f.missing = err != nil, errors.Is(err, blob.ErrNotFound)
			if err == nil || f.missing || errors.Is(err, blob.ErrArchived) {
				return nil
			}
			return on.blame(reading, f, err)
		})
	}
	if err := readers.Wait(); err != nil {
		return nil, err
	}
	found = slices.DeleteFunc(found, func(f file) bool { return f.missing }) // it vanished after the listing
	if !slices.ContainsFunc(found, func(f file) bool { return f.vague }) {
		return found, nil
	}
	longest, err := s.longestColdSegment(ctx, slices.Concat(known, found))
	for i, f := range found {
		if f.vague && on.archived() {
			found[i].Starts, found[i].Ends = segment.Always.Seconds()
		} else if f.vague {
			found[i].Starts, found[i].Ends = s.windowByName(on.stage, f.Segment, longest).Seconds()
		}
	}
	return found, err
}

// sortOut gives each row one file. A rewriting deletes its sources only once it is proven and
// in the catalog. So a new file whose sources are all there is unproven, and any other has replaced them.
func sortOut(known, found []file) (files, leftOver []file) {
	type name struct {
		folder string
		id     int64
	}
	present, replaced := map[name]bool{}, map[name]bool{}
	for _, f := range slices.Concat(known, found) {
		present[name{f.folder(), f.ID}] = !f.missing
	}
	files = slices.Clone(known)
	for _, f := range found {
		if len(f.replaces) > 0 && !slices.ContainsFunc(f.replaces, func(id int64) bool { return !present[name{f.folder(), id}] }) {
			leftOver = append(leftOver, f)
		} else {
			files = append(files, f)
		}
	}
	for _, f := range files {
		for _, id := range f.Ancestors {
			replaced[name{f.folder(), id}] = !f.faulty()
		}
	}
	files = slices.DeleteFunc(files, func(f file) bool {
		needless, isReplaced := replaced[name{f.folder(), f.ID}] // it stays in the store if its successor is in doubt
		if needless {
			leftOver = append(leftOver, f)
		}
		return isReplaced
	})
	slices.SortFunc(files, func(a, b file) int { return strings.Compare(a.Key, b.Key) })
	return files, leftOver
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
func (s *session) longestColdSegment(ctx context.Context, files []file) (time.Duration, error) {
	var seconds int64
	if s.home().installed {
		err := s.home().control.QueryRow(ctx, `SELECT coalesce(max((to_jsonb(g) -> 'longest_cold_segment')::int8), 0)
			FROM waybill.lifecycle_groups g WHERE name = $1`, s.Name).Scan(&seconds) // status does not migrate
		if err != nil {
			return 0, err
		}
	}
	longest := time.Duration(seconds) * time.Second
	for _, f := range files {
		if w := f.window(); !f.vague && w.From.After(segment.Min) && w.To.Before(segment.Max) {
			longest = max(longest, w.To.Sub(w.From).Round(time.Minute)-time.Hour) // less a change of the clocks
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

// grouped sorts files by a name of theirs, and gathers those that share it.
func grouped(files []file, name func(file) string) [][]file {
	named := map[string][]file{}
	for _, f := range files {
		named[name(f)] = append(named[name(f)], f)
	}
	var groups [][]file
	for _, name := range slices.Sorted(maps.Keys(named)) {
		groups = append(groups, named[name])
	}
	return groups
}
