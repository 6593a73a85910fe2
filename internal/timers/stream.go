package timers

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"sync/atomic"
	"time"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/ledger"
	"waybill/internal/task"
)

// postgresEpoch is 2000-01-01 in microseconds since 1970.
const postgresEpoch = 946_684_800_000_000

// stallLimit is how long messages wait for a stream that has stopped without an error.
const stallLimit = 20 * time.Second

// stream feeds a slot's transactions to the journal. It is a capture.Handler.
type stream struct {
	*intake
	ctx    context.Context // the session's
	values []change.Value
	haul   haul

	awaited atomic.Int64 // a pulse's nonce
	pulsed  chan struct{}
	reader  *task.Task
}

// follow streams, and empties the outbox behind the stream, until something fails.
func (in *intake) follow(ctx context.Context) error {
	st := &stream{intake: in, ctx: ctx, haul: in.newHaul(), pulsed: make(chan struct{}, 1)}
	source := capture.Stream{
		Source: in.shard, Slot: in.o.slot(), Publication: in.o.publication(), Binary: true,
		SpoolDir:  filepath.Join(in.s.spec.DataDir, "spool"),
		From:      in.cursor(),
		Confirmed: func() change.LSN { return change.LSN(in.confirmed.Load()) },
	}
	streaming, stop := context.WithCancel(ctx)
	st.reader = task.Go(func() error {
		defer stop()
		err := source.Run(streaming, st)
		if errors.Is(err, capture.ErrPublicationGone) {
			return errGap
		}
		return err
	})
	defer func() {
		stop()
		<-st.reader.Done()
	}()
	for pause := time.Duration(0); ; {
		ask, stopped := in.pause(streaming, pause)
		if stopped != nil {
			return st.reader.Wait()
		}
		effort, err := in.round(ctx, st.catchUp)
		if ask <- err; err != nil {
			return err
		}
		in.s.report(ctx, in.part(), nil)
		pause = max(roundEvery, 5*effort)
	}
}

// catchUp returns once the stream has passed everything committed before the call.
func (st *stream) catchUp(ctx context.Context, found rowSet) error {
	if len(found) == 0 && len(st.swept) == 0 {
		slot, err := capture.ReadSlot(ctx, st.conn, st.o.slot())
		if err != nil || slot.Retained < min(idleWALBytes, st.s.spec.MaxRetainedWAL/4) {
			return err
		}
	}
	st.awaited.Store(rand.Int64())
	pulse := fmt.Sprintf("UPDATE waybill.topic_pulse SET nonce = %d WHERE topic = %d", st.awaited.Load(), st.o.number)
	if _, err := st.conn.Exec(ctx, pulse); err != nil {
		return err
	}
	for cursor, movedAt := st.cursor(), time.Now(); ; {
		select {
		case <-st.pulsed:
			st.forgetSwept() // they committed before the pulse, where the cursor now is
			return nil
		case <-st.reader.Done():
			return st.reader.Wait()
		case <-time.After(roundEvery):
		}
		if whole, err := st.o.published(ctx, st.conn); err != nil {
			return err
		} else if !whole {
			return errGap
		}
		if now := st.cursor(); now != cursor {
			cursor, movedAt = now, time.Now()
		} else if time.Since(movedAt) > stallLimit {
			slog.Warn("the slot sends nothing, as when a standby in synchronized_standby_slots is away; reading the outbox instead", "topic", st.s.spec.Name, "shard", st.shard.Name)
			return errGap
		}
		sealing := time.Now()
		if err := st.seal(ctx); err != nil { // lets the slot move during a backlog
			return err
		}
		movedAt = movedAt.Add(time.Since(sealing)) // a slow store holds the stream up too
	}
}

func (st *stream) Begin(txn change.Txn) error {
	st.setCursor(txn.LSN)
	return nil
}

func (st *stream) Commit() error { return st.haul.flush(st.ctx) }
func (st *stream) Idle() error   { return nil }

// The columns of waybill.outbox, and of waybill.topic_pulse.
const (
	columnID = iota
	columnRun
	columnDue
	columnSent
	_
	columnKey
	columnPayload
	outboxColumns

	columnNonce = 1
)

func (st *stream) Change(c change.Change) error {
	st.values = c.New.Values(st.values)
	number := func(column int) int64 { return int64(binary.BigEndian.Uint64(st.values[column].Data)) }
	switch {
	case c.Relation.Name == "topic_pulse":
		if number(columnNonce) == st.awaited.Load() {
			task.Signal(st.pulsed)
		}
		return nil
	case c.Op != change.Insert || len(st.values) != outboxColumns:
		return errGap
	}
	return st.haul.add(st.ctx, outboxRow{run: number(columnRun) + postgresEpoch, Message: ledger.Message{
		ID: number(columnID), Due: number(columnDue) + postgresEpoch, Sent: number(columnSent) + postgresEpoch,
		Key: st.values[columnKey].Data, Payload: st.values[columnPayload].Data,
	}})
}
