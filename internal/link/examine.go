package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
)

const (
	listedKeys = 100

	// A table that is rewritten under every one of this many snapshots gets no verdict.
	maxLooks = 8
)

// view is both sides of a lane at one logical instant.
type view struct {
	sourceConn, targetConn *pgx.Conn
	source, target         pg.Export
	takenAt                time.Time
	standing               standing
	ranges                 *site.Map // the source shard's own copy

	stale     []change.OID      // not comparable in this view
	sequences []schema.Sequence // what the target's must have reached

	// With no node, the target may lack changes. A difference that they could explain is no verdict.
	unapplied    map[change.OID]bool
	allUnapplied bool
	readAhead    func() error // fills those in; only worth its cost once something differs
}

func (v *view) learnUnapplied() error {
	read := v.readAhead
	if v.readAhead = nil; read == nil || v.allUnapplied {
		return nil
	}
	return read()
}

func (v *view) close() {
	pg.Close(v.sourceConn)
	pg.Close(v.targetConn)
}

// examiner is how a lane is brought to a standstill: by its feed, or by having none.
type examiner interface {
	look(ctx context.Context, v *view) error
	// mend runs work with nothing else writing to the target.
	mend(ctx context.Context, work func(source pg.Export, doubtful func(change.OID) bool) error) error
}

// finding is the result of comparing some of a lane's tables.
type finding struct {
	report   *reconcile.Report
	doubts   []string // what differs, but may only be unapplied
	leaves   []schema.Leaf
	takenAt  time.Time
	standing standing
}

// examine compares the tables that only accepts, taking new views until each has been read.
func (l *lane) examine(ctx context.Context, e examiner, only func(schema.Leaf) bool, options VerifyOptions, workers int) (*finding, error) {
	found := &finding{report: &reconcile.Report{}}
	for look := 0; look < maxLooks; look++ {
		left, err := l.examineOnce(ctx, e, found, only, options, workers)
		if errors.Is(err, errSourceMoving) && look+1 < maxLooks && pg.Sleep(ctx, pg.LockTimeout) == nil {
			continue
		}
		if err != nil || len(left) == 0 {
			return found, err
		}
		only = func(leaf schema.Leaf) bool { return slices.Contains(left, leaf.OID) }
	}
	return nil, &pg.UserError{
		What: "could not compare every table", Cause: "some are truncated or rewritten faster than they can be read",
		Next: "try again when that has stopped",
	}
}

