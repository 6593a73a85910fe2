package apply

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// cautiousRuns is how many of a table's runs go in order after folding one failed.
const cautiousRuns = 4

const (
	idle   = 'I'
	opened = 'T'
)

// Statement is SQL of the caller's that shares a batch's transaction. It is
// prepared once, its arguments are text, and its results are ignored.
type Statement struct {
	SQL  string
	Args []string
}

// Writer writes batches through one connection, which the caller may use
// between calls, unless a batch is in flight. It is not for concurrent use.
//
// After any error but ErrDrift the transaction is lost, and the caller must call
// Rollback. If a call's context ends, the connection is closed.
type Writer struct {
	// Prepares must be set if a transaction that Write began may be prepared.
	Prepares bool

	conn     *pgconn.PgConn
	pipeline pipeline
	replica  bool
	cautious map[change.OID]int // by target table: runs still to be written in order
}

// NewWriter takes a connection, and is told whether that is in replica mode.
func NewWriter(conn *pgx.Conn, replica bool) *Writer {
	w := &Writer{conn: conn.PgConn(), replica: replica, cautious: map[change.OID]int{}}
	w.pipeline.wire.conn = w.conn
	w.pipeline.wire.socket = pg.Direct(w.conn)
	w.pipeline.cache.wire = &w.pipeline.wire
	w.pipeline.cache.byShape = map[shape]*list.Element{}
	return w
}

// Apply commits head, the batch and tail as one transaction, in one round trip.
// If an update or a delete finds no row, it rolls back and returns ErrDrift.
func (w *Writer) Apply(ctx context.Context, head []Statement, b *Batch, tail []Statement) error {
	_, err := w.write(ctx, job{head: head, batch: b, tail: tail, commit: true})
	return err
}

// Write writes a batch and leaves the transaction open. If none is open, it
// begins one with head. It reports the updates and deletes that found no row.
func (w *Writer) Write(ctx context.Context, head []Statement, b *Batch) ([]Drift, error) {
	missed, err := w.write(ctx, job{head: head, batch: b})
	if err != nil {
		return nil, err
	}
	return describeDrift(ctx, w.conn, missed)
}

// Finish runs tail and then end, which is COMMIT or PREPARE TRANSACTION, in one round trip.
func (w *Writer) Finish(ctx context.Context, tail []Statement, end string) error {
	// In a failed transaction COMMIT rolls back and reports no error, and outside
	// one the tail would commit without the rows that it vouches for.
	if !w.conn.IsClosed() && w.conn.TxStatus() != opened {
		return errors.New("finish a batch: its transaction failed or was never begun")
	}
	p := &w.pipeline
	defer p.release()
	replies, err := w.exchange(ctx, func() {
		p.sendAll(tail)
		p.sendOnce(end, step{})
	})
	if err == nil && replies.failure != nil {
		err = replies.failure
	}
	if err != nil {
		return fmt.Errorf("finish a batch: %w", err)
	}
	return nil
}

// Rollback ends the transaction, if there is one.
func (w *Writer) Rollback(ctx context.Context) error {
	if w.InFlight() > 0 {
		return errInFlight
	}
	if w.conn.TxStatus() == idle {
		return nil
	}
	if err := w.conn.Exec(ctx, "ROLLBACK").Close(); err != nil {
		return fmt.Errorf("roll back a batch: %w", err)
	}
	return nil
}

// Forget drops the prepared statements at the next chance. Call it after DDL.
func (w *Writer) Forget() { w.pipeline.cache.forget() }

// job is one call of Apply or Write, and how far it has come.
type job struct {
	head, tail []Statement
	batch      *Batch
	commit     bool
	follows    bool // a batch that is in flight

	from     int          // the first run still to write
	resuming bool         // its attempt failed, and must be undone
	attempts map[int]bool // the runs last sent folded under a savepoint
}

// write takes one round trip, and another for each attempt that fails.
func (w *Writer) write(ctx context.Context, j job) (missed []miss, err error) {
	if j.batch == nil {
		j.batch = NewOrderedBatch()
	}
	if j.batch.err != nil {
		return nil, j.batch.err
	}
	p := &w.pipeline
	p.entered = nil
	defer p.release()
	for {
		replies, err := w.exchange(ctx, func() { w.send(&j) })
		if err != nil {
			return nil, fmt.Errorf("write a batch: %w", err)
		}
		if missed, err = appendMisses(missed, p.steps, replies.rows); err != nil || replies.failure == nil {
			return missed, err
		}
		var failed step // stays empty if the error came after the last statement
		if replies.completed < len(p.steps) {
			failed = p.steps[replies.completed]
		}
		if failed.table == nil || !j.attempts[failed.run] || !conflict(replies.failure) {
			return nil, w.explain(ctx, failed, replies.failure)
		}
		j.from, j.resuming = failed.run, true
		w.cautious[failed.table.target.OID] = cautiousRuns
		missed = slices.DeleteFunc(missed, func(m miss) bool { return m.run == failed.run })
	}
}

