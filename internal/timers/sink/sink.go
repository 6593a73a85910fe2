// Package sink hands messages to webhooks, NATS JetStream and Kafka.
//
// Invariant: Send succeeds only once the receiver has acknowledged the message,
// and no error or description holds a secret.
package sink

import (
	"context"
	"net/url"
	"strconv"
	"time"
)

const (
	connectTimeout = 10 * time.Second

	// pingEvery is how often a connection that many attempts share must prove that its peer is there.
	pingEvery = 10 * time.Second
)

// Message is one attempt to deliver a message.
type Message struct {
	Topic   string
	ID      int64
	Key     []byte // nil if it has none
	Payload []byte // JSON; a sink must not change it
	Due     time.Time
	Attempt int // from 1
	Headers Headers
}

// Target describes where a subscription's messages go.
type Target interface {
	// Open checks the description. It connects to nothing: Send does that.
	Open() (Sink, error)
	// String is safe to show.
	String() string
}

// Sink is an open Target. Send is safe for concurrent use, and ends when its context does.
type Sink interface {
	Send(ctx context.Context, m Message) error
	Close()
}

// RetryAfterError is a refusal that says when to try again.
type RetryAfterError struct {
	Wait time.Duration
	Err  error
}

func (e *RetryAfterError) Error() string { return e.Err.Error() }
func (e *RetryAfterError) Unwrap() error { return e.Err }

// Func is a Target and a Sink in this process.
type Func func(ctx context.Context, m Message) error

// Open returns f.
func (f Func) Open() (Sink, error) { return f, nil }

// Send calls f.
func (f Func) Send(ctx context.Context, m Message) error { return f(ctx, m) }

// Close does nothing.
func (f Func) Close() {}

func (f Func) String() string { return "a function" }

// headers gives set what every sink sends beside the payload.
func (m Message) headers(set func(name, value string)) {
	for name, value := range m.Headers {
		set(name, value)
	}
	set("Waybill-Topic", m.Topic)
	set("Waybill-Id", strconv.FormatInt(m.ID, 10))
	set("Waybill-Due", m.Due.UTC().Format(time.RFC3339Nano))
	set("Waybill-Attempt", strconv.Itoa(m.Attempt))
	if m.Key != nil {
		set("Waybill-Key", url.PathEscape(string(m.Key))) // a key can hold line breaks
	}
}
