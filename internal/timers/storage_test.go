package timers

import (
	"context"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"waybill/internal/bucket"
	"waybill/internal/ledger"
	"waybill/internal/pgtest"
	"waybill/internal/timers/sink"
)

// sendLedger sends messages in one transaction, and waits until they are sealed.
func (f *topic) sendLedger(sql string) {
	f.t.Helper()
	next := f.db.Value("SELECT next_ledger FROM waybill.topic_state")
	f.db.Exec(sql)
	f.db.Await("SELECT next_ledger > "+next+" FROM waybill.topic_state", "t")
}

// withBacklog leaves 3 buckets of overdue messages, numbered from 1 to 60, and no node.
func (f *topic) withBacklog() {
	f.spec.Buckets = bucket.Options{SealEntries: 20, SegmentEntries: 5}
	f.setup()
	for first := 1; first < 60; first += 20 {
		f.send(first, first+19, "0")
		stop := f.standIn()
		f.await("a bucket", func(s Status, main SubscriptionStatus) bool { return main.Buckets == first/20+1 && s.OutboxRows == 0 })
		stop()
	}
}

// standIn takes messages in, and delivers none.
func (f *topic) standIn() (stop func()) {
	conn := f.db.Connect()
	ctx, cancel := context.WithCancel(f.t.Context())
	home, err := findOutbox(ctx, conn, "t")
	pgtest.Must(f.t, err)
	ended := make(chan error)
	go func() { ended <- own(ctx, f.spec.withDefaults(), home, actionRetry) }()
	return func() {
		cancel()
		<-ended
		pgtest.Must(f.t, conn.Close(f.t.Context()))
	}
}

func TestDamagedSnapshotsAreRebuiltFromTheLedgers(t *testing.T) {
	f := newTopic(t).onDisk()
	f.withBacklog()
	snapshots := f.files(bucketFiles)
	corrupt(t, snapshots[0], 10)
	corrupt(t, snapshots[1], -1)
	pgtest.Must(t, os.Remove(snapshots[2]))
	f.start()
	f.expect(numbers(1, 60)...)
	f.await("the count of rebuilds", func(_ Status, main SubscriptionStatus) bool { return main.BucketsRebuilt == 2 })
	f.awaitFiles(bucketFiles, 0)
}

func TestADamagedLedgerIsReportedAndWaitedFor(t *testing.T) {
	f := newTopic(t).onDisk()
	f.withBacklog()
	ledgers := f.files(ledgerFiles)
	restore := corrupt(t, ledgers[0], 10)
	pgtest.Must(t, os.Rename(ledgers[1], ledgers[1]+".away"))
	stop := f.start()
	f.await("both reports", func(s Status, main SubscriptionStatus) bool {
		return s.DamagedLedgers == 2 && s.State == Impaired && main.Delivered == 20 && main.DelayedMessages == 40
	})
	f.awaitReason("wrong checksum")
	stop()

	f.start()
	restore()
	pgtest.Must(t, os.Rename(ledgers[1]+".away", ledgers[1]))
	f.expect(numbers(1, 60)...)
}

func TestDamageIsFoundBeforeItsMessagesAreDue(t *testing.T) {
	f := newTopic(t).onDisk().setup()
	stop := f.start()
	f.send(1, 5, "1 h")
	f.awaitHeld(5)
	stop()
	corrupt(t, f.files(ledgerFiles)[0], 10)
	f.start()
	f.awaitReason("wrong checksum")
}

func TestRetentionExpiresAndTrimComesBeforeMerge(t *testing.T) {
	f := newTopic(t).onDisk()
	f.spec.Buckets = bucket.Options{SealEntries: 10, MaxBuckets: 2}
	f.spec.Retention = 24 * time.Hour
	stop := f.setup().start()
	f.sendLedger(sendSQL(1, 10, "2 days"))
	f.sendLedger(sendSQL(11, 20, "2 days"))
	f.await("two buckets", func(_ Status, main SubscriptionStatus) bool { return main.Buckets == 2 })
	stop()
	f.db.Exec("UPDATE waybill.topic_ledger SET sealed = sealed - interval '25 hours' WHERE id = 1")

	f.start()
	f.await("expiry", func(s Status, main SubscriptionStatus) bool {
		return main.Expired == 10 && main.DelayedMessages == 10 && s.FirstLedger == 2
	})
	f.awaitFiles(ledgerFiles, 1)
	f.sendLedger(sendSQL(21, 30, "2 days"))
	f.await("a trim and no merge", func(_ Status, main SubscriptionStatus) bool {
		return main.BucketsTrimmed == 1 && main.BucketsMerged == 0 && main.Buckets == 2 && main.DelayedMessages == 20
	})
	f.sendLedger(sendSQL(31, 40, "2 days"))
	status := f.await("a merge", func(_ Status, main SubscriptionStatus) bool {
		return main.BucketsTrimmed == 1 && main.BucketsMerged == 2 && main.Buckets == 2 && main.DelayedMessages == 30
	})
	f.awaitFiles(bucketFiles, 2)
	if want := []DueSpan{{"overdue", 0}, {"1m", 0}, {"1h", 0}, {"1d", 0}, {"7d", 30}, {"30d", 0}, {"later", 0}}; !slices.Equal(status.Subscriptions[0].Due, want) {
		t.Errorf("due: %v", status.Subscriptions[0].Due)
	}
}

