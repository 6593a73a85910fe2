package timers

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/unknown"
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
	Healthy  bool     `json:"healthy"` // it is delivering, and no subscription is failing or has dead letters
	Reason   string   `json:"reason,omitempty"`
	Problems []string `json:"problems,omitempty"` // Reason is the first
	Owner    string   `json:"owner,omitempty"`

	Store          string `json:"store,omitempty"`
	Ledgers        int    `json:"ledgers"`
	FirstLedger    int64  `json:"first_ledger"` // with no ledgers, the number of the next
	LedgerBytes    int64  `json:"ledger_bytes"`
	DamagedLedgers int    `json:"damaged_ledgers"`

	OutboxRows       int64 `json:"outbox_rows"` // some may be in a ledger already
	RetainedWALBytes int64 `json:"retained_wal_bytes"`

	Subscriptions []SubscriptionStatus `json:"subscriptions"`
}

// MarshalJSON gives null for what could not be read.
func (s Status) MarshalJSON() ([]byte, error) {
	type plain Status
	if s.State != Unavailable {
		return unknown.Marshal(plain(s))
	}
	return unknown.Marshal(plain(s), "ledgers", "first_ledger", "ledger_bytes", "damaged_ledgers", "outbox_rows", "retained_wal_bytes", "subscriptions")
}

// SubscriptionStatus describes a subscription. Each message is in exactly one of
// DelayedMessages, DeadLetters, Delivered, Cancelled, Expired and Cleared.
type SubscriptionStatus struct {
	Name   string `json:"name"`
	Target string `json:"target"` // "" if the subscription is no longer in the file

	DelayedMessages int64 `json:"delayed_messages"`
	Retrying        int64 `json:"retrying"` // the delayed messages that have failed before
	DeadLetters     int64 `json:"dead_letters"`
	Failing         bool  `json:"failing"` // its latest attempt failed, and will be made again
	Counters

	RetryCommand string `json:"-"` // sends the dead letters again
	Hidden       bool   `json:"-"` // the role may not see the messages, so Retrying and Due are not known

	// Due spreads DelayedMessages over time. The sum is exact, and the split an estimate.
	Due []DueSpan `json:"due"`
}

