package link

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/trust"
)

// lane is the path from the session's source shard to one target shard. One
// goroutine uses it at a time: its applier, or whoever holds that still. Its
// fields run ahead of the target while a batch is built, so after any error
// the lane is closed and opened afresh.
type lane struct {
	*session
	index    int // in the target site
	target   pg.Endpoint
	identity pg.Origin

	conn      *pgx.Conn // holds the owner's lock
	writer    *apply.Writer
	mirror    *schema.Mirror
	attendant *attendant
	closing   sync.Once

	cursor    cursor
	record    record
	published membership
	evidence  trust.Evidence
	listening bool       // the stream has yet to prove itself
	floor     change.LSN // where the slot stood when the lane was judged

	shipping
}

// open starts a new epoch, and reads the lane's position.
func (l *lane) open(ctx context.Context) error {
	if err := l.link.store(ctx, l.conn); err != nil {
		return err
	}
	if err := l.raiseEpoch(ctx); err != nil {
		return err
	}
	if err := l.reload(ctx); err != nil {
		return err
	}
	var err error
	if l.attendant, err = attend(ctx, l); err != nil {
		return err
	}
	err = l.conn.QueryRow(ctx, "SELECT (SELECT id::text FROM waybill.identity), published FROM waybill.lane WHERE link = $1 AND source = $2",
		l.key.link, l.key.source).Scan(&l.identity, &l.published)
	if err != nil {
		return err
	}
	// A cursor that a crash takes back is harmless: the slot moves only after a durable commit.
	if _, err := l.conn.Exec(ctx, "SET synchronous_commit = off"); err != nil {
		return err
	}
	replica, err := pg.EnterReplicaMode(ctx, l.conn)
	if err != nil {
		return err
	}
	l.mirror, err = schema.OpenMirror(ctx, l.conn, schema.MirrorOptions{
		Link: l.key.link, Source: l.key.source, Sources: l.link.keys, Selection: l.link.selection(), Hold: !replica,
		Head: l.link.origin(l.shard).MarkSQL() + "; " + l.guardSQL(l.cursor.epoch),
	})
	if err != nil {
		return err
	}
	l.mirror.BeforeCommit = func(ctx context.Context, effects schema.Effects) error {
		l.record.markStale(effects.Stale...)
		return execute(ctx, l.conn, l.cursor.statement(l.key), l.record.statement(l.key))
	}
	l.share()
	if l.writer, err = apply.NewWriter(ctx, l.conn); err != nil {
		return err
	}
	l.writer.Prepares = l.link.Consistency == Atomic
	return nil
}

func (l *lane) reload(ctx context.Context) (err error) {
	epoch := l.cursor.epoch
	var found bool
	if l.cursor, l.record, found, err = readPosition(ctx, l.conn, l.key); err != nil {
		return fmt.Errorf("read the cursor on %s: %w", l.target.Name, err)
	}
	if !found || epoch != 0 && epoch != l.cursor.epoch {
		return errRestart
	}
	return nil
}

// close gives the lane up, and leaves the reason for status.
func (l *lane) close(reason error) {
	l.closing.Do(func() {
		if l.attendant != nil {
			l.attendant.stop(reason)
		}
		if !l.conn.IsClosed() && l.conn.PgConn().TxStatus() == 'I' {
			// The server would let go of the lock only a moment after the next owner asks for it.
			ctx, cancel := context.WithTimeout(context.Background(), time.Second)
			defer cancel()
			_, _ = l.conn.Exec(ctx, "SELECT pg_advisory_unlock_all()") // closing releases it in any case
		}
		pg.Close(l.conn)
	})
}

func (l *lane) needsRebuild() bool { return l.record.Phase != phaseReady || l.record.Recovery != "" }

// save commits the lane's position outside a batch.
func (l *lane) save(ctx context.Context, more ...apply.Statement) error {
	l.dirty = true
	if err := l.writer.Apply(ctx, nil, apply.NewBatch(), append(l.tail(), more...)); err != nil {
		return fmt.Errorf("store the cursor on %s: %w", l.target.Name, err)
	}
	l.committed()
	return nil
}

// job reconciles this lane's target with a snapshot of its source.
func (l *lane) job(source pg.Export) reconcile.Job {
	job := reconcile.Job{
		Source: reconcile.Side{Endpoint: l.source, Snapshot: source},
		Target: reconcile.Side{Endpoint: l.target},
		Origin: l.origin,
		Guard:  l.guardSQL(l.cursor.epoch),
	}
	if l.throttle != nil {
		job.Throttle = l.admit
	}
	return job
}

// guardSQL fails a transaction on another connection unless the lane is still in the given epoch.
func (l *lane) guardSQL(epoch int64) string {
	return fmt.Sprintf("SELECT waybill.guard(%s, %s, %d, %d)", pg.Literal(l.key.link), pg.Literal(l.key.source), epoch, l.key.lockKey())
}

// guarded writes beside the applier. A node that woke late must not set back a newer owner's sequences or verdict.
func (l *lane) guarded(ctx context.Context, work func(pgx.Tx) error) error {
	return l.attendant.with(ctx, func(conn *pgx.Conn) error {
		return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{BeginQuery: "BEGIN; " + l.guardSQL(l.attendant.epoch)}, work)
	})
}

// saving runs work with a job that first saves each row that it overwrites or deletes.
func (l *lane) saving(job reconcile.Job, label string, work func(reconcile.Job) (reconcile.Outcome, error)) (reconcile.Outcome, error) {
	job.Saver = reconcile.NewSaver(l.spec.DataDir, label)
	outcome, err := work(job)
	if outcome.Saved > 0 {
		l.log.Info("saved the target's rows before changing them", "to", l.target.Name, "rows", outcome.Saved, "file", job.Saver.Path())
	}
	l.record.RowsSaved += outcome.Saved
	return outcome, errors.Join(err, job.Saver.Close())
}

// eachLane runs work on all lanes at once. One's failure does not cut the others short.
func eachLane(lanes []*lane, work func(*lane) error) []error {
	failures := make([]error, len(lanes))
	var working sync.WaitGroup
	for i, l := range lanes {
		working.Go(func() { failures[i] = work(l) })
	}
	working.Wait()
	return failures
}
