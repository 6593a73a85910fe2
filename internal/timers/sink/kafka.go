package sink

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"waybill/internal/certs"
)

// The SASL mechanisms of a Kafka target.
const (
	SASLPlain    = "plain"
	SASLScram256 = "scram-sha-256"
	SASLScram512 = "scram-sha-512"
)

const (
	largePayload  = 960 << 10 // with its key and headers, the most that fits the client's usual batch
	largestRecord = 32 << 20  // more than max_payload can be
)

var (
	kafkaTopic  = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)
	kafkaBroker = regexp.MustCompile(`^([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?$`)
)

// Kafka produces each payload as a record, under the message's key.
type Kafka struct {
	Brokers        []string // host:port
	Topic          string
	TLS            bool
	Files          certs.Files // any of them implies TLS
	SASL           string      // "" for none
	User, Password string
}

func (k Kafka) String() string { return "kafka " + k.Topic }

// Open implements Target.
func (k Kafka) Open() (Sink, error) {
	if len(k.Brokers) == 0 || slices.ContainsFunc(k.Brokers, func(broker string) bool { return !kafkaBroker.MatchString(broker) }) {
		return nil, errors.New("that is not a Kafka broker; write it as host:9092, with the topic under its own key")
	}
	if !kafkaTopic.MatchString(k.Topic) {
		return nil, fmt.Errorf("%q is not a Kafka topic; use letters, digits, dots, dashes and underscores", k.Topic)
	}
	if (k.SASL == "") != (k.User == "" && k.Password == "") {
		return nil, errors.New("sasl, user and password go together; set all three or none")
	}
	options := []kgo.Opt{
		kgo.SeedBrokers(k.Brokers...), kgo.DefaultProduceTopic(k.Topic), kgo.ClientID("waybill"),
		kgo.RequiredAcks(kgo.AllISRAcks()), kgo.ProducerLinger(0), kgo.AllowAutoTopicCreation(),
		// The attempt has failed, and Waybill makes another. So its record must not wait for the broker's return.
		kgo.AllowIdempotentProduceCancellation(),
	}
	if k.TLS || k.Files.Any() {
		options = append(options, kgo.Dialer(k.dialTLS))
	}
	switch auth := (scram.Auth{User: k.User, Pass: k.Password}); k.SASL {
	case "":
	case SASLPlain:
		options = append(options, kgo.SASL(plain.Auth{User: k.User, Pass: k.Password}.AsMechanism()))
	case SASLScram256:
		options = append(options, kgo.SASL(auth.AsSha256Mechanism()))
	case SASLScram512:
		options = append(options, kgo.SASL(auth.AsSha512Mechanism()))
	default:
		return nil, fmt.Errorf("sasl must be one of %s", strings.Join([]string{SASLPlain, SASLScram256, SASLScram512}, ", "))
	}
	s := &kafkaSink{brokers: strings.Join(k.Brokers, ", ")}
	s.usual.options = append(options, kgo.WithHooks(s))
	s.large.options = append(slices.Clone(s.usual.options), kgo.ProducerBatchMaxBytes(largestRecord), kgo.MaxBufferedRecords(1))
	return s, kgo.ValidateOpts(s.large.options...)
}

func (k Kafka) dialTLS(ctx context.Context, network, address string) (net.Conn, error) {
	config, err := k.Files.Load()
	if err != nil {
		return nil, err
	}
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: connectTimeout}, Config: config}
	return dialer.DialContext(ctx, network, address)
}

// kafkaSink has two clients, because a broker's limit is on a batch. The usual
// one keeps its batches within the default limit. A record that is larger goes alone.
type kafkaSink struct {
	usual, large producer
	brokers      string
	refusal      atomic.Pointer[error] // of the last connection, if that failed
}

// producer is a client that is made when it is first needed.
type producer struct {
	options []kgo.Opt
	mu      sync.Mutex
	client  *kgo.Client
}

func (p *producer) connect() (client *kgo.Client, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.client == nil {
		p.client, err = kgo.NewClient(p.options...)
	}
	return p.client, err
}

func (p *producer) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.client != nil {
		p.client.Close()
	}
}

// OnBrokerConnect keeps the reason for a failure. The client would only try again, until the attempt's time is up.
func (s *kafkaSink) OnBrokerConnect(broker kgo.BrokerMetadata, _ time.Duration, _ net.Conn, err error) {
	if err == nil {
		s.refusal.Store(nil)
		return
	}
	if errors.Is(err, io.EOF) {
		err = errors.New("it closed the connection; check tls, sasl, user and password")
	}
	s.refusal.Store(new(fmt.Errorf("broker %s: %w", net.JoinHostPort(broker.Host, fmt.Sprint(broker.Port)), err)))
}

func (s *kafkaSink) Send(ctx context.Context, m Message) error {
	err := s.produce(ctx, m)
	switch refusal := s.refusal.Load(); {
	case err == nil:
		return nil
	case errors.Is(err, kerr.MessageTooLarge):
		return fmt.Errorf("%s refused a payload of %d bytes; raise max.message.bytes of the Kafka topic, or lower max_payload: %w",
			s.brokers, len(m.Payload), err)
	case refusal != nil:
		return *refusal
	}
	return fmt.Errorf("%s: %w", s.brokers, err)
}

func (s *kafkaSink) produce(ctx context.Context, m Message) error {
	p := &s.usual
	if len(m.Payload) > largePayload {
		p = &s.large
	}
	client, err := p.connect()
	if err != nil {
		return err
	}
	record := &kgo.Record{Key: m.Key, Value: m.Payload}
	m.headers(func(name, value string) {
		record.Headers = append(record.Headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
	})
	// The client ignores the context of a record whose request is unanswered, so wait apart from it.
	acknowledged := make(chan error, 1)
	client.Produce(ctx, record, func(_ *kgo.Record, err error) { acknowledged <- err })
	select {
	case err := <-acknowledged:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *kafkaSink) Close() {
	s.usual.close()
	s.large.close()
}