// MarshalJSON gives null for what could not be read.
func (s SubscriptionStatus) MarshalJSON() ([]byte, error) {
	type plain SubscriptionStatus
	if s.Hidden {
		return unknown.Marshal(plain(s), "retrying")
	}
	return unknown.Marshal(plain(s))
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

const (
	statusPatience = 5 * time.Second

	// A subscription is not healthy once this many attempts in a row have failed, or a message is this late.
	failingAfter = 3
	overdueAfter = 30 * time.Second
)

// GetStatus reads a topic's status, whether or not a node is running. It
// changes nothing. Even with an error, the status has a name, a state and a reason.
func GetStatus(ctx context.Context, spec Spec) (Status, error) {
	return readStatus(ctx, spec, statusPatience)
}

func readStatus(ctx context.Context, spec Spec, patience time.Duration) (Status, error) {
	spec = spec.AtWriter(ctx)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	v := &survey{spec: spec, catalog: &catalog{}}
	err := v.take(ctx, patience/2, func(*pgx.Conn) error {
		v.applyCancels(ctx)
		return nil
	})
	status := Status{Name: spec.Name, Site: spec.Site.Name, Owner: v.owner, Problems: v.problems}
	for _, shard := range v.shards {
		status.OutboxRows += shard.rows
		status.RetainedWALBytes = max(status.RetainedWALBytes, shard.walBytes)
	}
	status.describeLedgers(spec, v.catalog)
	status.describeSubscriptions(v, time.Now())
	if err == nil {
		status.Store = v.shards[0].place(spec).address(spec)
		status.Problems = append(status.Problems, v.unread...)
	} else if errors.Is(err, errMayNotRead) {
		status, err = readAsMonitor(ctx, spec)
	}
	switch {
	case errors.Is(err, ErrNotSetUp):
		status.State, status.Reason = NotSetUp, "run "+spec.command("setup")
		return status, nil
	case err != nil:
		status.State, status.Reason = Unavailable, err.Error()
		return status, fmt.Errorf("topic %s: %w", spec.Name, err)
	}
	if spec.isStray() {
		status.Problems = []string{"it is not in the file, but still takes messages that nobody delivers, and its slots keep WAL; " +
			"put it back, or run " + spec.command("drop")}
	}
	status.judge()
	return status, nil
}

func (s *Status) describeLedgers(spec Spec, c *catalog) {
	s.Ledgers, s.FirstLedger = len(c.ledgers), int64(c.first())
	var damage []string
	for _, id := range c.ids() {
		r := c.ledgers[id]
		if s.LedgerBytes += r.bytes; r.damage != "" {
			damage = append(damage, r.damage+"; its messages wait until you restore it, or run "+spec.command("clear", "--lost"))
		}
	}
	s.DamagedLedgers = len(damage)
	s.Problems = append(damage[:min(len(damage), 5)], s.Problems...)
}

func (s *Status) describeSubscriptions(v *survey, now time.Time) {
	spec, c := v.spec, v.catalog
	unlisted := maps.Clone(c.subscriptions)
	for _, sub := range spec.Subscriptions {
		stored := c.subscriptions[sub.Name]
		if delete(unlisted, sub.Name); stored == nil {
			stored = newSubscriber(sub.Name)
		}
		status := s.describeSubscription(v, stored, sub.Target.String(), now)
		s.Subscriptions = append(s.Subscriptions, status)
		if s.Owner != "" {
			s.Problems = append(s.Problems, status.problems(spec, stored.totals, now)...)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(unlisted)) {
		s.Subscriptions = append(s.Subscriptions, s.describeSubscription(v, unlisted[name], "", now))
		s.Problems = append(s.Problems, fmt.Sprintf("subscription %s is not in the file, and its messages are kept; "+
			"put it back, or run %s", name, spec.command("clear", name)))
	}
}

func (s SubscriptionStatus) problems(spec Spec, stored totals, now time.Time) (problems []string) {
	advice := "; see " + spec.command("list", s.Name)
	if stored.FailedInARow >= failingAfter && (s.Failing || s.DeadLetters > 0) {
		problems = append(problems, fmt.Sprintf("the last %d attempts of subscription %s have failed: %s%s",
			stored.FailedInARow, s.Name, s.LastError, advice))
	}
	if stored.OverdueSince != 0 && s.DelayedMessages > 0 {
		problems = append(problems, fmt.Sprintf("subscription %s has had overdue messages for %s%s",
			s.Name, now.Sub(time.UnixMicro(stored.OverdueSince)).Round(time.Second), advice))
	}
	return problems
}

func (s *Status) describeSubscription(v *survey, sub *subscriber, target string, now time.Time) SubscriptionStatus {
	spec, c := v.spec, v.catalog
	status := SubscriptionStatus{Name: sub.name, Target: target, Counters: sub.totals.Counters}
	status.RetryCommand = spec.command("retry", sub.name)
	if s.Owner == "" {
		status.LoadedMessages = 0
	}
	for _, a := range sub.accounts {
		status.DelayedMessages += count(a.pending)
		status.DeadLetters += count(a.dead)
		status.Retrying += a.retrying()
	}
	status.Failing = sub.totals.FailedInARow > 0 && status.Retrying > 0
	var waiting []int64 // the due times of the messages in the outboxes
	for _, shard := range v.shards {
		status.DelayedMessages += shard.unseen
		for _, row := range shard.waiting {
			if v.cancels.covers(row.Message) {
				status.Cancelled++
			} else {
				waiting = append(waiting, row.Due)
			}
		}
	}
	slices.Sort(waiting)
	status.DelayedMessages += int64(len(waiting))
	var counted int64
	for _, span := range dueSpans {
		end := now.Add(span.length).UnixMicro()
		early, _ := slices.BinarySearch(waiting, end+1)
		within := int64(early)
		for id, a := range sub.accounts {
			if n := c.ledgers[id].dueBy(end); n > 0 {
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
		s.Healthy = !slices.ContainsFunc(s.Subscriptions, func(sub SubscriptionStatus) bool { return sub.Failing || sub.DeadLetters > 0 })
	}
}
