package reconcile

import (
	"context"
	"fmt"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Tally is the number of rows in a scope.
type Tally struct {
	Rows int64
	Old  int64 // of those, the ones that are surely from before the horizon
}

// Count tallies scopes on one side. It leaves out the tables that this side
// lacks, or that it cannot read as the scopes describe them. A target's scopes must have no Rule.
func Count(ctx context.Context, side Side, scopes []Scope, horizon change.XID) (map[pg.Name]Tally, error) {
	s, err := connect(ctx, side, false, false)
	if err != nil {
		return nil, err
	}
	defer s.close()
	s.isSource = true
	old := "0"
	if since := sinceSQL(horizon, side.Snapshot.Snapshot); since != "" {
		old = "count(*) FILTER (WHERE NOT " + since + ")"
	}
	tallies := map[pg.Name]Tally{}
	for batch := range slices.Chunk(scopes, batchTables) {
		if err := s.count(ctx, batch, old, tallies); err != nil {
			return nil, fmt.Errorf("count rows on %s: %w", s.shard, err)
		}
	}
	return tallies, nil
}

// Shared is, for each large scope with a key, a number of the target's rows whose keys the source surely has too.
// It costs a third of a comparison, and falls short where the keys differ much.
func (j Job) Shared(ctx context.Context, scopes []Scope) (map[pg.Name]int64, error) {
	w, pairs, err := j.start(ctx, scopes, false)
	if err != nil {
		return nil, err
	}
	defer w.close()
	shared := map[pg.Name]int64{}
	for _, p := range pairs {
		if _, comparable := p.schemaDifferences(j); !comparable || len(p.key) == 0 || p.small() {
			continue
		}
		err := w.holding(ctx, []*pair{p}, func() error {
			sketches, err := w.sketchKeys(ctx, p.grid(max(p.source.rows, p.target.rows)), "false")
			var rows int64
			for i := 0; i < len(sketches.source) && err == nil; i++ {
				if source, target := sketches.source[i], sketches.target[i]; unmatchedSlots(source, target) != allSlots {
					rows += min(source.Rows, target.Rows)
				}
			}
			shared[p.Table] = rows
			return err
		})
		if err != nil {
			return nil, fmt.Errorf("compare the keys of %s: %w", p.Table, err)
		}
	}
	return shared, nil
}

func (s *session) count(ctx context.Context, scopes []Scope, old string, into map[pg.Name]Tally) error {
	statements := make([]string, len(scopes))
	names := make([]pg.Name, len(scopes))
	for i, scope := range scopes {
		names[i] = scope.Table
		statements[i] = "SELECT count(*), " + old + scope.from(s)
	}
	err := s.begin(ctx, "count rows", func(opening string) error {
		if err := s.exec(ctx, opening+useIndexes); err != nil {
			return err
		}
		if err := pg.Prime(ctx, s.conn, names...); err != nil {
			return err
		}
		if err := s.exec(ctx, throughHeap); err != nil {
			return err
		}
		results, err := s.results(ctx, statements)
		if err != nil {
			return err
		}
		for i, result := range results {
			into[scopes[i].Table] = Tally{int64(wrapped(result.Rows[0][0])), int64(wrapped(result.Rows[0][1]))}
		}
		return nil
	})
	unreadable := pg.Missing(err) || pg.Code(err) == pg.UndefinedColumn
	if err != nil && !unreadable {
		return err
	}
	if err := s.end(ctx); err != nil || !unreadable || len(scopes) == 1 {
		return err
	}
	for one := range slices.Chunk(scopes, 1) {
		if err := s.count(ctx, one, old, into); err != nil {
			return err
		}
	}
	return nil
}