func (w *Writer) exchange(ctx context.Context, build func()) (replies, error) {
	p := &w.pipeline
	if w.InFlight() > 0 {
		return replies{}, errInFlight
	}
	replies, err := p.wire.exchange(ctx, func() {
		p.steps = p.steps[:0]
		p.cache.open()
		build()
	})
	if replies.failure != nil {
		p.cache.forget()
	}
	return replies, err
}

func (w *Writer) send(j *job) {
	p := &w.pipeline
	p.strict, p.planner, j.attempts = j.commit, planAsUsual, nil
	p.preparable = w.Prepares && !j.commit
	if j.commit && !j.follows && w.conn.TxStatus() == idle && len(j.batch.runs) == 0 && len(j.head)+len(j.tail) == 1 {
		p.sendAll(slices.Concat(j.head, j.tail)) // a transaction of its own
		return
	}
	if j.resuming {
		p.sendOnce("ROLLBACK TO SAVEPOINT waybill_fold", step{})
		p.send("RELEASE SAVEPOINT waybill_fold")
		p.planner = "" // as it was at the savepoint
	} else if j.follows || w.conn.TxStatus() == idle {
		p.send("BEGIN")
		p.sendAll(j.head)
	}
	if !w.replica {
		// Outside replica mode, deferrable keys are checked, and may be equal between two rows' changes.
		p.send("SET CONSTRAINTS ALL DEFERRED")
	}
	for p.run = j.from; p.run < len(j.batch.runs); p.run++ {
		w.sendRun(j, j.batch.runs[p.run])
	}
	p.leaveConfinements()
	if j.commit {
		p.sendAll(j.tail)
		p.send("COMMIT")
	} else {
		p.plan(planAsUsual)
	}
}

func (w *Writer) sendRun(j *job, r *run) {
	p := &w.pipeline
	switch {
	case r.truncated != nil:
		p.plan(planAsUsual)
		p.truncate(r.truncated)
	case r.segments == nil:
		p.writeInOrder(r.table, r.log)
	case !r.mayConflict() || !slices.ContainsFunc(r.segments, func(s *segment) bool { return s.updates }):
		p.writeFolded(r)
	case w.cautious[r.table.target.OID] > 0:
		w.cautious[r.table.target.OID]--
		p.writeInOrder(r.table, r.log)
	default:
		// Few updates pass a unique value from one row to another, so try the fold.
		if j.attempts == nil {
			j.attempts = map[int]bool{}
		}
		j.attempts[p.run] = true
		p.send("SAVEPOINT waybill_fold")
		p.writeFolded(r)
		p.send("RELEASE SAVEPOINT waybill_fold")
	}
}

func (p *pipeline) sendAll(statements []Statement) {
	for _, s := range statements {
		p.send(s.SQL, s.Args...)
	}
}

// explain turns a statement's failure into the error that the caller acts on.
func (w *Writer) explain(ctx context.Context, failed step, failure *pgconn.PgError) error {
	t := failed.table
	if t != nil && strings.Contains(failure.Message, missingRow) {
		if err := w.Rollback(ctx); err != nil {
			return err
		}
		return ErrDrift
	}
	if failed.tables != nil {
		named := slices.IndexFunc(failed.tables, func(t *Table) bool { return strings.Contains(failure.Message, t.Name().Name) })
		t = failed.tables[max(0, named)]
	}
	if t == nil {
		return fmt.Errorf("write a batch: %w", failure)
	}
	if !refusal(failure) {
		return fmt.Errorf("write to %s: %w", t.Name(), failure)
	}
	rejected := &RejectedError{Table: t.Name(), Source: t.relation.OID, Key: keyInDetail(failure), Err: failure}
	if failed.tables == nil && failed.rows == nil && t.identity == byKey {
		// Only the server can read a binary key, and not in a failed transaction.
		if err := w.Rollback(ctx); err != nil {
			return err
		}
		key, err := describeKey(ctx, w.conn, t, failed.edit)
		if err != nil {
			return fmt.Errorf("name the row of %s that the target rejected (%s): %w", t.Name(), failure.Message, err)
		}
		rejected.Key = key
	}
	return rejected
}
