package link

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// repair mends what a report lists: rows first, since a unique index cannot be rebuilt over duplicates.
func (l *lane) repair(ctx context.Context, e examiner, report *reconcile.Report, leaves []schema.Leaf) (outcome reconcile.Outcome, err error) {
	if len(report.Tables) > 0 {
		err = e.mend(ctx, func(source pg.Export, doubtful func(change.OID) bool) error {
			certain := slices.DeleteFunc(slices.Clone(leaves), func(leaf schema.Leaf) bool { return doubtful(leaf.OID) })
			outcome, err = l.saving(l.job(source), "repair", func(job reconcile.Job) (reconcile.Outcome, error) {
				return l.placed().mendRows(ctx, job, report, certain)
			})
			return errors.Join(err, l.save(ctx))
		})
	}
	if err != nil {
		return outcome, err
	}
	return outcome, mendObjects(ctx, l.source, l.target, l.link.selection(), report)
}

func (p placing) mendRows(ctx context.Context, job reconcile.Job, report *reconcile.Report, leaves []schema.Leaf) (outcome reconcile.Outcome, err error) {
	target := job.Target.Endpoint.Name
	for _, t := range report.Tables {
		i := slices.IndexFunc(leaves, func(leaf schema.Leaf) bool { return leaf.Name == t.Table })
		if i < 0 {
			continue
		}
		var done reconcile.Outcome
		switch leaf := leaves[i : i+1]; {
		case len(t.Rows) > 0 && t.Rows[0].Kind == reconcile.Misplaced:
			done, err = job.RemoveStrays(ctx, p.strays(leaf, target)[0])
		case t.Complete():
			keys := make([][]string, len(t.Rows))
			for n, row := range t.Rows {
				keys[n] = row.Key
			}
			done, err = job.Mend(ctx, p.scopes(leaf, target)[0], keys)
		default:
			done, err = job.Equalize(ctx, p.scopes(leaf, target))
		}
		// A table that was rewritten meanwhile is compared again in any case.
		if outcome.Add(done); err != nil && !errors.Is(err, reconcile.ErrRewritten) {
			return outcome, err
		}
	}
	return outcome, nil
}

func mendObjects(ctx context.Context, source, target pg.Endpoint, selection schema.Selection, report *reconcile.Report) error {
	for _, o := range report.Objects {
		if o.Kind == reconcile.KindIndex {
			if err := reconcile.RebuildIndex(ctx, target, o.Name); err != nil {
				return err
			}
		}
	}
	if !slices.ContainsFunc(report.Objects, func(o reconcile.ObjectDifference) bool { return o.Kind == reconcile.KindSequence }) {
		return nil
	}
	sequences, err := readSequences(ctx, source, selection)
	if err != nil {
		return err
	}
	return target.With(ctx, func(conn *pgx.Conn) error { return schema.SetSequences(ctx, conn, sequences, false) })
}

func readSequences(ctx context.Context, source pg.Endpoint, selection schema.Selection) (sequences []schema.Sequence, err error) {
	err = source.With(ctx, func(conn *pgx.Conn) error {
		sequences, err = schema.ReadSequences(ctx, conn, selection)
		return err
	})
	return sequences, err
}
