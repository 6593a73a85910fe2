package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"waybill/internal/job"
	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
)

// Run makes one migration pass over each group. One group's failure does not
// stop the others; the report lists it.
func Run(ctx context.Context, groups ...Spec) *Report {
	began := time.Now()
	all := newReport(began, groups[0].Options)
	for _, spec := range groups {
		mg := &migration{session: newSession(spec, spec.Options.DryRun)}
		mg.report = newReport(began, spec.Options)
		mg.run(ctx)
		all.merge(mg.report)
	}
	return all
}

// migration is one pass over a group.
type migration struct {
	*session
	judge *judge
}

func (mg *migration) run(ctx context.Context) {
	defer mg.close(ctx)
	if err := mg.Validate(); err != nil {
		mg.report.fail(mg.Name, err)
		return
	}
	mg.finish(ctx, mg.migrate(ctx))
}

// migrate takes the stages in order, so a segment that is due at several gets to its last one.
func (mg *migration) migrate(ctx context.Context) error {
	if err := mg.prepare(ctx); err != nil {
		return err
	}
	for _, st := range mg.stages[:mg.lastSite().index+1] {
		if err := mg.drain(ctx, st); err != nil {
			return fmt.Errorf("stage %s: %w", st.Name, err)
		}
	}
	return mg.keepFiles(ctx)
}

// drain moves a stage's due segments on.
func (mg *migration) drain(ctx context.Context, st *stage) error {
	if err := errors.Join(mg.readTables(ctx, st), st.loadMap(ctx)); err != nil {
		return err
	}
	segments, err := mg.discover(ctx, st)
	if err != nil {
		return err
	}
	for _, seg := range segments {
		err := mg.moveSegment(ctx, st, seg)
		if err == nil {
			continue
		}
		if err = fmt.Errorf("seg-%s: %w", seg.name, err); !refused(err) {
			return err
		}
		mg.report.fail(mg.Name, fmt.Errorf("stage %s: %w", st.Name, err))
	}
	if err := mg.readTables(ctx, st); err != nil {
		return err
	}
	mg.packAdopted(ctx, st)
	return mg.nameEndless(ctx, st)
}

// refused reports that a constraint, a dependency or a shard's own rows stand in one segment's way, and says nothing of the others.
func refused(err error) bool {
	const dependentObjects = "2BP01"
	return strings.HasPrefix(pg.Code(err), "23") || pg.Code(err) == dependentObjects || errors.Is(err, errNotMirrored) || errors.Is(err, partition.ErrReferenced)
}

func (mg *migration) moveSegment(ctx context.Context, st *stage, seg *dueSegment) (err error) {
	m := &move{
		session: mg.session, judge: mg.judge, accountant: accountant{mg.session}, stage: st, seg: seg,
		tally: &SegmentReport{Group: mg.Name, Stage: st.Name, Segment: "seg-" + seg.name},
	}
	switch m.tally.Reason, err = mg.obstacle(ctx, st, seg); {
	case err != nil || m.tally.Reason != "":
	case mg.readOnly:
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
			delete(mg.orphans, p.id) // if it is still open, the run that finishes it counts them
		}
	}
	mg.report.add(*m.tally)
	if mg.readOnly {
		return err
	}
	slog.Debug("finished a segment", "group", mg.Name, "stage", st.Name, "segment", seg.name, "rows", m.tally.RowsMoved)
	return errors.Join(err, m.abandon(ctx))
}

// finish stores the report. Only a run without errors ends the pass, so the
// next one after any other adds to its orphan counts.
func (mg *migration) finish(ctx context.Context, err error) {
	mg.report.fail(mg.Name, err)
	if mg.readOnly || mg.pass == 0 {
		return
	}
	for _, counts := range mg.orphans {
		mg.report.Orphans.add(mg.Catalog, mg.Name, counts)
	}
	ctx, cancel := afterwards(ctx)
	defer cancel()
	if lost := mg.home().lease.Check(ctx); job.Lost(lost) {
		mg.report.fail(mg.Name, fmt.Errorf("another run has taken over: %w", lost))
		return
	}
	mg.report.fail(mg.Name, mg.report.save(ctx, mg.Options.ReportDir, mg.Name))
	_, err = mg.home().control.Exec(ctx, "UPDATE waybill.lifecycle_groups SET pass = pass + $2::bool::int, last_report = $3 WHERE name = $1",
		mg.Name, len(mg.report.Errors) == 0, mg.report)
	if len(mg.report.Errors) == 0 {
		mg.report.fail(mg.Name, err)
	}
}
