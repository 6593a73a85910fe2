package capture

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// A slot with much room is left alone for as long as no server could fill that.
const (
	fastestWAL   = 1 << 30 // bytes a second
	longestPause = 5       // seconds
)

// Budget gives up a slot that keeps more WAL than max_retained_wal, whatever holds its reader up.
// It needs only the source, and no lease, because a job can go on without its slot.
type Budget struct {
	Source pg.Endpoint
	Every  time.Duration // between two looks, while the slot is near its allowance
	Log    *slog.Logger

	// Allow is asked before each look. Its connection lasts until an error.
	Allow func(context.Context, *pgx.Conn) (Allowance, error)
}

// Allowance is the WAL that a slot may keep for now.
type Allowance struct {
	Slot  string // "" if there is none to look at
	Bytes int64

	// Excuse, if set, can keep a slot that is over its allowance.
	Excuse func(Slot) bool
}

// Run keeps to the budget until ctx ends.
func (b Budget) Run(ctx context.Context) error {
	return job.Run(ctx, job.Promptly, b.watch, func(f job.Failure) error {
		if f.New && !pg.Unavailable(f.Err) { // the slot's reader reports an outage
			b.Log.Warn("cannot check how much WAL the slot retains", "error", f.Err)
		}
		return task.OnlyPanic(f.Err)
	})
}

func (b Budget) watch(ctx context.Context) error {
	// Most commands are over before their first look is due.
	if err := pg.Sleep(ctx, b.Every); err != nil {
		return err
	}
	conn, err := b.Source.ConnectWith(ctx, nil) // a kept one is of more use to work that someone waits for
	if err != nil {
		return err
	}
	defer pg.Close(conn)
	for {
		allowed, err := b.Allow(ctx, conn)
		if err != nil {
			return err
		}
		room, err := allowed.enforce(ctx, conn, b.Log)
		if err != nil {
			return err
		}
		safeFor := time.Duration(min(room/fastestWAL, longestPause)) * time.Second
		if err := pg.Sleep(ctx, max(b.Every, safeFor)); err != nil {
			return err
		}
	}
}

// Enforce looks at the slot once.
func (allowed Allowance) Enforce(ctx context.Context, conn *pgx.Conn, log *slog.Logger) error {
	_, err := allowed.enforce(ctx, conn, log)
	return err
}

// enforce also returns how many more bytes the slot may keep.
func (allowed Allowance) enforce(ctx context.Context, conn *pgx.Conn, log *slog.Logger) (room int64, err error) {
	if allowed.Slot == "" {
		return 0, nil
	}
	if err := EndCopies(ctx, conn, allowed.Slot, allowed.Bytes); err != nil {
		return 0, err
	}
	slot, err := ReadSlot(ctx, conn, allowed.Slot)
	if err != nil || slot.Retained <= allowed.Bytes {
		return allowed.Bytes - slot.Retained, err
	}
	if allowed.Excuse != nil && allowed.Excuse(slot) {
		return 0, nil
	}
	log.Warn("max_retained_wal is reached: giving up the slot; the job will recover without it", "retained_bytes", slot.Retained)
	return 0, DropSlot(ctx, conn, allowed.Slot)
}
