package reconcile

import (
	"context"
	"slices"
	"sync"
	"testing"

	"waybill/internal/pgtest"
	"waybill/internal/progress"
)

// tape keeps every count that a task has shown.
type tape struct {
	mu     sync.Mutex
	counts []int64
}

func (m *tape) Start(string, int64, progress.Unit) progress.Task { return m }
func (m *tape) Done()                                            {}

func (m *tape) Add(n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counts = append(m.counts, n)
}

func TestAHugeTableShowsProgressAndMissesNoRow(t *testing.T) {
	t.Parallel()
	r := newRig(t, accounts+"ANALYZE account")
	r.job.rangePages = 2
	inSteps := func(work func(context.Context)) {
		t.Helper()
		var m tape
		work(progress.With(t.Context(), &m))
		if len(m.counts) < 5 || slices.Max(m.counts) > 3000 || slices.Min(m.counts) < 0 {
			t.Errorf("6,000 rows were counted as %v", m.counts)
		}
	}
	// The target's rows lie on other pages than the source's, and both its first and its last page differ.
	const damage = `UPDATE account SET note = note WHERE id % 3 = 0; DELETE FROM account WHERE id = 1;
		INSERT INTO account VALUES (9999, 0, repeat('y', 1900))`
	r.target.Exec(damage)
	inSteps(func(ctx context.Context) {
		report, err := r.now().Compare(ctx, r.scopes(), CompareOptions{RowsOnly: true})
		pgtest.Must(t, err)
		expect(t, totals(report), Outcome{Inserted: 1, Deleted: 1}, nil)
		expect(t, report.RowsCompared, 6000, nil)
	})
	r.equalize(Outcome{Inserted: 1, Deleted: 1})

	horizon := r.horizon()
	r.source.Exec("UPDATE account SET note = 'new' WHERE id % 1000 = 1; DELETE FROM account WHERE id IN (2, 6000)")
	inSteps(func(ctx context.Context) {
		outcome, err := r.now().Recover(ctx, r.scopes(), horizon)
		expect(t, outcome, Outcome{Updated: 6, Deleted: 2}, err)
	})
	r.expectEqual()
}
