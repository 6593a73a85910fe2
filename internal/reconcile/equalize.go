package reconcile

import (
	"context"
	"fmt"
	"strings"
	"sync"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/progress"
)

// Equalize makes the target's scopes equal to the source's, by digest. It writes
// only the rows that differ, each table's in one transaction. After an error, the
// Outcome counts the tables that were committed.
func (j Job) Equalize(ctx context.Context, scopes []Scope) (Outcome, error) {
	return j.reconcile(ctx, progress.Reconciling, scopes, "")
}

// Recover is Equalize for a target that already has every change below the
// horizon. It hashes only the keys of older rows, which finds the deletes. Small
// and keyless tables go by digest, as all do if the horizon is 0 or out of reach.
func (j Job) Recover(ctx context.Context, scopes []Scope, horizon change.XID) (Outcome, error) {
	return j.reconcile(ctx, progress.Recovering, scopes, sinceSQL(horizon, j.Source.Snapshot.Snapshot))
}

func (j Job) reconcile(ctx context.Context, activity progress.Activity, scopes []Scope, since string) (Outcome, error) {
	if len(scopes) == 0 {
		return Outcome{}, nil
	}
	first, pairs, err := j.start(ctx, scopes, true)
	if err != nil {
		return Outcome{}, err
	}
	defer first.close()
	task := j.show(ctx, activity, pairs)
	defer task.Done()

	var mu sync.Mutex
	var total Outcome
	err = share(ctx, first, batches(pairs), func(ctx context.Context, w *worker, batch []*pair) error {
		defer func() { task.Finish(len(batch), estimatedRows(batch)) }()
		unsettled, err := w.dropEqual(ctx, batch)
		for _, p := range unsettled {
			outcome, err := w.repair(ctx, p, func() (Outcome, error) { return w.reconcileTable(ctx, p, since) })
			if err != nil {
				return err
			}
			mu.Lock()
			total.Add(outcome)
			mu.Unlock()
		}
		return err
	})
	return total, err
}

func (j Job) lane() string { return j.Source.Endpoint.Name + " -> " + j.Target.Endpoint.Name }

// dropEqual leaves out of a batch of several tables those that need no work.
func (w *worker) dropEqual(ctx context.Context, batch []*pair) ([]*pair, error) {
	if len(batch) == 1 {
		return batch, nil
	}
	var digests sides[[]Digest]
	err := w.holding(ctx, batch, func() (err error) {
		digests, err = w.digests(ctx, batch)
		return err
	})
	if err != nil {
		return nil, err
	}
	var unequal []*pair
	for i, p := range batch {
		if digests.source[i] != digests.target[i] {
			unequal = append(unequal, p)
		}
	}
	return unequal, nil
}

// repair commits what work writes to one table.
func (w *worker) repair(ctx context.Context, p *pair, work func() (Outcome, error)) (Outcome, error) {
	var outcome Outcome
	err := w.holding(ctx, []*pair{p}, func() (err error) {
		outcome, err = work()
		return err
	})
	if err != nil {
		return Outcome{}, &TableError{p.Table, err, "reconcile", w.job.lane()}
	}
	return outcome, nil
}

func (w *worker) reconcileTable(ctx context.Context, p *pair, since string) (Outcome, error) {
	results, err := w.target.results(ctx, []string{"SELECT" + p.from(w.target) + " LIMIT 1"})
	if err != nil {
		return Outcome{}, err
	}
	if results[0].CommandTag.RowsAffected() == 0 {
		return w.fill(ctx, p)
	}
	var todo plan
	defer todo.reset()
	if since != "" && len(p.key) > 0 && !p.small() {
		filters, surplus, err := w.narrowByHorizon(ctx, p, since)
		if err == nil {
			err = w.diff(ctx, p, filters, todo.add)
		}
		if err != nil {
			return Outcome{}, err
		}
		if todo.surplus == surplus {
			return w.write(ctx, p, &todo)
		}
		todo.reset() // several keys passed for one, by a one in a million chance
	}
	filters, err := w.narrowByDigest(ctx, p, max(p.source.rows, p.target.rows))
	if err == nil {
		err = w.diff(ctx, p, filters, todo.add)
	}
	if err != nil {
		return Outcome{}, err
	}
	return w.write(ctx, p, &todo)
}

// fill copies into an empty scope.
func (w *worker) fill(ctx context.Context, p *pair) (Outcome, error) {
	results, err := w.source.results(ctx, []string{"SELECT" + p.from(w.source) + " LIMIT 1"})
	if err != nil || results[0].CommandTag.RowsAffected() == 0 {
		return Outcome{}, err
	}
	if err := w.job.claim(ctx, w.target); err != nil {
		return Outcome{}, err
	}
	rows, err := w.copyRows(ctx, p, "true", nil)
	return Outcome{Inserted: rows}, err
}

// Mend makes the target's rows with the given keys equal to the source's. A key
// is text, in the order of the target's Table.Key. If one of the rows needs a
// unique value that some other row holds, and the source is a snapshot, the whole
// scope is equalized instead.
func (j Job) Mend(ctx context.Context, scope Scope, keys [][]string) (Outcome, error) {
	if len(keys) == 0 {
		return Outcome{}, nil
	}
	outcome, err := j.mend(ctx, scope, keys)
	if code := pg.Code(err); (code == pg.UniqueViolation || code == exclusionViolation) && j.Source.Snapshot.ID != "" {
		return j.Equalize(ctx, []Scope{scope})
	}
	return outcome, err
}

func (j Job) mend(ctx context.Context, scope Scope, keys [][]string) (Outcome, error) {
	w, pairs, err := j.start(ctx, []Scope{scope}, true)
	if err != nil {
		return Outcome{}, err
	}
	defer w.close()
	p := pairs[0]
	match, err := p.matchKeys(keys)
	if err != nil {
		return Outcome{}, err
	}
	return w.repair(ctx, p, func() (Outcome, error) {
		// The target is still read from its heap: a bad index is one reason for a row not to be found.
		if err := w.source.exec(ctx, useIndexes); err != nil {
			return Outcome{}, err
		}
		var todo plan
		defer todo.reset()
		if err := w.diff(ctx, p, []filter{{sql: func(*session) string { return match }}}, todo.add); err != nil {
			return Outcome{}, err
		}
		return w.write(ctx, p, &todo)
	})
}

// matchKeys is a condition on table t. It uses the key's own equality, so that it
// also finds a row whose key is spelled another way, as 1.00 for 1.0.
func (p *pair) matchKeys(keys [][]string) (string, error) {
	rows := make([]string, len(keys))
	for i, key := range keys {
		if len(key) != len(p.key) || len(key) == 0 {
			return "", fmt.Errorf("table %s has %d key columns, but was given a key of %d: %w", p.Table, len(p.key), len(key), ErrRewritten)
		}
		values := make([]string, len(key))
		for part, text := range key {
			values[part] = pg.Literal(text)
		}
		rows[i] = "(" + strings.Join(values, ", ") + ")"
	}
	conditions := make([]string, len(p.key))
	for part, c := range p.key {
		conditions[part] = c.Matches("t."+pg.Ident(c.Name), p.equals[part], fmt.Sprintf("k.column%d", part+1))
	}
	return "EXISTS (SELECT FROM (VALUES " + strings.Join(rows, ", ") + ") k WHERE " + strings.Join(conditions, " AND ") + ")", nil
}
