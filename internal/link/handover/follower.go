package handover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/link/state"
	"waybill/internal/pg"
)

// ErrTurned reports that a link was reversed again.
var ErrTurned = errors.New("the link was reversed")

// Rejoin does the old source's part of a handover, if that is still to do.
func Rejoin(ctx context.Context, d state.Direction) (err error) {
	if d.Last == nil || d.Last.Phase == state.Joined {
		return nil
	}
	t := &turn{Direction: d}
	// The old source comes first, or a host that hangs would keep the lock from a command for as long as each try takes.
	if t.follower, err = connect(ctx, d.To); err != nil {
		return err
	}
	defer t.follower.close()
	if t.leader, err = connectAndLock(ctx, d.From); err != nil {
		return err
	}
	defer t.leader.close()
	rows, err := state.ReadHandovers(ctx, t.leader.home())
	if err != nil {
		return err
	}
	at := slices.IndexFunc(rows, func(h state.Handover) bool { return h.Family == d.Last.Family })
	if at < 0 {
		return state.ErrDropped
	}
	if t.Last = &rows[at]; d.Restored {
		t.Last.AwaitRejoin()
	}
	switch {
	case t.Last.Generation > d.Generation():
		return ErrTurned
	case t.Last.Phase == state.Joined:
		return nil
	case t.Last.Phase == state.Decided, t.Last.Phase == state.Ready && !t.Last.Planned:
		return t.Unfinished()
	}
	if err := t.leader.makeRoomForHandover(ctx); err != nil {
		return err
	}
	if err := t.stopRetired(ctx); err != nil {
		return err
	}
	if err := t.join(ctx); err != nil {
		return err
	}
	if t.Last.Phase == state.Ready {
		return nil // the link runs, and the rest is the command's to do
	}
	return t.advance(ctx, state.Joined)
}

// join makes the old source follow the new one, whatever an earlier run has done of that.
func (t *turn) join(ctx context.Context) error {
	known, started := true, false
	for i, conn := range t.follower.conns {
		same, err := wasSource(ctx, conn, t.Last)
		rows, readErr := state.ReadHandovers(ctx, conn)
		if err := cmp.Or(err, readErr); err != nil {
			return fmt.Errorf("reach the old source on %s: %w", t.To.Shards[i], err)
		}
		known = known && same
		started = started || slices.ContainsFunc(rows, func(h state.Handover) bool {
			return h.Family == t.Last.Family && h.Generation >= t.Generation()
		})
	}
	if !known {
		slog.Info("the old source was replaced, so the reverse link starts with a first copy", "to", t.To.Name)
		return nil
	}
	if err := t.follower.makeRoomForHandover(ctx); err != nil {
		return err
	}
	if !started && t.Ended() && !t.Last.Planned {
		if err := fenceFollower(ctx, t.Direction, writerPatience); err != nil {
			return err
		}
	}
	if !started && !t.Ended() { // once some shard there knows of the handover, the link may have run
		if err := t.setUpReverse(ctx); err != nil {
			return fmt.Errorf("set the old source to follow: %w", err)
		}
	}
	if err := t.startReverse(ctx); err != nil {
		return err
	}
	return t.clearOldSource(ctx)
}

func (t *turn) setUpReverse(ctx context.Context) error {
	reverse := newSuccessor(t.Spec, t.Last)
	defer reverse.close()
	if t.Last.Planned {
		return reverse.resume(ctx, t.Last.Starts)
	}
	if err := fenceFollower(ctx, t.Direction, writerPatience); err != nil {
		return err
	}
	if err := reverse.startForked(ctx); err != nil {
		return err
	}
	return fault.At(ctx, "forked")
}

// startReverse tells the old source of the handover, and lets nodes take up the link into it.
func (t *turn) startReverse(ctx context.Context) error {
	if err := t.retireTopics(ctx); err != nil {
		return err
	}
	row := *t.Last
	row.Leads, row.Phase, row.Peers = false, state.Joined, make([]state.Peer, len(t.From.Shards))
	err := t.leader.each("identify the new source", func(i int, conn *pgx.Conn) error {
		identity, err := pg.Identity(ctx, conn)
		row.Peers[i] = state.Peer{Identity: identity, Name: t.From.Shards[i].Name, Address: t.From.Shards[i].Address()}
		return err
	})
	if err != nil {
		return err
	}
	err = t.follower.each("start the reverse link", func(_ int, conn *pgx.Conn) error { return row.StartSuccessor(ctx, conn) })
	if err != nil {
		return err
	}
	return fault.At(ctx, "started")
}

func (t *turn) clearOldSource(ctx context.Context) error {
	return t.follower.each("drop the old link's slot", func(_ int, conn *pgx.Conn) error {
		return state.Discard(ctx, conn, t.Spec, t.Last.Retired.ID)
	})
}

// wasSource reports whether a database is one that the retired link read from.
func wasSource(ctx context.Context, conn *pgx.Conn, h *state.Handover) (bool, error) {
	identity, err := pg.Identity(ctx, conn)
	return slices.ContainsFunc(h.Peers, func(p state.Peer) bool { return state.SameIdentity(p, state.Peer{Identity: identity}) }), err
}

// fenceFollower fences every shard that it can, and only ones that the old link read from.
func fenceFollower(ctx context.Context, d state.Direction, patience time.Duration) error {
	leader, _ := d.Titles()
	var failures []error
	for _, shard := range d.To.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			if same, err := wasSource(ctx, conn, d.Last); err != nil || !same {
				return cmp.Or(err, errors.New("it is not the database that the link read from"))
			}
			if err := d.Last.Fence().Install(ctx, conn); err != nil {
				return err
			}
			if err := d.Last.Fence().Raise(ctx, conn, leader, patience); err != nil {
				return err
			}
			return d.Last.Fence().TurnAway(ctx, conn)
		})
		if err != nil {
			failures = append(failures, fmt.Errorf("fence the old source %s: %w", shard, err))
		}
	}
	return errors.Join(failures...)
}

// Refence extends a fence that is up to the tables that the reverse link has made since.
func Refence(ctx context.Context, d state.Direction) error {
	if d.Last == nil {
		return nil
	}
	return state.OnEach(ctx, d.To, "fence new tables", func(conn *pgx.Conn) error {
		if raised, err := d.Last.Fence().Raised(ctx, conn); err != nil || !raised {
			return err
		}
		return d.Last.Fence().Install(ctx, conn)
	})
}
