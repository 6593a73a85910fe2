package lane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// maxStaleRounds is how many reconciles a table may outlast. They are spread over about half a minute.
const maxStaleRounds = 16

// Admitting runs work, which copies or mends rows. If the target rejects some by a check that the
// source's own rows need not pass, it lifts that and runs work again. The schema must be settled afterwards.
func (l *Lane) Admitting(ctx context.Context, work func() error) error {
	for {
		err := work()
		failed, ok := errors.AsType[*reconcile.TableError](err)
		if !ok {
			return err
		}
		leaves := l.Leaves()
		at := slices.IndexFunc(leaves, func(leaf schema.Leaf) bool { return leaf.Name == failed.Table })
		if at < 0 || !l.Mirror.Excuses(leaves[at].OID, err) {
			return err
		}
		if l.Stored().Phase == cursor.Ready { // a first copy ends by settling in any case
			l.Note(cursor.Altered{Doubt: true})
			if err := l.Store(ctx); err != nil {
				return err
			}
		}
		lifted, liftErr := l.Mirror.Lift(ctx, leaves[at].OID, err)
		l.ForgetTables()
		if liftErr != nil || !lifted {
			return cmp.Or(liftErr, err)
		}
	}
}

// Mending is Admitting for work that nothing follows, so it puts the checks back itself.
func (l *Lane) Mending(ctx context.Context, work func() error) error {
	before := cursor.Matched{Fingerprint: l.Stored().Fingerprint, Polled: l.Stored().Polled}
	err := l.Admitting(ctx, work)
	if err != nil || l.Stored().Fingerprint == before.Fingerprint {
		return err
	}
	if err := l.Mirror.Settle(ctx); err != nil {
		return err
	}
	l.ForgetTables()
	return l.Record(ctx, before)
}

// RequireProgress follows each reconcile of the stale tables. It fails if one of them stays stale through too many.
func (l *Lane) RequireProgress() error {
	earlier := l.staleFor
	l.staleFor = map[change.OID]int{}
	var err error
	for _, table := range l.Stored().Stale {
		if l.staleFor[table] = earlier[table]; l.Preload.Has(table) {
			continue // its reconcile has yet to begin
		}
		l.staleFor[table]++
		if leaf, known := l.Mirror.Table(table); known && l.staleFor[table] >= maxStaleRounds {
			err = fmt.Errorf("table %s was truncated, rewritten or altered under each of the last %d snapshots", leaf.Name, maxStaleRounds)
		}
	}
	return err
}
