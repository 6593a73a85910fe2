package reader

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/link/state"
)

const (
	budgetPoll = 200 * time.Millisecond

	// How long the slot gets to move once absent lanes have been given up.
	budgetGrace = 2 * time.Second
)

// budget decides how much WAL a reader's slot may keep. It needs only the
// source, because a target that is away is the usual reason.
type budget struct {
	reader      *reader
	announcedOn *pgx.Conn
	gaveUpAt    time.Time
}

func (b *budget) run(ctx context.Context) error {
	allow := func(ctx context.Context, conn *pgx.Conn) (capture.Allowance, error) {
		name, err := b.findSlot(ctx, conn)
		return b.allowance(name), err
	}
	return capture.Budget{Source: b.reader.source, Every: budgetPoll, Log: b.reader.log, Allow: allow}.Run(ctx)
}

func (b *budget) allowance(name string) capture.Allowance {
	r := b.reader
	s, standingBy := r.session.Load(), r.standingBy.Load()
	if s == nil && r.memory.ForCommand {
		return capture.Allowance{} // a node may own the slot, with a larger budget than this command was told of
	}
	// The margin covers what is written between two looks. A standby leaves it to
	// the owner, which can give up one lane instead of the whole slot.
	limit := cmp.Or(r.spec.MaxRetainedWAL, state.DefaultMaxRetainedWAL)
	if !standingBy {
		limit -= limit / 8
	}
	excuse := func(slot capture.Slot) bool {
		if time.Since(b.gaveUpAt) < budgetGrace {
			return true
		}
		gaveUp := s != nil && s.Pins.GiveUpUnfed()
		if gaveUp {
			b.gaveUpAt = time.Now()
			r.log.Warn("max_retained_wal is reached: lanes that are away will recover when they return")
			return true
		}
		// WAL before the confirmed position is held for the source's own open
		// transactions and its next checkpoint record. A new slot would hold it too.
		return slot.Behind <= limit && (standingBy || s != nil && s.Pins.AllFed())
	}
	return capture.Allowance{Slot: name, Bytes: limit, Excuse: excuse}
}

// findSlot also announces a node's reader, since conn is the one connection that outlasts sessions.
func (b *budget) findSlot(ctx context.Context, conn *pgx.Conn) (name string, err error) {
	r := b.reader
	l := r.link.Load()
	if l == nil {
		registered, err := state.RegisteredFor(ctx, conn, r.spec)
		if err != nil || len(registered) != 1 {
			return "", err
		}
		return registered[0].Slot, nil
	}
	if !r.memory.ForCommand && b.announcedOn != conn {
		b.announcedOn = conn
		err = l.Lane(r.shard).Announce(ctx, conn)
	}
	return l.Slot(r.shard), err
}
