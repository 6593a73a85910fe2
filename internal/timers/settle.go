package timers

import (
	"container/heap"
	"errors"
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
	if !s.owes(e) {
		return false
	}
	s.accounts[e.Ledger].lent--
	return true
}

// finish records what became of a message. One that expired or was cleared
// meanwhile has been counted already.
func (d *deliverer) finish(done *delivery) {
	d.dequeue(done)
	var f failure
	if done.err != nil {
		f = failure{attempts: done.attempts + 1, retryAt: d.s.clock.now() + d.pauseAfter(done).Microseconds()}
		d.logFailure(done)
	}
	d.s.catalog.with(func() {
		if !d.book.takeBack(done.Entry) {
			return
		}
		a, totals := d.book.accounts[done.Ledger], &d.book.totals
		if d.book.changed = true; done.err != nil {
			totals.FailedAttempts, totals.LastError = totals.FailedAttempts+1, storable(done.err.Error())
		}
		switch {
		case done.cancelled:
			totals.Cancelled++
		case done.err == nil:
			totals.Delivered++
		case f.attempts >= d.MaxAttempts:
			a.dead.Add(done.Index)
		default:
			a.failures[done.Index], d.book.changedFailures[done.Ledger] = f, true
			heap.Push(&d.waiting, retry{done.Entry, f.retryAt})
			return
		}
		d.book.open(done.Ledger).pending.Remove(done.Index)
		if delete(a.failures, done.Index); a.settled() {
			d.book.close(done.Ledger)
			d.s.catalog.retireIfSettled(done.Ledger)
		}
	})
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

func (d *deliverer) logFailure(failed *delivery) {
	if time.Since(d.logged) < logFailuresEvery {
		return
	}
	d.logged = time.Now()
	text := "a delivery failed, and will be tried again"
	if failed.attempts+1 >= d.MaxAttempts {
		text = "a message is now a dead letter; to send it again, run " + d.s.spec.command("retry", d.Name)
	}
	slog.Warn(text, "topic", d.s.spec.Name, "subscription", d.Name, "id", failed.message.ID, "attempt", failed.attempts+1, "cause", failed.err)
}
