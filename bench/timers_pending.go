package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"waybill/internal/pg"
	"waybill/internal/timers"
)

const (
	duePerSecond = 1000
	latenessSpan = 20 * time.Second
)

// arrivals records how late each webhook is.
type arrivals struct {
	mu       sync.Mutex
	first    time.Time
	lateness []time.Duration
}

func (a *arrivals) receive(request *http.Request) {
	now := time.Now()
	due, _ := time.Parse(time.RFC3339Nano, request.Header.Get("Waybill-Due")) // a bad one shows as centuries late
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.lateness = append(a.lateness, now.Sub(due)); len(a.lateness) == 1 {
		a.first = now
	}
}

// during returns what arrived in the next span of time, and when the first did.
func (a *arrivals) during(ctx context.Context, span time.Duration) (lateness []time.Duration, first time.Time, err error) {
	a.mu.Lock()
	a.lateness = nil
	a.mu.Unlock()
	err = pg.Sleep(ctx, span)
	a.mu.Lock()
	defer a.mu.Unlock()
	if lateness, a.lateness = a.lateness, nil; len(lateness) == 0 {
		err = errors.Join(err, fmt.Errorf("nothing arrived in %s", span))
	}
	return lateness, a.first, err
}

// awaitCalm waits out the messages that were overdue when they were sent.
func (a *arrivals) awaitCalm(ctx context.Context) error {
	for range 120 {
		if lateness, _, err := a.during(ctx, time.Second); err != nil || percentile(lateness, 100) < time.Second {
			return err
		}
	}
	return errors.New("delivery does not catch up")
}

// timersPending shuffles the due times, so that every second's messages come from all ledgers and all buckets.
func timersPending(ctx context.Context, e *env) error {
	wanted := e.scaled(5_000_000)
	messages := wanted + wanted/10 + 60*duePerSecond // the surplus falls due during the run
	return e.withTimersRig(ctx, func(r *timersRig) error {
		var a arrivals
		var ours int64
		err := r.withTopic(a.receive, func(d *db, spec timers.Spec) error {
			node, err := e.start(ctx, "run")
			if err != nil {
				return err
			}
			const prime = 2_147_483_647
			err = r.send(d, messages, fmt.Sprintf("to_timestamp(%d + n * %d %% %d / %d.0)", time.Now().Unix(), prime, messages, duePerSecond))
			if err == nil {
				err = d.await(ctx, "SELECT NOT EXISTS (SELECT FROM waybill.outbox)")
			}
			if err == nil {
				err = a.awaitCalm(ctx)
			}
			if err == nil {
				err = r.measureLateness(&a, spec, wanted)
			}
			if err == nil {
				err = r.measureList(messages - 1)
			}
			s, stopErr := node.stop()
			if err = errors.Join(err, stopErr, d.scan(ctx, "SELECT "+grownBytes, &ours)); err != nil {
				return err
			}
			return r.measureRestart(&a, s.peakBytes)
		})
		if err != nil {
			return err
		}
		_, theirs, err := r.runRiver(wanted, "scheduled", "-after", "24h")
		if err == nil {
			e.atMost(fmt.Sprintf("database %.1f MiB, River's %d MiB", float64(ours)/mebibyte, theirs/mebibyte), 100*float64(ours)/float64(theirs), "%", 20)
		}
		return err
	})
}

func (r *timersRig) measureLateness(a *arrivals, spec timers.Spec, wanted int) error {
	lateness, _, err := a.during(r.ctx, latenessSpan)
	if err != nil {
		return err
	}
	status, err := timers.GetStatus(r.ctx, spec)
	if err != nil {
		return err
	}
	hook := status.Subscriptions[0]
	if earliest := percentile(lateness, 0); earliest < 0 || hook.DelayedMessages < int64(wanted) {
		return fmt.Errorf("the earliest came %s late, and %d are left pending", earliest, hook.DelayedMessages)
	}
	r.note("%d pending in %d MiB of ledgers; %d buckets, %d entries loaded", hook.DelayedMessages, status.LedgerBytes/mebibyte, hook.Buckets, hook.LoadedMessages)
	r.atMost(fmt.Sprintf("lateness at %.0f a second, p50 %s, p99", float64(len(lateness))/latenessSpan.Seconds(), duration(percentile(lateness, 50))),
		percentile(lateness, 99).Seconds()*1000, " ms", 100)
	return nil
}

func (r *timersRig) measureList(order int) error {
	first, err := r.waybill(r.ctx, "topic", "list")
	if err != nil {
		return err
	}
	byKey, err := r.waybill(r.ctx, "topic", "list", "--key", fmt.Sprint("order-", order))
	if err == nil {
		r.note("topic list takes %s, and %s with --key", duration(first.elapsed), duration(byKey.elapsed))
	}
	return err
}

func (r *timersRig) measureRestart(a *arrivals, peakBytes int64) error {
	node, err := r.start(r.ctx, "run")
	if err != nil {
		return err
	}
	_, first, err := a.during(r.ctx, 5*time.Second)
	s, stopErr := node.stop()
	if err = errors.Join(err, stopErr); err != nil {
		return err
	}
	r.atMost("first delivery after a restart", first.Sub(node.began).Seconds(), " s", 2)
	r.atMost("the node's peak memory", float64(max(peakBytes, s.peakBytes))/mebibyte, " MiB", 200)
	return nil
}