// The first ledger is pinned by a dead letter. Moved past the second, it must still come first.
func TestAPinnedLedgerIsCompactedAndKeepsItsOrder(t *testing.T) {
	f := newTopic(t).onDisk().setup()
	f.spec.Subscriptions[0].MaxAttempts = 1
	f.inbox.answerWith(func(ctx context.Context, m sink.Message) error {
		if m.Key != nil {
			return refuse(ctx, m)
		}
		return nil
	})
	const keyed = `SELECT waybill.send('t', '"%s"', '2020-01-01', 'k');`
	stop := f.standIn()
	f.sendLedger(sendSQL(1, 20, "0") + fmt.Sprintf(keyed, "first") + sendSQL(21, 22, "1 h"))
	f.sendLedger(fmt.Sprintf(keyed, "second"))
	stop()
	pinned := f.files(ledgerFiles)[0]

	stop = f.start()
	f.await("compaction", func(s Status, main SubscriptionStatus) bool {
		_, err := os.Stat(pinned)
		return os.IsNotExist(err) && s.FirstLedger > 1 && main.DeadLetters == 2 && main.DelayedMessages == 2
	})
	stop()
	_, err := Retry(t.Context(), f.spec, Selection{})
	pgtest.Must(t, err)
	f.inbox.answerWith(nil)
	f.start()
	f.awaitHeld(2)
	if got := f.inbox.payloads()[20:]; !slices.Equal(got, []string{"first", "second"}) {
		t.Errorf("came as %v", got)
	}
}

func TestSmallLedgersBehindAFailingSinkAreJoined(t *testing.T) {
	f := newTopic(t).setup()
	f.spec.Subscriptions[0].Backoff = 2 * time.Second
	f.inbox.answerWith(refuse)
	stop := f.standIn()
	for n := range smallCrowd {
		f.sendLedger(sendSQL(n, n, "-1 h"))
	}
	stop()
	f.start()
	f.await("one ledger", func(s Status, main SubscriptionStatus) bool { return s.Ledgers == 1 && main.Retrying == smallCrowd })
	f.inbox.answerWith(nil)
	f.expect(numbers(0, smallCrowd-1)...)
}

func TestCompactionKeepsCancelsAndSparesMessagesInDelivery(t *testing.T) {
	c := &catalog{ledgers: map[ledger.ID]*ledgerRecord{}, subscriptions: map[string]*subscriber{}, changedLedgers: map[ledger.ID]bool{}}
	c.subscribe("main")
	l := &ledger.Ledger{Ref: ledger.Ref{ID: 1}, Messages: make([]ledger.Message, 3)}
	old := describe(l, 0, time.Time{})
	c.add(old)
	old.cancelled.Add(2)
	s := &session{catalog: c}
	l = &ledger.Ledger{Ref: ledger.Ref{ID: 2}, Messages: make([]ledger.Message, 2)}
	swap := func() bool {
		return (compactor{s}).swap(t.Context(), l, describe(l, 0, time.Time{}), []ledger.ID{1}, []moved{{from: old, index: 0}, {from: old, index: 2}})
	}
	if c.subscriptions["main"].accounts[1].lent = 1; swap() {
		t.Error("a ledger was replaced while one of its messages was lent")
	}
	if c.subscriptions["main"].accounts[1].lent = 0; !swap() || c.ledgers[2].cancelled.String() != "{1}" || c.ledgers[1] != nil {
		t.Errorf("after the swap: %+v", c.ledgers)
	}
}

func TestClearLeavesNothingBehind(t *testing.T) {
	for _, withNode := range []bool{true, false} {
		t.Run(fmt.Sprint("node ", withNode), func(t *testing.T) {
			f := newTopic(t).onDisk()
			f.spec.Buckets.SealEntries = 10
			stop := f.setup().start()
			f.send(1, 30, "1 h")
			f.awaitFiles(bucketFiles, 1)
			if !withNode {
				stop()
			}
			f.send(31, 40, "1 h")
			if n, err := Clear(t.Context(), f.spec, Selection{}); n != 40 || err != nil {
				t.Fatalf("cleared %d: %v", n, err)
			}
			status, err := GetStatus(t.Context(), f.spec)
			pgtest.Must(t, err)
			main, left := status.Subscriptions[0], append(f.files(ledgerFiles), f.files(bucketFiles)...)
			if status.Ledgers+main.Buckets+len(left) > 0 || main.DelayedMessages+main.LoadedMessages > 0 || main.Cleared != 40 {
				t.Errorf("left %v: %+v", left, status)
			}
			f.start()
			f.send(41, 42, "0")
			f.expect("41", "42")
		})
	}
}
