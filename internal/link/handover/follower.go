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
func Rejoin(ctx context.Context, d state.Direction) error {
	if d.Last == nil || d.Last.Joined {
		return nil
	}
	// Without this, a host that hangs would keep the lock from a command for as long as each try takes.
	if err := errors.Join(state.Glance(ctx, d.To.Shards, func(context.Context, int, *pgx.Conn) error { return nil })...); err != nil {
		return err
	}
	return withLock(ctx, d.From, func(home *pgx.Conn) error {
		rows, err := state.ReadHandovers(ctx, home)
		if err != nil {
			return err
		}
		at := slices.IndexFunc(rows, func(h state.Handover) bool { return h.Family == d.Last.Family })
		switch {
		case at < 0:
			return state.ErrDropped
		case rows[at].Generation > d.Generation():
			return ErrTurned
		case !rows[at].Finished && !rows[at].Planned:
			return d.Unfinished()
		}
		d.Last = &rows[at]
		if err := stopRetired(ctx, d); err != nil {
			return err
		}
		return join(ctx, d)
	})
}

// join makes the old source follow the new one. The caller holds the lock.
func join(ctx context.Context, d state.Direction) error {
	if d.Last.Joined {
		return nil
	}
	known, started := true, false
	err := state.OnEach(ctx, d.To, "reach the old source", func(conn *pgx.Conn) error {
		same, err := wasSource(ctx, conn, d.Last)
		if err != nil {
			return err
		}
		rows, err := state.ReadHandovers(ctx, conn)
		told := slices.ContainsFunc(rows, func(h state.Handover) bool { return h.Family == d.Last.Family && h.Generation >= d.Generation() })
		known, started = known && same, started || told
		return err
	})
	if err != nil {
		return err
	}
	if !known {
		slog.Info("the old source was replaced, so the reverse link starts with a first copy", "to", d.To.Name)
	} else if err := enlist(ctx, d, started); err != nil {
		return err
	}
	d.Last.Joined = true
	return d.Last.Publish(ctx, d.From)
}

// wasSource reports whether a database is one that the retired link read from.
func wasSource(ctx context.Context, conn *pgx.Conn, h *state.Handover) (bool, error) {
	identity, err := pg.Identity(ctx, conn)
	return slices.ContainsFunc(h.Peers, func(p state.Peer) bool { return state.SameIdentity(p, state.Peer{Identity: identity}) }), err
}

// enlist starts the reverse link on the old source. started says that some shard there knows of the handover, so it may have run.
func enlist(ctx context.Context, d state.Direction, started bool) error {
	row := *d.Last
	row.Leads, row.Peers, row.Finished, row.Joined = false, nil, true, true
	for _, shard := range d.From.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			identity, err := pg.Identity(ctx, conn)
			row.Peers = append(row.Peers, state.Peer{Identity: identity, Name: shard.Name, Address: shard.Address()})
			return err
		})
		if err != nil {
			return err
		}
	}
	if !row.Planned && !started {
		if err := fenceFollower(ctx, d, writerPatience); err != nil {
			return err
		}
		if err := newSuccessor(d.Spec, d.Last).startForked(ctx); err != nil {
			return fmt.Errorf("set the old source to follow: %w", err)
		}
		if err := fault.At(ctx, "forked"); err != nil {
			return err
		}
	}
	if err := state.OnEach(ctx, d.To, "start the reverse link", func(conn *pgx.Conn) error { return row.StartSuccessor(ctx, conn) }); err != nil {
		return err
	}
	if err := fault.At(ctx, "started"); err != nil {
		return err
	}
	return state.OnEach(ctx, d.To, "drop the old link's slot", func(conn *pgx.Conn) error { return state.Discard(ctx, conn, d.Spec, row.Retired.ID) })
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
			return d.Last.Fence().Raise(ctx, conn, leader, patience)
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
