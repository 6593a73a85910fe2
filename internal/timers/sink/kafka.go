package sink

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// The SASL mechanisms of a Kafka target.
const (
	SASLPlain    = "plain"
	SASLScram256 = "scram-sha-256"
	SASLScram512 = "scram-sha-512"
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
	SASL           string // "" for none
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
	}
	if k.TLS {
		options = append(options, kgo.DialTLS())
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
	return &kafkaSink{options: options}, kgo.ValidateOpts(options...)
}

type kafkaSink struct {
	options []kgo.Opt
	mu      sync.Mutex
	client  *kgo.Client
}

func (s *kafkaSink) connect() (client *kgo.Client, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client == nil {
		s.client, err = kgo.NewClient(s.options...)
	}
	return s.client, err
}

func (s *kafkaSink) Send(ctx context.Context, m Message) error {
	client, err := s.connect()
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
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.client != nil {
		s.client.Close()
	}
}
