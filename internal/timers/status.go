package timers

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// State sums a topic up.
type State string

// The states of a topic. Any but Delivering comes with a reason.
const (
	Delivering  State = "delivering"
	Impaired    State = "impaired" // a node has it, and something is wrong
	Stopped     State = "stopped"  // no node has it
	NotSetUp    State = "not set up"
	Unavailable State = "unavailable"
)

// Status describes a topic, as its owner last stored it.
type Status struct {
	Name     string   `json:"name"`
	Site     string   `json:"site"`
	State    State    `json:"state"`
	Reason   string   `json:"reason,omitempty"`
	Problems []string `json:"problems,omitempty"` // Reason is the first
	Owner    string   `json:"owner,omitempty"`

	Ledgers        int   `json:"ledgers"`
	FirstLedger    int64 `json:"first_ledger"` // with no ledgers, the number of the next
	LedgerBytes    int64 `json:"ledger_bytes"`
	DamagedLedgers int   `json:"damaged_ledgers"`

	OutboxRows       int64 `json:"outbox_rows"` // some may be in a ledger already
	RetainedWALBytes int64 `json:"retained_wal_bytes"`

	Subscriptions []SubscriptionStatus `json:"subscriptions"`
}

// SubscriptionStatus describes a subscription. Each message that has reached a
// ledger is in exactly one of DelayedMessages, DeadLetters, Delivered,
// Cancelled, Expired and Cleared.
type SubscriptionStatus struct {
	Name   string `json:"name"`
	Target string `json:"target"` // "" if the subscription is no longer in the file

	DelayedMessages int64 `json:"delayed_messages"`
	Retrying        int64 `json:"retrying"` // the delayed messages that have failed before
	DeadLetters     int64 `json:"dead_letters"`
	Counters

	RetryCommand string `json:"-"` // sends the dead letters again

	// Due spreads DelayedMessages over time. The sum is exact, and the split an estimate.
	Due []DueSpan `json:"due"`
}

// Counters are a subscription's stored figures.
type Counters struct {
	Delivered int64 `json:"delivered"`
	Cancelled int64 `json:"cancelled"`
	Expired   int64 `json:"expired"`
	Cleared   int64 `json:"cleared"`

	FailedAttempts int64  `json:"failed_attempts"`
	LastError      string `json:"last_error,omitempty"` // of the latest attempt that failed

	LoadedMessages int64 `json:"loaded_messages"` // tracker entries in the owner's memory
	Buckets        int   `json:"buckets"`
	BucketsTrimmed int64 `json:"buckets_trimmed"`
	BucketsMerged  int64 `json:"buckets_merged"`
	BucketsRebuilt int64 `json:"buckets_rebuilt"`
}

// DueSpan counts the messages that are due within a time from now, and not within the span before.
type DueSpan struct {
	Within   string `json:"within"` // overdue, 1m, 1h, 1d, 7d, 30d or later
	Messages int64  `json:"messages"`
}

const statusPatience = 5 * time.Second

// GetStatus reads a topic's status, whether or not a node is running. It
// changes nothing. Even with an error, the status has a name, a state and a reason.
func GetStatus(ctx context.Context, spec Spec) (Status, error) {
	return readStatus(ctx, spec, statusPatience)
}

// readStatus counts every outbox before it takes the catalog's snapshot, so that
// a message on its way from one to the other is seen at least once. A single
// snapshot would not do: TRUNCATE empties a table for older snapshots too.
func readStatus(ctx context.Context, spec Spec, patience time.Duration) (Status, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	status := Status{Name: spec.Name, Site: spec.Site.Name}
	unread := status.readOthers(ctx, spec.Site.Shards[1:], patience/2)
	c := &catalog{}
	now := time.Now()
	err := spec.Site.Home().With(ctx, func(conn *pgx.Conn) error {
		stored, err := status.readHome(ctx, conn)
		if err == nil {
			c = stored
		}
		return err
	})
	status.describeLedgers(c)
	status.describeSubscriptions(spec, c, now)
	switch {
	case errors.Is(err, ErrNotSetUp):
		status.State, status.Reason = NotSetUp, "run "+spec.command("setup")
		return status, nil
	case err != nil:
		status.State, status.Reason = Unavailable, err.Error()
		return status, fmt.Errorf("topic %s: %w", spec.Name, err)
	}
	status.Problems = append(status.Problems, unread...)
	status.judge()
	return status, nil
}

// readOthers reads the shards but the home side by side, and says which it could not.
func (s *Status) readOthers(ctx context.Context, shards []pg.Endpoint, patience time.Duration) (problems []string) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	loads := make([]outboxLoad, len(shards))
	errs := task.Each(shards, func(i int, shard pg.Endpoint) error {
		return shard.With(ctx, func(conn *pgx.Conn) (err error) { _, loads[i], err = readLoad(ctx, conn, s.Name); return err })
	})
	for i, shard := range shards {
		if s.add(loads[i]); errs[i] != nil {
			problems = append(problems, fmt.Sprintf("shard %s: %v", shard.Name, errs[i]))
		}
	}
	return problems
}

// outboxLoad is what a topic keeps on one shard.
type outboxLoad struct{ rows, walBytes int64 }

