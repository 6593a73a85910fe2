package test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// receiver is a webhook that wants a token, and refuses the payloads that it has not been told to accept.
type receiver struct {
	*httptest.Server
	t *testing.T

	mu       sync.Mutex
	holding  bool // payloads that begin with "held"
	accepted []string
}

func newReceiver(t *testing.T) *receiver {
	r := &receiver{t: t, holding: true}
	r.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		body, err := io.ReadAll(request.Body)
		name, token := strings.Trim(string(body), `"`), request.Header.Get("Authorization")
		r.mu.Lock()
		defer r.mu.Unlock()
		if err != nil || token != "Bearer open-sesame" || r.holding && strings.HasPrefix(name, "held") {
			http.Error(w, "not now, "+token, http.StatusServiceUnavailable)
			return
		}
		r.accepted = append(r.accepted, name)
	}))
	t.Cleanup(r.Close)
	return r
}

func (r *receiver) release() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.holding = false
}

// await waits until exactly these payloads have been accepted, each once.
func (r *receiver) await(want ...string) {
	r.t.Helper()
	pgtest.Eventually(r.t, func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if !slices.Equal(slices.Sorted(slices.Values(r.accepted)), slices.Sorted(slices.Values(want))) {
			return fmt.Errorf("accepted %q, want %q", r.accepted, want)
		}
		return nil
	})
}

func TestALinkCarriesATopicThroughSwitchoversAndAFailover(t *testing.T) {
	t.Parallel()
	for _, store := range []string{"database", "./ledgers"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			carryTopic(t, store)
		})
	}
}

func carryTopic(t *testing.T, store string) {
	east := pgtest.Open(t, pgtest.NewServer(t, pgtest.SourceInstall(t)), "postgres")
	west := pgtest.Open(t, pgtest.NewServer(t, pgtest.TargetInstall(t)), "postgres")
	east.Exec("CREATE ROLE app; CREATE ROLE stranger; CREATE TABLE orders (name text PRIMARY KEY); GRANT ALL ON orders TO app")
	west.Exec("CREATE ROLE app; CREATE ROLE stranger")
	hook := newReceiver(t)
	w := harness.Config(t, fmt.Sprintf(`{listen: "off", sites: {east: %q, west: %q}, links: {dr: {from: east, to: west}},
topics: {reminders: {site: east, store: %q, senders: [app], subscriptions: {mailer: {
  webhook: %q, headers: {Authorization: Bearer open-sesame}, max_backoff: 200ms, max_attempts: 10000}}}}}`,
		east.URL(), west.URL(), store, hook.URL))
	order := func(name string) string {
		return fmt.Sprintf(`SET LOCAL ROLE app; INSERT INTO orders VALUES ('%s');
			SELECT waybill.send('reminders', '"%[1]s"', key => '%[1]s');`, name)
	}
	cancel := func(name string) string {
		return "SET LOCAL ROLE app; SELECT waybill.cancel('reminders', '" + name + "')"
	}
	refused := func(db *pgtest.DB, sql, text string) {
		t.Helper()
		requireText(t, fmt.Sprint(db.Try(sql)), text)
	}
	const bare = "SELECT waybill.send('reminders', '0')"

	w.Must("topic", "setup")
	east.Exec(order("held before the link") + order("held 1") + order("held 2") + order("held 3") + order("early"))
	node := w.Start("run")
	hook.await("early")
	w.Must("wait")
	refused(west, bare, "only a standby")

	// The node runs through this one.
	w.Must("switchover")
	refused(east, bare, "only a standby")
	refused(west, "SET LOCAL ROLE stranger; "+bare, "permission denied")
	west.Exec(order("from the west") + cancel("held 1"))
	hook.await("early", "from the west")
	listed := w.Must("topic", "list", "--key", "held 2").Stdout
	requireText(t, listed, "503 Service Unavailable: not now, Bearer [hidden]")
	requireText(t, w.Must("topic", "status").Stdout, "reminders on west")
	node.Stop()

	// With no node, these stay in the outbox.
	west.Exec(order("held in the outbox") + cancel("held 2"))
	w.Must("switchover", "--back")
	east.Exec(order("held on the way back"))

	// Only the stream can bring these, since the standby's catalog cannot be written.
	const pastTheFence = "SET LOCAL session_replication_role = replica; ALTER TABLE waybill.topic "
	west.Exec(pastTheFence + "ADD CONSTRAINT stuck CHECK (carried_digest = '')")
	node = w.Start("run")
	node.AwaitOutput("could not bring the target's standby")
	east.Exec(order("held at the last moment") + cancel("held 3"))
	west.Await("SELECT count(*) FROM orders WHERE name = 'held at the last moment'", "1")
	node.Kill()
	west.Exec(pastTheFence + "DROP CONSTRAINT stuck")
	east.Exec(order("never shipped"))
	pgtest.Must(t, east.Server.Crash())
	w.Must("failover")
	west.Exec(order("after the failover"))

	// The old writer comes back, and must deliver nothing.
	pgtest.Must(t, east.Server.Start(t.Context()))
	node = w.Start("run")
	w.Must("wait")
	refused(east, bare, "only a standby")
	hook.release()
	awaitTopic(t, w, func(f topicFigures) bool { return f.Subscriptions[0].Delayed == 0 })
	node.Stop()
	w.Must("drop")
	east.Expect("SELECT to_regnamespace('waybill'), (SELECT count(*) FROM pg_replication_slots)", "NULL|0")
	hook.accepted = slices.Compact(slices.Sorted(slices.Values(hook.accepted))) // a failover may repeat some
	hook.await("early", "from the west", "after the failover",
		"held before the link", "held in the outbox", "held on the way back", "held at the last moment")
}

