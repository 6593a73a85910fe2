package timers

import (
	"container/heap"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"waybill/internal/bucket"
	"waybill/internal/timers/sink"
)

// A failing subscription logs at most this often. Status has the counts.
const logFailuresEvery = 5 * time.Second

// owes reports whether a message is pending.
func (s *subscriber) owes(e bucket.Entry) bool {
	a := s.accounts[e.Ledger]
	return a != nil && a.pending.Contains(e.Index)
}

// takeBack ends the loan of a message, and reports whether it is still pending.
func (s *subscriber) takeBack(e bucket.Entry) bool {
	if a := s.accounts[e.Ledger]; a != nil {
		a.lent--
	}
	return s.owes(e)
}

// finish records what became of a message. One that expired, or was cleared or
// cancelled meanwhile, has been counted already.
func (d *deliverer) finish(done *delivery) {
	d.dequeue(done)
	var f failure
	if done.err != nil {
		// An outage's many failures then share one string in memory.
		if cause := done.err.Error(); cause != d.lastCause {
			d.lastCause = cause
		}
		f = failure{attempts: done.attempts + 1, retryAt: d.s.clock.now() + d.pauseAfter(done).Microseconds(), cause: d.lastCause}
	}
	var owed bool
	d.s.catalog.with(func() {
		if owed = d.book.takeBack(done.Entry); owed {
			d.record(done, f)
		}
	})
	if owed && done.err != nil {
		d.logFailure(done)
	}
}

// record needs the catalog's lock.
func (d *deliverer) record(done *delivery, f failure) {
	a, totals := d.book.accounts[done.Ledger], &d.book.totals
	d.book.changed = true
	switch {
	case done.cancelled:
		totals.Cancelled++
		delete(a.failures, done.Index)
	case done.err == nil:
		totals.Delivered++
		totals.FailedInARow = 0
		delete(a.failures, done.Index)
	default:
		totals.FailedAttempts++
		totals.FailedInARow++
		totals.LastError = storable(f.cause)
		a.failures[done.Index], d.book.changedFailures[done.Ledger] = f, true
		if f.attempts < d.MaxAttempts {
			heap.Push(&d.waiting, retry{done.Entry, f.retryAt})
			return
		}
		a.dead.Add(done.Index)
	}
	d.book.open(done.Ledger).pending.Remove(done.Index)
	if a.settled() {
		d.book.close(done.Ledger)
		d.s.catalog.retireIfSettled(done.Ledger)
	}
}

// pauseAfter is the backoff, or what the receiver asked for if that is longer.
func (d *deliverer) pauseAfter(failed *delivery) time.Duration {
	pause := d.Backoff
	for doubled := 0; doubled < failed.attempts && pause < d.MaxBackoff; doubled++ {
		pause *= 2
	}
	pause = min(pause, d.MaxBackoff)
	pause += rand.N(pause/4 + 1) // so that messages which failed together do not return together
	if refusal, ok := errors.AsType[*sink.RetryAfterError](failed.err); ok {
		return max(pause, refusal.Wait)
	}
	return pause
}

// logFailure logs every message that dies, and a sample of the other failures.
func (d *deliverer) logFailure(failed *delivery) {
	m, text := failed.message, "a delivery failed, and will be tried again"
	switch {
	case failed.attempts+1 >= d.MaxAttempts:
		text = "a message is now a dead letter; to send it again, run " + d.s.spec.command("retry", d.Name, "--id", fmt.Sprint(m.ID))
	case time.Since(d.logged) < logFailuresEvery:
		return
	default:
		d.logged = time.Now()
	}
	slog.Warn(text, "topic", d.s.spec.Name, "subscription", d.Name, "id", m.ID, "key", string(m.Key),
		"attempt", failed.attempts+1, "cause", failed.err)
}
