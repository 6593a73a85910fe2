// Package handover reverses a link: by a switchover, which is planned and loses
// nothing, or by a failover, which needs nothing of the old source.
//
// Invariant: at most one side takes writes once the old source is reached. The
// decision is one commit on the new leader's home shard, and every step before
// it can be undone, and every step after it done again.
package handover

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// lockPatience is how long a command waits for another to finish with the same leader.
const lockPatience = time.Minute

// withLock keeps apart the switchovers, failovers and rejoins that make one site the leader.
func withLock(ctx context.Context, leader site.Site, work func(home *pgx.Conn) error) error {
	return leader.Home().With(ctx, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, fmt.Sprintf("SET LOCAL lock_timeout = %d; SELECT pg_advisory_lock(%d, 0)", lockPatience.Milliseconds(), pg.LockHandover))
		if pg.Code(err) == pg.LockNotAvailable {
			return &pg.UserError{
				What: "another switchover, failover or rejoin is at work on " + leader.Home().String(), Next: "let it end, and try again", Err: err,
			}
		}
		if err != nil {
			return err
		}
		return work(conn)
	})
}

// reorient reads the direction again under the lock, and fails if the link has turned meanwhile.
func reorient(ctx context.Context, spec state.Spec, earlier state.Direction) (state.Direction, error) {
	d := state.Orient(ctx, spec)
	if d.Generation() != earlier.Generation() {
		return d, &pg.UserError{
			What: "the link's direction changed, or one side stopped answering, while this command waited", Next: "see " + spec.Command("status"),
		}
	}
	return d, nil
}

// next describes the reversal of a link.
func next(d state.Direction, l *state.Link) *state.Handover {
	h := &state.Handover{Family: l.ID, Generation: d.Generation() + 1, Leads: true, Peers: l.Sources, Retired: l.Row}
	if d.Last != nil {
		h.Family = d.Last.Family
	}
	return h
}

// In the rest of this package, a Direction whose handover is decided leads from the new leader.

// stopRetired ends the old link's lanes, on every shard before any is opened.
func stopRetired(ctx context.Context, d state.Direction) error {
	retired := &state.Link{Spec: d.Reversed(), Row: d.Last.Retired}
	return state.OnEach(ctx, d.From, "stop the old link", func(conn *pgx.Conn) error {
		if err := d.Last.Write(ctx, conn); err != nil {
			return err
		}
		return retired.StopForGood(ctx, conn)
	})
}

// open lets applications write to the new leader, with the triggers and foreign keys that were held back.
func open(ctx context.Context, d state.Direction) error {
	if err := fault.At(ctx, "stopped"); err != nil {
		return err
	}
	return state.OnEach(ctx, d.From, "open the database for writes", func(conn *pgx.Conn) error {
		if err := d.Last.Retired.Forget(ctx, conn); err != nil {
			return err
		}
		return d.Last.Fence().Lower(ctx, conn)
	})
}

// leftBehind says what does not move to the new leader.
func leftBehind(ctx context.Context, leader state.Spec) []string {
	counts := make([]map[string]int64, len(leader.To.Shards))
	// A shard that does not answer stops the command later, or is the reason for it.
	_ = state.Glance(ctx, leader.To.Shards, func(ctx context.Context, i int, conn *pgx.Conn) (err error) {
		counts[i], err = pg.PendingTopics(ctx, conn)
		return err
	})
	pending := map[string]int64{}
	for _, shard := range counts {
		for topic, n := range shard {
			pending[topic] += n
		}
	}
	if _, follower := leader.Titles(); len(pending) > 0 {
		return []string{pg.TopicsStay(follower, pending)}
	}
	return nil
}
