package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// GetStatus describes a group, and changes nothing. It fails only if the first
// stage cannot be read; any other stage carries its own error.
func GetStatus(ctx context.Context, spec Spec) (Status, error) {
	status := Status{
		Name: spec.Name, Catalog: spec.Catalog, Schedule: spec.Schedule,
		Errors: []string{}, Faults: []string{}, Orphans: map[string]int64{}, Stages: []StageStatus{}, Holds: []Hold{},
	}
	s := newSession(spec, true)
	defer s.close(ctx)
	err := s.connect(ctx, s.stages[0])
	if !pg.Unavailable(err) && s.onlyMonitors(ctx) {
		err = s.describeToMonitor(ctx, &status)
	} else if err == nil {
		err = s.describe(ctx, &status)
	}
	if err != nil {
		status.Error = err.Error()
	}
	ranWell := status.LastRun != nil && !status.Overdue && len(status.Errors) == 0
	status.Healthy = err == nil && ranWell && len(status.Faults) == 0 && !status.StageUnread()
	return status, err
}

// stagePatience bounds the wait for a later stage to answer, so that one that hangs cannot hide the rest.
const stagePatience = 10 * time.Second

// shareOfTime gives a store half of the time that the caller has left, so that one that hangs leaves some for the rest.
func shareOfTime(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, bounded := ctx.Deadline(); bounded {
		return context.WithTimeout(ctx, time.Until(deadline)/2)
	}
	return context.WithCancel(ctx)
}

// overdueAfter is how long past its time a scheduled run may be, before the group is not healthy.
const overdueAfter = time.Hour

func (s *session) describe(ctx context.Context, status *Status) error {
	if err := s.describeRuns(ctx, status); err != nil {
		return err
	}
	for _, st := range s.stages {
		shown := st.describe()
		view := stageView{session: s, stage: st, status: status, segments: map[string]*SegmentStatus{}, dropped: map[string]bool{}}
		if err := view.read(ctx); err != nil {
			shown.Error = err.Error()
		}
		shown.Location, shown.Segments = cmp.Or(st.Store, st.Site.Name), view.list()
		status.Stages = append(status.Stages, shown)
	}
	status.Faults = append(status.Faults, s.archiveFaults(ctx)...)
	return nil
}

func (st *stage) describe() StageStatus {
	shown := StageStatus{Name: st.Name, Cold: st.Cold(), Segment: st.Segment.String()}
	if !st.keepsForEver() {
		shown.TTL = segment.Length{Months: st.TTLMonths, Span: st.TTL}.String()
	}
	return shown
}

func (s *session) archiveFaults(ctx context.Context) (faults []string) {
	ctx, cancel := shareOfTime(ctx)
	defer cancel()
	archives, err := s.archives(ctx)
	for i := 0; i < len(archives) && err == nil; i++ {
		var files []file
		files, _, err = s.compare(ctx, archives[i])
		for _, f := range files {
			if f.faulty() {
				faults = append(faults, archives[i].fault(f))
			}
		}
	}
	if err != nil {
		faults = append(faults, "the archive cannot be read: "+err.Error())
	}
	return faults
}

func storedReport(ctx context.Context, q pg.Querier, group string) (last *Report, err error) {
	if version, err := pg.Version(ctx, q, component); err != nil || version == 0 {
		return nil, err
	}
	err = q.QueryRow(ctx, "SELECT (SELECT last_report FROM waybill.lifecycle_groups WHERE name = $1)", group).Scan(&last)
	return last, err
}

func (s *session) describeSchedule(ctx context.Context, status *Status) error {
	schedule, err := s.schedule()
	if err != nil {
		return err
	}
	status.Running, err = groupJob(s.Name).Owned(ctx, s.home().control)
	if schedule != nil {
		status.NextRun = new(schedule.Next(s.now).UTC())
		status.Overdue = !status.Running && status.LastRun != nil && s.now.Sub(schedule.Next(*status.LastRun)) > overdueAfter
	}
	return err
}

func (s *session) describeRuns(ctx context.Context, status *Status) (err error) {
	if s.report, err = storedReport(ctx, s.home().control, s.Name); err != nil {
		return err
	}
	if last := s.report; last != nil {
		status.LastRun, status.Errors = &last.GeneratedAt, last.Errors
		status.SeriesGapRows, status.SegmentsRetained = last.Summary.SeriesGapRows, last.Summary.SegmentsRetained
	}
	if err := s.describeSchedule(ctx, status); err != nil {
		return err
	}
	err = s.readHolds(ctx)
	for _, h := range s.holds {
		status.Holds = append(status.Holds, h.public())
	}
	return err
}

// stageView gathers one stage's segments by name.
type stageView struct {
	*session
	stage    *stage
	status   *Status
	segments map[string]*SegmentStatus
	dropped  map[string]bool
}

