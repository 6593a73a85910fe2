package sink_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"waybill/internal/pgtest"
	"waybill/internal/timers/sink"
)

func TestEachAttemptGetsItsOwnAnswer(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a short one gets the wrong answer
		switch string(body) {
		case "interim":
			w.WriteHeader(http.StatusEarlyHints)
			http.Error(w, "after all", http.StatusConflict)
		case "long":
			http.Error(w, strings.Repeat("x", 200_000), http.StatusBadGateway)
		case "empty":
			w.WriteHeader(http.StatusNoContent)
		case "sized":
			w.Header().Set("Content-Length", "200000")
			w.WriteHeader(http.StatusBadGateway)
			fmt.Fprint(w, strings.Repeat("y", 200_000))
		case "garbled":
			conn, _, _ := http.NewResponseController(w).Hijack() // a failure panics
			fmt.Fprintf(conn, "what is %s\r\n\r\n", r.Header.Get("Authorization"))
			conn.Close()
		case "mute":
			panic(http.ErrAbortHandler)
		case "echo":
			http.Error(w, r.Header.Get("Authorization")+"\n"+r.URL.Path, http.StatusForbidden)
		}
	}))
	defer server.Close()
	hook, err := sink.Webhook{URL: server.URL + "/secret-path"}.Open()
	pgtest.Must(t, err)
	defer hook.Close()
	expect := func(payload, want string) {
		t.Helper()
		err := hook.Send(t.Context(), sink.Message{Payload: []byte(payload), Headers: sink.Headers{"Authorization": "Bearer open-sesame"}})
		if got := fmt.Sprint(err); !strings.HasSuffix(got, want) || len(got) > 300 {
			t.Errorf("%.9s got %q, want %q", payload, got, want)
		}
	}
	for payload, want := range map[string]string{
		"interim": "409 Conflict: after all", "long": "xxx...", "mute": "without an answer",
		"empty": "<nil>", "sized": "yyy...", "garbled": "not HTTP: what is Bearer [hidden]",
		"echo": "403 Forbidden: Bearer [hidden] [hidden]", strings.Repeat("large", 9000): "<nil>",
	} {
		expect(payload, want)
		expect("fine", "<nil>")
	}
	server.CloseClientConnections()
	expect("fine", "<nil>")
}

func TestAnAnswerMeansTheSameWhateverThePayloadsSize(t *testing.T) {
	t.Parallel()
	const cookie = `a="b c";d`
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a short one gets the wrong answer
		if got := fmt.Sprint(r.Header["Cookie"], r.Header["User-Agent"]); got != "["+cookie+"] [mine]" {
			t.Errorf("the headers came as %s", got)
		}
		conn, _, _ := http.NewResponseController(w).Hijack() // a failure panics
		fmt.Fprint(conn, strings.TrimRight(string(body), " "))
		conn.Close()
	}))
	defer server.Close()
	for answer, delivered := range map[string]bool{
		"HTTP/1.1 200 OK\nContent-Length: 0\n\n":                                                  true,
		"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nok":                     true,
		"HTTP/1.1 200 OK\r\nTrailer: Content-Type\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n": true,
		"HTTP/1.1 200 OK\r\nX: " + strings.Repeat("x", 9000) + "\r\n\r\n":                         true,
		"HTTP/1.1 000 None\r\nContent-Length: 0\r\n\r\n":                                          false,
		"HTTP/1.1 2000 OK\r\nContent-Length: 0\r\n\r\n":                                           false,
		"HTTP/1.1 101 Switching Protocols\r\n\r\n":                                                false,
	} {
		for _, padding := range []int{0, 20_000} {
			hook, err := sink.Webhook{URL: server.URL}.Open()
			pgtest.Must(t, err)
			payload := []byte(answer + strings.Repeat(" ", padding))
			err = hook.Send(t.Context(), sink.Message{Payload: payload, Headers: sink.Headers{"cookie": cookie, "user-agent": "mine"}})
			if hook.Close(); (err == nil) != delivered {
				t.Errorf("%.60q after %d bytes: %v", answer, len(payload), err)
			}
		}
	}
}

func TestHeadersCannotBreakOrForgeARequest(t *testing.T) {
	for want, headers := range map[string]sink.Headers{
		"one that Waybill sets": {"Webhook-Id": "7"},
		"line break":            {"X-Token": "hunter2\r\nHost: elsewhere"},
		"only letters":          {"Authorization: hunter2": "x"},
		"twice":                 {"x-a": "1", "X-A": "2"},
		"is empty":              {"Authorization": " "},
	} {
		if got := fmt.Sprint(headers.Validate()); !strings.Contains(got, want) || strings.Contains(got, "hunter2") {
			t.Errorf("%q gave %s", headers, got)
		}
	}
}
