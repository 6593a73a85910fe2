package lane

import (
	"context"
	"fmt"
	"slices"
	"time"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/cursor"
)

// A lane into a distant target sends the next batch before the last is acknowledged.
// Whatever else needs the lane's connection must call settle first.

const (
	// Waiting for a target that answers within nearby costs nothing, and lets more changes fold into each batch.
	nearby = 2 * time.Millisecond

	maxFlights     = 16
	maxFlightBytes = maxBatchBytes * 3 / 2
)

// flight is a batch that has been sent, and may have to be written again.
type flight struct {
	batch   *apply.Batch
	last    change.Txn
	receipt receipt
	sentAt  time.Time

	entries [][]entry // keep their room in the queue until it lands
	bytes   int
}

// distance is the quickest answer that a lane has had from its target.
type distance time.Duration

func (d *distance) measure(sentAt time.Time) { *d = min(*d, distance(time.Since(sentAt))) }

// window is how many batches may be in flight. More than fill the distance would only queue on the target.
func (d *distance) window() int { return min(2+int(time.Duration(*d)/nearby), maxFlights) }

// pace spreads those over a round trip.
func (d *distance) pace() time.Duration { return max(nearby, time.Duration(*d)/maxFlights) }

// maySendAhead reports that the target is distant, and that the batch needs nothing done after its commit.
func (b *batcher) maySendAhead() bool {
	l := b.lane
	if b.batch != nil && !b.batch.Fits() {
		return false // commit says why, once nothing is in flight
	}
	return l.distance > distance(nearby) && l.recorder == nil && b.skip == nil && !b.inTransaction() && l.machine.MaySendAhead()
}

// sendAhead is commit, but does not wait.
func (b *batcher) sendAhead(ctx context.Context) error {
	l := b.lane
	if !l.machine.Unsaved().Position {
		return nil
	}
	var head []apply.Statement
	if n := len(b.flights); n > 0 {
		head = append(head, l.Source.Key.Continues(b.flights[n-1].last))
	}
	if b.batch != nil {
		head = append(head, l.head()...)
	}
	f := &flight{batch: b.open(), last: l.Stored().Last, sentAt: time.Now()}
	if err := l.writer.Send(ctx, head, f.batch, l.tail()); err != nil {
		return fmt.Errorf("apply to %s: %w", l.Target.Name, err)
	}
	f.receipt = l.sent()
	b.flights, b.batch, b.due = append(b.flights, f), nil, false
	return nil
}

// free gives the queue back the room of entries, once the target has them.
func (b *batcher) free(entries []entry) {
	if len(b.flights) == 0 {
		b.queue.done(entries)
		return
	}
	f := b.flights[len(b.flights)-1]
	f.entries, f.bytes = append(f.entries, entries), f.bytes+size(entries)
}

// awaitTurn waits until another batch may be sent. It reports false if an answer comes first.
func (b *batcher) awaitTurn() bool {
	if len(b.flights) == 0 {
		return true
	}
	bytes := 0
	for _, f := range b.flights {
		bytes += f.bytes
	}
	var turn <-chan time.Time
	if len(b.flights) < b.lane.distance.window() && bytes < maxFlightBytes {
		turn = time.After(b.lane.distance.pace() - time.Since(b.flights[len(b.flights)-1].sentAt))
	}
	select {
	case <-turn:
		return true
	case <-b.lane.writer.Answered(): // also when the context ends
		return false
	}
}

// collect takes the answers that have come.
func (b *batcher) collect(ctx context.Context) error {
	for {
		select {
		case <-b.lane.writer.Answered():
			if err := b.land(ctx); err != nil {
				return err
			}
		default:
			return nil
		}
	}
}

// settle waits for every answer. If the target has refused a batch, that leaves a transaction open.
func (b *batcher) settle(ctx context.Context) error {
	for len(b.flights) > 0 {
		if err := b.land(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (b *batcher) land(ctx context.Context) error {
	l, f := b.lane, b.flights[0]
	committed, err := l.writer.Land(ctx)
	if err != nil {
		return fmt.Errorf("apply to %s: %w", l.Target.Name, err)
	}
	if !committed {
		return b.writeAgain(ctx)
	}
	l.distance.measure(f.sentAt)
	l.acknowledged(f.receipt)
	b.forget(1)
	if len(b.flights) == 0 && b.batch == nil {
		l.watch.rest()
	}
	return nil
}

// writeAgain puts the batches that were in flight into one transaction, which copes with missing rows and names a rejected one.
func (b *batcher) writeAgain(ctx context.Context) error {
	l := b.lane
	defer b.forget(len(b.flights))
	l.Note(cursor.Returned{})
	l.durableAt = time.Time{}
	// An error can come just after a commit, and then the rows must not be written twice.
	head := append(l.head(), l.Source.Key.Continues(l.machine.Saved().Last))
	for _, f := range b.flights {
		if err := l.write(ctx, head, f.batch); err != nil {
			return err
		}
	}
	return nil
}

// forget drops the oldest n flights.
func (b *batcher) forget(n int) {
	for _, f := range b.flights[:n] {
		for _, entries := range f.entries {
			b.queue.done(entries)
		}
	}
	b.flights = slices.Delete(b.flights, 0, n)
}
