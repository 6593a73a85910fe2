package verify

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/history"
	"waybill/internal/link/share"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/unstreamed"
)

// unlinked is a share of two sites that something else keeps alike. Unless it is repaired, it is only read.
type unlinked struct {
	spec           state.Spec
	source, target pg.Endpoint
	layout         share.Layout
	selection      schema.Selection
	leaves         []schema.Leaf
	options        state.VerifyOptions
}

func runUnlinked(ctx context.Context, spec state.Spec, options state.VerifyOptions) (*reconcile.Report, error) {
	selection := schema.Selection{Tables: spec.Tables, Exclude: spec.ExcludeTables, Ignore: spec.Ignore}
	if err := selection.Validate(); err != nil {
		return nil, err
	}
	var err error
	if selection.Rules, err = share.Learn(ctx, spec.From, spec.To, spec.Rules); err != nil {
		return nil, err
	}
	if options.Repair {
		if err := state.RefuseToWriteSource(ctx, spec); err != nil {
			return nil, err
		}
	}
	return eachShare(spec, func(from, to int) (*reconcile.Report, error) {
		u := &unlinked{spec: spec, source: spec.From.Shards[from], target: spec.To.Shards[to], selection: selection, options: options}
		err := u.source.With(ctx, func(conn *pgx.Conn) (err error) {
			if u.layout, err = share.Plan(ctx, conn, spec.From, spec.To, from); err != nil {
				return err
			}
			if u.layout, err = u.layout.WithRules(ctx, conn, selection); err != nil {
				return err
			}
			u.leaves, err = share.ListLeaves(ctx, conn, selection)
			return err
		})
		if err != nil {
			return nil, err
		}
		return u.run(ctx)
	})
}

func (u *unlinked) run(ctx context.Context) (*reconcile.Report, error) {
	if len(u.leaves) == 0 && len(u.spec.Tables) > 0 {
		return nil, &pg.UserError{What: fmt.Sprintf("no table on %s matches %q", u.source, u.spec.Tables), Next: "check the patterns"}
	}
	report, err := u.compare(ctx)
	if err != nil || !u.options.Repair || report.Equal() {
		return report, err
	}
	var repaired reconcile.Outcome
	before := report.Objects
	for round := 0; round < 2 && !report.Equal(); round++ { // the second fills what the first has made
		outcome, err := u.repair(ctx, report)
		if err != nil {
			return nil, err
		}
		repaired.Add(outcome)
		if report, err = u.compare(ctx); err != nil {
			return nil, err
		}
		if len(before) == 0 {
			break
		}
	}
	report.Repaired, report.Mended = repaired, gone(before, report.Objects)
	return report, nil
}

// onDefinitions runs work if they are this share's to compare.
func (u *unlinked) onDefinitions(ctx context.Context, work func(c schema.Comparison, source *pgx.Conn) error) error {
	if u.source.Name != u.spec.From.Home().Name {
		return nil
	}
	sharded := len(u.spec.From.Shards)+len(u.spec.To.Shards) > 2
	c := schema.Comparison{Source: u.source, Target: u.target, Selection: u.selection, Sharded: sharded, RowsOnly: u.options.RowsOnly}
	return u.source.With(ctx, func(source *pgx.Conn) error { return work(c, source) })
}

func (u *unlinked) compare(ctx context.Context) (*reconcile.Report, error) {
	// Read first and checked last, so that a tool which follows sequences has time to.
	sequences, err := readSequences(ctx, u.source, u.selection)
	if err != nil {
		return nil, err
	}
	options := reconcile.CompareOptions{RowsOnly: u.options.RowsOnly, MaxKeys: listedKeys}
	report, err := reconcile.CompareUnlinked(ctx, u.source, u.target, u.layout.Scopes(u.leaves, u.target.Name), options)
	if err != nil {
		return nil, err
	}
	left, err := compareWithHome(ctx, u.source, u.spec.From.Home(), u.layout.Unsupplied(u.leaves), false)
	if err != nil {
		return nil, err
	}
	report.Objects = append(report.Objects, left.findings...)
	if err := addStrays(ctx, u.layout, reconcile.Side{Endpoint: u.target}, u.leaves, report); err != nil {
		return nil, err
	}
	if u.source.Name == u.spec.From.Home().Name {
		compared, err := u.unstreamed(nil).Compare(ctx)
		if err != nil {
			return nil, err
		}
		report.Merge(&compared.Report)
	}
	var definitions schema.Findings
	err = u.target.With(ctx, func(target *pgx.Conn) error {
		behind, err := sequencesBehind(ctx, target, sequences, u.target.Name)
		if err != nil {
			return err
		}
		report.Objects = append(report.Objects, behind...)
		return u.onDefinitions(ctx, func(c schema.Comparison, source *pgx.Conn) (err error) {
			definitions, err = compareNow(ctx, c, source, target)
			return err
		})
	})
	return withDefinitions(report, definitions), err
}

func (u *unlinked) repair(ctx context.Context, report *reconcile.Report) (outcome reconcile.Outcome, err error) {
	target, err := u.target.Connect(ctx)
	if err != nil {
		return outcome, err
	}
	defer pg.Close(target)
	if allowed, err := pg.EnterReplicaMode(ctx, target); err != nil || !allowed {
		return outcome, &pg.UserError{
			What: "cannot repair " + u.target.String() + " without firing its triggers", Err: err,
			Next: "connect as a role that may set session_replication_role",
		}
	}
	// The marker needs the waybill schema, for the length of the repair.
	if err := pg.Migrate(ctx, target); err != nil {
		return outcome, err
	}
	saver := history.NewSaver(u.spec.DataDir, "repair")
	err = u.source.With(ctx, func(conn *pgx.Conn) error {
		snapshot, err := pg.ExportSnapshot(ctx, conn)
		if err == nil {
			outcome, err = mendRows(ctx, reconcile.Job{
				Source: reconcile.Side{Endpoint: u.source, Snapshot: snapshot}, Target: reconcile.Side{Endpoint: u.target},
				Origin: "repair", Saver: saver,
			}, u.layout, report, u.leaves)
		}
		return err
	})
	if err == nil && u.source.Name == u.spec.From.Home().Name {
		var done reconcile.Outcome
		done, err = u.unstreamed(saver).Repair(ctx)
		outcome.Add(done)
	}
	if err = errors.Join(err, saver.Close(), pg.Remove(ctx, target)); err != nil {
		return outcome, err
	}
	if len(report.Objects) == 0 {
		return outcome, nil
	}
	if !u.options.RowsOnly {
		err = u.onDefinitions(ctx, func(c schema.Comparison, source *pgx.Conn) error { return c.Mend(ctx, source, target) })
	}
	if err != nil {
		return outcome, err
	}
	return outcome, mendObjects(ctx, u.source, u.target, u.selection, report)
}

func (u *unlinked) unstreamed(saver *history.Saver) unstreamed.Job {
	j := reconcile.Job{Source: reconcile.Side{Endpoint: u.source}, Target: reconcile.Side{Endpoint: u.target}, Origin: "repair", Saver: saver}
	return unstreamed.Job{Job: j, Selection: u.selection, Ignore: u.spec.Ignore}
}
