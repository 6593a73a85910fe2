package link

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/schema"
	"waybill/internal/serial"
)

// durableEvery bounds how long the slot waits for a lane that meets no heartbeat.
const durableEvery = time.Second

// treatment is what a lane does with a transaction.
type treatment int

const (
	applied  treatment = iota
	repeated           // it is at or before the cursor
	covered            // the snapshot that the target was loaded from has it
	skipped            // the user chose to save it instead
)

// shipping is a lane's batch in the making.
type shipping struct {
	feed     *feed
	snapshot *change.Snapshot // record.Snapshot, parsed

	txn       change.Txn
	treatment treatment
	skip      *skipping

	batch  *apply.Batch // nil when empty
	tables map[*change.Relation]*apply.Table
	ddl    []schema.Event // not yet applied; they precede any further row
	watch  lockWatch

	owns   ownership
	gate   serial.Gate
	sieves map[*change.Relation]*sieve

	moved     bool // the cursor is ahead of the target's
	dirty     bool // so is the record
	boundary  bool // the batch must end with this transaction
	undurable bool // the target has yet to be made to flush the last commit
	durableAt time.Time

	waiting string // for DDL that other source shards have yet to send
	trouble string // why stale tables could not be reconciled

	shared atomic.Pointer[standing]
}

// standing is what other goroutines may know of a lane, as of its last commit.
type standing struct {
	owes        bool // a table is stale, or has drifted
	fingerprint string
	published   membership
	recoveries  int64
	rowsDrifted int64
	gained      int64
	owns        ownership
}

func (l *lane) share() {
	r := &l.record
	l.shared.Store(&standing{
		owes: len(r.Stale)+len(r.Drift) > 0, fingerprint: r.Fingerprint, published: l.published,
		recoveries: r.Recoveries, rowsDrifted: r.RowsDrifted, gained: r.RangesGained, owns: l.owns,
	})
}

// start readies a lane for its feed.
func (l *lane) start(ctx context.Context) error {
	if l.record.Snapshot != "" {
		snapshot, err := change.ParseSnapshot(l.record.Snapshot)
		if err != nil {
			return err
		}
		l.snapshot = &snapshot
	}
	l.pins.move(l.index, l.floor, l.record.landmark)
	l.report()
	if len(l.link.keys) > 1 {
		l.waiting = "DDL that other source shards may have yet to send"
	}
	return l.afterCommit(ctx)
}

func (l *lane) report() {
	switch {
	case l.trouble != "":
		l.attendant.set(Blocked, l.trouble)
	case l.waiting != "":
		l.attendant.set(Waiting, l.waiting)
	default:
		l.attendant.set(Streaming, "")
	}
}

// ship adds an entry's changes for this lane to the batch.
func (l *lane) ship(ctx context.Context, e entry, begins bool) error {
	if begins {
		if err := l.begin(ctx, e.txn); err != nil {
			return err
		}
	}
	if l.treatment == repeated {
		return nil
	}
	for i := range e.changes {
		if c := &e.changes[i]; c.target == l.index || c.target == everyLane {
			if err := l.add(ctx, c.Change); err != nil {
				return err
			}
		}
	}
	if !e.last {
		return nil
	}
	l.txn = e.txn // one applied early has its position only now
	return l.end(ctx)
}

func (l *lane) begin(ctx context.Context, txn change.Txn) error {
	l.txn = txn
	at := l.cursor.last
	if l.listening && txn.LSN >= at.LSN {
		if err := l.hear(ctx, txn); err != nil {
			return err
		}
	}
	switch {
	case txn.LSN < at.LSN || txn.LSN == at.LSN && at.XID != 0:
		l.treatment = repeated
	case l.snapshot != nil && l.snapshot.Sees(txn.XID):
		l.treatment = covered
	case l.beginSkip():
		l.treatment = skipped
	default:
		l.treatment = applied
	}
	return nil
}

func (l *lane) add(ctx context.Context, c change.Change) error {
	own := c.Relation.Schema == "waybill"
	switch {
	case own && inserts(c, heartbeatTable):
		return l.passHeartbeat(ctx, c)
	case l.treatment == covered:
		return nil
	case l.treatment == skipped:
		return l.skip.save(c)
	case own && inserts(c, schema.LogTable):
		event, err := schema.DecodeEvent(c.Relation, c.New)
		l.ddl = append(l.ddl, event)
		l.watch.need(ctx, l.target)
		return err
	case own:
		return nil
	}
	if err := l.followDDL(ctx); err != nil {
		return err
	}
	if len(l.owns.live) > 0 {
		var keep bool
		if c, keep = l.sift(c); !keep {
			return nil
		}
	}
	table, err := l.bind(ctx, c)
	if table == nil {
		return err
	}
	if l.batch == nil {
		l.batch = l.newBatch()
	}
	if c.Op == change.Truncate {
		l.watch.need(ctx, l.target)
	}
	l.batch.Add(table, c)
	l.cursor.rowsApplied++
	return nil
}

