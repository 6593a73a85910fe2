package timers

import (
	"container/heap"
	"context"
	"slices"
	"time"

	"waybill/internal/bucket"
	"waybill/internal/ledger"
	"waybill/internal/task"
)

const (
	// These bound the messages that a subscription holds with their payloads.
	maxLoaded      = 2 * maxConcurrency
	maxLoadedBytes = 16 << 20

	// With this many messages waiting for a retry, new ones stay in the tracker.
	maxWaiting = 100_000

	parallelReads = 16
)

// window is the messages that have left the tracker and are not settled. Each
// goes from unread to ready, by way of behind if its key is busy, and then to a worker.
type window struct {
	unread []*delivery
	ready  []*delivery
	behind map[string][]*delivery // by the keys that are ready or in flight

	loaded      map[*delivery]struct{} // ready, behind or in flight
	loadedBytes int

	waiting retryQueue
}

func newWindow() window {
	return window{behind: map[string][]*delivery{}, loaded: map[*delivery]struct{}{}}
}

// enqueue queues a message that has been read. One key's attempts never overlap, which keeps their order.
func (w *window) enqueue(next *delivery) {
	w.loaded[next], w.loadedBytes = struct{}{}, w.loadedBytes+next.message.Size()
	if next.message.Key != nil {
		key := string(next.message.Key)
		if queue, busy := w.behind[key]; busy {
			w.behind[key] = append(queue, next)
			return
		}
		w.behind[key] = nil
	}
	w.ready = append(w.ready, next)
}

// dequeue forgets a message, and readies the next with its key.
func (w *window) dequeue(done *delivery) {
	delete(w.loaded, done)
	if w.loadedBytes -= done.message.Size(); done.message.Key == nil {
		return
	}
	key := string(done.message.Key)
	if queue := w.behind[key]; len(queue) == 0 {
		delete(w.behind, key)
	} else {
		w.ready, w.behind[key] = append(w.ready, queue[0]), queue[1:]
		queue[0] = nil
	}
}

func (w *window) hasRoom() bool {
	return len(w.loaded) <= maxLoaded/2 && w.loadedBytes <= maxLoadedBytes/2
}

// retry is a message that has failed, without its payload.
type retry struct {
	bucket.Entry
	at int64
}

// retryQueue is a heap.Interface.
type retryQueue []retry

func (q retryQueue) Len() int           { return len(q) }
func (q retryQueue) Less(i, j int) bool { return q[i].at < q[j].at }
func (q retryQueue) Swap(i, j int)      { q[i], q[j] = q[j], q[i] }
func (q *retryQueue) Push(r any)        { *q = append(*q, r.(retry)) }
func (q *retryQueue) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}

// nextDue is when there is something to add to the window.
func (d *deliverer) nextDue() int64 {
	next := int64(bucket.Never)
	switch {
	case !d.hasRoom():
		return next
	case len(d.unread) > 0:
		return 0
	case len(d.waiting) < maxWaiting:
		next = d.tracker.Earliest()
	}
	if len(d.waiting) > 0 {
		next = min(next, d.waiting[0].at)
	}
	return next
}

func (d *deliverer) untilDue() time.Duration {
	now := d.s.clock.now()
	next := d.nextDue()
	if next <= now {
		return 0
	}
	return max(minWait, time.Duration(min(next-now, maxWait.Microseconds()))*time.Microsecond)
}

// refill brings messages that are due into the window.
func (d *deliverer) refill(ctx context.Context) error {
	if d.forgetRetries.Swap(false) {
		d.s.catalog.with(func() { d.waiting = slices.DeleteFunc(d.waiting, func(r retry) bool { return !d.book.owes(r.Entry) }) })
		heap.Init(&d.waiting)
	}
	now := d.s.clock.now()
	if d.nextDue() > now {
		return nil
	}
	if len(d.unread) == 0 {
		if err := d.borrowDue(ctx, now); err != nil {
			return err
		}
	}
	n := 0
	for bytes := d.loadedBytes; n < len(d.unread) && bytes < maxLoadedBytes; n++ {
		bytes += d.unread[n].record.largest
	}
	if err := d.read(ctx, d.unread[:n]); err != nil {
		return err
	}
	for _, next := range d.unread[:n] {
		if next.err == nil {
			d.enqueue(next)
		} else { // its ledger is damaged: it stays pending, and comes back when that is restored
			d.s.catalog.with(func() { d.book.takeBack(next.Entry) })
		}
	}
	d.unread = slices.Delete(d.unread, 0, n)
	return nil
}

