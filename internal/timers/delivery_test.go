package timers

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"waybill/internal/ledger"
	"waybill/internal/pgtest"
	"waybill/internal/timers/sink"
)

func hang(ctx context.Context, _ sink.Message) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestCancelCoversWhatWasSentBeforeIt(t *testing.T) {
	f := newTopic(t).setup()
	f.db.Exec(`SELECT waybill.send('t', '"before"', key => 'k'), waybill.send('t', '"other key"', key => 'j'), waybill.send('t', '"no key"')`)
	f.db.Exec(`SELECT waybill.send('t', '"just before"', key => 'k'), waybill.cancel('t', 'k'), waybill.send('t', '"after"', key => 'k')`)
	f.db.Exec(`BEGIN; SELECT waybill.cancel('t', 'j'); ROLLBACK; SELECT waybill.cancel('t', '')`)
	f.start()
	if main := f.expect("other key", "no key", "after"); main.Cancelled != 2 {
		t.Errorf("%+v", main)
	}
}

func TestCancelsGoByTheClockOnceIDsStartAnew(t *testing.T) {
	const promoted, upgraded = 2 << nearBits, 0
	old, fresh := ledger.Message{ID: promoted + 1, Sent: 1, Key: []byte("k")}, ledger.Message{ID: upgraded + 3, Sent: 3, Key: []byte("k")}
	if before := (cancelSet{"k": {{promoted + 2, 2}}}); !before.covers(old) || before.covers(fresh) {
		t.Error("a cancel from before the upgrade must cover only the old message")
	}
	if after := (cancelSet{"k": {{upgraded + 4, 4}}}); !after.covers(old) || !after.covers(fresh) {
		t.Error("a cancel from after the upgrade must cover both")
	}
}

func TestCancelReachesAQueuedMessageAndARetry(t *testing.T) {
	f := newTopic(t).setup()
	f.spec.Subscriptions[0].Concurrency = 1
	entered, release := make(chan struct{}, 100), make(chan struct{})
	f.inbox.answerWith(func(_ context.Context, m sink.Message) error {
		entered <- struct{}{}
		if <-release; string(m.Key) == "failing" {
			return errors.New("refused")
		}
		return nil
	})
	f.db.Exec(`SELECT waybill.send('t', '1', key => 'failing'), waybill.send('t', '2', key => 'queued'), waybill.send('t', '3', key => 'kept')`)
	f.start()
	<-entered
	f.db.Exec(`SELECT waybill.cancel('t', 'failing'), waybill.cancel('t', 'queued'), pg_sleep(0.02)`)
	close(release)
	if main := f.expect("3"); main.Cancelled != 2 || main.FailedAttempts != 1 {
		t.Errorf("%+v", main)
	}
}

func TestPendingCountsTheOutboxAndNoCancelledMessage(t *testing.T) {
	f := newTopic(t).setup()
	const send = `SELECT waybill.send('t', '"%s"', now() + '%s', '%s', replace => true);`
	expect := func(delayed, cancelled int64) {
		t.Helper()
		status, err := GetStatus(t.Context(), f.spec)
		if main := status.Subscriptions[0]; err != nil || main.DelayedMessages != delayed || main.Cancelled != cancelled {
			t.Errorf("want %d delayed and %d cancelled: %+v, %v", delayed, cancelled, main, err)
		}
	}
	f.db.Exec(fmt.Sprintf(send+send+send, "first", "1 h", "k", "second", "2 h", "k", "other", "1 h", "j") + sendSQL(1, 200, "1 h"))
	expect(202, 1)
	stop := f.start()
	f.awaitHeld(202)
	f.db.Await("SELECT count(*) FROM waybill.topic_cancel", "0")
	stop()
	expect(202, 1)
	f.db.Exec(fmt.Sprintf(send, "third", "0", "k") + "SELECT waybill.cancel('t', 'j')")
	expect(201, 3)
	f.start()
	f.db.Await("SELECT sum(pending) FROM waybill.topic_account", "200")
	expect(200, 3)
	pgtest.SameLines(t, []string{"third"}, f.inbox.payloads())
}

func TestAFailingSubscriptionDelaysNoOther(t *testing.T) {
	f := newTopic(t)
	hanging, failing := f.subscribe("hanging"), f.subscribe("failing")
	f.spec.Subscriptions[1].Timeout = time.Hour
	f.spec.Subscriptions[2].Backoff = time.Second
	release := make(chan struct{})
	var running, most atomic.Int64
	hanging.answerWith(func(context.Context, sink.Message) error {
		defer running.Add(-1)
		for n, seen := running.Add(1), most.Load(); n > seen && !most.CompareAndSwap(seen, n); {
			seen = most.Load()
		}
		<-release
		return nil
	})
	failing.answerWith(refuse)
	f.setup().start()
	const n = 2 * maxLoaded
	f.send(1, n, "0")
	f.expect(numbers(1, n)...)
	f.await("the others' backlog", func(s Status, _ SubscriptionStatus) bool {
		return s.Subscriptions[1].DelayedMessages == n && s.Subscriptions[2].Retrying == n && s.Ledgers > 0
	})
	close(release)
	failing.answerWith(nil)
	f.await("the ledgers' end", func(s Status, _ SubscriptionStatus) bool { return s.Ledgers == 0 })
	pgtest.SameLines(t, numbers(1, n), hanging.payloads())
	pgtest.SameLines(t, numbers(1, n), failing.payloads())
	if most.Load() != DefaultConcurrency {
		t.Errorf("%d attempts ran at once", most.Load())
	}
}

