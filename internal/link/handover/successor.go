package handover

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/load"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// successor sets up the reverse link. Its target has the tables and the rows already, so it starts with no copy.
type successor struct {
	link  *state.Link
	lanes [][]*lane.Lane // by source shard
}

func newSuccessor(spec state.Spec, h *state.Handover) *successor {
	return &successor{link: state.New(spec, h.Successor(), nil)}
}

// claim starts the link afresh on its target, paused so that no node takes it up.
func (r *successor) claim(ctx context.Context) error {
	if err := r.link.EnrolSources(ctx); err != nil {
		return err
	}
	err := state.OnEach(ctx, r.link.To, "prepare the reverse link", func(conn *pgx.Conn) error {
		if err := state.Discard(ctx, conn, r.link.Spec, r.link.ID); err != nil {
			return err
		}
		return pg.Migrate(ctx, conn, reconcile.Component, state.HandoverTable)
	})
	if err != nil {
		return err
	}
	for shard := range r.link.From.Shards {
		lanes, err := lane.ClaimAll(ctx, source.New(r.link, shard, source.NewMemory(r.link.Spec, true)), false)
		if err != nil {
			return err
		}
		r.lanes = append(r.lanes, lanes)
	}
	return nil
}

func (r *successor) close() {
	for _, lanes := range r.lanes {
		lane.Close(nil, lanes...)
		lanes[0].Source.Close()
	}
}

// prepare publishes the tables and makes the slots, which can be slow.
func (r *successor) prepare(ctx context.Context) error {
	if err := r.claim(ctx); err != nil {
		return err
	}
	for _, lanes := range r.lanes {
		if err := lane.Prepare(ctx, lanes[0].Source, lanes); err != nil {
			return err
		}
	}
	return nil
}

// startHere sets the cursors to the present, when both sides are equal. The
// heartbeat that it writes also flushes what the old link applied, and fails if
// that server has crashed since prepare and so may have lost some of it.
func (r *successor) startHere(ctx context.Context) error {
	for _, lanes := range r.lanes {
		if err := load.Adopt(ctx, lanes[0].Source, lanes); err != nil {
			return fmt.Errorf("start the reverse link: %w", err)
		}
	}
	return nil
}

// startForked leaves every lane owing a recovery by digest, which first saves
// the rows that it removes or overwrites: those that were never shipped.
func (r *successor) startForked(ctx context.Context) error {
	defer r.close()
	if err := r.claim(ctx); err != nil {
		return err
	}
	for _, l := range slices.Concat(r.lanes...) {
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
