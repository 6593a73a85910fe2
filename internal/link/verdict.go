package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// verify compares a lane's two sides, repairs them if asked, and stores the verdict.
func (l *lane) verify(ctx context.Context, e examiner, options VerifyOptions, workers int) (*reconcile.Report, error) {
	wanted := func(leaf schema.Leaf) bool { return options.Only.Includes(leaf.Name, leaf.Root) }
	first, err := l.examine(ctx, e, wanted, options, workers)
	if err != nil {
		return nil, err
	}
	report := first.report
	// A row can change its key between the comparison and the repair, so look again.
	for round := 0; options.Repair && !report.Equal() && round < 3; round++ {
		outcome, err := l.repair(ctx, e, report, first.leaves)
		if err != nil {
			return nil, errors.Join(err, l.storeVerdict(ctx, first, report, options))
		}
		again, err := l.examine(ctx, e, func(leaf schema.Leaf) bool {
			return len(report.Objects) > 0 && wanted(leaf) || slices.ContainsFunc(report.Tables, func(t reconcile.TableReport) bool { return t.Table == leaf.Name })
		}, options, workers)
		if err != nil {
			return nil, err
		}
		report.Repaired.Add(outcome)
		report.Tables, report.Objects, first.doubts = again.report.Tables, again.report.Objects, append(first.doubts, again.doubts...)
	}
	if len(first.doubts) > 0 && report.Equal() {
		slices.Sort(first.doubts)
		doubts := slices.Compact(first.doubts)
		return nil, &pg.UserError{
			What:  "no verdict on " + strings.Join(doubts[:min(5, len(doubts))], ", "),
			Cause: "the source has changes that " + l.target.Name + " has not applied, and no node is applying them",
			Next:  "run " + l.spec.Command("sync", "--once") + ", or start a node, and verify again",
		}
	}
	return report, l.storeVerdict(ctx, first, report, options)
}

// storeVerdict keeps the earlier differences that this verification did not look at.
// One of only some tables changes nothing else, so it cannot make the verdict more recent.
func (l *lane) storeVerdict(ctx context.Context, f *finding, report *reconcile.Report, options VerifyOptions) error {
	compared := map[string]bool{}
	for _, leaf := range f.leaves {
		compared[leaf.Name.String()] = options.Only.Includes(leaf.Name, leaf.Root)
	}
	return l.guarded(ctx, func(tx pgx.Tx) error {
		var earlier *verdict
		err := tx.QueryRow(ctx, "SELECT (SELECT to_jsonb(v) FROM waybill.verdict v WHERE link = $1 AND source = $2)", l.key.link, l.key.source).Scan(&earlier)
		if err != nil {
			return fmt.Errorf("read the last verdict on %s: %w", l.target.Name, err)
		}
		differences, gained := summarise(tx.Conn().PgConn(), report), f.standing.gained
		switch {
		case earlier != nil:
			for _, d := range earlier.Differences {
				if options.RowsOnly && strings.HasPrefix(d.Detail, reconcile.KindIndex+":") || options.partial() && !compared[d.Table] {
					differences = append(differences, d)
				}
			}
		case options.partial() && report.Equal():
			return nil
		case options.partial():
			gained = -1 // outdated from the start
		}
		update := "differences = $4"
		if !options.partial() {
			update += ", verified_at = excluded.verified_at, recoveries = $5, rows_drifted = $6, ranges_gained = $7"
		}
		_, err = tx.Exec(ctx, `INSERT INTO waybill.verdict VALUES ($1, $2, clock_timestamp() - $3::interval, $4, $5, $6, $7)
			ON CONFLICT (link, source) DO UPDATE SET `+update,
			l.key.link, l.key.source, time.Since(f.takenAt), asJSON(differences), f.standing.recoveries, f.standing.rowsDrifted, gained)
		if err != nil {
			return fmt.Errorf("store the verdict on %s: %w", l.target.Name, err)
		}
		return nil
	})
}

func summarise(target *pgconn.PgConn, report *reconcile.Report) []Difference {
	const keysKept = 10
	var differences []Difference
	for _, t := range report.Tables {
		d := Difference{Table: t.Table.String(), Missing: t.Missing, Extra: t.Extra, Changed: t.Changed}
		for _, row := range t.Rows[:min(keysKept, len(t.Rows))] {
			d.Keys = append(d.Keys, pg.Storable(target, strings.Join(row.Key, ", ")+row.Row))
		}
		differences = append(differences, d)
	}
	for _, o := range report.Objects {
		differences = append(differences, Difference{
			Table: pg.Storable(target, o.Name.String()), Detail: pg.Storable(target, o.Kind+": "+o.Detail),
		})
	}
	return differences
}
