package state

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/site"
)

const (
	heartbeatEvery = time.Second
	pruneEvery     = time.Minute

	// A source that takes this long over one small insert counts as gone.
	heartbeatTimeout = 30 * time.Second
)

// HeartbeatTable is where each reader writes on its source.
var HeartbeatTable = pg.Name{Schema: "waybill", Name: "heartbeat"}

// Heartbeat is a row of that table. Every transaction below its snapshot's
// Xmin precedes it in the stream, so that is its horizon.
type Heartbeat struct {
	ID, Link string
	Snapshot change.Snapshot
}

// DecodeHeartbeat reads an inserted row. Its columns are text, which is the same in binary.
func DecodeHeartbeat(c change.Change) (Heartbeat, error) {
	values := c.New.Values(nil)
	if len(values) < 3 {
		return Heartbeat{}, errors.New("waybill.heartbeat has lost some of its columns")
	}
	snapshot, err := change.ParseSnapshot(string(values[2].Data))
	return Heartbeat{ID: string(values[0].Data), Link: string(values[1].Data), Snapshot: snapshot}, err
}

// Inserts reports a change that adds a row to a table.
func Inserts(c change.Change, table pg.Name) bool {
	return c.Op == change.Insert && c.Relation.Name == table.Name && c.Relation.Schema == table.Schema
}

// Heartbeats writes one link's heartbeats on one source shard. It is safe for concurrent use.
type Heartbeats struct {
	link    string
	latest  atomic.Pointer[change.Snapshot]
	stirred atomic.Pointer[time.Time]

	// One session, so that a restart of the source, which may have lost commits, is an error.
	mu   sync.Mutex
	conn *pgx.Conn
}

// OpenHeartbeats writes none yet. The caller must Close the result.
func OpenHeartbeats(ctx context.Context, source pg.Endpoint, link string) (*Heartbeats, error) {
	conn, err := source.ConnectWith(ctx, nil, "SET synchronous_commit = local") // a kept connection's warm caches are of more use to others
	if err != nil {
		return nil, err
	}
	return &Heartbeats{link: link, conn: conn}, nil
}

// Close ends the session.
func (h *Heartbeats) Close() { pg.Close(h.conn) }

// Latest is the snapshot of the last heartbeat written.
func (h *Heartbeats) Latest() *change.Snapshot { return h.latest.Load() }

// LastStirred is when a heartbeat last showed some other writer on the server. One must have been written.
func (h *Heartbeats) LastStirred() time.Time { return *h.stirred.Load() }

// Write commits a heartbeat, which also flushes every earlier commit, even an asynchronous one.
func (h *Heartbeats) Write(ctx context.Context, id string) (Heartbeat, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	// Lanes share the connection, so one that is cancelled must not break it.
	writeCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), heartbeatTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, cancel) })()
	var text string
	err := h.conn.QueryRow(writeCtx, "INSERT INTO waybill.heartbeat (id, link) VALUES ($1, $2) RETURNING snapshot", pg.Once, id, h.link).Scan(&text)
	if err != nil {
		return Heartbeat{}, fmt.Errorf("write a heartbeat on the source: %w", err)
	}
	snapshot, err := change.ParseSnapshot(text)
	if last := h.latest.Swap(&snapshot); last == nil || snapshot.Xmax != last.Xmax+1 || !slices.Equal(snapshot.Running, last.Running) {
		h.stirred.Store(new(time.Now()))
	}
	return Heartbeat{ID: id, Link: h.link, Snapshot: snapshot}, err
}

// Committed asks the source about a transaction that has ended.
func (h *Heartbeats) Committed(ctx context.Context, xid change.XID) (committed bool, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	err = h.conn.QueryRow(ctx, "SELECT coalesce(pg_xact_status($1::int8::text::xid8) = 'committed', false)", xid).Scan(&committed)
	return committed, err
}

// Run writes one every second, and prunes the old ones. inUse lists those that the
// lanes' cursors rest on, with "" for one that is not known. It never returns nil.
func (h *Heartbeats) Run(ctx context.Context, inUse func() []string) error {
	var pruned time.Time
	for {
		if err := pg.Sleep(ctx, heartbeatEvery); err != nil {
			return err
		}
		if _, err := h.Write(ctx, rand.Text()); err != nil {
			return err
		}
		if time.Since(pruned) > pruneEvery {
			pruned = time.Now()
			if err := h.prune(ctx, inUse()); err != nil {
				return fmt.Errorf("prune heartbeats: %w", err)
			}
		}
	}
}

// prune keeps the heartbeats that a cursor may rest on, and one in every ten
// minutes for a month, which is what resync --since looks up.
func (h *Heartbeats) prune(ctx context.Context, inUse []string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	_, err := h.conn.Exec(ctx, `DELETE FROM waybill.heartbeat WHERE id IN (
		SELECT id FROM (
			SELECT id, written_at, row_number() OVER (PARTITION BY date_bin('10 min', written_at, 'epoch') ORDER BY written_at) AS nth,
				CASE WHEN $3 THEN min(written_at) FILTER (WHERE id = ANY ($2)) OVER () END AS oldest_in_use
			FROM waybill.heartbeat WHERE link = $1) h
		WHERE id <> ALL ($2) AND (nth > 1 OR written_at < now() - interval '31 days')
			AND written_at < greatest(oldest_in_use - interval '10 min', now() - interval '1 day'))`, h.link, inUse,
		!slices.Contains(inUse, ""))
	if err != nil {
		return err
	}
	if err := site.PruneBarriers(ctx, h.conn); err != nil {
		return err
	}
	return schema.PruneLog(ctx, h.conn)
}

// Beat writes one heartbeat, for a command that has no reader. A lane that has reached the position has all before it.
func (l *Link) Beat(ctx context.Context, source *pgx.Conn) (at change.LSN, err error) {
	err = source.QueryRow(ctx, `INSERT INTO waybill.heartbeat (id, link) VALUES ($1, $2)
		RETURNING (pg_current_wal_insert_lsn() - '0/0')::int8, set_config('synchronous_commit', 'local', true)`,
		pgx.QueryExecModeExec, rand.Text(), l.ID).Scan(&at, nil)
	return at, err
}

// HorizonAt is a horizon below which everything ended before a time, or 0 if none is on record.
func HorizonAt(ctx context.Context, q pg.Querier, link string, t time.Time) (horizon change.XID, err error) {
	err = q.QueryRow(ctx, `SELECT coalesce(max(split_part(snapshot, ':', 1)::int8), 0) FROM waybill.heartbeat
		WHERE link = $1 AND written_at <= $2`, link, t).Scan(&horizon)
	return horizon, err
}

// HasHeartbeat reports whether a source still has a heartbeat, and where its log ends.
func HasHeartbeat(ctx context.Context, q pg.Querier, id string) (has bool, end change.LSN, err error) {
	err = q.QueryRow(ctx, "SELECT EXISTS (SELECT FROM waybill.heartbeat WHERE id = $1), (pg_current_wal_lsn() - '0/0')::int8", pg.Once, id).Scan(&has, &end)
	return has, end, err
}
