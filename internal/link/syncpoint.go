package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// syncPoint is a source snapshot, with lanes held at exactly that position.
type syncPoint struct {
	picture
	lanes []*lane
}

// atSyncPoint holds the lanes, brings their schemas and stale tables into line,
// and runs work. The snapshot lives on conn, and outlasts the hold.
func (f *feed) atSyncPoint(ctx context.Context, conn *pgx.Conn, poll bool, work func(*syncPoint) error) error {
	f.holding.Lock()
	defer f.holding.Unlock()
	for attempt := 0; ; attempt++ {
		// Catching up first keeps the snapshot young.
		if _, err := f.reach(ctx); err != nil {
			return err
		}
		met, err := f.trySyncPoint(ctx, &syncPoint{picture: picture{conn: conn}}, poll, pg.Backoff(attempt, 500*time.Millisecond, time.Minute), work)
		if met || err != nil && !errors.Is(err, schema.ErrChanged) && !pg.Locked(err) {
			return err
		}
		if _, err := conn.Exec(ctx, "ROLLBACK"); err != nil {
			return err
		}
		if attempt%60 == 15 {
			f.log.Warn("still waiting for a snapshot that equals a position in the stream; DDL may be running, or a commit waiting for a synchronous standby")
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 2*time.Millisecond, time.Second)); err != nil {
			return err
		}
	}
}

func (f *feed) trySyncPoint(ctx context.Context, p *syncPoint, poll bool, patience time.Duration, work func(*syncPoint) error) (met bool, err error) {
	if p.published, err = f.publish(ctx, p.conn); err != nil {
		return false, err
	}
	m, err := f.snapshotBetweenTxns(ctx, p)
	if m == nil {
		return false, err
	}
	defer m.leave()
	stops, exact, err := f.await(ctx, m, patience)
	if err != nil || !exact {
		return false, err
	}
	p.lanes = lanesAt(stops)
	if p.fingerprint, err = schema.Fingerprint(ctx, p.conn); err != nil {
		return false, err
	}
	if p.targetRanges, err = f.requirePlacing(ctx, p.conn); err != nil {
		return false, err
	}
	if slices.ContainsFunc(p.lanes, func(l *lane) bool { return l.record.Fingerprint != p.fingerprint || len(l.record.Stale) > 0 }) {
		if p.catalog, err = schema.TryDescribe(ctx, p.conn, f.link.selection()); err != nil {
			return false, err
		}
	}
	failures := eachLane(p.lanes, func(l *lane) error { return l.align(ctx, &p.picture, poll) })
	p.lanes = nil
	for _, s := range stops {
		n := len(s.applier.lanes)
		if s.failure, failures = errors.Join(failures[:n]...), failures[n:]; s.failure == nil {
			p.lanes = append(p.lanes, s.applier.lanes...)
		}
	}
	return true, work(p)
}

// snapshotBetweenTxns returns no meeting if the lanes have already been sent something that the snapshot lacks.
func (f *feed) snapshotBetweenTxns(ctx context.Context, p *syncPoint) (m *meeting, err error) {
	f.gate.Lock()
	defer f.gate.Unlock()
	sent := f.unseen.list()
	if p.snapshot, err = pg.ExportSnapshot(ctx, p.conn); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(sent, func(txn change.Txn) bool { return !p.snapshot.Sees(txn.XID) }) {
		return nil, nil
	}
	f.router.forget()
	f.meeting = f.newMeeting(&p.snapshot.Snapshot)
	return f.meeting, nil
}

// align does for a held lane what the stream could not: DDL that fired no
// event, and the rows of tables that are new, rewritten, unpublished or drifted.
func (l *lane) align(ctx context.Context, p *picture, poll bool) error {
	if p.catalog != nil {
		stopWatch := l.target.WatchLocks(ctx)
		effects, err := l.alter(func() (schema.Effects, error) { return l.mirror.Converge(ctx, p.catalog) })
		stopWatch()
		if l.forgetTables(); err != nil {
			return l.troubled(ctx, err)
		}
		if l.waiting = effects.Waiting; l.waiting != "" {
			return nil
		}
	}
	var owed []schema.Leaf
	for _, leaf := range l.mirror.Leaves() {
		_, polled := p.published.Polled[leaf.OID]
		keys, drifted := l.record.Drift[leaf.OID]
		// A new entry in the publication means that the table's changes went unsent for a time.
		if p.published.Membership[leaf.OID] != l.published[leaf.OID] || l.record.isStale(leaf.OID) || polled && poll || drifted && keys == nil {
			owed = append(owed, leaf)
		}
	}
	if p.catalog == nil && len(owed)+len(l.record.Drift) == 0 && len(p.published.Membership) == len(l.published) {
		return nil
	}
	job := l.job(p.snapshot)
	_, moved, err := l.equalize(ctx, job, owed)
	if err == nil {
		moved, err = l.mendDrift(ctx, job, moved)
	}
	if err != nil {
		return l.troubled(ctx, err)
	}
	l.record.Stale, l.record.Drift, l.trouble = nil, nil, ""
	l.record.markStale(moved...)
	l.report()
	return l.matched(ctx, p)
}

// mendDrift adds to moved the tables that it could not read.
func (l *lane) mendDrift(ctx context.Context, job reconcile.Job, moved []change.OID) ([]change.OID, error) {
	for table, keys := range l.record.Drift {
		leaf, exists := l.mirror.Table(table)
		if !exists || keys == nil {
			continue
		}
		unread, err := l.tolerantly([]schema.Leaf{leaf}, func(scopes []reconcile.Scope) error {
			_, err := job.Mend(ctx, scopes[0], keys)
			return err
		})
		if err != nil {
			return nil, err
		}
		moved = append(moved, unread...)
	}
	return moved, nil
}

// troubled shows a refusal by the target as blocked. The other tables go on streaming, and upkeep tries again.
func (l *lane) troubled(ctx context.Context, err error) error {
	if pg.Unavailable(err) || passing(err) || ctx.Err() != nil {
		return err
	}
	reason := l.storable(fmt.Sprintf("%s cannot be brought into line with its source: %v", l.target.Name, err))
	if reason != l.trouble {
		l.log.Warn("blocked", "to", l.target.Name, "reason", reason)
	}
	l.trouble = reason
	l.report()
	if err := l.rewind(ctx); err != nil {
		return err
	}
	l.record.Fingerprint = "" // keeps the work owed
	return l.save(ctx)
}