func TestBackoffAndRetryAfterOutlastARestart(t *testing.T) {
	f := newTopic(t).setup()
	f.spec.Subscriptions[0].Backoff = 100 * time.Millisecond
	var mu sync.Mutex
	var times []time.Time
	f.inbox.answerWith(func(_ context.Context, m sink.Message) error {
		mu.Lock()
		defer mu.Unlock()
		times = append(times, time.Now())
		return []error{errors.New("one"), errors.New("two"), &sink.RetryAfterError{Wait: 2 * time.Second, Err: errors.New("busy\x00\xff")}, nil}[m.Attempt-1]
	})
	stop := f.start()
	f.send(1, 1, "0")
	f.await("three failures", func(_ Status, main SubscriptionStatus) bool { return main.FailedAttempts == 3 })
	stop()
	f.start()
	if main := f.expect("1"); len(times) != 4 || main.LastError != `busy\x00\xff` {
		t.Fatalf("%d attempts: %+v", len(times), main)
	}
	for i, least := range []time.Duration{100 * time.Millisecond, 200 * time.Millisecond, 2 * time.Second} {
		if gap := times[i+1].Sub(times[i]); gap < least-10*time.Millisecond {
			t.Errorf("attempt %d came after %s, want %s", i+2, gap, least)
		}
	}
}

func TestDeadLettersWaitForRetry(t *testing.T) {
	for _, withNode := range []bool{true, false} {
		t.Run(fmt.Sprint("node ", withNode), func(t *testing.T) {
			f := newTopic(t)
			second := f.subscribe("second")
			f.spec.Subscriptions[0].MaxAttempts, f.spec.Subscriptions[0].Timeout = 2, 10*time.Millisecond
			f.spec.Buckets.SealEntries = 5
			f.inbox.answerWith(hang)
			stop := f.setup().start()
			f.db.Exec(sendSQL(1, 10, "0") + sendSQL(11, 20, "1 h"))
			status := f.await("dead letters", func(_ Status, main SubscriptionStatus) bool { return main.DeadLetters == 10 })
			if main := status.Subscriptions[0]; main.FailedAttempts != 20 || main.DelayedMessages != 10 {
				t.Errorf("%+v", main)
			}
			expectRefusal(t, errors.New(status.Subscriptions[0].LastError), "no answer within 10ms")
			if f.inbox.answerWith(nil); !withNode {
				stop()
			}
			_, err := Retry(t.Context(), f.spec, Selection{Subscription: "nope"})
			expectRefusal(t, err, `no subscription "nope"`)
			if n, err := Retry(t.Context(), f.spec, Selection{Subscription: "main"}); n != 10 || err != nil {
				t.Fatalf("retried %d: %v", n, err)
			}
			if !withNode {
				f.start()
			}
			f.await("delivery", func(s Status, main SubscriptionStatus) bool {
				return main.Delivered == 10 && s.Subscriptions[1].Delivered == 10
			})
			pgtest.SameLines(t, numbers(1, 10), f.inbox.payloads())
			pgtest.SameLines(t, numbers(1, 10), second.payloads())
		})
	}
}

func TestSubscriptionsComeAndGo(t *testing.T) {
	f := newTopic(t).setup()
	f.inbox.answerWith(refuse)
	stop := f.start()
	f.send(1, 5, "0")
	f.awaitHeld(5)
	stop()

	f.spec.Subscriptions = nil
	f.inbox = f.subscribe("renamed")
	f.start()
	f.awaitPayloads(f.inbox, 5)
	if status := f.awaitReason("subscription main is not in the file"); status.Subscriptions[1].DelayedMessages != 5 {
		t.Errorf("%+v", status)
	}
	if n, err := Clear(t.Context(), f.spec, Selection{Subscription: "main"}); n != 5 || err != nil {
		t.Fatalf("cleared %d: %v", n, err)
	}
	f.await("only the new one", func(s Status, _ SubscriptionStatus) bool {
		return len(s.Subscriptions) == 1 && s.Ledgers == 0 && s.State == Delivering
	})
}

func TestTheClockIsNeverAheadOfTheDatabase(t *testing.T) {
	var c clock
	at := time.Now()
	lag := func() time.Duration { return time.Since(time.UnixMicro(c.now())).Round(time.Minute) }
	for _, step := range []struct{ answerTook, databaseBehind, want time.Duration }{
		{0, time.Hour, time.Hour},
		{10 * time.Minute, time.Hour, time.Hour}, // a slow answer adds no lateness
		{0, 2 * time.Hour, 2 * time.Hour},        // the database's clock was set back
		{0, -time.Hour, 0},
	} {
		if c.observe(at, at.Add(-step.databaseBehind), at.Add(step.answerTook)); lag() != step.want {
			t.Errorf("%+v: the clock lags by %s", step, lag())
		}
	}
}
