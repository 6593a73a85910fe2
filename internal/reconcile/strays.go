package reconcile

import (
	"cmp"
	"context"
	"fmt"

	"waybill/internal/pg"
)

// Strays reports the rows in a scope, which is those that the shard
// does not own. They count as Extra.
func Strays(ctx context.Context, side Side, scope Scope, maxKeys int) (TableReport, error) {
	report := TableReport{Table: scope.Table, To: side.Endpoint.Name}
	err := holdingOne(ctx, side, scope, false, func(s *session, p *pair) error {
		report.KeyColumns = columnNames(p.key)
		results, err := s.results(ctx, []string{"SELECT count(*)" + p.from(s)})
		if err != nil {
			return err
		}
		if report.Extra = int64(wrapped(results[0].Rows[0][0])); report.Extra == 0 {
			return nil
		}
		sql := fmt.Sprintf("SELECT %s%s LIMIT %d", p.labelSQL(), p.from(s), max(cmp.Or(maxKeys, defaultMaxKeys), 0))
		return s.scan(ctx, sql, func(values [][]byte) error {
			row := p.label(values)
			row.Kind = Misplaced
			report.Rows = append(report.Rows, row)
			return nil
		})
	})
	if err != nil {
		return TableReport{}, fmt.Errorf("look for misplaced rows of %s on %s: %w", scope.Table, side.Endpoint.Name, err)
	}
	sortRows(report.Rows)
	return report, nil
}

// RemoveStrays saves and deletes the target's rows in a scope.
func (j Job) RemoveStrays(ctx context.Context, scope Scope) (Outcome, error) {
	var outcome Outcome
	err := holdingOne(ctx, j.Target, scope, true, func(s *session, p *pair) error {
		if err := j.claim(ctx, s); err != nil {
			return err
		}
		var err error
		if j.Saver == nil {
			outcome.Deleted, err = s.deleteWhere(ctx, p, "true")
			return err
		}
		outcome.Saved, err = s.save(ctx, j.Saver, p, reasonMisplaced, " FOR UPDATE")
		if err != nil {
			return err
		}
		outcome.Deleted, err = s.deleteWhere(ctx, p, "true")
		if err := expectRows(p, outcome.Deleted, int(outcome.Saved), err); err != nil {
			return err
		}
		return j.Saver.Sync()
	})
	if err != nil {
		return Outcome{}, fmt.Errorf("remove misplaced rows of %s from %s: %w", scope.Table, j.Target.Endpoint.Name, err)
	}
	return outcome, nil
}

// holdingOne is worker.holding for one side. The pair is the table with itself.
func holdingOne(ctx context.Context, side Side, scope Scope, writing bool, work func(*session, *pair) error) error {
	s, err := connect(ctx, side, writing, false)
	if err != nil {
		return err
	}
	defer s.close()
	defer side.Endpoint.WatchLocks(ctx)()
	tables, err := s.survey(ctx, []Scope{scope})
	if err != nil {
		return err
	}
	t := tables[scope.Table]
	if t == nil {
		return &pg.NoTableError{Table: scope.Table}
	}
	if err := s.hold(ctx, t); err != nil {
		return err
	}
	if err := work(s, newPair(scope, t, t)); err != nil {
		return err
	}
	return s.end(ctx)
}
