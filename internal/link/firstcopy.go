package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// dumpOnce runs pg_dump for the first lane that needs it.
func (s *session) dumpOnce(ctx context.Context, p *picture) func() (*schema.Script, error) {
	return sync.OnceValues(func() (*schema.Script, error) {
		return schema.Dump(ctx, s.source, p.snapshot.ID, s.link.selection())
	})
}

// firstCopy creates the tables, loads them and builds their indexes. The home
// shard's lane does the DDL, and each source shard's lane loads its own rows.
func (l *lane) firstCopy(ctx context.Context, p *picture, mark landmark, script func() (*schema.Script, error)) error {
	whole := l.record.Phase == phaseNew // nothing was loaded under an earlier snapshot
	if whole {
		if err := l.createTables(ctx, p, mark, script); err != nil {
			return err
		}
	} else if err := l.anchor(ctx, mark); err != nil {
		return err
	}
	takeOver := l.takeOver
	if whole {
		takeOver = l.takeOverEmpty
	}
	if err := takeOver(ctx, p); err != nil {
		return err
	}
	if l.record.Phase == phaseCopying {
		complete, err := l.copyRows(ctx, p)
		if err != nil {
			return err
		}
		whole = whole && complete
	}
	if err := l.buildIndexes(ctx, p); err != nil {
		return err
	}
	if !whole {
		l.attendant.set(Copying, "adding what changed while the first copy was interrupted")
		if _, err := l.mend(ctx, p, mark); err != nil {
			return err
		}
	}
	if err := l.resumeFrom(ctx, p, mark); err != nil {
		return err
	}
	l.log.Info("first copy done", "to", l.target.Name)
	return reconcile.ForgetCopy(ctx, l.conn, l.key.copyID())
}

func (k laneKey) copyID() string { return k.link + "/" + k.source }

func (l *lane) createTables(ctx context.Context, p *picture, mark landmark, script func() (*schema.Script, error)) error {
	l.attendant.set(Copying, "creating the tables")
	if err := pg.Migrate(ctx, l.conn, reconcile.Component); err != nil {
		return err
	}
	// The fingerprint goes first: with it, a crash cannot make these tables look like a lost record's.
	interrupted := l.mirror.Phase() != schema.Empty
	if !interrupted {
		l.record.Fingerprint = p.fingerprint
		if err := l.save(ctx); err != nil {
			return err
		}
		if err := l.createSchema(ctx, p, script); err != nil {
			return err
		}
	}
	l.record.Phase, l.record.Horizon, l.published = phaseCopying, mark.Horizon, p.published.Membership
	if err := l.anchor(ctx, mark); err != nil {
		return err
	}
	return l.save(ctx, membershipStatement(l.key, l.published))
}

func (l *lane) createSchema(ctx context.Context, p *picture, script func() (*schema.Script, error)) error {
	if !l.home {
		if err := l.awaitLanes(ctx, p, l.link.keys[:1], "the home shard to create the tables", phaseCopying, phaseCopied, phaseReady); err != nil {
			return err
		}
		return l.mirror.Adopt(ctx, p.catalog)
	}
	dump, err := script()
	if err == nil {
		err = l.mirror.Create(ctx, dump, p.catalog)
	}
	if _, explained := errors.AsType[*pg.UserError](err); explained && !pg.Unavailable(err) && !passing(err) {
		return refusal{err}
	}
	return err
}

// copyRows reports false if it had to leave the rows to a comparison by digest.
func (l *lane) copyRows(ctx context.Context, p *picture) (complete bool, err error) {
	l.attendant.set(Copying, "copying the rows")
	leaves := l.mirror.Leaves()
	// The tables were made for the schema of the first attempt.
	if complete = l.record.Fingerprint == p.fingerprint && !l.record.Forked && len(l.record.Stale) == 0; complete {
		copied, err := l.job(p.snapshot).Copy(ctx, l.key.copyID(), l.placed().scopes(leaves, l.target.Name))
		if complete = err == nil; err != nil && !errors.Is(err, reconcile.ErrRewritten) {
			return false, err
		}
		l.cursor.rowsApplied += copied.Rows
	}
	if !complete {
		l.published = nil // no table has a valid horizon
	}
	l.record.Phase = phaseCopied
	return complete, l.save(ctx, membershipStatement(l.key, l.published))
}

func (l *lane) buildIndexes(ctx context.Context, p *picture) error {
	if !l.home {
		return l.awaitLanes(ctx, p, l.link.keys[:1], "the home shard to build the indexes", phaseReady)
	}
	if err := l.awaitLanes(ctx, p, l.link.keys, "the other source shards' rows", phaseCopied, phaseReady); err != nil {
		return err
	}
	l.attendant.set(Copying, "building the indexes")
	return l.mirror.Finish(ctx, l.target)
}

// awaitLanes waits until other source shards' lanes into this target are in one of some phases.
func (l *lane) awaitLanes(ctx context.Context, p *picture, sources []string, what string, phases ...phase) error {
	sources = slices.DeleteFunc(slices.Clone(sources), func(source string) bool { return source == l.key.source })
	for attempt := 0; len(sources) > 0; attempt++ {
		var arrived int
		err := l.conn.QueryRow(ctx, "SELECT count(*) FROM waybill.lane WHERE link = $1 AND source = ANY ($2) AND phase = ANY ($3)",
			l.key.link, sources, phases).Scan(&arrived)
		if err != nil {
			return fmt.Errorf("wait for %s: %w", what, err)
		}
		if arrived == len(sources) {
			break
		}
		// The other reader may in turn be waiting for the lane that failed, which cannot start again before this one ends.
		if p.failed.Load() {
			return fmt.Errorf("the lane to %s stopped waiting for %s, since another lane has failed", l.target.Name, what)
		}
		l.attendant.set(Copying, "waiting for "+what)
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 10*time.Millisecond, time.Second)); err != nil {
			return err
		}
	}
	return nil
}
