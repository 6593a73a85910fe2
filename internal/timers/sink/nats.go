package sink

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"waybill/internal/certs"
)

// NATS publishes each payload to a subject that a JetStream stream stores.
type NATS struct {
	Servers     []string // nats:// or tls:// URLs, with a user and password or a token if needed
	Subject     string
	Credentials string      // the path of a .creds file, or ""
	Files       certs.Files // any of them implies TLS
}

func (n NATS) String() string { return "nats " + n.Subject }

// Open implements Target.
func (n NATS) Open() (Sink, error) {
	unusable := func(server string) bool {
		address, err := url.Parse(server)
		return err != nil || address.Hostname() == "" || address.Scheme != "nats" && address.Scheme != "tls" || strings.Trim(address.Path, "/") != ""
	}
	if len(n.Servers) == 0 || slices.ContainsFunc(n.Servers, unusable) {
		return nil, errors.New("that is not a NATS address; write it as nats://host:4222, with the subject under its own key")
	}
	if slices.Contains(strings.Split(n.Subject, "."), "") || strings.ContainsAny(n.Subject, "*>") || strings.ContainsFunc(n.Subject, unicode.IsSpace) {
		return nil, fmt.Errorf("%q is not a subject to publish to; write words joined by dots, with no wildcard", n.Subject)
	}
	return &natsSink{NATS: n}, nil
}

type natsSink struct {
	NATS
	mu     sync.Mutex
	stream jetstream.JetStream
}

// connect reuses the connection while it lasts. It never reconnects in the
// background, which would buffer messages whose attempts have already failed.
func (s *natsSink) connect(ctx context.Context) (jetstream.JetStream, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := ctx.Err(); err != nil || s.stream != nil && !s.stream.Conn().IsClosed() {
		return s.stream, err
	}
	options := []nats.Option{nats.Name("waybill"), nats.NoReconnect(), nats.PingInterval(pingEvery), nats.FlusherTimeout(pingEvery)}
	if s.Files.Any() {
		config, err := s.Files.Load()
		if err != nil {
			return nil, err
		}
		options = append(options, nats.Secure(config))
	}
	if s.Credentials != "" {
		options = append(options, nats.UserCredentials(s.Credentials))
	}
	conn, err := nats.Connect(strings.Join(s.Servers, ","), options...)
	if err != nil {
		return nil, err
	}
	stream, err := jetstream.New(conn)
	if err != nil {
		conn.Close()
		return nil, err
	}
	s.stream = stream
	return stream, nil
}

// hosts names the servers without their passwords and tokens.
func (n NATS) hosts() string {
	var hosts []string
	for _, server := range n.Servers {
		address, _ := url.Parse(server) // Open has checked it
		hosts = append(hosts, address.Host)
	}
	return strings.Join(hosts, ", ")
}

func (s *natsSink) Send(ctx context.Context, m Message) error {
	err := s.publish(ctx, m)
	switch {
	case err == nil:
		return nil
	case errors.Is(err, jetstream.ErrNoStreamResponse):
		return fmt.Errorf("no JetStream stream stores subject %s; create one: %w", s.Subject, err)
	case errors.Is(err, nats.ErrMaxPayload):
		return fmt.Errorf("%s refused a payload of %d bytes; raise max_payload of the NATS server, or lower the topic's: %w",
			s.hosts(), len(m.Payload), err)
	}
	return fmt.Errorf("%s: %w", s.hosts(), err)
}

func (s *natsSink) publish(ctx context.Context, m Message) error {
	stream, err := s.connect(ctx)
	if err != nil {
		return err
	}
	message := nats.NewMsg(s.Subject)
	message.Data = m.Payload
	m.headers(message.Header.Set)
	// A stream drops repeats of an id across all of its subjects.
	id := fmt.Sprintf("%s:%s:%d", s.Subject, m.Topic, m.ID)
	_, err = stream.PublishMsg(ctx, message, jetstream.WithMsgID(id), jetstream.WithRetryAttempts(0))
	return err
}

func (s *natsSink) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stream != nil {
		s.stream.Conn().Close()
	}
}
