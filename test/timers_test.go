package test

import (
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"waybill/internal/blob/blobtest"
	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// topicFigures has the names that scripts rely on.
type topicFigures struct {
	Ledgers       int64 `json:"ledgers"`
	FirstLedger   int64 `json:"first_ledger"`
	Subscriptions []struct {
		Delayed   int64 `json:"delayed_messages"`
		Buckets   int64 `json:"buckets"`
		Delivered int64 `json:"delivered"`
	} `json:"subscriptions"`
}

func awaitTopic(t *testing.T, w *harness.Waybill, ready func(topicFigures) bool) {
	t.Helper()
	pgtest.Eventually(t, func() error {
		time.Sleep(100 * time.Millisecond) // each look is a process
		var status struct{ Topics []topicFigures }
		text := w.Must("topic", "status", "--json").Stdout
		if pgtest.Must(t, json.Unmarshal([]byte(text), &status)); !ready(status.Topics[0]) {
			return fmt.Errorf("topic status: %s", text)
		}
		return nil
	})
}

func TestATopicSurvivesKillsInADirectory(t *testing.T) {
	t.Parallel()
	surviveKills(t, "./ledgers")
}

func TestATopicSurvivesKillsOnS3(t *testing.T) { surviveKills(t, blobtest.S3(t)) }

func surviveKills(t *testing.T, store string) {
	var mu sync.Mutex
	ids := map[string]string{} // by payload
	hook := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return // the node was killed
		}
		mu.Lock()
		defer mu.Unlock()
		if due, err := time.Parse(time.RFC3339, r.Header.Get("Waybill-Due")); err != nil || time.Now().Before(due) {
			t.Errorf("%s came before %s: %v", body, due, err)
		}
		ids[string(body)] = r.Header.Get("webhook-id")
	}))
	defer hook.Close()
	db := pgtest.Target(t)
	w := harness.Config(t, fmt.Sprintf(`{listen: "127.0.0.1:0", sites: {east: %q}, topics: {reminders: {
site: east, store: %q, max_buckets: 2, bucket_entries: 100, segment_entries: 30, subscriptions: {mailer: {webhook: %q}}}}}`, db.URL(), store, hook.URL))
	w.Must("topic", "setup")
	db.Exec("CREATE TABLE sent (n int, id bigint)")

	const rounds, soon, distant = 6, 200, 100
	rng := rand.New(rand.NewPCG(1, 1))
	for round := range rounds {
		node := w.Start("run")
		node.AwaitOutput("delivering")
		db.Exec(fmt.Sprintf(`INSERT INTO sent SELECT n, waybill.send('reminders', to_jsonb(n), now() + n %% 100 * interval '10 ms', 'key ' || n %% 7)
			FROM generate_series(%d, %d) n; SELECT waybill.send('reminders', '"distant"', now() + '1 day') FROM generate_series(1, %d)`,
			round*soon, (round+1)*soon-1, distant))
		time.Sleep(time.Duration(rng.IntN(1<<(5+round))) * time.Millisecond) // lets the kill land in a different step each time
		node.Kill()
	}
	node := w.Start("run")
	awaitTopic(t, w, func(f topicFigures) bool {
		s := f.Subscriptions[0]
		return s.Delivered == rounds*soon && s.Delayed == rounds*distant && s.Buckets <= 2 && f.Ledgers > 0
	})
	node.Stop()
	var got []string
	mu.Lock()
	defer mu.Unlock()
	for payload, id := range ids {
		got = append(got, payload+"|"+id)
	}
	pgtest.SameLines(t, db.Query("SELECT * FROM sent"), got)

	requireText(t, w.Must("topic", "status").Stdout, "reminders on east: stopped", "mailer")
	requireText(t, w.Must("topic", "retry").Stdout, "0 dead letters")
	requireText(t, w.Expect(2, "topic", "clear", "reminders", "mailr").Stderr, `no subscription "mailr"`)
	requireText(t, w.Must("topic", "clear").Stdout, "discarded 600 messages")
	awaitTopic(t, w, func(f topicFigures) bool {
		return f.Ledgers == 0 && f.FirstLedger > 1 && f.Subscriptions[0].Buckets == 0
	})
}
