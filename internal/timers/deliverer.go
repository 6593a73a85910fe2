package timers

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"waybill/internal/blob"
	"waybill/internal/bucket"
	"waybill/internal/ledger"
	"waybill/internal/pg"
	"waybill/internal/task"
	"waybill/internal/timers/sink"
)

const (
	// A cancel is looked for at most this long before an attempt starts.
	cancelFreshness = 10 * time.Millisecond

	// Waking at most this often lets neighbouring messages share their reads.
	minWait = 2 * time.Millisecond
	maxWait = 250 * time.Millisecond

	// shutdownGrace lets attempts finish, so that a restart does not repeat them.
	shutdownGrace = 2 * time.Second
)

// deliverer runs one subscription. It shares no queue and no worker with any other.
type deliverer struct {
	Subscription
	s       *session
	book    *subscriber // under the catalog's lock
	tracker *bucket.Tracker
	tracked atomic.Uint64 // the tracker has been given every ledger before this
	wake    chan struct{}

	forgetRetries atomic.Bool // set by a clear, so that they take up no room

	showing sync.Mutex
	shown   bucket.Stats

	// The rest belongs to run.
	window
	inFlight  int
	pace      int // how many left the queue on the strength of the last look for cancels
	work      chan *delivery
	results   chan *delivery
	logged    time.Time
	lastCause string
}

// delivery is a message that is lent from its account to the deliverer.
type delivery struct {
	bucket.Entry
	record   *ledgerRecord
	message  ledger.Message
	attempts int // that have failed

	checked   time.Time // for a cancel
	cancelled bool
	err       error // of the attempt
}

func newDeliverer(ctx context.Context, s *session, sub Subscription) (d *deliverer, err error) {
	d = &deliverer{
		Subscription: sub, s: s, wake: make(chan struct{}, 1), window: newWindow(),
		work: make(chan *delivery, sub.Concurrency), results: make(chan *delivery, sub.Concurrency),
	}
	var pending map[ledger.ID]bucket.Pending
	s.catalog.with(func() {
		d.book = s.catalog.subscriptions[sub.Name]
		pending = s.catalog.forTracker(d.book)
		d.tracked.Store(uint64(s.catalog.next))
	})
	snapshots := s.snapshots(sub.Name)
	if err := blob.Tidy(s.store, snapshots.Prefix+"snapshot"); err != nil {
		return nil, err
	}
	options := s.spec.Buckets
	options.Tag = strconv.FormatInt(s.lease.Epoch(), 16)
	d.tracker, err = bucket.Open(ctx, trackerStorage{snapshots, s}, options, pending)
	return d, err
}

func (d *deliverer) run(ctx context.Context) error {
	out, err := d.Target.Open()
	if err != nil {
		return err
	}
	defer out.Close()
	attempts, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer abandon()
	var workers task.WaitGroup
	for range d.Concurrency {
		workers.Go(func() {
			own, release := context.WithCancel(attempts) // attempts that share a parent queue for its lock
			defer release()
			for next := range d.work {
				next.err = task.Guard(func() error { return d.attempt(own, out, next) })
				d.results <- next
			}
		})
	}
	err = task.Guard(func() error { return d.loop(ctx) })

	defer time.AfterFunc(shutdownGrace, abandon).Stop()
	close(d.work)
	workers.Wait()
	if task.OnlyPanic(err) != nil {
		return err
	}
	for range d.inFlight {
		if last := <-d.results; last.err == nil { // a failure now may be the shutdown's doing
			d.finish(last)
		}
	}
	return err
}

func (d *deliverer) loop(ctx context.Context) error {
	part, timer := "delivery to "+d.Name, time.NewTimer(0)
	defer timer.Stop()
	var published time.Time
	for failures := 0; ctx.Err() == nil; {
		// What is in hand goes out even if more cannot be read.
		readErr, err := d.refill(ctx), d.dispatch(ctx)
		if err == nil {
			err = readErr
		}
		if task.OnlyPanic(err) != nil {
			return err
		}
		if err != nil || failures > 0 {
			d.s.report(ctx, part, err)
		}
		if time.Since(published) > maxWait {
			d.publishFloor()
			d.publishOverdue()
			d.showTracker()
			published = time.Now()
		}
		wait := time.Duration(0)
		if err == nil {
			failures, wait = 0, d.untilDue()
		} else {
			failures, wait = failures+1, pg.Backoff(failures, 20*time.Millisecond, 2*time.Second)
		}
		timer.Reset(wait)
		select {
		case <-ctx.Done():
		case <-d.wake:
		case <-timer.C:
		case done := <-d.results:
			d.collect(done)
		}
	}
	return context.Cause(ctx)
}

// collect finishes an attempt, and all others that have ended.
func (d *deliverer) collect(done *delivery) {
	for {
		d.inFlight--
		d.finish(done)
		if len(d.results) == 0 {
			return
		}
		done = <-d.results
	}
}

// dispatch starts attempts while workers are free.
func (d *deliverer) dispatch(ctx context.Context) error {
	for d.inFlight < d.Concurrency && len(d.ready) > 0 {
		next := d.ready[0]
		if next.message.Key != nil && time.Since(next.checked) > cancelFreshness {
			// A look goes stale, so it covers only those that are likely to start in time.
			if err := d.checkCancels(ctx, d.ready[:min(len(d.ready), 2*max(d.pace, d.Concurrency))]); err != nil {
				return err
			}
			d.pace = 0
		}
		d.ready[0], d.ready, d.pace = nil, d.ready[1:], d.pace+1
		if d.stillWanted(next) {
			d.inFlight++
			d.work <- next
		} else {
			d.finish(next)
		}
	}
	return nil
}

func (d *deliverer) checkCancels(ctx context.Context, batch []*delivery) error {
	var keys []string
	for _, next := range batch {
		if next.message.Key != nil {
			keys = append(keys, string(next.message.Key))
		}
	}
	set, err := d.s.cancels.of(ctx, keys)
	if err != nil {
		return err
	}
	now := time.Now()
	for _, next := range batch {
		next.checked, next.cancelled = now, next.cancelled || set.covers(next.message)
	}
	return nil
}

// stillWanted must come after the look for a cancel's row: a fold marks the message first, and then deletes the row.
func (d *deliverer) stillWanted(next *delivery) (wanted bool) {
	d.s.catalog.with(func() {
		next.cancelled = next.cancelled || next.record.cancelled.Contains(next.Index)
		wanted = !next.cancelled && d.book.owes(next.Entry)
	})
	return wanted
}

func (d *deliverer) attempt(ctx context.Context, out sink.Sink, next *delivery) error {
	ctx, cancel := context.WithTimeout(ctx, d.Timeout)
	defer cancel()
	m := next.message
	err := out.Send(ctx, sink.Message{
		Topic: d.s.spec.Name, ID: m.ID, Key: m.Key, Payload: m.Payload, Due: time.UnixMicro(m.Due), Attempt: next.attempts + 1,
		Headers: d.Headers,
	})
	if err != nil && ctx.Err() != nil {
		return &pg.UserError{What: "no answer within " + d.Timeout.String(), Err: err}
	}
	return err
}
