package timers

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/job"
	"waybill/internal/pg"
	"waybill/internal/task"
)

var errMayNotRead = errors.New("this role may not read its messages")

// glimpse is what a member of pg_monitor may see of a topic on one shard.
type glimpse struct {
	OutboxRows    int64      `json:"outbox_rows"`
	Problems      int        `json:"problems"`
	Report        job.Status `json:"report"`
	Ledgers       Status     `json:"ledgers"` // with only the figures of those
	Subscriptions map[string]struct {
		totals
		Pending int64 `json:"pending"`
		Dead    int64 `json:"dead"`
	} `json:"subscriptions"`

	outbox   outbox
	roster   roster
	walBytes int64
}

func (g *glimpse) read(ctx context.Context, conn *pgx.Conn, topic string) error {
	o, err := findOutbox(ctx, conn, topic)
	if err != nil {
		return err
	}
	owner := o.job(topic)
	if err := conn.QueryRow(ctx, "SELECT waybill.monitor_topic($1, $2)", o.number, owner.Name).Scan(g); err != nil {
		return fmt.Errorf("read it as a member of pg_monitor: %w", err)
	}
	if g.Report.Owned, err = owner.Owned(ctx, conn); err != nil {
		return err
	}
	if g.roster, err = o.readRoster(ctx, conn); err != nil {
		return err
	}
	slot, err := capture.ReadSlot(ctx, conn, o.slot())
	g.outbox, g.walBytes = o, slot.Retained
	return err
}

// readAsMonitor leaves out what only the messages could tell. One on its way into a ledger can count twice.
func readAsMonitor(ctx context.Context, spec Spec) (Status, error) {
	shards := make([]glimpse, len(spec.Site.Shards))
	failures := task.Each(spec.Site.Shards, func(i int, shard pg.Endpoint) error {
		return shard.Briefly(ctx, func(conn *pgx.Conn) error { return shards[i].read(ctx, conn, spec.Name) })
	})
	home := shards[0]
	status := home.Ledgers
	status.Name, status.Site = spec.Name, spec.Site.Name
	switch {
	case failures[0] != nil:
		return status, failures[0]
	case home.outbox.standbyFor != "":
		return status, errStandby
	case !home.outbox.open:
		return status, ErrNotSetUp
	}
	if home.Report.Alive() {
		status.Owner = home.Report.Owner
	}
	if home.Problems+status.DamagedLedgers > 0 {
		status.Problems = []string{"it has problems that this role may not see; run " + spec.command("status") + " as the topic's own role"}
	}
	var found []outbox
	for i, shard := range shards {
		found = append(found, shard.outbox)
		status.OutboxRows += shard.OutboxRows
		status.RetainedWALBytes = max(status.RetainedWALBytes, shard.walBytes)
		if failures[i] != nil {
			status.Problems = append(status.Problems, fmt.Sprintf("shard %s: %v", spec.Site.Shards[i].Name, failures[i]))
		}
	}
	for _, m := range home.roster.absent(spec, found) {
		status.Problems = append(status.Problems, m.stranded(spec).Error())
	}
	for _, sub := range spec.Subscriptions {
		stored := home.Subscriptions[sub.Name]
		delete(home.Subscriptions, sub.Name)
		shown := SubscriptionStatus{
			Name: sub.Name, Target: sub.Target.String(), DelayedMessages: stored.Pending + status.OutboxRows, DeadLetters: stored.Dead,
			Counters: stored.Counters, RetryCommand: spec.command("retry", sub.Name), Hidden: true,
		}
		shown.Failing = stored.FailedInARow > 0 && stored.Pending > 0
		if stored.FailedAttempts > 0 {
			shown.LastError = "the error is hidden from this role"
		}
		status.Subscriptions = append(status.Subscriptions, shown)
		if status.Owner != "" {
			status.Problems = append(status.Problems, shown.problems(spec, stored.totals, time.Now())...)
		}
	}
	if len(home.Subscriptions) > 0 {
		status.Problems = append(status.Problems, "it keeps messages for a subscription that is not in the file")
	}
	return status, nil
}
