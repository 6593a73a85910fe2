package lane

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/serial"
)

// standOff is how long a lane waits for a close that is itself behind DDL which waits for this lane.
const standOff = 5 * time.Second

// cross ships what came before a barrier, and then takes each lane over it in a
// transaction of its own. That has no rows, so even atomic lanes need not commit it together.
func (w *Worker) cross(ctx context.Context, e entry) error {
	if w.midTxn {
		return errors.New("a barrier shares its transaction with rows")
	}
	if err := w.each(ctx, (*batcher).catchUp); err != nil {
		return err
	}
	if err := w.commit(ctx); err != nil {
		return err
	}
	// For a transaction that is ignored or covered, the stored epochs have the barrier already.
	isNew := func(b *batcher) bool { return b.treatment != cursor.Ignore && b.treatment != cursor.Cover }
	err := w.each(ctx, func(b *batcher, ctx context.Context) error {
		if err := b.begin(ctx, e.txn); err != nil || !isNew(b) {
			return err
		}
		if err := b.lane.outlastPreload(ctx); err != nil {
			return err
		}
		return awaitBarrier(ctx, b.lane, *e.barrier)
	})
	if err != nil {
		return err
	}
	err = w.each(ctx, func(b *batcher, ctx context.Context) error {
		if isNew(b) {
			if err := b.pass(ctx, *e.barrier); err != nil {
				return err
			}
		}
		if err := b.ship(ctx, e, false); err != nil {
			return err
		}
		return b.commit(ctx)
	})
	if err != nil {
		return err
	}
	return w.each(ctx, (*batcher).afterCommit)
}

// awaitBarrier holds the lane, with no transaction open, until a barrier may pass.
func awaitBarrier(ctx context.Context, l *Lane, b serial.Barrier) error {
	link, moving := l.Source.Link, describe(l, b)
	peer := link.From.Index(b.Peer)
	if b.Kind == serial.Close && peer < 0 {
		return &pg.UserError{
			What: fmt.Sprintf("%s has moved to shard %s, which this process's file does not list", moving, b.Peer),
			Next: "add the shard to the file, and restart Waybill",
		}
	}
	for attempt, began := 0, time.Now(); ; attempt++ {
		decision := serial.Check(b, func(placement string) (serial.Reached, error) {
			return state.ReadEpochs(ctx, l.Conn, link.ID, placement)
		})
		if decision.Verdict == serial.Wait && (peer < 0 || time.Since(began) > standOff && awaitsSchema(ctx, l.Conn, link.Lane(peer))) {
			decision.Verdict = serial.Recover // which needs nothing of the peer
		}
		if decision.Verdict == serial.Recover {
			decision.Reason = moving + " has arrived, and " + decision.Reason
		} else {
			decision.Reason = fmt.Sprintf("at the barrier that opens epoch %d of %s: %s", b.Epoch, moving, decision.Reason)
		}
		action, err := l.Do(ctx, cursor.MetBarrier{Kind: b.Kind, Decision: decision})
		if err != nil {
			return err
		}
		l.Report()
		if action == cursor.Proceed {
			return nil
		}
		if l.Conn.IsClosed() {
			return fmt.Errorf("%s: %w", decision.Reason, state.ErrRestart) // the next session asks about the same barrier
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 5*time.Millisecond, 250*time.Millisecond)); err != nil {
			return err
		}
	}
}

// awaitsSchema reports that another source shard's lane is held by DDL that it sent
// before its close. If this shard sent it after its open, neither could ever go on.
func awaitsSchema(ctx context.Context, q pg.Querier, peer state.LaneKey) bool {
	status, err := peer.Job().Status(ctx, q)
	return err == nil && (status.State == string(cursor.AwaitingSchema) || status.State == state.AwaitingMove)
}

// pass records a barrier in the transaction that moves the cursor over it.
func (b *batcher) pass(ctx context.Context, barrier serial.Barrier) error {
	l := b.lane
	// A close leaves no later chance to mend the range, so what is owed then falls to the next owner.
	var owes bool
	err := l.Source.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		now, err := l.Source.Publish(ctx, conn)
		if err != nil {
			return err
		}
		var unsure []change.OID
		for _, leaf := range l.LeavesOf(barrier.Placement) {
			if !l.Stored().Streamed(leaf.OID, now.Membership) {
				unsure = append(unsure, leaf.OID)
				owes = owes || !l.Stored().Streamed(leaf.OID, l.Stored().Published)
			}
		}
		if owes || len(unsure) == 0 {
			return nil
		}
		// A table that has left the publication by being dropped, as a partition that has aged, missed nothing.
		return conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_class WHERE oid = ANY ($1))", pg.Once, unsure).Scan(&owes)
	})
	if err != nil {
		return err
	}
	if err := b.write(ctx); err != nil {
		return err
	}
	effect, err := l.moveEpochs(ctx, barrier.Placement, func(epochs serial.Reached) (serial.Reached, serial.Effect) {
		return epochs.Pass(l.Source.Endpoint.Name, barrier, !owes)
	})
	if err != nil || len(effect.Reconcile) == 0 {
		return err
	}
	return l.Record(ctx, cursor.Distrusted("the epochs of "+describe(l, barrier)+" went back"))
}

func describe(l *Lane, b serial.Barrier) string {
	return fmt.Sprintf("range %s of %s", l.Source.Layout.From.Named(b.Placement).Key.FormatInterval(b.Interval), b.Placement)
}
