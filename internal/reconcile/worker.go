package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"

	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/task"
)

const (
	smallPages = 32

	// A batch of tables shares its round trips, and is locked together.
	batchedPages = 512  // in each table
	batchPages   = 2048 // in all
	batchTables  = 50   // well within max_locks_per_transaction's share of the lock table
)

// worker is a connection to each side.
type worker struct {
	job            Job
	writing        bool
	source, target *session
	watches        []func() // the first worker's: each stops a watch over the job's locks on one side
}

func (j Job) workers() int {
	if j.Workers > 0 {
		return j.Workers
	}
	return min(max(runtime.NumCPU(), 2), 4)
}

func (j Job) open(ctx context.Context, writing bool) (*worker, error) {
	w := &worker{job: j, writing: writing}
	err := together(ctx, func(ctx context.Context) (err error) {
		w.source, err = connect(ctx, j.Source, false, j.Workers == 1)
		return err
	}, func(ctx context.Context) (err error) {
		w.target, err = connect(ctx, j.Target, writing, j.Workers == 1)
		return err
	})
	if err != nil {
		w.close()
		return nil, err
	}
	w.source.isSource = true
	return w, nil
}

// Anticipate opens the job's sessions, for a caller that has something else to wait for first. They are kept for a few seconds.
func (j Job) Anticipate(ctx context.Context) {
	task.Each([]Side{j.Source, j.Target}, func(_ int, side Side) error {
		side.Endpoint.Anticipate(ctx, j.workers())
		side.Endpoint.WatchLocks(ctx)()
		return nil
	})
}

// start opens the first worker, and pairs the scopes' tables.
func (j Job) start(ctx context.Context, scopes []Scope, writing bool) (*worker, []*pair, error) {
	watches := make([]func(), 2)
	var watching task.WaitGroup
	for i, side := range []Side{j.Source, j.Target} {
		watching.Go(func() { watches[i] = side.Endpoint.WatchLocks(ctx) })
	}
	w, err := j.open(ctx, writing)
	watching.Wait()
	if err != nil {
		(&worker{watches: watches}).close()
		return nil, nil, err
	}
	w.watches = watches
	tables, err := onBoth(ctx, w, func(ctx context.Context, s *session) (map[pg.Name]*table, error) { return s.survey(ctx, scopes) })
	pairs := make([]*pair, len(scopes))
	for i, scope := range scopes {
		pairs[i] = newPair(scope, tables.source[scope.Table], tables.target[scope.Table])
		pairs[i].throttled = j.Throttle != nil
		if err == nil && writing {
			err = pairs[i].writable(j)
		}
	}
	if err != nil {
		w.close()
		return nil, nil, err
	}
	return w, pairs, nil
}

func (w *worker) close() {
	for _, stop := range w.watches {
		defer stop()
	}
	w.source.close()
	w.target.close()
}

// holding runs work with the pairs' tables locked on both sides, and commits what it wrote.
func (w *worker) holding(ctx context.Context, pairs []*pair, work func() error) error {
	sources, targets := make([]*table, len(pairs)), make([]*table, len(pairs))
	for i, p := range pairs {
		sources[i], targets[i] = p.source, p.target
	}
	// The target goes first, so that no lock on the source is held during a wait for it.
	if err := w.target.hold(ctx, targets...); err != nil {
		return err
	}
	if err := w.source.hold(ctx, sources...); err != nil {
		return err
	}
	if err := work(); err != nil {
		return err
	}
	return together(ctx, w.source.end, w.target.end)
}

// sides holds one answer from each side.
type sides[T any] struct{ source, target T }

// onBoth asks both sides at once.
func onBoth[T any](ctx context.Context, w *worker, ask func(context.Context, *session) (T, error)) (sides[T], error) {
	var answers sides[T]
	into := func(answer *T, s *session) func(context.Context) error {
		return func(ctx context.Context) (err error) {
			*answer, err = ask(ctx, s)
			return err
		}
	}
	err := together(ctx, into(&answers.source, w.source), into(&answers.target, w.target))
	return answers, err
}

