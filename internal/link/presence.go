package link

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// A node lets go of its lanes between two sessions. So that a command can tell
// that from no node at all, each reader shares a lock on its source while it lives.
const presenceLock = 1463900505

const (
	// nodePatience is how long, in all, a command leaves a lane free for a node that is not using it.
	nodePatience = 2 * retryLimit
	nodePoll     = 20 * time.Millisecond
)

var errNodeAbout = errors.New("a node is about to claim the lane")

// announce shows the reader's presence for as long as conn lasts. It reports false if it cannot yet.
func (r *reader) announce(ctx context.Context, conn *pgx.Conn) (bool, error) {
	l := r.link.Load()
	if l == nil || r.forCommand || l.keys[r.shard] == "" {
		return false, nil
	}
	_, err := conn.Exec(ctx, "SELECT pg_advisory_lock_shared($1, $2)", presenceLock, l.lane(r.shard).lockKey())
	return err == nil, err
}

// awaitOwner waits until a lane has an owner, and returns the patience that is left.
func (l *link) awaitOwner(ctx context.Context, source, target int, patience time.Duration) (time.Duration, error) {
	deadline := time.Now().Add(patience)
	err := l.To.Shards[target].With(ctx, func(conn *pgx.Conn) (err error) {
		for owned := false; !owned && err == nil && time.Now().Before(deadline); {
			if err = pg.Sleep(ctx, nodePoll); err == nil {
				owned, err = isOwned(ctx, conn, l.lane(source))
			}
		}
		return err
	})
	return time.Until(deadline), err
}
