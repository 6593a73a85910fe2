// Package timers delivers messages at a later time.
//
// waybill.send writes a message to an outbox table in its caller's transaction.
// Intake moves it to a ledger in a store: the site's home database, a directory or S3.
// Each subscription's tracker yields it when it is due, and a catalog in the home
// database records what became of it. Carrier takes all that along a link.
//
// Invariant: a row leaves the outbox only when a ledger that holds it has been
// read back and is in the catalog, and its shard has any spare that it needs; a ledger leaves the
// store only when the catalog counts each of its messages as settled, or as held by another ledger.
package timers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"time"
	"unicode/utf8"

	"waybill/internal/blob"
	"waybill/internal/bucket"
	"waybill/internal/site"
	"waybill/internal/timers/sink"
)

// The defaults of a Spec and of its subscriptions.
const (
	DefaultMaxPayload     = 512 << 10 // below the default limits of NATS and Kafka
	DefaultMaxRetainedWAL = 8 << 30

	DefaultConcurrency = 16
	DefaultTimeout     = 15 * time.Second
	DefaultMaxAttempts = 25
	DefaultBackoff     = time.Second
	DefaultMaxBackoff  = 10 * time.Minute
)

const (
	largestMaxPayload = 16 << 20
	maxConcurrency    = 1024
)

// Spec is a topic as its user describes it. A zero limit means the default.
type Spec struct {
	Name          string
	Site          site.Site
	Linked        []site.Site // those to which links can hand the topic over
	Subscriptions []Subscription

	Senders        []string       // roles that may send and cancel, besides Waybill's own
	MaxPayload     int64          // bytes
	Retention      time.Duration  // 0 keeps ledgers until their messages are settled
	MaxRetainedWAL int64          // bytes on each shard
	Buckets        bucket.Options // of each subscription's tracker

	Store   string // InDatabase, a directory or s3://bucket/prefix; "" leaves a topic where it is, and puts a new one InDatabase
	DataDir string
	Node    string // how status names this process as an owner
}

// Subscription is one receiver of all of a topic's messages.
type Subscription struct {
	Name    string
	Target  sink.Target
	Headers sink.Headers

	Concurrency int
	Timeout     time.Duration // of one attempt
	MaxAttempts int           // before a message becomes a dead letter
	Backoff     time.Duration // after the first failure; it doubles up to MaxBackoff
	MaxBackoff  time.Duration
}

// Names go into paths, headers and subjects.
var namePattern = regexp.MustCompile(`^[\pL\pN_][\pL\pN_.-]*$`)

func safeName(name string) bool {
	return namePattern.MatchString(name) && utf8.RuneCountInString(name) <= 100
}

// Validate checks what can be checked without connecting to anything.
func (s Spec) Validate() error {
	switch {
	case !safeName(s.Name):
		return fmt.Errorf("%q cannot name a topic; use letters, digits, dots, dashes and underscores", s.Name)
	case len(s.Site.Shards) == 0:
		return fmt.Errorf("topic %s has no site", s.Name)
	case len(s.Subscriptions) == 0:
		return fmt.Errorf("topic %s has no subscription; add one with a webhook, nats or kafka", s.Name)
	case s.MaxPayload > largestMaxPayload:
		return fmt.Errorf("max_payload of topic %s is over the limit of %d MiB", s.Name, largestMaxPayload>>20)
	}
	for _, sub := range s.Subscriptions {
		if err := sub.Validate(); err != nil {
			return err
		}
	}
	if s.Store == "" || s.Store == InDatabase {
		return nil
	}
	_, err := blob.Open(context.Background(), s.Store)
	return err
}

// Validate checks the subscription's name, limits and target.
func (s Subscription) Validate() error {
	var err error
	switch {
	case !safeName(s.Name):
		return fmt.Errorf("%q cannot name a subscription; use letters, digits, dots, dashes and underscores", s.Name)
	case s.Target == nil:
		err = errors.New("it leads nowhere; give it a webhook, nats or kafka")
	case s.Concurrency > maxConcurrency:
		err = fmt.Errorf("concurrency is over the limit of %d", maxConcurrency)
	case s.MaxBackoff != 0 && s.MaxBackoff < s.Backoff:
		err = errors.New("max_backoff is shorter than backoff")
	case s.Headers.Validate() != nil:
		err = s.Headers.Validate()
	default:
		var opened sink.Sink
		if opened, err = s.Target.Open(); err == nil {
			opened.Close()
			return nil
		}
	}
	return fmt.Errorf("subscription %s: %w", s.Name, err)
}

// command is a topic command on this topic, complete enough to paste.
func (s Spec) command(verb string, arguments ...string) string {
	return s.Site.Command(append([]string{"topic", verb, s.Name}, arguments...)...)
}

func (s Spec) withDefaults() Spec {
	s.MaxPayload = cmp.Or(s.MaxPayload, DefaultMaxPayload)
	s.MaxRetainedWAL = cmp.Or(s.MaxRetainedWAL, DefaultMaxRetainedWAL)
	s.Node = cmp.Or(s.Node, "waybill")
	return s
}

func (s Subscription) withDefaults() Subscription {
	s.Concurrency = cmp.Or(s.Concurrency, DefaultConcurrency)
	s.Timeout = cmp.Or(s.Timeout, DefaultTimeout)
	s.MaxAttempts = cmp.Or(s.MaxAttempts, DefaultMaxAttempts)
	s.Backoff = cmp.Or(s.Backoff, min(DefaultBackoff, cmp.Or(s.MaxBackoff, DefaultBackoff)))
	s.MaxBackoff = cmp.Or(s.MaxBackoff, max(DefaultMaxBackoff, s.Backoff))
	return s
}