func (l *lane) passHeartbeat(ctx context.Context, c change.Change) error {
	beat, err := decodeHeartbeat(c)
	if err != nil {
		return err
	}
	if l.snapshot != nil && beat.id != l.record.Heartbeat {
		if beat.snapshot.Xmax <= l.record.SnapshotUntil {
			return nil // older than the one that the cursor has
		}
		return l.distrust(ctx, "the stream lacks the heartbeat that followed the last snapshot")
	}
	l.snapshot, l.record.Snapshot, l.record.SnapshotUntil = nil, "", 0
	l.record.Heartbeat, l.record.Horizon, l.dirty = beat.id, beat.snapshot.Xmin, true
	return nil
}

func (l *lane) end(ctx context.Context) error {
	if err := l.followDDL(ctx); err != nil {
		return err
	}
	if l.treatment == skipped {
		if err := l.endSkip(); err != nil {
			return err
		}
	}
	l.cursor.last, l.moved = l.txn, true
	if l.snapshot == nil && len(l.record.Stale) == 0 && l.trouble == "" {
		l.cursor.shipTime = l.txn.Time
	}
	if l.record.CarefulUntil != 0 {
		l.boundary = true
		if l.txn.LSN >= l.record.CarefulUntil {
			l.record.CarefulUntil, l.record.Blocked, l.dirty = 0, "", true
		}
	}
	return nil
}

func (l *lane) inTransaction() bool { return l.conn.PgConn().TxStatus() != 'I' }

// writing reports that the batch changes users' rows or schema.
func (l *lane) writing() bool { return l.batch != nil || l.inTransaction() }

// head marks the transaction as Waybill's own. A commit that moves only the
// cursor has no marker, or two opposite links would answer each other for ever.
func (l *lane) head() []apply.Statement { return []apply.Statement{{SQL: l.origin.MarkSQL()}} }

func (l *lane) tail() []apply.Statement {
	tail := []apply.Statement{l.cursor.statement(l.key)}
	if l.dirty {
		tail = append(tail, l.record.statement(l.key))
		if mark, known := l.pins.global(l.index, l.record.landmark); known {
			tail = append(tail, mark.statement(l.key))
		}
	}
	if l.undurable = !l.dirty && time.Since(l.durableAt) < durableEvery; !l.undurable {
		tail = append(tail, durably)
	}
	return tail
}

// flush writes the rows so far, and leaves the transaction open.
func (l *lane) flush(ctx context.Context) error {
	if l.batch == nil {
		return nil
	}
	return l.write(ctx, l.head())
}

func (l *lane) write(ctx context.Context, head []apply.Statement) error {
	if l.batch == nil {
		l.batch = l.newBatch()
	}
	drift, err := l.writer.Write(ctx, head, l.batch)
	l.batch = nil
	for _, d := range drift {
		l.noteDrift(d)
	}
	return err
}

// noteDrift accounts for rows that the target lacks: their keys commit with the cursor, until they are mended.
func (l *lane) noteDrift(d apply.Drift) {
	l.log.Warn("the target lacks rows that the source changed; they will be copied again", "to", l.target.Name, "table", d.Table, "rows", d.Rows)
	if l.record.Drift == nil {
		l.record.Drift = map[change.OID][][]string{}
	}
	keys, known := l.record.Drift[d.Source]
	if known && keys == nil || len(d.Keys) == 0 || len(keys)+len(d.Keys) >= apply.MaxDriftKeys {
		keys = nil // the whole table
	} else {
		keys = append(keys, d.Keys...)
	}
	l.record.Drift[d.Source] = keys
	l.record.RowsDrifted += d.Rows
	l.dirty = true
}

func (l *lane) commit(ctx context.Context) error {
	if !l.moved {
		return nil
	}
	err := apply.ErrDrift
	switch {
	case l.inTransaction():
	case l.batch == nil:
		err = l.writer.Apply(ctx, nil, apply.NewBatch(), l.tail())
	default:
		err = l.writer.Apply(ctx, l.head(), l.batch, l.tail())
	}
	if errors.Is(err, apply.ErrDrift) { // drift must be on record before the commit, which takes a second trip
		if err = l.flush(ctx); err == nil {
			err = l.writer.Finish(ctx, l.tail(), "COMMIT")
		}
	}
	if err != nil {
		return fmt.Errorf("apply to %s: %w", l.target.Name, err)
	}
	l.committed()
	return nil
}

func (l *lane) committed() {
	if !l.undurable {
		l.durableAt = time.Now()
		if l.feed != nil && !l.listening {
			l.pins.move(l.index, l.feed.unseen.bound(l.cursor.last.LSN, l.beats.latest.Load()), l.record.landmark)
		}
	}
	if l.dirty {
		owed := l.shared.Load().owes
		if l.share(); l.feed != nil && !owed && l.shared.Load().owes {
			signal(l.feed.chores)
		}
	}
	if len(l.ddl) == 0 {
		l.watch.rest()
	}
	l.batch, l.moved, l.dirty, l.boundary = nil, false, false, false
}

// afterCommit does what must wait until no transaction is open.
func (l *lane) afterCommit(ctx context.Context) error {
	if l.skip != nil {
		if err := l.answerSkip(ctx); err != nil {
			return err
		}
	}
	return l.awaitOtherSources(ctx)
}
