package verify

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/link/share"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/sequence"
	"waybill/internal/site"
	"waybill/internal/task"
)

const (
	listedKeys = 100

	// A table that is rewritten under every one of this many snapshots gets no verdict.
	maxLooks = 8
)

// instant is both sides of a lane at one logical instant.
type instant struct {
	sourceConn, targetConn *pgx.Conn
	source, target         pg.Export
	takenAt                time.Time
	standing               *lane.Standing

	stale     []change.OID        // not comparable at this instant
	sequences []sequence.Position // what the target's must have reached

	// With no node, the target may lack changes. A difference that they could explain is no verdict.
	unapplied       map[change.OID]bool
	allUnapplied    bool
	schemaUnapplied bool
	readAhead       func() error // fills those in; only worth its cost once something differs
}

func (in *instant) learnUnapplied() error {
	read := in.readAhead
	in.readAhead = nil
	if read == nil || in.allUnapplied {
		return nil
	}
	return read()
}

// standstill is how a lane is brought to one: by its reader, or by having none.
type standstill interface {
	look(ctx context.Context, in *instant) error

	// hold runs work with nothing else writing to the target. doubtful tells the tables that may only be behind.
	hold(ctx context.Context, work func(l *lane.Lane, source pg.Export, doubtful func(change.OID) bool) error) error
}

// verifier compares one lane's two sides.
type verifier struct {
	lane    *lane.Handle
	still   standstill
	options state.VerifyOptions
	workers int
}

// finding is the result of comparing some of a lane's tables.
type finding struct {
	report      *reconcile.Report
	definitions definitions
	doubts      []string // what differs, but may only be unapplied
	leaves      []schema.Leaf
	takenAt     time.Time
	standing    *lane.Standing

	unstreamedDiffer bool
}

// run compares, repairs if asked, and stores the verdict.
func (v verifier) run(ctx context.Context) (*reconcile.Report, error) {
	wanted := func(leaf schema.Leaf) bool { return v.options.Only.Includes(leaf.Name, leaf.Root) }
	found, err := v.examine(ctx, wanted)
	if err != nil {
		return nil, err
	}
	// A row can change its key between the comparison and the repair, and a new table has yet to be filled. So look again.
	for round := 0; v.options.Repair && !v.told(found).Equal() && round < 3; round++ {
		if err := v.repairOnce(ctx, found, wanted); err != nil {
			return nil, errors.Join(err, found.store(ctx, v.lane, v.options))
		}
	}
	report := v.told(found)
	if len(found.doubts) > 0 && report.Equal() {
		doubts := slices.Compact(slices.Sorted(slices.Values(found.doubts)))
		return nil, &pg.UserError{
			What:  "no verdict on " + strings.Join(doubts[:min(5, len(doubts))], ", "),
			Cause: "the source has changes that " + v.lane.Target.Name + " has not applied, and no node is applying them",
			Next:  "run " + v.lane.Source.Link.Command("sync", "--once") + ", or start a node, and verify again",
			Err:   errUnapplied,
		}
	}
	return report, found.store(ctx, v.lane, v.options)
}

// told is the report as the command asked for it.
func (v verifier) told(found *finding) *reconcile.Report {
	return withDefinitions(found.report, v.asked(found.definitions.Findings))
}

func (v verifier) asked(found schema.Findings) schema.Findings {
	if v.options.RowsOnly {
		found = found.OfRows()
	}
	without := v.options.Ignore.Without
	return schema.Findings{Differences: without(found.Differences), Remarks: without(found.Remarks), Unchecked: without(found.Unchecked)}
}

