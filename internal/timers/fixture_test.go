package timers

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"waybill/internal/pgtest"
	"waybill/internal/site"
	"waybill/internal/timers/sink"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for a node's next round, so more can run at once than there are cores.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	pgtest.Main(m)
}

// inbox is a sink that records what it accepts. Tests send payloads that are JSON numbers or strings.
type inbox struct {
	mu       sync.Mutex
	accepted []sink.Message
	early    int
	answer   func(context.Context, sink.Message) error // nil accepts
}

func (in *inbox) receive(ctx context.Context, m sink.Message) error {
	in.mu.Lock()
	answer := in.answer
	if time.Now().Before(m.Due) {
		in.early++
	}
	in.mu.Unlock()
	if answer != nil {
		if err := answer(ctx, m); err != nil {
			return err
		}
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.accepted = append(in.accepted, m)
	return nil
}

func (in *inbox) answerWith(answer func(context.Context, sink.Message) error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.answer = answer
}

func refuse(context.Context, sink.Message) error { return errors.New("refused") }

func (in *inbox) payloads() (payloads []string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, m := range in.accepted {
		payloads = append(payloads, strings.Trim(string(m.Payload), `"`))
	}
	return payloads
}

// topic is topic "t", whose first subscription, "main", leads to its inbox.
type topic struct {
	t     *testing.T
	db    *pgtest.DB // the home
	spec  Spec
	inbox *inbox
}

// newTopic describes a topic on the given shards, or on a new database. The test is parallel.
func newTopic(t *testing.T, shards ...*pgtest.DB) *topic {
	if len(shards) == 0 {
		t.Parallel()
		shards = append(shards, pgtest.Source(t))
	}
	f := &topic{t: t, db: shards[0], spec: Spec{Name: "t", DataDir: t.TempDir()}}
	f.locate(shards...)
	f.inbox = f.subscribe("main")
	return f
}

// onDisk keeps the topic in a directory, where a test can get at its files.
func (f *topic) onDisk() *topic {
	f.spec.Store = filepath.Join(f.spec.DataDir, "topics")
	return f
}

// ownServer is for a test that holds transactions open, which would hold up every other test's slot.
func ownServer(t *testing.T, settings ...string) *pgtest.DB {
	return pgtest.Open(t, pgtest.NewServer(t, pgtest.SourceInstall(t), settings...), "postgres")
}

func (f *topic) locate(shards ...*pgtest.DB) {
	f.db, f.spec.Site = shards[0], site.Site{Name: "east"}
	for i, db := range shards {
		f.spec.Site.Shards = append(f.spec.Site.Shards, db.Endpoint(fmt.Sprint("e", i+1)))
	}
}

func (f *topic) subscribe(name string) *inbox {
	in := &inbox{}
	f.spec.Subscriptions = append(f.spec.Subscriptions, Subscription{Name: name, Target: sink.Func(in.receive), Backoff: 20 * time.Millisecond, MaxAttempts: 1000})
	f.t.Cleanup(func() {
		if in.early > 0 {
			f.t.Errorf("%s got %d messages early", name, in.early)
		}
	})
	return in
}

func (f *topic) setup() *topic {
	f.t.Helper()
	pgtest.Must(f.t, Setup(f.t.Context(), f.spec))
	return f
}

// start runs a node until stop is called, or the test ends.
func (f *topic) start() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	spec, ended := f.spec, make(chan error)
	spec.Subscriptions = slices.Clone(spec.Subscriptions)
	go func() { ended <- Run(ctx, spec) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; !errors.Is(err, context.Canceled) {
			f.t.Errorf("the node ended with %v", err)
		}
	})
	f.t.Cleanup(stop)
	return stop
}

// sendSQL sends the numbers from first to last, due after an interval.
func sendSQL(first, last int, after string) string {
	return fmt.Sprintf("SELECT count(waybill.send('t', to_jsonb(n), now() + interval '%s')) FROM generate_series(%d, %d) n;", after, first, last)
}

func (f *topic) send(first, last int, after string) {
	f.t.Helper()
	f.db.Exec(sendSQL(first, last, after))
}

func numbers(first, last int) (texts []string) {
	for n := first; n <= last; n++ {
		texts = append(texts, fmt.Sprint(n))
	}
	return texts
}

// await waits for a status, and returns it. main is the first subscription's.
func (f *topic) await(what string, holds func(s Status, main SubscriptionStatus) bool) (status Status) {
	f.t.Helper()
	pgtest.Eventually(f.t, func() (err error) {
		time.Sleep(100 * time.Millisecond) // each look costs the server a new session
		if status, err = GetStatus(f.t.Context(), f.spec); err == nil && !holds(status, status.Subscriptions[0]) {
			err = fmt.Errorf("still waiting for %s: %+v", what, status)
		}
		return err
	})
	return status
}

// awaitHeld waits until the outbox is empty and the first subscription has so many messages pending.
func (f *topic) awaitHeld(delayed int64) Status {
	f.t.Helper()
	return f.await(fmt.Sprint(delayed, " delayed messages"), func(s Status, main SubscriptionStatus) bool {
		return s.OutboxRows == 0 && main.DelayedMessages == delayed
	})
}

func (f *topic) awaitReason(text string) Status {
	f.t.Helper()
	return f.await(text, func(s Status, _ SubscriptionStatus) bool {
		return strings.Contains(strings.Join(s.Problems, "\n"), text)
	})
}

// expect waits until nothing is pending, and checks that exactly these payloads came, each once.
func (f *topic) expect(payloads ...string) SubscriptionStatus {
	f.t.Helper()
	status := f.awaitHeld(0)
	pgtest.SameLines(f.t, payloads, f.inbox.payloads())
	return status.Subscriptions[0]
}

func (f *topic) expectInOrder(payloads ...string) {
	f.t.Helper()
	if f.expect(payloads...); !slices.Equal(f.inbox.payloads(), payloads) {
		f.t.Errorf("came in the order %v, want %v", f.inbox.payloads(), payloads)
	}
}

func (f *topic) awaitPayloads(in *inbox, n int) {
	f.t.Helper()
	pgtest.Eventually(f.t, func() error {
		if got := len(in.payloads()); got < n {
			return fmt.Errorf("%d of %d messages have come", got, n)
		}
		return nil
	})
}

// files lists the topic's objects that match a pattern, such as ledgers/*.ledger.
func (f *topic) files(pattern string) []string {
	f.t.Helper()
	paths, err := filepath.Glob(filepath.Join(f.spec.DataDir, "topics", "t-*", pattern))
	pgtest.Must(f.t, err)
	return paths
}

const (
	ledgerFiles = "ledgers/*.ledger"
	bucketFiles = "buckets/*/*.bucket"
)

func (f *topic) awaitFiles(pattern string, n int) {
	f.t.Helper()
	pgtest.Eventually(f.t, func() error {
		if got := f.files(pattern); len(got) != n {
			return fmt.Errorf("want %d of %s, have %v", n, pattern, got)
		}
		return nil
	})
}

// corrupt changes a byte of a file, and returns how to undo that.
func corrupt(t *testing.T, path string, offset int) (restore func()) {
	t.Helper()
	data, err := os.ReadFile(path)
	pgtest.Must(t, err)
	flip := func() {
		data[(offset+len(data))%len(data)] ^= 0x40
		pgtest.Must(t, os.WriteFile(path, data, 0o600))
	}
	flip()
	return flip
}

const dropSlots = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()"

func (f *topic) dropSlot() {
	f.t.Helper()
	pgtest.Eventually(f.t, func() error { return f.db.Try(dropSlots) })
}
