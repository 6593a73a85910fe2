package link

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// The classes of a lane's two advisory locks: its owner's, and its owner's other writers'.
const (
	ownerLock  = 1463900504
	writerLock = 1463900503
)

// ownerSilence is how long an owner may hold a lane without a sign of life.
const ownerSilence = 6 * time.Second

// lockKey is never negative, so it reads the same in pg_locks.
func (k laneKey) lockKey() int32 {
	hash := fnv.New32a()
	hash.Write([]byte(k.link + k.source))
	return int32(hash.Sum32() >> 1)
}

// holders is a FROM clause for the sessions that hold advisory lock ($1, $2) in this database.
const holders = `FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2 AND classid = $1::int8::oid AND objid = $2::int8::oid
	AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`

// claim makes this process the owner of lanes. With partial set it leaves out
// the targets that cannot be reached, as long as one can.
func (s *session) claim(ctx context.Context, targets []int, partial bool) (lanes []*lane, err error) {
	var failures []error
	conns, dialErrors := make([]*pgx.Conn, len(targets)), make([]error, len(targets))
	var dialing sync.WaitGroup
	for i, target := range targets {
		dialing.Go(func() { conns[i], dialErrors[i] = s.link.To.Shards[target].Connect(ctx) })
	}
	dialing.Wait()
	for i, target := range targets {
		if dialErrors[i] != nil {
			failures = append(failures, dialErrors[i])
			continue
		}
		lanes = append(lanes, &lane{session: s, index: target, target: s.link.To.Shards[target], conn: conns[i]})
	}
	if len(lanes) == 0 || !partial {
		err = errors.Join(failures...)
	}
	// Every lock comes first, in shard order: of two nodes one gets them all, and
	// what a predecessor left in doubt can then be settled before any cursor is read.
	for _, step := range []func(*lane, context.Context) error{(*lane).lock, (*lane).settleInDoubt, (*lane).open} {
		for _, l := range lanes {
			if err == nil {
				err = step(l, ctx)
			}
		}
	}
	if err != nil {
		for _, l := range lanes {
			l.close(err)
		}
		return nil, err
	}
	return lanes, nil
}

// lock takes the owner's lock, from a frozen or cut-off owner if need be.
func (l *lane) lock(ctx context.Context) error {
	for {
		var locked bool
		if err := l.conn.QueryRow(ctx, "SELECT pg_try_advisory_lock($1, $2)", ownerLock, l.key.lockKey()).Scan(&locked); err != nil || locked {
			return err
		}
		// A holder that has only just connected has had no time to report.
		var silent bool
		err := l.conn.QueryRow(ctx, `SELECT coalesce(bool_and(clock_timestamp() - $5::interval > greatest(
				(SELECT seen_at FROM waybill.lane_status WHERE link = $3 AND source = $4),
				(SELECT backend_start FROM pg_stat_activity a WHERE a.pid = pg_locks.pid))), false) `+holders,
			ownerLock, l.key.lockKey(), l.key.link, l.key.source, ownerSilence).Scan(&silent)
		if err != nil && !pg.Missing(err) {
			return err
		}
		if !silent {
			return errOwned
		}
		l.log.Warn("taking over from a node that has stopped reporting", "to", l.target.Name)
		if err := evict(ctx, l.conn, ownerLock, l.key); err != nil {
			return err
		}
	}
}

// evict ends the other sessions that hold one of a lane's locks.
func evict(ctx context.Context, q pg.Querier, class int, key laneKey) error {
	for attempt := 0; ; attempt++ {
		tag, err := q.Exec(ctx, "SELECT pg_terminate_backend(pid) "+holders+" AND pid <> pg_backend_pid()", class, key.lockKey())
		if err != nil {
			return fmt.Errorf("end the lane's earlier owner: %w", err)
		}
		if tag.RowsAffected() == 0 {
			return nil
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 5*time.Millisecond, time.Second)); err != nil {
			return err
		}
	}
}

func isOwned(ctx context.Context, q pg.Querier, key laneKey) (bool, error) {
	return isHeld(ctx, q, ownerLock, key)
}

func isHeld(ctx context.Context, q pg.Querier, class int, key laneKey) (held bool, err error) {
	err = q.QueryRow(ctx, "SELECT EXISTS (SELECT "+holders+")", class, key.lockKey()).Scan(&held)
	return held, err
}

// raiseEpoch fences every earlier owner. Its commit is durable, and so makes
// durable any cursor that a predecessor committed without waiting.
func (l *lane) raiseEpoch(ctx context.Context) error {
	err := pgx.BeginFunc(ctx, l.conn, func(tx pgx.Tx) error {
		var stopped bool
		// The share lock orders this claim against pause and drop.
		err := tx.QueryRow(ctx, "SELECT paused OR dropping FROM waybill.link WHERE id = $1 FOR SHARE", l.key.link).Scan(&stopped)
		if err != nil {
			return err
		}
		if stopped && !l.link.Paused {
			return errRestart
		}
		_, err = tx.Exec(ctx, `WITH earlier AS (SELECT FROM waybill.cursor WHERE link = $1 AND source = $2),
			raised AS (INSERT INTO waybill.cursor AS c (link, source) VALUES ($1, $2) ON CONFLICT (link, source) DO UPDATE SET epoch = c.epoch + 1)
			INSERT INTO waybill.lane AS l (link, source, phase) VALUES ($1, $2, 'new')
			ON CONFLICT (link, source) DO UPDATE SET phase = 'new' WHERE NOT EXISTS (SELECT FROM earlier)`, l.key.link, l.key.source)
		if err != nil {
			return err
		}
		return execute(ctx, l.conn, durably)
	})
	if err != nil {
		return fmt.Errorf("claim the lane to %s: %w", l.target.Name, err)
	}
	return evict(ctx, l.conn, writerLock, l.key)
}
