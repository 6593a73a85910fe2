package timers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/ledger"
	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	scanEvery = 250 * time.Millisecond

	// A slot that is being made keeps WAL too, so an attempt is bounded.
	slotAttempt = time.Minute
	slotRetry   = 5 * time.Second
)

// replaceSlot makes a new slot, and takes by scanning whatever committed before
// its start. Making it waits for open transactions, and can fail for want of
// room, so messages are taken by scanning until it is there.
func (in *intake) replaceSlot(ctx context.Context) error {
	slog.Info("the topic has no usable slot; scanning its outbox", "topic", in.s.spec.Name, "shard", in.shard.Name)
	in.setCursor(0)
	// While the store is stuck this does not return, and no slot keeps WAL meanwhile.
	if err := capture.DropSlot(ctx, in.conn, in.o.slot()); err != nil {
		return err
	}
	if _, err := in.round(ctx, in.scan); err != nil {
		return err
	}
	for {
		var slot capture.Slot
		var failure error
		err := in.scanDuring(ctx, func(ctx context.Context) { slot, failure = in.createSlot(ctx) })
		if err == nil && failure == nil {
			if _, err = in.round(ctx, in.scan); err == nil {
				in.setCursor(slot.Confirmed)
				return in.seal(ctx)
			}
		}
		if err != nil {
			return err
		}
		in.forgetSwept() // any later slot starts after them
		in.s.report(ctx, in.part(), fmt.Errorf("scanning the outbox, in the order of sending, for want of a slot: %w", failure))
		if err := in.scanDuring(ctx, func(ctx context.Context) { _ = pg.Sleep(ctx, slotRetry) }); err != nil {
			return err
		}
	}
}

func (in *intake) createSlot(ctx context.Context) (slot capture.Slot, err error) {
	ctx, cancel := context.WithTimeout(ctx, slotAttempt)
	defer cancel()
	err = in.shard.With(ctx, func(conn *pgx.Conn) error {
		if err := capture.DropSlot(ctx, conn, in.o.slot()); err != nil {
			return err
		}
		if err := capture.CreateSlot(ctx, conn, in.o.slot()); err != nil {
			return err
		}
		if slot, err = capture.ReadSlot(ctx, conn, in.o.slot()); err == nil && !slot.Usable {
			return errors.New("the new slot was lost")
		}
		return err
	})
	return slot, err
}

// scanDuring takes messages by scanning for as long as work runs.
func (in *intake) scanDuring(ctx context.Context, work func(context.Context)) error {
	working, done := context.WithCancel(ctx)
	stop := task.Background(working, func(ctx context.Context) {
		defer done()
		work(ctx)
	})
	defer stop()
	for pause := scanEvery; ; {
		ask, stopped := in.pause(working, pause)
		if stopped != nil {
			return context.Cause(ctx)
		}
		effort, err := in.round(ctx, in.scan)
		if ask <- err; err != nil {
			return err
		}
		pause = max(scanEvery, 5*effort)
	}
}

// scan takes the outbox's rows in the order of their sending, unless all that were found are repeats.
func (in *intake) scan(ctx context.Context, found rowSet) error {
	if in.hasTaken(found) {
		return nil
	}
	// A held cursor keeps no snapshot and no lock, however long the store takes.
	_, err := in.conn.Exec(ctx, "DECLARE scan NO SCROLL CURSOR WITH HOLD FOR SELECT id, run, due, sent, key, payload FROM "+in.o.rows()+
		" ORDER BY min(sent) OVER (PARTITION BY run), id")
	h := in.newHaul()
	for fetched := true; fetched && err == nil; {
		fetched = false
		rows, _ := in.conn.Query(ctx, "FETCH 5000 FROM scan", pgx.QueryExecModeDescribeExec) // eachRow reports the error
		err = eachRow(func(row pgx.Row) error {
			var m ledger.Message
			var run, due, sent time.Time
			if err := row.Scan(&m.ID, &run, &due, &sent, &m.Key, &m.Payload); err != nil {
				return err
			}
			fetched, m.Due, m.Sent = true, due.UnixMicro(), sent.UnixMicro()
			return h.add(ctx, outboxRow{m, run.UnixMicro()})
		})(rows)
	}
	if err == nil {
		_, err = in.conn.Exec(ctx, "CLOSE scan")
	}
	if err != nil {
		return err
	}
	return h.flush(ctx)
}
