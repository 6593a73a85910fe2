package load

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
	"waybill/internal/task"
)

func report(l *lane.Lane, doing string) { l.Lease.Report(string(cursor.Copying), doing) }

// firstCopy creates the tables, loads them and builds their indexes. The home
// shard's lane does the DDL, and each source shard's lane loads its own rows.
func (ld *loading) firstCopy(ctx context.Context, l *lane.Lane) error {
	whole := l.Stored().Phase == cursor.New // nothing was loaded under an earlier snapshot
	if whole {
		if err := ld.createTables(ctx, l); err != nil {
			return err
		}
	}
	if whole && l.Source.Link.Adopts {
		if err := ld.beginAdoption(ctx, l); err != nil {
			return err
		}
	}
	if err := l.Record(ctx, cursor.Anchored(ld.loaded.Landmark)); err != nil {
		return err
	}
	if err := l.TakeOver(ctx, ld.ranges); err != nil {
		return err
	}
	if whole && !l.Stored().Forked {
		if err := ld.clearEmpty(ctx, l); err != nil {
			return err
		}
	}
	if l.Stored().Phase == cursor.TablesCreated {
		complete, err := ld.copyRows(ctx, l)
		if err != nil {
			return err
		}
		whole = whole && complete
	}
	report(l, "copying large objects and extensions' rows") // to which foreign keys may refer
	if err := l.CarryAnyUnstreamed(ctx, ld.activity); err != nil {
		return err
	}
	if err := ld.buildIndexes(ctx, l); err != nil {
		return err
	}
	if !whole {
		if err := ld.complete(ctx, l); err != nil {
			return err
		}
	}
	if l.Source.Link.Adopts {
		if err := l.NoteGap(ctx, ld.Snapshot, "an adoption: the target's rows were made equal to the source's"); err != nil {
			return err
		}
	}
	l.Note(ld.loaded)
	if err := match(ctx, l, ld.Snapshot); err != nil {
		return err
	}
	l.Source.Log.Info("first copy done", "to", l.Target.Name)
	return reconcile.ForgetCopy(ctx, l.Conn, l.Source.Key.CopyID())
}

// beginAdoption treats the target's rows as another history's: they are compared, and saved before they are changed.
func (ld *loading) beginAdoption(ctx context.Context, l *lane.Lane) error {
	if err := l.Record(ctx, cursor.Adopting{}); err != nil {
		return err
	}
	if err := l.ClaimUnstreamed(ctx); err != nil || len(acceptances(l)) > 0 {
		return err
	}
	return ld.holdIfDestructive(ctx, l)
}

// complete follows a copy that was interrupted, or left out since the target had rows.
func (ld *loading) complete(ctx context.Context, l *lane.Lane) error {
	if l.Source.Link.Adopts && l.Source.Index == 0 {
		report(l, "making the target's definitions like the source's")
		if _, err := l.MendDefinitions(ctx, ld.Export, "adopt", func(pg.Finding) bool { return true }); err != nil {
			return err
		}
	}
	report(l, "writing the rows that differ")
	outcome, err := ld.equalize(ctx, l)
	if err != nil {
		return err
	}
	l.Note(cursor.Counted{RowsRecovered: outcome.Rows()})
	return l.Mirror.Refill(ctx)
}

func (ld *loading) createTables(ctx context.Context, l *lane.Lane) error {
	report(l, "creating the tables")
	if l.Mirror.Phase() == schema.Empty {
		if err := l.Record(ctx, cursor.CopyBegan(ld.Fingerprint)); err != nil {
			return err
		}
		if err := ld.createSchema(ctx, l); err != nil {
			return err
		}
	}
	l.Note(cursor.Published(ld.Published.Membership))
	return nil
}

