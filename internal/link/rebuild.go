package link

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// picture is the source as of one snapshot.
type picture struct {
	conn        *pgx.Conn // keeps the snapshot alive
	snapshot    pg.Export
	published   schema.Published // as of just before the snapshot
	fingerprint string
	catalog     *schema.Catalog // nil if every lane's schema matches the fingerprint
	ranges      *site.Map       // the source shard's own copy, for a copy or a recovery
	after       heartbeat       // written after the snapshot, for a copy or a recovery
	failed      atomic.Bool     // loading some lane from it has failed

	targetRanges *site.Map // with its tables called as they are in the snapshot
}

// rebuild loads the lanes that the stream alone cannot bring up to date, all
// from one snapshot: by a first copy, or by a recovery.
func (s *session) rebuild(ctx context.Context, lanes []*lane) error {
	lanes = slices.DeleteFunc(slices.Clone(lanes), func(l *lane) bool { return !l.needsRebuild() })
	if len(lanes) == 0 {
		return nil
	}
	s.busy.Add(1)
	defer s.busy.Add(-1)
	return s.source.With(ctx, func(conn *pgx.Conn) error {
		p := &picture{conn: conn}
		if err := s.photographWhole(ctx, p, lanes); err != nil {
			return err
		}
		// A history that has this heartbeat has everything in the snapshot.
		var err error
		if p.after, err = s.beats.write(ctx, rand.Text()); err != nil {
			return err
		}
		mark := landmark{Cluster: s.history.Cluster, Timeline: s.history.Timeline, Heartbeat: p.after.id, Horizon: p.snapshot.Xmin}
		script := s.dumpOnce(ctx, p)
		return errors.Join(eachLane(lanes, func(l *lane) (err error) {
			accepted := l.acceptances()
			if l.record.Recovery != "" && len(accepted) == 0 {
				err = l.holdIfDestructive(ctx, p)
			}
			switch {
			case err != nil:
			case l.record.Phase == phaseReady:
				err = l.recover(ctx, p, mark, accepted)
			case s.adopting:
				err = l.adopt(ctx, p, mark)
			default:
				err = l.firstCopy(ctx, p, mark, script)
			}
			if err != nil {
				p.failed.Store(true)
			}
			return err
		})...)
	})
}

// photographWhole waits out a move's fence, during which no lane's share has the range.
func (s *session) photographWhole(ctx context.Context, p *picture, lanes []*lane) error {
	return s.awaitOpen(ctx, lanes, errSourceMoving, func() error {
		if err := s.photograph(ctx, p); err != nil || !isClosing(p.ranges, s.source.Name) {
			return err
		}
		if _, err := p.conn.Exec(ctx, "ROLLBACK"); err != nil {
			return err
		}
		return errSourceMoving
	})
}

func (s *session) photograph(ctx context.Context, p *picture) (err error) {
	if p.published, err = s.publish(ctx, p.conn); err != nil {
		return err
	}
	if p.snapshot, err = pg.ExportSnapshot(ctx, p.conn); err != nil {
		return err
	}
	if p.fingerprint, err = schema.Fingerprint(ctx, p.conn); err != nil {
		return err
	}
	if p.targetRanges, err = s.requirePlacing(ctx, p.conn); err != nil {
		return err
	}
	if p.ranges, err = site.ReadMap(ctx, p.conn, s.link.From); err != nil {
		return err
	}
	p.catalog, err = schema.Describe(ctx, p.conn, s.link.selection())
	return err
}