func together(ctx context.Context, steps ...func(context.Context) error) error {
	group, ctx := task.WithContext(ctx)
	for _, step := range steps {
		group.Go(func() error { return step(ctx) })
	}
	return group.Wait()
}

// share does the tasks in order, on first and as many more workers as there is work for.
func share[T any](ctx context.Context, first *worker, tasks []T, do func(context.Context, *worker, T) error) error {
	var next atomic.Int64
	drain := func(ctx context.Context, w *worker) error {
		for i := next.Add(1) - 1; i < int64(len(tasks)); i = next.Add(1) - 1 {
			if err := do(ctx, w, tasks[i]); err != nil {
				return err
			}
		}
		return nil
	}
	steps := []func(context.Context) error{func(ctx context.Context) error { return drain(ctx, first) }}
	for range min(first.job.workers(), len(tasks)) - 1 {
		steps = append(steps, func(ctx context.Context) error {
			w, err := first.job.open(ctx, first.writing)
			if err != nil {
				return err
			}
			defer w.close()
			return drain(ctx, w)
		})
	}
	return together(ctx, steps...)
}

// batches puts each large table on its own, largest first, and then the others together.
func batches(pairs []*pair) (all [][]*pair) {
	pairs = slices.Clone(pairs)
	slices.SortStableFunc(pairs, func(a, b *pair) int { return cmp.Compare(b.totalPages(), a.totalPages()) })
	var pages int64 // of the last batch
	for _, p := range pairs {
		last := len(all) - 1
		if pages += p.totalPages(); last < 0 || !all[last][0].batched() || len(all[last]) == batchTables || pages > batchPages {
			all, last, pages = append(all, nil), last+1, p.totalPages()
		}
		all[last] = append(all[last], p)
	}
	return all
}

// estimatedRows leaves out those that progress has counted.
func estimatedRows(pairs []*pair) (rows int64) {
	for _, p := range pairs {
		rows += p.source.rows - p.counted
	}
	return rows
}

// show starts the progress of some work on pairs. The caller must Finish each of them, and call Done.
func (j Job) show(ctx context.Context, activity progress.Activity, pairs []*pair) *progress.Tables {
	task := j.Gauge.Start(ctx, activity, j.lane(), len(pairs), estimatedRows(pairs))
	for _, p := range pairs {
		p.progress = task
	}
	return task
}

// digests digests a batch on both sides at once. Several tables take one round trip.
func (w *worker) digests(ctx context.Context, pairs []*pair) (sides[[]Digest], error) {
	if p := pairs[0]; !p.batched() {
		digests := sides[[]Digest]{make([]Digest, 1), make([]Digest, 1)}
		err := w.sweep(ctx, p, 1, func(s *session, from string) string { return "SELECT " + s.digest(p.columns) + from },
			func(s *session, values [][]byte) { (*digests.of(s))[0].add(parseDigest(values[0], values[1])) })
		if err != nil {
			return digests, fmt.Errorf("digest table %s (%s): %w", p.Table, w.job.lane(), err)
		}
		return digests, nil
	}
	return onBoth(ctx, w, func(ctx context.Context, s *session) ([]Digest, error) {
		statements := make([]string, len(pairs))
		for i, p := range pairs {
			statements[i] = "SELECT " + s.digest(p.columns) + p.from(s)
		}
		results, err := s.results(ctx, statements)
		if err != nil {
			return nil, fmt.Errorf("digest tables on %s, from %s on: %w", s.shard, pairs[0].Table, err)
		}
		digests := make([]Digest, len(pairs))
		for i, result := range results {
			digests[i] = parseDigest(result.Rows[0][0], result.Rows[0][1])
		}
		return digests, nil
	})
}
