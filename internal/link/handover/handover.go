// Package handover reverses a link: by a switchover, which is planned and loses
// nothing, or by a failover, which needs nothing of the old source.
//
// Invariant: at most one side takes writes once the old source is reached. The
// decision is one commit on the new leader's home shard, and every step before
// it can be undone, and every step after it done again.
package handover

import (
	"context"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// next describes the reversal of a link.
func next(d state.Direction, l *state.Link) *state.Handover {
	h := &state.Handover{
		Family: l.ID, Generation: d.Generation() + 1, Phase: state.Decided, Leads: true, Peers: l.Sources, Retired: l.Row,
	}
	if d.Last != nil {
		h.Family = d.Last.Family
	}
	return h
}

// turn is a handover from its decision on. Its Direction leads from the new leader.
type turn struct {
	state.Direction
	leader, follower side
}

// stopRetired ends the old link's lanes, on every shard before any is opened.
func (t *turn) stopRetired(ctx context.Context) error {
	retired := &state.Link{Spec: t.Reversed(), Row: t.Last.Retired}
	return t.leader.each("stop the old link", func(_ int, conn *pgx.Conn) error {
		if err := t.Last.Write(ctx, conn); err != nil {
			return err
		}
		return retired.StopForGood(ctx, conn)
	})
}

// release gives the new leader the triggers and foreign keys that were held back.
func (t *turn) release(ctx context.Context) error {
	err := t.leader.each("restore what was held back", func(_ int, conn *pgx.Conn) error {
		return schema.Release(ctx, conn, t.Last.Retired.ID)
	})
	if err != nil {
		return err
	}
	return fault.At(ctx, "stopped")
}

// open lets applications write to the new leader.
func (t *turn) open(ctx context.Context) error {
	return t.leader.each("open the database for writes", func(_ int, conn *pgx.Conn) error {
		return t.Last.Fence().Lower(ctx, conn)
	})
}

// forgetRetired removes the old link from the new leader.
func (t *turn) forgetRetired(ctx context.Context) error {
	return t.leader.each("remove the old link", func(_ int, conn *pgx.Conn) error { return t.Last.Retired.Forget(ctx, conn) })
}

func (t *turn) advance(ctx context.Context, to state.Phase) error {
	return t.Last.Advance(ctx, t.leader.conns, to)
}

// leftBehind says what does not move to the new leader.
func (t *turn) leftBehind(ctx context.Context) []string {
	leader := t.Spec
	if leader.CarriesTopics(t.Last.Retired) {
		return nil
	}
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
