package sink_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"waybill/internal/pgtest"
	"waybill/internal/site"
	"waybill/internal/timers"
	"waybill/internal/timers/sink"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const (
	payload = `{"order": 7}`
	key     = "order 7\r\nX-Forged: 1"
)

// node runs a topic with one subscription, and sends it a message.
type node struct {
	t    *testing.T
	spec timers.Spec
	id   string // of the message
}

func startNode(t *testing.T, target sink.Target, timeout time.Duration) *node {
	db := pgtest.Source(t)
	n := &node{t: t, spec: timers.Spec{
		Name: "reminders", Site: site.Plain(db.Endpoint("db")), DataDir: t.TempDir(),
		Subscriptions: []timers.Subscription{{Name: "s", Target: target, Timeout: timeout, MaxAttempts: 10_000, Backoff: 20 * time.Millisecond, MaxBackoff: 100 * time.Millisecond}},
	}}
	pgtest.Must(t, timers.Setup(t.Context(), n.spec))
	ended := make(chan error)
	go func() { ended <- timers.Run(t.Context(), n.spec) }()
	t.Cleanup(func() { <-ended })
	n.id = db.Value(fmt.Sprintf("SELECT waybill.send('reminders', '%s', key => '%s')", payload, key))
	return n
}

func (n *node) await(delivered int64, lastError string) {
	n.t.Helper()
	pgtest.Eventually(n.t, func() error {
		status, err := timers.GetStatus(n.t.Context(), n.spec)
		if s := status.Subscriptions[0]; err == nil && (s.Delivered != delivered || !strings.Contains(s.LastError, lastError)) {
			return fmt.Errorf("%+v", s)
		}
		return err
	})
}

func (n *node) checkMessage(body []byte, header func(string) string) {
	n.t.Helper()
	got := fmt.Sprintln(string(body), header("Waybill-Topic"), header("Waybill-Id"), header("Waybill-Key"))
	if want := fmt.Sprintln(payload, "reminders", n.id, "order%207%0D%0AX-Forged:%201"); got != want {
		n.t.Errorf("got %swant %s", got, want)
	}
	if _, err := time.Parse(time.RFC3339, header("Waybill-Due")); err != nil {
		n.t.Error(err)
	}
}

func TestWebhookIsSignedAndKeepsItsIDThroughFailures(t *testing.T) {
	t.Parallel()
	const secret = "whsec_c2VjcmV0IGtleQ=="
	type call struct {
		header http.Header
		body   []byte
		at     time.Time
	}
	calls := make(chan call, 1000)
	hook := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a short one fails the signature
		calls <- call{r.Header, body, time.Now()}
		switch r.Method + r.Header.Get("Waybill-Attempt") {
		case "POST1":
			<-r.Context().Done()
		case "POST2":
			http.Redirect(w, r, "/login", http.StatusFound)
		case "POST3":
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
		}
	}))
	defer hook.Close()
	n := startNode(t, sink.Webhook{URL: hook.URL, Secret: secret}, 4*time.Second)
	n.await(1, "429 Too Many Requests")

	verifier, err := standardwebhooks.NewWebhook(secret)
	pgtest.Must(t, err)
	var times []time.Time
	for len(calls) > 0 {
		c := <-calls
		if err := verifier.Verify(c.body, c.header); err != nil || c.header.Get("webhook-id") != n.id {
			t.Errorf("%v: %v", c.header, err)
		}
		n.checkMessage(c.body, c.header.Get)
		times = append(times, c.at)
	}
	if len(times) != 4 || times[3].Sub(times[2]) < 990*time.Millisecond {
		t.Errorf("attempts at %v", times)
	}
}

func TestRetryAfterTakesSecondsOrADate(t *testing.T) {
	hook := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		header, _ := io.ReadAll(r.Body) // a short one fails the comparison
		w.Header().Set("Retry-After", string(header))
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer hook.Close()
	out, err := sink.Webhook{URL: hook.URL}.Open()
	pgtest.Must(t, err)
	defer out.Close()
	for header, want := range map[string]time.Duration{
		"3600": time.Hour, time.Now().Add(2 * time.Hour).UTC().Format(http.TimeFormat): 2 * time.Hour,
		"99999999999999999999": 24 * time.Hour, "-5": 0, "soon": 0, "Mon, 02 Jan 2006 15:04:05 GMT": 0,
	} {
		var got time.Duration
		err := out.Send(t.Context(), sink.Message{Payload: []byte(header)})
		if refusal, ok := errors.AsType[*sink.RetryAfterError](err); ok {
			got = refusal.Wait
		}
		if err == nil || got.Round(time.Hour) != want {
			t.Errorf("%q gave %s, %v", header, got, err)
		}
	}
}

func TestSecretsStayOutOfErrorsAndDescriptions(t *testing.T) {
	closed := httptest.NewServer(nil)
	closed.Close()
	address := closed.Listener.Addr().String()
	for _, target := range []sink.Target{
		sink.Webhook{URL: "http://u:hunter2@" + address + "/hunter2?t=hunter2", Secret: "hunter2"},
		sink.Webhook{URL: "http://u:hunter2%zz@" + address},
		sink.Webhook{URL: closed.URL, Secret: "whsec_hunter2!"},
		sink.NATS{Servers: []string{"nats://u:hunter2@" + address}, Subject: "s"},
		sink.NATS{Servers: []string{"nats://u:hunter2%zz@" + address}, Subject: "s"},
		sink.Kafka{Brokers: []string{"u:hunter2@" + address}, Topic: "t"},
		sink.Kafka{Brokers: []string{address}, Topic: "t", SASL: sink.SASLScram512, User: "u", Password: "hunter2"},
	} {
		out, err := target.Open()
		if err == nil {
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			err = out.Send(ctx, sink.Message{})
			cancel()
			out.Close()
		}
		if shown := fmt.Sprint(target, err); err == nil || strings.Contains(shown, "hunter2") {
			t.Error(shown)
		}
	}
}
