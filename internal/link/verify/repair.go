package verify

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/link/load"
	"waybill/internal/link/share"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/sequence"
)

// repair mends what was found: rows first, since a unique index cannot be built over duplicates.
func (v verifier) repair(ctx context.Context, found *finding) (outcome reconcile.Outcome, err error) {
	if len(found.report.Tables) > 0 {
		outcome, err = v.repairRows(ctx, found)
	}
	if err == nil && found.unstreamedDiffer {
		var done reconcile.Outcome
		done, err = v.lane.RepairUnstreamed(ctx)
		outcome.Add(done)
	}
	if err != nil {
		return outcome, err
	}
	if differences := v.asked(found.definitions.Findings).Differences; len(differences) > 0 && !v.options.RowsOnly {
		mended, err := v.mendDefinitions(ctx, differences)
		outcome.Add(mended)
		if err != nil {
			return outcome, err
		}
	}
	s := v.lane.Source
	return outcome, mendObjects(ctx, s.Endpoint, v.lane.Target, s.Link.Selection(), found.report)
}

// repairRows holds the lane only for the tables that are soon mended. It waits for the others while the lane streams.
func (v verifier) repairRows(ctx context.Context, found *finding) (outcome reconcile.Outcome, err error) {
	var owed bool
	err = v.still.hold(ctx, func(l *lane.Lane, source pg.Export, doubtful func(change.OID) bool) error {
		certain := slices.DeleteFunc(slices.Clone(found.leaves), func(leaf schema.Leaf) bool { return doubtful(leaf.OID) })
		quick, err := postponeLarge(ctx, l, found.report, certain)
		if err != nil {
			return err
		}
		owed = len(quick) < len(certain)
		l.TakeRepaired() // that was no work of this repair's
		outcome, err = l.Saving(source, "repair", func(j reconcile.Job) (reconcile.Outcome, error) {
			var total reconcile.Outcome
			err := l.Mending(ctx, func() error {
				done, err := mendRows(ctx, j, l.Layout(), found.report, quick)
				total.Add(done)
				return err
			})
			return total, err
		})
		return errors.Join(err, l.Store(ctx))
	})
	if err != nil || !owed {
		return outcome, err
	}
	// The sync point that this needs is what repairs them.
	err = v.still.hold(ctx, func(l *lane.Lane, _ pg.Export, _ func(change.OID) bool) error {
		outcome.Add(l.TakeRepaired())
		return nil
	})
	return outcome, err
}

// postponeLarge returns the leaves that it has not left to the next sync point.
func postponeLarge(ctx context.Context, l *lane.Lane, report *reconcile.Report, leaves []schema.Leaf) ([]schema.Leaf, error) {
	leaves = slices.Clone(leaves)
	for _, t := range report.Tables {
		i := slices.IndexFunc(leaves, func(leaf schema.Leaf) bool { return leaf.Name == t.Table })
		if i < 0 || listsStrays(t) {
			continue
		}
		quick, err := load.PostponeRepairs(ctx, l, leaves[i:i+1], t.Complete())
		if err != nil {
			return nil, err
		}
		if len(quick) == 0 {
			leaves = slices.Delete(leaves, i, i+1)
		}
	}
	return leaves, nil
}

func listsStrays(t reconcile.TableReport) bool {
	return len(t.Rows) > 0 && t.Rows[0].Kind == reconcile.Misplaced
}

func mendRows(ctx context.Context, j reconcile.Job, layout share.Layout, report *reconcile.Report, leaves []schema.Leaf) (outcome reconcile.Outcome, err error) {
	target := j.Target.Endpoint.Name
	for _, t := range report.Tables {
		i := slices.IndexFunc(leaves, func(leaf schema.Leaf) bool { return leaf.Name == t.Table })
		if i < 0 {
			continue
		}
		var done reconcile.Outcome
		switch leaf := leaves[i : i+1]; {
		case listsStrays(t):
			done, err = j.RemoveStrays(ctx, layout.Strays(leaf, target)[0])
		case t.Complete():
			keys := make([][]string, len(t.Rows))
			for n, row := range t.Rows {
				keys[n] = row.Key
			}
			done, err = j.Mend(ctx, layout.Scopes(leaf, target)[0], keys)
		default:
			done, err = j.Equalize(ctx, layout.Scopes(leaf, target))
		}
		// A table that was rewritten meanwhile is compared again in any case.
		outcome.Add(done)
		if err != nil && !errors.Is(err, reconcile.ErrRewritten) {
			return outcome, err
		}
	}
	return outcome, nil
}

func mendObjects(ctx context.Context, source, target pg.Endpoint, selection schema.Selection, report *reconcile.Report) error {
	for _, o := range report.Objects {
		if o.Kind != pg.KindIndex || o.Ignore.Kind != "" { // the latter differs in its definition, and is not damaged
			continue
		}
		index, err := pg.ParseName(o.Name)
		if err != nil {
			return err
		}
		if err := reconcile.RebuildIndex(ctx, target, index); err != nil {
			return err
		}
	}
	if !slices.ContainsFunc(report.Objects, func(o pg.Finding) bool { return o.Kind == pg.KindSequence }) {
		return nil
	}
	sequences, err := readSequences(ctx, source, selection)
	if err != nil {
		return err
	}
	return target.With(ctx, func(conn *pgx.Conn) error { return sequence.Set(ctx, conn, sequences, false) })
}

func readSequences(ctx context.Context, source pg.Endpoint, selection schema.Selection) (sequences []sequence.Position, err error) {
	err = source.With(ctx, func(conn *pgx.Conn) error {
		sequences, err = sequence.Read(ctx, conn, selection)
		return err
	})
	return sequences, err
}
