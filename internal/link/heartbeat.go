package link

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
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

var heartbeatTable = pg.Name{Schema: "waybill", Name: "heartbeat"}

// heartbeat is a row of waybill.heartbeat. Every transaction below its
// snapshot's Xmin precedes it in the stream, so that is its horizon.
type heartbeat struct {
	id, link string
	snapshot change.Snapshot
}

// decodeHeartbeat reads an inserted row. Its columns are text, which is the same in binary.
func decodeHeartbeat(c change.Change) (heartbeat, error) {
	values := c.New.Values(nil)
	if len(values) < 3 {
		return heartbeat{}, errors.New("waybill.heartbeat has lost some of its columns")
	}
	snapshot, err := change.ParseSnapshot(string(values[2].Data))
	return heartbeat{id: string(values[0].Data), link: string(values[1].Data), snapshot: snapshot}, err
}

func inserts(c change.Change, table pg.Name) bool {
	return c.Op == change.Insert && c.Relation.Name == table.Name && c.Relation.Schema == table.Schema
}

// heartbeats writes one link's heartbeats on one source shard.
type heartbeats struct {
	link   string
	latest atomic.Pointer[change.Snapshot]

	mu   sync.Mutex
	conn *pgx.Conn
}

func openHeartbeats(ctx context.Context, source pg.Endpoint, link string) (*heartbeats, error) {
	conn, err := source.ConnectWith(ctx, source.Config()) // a spare's warm caches are of more use to others
	if err != nil {
		return nil, err
	}
	h := &heartbeats{link: link, conn: conn}
	// Flushing locally also flushes every earlier commit, even an asynchronous one.
	if _, err = conn.Exec(ctx, "SET synchronous_commit = local"); err == nil {
		_, err = h.write(ctx, rand.Text())
	}
	if err != nil {
		h.close()
		return nil, err
	}
	return h, nil
}

func (h *heartbeats) close() { pg.Close(h.conn) }

func (h *heartbeats) write(ctx context.Context, id string) (heartbeat, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	// Lanes share the connection, so one that is cancelled must not break it.
	writeCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), heartbeatTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, cancel) })()
	var text string
	err := h.conn.QueryRow(writeCtx, "INSERT INTO waybill.heartbeat (id, link) VALUES ($1, $2) RETURNING snapshot", id, h.link).Scan(&text)
	if err != nil {
		return heartbeat{}, fmt.Errorf("write a heartbeat on the source: %w", err)
	}
	snapshot, err := change.ParseSnapshot(text)
	h.latest.Store(&snapshot)
	return heartbeat{id: id, link: h.link, snapshot: snapshot}, err
}

// committed asks the source about a transaction that has ended.
func (h *heartbeats) committed(ctx context.Context, xid change.XID) (committed bool, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	err = h.conn.QueryRow(ctx, "SELECT coalesce(pg_xact_status($1::int8::text::xid8) = 'committed', false)", xid).Scan(&committed)
	return committed, err
}

func (h *heartbeats) run(ctx context.Context, lanes *pins) error {
	var pruned time.Time
	for {
		if err := pg.Sleep(ctx, heartbeatEvery); err != nil {
			return err
		}
		if _, err := h.write(ctx, rand.Text()); err != nil {
			return err
		}
		if time.Since(pruned) > pruneEvery {
			pruned = time.Now()
			if err := h.prune(ctx, lanes); err != nil {
				return fmt.Errorf("prune heartbeats: %w", err)
			}
		}
	}
}

// prune keeps the heartbeats that a cursor may rest on, and one in every ten
// minutes for a month, which is what resync --since looks up.
func (h *heartbeats) prune(ctx context.Context, lanes *pins) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	inUse, allKnown := lanes.heartbeats()
	_, err := h.conn.Exec(ctx, `DELETE FROM waybill.heartbeat WHERE id IN (
		SELECT id FROM (
			SELECT id, written_at, row_number() OVER (PARTITION BY date_bin('10 min', written_at, 'epoch') ORDER BY written_at) AS nth,
				CASE WHEN $3 THEN min(written_at) FILTER (WHERE id = ANY ($2)) OVER () END AS oldest_in_use
			FROM waybill.heartbeat WHERE link = $1) h
		WHERE id <> ALL ($2) AND (nth > 1 OR written_at < now() - interval '31 days')
			AND written_at < greatest(oldest_in_use - interval '10 min', now() - interval '1 day'))`, h.link, inUse, allKnown)
	if err != nil {
		return err
	}
	if err := site.PruneBarriers(ctx, h.conn); err != nil {
		return err
	}
	return schema.PruneLog(ctx, h.conn)
}

// horizonAt is a horizon below which everything ended before a time, or 0 if none is on record.
func horizonAt(ctx context.Context, q pg.Querier, link string, t time.Time) (horizon change.XID, err error) {
	err = q.QueryRow(ctx, `SELECT coalesce(max(split_part(snapshot, ':', 1)::int8), 0) FROM waybill.heartbeat
		WHERE link = $1 AND written_at <= $2`, link, t).Scan(&horizon)
	return horizon, err
}
