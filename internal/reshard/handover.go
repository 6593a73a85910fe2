package reshard

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/pg"
	"waybill/internal/serial"
	"waybill/internal/site"
)

// fencedGrace is how long an interrupted move goes on, rather than leave its range without an owner.
const fencedGrace = 30 * time.Second

// handOver fences the old owner, drains its log, and opens the new owner. It
// returns the time for which no shard accepted the range's writes.
func (f *follower) handOver(ctx context.Context) (pause time.Duration, err error) {
	// This runs again in the pause. If it is going to fail, it should fail before.
	if err := f.advanceSequences(ctx); err != nil {
		return 0, err
	}
	if err := pg.RetryLocked(ctx, takeChanges, func() error { return f.catchUp(ctx) }); err != nil {
		return 0, err
	}
	err = f.edit(ctx, func(e *site.Editor) error {
		since := time.Now()
		if !f.r.Closed() {
			if since, err = f.fence(ctx, e); err != nil {
				return err
			}
		}
		lasting, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		defer context.AfterFunc(ctx, func() { time.AfterFunc(fencedGrace, cancel) })()
		if err := f.open(lasting, e); err != nil {
			return err
		}
		pause = time.Since(since)
		slog.Info("the range has changed owner", "range", f.String(), "owner", f.to.Name, "pause", pause.Round(time.Millisecond))
		if err := e.Publish(lasting); err != nil {
			return err
		}
		return fault.At(ctx, published)
	})
	return pause, err
}

// fence closes the old owner's epoch, and returns when it began to hold up writers.
func (f *follower) fence(ctx context.Context, e *site.Editor) (since time.Time, err error) {
	err = f.commit(ctx, e, f.from.Name, f.in(site.Fenced), func(tx pgx.Tx, next *site.Map) error {
		if err := site.OutlastVacuum(ctx, tx, f.tables.roots...); err != nil {
			return err
		}
		for _, e := range []end{f.from, f.to} {
			if err := f.inbound(e.Endpoint).Hold(ctx, e.conn); err != nil {
				return err
			}
		}
		// Each attempt catches up first, since those before it may have waited long for their locks.
		if err := f.catchUp(ctx); err != nil {
			return err
		}
		if err := f.requireShape(ctx, f.to.conn, f.to.Name, f.tables.toShape); err != nil {
			return err
		}
		since = time.Now()
		if err := next.FenceTables(ctx, tx, next.Named(f.placed.Name), f.from.Name, f.tables.roots...); err != nil {
			return err
		}
		if err := f.requireShape(ctx, tx, f.from.Name, f.tables.fromShape); err != nil {
			return err
		}
		return site.WriteBarrier(ctx, tx, f.barrier(serial.Close, f.r.Epoch, f.to.Name))
	})
	if err != nil {
		return since, err
	}
	return since, fault.At(ctx, fenced)
}

// open copies the last changes, and starts the next epoch on the new shard. It locks no user's table.
func (f *follower) open(ctx context.Context, e *site.Editor) error {
	// The run that fenced may have died before it could end the lanes' writers.
	if err := f.inbound(f.from.Endpoint).Evict(ctx, f.from.conn); err != nil {
		return err
	}
	if err := pg.RetryLocked(ctx, takeChanges, func() error { return f.round(ctx, nil) }); err != nil {
		return err
	}
	if err := f.advanceSequences(ctx); err != nil {
		return err
	}
	if err := fault.At(ctx, drained); err != nil {
		return err
	}
	r := f.in(site.Cleaning)
	r.Shard, r.Epoch = f.to.Name, r.Epoch+1
	err := f.commit(ctx, e, f.to.Name, r, func(tx pgx.Tx, _ *site.Map) error {
		if err := f.requireShape(ctx, tx, f.to.Name, f.tables.toShape); err != nil {
			return err
		}
		lanes := f.inbound(f.to.Endpoint)
		if err := lanes.Interrupt(ctx, tx); err != nil {
			return err
		}
		if err := lanes.Inherit(ctx, tx, f.from.conn); err != nil {
			return err
		}
		return site.WriteBarrier(ctx, tx, f.barrier(serial.Open, r.Epoch, f.from.Name))
	})
	if err != nil {
		return err
	}
	return fault.At(ctx, opened)
}

func (m *mover) barrier(kind serial.Kind, epoch int64, peer string) serial.Barrier {
	return serial.Barrier{Kind: kind, Placement: m.placed.Name, Interval: m.r.Interval, Epoch: epoch, Peer: peer}
}
