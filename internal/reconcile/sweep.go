package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"strings"
)

// A server says nothing while it sums up a table. So a huge one is read in steps, each of which shows as progress.

const (
	leastRangePages = 32768 // 256 MiB
	mostSteps       = 32

	// A scan of some pages has no parallel workers of its own, but the server gives one to each branch of a UNION ALL.
	rangesPerStep = 6
)

// sweep reads a pair's rows once on each side, and counts that as a share of the work that the table has left.
// query makes a statement from its FROM and WHERE clauses, and add must sum up what several of those return.
func (w *worker) sweep(ctx context.Context, p *pair, share float64, query func(s *session, from string) string, add func(s *session, values [][]byte)) error {
	steps := min(1+p.source.pages/(rangesPerStep*cmp.Or(w.job.rangePages, leastRangePages)), mostSteps)
	rowsPerStep := int64(share*float64(p.source.rows-p.counted)) / steps
	for step := range steps {
		_, err := onBoth(ctx, w, func(ctx context.Context, s *session) (struct{}, error) {
			var branches []string
			for _, pages := range p.on(s).ranges(step, steps) {
				branches = append(branches, query(s, p.from(s)+pages))
			}
			return struct{}{}, s.scan(ctx, strings.Join(branches, " UNION ALL "), func(values [][]byte) error {
				add(s, values)
				return nil
			})
		})
		if err != nil {
			return err
		}
		if p.progress != nil {
			p.progress.Add(rowsPerStep)
			p.counted += rowsPerStep
		}
	}
	return nil
}

// ranges are the conditions that divide one step. Those of all steps cover the table, however it has grown.
func (t *table) ranges(step, steps int64) (conditions []string) {
	if steps == 1 {
		return []string{""}
	}
	all := steps * rangesPerStep
	for n := step * rangesPerStep; n < (step+1)*rangesPerStep; n++ {
		condition := fmt.Sprintf(" AND ctid >= '(%d,0)'", t.pages*n/all)
		if n+1 < all {
			condition += fmt.Sprintf(" AND ctid < '(%d,0)'", t.pages*(n+1)/all)
		}
		conditions = append(conditions, condition)
	}
	return conditions
}

func (p *pair) on(s *session) *table {
	if s.isSource {
		return p.source
	}
	return p.target
}

func (s *sides[T]) of(on *session) *T {
	if on.isSource {
		return &s.source
	}
	return &s.target
}