func TestAFailoverOfShardsKeepsEachMessageOnce(t *testing.T) {
	t.Parallel()
	e1, e2, w1, w2 := pgtest.Source(t), pgtest.Source(t), pgtest.Target(t), pgtest.Target(t)
	hook := newReceiver(t)
	w := harness.Config(t, fmt.Sprintf(`{listen: "off", links: {dr: {from: east, to: west}}, sites: {
  east: {shards: {e1: %q, e2: %q}, placements: {p: {tables: [public.orders], hash: [id]}}},
  west: {shards: {w1: %q, w2: %q}, placements: {p: {tables: [public.orders], hash: [id]}}}},
topics: {reminders: {site: east, subscriptions: {mailer: {webhook: %q, headers: {Authorization: Bearer open-sesame}}}}}}`,
		e1.URL(), e2.URL(), w1.URL(), w2.URL(), hook.URL))
	send := func(name string) string {
		return fmt.Sprintf(`SELECT waybill.send('reminders', '"%s"', key => '%[1]s');`, name)
	}
	e1.Exec("CREATE TABLE orders (id int PRIMARY KEY)")
	e2.Exec("CREATE TABLE orders (id int PRIMARY KEY)")
	w.Must("sync", "--once")
	w.Must("topic", "setup") // after the link
	e1.Exec(send("in a ledger") + send("cancelled") + send("cleared"))
	w.Must("topic", "clear", "--key", "cleared")
	e2.Exec(send("in an outbox") + send("on one shard") + "SELECT waybill.cancel('reminders', 'cancelled')")
	w.Must("sync", "--once")
	w1.Exec("DELETE FROM waybill.topic_inbox WHERE key = 'on one shard'") // as if the home's lane were behind
	w.Must("failover")
	w2.Exec(send("afterwards"))
	w.Start("run")
	awaitTopic(t, w, func(f topicFigures) bool { return f.Subscriptions[0].Delivered == 4 && f.Subscriptions[0].Delayed == 0 })
	hook.await("in a ledger", "in an outbox", "on one shard", "afterwards")
}
