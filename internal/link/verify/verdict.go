package verify

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/link/lane"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
)

// store keeps the earlier differences that this verification did not look at.
// One of only some tables changes nothing else, so it cannot make the verdict more recent.
func (f *finding) store(ctx context.Context, h *lane.Handle, options state.VerifyOptions) error {
	compared := map[string]bool{}
	for _, leaf := range f.leaves {
		compared[leaf.Name.String()] = options.Only.Includes(leaf.Name, leaf.Root)
	}
	whole := withDefinitions(f.report, f.definitions.Findings)
	return h.Lease.Write(ctx, func(tx pgx.Tx) error {
		earlier, err := h.Source.Key.ReadVerdict(ctx, tx)
		if err != nil {
			return err
		}
		differences := summarise(tx.Conn().PgConn(), whole)
		verdict := state.Verdict{
			Age: time.Since(f.takenAt).Seconds(), Remarks: storable(tx.Conn().PgConn(), whole.Remarks),
			Recoveries: f.standing.Recoveries, RowsDrifted: f.standing.RowsDrifted, RangesGained: f.standing.RangesGained,
		}
		switch {
		case earlier != nil:
			for _, d := range earlier.Differences {
				unchecked := options.RowsOnly && d.IsOf(pg.KindIndex) && d.Ignore.Kind == ""
				known := slices.ContainsFunc(differences, func(now state.Difference) bool { return now.Table == d.Table && now.Detail == d.Detail })
				if (unchecked || options.Partial() && !compared[d.Table]) && !known {
					differences = append(differences, d)
				}
			}
			if options.Partial() {
				verdict = *earlier
			}
		case options.Partial() && whole.Equal():
			return nil
		case options.Partial():
			verdict.RangesGained = -1 // outdated from the start
		}
		verdict.Differences = differences
		return h.Source.Key.StoreVerdict(ctx, tx, verdict)
	})
}

func summarise(target *pgconn.PgConn, report *reconcile.Report) []state.Difference {
	const keysKept = 10
	var differences []state.Difference
	for _, t := range report.Tables {
		d := state.Difference{Table: t.Table.String(), Missing: t.Missing, Extra: t.Extra, Changed: t.Changed}
		for _, row := range t.Rows[:min(keysKept, len(t.Rows))] {
			d.Keys = append(d.Keys, pg.Storable(target, t.Which(row)))
		}
		differences = append(differences, d)
	}
	for _, o := range storable(target, report.Objects) {
		differences = append(differences, state.Difference{Table: o.Name, Detail: string(o.Kind) + ": " + o.Detail, Fix: o.Fix, Ignore: o.Ignore})
	}
	return differences
}

// storable returns findings that the target's encoding can hold.
func storable(target *pgconn.PgConn, findings []pg.Finding) []pg.Finding {
	findings = slices.Clone(findings)
	for i := range findings {
		f := &findings[i]
		for _, text := range []*string{&f.Name, &f.Shard, &f.Detail, &f.Fix, &f.Ignore.Pattern} {
			*text = pg.Storable(target, *text)
		}
	}
	return findings
}
