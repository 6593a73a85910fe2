package reader

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/job"
	"waybill/internal/link/state"
	"waybill/internal/pg"
)

const (
	budgetPoll = 200 * time.Millisecond

	// How long the slot gets to move once absent lanes have been given up.
	budgetGrace = 2 * time.Second
)

// budget keeps a slot's WAL within max_retained_wal. It needs only the
// source, because a target that is away is the usual reason.
type budget struct {
	reader   *reader
	gaveUpAt time.Time
}

func (b *budget) run(ctx context.Context) error {
	return job.Run(ctx, job.Promptly, func(ctx context.Context) error {
		// Most commands are over before their first look is due.
		if err := pg.Sleep(ctx, budgetPoll); err != nil {
			return err
		}
		return b.reader.source.With(ctx, func(conn *pgx.Conn) error { return b.watch(ctx, conn) })
	}, func(f job.Failure) error {
		if f.New && !pg.Unavailable(f.Err) { // the session reports an outage
			b.reader.log.Warn("cannot check how much WAL the slot retains", "error", f.Err)
		}
		return nil
	})
}

// watch also announces a node's reader, since this is the one connection that outlasts sessions.
func (b *budget) watch(ctx context.Context, conn *pgx.Conn) (err error) {
	r := b.reader
	for announced := r.memory.ForCommand; err == nil; err = cmp.Or(err, pg.Sleep(ctx, budgetPoll)) {
		l := r.link.Load()
		if l == nil {
			err = b.enforceOnRegistered(ctx, conn)
			continue
		}
		if err = b.enforce(ctx, conn, l.Slot(r.shard)); err == nil && !announced {
			announced, err = true, l.Lane(r.shard).Announce(ctx, conn)
		}
	}
	return err
}

func (b *budget) enforceOnRegistered(ctx context.Context, conn *pgx.Conn) error {
	registered, err := state.RegisteredFor(ctx, conn, b.reader.spec)
	if err != nil || len(registered) != 1 {
		return err
	}
	return b.enforce(ctx, conn, registered[0].Slot)
}

func (b *budget) enforce(ctx context.Context, conn *pgx.Conn, name string) error {
	r := b.reader
	s, standingBy := r.session.Load(), r.standingBy.Load()
	if s == nil && r.memory.ForCommand {
		return nil // a node may own the slot, with a larger budget than this command was told of
	}
	// The margin covers what is written between two looks. A standby leaves it to
	// the owner, which can give up one lane instead of the whole slot.
	limit := cmp.Or(r.spec.MaxRetainedWAL, state.DefaultMaxRetainedWAL)
	if !standingBy {
		limit -= limit / 8
	}
	if err := capture.EndCopies(ctx, conn, name, limit); err != nil {
		return err
	}
	slot, err := capture.ReadSlot(ctx, conn, name)
	if err != nil || slot.Retained <= limit || time.Since(b.gaveUpAt) < budgetGrace {
		return err
	}
	if s != nil && s.Pins.GiveUpUnfed() {
		b.gaveUpAt = time.Now()
		r.log.Warn("max_retained_wal is reached: lanes that are away will recover when they return")
		return nil
	}
	// WAL before the confirmed position is held for the source's own open
	// transactions and its next checkpoint record. A new slot would hold it too.
	if slot.Behind <= limit && (standingBy || s != nil && s.Pins.AllFed()) {
		return nil
	}
	r.log.Warn("max_retained_wal is reached: giving up the slot; the link will recover without it", "retained_bytes", slot.Retained)
	return capture.DropSlot(ctx, conn, name)
}
