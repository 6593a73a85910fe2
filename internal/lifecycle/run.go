package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
)

// Run makes one migration pass over each group. One group's failure does not
// stop the others; the report lists it.
func Run(ctx context.Context, groups ...Spec) *Report {
	began := time.Now()
	all := newReport(began, groups[0].Options)
	for _, spec := range groups {
		s := newSession(spec, spec.Options.DryRun)
		s.report = newReport(began, spec.Options)
		if err := spec.Validate(); err != nil {
			s.report.fail(spec.Name, err)
		} else {
			s.finish(ctx, s.migrate(ctx))
		}
		s.close()
		all.merge(s.report)
	}
	return all
}

// migrate takes the stages in order, so a segment that is due at several gets to its last one.
func (s *session) migrate(ctx context.Context) error {
	if err := s.prepare(ctx); err != nil {
		return err
	}
	for _, st := range s.stages {
		var err error
		if st.Cold() {
			err = s.expireFiles(ctx, st)
		} else {
			err = s.drain(ctx, st)
		}
		if err != nil {
			return fmt.Errorf("stage %s: %w", st.Name, err)
		}
	}
	return nil
}

// drain moves a stage's due segments on.
func (s *session) drain(ctx context.Context, st *stage) error {
	if err := errors.Join(s.readTables(ctx, st), st.loadMap(ctx)); err != nil {
		return err
	}
	segments, err := s.discover(ctx, st)
	if err != nil {
		return err
	}
	for _, seg := range segments {
		err := s.moveSegment(ctx, st, seg)
		if err == nil {
			continue
		}
		if err = fmt.Errorf("seg-%s: %w", seg.name, err); !refused(err) {
			return err
		}
		s.report.fail(s.Name, fmt.Errorf("stage %s: %w", st.Name, err))
	}
	return nil
}

// refused reports that a constraint, a dependency or a shard's own rows stand in one segment's way, and says nothing of the others.
func refused(err error) bool {
	const dependentObjects = "2BP01"
	return strings.HasPrefix(pg.Code(err), "23") || pg.Code(err) == dependentObjects || errors.Is(err, errNotMirrored) || errors.Is(err, partition.ErrReferenced)
}

func (s *session) moveSegment(ctx context.Context, st *stage, seg *dueSegment) (err error) {
	m := &move{session: s, stage: st, seg: seg, tally: &SegmentReport{Group: s.Name, Stage: st.Name, Segment: "seg-" + seg.name}}
	switch m.tally.Reason, err = s.obstacle(ctx, st, seg); {
	case err != nil || m.tally.Reason != "":
	case s.readOnly:
		err = m.rehearse(ctx)
	default:
		err = m.run(ctx)
	}
	if errors.Is(err, errChanged) {
		m.tally.Reason, err = err.Error(), nil
	}
	if err != nil {
		m.tally.Reason = "an error stopped it"
	} else {
		for _, p := range seg.parts {
			delete(s.orphans, p.id) // if it is still open, the run that finishes it counts them
		}
	}
	s.report.add(*m.tally)
	if s.readOnly {
		return err
	}
	slog.Debug("finished a segment", "group", s.Name, "stage", st.Name, "segment", seg.name, "rows", m.tally.RowsMoved)
	return errors.Join(err, m.abandon(ctx))
}

// expireFiles deletes the cold files whose time is up.
func (s *session) expireFiles(ctx context.Context, st *stage) error {
	if st.keepsForEver() {
		return nil
	}
	files, err := s.coldFiles(ctx, st)
	if err != nil {
		return err
	}
	for _, seg := range bySegment(files) {
		tally := SegmentReport{Group: s.Name, Stage: st.Name, Segment: "seg-" + seg[0].Segment}
		for _, f := range seg {
			// A hold's rows are copies, which its release deletes.
			if f.window.To.After(s.cutoff(st)) || s.holdOn(s.stages[st.index-1], f.window) != nil {
				continue
			}
			if !s.readOnly {
				if err := st.store.Delete(ctx, f.Key); err != nil {
					return err
				}
			}
			tally.RowsExpired += f.rows
			tally.dropped = true
		}
		if tally.dropped {
			s.report.add(tally)
		}
	}
	return nil
}

// finish stores the report. Only a run without errors ends the pass, so the
// next one after any other adds to its orphan counts.
func (s *session) finish(ctx context.Context, err error) {
	s.report.fail(s.Name, err)
	if s.readOnly || s.pass == 0 {
		return
	}
	for _, counts := range s.orphans {
		s.report.Orphans.add(s.Catalog, s.Name, counts)
	}
	ctx, cancel := afterwards(ctx)
	defer cancel()
	s.report.fail(s.Name, s.report.save(ctx, s.Options.ReportDir, s.Name))
	_, err = s.home().control.Exec(ctx, "UPDATE waybill.lifecycle_groups SET pass = pass + $2::bool::int, last_report = $3 WHERE name = $1",
		s.Name, len(s.report.Errors) == 0, s.report)
	if len(s.report.Errors) == 0 {
		s.report.fail(s.Name, err)
	}
}
