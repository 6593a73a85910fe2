package lane

import (
	"context"
	"errors"
	"fmt"
	"time"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/history"
	"waybill/internal/job"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/rows"
	"waybill/internal/schema"
)

// OpStale is a change that could not be routed or completed. Its lane owes the table a reconcile.
const OpStale change.Op = 's'

// batcher turns a lane's entries into transactions on its target.
type batcher struct {
	lane  *Lane
	queue *queue

	flights []*flight // oldest first

	treatment cursor.Action // of the present transaction
	ending    cursor.Ended  // what there is to tell of it so far
	skip      *skipping
	asked     []job.Asked[change.LSN, state.Skipped] // to skip the present transaction
	skipWith  change.LSN                             // a transaction that a lane which commits with this one gives up

	batch *apply.Batch   // nil when empty
	ddl   []schema.Event // not yet applied; they precede any further row
	due   bool           // the batch must end with the present transaction

	truncated []*history.Table // by the TRUNCATE that ends the batch, if the lane keeps history

	// These are nil until a topic's message comes.
	forward func(context.Context, change.Change) (*change.Change, error)
	inbox   *apply.Table
}

// ship adds an entry's changes for this lane to the batch.
func (b *batcher) ship(ctx context.Context, e entry, begins bool) error {
	if begins {
		if err := b.begin(ctx, e.txn); err != nil {
			return err
		}
	}
	if b.treatment == cursor.Ignore {
		return nil
	}
	for i := range e.changes {
		if c := &e.changes[i]; c.target == b.lane.Index || c.target == EveryShard {
			if err := b.add(ctx, c.Change); err != nil {
				return err
			}
		}
	}
	if !e.last {
		return nil
	}
	b.ending.Txn = e.txn // one applied early has its position only now
	return b.end(ctx)
}

func (b *batcher) begin(ctx context.Context, txn change.Txn) (err error) {
	b.ending = cursor.Ended{Txn: txn}
	b.treatment, err = b.lane.Do(ctx, cursor.Began{Txn: txn, SkipAsked: len(b.asked) > 0})
	if b.treatment == cursor.Apply && b.skipWith != 0 && txn.LSN == b.skipWith {
		b.treatment = cursor.SetAside
	}
	if b.treatment == cursor.SetAside {
		b.due = true
		b.skip = &skipping{asked: b.asked, saver: history.NewSaver(b.lane.Source.Link.DataDir, "skipped")}
	}
	if err == nil && b.treatment == cursor.Apply && b.lane.recorder != nil {
		return b.startHistory(ctx, txn)
	}
	return err
}

func (b *batcher) add(ctx context.Context, c change.Change) error {
	own := c.Relation.Schema == "waybill"
	switch {
	case own && state.Inserts(c, state.HeartbeatTable):
		beat, err := state.DecodeHeartbeat(c)
		if err != nil {
			return err
		}
		return b.lane.Record(ctx, cursor.Beat{ID: beat.ID, Snapshot: beat.Snapshot})
	case b.treatment == cursor.Cover:
		return nil
	case b.treatment == cursor.SetAside:
		b.ending.SetAside++
		return b.skip.save(c)
	case own && state.Inserts(c, schema.LogTable):
		event, err := schema.DecodeEvent(c.Relation, c.New)
		b.ddl = append(b.ddl, event)
		return err
	case own && pg.HoldsMessages(pg.Name{Schema: c.Relation.Schema, Name: c.Relation.Name}):
		return b.addMessage(ctx, c)
	case own:
		return nil
	}
	if err := b.followDDL(ctx); err != nil {
		return err
	}
	return b.addRow(ctx, c)
}

func (b *batcher) addRow(ctx context.Context, c change.Change) error {
	l := b.lane
	bound, err := b.bind(ctx, c.Relation)
	if err != nil {
		return err
	}
	side := rows.Inside
	switch {
	case c.Op == OpStale:
		side = rows.Unknown
	case c.Op == change.Truncate:
		l.watch.need(ctx, l.Target)
	case bound.sieve != nil:
		side = bound.sieve(c)
	}
	switch {
	case side == rows.Outside:
		// Its key is another lane's: a later owner's recovery has superseded
		// this epoch, or it is a stray. Deleting a stray must not delete the real row.
		b.ending.Discarded++
	case l.Preload.Has(c.Relation.OID):
		return b.skipPreloaded(ctx, bound, c, side == rows.Inside)
	case side == rows.Unknown, bound.table == nil:
		bound.table = nil
		if !l.Stored().IsStale(c.Relation.OID) {
			l.Note(cursor.Staled{c.Relation.OID})
			clear(l.tables) // other descriptions of the same table
		}
	default:
		if bound.history != nil {
			if err := b.record(ctx, bound.history, c); err != nil {
				return err
			}
		}
		b.open().Add(bound.table, c)
		b.ending.Applied++
		return nil
	}
	if bound.history != nil {
		l.recorder.Miss(bound.history)
	}
	return nil
}