// repairOnce brings found up to date afterwards. It claims only what no longer differs.
func (v verifier) repairOnce(ctx context.Context, found *finding, wanted func(schema.Leaf) bool) error {
	before, report := v.told(found), found.report
	outcome, err := v.repair(ctx, found)
	if err != nil {
		return err
	}
	again, err := v.examine(ctx, func(leaf schema.Leaf) bool {
		differed := slices.ContainsFunc(report.Tables, func(t reconcile.TableReport) bool { return t.Table == leaf.Name })
		reshaped := slices.ContainsFunc(before.Objects, func(o pg.Finding) bool { return o.Name == leaf.Name.String() })
		return differed || (reshaped || len(report.Objects) > 0) && wanted(leaf)
	})
	if err != nil {
		return err
	}
	report.Repaired.Add(outcome)
	report.Tables, report.Objects = again.report.Tables, again.report.Objects
	found.definitions, found.doubts = again.definitions, append(found.doubts, again.doubts...)
	if len(again.doubts) == 0 {
		report.Mended = append(report.Mended, gone(before.Objects, v.told(found).Objects)...)
	}
	return nil
}

// examine compares the tables that only accepts, at new instants until each has been read.
func (v verifier) examine(ctx context.Context, only func(schema.Leaf) bool) (*finding, error) {
	found := &finding{report: &reconcile.Report{}}
	found.definitions.due = v.lane.Source.Index == 0 // the other shards' count through their mirrors
	for look := 1; look <= maxLooks; look++ {
		left, err := v.examineOnce(ctx, found, only)
		if errors.Is(err, share.ErrSourceMoving) && look < maxLooks && pg.Sleep(ctx, pg.LockTimeout) == nil {
			continue
		}
		if err != nil {
			return nil, err
		}
		if len(left) == 0 && !found.definitions.due {
			return found, v.addUnstreamed(ctx, found)
		}
		only = func(leaf schema.Leaf) bool { return slices.Contains(left, leaf.OID) }
	}
	return nil, &pg.UserError{
		What: "could not compare every table", Cause: "some are truncated, rewritten or altered faster than they can be read",
		Next: "try again when that has stopped",
	}
}

func (v verifier) examineOnce(ctx context.Context, found *finding, only func(schema.Leaf) bool) (left []change.OID, err error) {
	s, target, in := v.lane.Source, v.lane.Target, &instant{}
	if in.sourceConn, err = s.Endpoint.Connect(ctx); err != nil {
		return nil, err
	}
	defer s.Endpoint.Release(in.sourceConn)
	if in.targetConn, err = target.Connect(ctx); err != nil {
		return nil, err
	}
	defer target.Release(in.targetConn)
	if err := v.still.look(ctx, in); err != nil {
		return nil, err
	}
	if _, err := s.RequireLayout(ctx, in.sourceConn); err != nil {
		return nil, err
	}
	ranges, err := share.ReadSourceMap(ctx, in.sourceConn, s.Link.From, s.Endpoint.Name)
	if err != nil {
		return nil, err
	}
	// The source's own catalog says what to compare, so a table that the lane never heard of is not missed.
	leaves, err := share.ListLeaves(ctx, in.sourceConn, s.Link.Selection())
	if err != nil {
		return nil, err
	}
	if found.takenAt.IsZero() {
		found.takenAt, found.standing, found.leaves = in.takenAt, in.standing, slices.Clone(leaves)
		if err := found.addSequences(ctx, in, target.Name); err != nil {
			return nil, err
		}
	}
	// The rows are read on other connections than the definitions.
	parts, ctx := task.WithContext(ctx)
	if v.workers == 1 {
		parts.SetLimit(1)
	}
	var doubts schema.Findings
	if found.definitions.due {
		parts.Go(func() (err error) {
			doubts, err = found.definitions.compare(ctx, v.comparison(), in)
			if err != nil || found.definitions.due {
				return err
			}
			return compareViews(ctx, v.comparison(), v.workers, &found.definitions.Findings)
		})
	}
	parts.Go(func() (err error) {
		left, err = v.compareRows(ctx, in, found, ranges, leaves, only)
		return err
	})
	err = parts.Wait()
	for _, f := range v.asked(doubts).Differences {
		found.doubts = append(found.doubts, f.Name)
	}
	return left, err
}

