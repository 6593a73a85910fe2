package link

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/pg"
)

const (
	budgetPoll = 200 * time.Millisecond

	// How long the slot gets to move once absent lanes have been given up.
	budgetGrace = 2 * time.Second
)

// budgetGuard keeps a slot's WAL within max_retained_wal. It needs only the
// source, because a target that is away is the usual reason.
type budgetGuard struct {
	*reader
	gaveUpAt time.Time
}

func (g *budgetGuard) run(ctx context.Context) error {
	for {
		if err := pg.Sleep(ctx, budgetPoll); err != nil {
			return err
		}
		err := g.source.With(ctx, func(conn *pgx.Conn) (err error) {
			for announced := false; err == nil; {
				if err = g.enforce(ctx, conn); err == nil && !announced {
					announced, err = g.announce(ctx, conn) // this is the one connection that outlasts sessions
				}
				if err == nil {
					err = pg.Sleep(ctx, budgetPoll)
				}
			}
			return err
		})
		if ctx.Err() == nil && !pg.Unavailable(err) { // the session reports an outage
			g.log.Warn("cannot check how much WAL the slot retains", "error", err)
			_ = pg.Sleep(ctx, retryLimit) // the next turn sees ctx end
		}
	}
}

func (g *budgetGuard) enforce(ctx context.Context, conn *pgx.Conn) error {
	if l := g.link.Load(); l != nil {
		return g.enforceOn(ctx, conn, l.slot(g.shard))
	}
	registered, err := registeredFor(ctx, conn, g.spec)
	if err != nil || len(registered) != 1 {
		return err
	}
	return g.enforceOn(ctx, conn, registered[0].Slot)
}

func (g *budgetGuard) enforceOn(ctx context.Context, conn *pgx.Conn, name string) error {
	s := g.session.Load()
	if s == nil && g.forCommand {
		return nil // a node may own the slot, with a larger budget than this command was told of
	}
	// The margin covers what is written between two looks. A standby leaves it to
	// the owner, which can give up one lane instead of the whole slot.
	limit := cmp.Or(g.spec.MaxRetainedWAL, DefaultMaxRetainedWAL)
	if !g.standingBy.Load() {
		limit -= limit / 8
	}
	if err := capture.EndCopies(ctx, conn, name, limit); err != nil {
		return err
	}
	slot, err := capture.ReadSlot(ctx, conn, name)
	if err != nil || slot.Retained <= limit || time.Since(g.gaveUpAt) < budgetGrace {
		return err
	}
	if s != nil && s.pins.giveUpUnfed() {
		g.gaveUpAt = time.Now()
		g.log.Warn("max_retained_wal is reached: lanes that are away will recover when they return")
		return nil
	}
	// WAL before the confirmed position is held for the source's own open
	// transactions and its next checkpoint record. A new slot would hold it too.
	if slot.Behind <= limit && (g.standingBy.Load() || s != nil && s.pins.allFed()) {
		return nil
	}
	g.log.Warn("max_retained_wal is reached: giving up the slot; the link will recover without it", "retained_bytes", slot.Retained)
	return capture.DropSlot(ctx, conn, name)
}