func (l *lane) examineOnce(ctx context.Context, e examiner, found *finding, only func(schema.Leaf) bool, options VerifyOptions, workers int) (left []change.OID, err error) {
	v := &view{}
	defer v.close()
	if v.sourceConn, err = l.source.Connect(ctx); err != nil {
		return nil, err
	}
	if v.targetConn, err = l.target.Connect(ctx); err != nil {
		return nil, err
	}
	if err := e.look(ctx, v); err != nil {
		return nil, err
	}
	if v.ranges, err = site.ReadMap(ctx, v.sourceConn, l.link.From); err != nil {
		return nil, err
	}
	if _, err := l.requirePlacing(ctx, v.sourceConn); err != nil {
		return nil, err
	}
	if isClosing(v.ranges, l.source.Name) {
		return nil, errSourceMoving
	}
	// The source's own catalog says what to compare, so a table that the lane never heard of is not missed.
	leaves, err := listLeaves(ctx, v.sourceConn, l.link.selection())
	if err != nil {
		return nil, err
	}
	if found.takenAt.IsZero() {
		found.takenAt, found.standing, found.leaves = v.takenAt, v.standing, slices.Clone(leaves)
		if err := found.addSequences(ctx, v, l.target.Name); err != nil {
			return nil, err
		}
	}
	leaves = slices.DeleteFunc(leaves, func(leaf schema.Leaf) bool {
		if only(leaf) && slices.Contains(v.stale, leaf.OID) {
			left = append(left, leaf.OID)
		}
		return !only(leaf) || slices.Contains(v.stale, leaf.OID)
	})
	job := reconcile.Job{
		Source: reconcile.Side{Endpoint: l.source, Snapshot: v.source}, Target: reconcile.Side{Endpoint: l.target, Snapshot: v.target},
		Workers: workers,
	}
	moved, err := l.holding(v.standing.owns).tolerantlyFor(l.target.Name, leaves, func(scopes []reconcile.Scope) error {
		report, err := job.Compare(ctx, scopes, reconcile.CompareOptions{RowsOnly: options.RowsOnly, MaxKeys: listedKeys})
		if err == nil && !report.Equal() {
			err = v.learnUnapplied()
		}
		if err == nil {
			found.add(report, v, leaves)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	leaves = slices.DeleteFunc(leaves, func(leaf schema.Leaf) bool { return slices.Contains(moved, leaf.OID) })
	if err := l.addSourceStrays(ctx, v, leaves, found.report); err != nil {
		return nil, err
	}
	return append(left, moved...), l.addStrays(ctx, job.Target, leaves, found.report)
}

// add keeps the differences that are certain, and names the others.
func (f *finding) add(report *reconcile.Report, v *view, leaves []schema.Leaf) {
	doubtful := func(table pg.Name) bool {
		i := slices.IndexFunc(leaves, func(leaf schema.Leaf) bool { return leaf.Name == table })
		if v.allUnapplied || i >= 0 && v.unapplied[leaves[i].OID] {
			f.doubts = append(f.doubts, table.String())
			return true
		}
		return false
	}
	report.Tables = slices.DeleteFunc(report.Tables, func(t reconcile.TableReport) bool { return doubtful(t.Table) })
	report.Objects = slices.DeleteFunc(report.Objects, func(o reconcile.ObjectDifference) bool {
		return o.Kind != reconcile.KindIndex && doubtful(o.Name)
	})
	f.report.Merge(report)
}

func (f *finding) addSequences(ctx context.Context, v *view, shard string) error {
	behind, err := sequencesBehind(ctx, v.targetConn, v.sequences, shard)
	if err == nil && len(behind) > 0 {
		err = v.learnUnapplied()
	}
	if err != nil || !v.allUnapplied && len(v.unapplied) == 0 {
		f.report.Objects = append(f.report.Objects, behind...)
		return err
	}
	for _, sequence := range behind {
		f.doubts = append(f.doubts, sequence.Name.String())
	}
	return nil
}

func sequencesBehind(ctx context.Context, target *pgx.Conn, wanted []schema.Sequence, shard string) ([]reconcile.ObjectDifference, error) {
	behind, err := schema.SequencesBehind(ctx, target, wanted)
	var differences []reconcile.ObjectDifference
	for _, b := range behind {
		differences = append(differences, reconcile.ObjectDifference{Kind: reconcile.KindSequence, Name: b.Name, Shard: shard, Detail: b.Detail})
	}
	return differences, err
}

func (p placing) addStrays(ctx context.Context, target reconcile.Side, leaves []schema.Leaf, report *reconcile.Report) error {
	for _, scope := range p.strays(leaves, target.Endpoint.Name) {
		if slices.ContainsFunc(report.Objects, func(o reconcile.ObjectDifference) bool { return o.Name == scope.Table }) {
			continue // already reported, and it may lack its key's columns
		}
		strays, err := reconcile.Strays(ctx, target, scope, listedKeys)
		if err != nil {
			return err
		}
		if strays.Differences() > 0 {
			report.Tables = append(report.Tables, strays)
		}
	}
	return nil
}

// listLeaves lists the selected tables that hold rows.
func listLeaves(ctx context.Context, q pg.Querier, selection schema.Selection) ([]schema.Leaf, error) {
	rows, _ := q.Query(ctx, `SELECT c.oid, n.nspname, c.relname, coalesce(rn.nspname, n.nspname), coalesce(r.relname, c.relname),
			coalesce(r.oid, c.oid)
		FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		LEFT JOIN pg_class r ON r.oid = CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid END
		LEFT JOIN pg_namespace rn ON rn.oid = r.relnamespace
		WHERE c.relkind = 'r' AND `+pg.UserSchemas+`
			AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
		ORDER BY 2, 3`) // CollectRows reports the error
	leaves, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (leaf schema.Leaf, err error) {
		err = row.Scan(&leaf.OID, &leaf.Name.Schema, &leaf.Name.Name, &leaf.Root.Schema, &leaf.Root.Name, &leaf.RootOID)
		return leaf, err
	})
	if err != nil {
		return nil, fmt.Errorf("list tables: %w", err)
	}
	return slices.DeleteFunc(leaves, func(leaf schema.Leaf) bool { return !selection.Includes(leaf.Name, leaf.Root) }), nil
}