func (v stageView) read(ctx context.Context) error {
	if v.stage.index > 0 {
		var stop context.CancelFunc
		ctx, stop = shareOfTime(ctx)
		defer stop()
		limited, cancel := context.WithTimeout(ctx, stagePatience)
		defer cancel()
		if err := v.connect(limited, v.stage); err != nil {
			return err
		}
	}
	if v.stage.Cold() {
		files, err := v.inventory(ctx, v.stage.shelf())
		for _, f := range files {
			seg := v.present("seg-"+f.Segment, f.window())
			if seg.add(f.Rows, f.Bytes); f.faulty() {
				seg.State, seg.Reason = Damaged, v.stage.shelf().fault(f)
				v.status.Faults = append(v.status.Faults, seg.Reason)
			}
		}
		return err
	}
	for _, sh := range v.stage.shards {
		for _, table := range sh.tables {
			if err := v.readPartitions(ctx, sh, table); err != nil {
				return fmt.Errorf("%s: %w", sh.Name, err)
			}
		}
	}
	for _, sh := range v.stage.shards {
		if err := v.readParts(ctx, sh); err != nil {
			return fmt.Errorf("%s: %w", sh.Name, err)
		}
	}
	v.status.SegmentsDeleted += int64(len(v.dropped))
	return nil
}

func (v stageView) readPartitions(ctx context.Context, sh *shard, table *partition.Table) error {
	for _, p := range table.Partitions {
		rows, bytes, err := p.Size(ctx, sh.control)
		if err != nil {
			return err
		}
		v.present("seg-"+table.Axis.Name(p.Window), table.Axis.Moments(p.Window)).add(rows, bytes)
	}
	if table.Default == nil {
		return nil
	}
	rows, bytes, err := table.Default.Size(ctx, sh.control)
	if rows > 0 {
		v.segment("default", segment.Always, Live).add(rows, bytes)
	}
	return err
}

func (s *SegmentStatus) add(rows, bytes int64) {
	s.Parts, s.Rows, s.Bytes = s.Parts+1, s.Rows+rows, s.Bytes+bytes
}

func (v stageView) segment(name string, moments segment.Window, state SegmentState) *SegmentStatus {
	if v.segments[name] == nil {
		v.segments[name] = &SegmentStatus{Name: name, From: finite(moments.From), To: finite(moments.To), State: state}
	}
	return v.segments[name]
}

func finite(t time.Time) *time.Time {
	if t.After(segment.Min) && t.Before(segment.Max) {
		return &t
	}
	return nil
}

// present returns the entry of a segment that has a partition or a file.
func (v stageView) present(name string, moments segment.Window) *SegmentStatus {
	seg := v.segment(name, moments, Live)
	if h := v.holdOn(v.stage, moments); h != nil && seg.State != Damaged {
		seg.State, seg.Reason = Held, h.reason(v.Spec)
	} else if seg.State == Live && !moments.To.After(v.cutoff(v.stage)) {
		seg.State = Due
	} else if seg.State == Live && !moments.To.Before(segment.Max) && !v.stage.keepsForEver() {
		seg.Reason = endless
	}
	return seg
}

func (v stageView) readParts(ctx context.Context, sh *shard) error {
	if !sh.installed {
		return nil
	}
	type stored struct {
		Segment       string
		Starts, Ends  int64
		Orphans       map[string]int64
		Moved         int64
		Open, Dropped bool
	}
	rows, _ := sh.control.Query(ctx, `SELECT 'seg-' || segment, starts, ends, orphans, coalesce(moved, 0), part IS NULL, dropped IS TRUE
		FROM waybill.lifecycle_parts LEFT JOIN waybill.lifecycle_settled ON part = id WHERE group_name = $1`, v.Name) // CollectRows reports the error
	parts, err := pgx.CollectRows(rows, pgx.RowToStructByPos[stored])
	for _, p := range parts {
		if v.status.RowsMoved += p.Moved; p.Dropped {
			v.dropped[p.Segment] = true
		}
		if !p.Open && len(p.Orphans) == 0 {
			continue
		}
		seg := v.segment(p.Segment, segment.Between(p.Starts, p.Ends), Gone)
		if p.Open {
			seg.State = Moving
		}
		for subject, count := range p.Orphans {
			seg.Orphans += count
			v.status.OrphanRows += count
			v.status.Orphans[subject] += count
		}
	}
	return err
}

func (v stageView) list() []SegmentStatus {
	if v.report != nil {
		for _, last := range v.report.Segments {
			seg := v.segments[last.Segment]
			if last.Stage == v.stage.Name && last.Outcome == OutcomeRetained && seg != nil && (seg.State == Due || seg.State == Moving && !v.status.Running) {
				seg.State, seg.Reason = Retained, last.Reason
			}
		}
	}
	segments := []SegmentStatus{}
	for _, name := range slices.Sorted(maps.Keys(v.segments)) {
		segments = append(segments, *v.segments[name])
	}
	return segments
}
