package apply

import (
	"context"
	"errors"
	"fmt"
)

// A batch is in flight from Send until Land. Meanwhile the caller may send more, but must leave the connection alone.

var errInFlight = errors.New("an earlier batch is still in flight")

// Send is Apply, but does not wait for the answer. All batches that are in flight together must have one context.
//
// A batch whose COMMIT fails leaves no failed transaction to stop the next. So the
// head of one that follows another must itself fail unless that one has committed.
func (w *Writer) Send(ctx context.Context, head []Statement, b *Batch, tail []Statement) error {
	if b.err != nil {
		return b.err
	}
	p := &w.pipeline
	p.entered = nil
	defer p.release()
	j := job{head: head, batch: b, tail: tail, commit: true, follows: w.InFlight() > 0}
	return p.wire.send(ctx, func() {
		if !j.follows {
			p.cache.open()
		}
		w.send(&j)
	})
}

// InFlight counts the batches that have been sent, and have yet to land.
func (w *Writer) InFlight() int { return len(w.pipeline.wire.trips) }

// Answered is closed once Land has no need to wait for the oldest batch. It is nil if none is in flight.
func (w *Writer) Answered() <-chan struct{} {
	if w.InFlight() == 0 {
		return nil
	}
	return w.pipeline.wire.trips[0].reading.Done()
}

// Land waits for the oldest batch in flight, and reports whether it has committed. If not, no batch is in flight
// any more and no transaction is open. Write can then try them all again, and says what is wrong.
func (w *Writer) Land(ctx context.Context) (committed bool, err error) {
	p := &w.pipeline
	replies, err := p.wire.await()
	if err == nil && replies.failure == nil {
		return true, nil
	}
	w.Abandon()
	p.cache.forget()
	if err != nil {
		return false, fmt.Errorf("write a batch: %w", err)
	}
	return false, w.Rollback(ctx)
}

// Abandon waits for the batches in flight, whatever becomes of them. That is soon once their context has ended.
func (w *Writer) Abandon() {
	for w.InFlight() > 0 {
		_, _ = w.pipeline.wire.await() // the stored cursor tells which have committed
	}
}