func (b *batcher) end(ctx context.Context) error {
	if err := b.followDDL(ctx); err != nil {
		return err
	}
	if b.treatment == cursor.SetAside {
		if err := b.skip.saver.Sync(); err != nil {
			return err
		}
	}
	if r := b.lane.recorder; r != nil {
		r.End()
		if at := b.ending.Txn.Time; b.treatment == cursor.SetAside {
			r.AddGap(history.Gap{Since: &at, Until: at, Reason: "a transaction was skipped", File: b.skip.saver.Path()})
		}
	}
	action, err := b.lane.Do(ctx, b.ending)
	if action == cursor.Wait {
		return errors.New("a transaction ended while the lane was at a barrier")
	}
	b.due = b.due || action == cursor.Commit
	return err
}

func (b *batcher) open() *apply.Batch {
	switch {
	case b.batch != nil:
	case b.lane.Stored().IsolateUntil != 0:
		b.batch = apply.NewOrderedBatch()
	default:
		b.batch = apply.NewBatch()
	}
	return b.batch
}

func (b *batcher) inTransaction() bool {
	return len(b.flights) == 0 && b.lane.Conn.PgConn().TxStatus() != 'I'
}

// writing reports that the batch changes users' rows or schema, or gives up a transaction.
func (b *batcher) writing() bool { return b.batch != nil || b.inTransaction() || b.skip != nil }

// head marks the transaction as Waybill's own. A commit that moves only the
// cursor has no marker, or two opposite links would answer each other for ever.
func (l *Lane) head() []apply.Statement {
	return []apply.Statement{{SQL: l.Source.Origin().MarkSQL()}}
}

// flush is write for when there may be nothing to write.
func (b *batcher) flush(ctx context.Context) error {
	if r := b.lane.recorder; b.batch == nil && (r == nil || !r.Pending()) {
		return nil
	}
	return b.write(ctx)
}

// write sends the rows so far, and leaves the transaction open.
func (b *batcher) write(ctx context.Context) error {
	l := b.lane
	if err := b.settle(ctx); err != nil {
		return err
	}
	if _, err := b.seal(ctx); err != nil {
		return err
	}
	err := l.write(ctx, l.head(), b.open())
	b.batch = nil
	if err == nil && l.recorder != nil {
		err = l.recorder.Store(ctx)
	}
	return err
}

// write notes the rows that the batch finds missing.
func (l *Lane) write(ctx context.Context, head []apply.Statement, batch *apply.Batch) error {
	drift, err := l.writer.Write(ctx, head, batch)
	for _, d := range drift {
		l.Source.Log.Warn("the target lacks rows that the source changed; they will be copied again",
			"to", l.Target.Name, "table", d.Table, "rows", d.Rows)
		if len(d.Keys) >= apply.MaxDriftKeys {
			d.Keys = nil // the list may be cut short
		}
		l.Note(cursor.Drifted{Table: d.Source, Keys: d.Keys, Rows: d.Rows})
	}
	return err
}

func (b *batcher) commit(ctx context.Context) error {
	l := b.lane
	if err := b.settle(ctx); err != nil {
		return err
	}
	if !l.machine.Unsaved().Position && !b.inTransaction() {
		return nil
	}
	pages, err := b.seal(ctx)
	sentAt := time.Now()
	switch {
	case err != nil:
	case b.inTransaction():
		err = apply.ErrDrift
	case b.batch == nil:
		err = l.writer.Apply(ctx, nil, apply.NewBatch(), l.tailAfter(pages))
	default:
		err = l.writer.Apply(ctx, l.head(), b.batch, l.tailAfter(pages))
	}
	if errors.Is(err, apply.ErrDrift) { // drift must be on record before the commit, which takes a second trip
		if err = b.flush(ctx); err == nil {
			err = l.writer.Finish(ctx, l.tail(), "COMMIT")
		}
	}
	if err != nil {
		return fmt.Errorf("apply to %s: %w", l.Target.Name, err)
	}
	l.distance.measure(sentAt)
	b.committed()
	return nil
}

func (b *batcher) committed() {
	b.lane.committed()
	b.lane.watch.rest()
	if b.lane.recorder != nil {
		b.lane.recorder.Stored()
	}
	b.batch, b.due = nil, false
}

// afterCommit does what must wait until no transaction is open.
func (b *batcher) afterCommit(ctx context.Context) error {
	if skip := b.skip; skip != nil {
		b.skip = nil
		if err := skip.answer(ctx, b.lane); err != nil {
			return err
		}
	}
	return b.awaitSchema(ctx)
}