// recover makes the target equal to the picture without the stream. It is
// idempotent, so a recovery that is killed starts again from the same horizon.
func (l *lane) recover(ctx context.Context, p *picture, mark landmark, accepted []request) error {
	l.attendant.set(Recovering, l.record.Recovery)
	l.log.Info("recovering", "to", l.target.Name, "reason", l.record.Recovery)
	if l.published == nil {
		l.published = p.published.Membership // lost with the lane's record; the verification that follows covers the guess
	}
	if l.mirror.Phase() == schema.Empty { // a range move made this shard
		if err := l.mirror.Adopt(ctx, p.catalog); err != nil {
			return err
		}
	}
	if err := l.takeOver(ctx, p); err != nil {
		return err
	}
	outcome, err := l.mend(ctx, p, mark)
	if err != nil {
		return err
	}
	l.record.Recoveries++
	l.record.RowsRecovered += outcome.Rows()
	l.log.Info("recovered", "to", l.target.Name, "rows", outcome.Rows())
	if err := l.resumeFrom(ctx, p, mark); err != nil {
		return err
	}
	for _, r := range accepted {
		if err := l.attendant.answer(ctx, r, answer{Outcome: outcome}); err != nil {
			return err
		}
	}
	return nil
}

// mend is the work of a recovery: schema first, then rows by horizon wherever that is valid.
func (l *lane) mend(ctx context.Context, p *picture, mark landmark) (outcome reconcile.Outcome, err error) {
	if err := l.anchor(ctx, mark); err != nil {
		return outcome, err
	}
	if !l.record.Forked {
		return l.converge(ctx, p, l.job(p.snapshot), l.mirror.Converge)
	}
	return l.saving(l.job(p.snapshot), "fork", func(job reconcile.Job) (outcome reconcile.Outcome, err error) {
		// Which rows only the target has is not known yet, so a table that DDL rewrites is saved whole.
		var whole int64
		saved := map[pg.Name]bool{}
		saveWhole := func(ctx context.Context, table pg.Name) error {
			if saved[table] {
				return nil
			}
			rows, err := job.Saver.SaveTable(ctx, l.conn.PgConn(), table, "rewritten")
			saved[table], whole = true, whole+rows
			return err
		}
		l.mirror.BeforeLoss = saveWhole
		defer func() { l.mirror.BeforeLoss = nil }()
		// Rebase, since another history has given the same OIDs to other objects.
		outcome, err = l.converge(ctx, p, job, l.mirror.Rebase)
		for _, leaf := range l.mirror.Leaves() {
			if err == nil && l.record.isStale(leaf.OID) {
				err = saveWhole(ctx, leaf.Name) // it is reloaded later, by a job that saves nothing
			}
		}
		outcome.Saved += whole
		return outcome, err
	})
}

func (l *lane) converge(ctx context.Context, p *picture, job reconcile.Job,
	converge func(context.Context, *schema.Catalog) (schema.Effects, error),
) (outcome reconcile.Outcome, err error) {
	stopWatch := l.target.WatchLocks(ctx)
	_, err = l.alter(func() (schema.Effects, error) { return converge(ctx, p.catalog) })
	stopWatch()
	if err != nil {
		return outcome, err
	}
	byHorizon, byDigest := l.splitByHorizon(p.published.Membership)
	moved, err := l.tolerantly(byHorizon, func(scopes []reconcile.Scope) error {
		done, err := job.Recover(ctx, scopes, l.record.Horizon)
		outcome.Add(done)
		return err
	})
	if err != nil {
		return outcome, err
	}
	done, alsoMoved, err := l.equalize(ctx, job, byDigest)
	outcome.Add(done)
	l.record.Stale, l.record.Drift = nil, nil
	l.record.markStale(slices.Concat(moved, alsoMoved)...)
	return outcome, err
}

// splitByHorizon separates the tables whose every change below the horizon was shipped.
func (l *lane) splitByHorizon(now membership) (valid, invalid []schema.Leaf) {
	// A publication made anew has no entry in common with the old one, and says nothing against a table.
	renewed := true
	for table, entry := range l.published {
		renewed = renewed && now[table] != entry
	}
	for _, leaf := range l.mirror.Leaves() {
		entry, published := l.published[leaf.OID]
		_, drifted := l.record.Drift[leaf.OID]
		if published && (renewed || now[leaf.OID] == entry) && !drifted && !l.record.Forked && !l.record.isStale(leaf.OID) {
			valid = append(valid, leaf)
		} else {
			invalid = append(invalid, leaf)
		}
	}
	return valid, invalid
}