func (ld *loading) createSchema(ctx context.Context, l *lane.Lane) error {
	if l.Source.Index != 0 {
		home := l.Source.Link.Keys[:1]
		err := ld.awaitLanes(ctx, l, home, "the home shard to create the tables", cursor.TablesCreated, cursor.RowsCopied, cursor.Ready)
		if err != nil {
			return err
		}
		return l.Mirror.Adopt(ctx, ld.Catalog)
	}
	var opening task.WaitGroup
	defer opening.Wait()
	opening.Go(func() { l.Job(ld.Export).Anticipate(ctx) })
	err := l.Mirror.Create(ctx, ld.Catalog, ld.dump)
	if _, explained := errors.AsType[*pg.UserError](state.Lasting(err)); explained {
		return state.Refusal{Err: err}
	}
	return err
}

// clearEmpty follows the takeover by a lane that has loaded nothing. It leaves a
// table stale only if an earlier owner's lane has put rows in its share.
func (ld *loading) clearEmpty(ctx context.Context, l *lane.Lane) error {
	if len(l.Stored().Stale) == 0 {
		return nil
	}
	var occupied cursor.Reconciled
	for _, placed := range ld.ranges.Placements() {
		if !slices.ContainsFunc(placed.Ranges, func(r site.Range) bool { return r.Epoch > 1 && r.OwnedBy(l.Source.Endpoint.Name) }) {
			continue
		}
		for _, leaf := range l.LeavesOf(placed.Name) {
			scope := l.Layout().Scopes([]schema.Leaf{leaf}, l.Target.Name)[0]
			tag, err := l.Conn.Exec(ctx, "SELECT FROM "+scope.Rows().SQL()+" LIMIT 1")
			if err != nil {
				return fmt.Errorf("look for an earlier owner's rows in %s: %w", leaf.Name, err)
			}
			if tag.RowsAffected() > 0 {
				occupied = append(occupied, leaf.OID)
			}
		}
	}
	l.Note(occupied)
	return l.Store(ctx)
}

// copyRows reports false if it had to leave some rows to a comparison.
func (ld *loading) copyRows(ctx context.Context, l *lane.Lane) (complete bool, err error) {
	report(l, "copying the rows")
	var rows int64
	var resumed bool
	// The tables were made for the schema of the first attempt.
	if r := l.Stored(); r.Fingerprint == ld.Fingerprint && !r.Forked && len(r.Stale) == 0 {
		err := l.Admitting(ctx, func() error {
			copied, err := l.Job(ld.Export).Copy(ctx, l.Source.Key.CopyID(), l.Layout().Scopes(l.Leaves(), l.Target.Name))
			rows, resumed = rows+copied.Rows, copied.Resumed
			return err
		})
		if err != nil && !errors.Is(err, reconcile.ErrRewritten) {
			return false, err
		}
		complete = err == nil
	}
	if !complete {
		l.Note(cursor.Published(nil)) // no table has a valid horizon
	}
	return complete && !resumed, l.Record(ctx, cursor.Copied(rows))
}

func (ld *loading) buildIndexes(ctx context.Context, l *lane.Lane) error {
	sources := l.Source.Link.Keys
	if l.Source.Index != 0 {
		return ld.awaitLanes(ctx, l, sources[:1], "the home shard to build the indexes", cursor.Ready)
	}
	if err := ld.awaitLanes(ctx, l, sources[1:], "the other source shards' rows", cursor.RowsCopied, cursor.Ready); err != nil {
		return err
	}
	report(l, "building the indexes")
	return l.Mirror.Finish(ctx, l.Target)
}

// awaitLanes waits until other source shards' lanes into this target are in one of some phases.
func (ld *loading) awaitLanes(ctx context.Context, l *lane.Lane, sources []string, what string, phases ...cursor.Phase) error {
	for attempt := 0; len(sources) > 0; attempt++ {
		arrived, err := state.CountInPhase(ctx, l.Conn, l.Source.Key.Link, sources, phases)
		if err != nil {
			return fmt.Errorf("wait for %s: %w", what, err)
		}
		if arrived == len(sources) {
			break
		}
		// The other reader may in turn be waiting for the lane that failed, which cannot start again before this one ends.
		if ld.failed.Load() {
			return fmt.Errorf("the lane to %s stopped waiting for %s, since another lane has failed", l.Target.Name, what)
		}
		report(l, "waiting for "+what)
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 10*time.Millisecond, time.Second)); err != nil {
			return err
		}
	}
	return nil
}