// borrowDue takes what is due from the retries and the tracker. They also yield
// messages that have since expired, been cleared or moved; the accounts decide.
func (d *deliverer) borrowDue(ctx context.Context, now int64) (err error) {
	d.s.moving.RLock()
	defer d.s.moving.RUnlock()
	var due, popped []bucket.Entry
	for len(due) < maxLoaded/4 && len(d.waiting) > 0 && d.waiting[0].at <= now {
		due = append(due, heap.Pop(&d.waiting).(retry).Entry)
	}
	if len(d.waiting) < maxWaiting {
		popped, err = d.tracker.Pop(ctx, now, maxLoaded/2-len(due))
	}
	d.s.catalog.with(func() {
		for _, e := range append(due, popped...) {
			if !d.book.owes(e) {
				continue
			}
			a := d.book.accounts[e.Ledger]
			if f := a.failures[e.Index]; f.retryAt > now {
				heap.Push(&d.waiting, retry{e, f.retryAt})
			} else {
				a.lent++
				d.unread = append(d.unread, &delivery{Entry: e, record: d.s.catalog.ledgers[e.Ledger], attempts: f.attempts})
			}
		}
	})
	return err
}

// read fetches payloads, from several ledgers at once. It sets err on those whose ledger is damaged.
func (d *deliverer) read(ctx context.Context, batch []*delivery) error {
	uncached := map[ledger.ID][]*delivery{}
	for _, next := range batch {
		var found bool
		if next.message, found = d.s.shelf.Cached(next.record.Ref, next.Index); !found {
			uncached[next.Ledger] = append(uncached[next.Ledger], next)
		}
		next.err = nil
	}
	var group task.Group
	group.SetLimit(parallelReads)
	for id, wanted := range uncached {
		group.Go(func() (err error) {
			for _, next := range wanted {
				if err == nil {
					next.message, err = d.s.shelf.Message(ctx, next.record.Ref, next.Index)
				}
				next.err = err
			}
			if d.s.noteDamage(id, err) {
				return nil
			}
			return err
		})
	}
	return group.Wait()
}

// publishFloor records a time before which nothing is pending.
func (d *deliverer) publishFloor() {
	tracked := ledger.ID(d.tracked.Load()) // first, so that the floor covers these ledgers
	floor := d.tracker.Earliest()
	for _, next := range d.unread {
		floor = min(floor, next.Due)
	}
	for next := range d.loaded {
		floor = min(floor, next.Due)
	}
	for _, r := range d.waiting {
		floor = min(floor, r.Due)
	}
	// It is stored with the next change to the totals; an older one is only less sharp.
	d.s.catalog.with(func() { d.book.totals.Floor, d.book.totals.FloorLedger = floor, tracked })
}

// publishOverdue records whether some message has waited too long. The window has the earliest of those that are due.
func (d *deliverer) publishOverdue() {
	c, limit := d.s.catalog, d.s.clock.now()-overdueAfter.Microseconds()
	var since int64
	consider := func(e bucket.Entry) {
		if since == 0 && e.Due < limit && d.book.owes(e) {
			// One that was sent with a time in the past is not late for that.
			if from := max(e.Due, c.ledgers[e.Ledger].sealed.UnixMicro()); from < limit {
				since = from
			}
		}
	}
	c.with(func() {
		for next := range d.loaded {
			consider(next.Entry)
		}
		for _, r := range d.waiting {
			consider(r.Entry)
		}
		if totals := &d.book.totals; (since == 0) != (totals.OverdueSince == 0) {
			totals.OverdueSince, d.book.changed = since, true
		}
	})
}
