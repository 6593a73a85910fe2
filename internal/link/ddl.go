package link

import (
	"context"
	"errors"
	"fmt"
	"time"

	"waybill/internal/apply"
	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// bind finds the target table of a change. It returns nil for a table that the
// stream cannot keep right, after marking that stale.
func (l *lane) bind(ctx context.Context, c change.Change) (*apply.Table, error) {
	table, known := l.tables[c.Relation]
	if known && c.Op != opStale {
		return table, nil
	}
	table = nil
	if c.Op != opStale && !l.record.isStale(c.Relation.OID) {
		var err error
		if table, err = l.lookUp(ctx, c.Relation); err != nil {
			return nil, err
		}
	}
	if table == nil && !l.record.isStale(c.Relation.OID) {
		l.record.markStale(c.Relation.OID)
		l.tables, l.dirty = nil, true
	}
	if l.tables == nil {
		l.tables = map[*change.Relation]*apply.Table{}
	}
	l.tables[c.Relation] = table
	return table, nil
}

func (l *lane) lookUp(ctx context.Context, rel *change.Relation) (*apply.Table, error) {
	leaf, known := l.mirror.Table(rel.OID)
	if !known {
		return nil, nil
	}
	tables, err := pg.LoadTables(ctx, l.conn, leaf.Name)
	target := tables[leaf.Name]
	if err != nil || target == nil {
		return nil, err
	}
	if l.feed.binary && !target.Binary() {
		return nil, fmt.Errorf("table %s: %w", leaf.Name, capture.ErrNeedsText)
	}
	table, err := apply.Bind(rel, target, l.placed().truncated(leaf, l.target.Name))
	if _, mismatch := errors.AsType[*apply.MismatchError](err); mismatch {
		l.log.Debug("a table no longer fits its stream", "to", l.target.Name, "reason", err)
		return nil, nil
	}
	return table, err
}

func (l *lane) forgetTables() {
	l.tables, l.sieves = nil, nil
	l.writer.Forget()
}

// ddlError is DDL that the target refused.
type ddlError struct{ error }

func (e ddlError) Unwrap() error { return e.error }

// followDDL applies the schema changes that the stream has described since the last row.
func (l *lane) followDDL(ctx context.Context) error {
	if len(l.ddl) == 0 {
		return nil
	}
	return l.applyDDL(ctx)
}

func (l *lane) applyDDL(ctx context.Context) error {
	if err := l.write(ctx, l.head()); err != nil {
		return err
	}
	effects, err := l.alter(func() (schema.Effects, error) { return l.mirror.Apply(ctx, l.ddl) })
	if err != nil {
		return ddlError{err}
	}
	if effects.Doubt || effects.Unsettled {
		l.record.Fingerprint = "" // so the catalogs are compared at the next chance
	}
	l.record.markStale(effects.Stale...)
	// Some DDL cannot be used until it commits, and all of it holds strong locks.
	l.ddl, l.waiting, l.dirty, l.boundary = nil, effects.Waiting, true, true
	l.forgetTables()
	return nil
}

// awaitOtherSources holds the lane, with no transaction open, at DDL that would
// break the lanes that have not reached it.
func (l *lane) awaitOtherSources(ctx context.Context) error {
	for attempt := 0; l.waiting != ""; attempt++ {
		if attempt > 0 {
			l.report()
			if err := pg.Sleep(ctx, pg.Backoff(attempt, 10*time.Millisecond, 500*time.Millisecond)); err != nil {
				return err
			}
		}
		if err := l.applyDDL(ctx); err != nil {
			return err
		}
		l.moved = true
		if err := l.commit(ctx); err != nil {
			return err
		}
		l.report()
	}
	return nil
}
