package handover

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"

	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/load"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/schema"
)

// successor sets up the reverse link. Its target has the tables and the rows already, so it starts with no copy.
type successor struct {
	link   *state.Link
	shards []*load.Reversal // by source shard
}

func newSuccessor(spec state.Spec, h *state.Handover) *successor {
	return &successor{link: state.New(spec, h.Successor(), nil)}
}

// claim starts the link afresh on its target, paused so that no node takes it up.
func (r *successor) claim(ctx context.Context) error {
	r.close()
	if err := r.link.EnrolSources(ctx); err != nil {
		return err
	}
	err := state.OnEach(ctx, r.link.To, "prepare the reverse link", func(conn *pgx.Conn) error {
		return state.Discard(ctx, conn, r.link.Spec, r.link.ID)
	})
	if err != nil {
		return err
	}
	for shard := range r.link.From.Shards {
		lanes, err := lane.ClaimAll(ctx, source.New(r.link, shard, source.NewMemory(r.link.Spec, true)), false)
		if err != nil {
			return err
		}
		r.shards = append(r.shards, &load.Reversal{Source: lanes[0].Source, Lanes: lanes})
	}
	return nil
}

func (r *successor) close() {
	for _, shard := range r.shards {
		lane.Close(nil, shard.Lanes...)
		shard.Source.Close()
	}
	r.shards = nil
}

// prepare publishes the tables, makes the slots and reads the schema, all of which can be slow.
func (r *successor) prepare(ctx context.Context) error {
	if err := r.claim(ctx); err != nil {
		return err
	}
	for _, shard := range r.shards {
		if err := lane.Prepare(ctx, shard.Source, shard.Lanes); err != nil {
			return err
		}
		if err := shard.Survey(ctx); err != nil {
			return err
		}
	}
	return nil
}

// mark describes the new leader while the old source equals it.
func (r *successor) mark(ctx context.Context, leader side) ([]state.Start, error) {
	starts := make([]state.Start, len(r.shards))
	return starts, leader.each("mark the reverse link's start", func(i int, conn *pgx.Conn) (err error) {
		starts[i], err = r.shards[i].Mark(ctx, conn)
		return err
	})
}

// begin sets the cursors to the starts. If the schema is no longer theirs, the lanes owe a recovery instead.
func (r *successor) begin(ctx context.Context, starts []state.Start) error {
	for i, shard := range r.shards {
		err := shard.Claim(ctx, starts[i])
		if errors.Is(err, load.ErrMovedOn) || errors.Is(err, schema.ErrChanged) {
			return r.startForked(ctx)
		}
		if err != nil {
			return err
		}
	}
	for i, shard := range r.shards {
		if err := shard.Begin(ctx, starts[i]); err != nil {
			return err
		}
	}
	return nil
}

// resume is for a switchover that was cut short. Without its starts, nothing says that the two sides are still equal.
func (r *successor) resume(ctx context.Context, starts []state.Start) error {
	if len(starts) != len(r.link.From.Shards) {
		return r.startForked(ctx)
	}
	if err := r.prepare(ctx); err != nil {
		return err
	}
	return r.begin(ctx, starts)
}

// startForked leaves every lane owing a recovery by digest, which first saves
// the rows that it removes or overwrites: those that were never shipped.
func (r *successor) startForked(ctx context.Context) error {
	if err := r.claim(ctx); err != nil {
		return err
	}
	var lanes []*lane.Lane
	for _, shard := range r.shards {
		lanes = append(lanes, shard.Lanes...)
	}
	for _, l := range lanes {
		if _, err := schema.Install(ctx, l.Conn); err != nil {
			return err
		}
		own, err := schema.Describe(ctx, l.Conn, r.link.Selection())
		if err != nil {
			return err
		}
		if err := l.Mirror.Adopt(ctx, own); err != nil {
			return err
		}
		if err := l.Record(ctx, cursor.Rejoining{}); err != nil {
			return err
		}
	}
	return nil
}
