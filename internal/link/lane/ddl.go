package lane

import (
	"context"
	"errors"
	"fmt"
	"time"

	"waybill/internal/apply"
	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/history"
	"waybill/internal/pg"
	"waybill/internal/rows"
	"waybill/internal/schema"
)

// binding is how one description of a source table is written to the target.
type binding struct {
	table *apply.Table // nil if the stream cannot keep the table right
	sieve rows.Sieve   // nil if every change is the lane's

	history *history.Table // nil unless the lane records the table
}

func (b *batcher) bind(ctx context.Context, rel *change.Relation) (*binding, error) {
	l := b.lane
	if bound, known := l.tables[rel]; known {
		return bound, nil
	}
	if err := b.settle(ctx); err != nil {
		return nil, err
	}
	bound := &binding{}
	leaf, known := l.Mirror.Table(rel.OID)
	if placed := l.Source.Layout.OnSource(leaf); known && placed != nil {
		bound.sieve = l.Layout().Supplied(leaf).Sieve(rel)
		if bound.sieve == nil && l.ranges.superseded[placed.Name] {
			bound.sieve = func(change.Change) rows.Side { return rows.Unknown }
		}
	}
	var err error
	if known && (!l.Stored().IsStale(rel.OID) || l.Preload.Records(rel.OID)) {
		err = l.lookUp(ctx, bound, rel, leaf)
	}
	if known && bound.history == nil && l.records(leaf) {
		bound.history = history.Named(leaf.Name, leaf.Root)
	}
	if err == nil {
		l.tables[rel] = bound
	}
	return bound, err
}

func (l *Lane) lookUp(ctx context.Context, bound *binding, rel *change.Relation, leaf schema.Leaf) error {
	target, err := l.describe(ctx, leaf.Name)
	if err != nil || target == nil {
		return err
	}
	if l.stream.Binary && !target.Binary() {
		return fmt.Errorf("table %s: %w", leaf.Name, capture.ErrNeedsText)
	}
	truncated := rows.Filter(l.Layout().Truncated(leaf, l.Target.Name))
	bound.table, err = apply.Bind(rel, target, truncated)
	if _, mismatch := errors.AsType[*apply.MismatchError](err); mismatch {
		l.Source.Log.Debug("a table no longer fits its stream", "to", l.Target.Name, "reason", err)
		return nil
	}
	if err == nil && l.records(leaf) {
		bound.history, err = l.recorder.Bind(ctx, rel, target, truncated)
	}
	return err
}

// ddlError is DDL that the target refused.
type ddlError struct{ error }

func (e ddlError) Unwrap() error { return e.error }

// followDDL applies the schema changes that the stream has described since the last row.
func (b *batcher) followDDL(ctx context.Context) error {
	if len(b.ddl) == 0 {
		return nil
	}
	return b.applyDDL(ctx)
}

func (b *batcher) applyDDL(ctx context.Context) error {
	l := b.lane
	if err := b.catchUp(ctx); err != nil {
		return err
	}
	if err := b.write(ctx); err != nil {
		return err
	}
	if err := l.keepRewritten(ctx, b.ddl); err != nil {
		return err
	}
	effects, err := l.Alter(ctx, func() (schema.Effects, error) { return l.Mirror.Apply(ctx, b.ddl) })
	if err != nil {
		return ddlError{err}
	}
	l.Note(cursor.Staled(effects.Stale))
	action, err := l.Do(ctx, cursor.Altered{Doubt: effects.Doubt || effects.Unsettled, Waiting: effects.Waiting})
	b.ddl, b.due = nil, action == cursor.Commit
	return err
}

// awaitSchema holds the lane, with no transaction open, at DDL that would break the lanes that have not reached it.
func (b *batcher) awaitSchema(ctx context.Context) error {
	var ahead lookAhead
	for attempt := 0; b.lane.machine.AwaitsSchema(); attempt++ {
		if attempt == 0 {
			ahead.due = time.Now().Add(lookAheadEvery)
		} else {
			if err := ahead.step(ctx, b.lane); err != nil {
				return err
			}
			if err := pg.Sleep(ctx, pg.Backoff(attempt, 10*time.Millisecond, 500*time.Millisecond)); err != nil {
				return err
			}
		}
		if err := b.applyDDL(ctx); err != nil {
			return err
		}
		if err := b.commit(ctx); err != nil {
			return err
		}
		b.lane.Report()
	}
	return nil
}