func readLoad(ctx context.Context, q pg.Querier, topic string) (o outbox, load outboxLoad, err error) {
	if o, err = findOutbox(ctx, q, topic); err != nil {
		return o, load, err
	}
	if err := q.QueryRow(ctx, "SELECT count(*) FROM "+o.rows()).Scan(&load.rows); err != nil {
		return o, load, err
	}
	slot, err := capture.ReadSlot(ctx, q, o.slot())
	load.walBytes = slot.Retained
	return o, load, err
}

func (s *Status) add(load outboxLoad) {
	s.OutboxRows, s.RetainedWALBytes = s.OutboxRows+load.rows, max(s.RetainedWALBytes, load.walBytes)
}

func (s *Status) readHome(ctx context.Context, conn *pgx.Conn) (c *catalog, err error) {
	o, load, err := readLoad(ctx, conn, s.Name)
	s.add(load)
	if err == nil {
		err = o.checkPlace(nil)
	}
	if err == nil && !o.open {
		err = ErrNotSetUp
	}
	if err != nil {
		return nil, err
	}
	owner, err := o.job(s.Name).Status(ctx, conn)
	if err != nil {
		return nil, err
	}
	if owner.Alive() {
		s.Owner = owner.Owner
	}
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}, func(tx pgx.Tx) error {
		err := tx.QueryRow(ctx, "SELECT problems FROM waybill.topic_state WHERE topic = $1", o.number).Scan(&s.Problems)
		if err == nil {
			c, err = loadCatalog(ctx, tx, o.number)
		}
		return err
	})
	return c, err
}

func (s *Status) describeLedgers(c *catalog) {
	s.Ledgers, s.FirstLedger = len(c.ledgers), int64(c.first())
	var damage []string
	for _, id := range c.ids() {
		r := c.ledgers[id]
		if s.LedgerBytes += r.bytes; r.damage != "" {
			damage = append(damage, r.damage+"; its messages wait until you restore it, or clear the topic")
		}
	}
	s.DamagedLedgers = len(damage)
	s.Problems = append(damage[:min(len(damage), 5)], s.Problems...)
}

func (s *Status) describeSubscriptions(spec Spec, c *catalog, now time.Time) {
	unlisted := maps.Clone(c.subscriptions)
	for _, sub := range spec.Subscriptions {
		stored := c.subscriptions[sub.Name]
		if delete(unlisted, sub.Name); stored == nil {
			stored = newSubscriber(sub.Name)
		}
		s.Subscriptions = append(s.Subscriptions, s.describeSubscription(spec, c, stored, sub.Target.String(), now))
	}
	for _, name := range slices.Sorted(maps.Keys(unlisted)) {
		s.Subscriptions = append(s.Subscriptions, s.describeSubscription(spec, c, unlisted[name], "", now))
		s.Problems = append(s.Problems, fmt.Sprintf("subscription %s is not in the file, and its messages are kept; "+
			"put it back, or run %s", name, spec.command("clear", name)))
	}
}

func (s *Status) describeSubscription(spec Spec, c *catalog, sub *subscriber, target string, now time.Time) SubscriptionStatus {
	status := SubscriptionStatus{Name: sub.name, Target: target, Counters: sub.totals.Counters}
	status.RetryCommand = spec.command("retry", sub.name)
	if s.Owner == "" {
		status.LoadedMessages = 0
	}
	for _, a := range sub.accounts {
		status.DelayedMessages += count(a.pending)
		status.DeadLetters += count(a.dead)
		status.Retrying += int64(len(a.failures))
	}
	var counted int64
	for _, span := range dueSpans {
		var within int64
		for id, a := range sub.accounts {
			if n := c.ledgers[id].dueBy(now.Add(span.length).UnixMicro()); n > 0 {
				within += int64(a.pending.Rank(n - 1))
			}
		}
		status.Due, counted = append(status.Due, DueSpan{span.name, within - counted}), within
	}
	status.Due = append(status.Due, DueSpan{"later", status.DelayedMessages - counted})
	return status
}

var dueSpans = []struct {
	name   string
	length time.Duration
}{{"overdue", 0}, {"1m", time.Minute}, {"1h", time.Hour}, {"1d", 24 * time.Hour}, {"7d", 7 * 24 * time.Hour}, {"30d", 30 * 24 * time.Hour}}

// dueBy estimates how many of the ledger's messages, which are in order, are due by a time.
func (r *ledgerRecord) dueBy(when int64) uint32 {
	after, _ := slices.BinarySearch(r.dues, when+1)
	switch after {
	case 0:
		return 0
	case len(r.dues):
		return uint32(r.messages)
	}
	from, to := (after-1)*(r.messages-1)/dueSteps, after*(r.messages-1)/dueSteps
	share := float64(when-r.dues[after-1]) / float64(r.dues[after]-r.dues[after-1])
	return uint32(from + 1 + int(share*float64(to-from)))
}

func (s *Status) judge() {
	switch {
	case len(s.Problems) > 0 && s.Owner != "":
		s.State, s.Reason = Impaired, s.Problems[0]
	case len(s.Problems) > 0:
		s.State, s.Reason = Stopped, s.Problems[0]
	case s.Owner == "":
		s.State, s.Reason = Stopped, "no node is running it; messages wait until one does"
	default:
		s.State = Delivering
	}
}