// anchor stores the heartbeat before any row is written, so that a fork in the
// middle of the work is noticed. The horizon stays the old one.
func (l *lane) anchor(ctx context.Context, mark landmark) error {
	mark.Horizon = l.record.Horizon
	l.record.landmark, l.cursor.last = mark, change.Txn{LSN: l.floor}
	l.record.Source, l.record.Held = l.sourceNow(), ""
	return l.save(ctx)
}

func (l *lane) equalize(ctx context.Context, job reconcile.Job, leaves []schema.Leaf) (outcome reconcile.Outcome, moved []change.OID, err error) {
	moved, err = l.tolerantly(leaves, func(scopes []reconcile.Scope) error {
		done, err := job.Equalize(ctx, scopes)
		outcome.Add(done)
		return err
	})
	return outcome, moved, err
}

// tolerantly runs work on the lane's share of tables, and returns those that
// were rewritten after the snapshot. Otherwise one table that is truncated every
// minute would keep a long job from ever ending.
func (l *lane) tolerantly(leaves []schema.Leaf, work func([]reconcile.Scope) error) ([]change.OID, error) {
	return l.placed().tolerantlyFor(l.target.Name, leaves, work)
}

func (p placing) tolerantlyFor(target string, leaves []schema.Leaf, work func([]reconcile.Scope) error) ([]change.OID, error) {
	scopes := p.scopes(leaves, target)
	if len(scopes) == 0 {
		return nil, nil
	}
	if err := work(scopes); !errors.Is(err, reconcile.ErrRewritten) {
		return nil, err
	}
	if len(leaves) == 1 {
		return []change.OID{leaves[0].OID}, nil
	}
	first, err := p.tolerantlyFor(target, leaves[:len(leaves)/2], work)
	if err != nil {
		return nil, err
	}
	second, err := p.tolerantlyFor(target, leaves[len(leaves)/2:], work)
	return append(first, second...), err
}

// resumeFrom sets the cursor to the picture's snapshot, which the target now equals.
func (l *lane) resumeFrom(ctx context.Context, p *picture, mark landmark) error {
	r := &l.record
	r.Phase, r.landmark, r.Source = phaseReady, mark, l.sourceNow()
	r.Snapshot, r.SnapshotUntil = p.snapshot.String(), p.after.snapshot.Xmax
	r.Recovery, r.Forked, r.CarefulUntil, r.Blocked = "", false, 0, ""
	l.cursor.last, l.listening = change.Txn{LSN: l.floor}, false
	return l.matched(ctx, p)
}

// matched stores that the target has the picture's schema, and the rows of all but the stale tables.
func (l *lane) matched(ctx context.Context, p *picture) error {
	if err := l.enrolTarget(ctx, p); err != nil {
		return err
	}
	l.record.Placed = l.assignments(l.mirror.Leaves())
	l.record.Fingerprint, l.record.Polled = p.fingerprint, nil
	for _, leaf := range l.mirror.Leaves() {
		if why, polled := p.published.Polled[leaf.OID]; polled {
			l.record.Polled = append(l.record.Polled, fmt.Sprintf("%s is compared from time to time, not streamed: %s", leaf.Name, why))
		} else if _, streamed := p.published.Membership[leaf.OID]; !streamed {
			l.record.markStale(leaf.OID) // it came too late to be published before the snapshot
		}
	}
	if len(l.record.Stale) == 0 {
		if err := l.mirror.Settle(ctx); err != nil {
			return err
		}
	}
	l.forgetTables()
	if l.published != nil && maps.Equal(l.published, p.published.Membership) {
		return l.save(ctx)
	}
	l.published = p.published.Membership
	return l.save(ctx, membershipStatement(l.key, l.published))
}
