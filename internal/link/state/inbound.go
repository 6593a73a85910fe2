package state

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/cursor"
	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/task"
)

// When a range moves between two shards of a link's target, its rows come with
// the old shard's cursors and go on under the new shard's. So each reader is asked
// to pin its lanes at one position. That is only an attempt: the cursors are
// compared as the new shard opens, and a lane whose two differ recovers.

// PinPatience is how long a reader gets to bring its lanes together.
const PinPatience = 3 * time.Second

// ErrFirstCopy reports a shard whose tables a link is still filling.
var ErrFirstCopy = errors.New("a link has not finished its first copy")

// Inbound is the lanes of all links into one shard. It needs no Spec, and no node to be running.
type Inbound struct {
	Site  site.Site
	Shard pg.Endpoint
}

// eachInbound visits the lanes into a database in turn.
func eachInbound(ctx context.Context, q pg.Querier, visit func(LaneKey) error) error {
	links, err := ReadRows(ctx, q)
	for _, l := range links {
		for _, key := range l.Lanes() {
			if err := visit(key); err != nil {
				return err
			}
		}
	}
	return err
}

// Ready reports whether any link writes to the shard, and fails while one is making its first copy.
func (in Inbound) Ready(ctx context.Context, conn *pgx.Conn) (linked bool, err error) {
	err = eachInbound(ctx, conn, func(key LaneKey) error {
		linked = true
		stored, err := key.Read(ctx, conn)
		if err == nil && stored.Phase != cursor.Ready {
			return fmt.Errorf("%w on %s", ErrFirstCopy, in.Shard.Name)
		}
		return err
	})
	if err != nil || !linked {
		return linked, err
	}
	return true, pg.Migrate(ctx, conn, TargetTables)
}

// Hold asks each running reader to stop all of its lanes at one position, until
// they are interrupted. For a reader that is not running, it settles what is in doubt.
func (in Inbound) Hold(ctx context.Context, q pg.Querier) error {
	var keys []LaneKey
	err := eachInbound(ctx, q, func(key LaneKey) error {
		keys = append(keys, key)
		return nil
	})
	return errors.Join(err, errors.Join(task.Each(keys, func(_ int, key LaneKey) error {
		return in.Shard.With(ctx, func(conn *pgx.Conn) error { return in.hold(ctx, conn, key) })
	})...))
}

func (in Inbound) hold(ctx context.Context, conn *pgx.Conn, key LaneKey) error {
	patience, cancel := context.WithTimeout(ctx, PinPatience)
	defer cancel()
	_, err := Question[None, None]{Kind: Pin}.askOn(patience, conn, Spec{}, key)
	switch {
	case errors.Is(err, ErrUnowned):
		return key.SettleInDoubt(ctx, conn, in.Site.Home())
	case err != nil && ctx.Err() == nil && patience.Err() != nil:
		slog.Info("a link is behind, so its lanes may have to recover after the move", "shard", in.Shard.Name)
		return nil
	}
	return err
}

// Interrupt starts a new epoch for every lane, in the transaction that changes
// the shard's map. No commit under the old map can follow. Call Evict afterwards.
func (in Inbound) Interrupt(ctx context.Context, tx pgx.Tx) error {
	return eachInbound(ctx, tx, func(key LaneKey) error {
		if _, err := tx.Exec(ctx, key.Job().InterruptSQL()); err != nil {
			return fmt.Errorf("interrupt the lanes into %s: %w", in.Shard.Name, err)
		}
		return nil
	})
}

// Evict ends the copies and repairs that interrupted lanes were in the middle of.
func (in Inbound) Evict(ctx context.Context, q pg.Querier) error {
	return eachInbound(ctx, q, func(key LaneKey) error { return key.Job().EvictWriters(ctx, q) })
}

// Enrol makes a shard that was furnished from another a target of that one's
// links. Each lane begins with a recovery by digest.
func (in Inbound) Enrol(ctx context.Context, conn *pgx.Conn, model pg.Querier) error {
	links, err := ReadRows(ctx, model)
	for _, row := range links {
		err = cmp.Or(err, row.Store(ctx, conn))
	}
	if err != nil {
		return err
	}
	return eachInbound(ctx, model, func(key LaneKey) error {
		theirs, err := key.Read(ctx, model)
		if err != nil {
			return err
		}
		err = pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
			if err := key.Ensure(ctx, tx, true); err != nil {
				return err
			}
			return Execute(ctx, conn, key.Record(cursor.NewShard(theirs.Record)))
		})
		if err != nil {
			return fmt.Errorf("add %s to a link: %w", in.Shard.Name, err)
		}
		return nil
	})
}

// Inherit accounts for a range that arrives from the shard that old reads. It
// runs in the transaction that opens the range, after both shards' Interrupt.
func (in Inbound) Inherit(ctx context.Context, tx pgx.Tx, old pg.Querier) error {
	links, err := ReadRows(ctx, tx)
	for _, row := range links {
		if err := inherit(ctx, tx, old, row); err != nil {
			return fmt.Errorf("hand the range over to the lanes into %s: %w", in.Shard.Name, err)
		}
	}
	return err
}

func inherit(ctx context.Context, tx pgx.Tx, old pg.Querier, link Row) error {
	const epochsSQL = "SELECT coalesce(jsonb_object_agg(placement, epochs), '{}')::text FROM waybill.reached WHERE link = $1"
	var ourEpochs, theirEpochs string
	err := errors.Join(tx.QueryRow(ctx, epochsSQL, link.ID).Scan(&ourEpochs), old.QueryRow(ctx, epochsSQL, link.ID).Scan(&theirEpochs))
	if err != nil {
		return err
	}
	for _, key := range link.Lanes() {
		theirs, err := key.Read(ctx, old)
		if err != nil {
			return err
		}
		ours, err := key.Read(ctx, tx)
		if err != nil {
			return err
		}
		ours = cursor.Inherit(ours, theirs, ourEpochs == theirEpochs)
		err = Execute(ctx, tx.Conn(), key.Record(ours.Record), apply.Statement{
			SQL:  "UPDATE waybill.cursor SET ship_time = nullif($3, '')::timestamptz WHERE link = $1 AND source = $2",
			Args: []string{key.Link, key.Source, timeText(ours.ShipTime)},
		})
		if err != nil {
			return err
		}
	}
	if ourEpochs != theirEpochs {
		_, err = tx.Exec(ctx, "DELETE FROM waybill.reached WHERE link = $1", link.ID)
	}
	return err
}