// compareRows returns the tables that need another look.
func (v verifier) compareRows(
	ctx context.Context, in *instant, found *finding, ranges *site.Map, leaves []schema.Leaf, only func(schema.Leaf) bool,
) (left []change.OID, err error) {
	s, target := v.lane.Source, v.lane.Target
	leaves = slices.DeleteFunc(leaves, func(leaf schema.Leaf) bool {
		if only(leaf) && slices.Contains(in.stale, leaf.OID) {
			left = append(left, leaf.OID)
		}
		return !only(leaf) || slices.Contains(in.stale, leaf.OID)
	})
	j := reconcile.Job{
		Source: reconcile.Side{Endpoint: s.Endpoint, Snapshot: in.source}, Target: reconcile.Side{Endpoint: target, Snapshot: in.target},
		Workers: v.workers, Gauge: v.lane.Lease.Gauge(),
	}
	unread, err := in.standing.Layout.EachReadable(leaves, target.Name, func(scopes []reconcile.Scope) error {
		report, err := j.Compare(ctx, scopes, reconcile.CompareOptions{RowsOnly: v.options.RowsOnly, MaxKeys: listedKeys})
		if err == nil && !report.Equal() {
			err = in.learnUnapplied()
		}
		if err == nil {
			found.add(report, in, leaves)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	leaves = slices.DeleteFunc(leaves, func(leaf schema.Leaf) bool { return slices.Contains(unread, leaf.OID) })
	if v.lane.Index == 0 {
		if err := addUnshipped(ctx, s, j.Source, ranges, leaves, found.report); err != nil {
			return nil, err
		}
	}
	return append(left, unread...), addStrays(ctx, s.Layout, j.Target, leaves, found.report)
}

// comparison is the link's, of only the tables that were asked for.
func (v verifier) comparison() schema.Comparison {
	c := v.lane.Source.Link.Comparison(v.lane.Index)
	c.Selection.Exclude = slices.Concat(c.Selection.Exclude, v.options.Only.Exclude)
	if len(v.options.Only.Tables) > 0 {
		c.Selection.Tables = v.options.Only.Tables
	}
	return c
}

// add keeps the differences that are certain, and names the others.
func (f *finding) add(report *reconcile.Report, in *instant, leaves []schema.Leaf) {
	doubtful := func(table string) bool {
		i := slices.IndexFunc(leaves, func(leaf schema.Leaf) bool { return leaf.Name.String() == table })
		if in.allUnapplied || i >= 0 && in.unapplied[leaves[i].OID] {
			f.doubts = append(f.doubts, table)
			return true
		}
		return false
	}
	report.Tables = slices.DeleteFunc(report.Tables, func(t reconcile.TableReport) bool { return doubtful(t.Table.String()) })
	report.Objects = slices.DeleteFunc(report.Objects, func(o pg.Finding) bool {
		return o.Kind != pg.KindIndex && doubtful(o.Name)
	})
	f.report.Merge(report)
}

func (f *finding) addSequences(ctx context.Context, in *instant, shard string) error {
	behind, err := sequencesBehind(ctx, in.targetConn, in.sequences, shard)
	if err == nil && len(behind) > 0 {
		err = in.learnUnapplied()
	}
	if err != nil || !in.allUnapplied && len(in.unapplied) == 0 {
		f.report.Objects = append(f.report.Objects, behind...)
		return err
	}
	for _, sequence := range behind {
		f.doubts = append(f.doubts, sequence.Name)
	}
	return nil
}

func sequencesBehind(ctx context.Context, target *pgx.Conn, wanted []sequence.Position, shard string) ([]pg.Finding, error) {
	behind, err := sequence.FindBehind(ctx, target, wanted)
	var differences []pg.Finding
	for _, b := range behind {
		differences = append(differences, pg.Finding{Kind: pg.KindSequence, Name: b.Name.String(), Shard: shard, Detail: b.Detail})
	}
	return differences, err
}
