package state

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// Topics is how a link carries its source's topics, which are another job's. timers.Carrier describes the methods.
// Each link argument is the ID of the link that leads, or led, to the standbys.
type Topics interface {
	Forwarder(link string, source, target pg.Endpoint, position int) func(context.Context, change.Change) (*change.Change, error)
	Copy(ctx context.Context, link string, from, to site.Site, shipped func(context.Context) error) error

	Check(ctx context.Context, from, to site.Site) ([]pg.Finding, error)
	Drain(ctx context.Context, link string, from, to site.Site) error
	TakeOver(ctx context.Context, link string, to site.Site) error
	Follow(ctx context.Context, link string, from, to site.Site) error

	Forget(ctx context.Context, link string, target *pgx.Conn) error
	Keep(ctx context.Context, link string, to site.Site) error
}

// CarriesTopics is false for a link of some named tables, since the rest of the application stays on its source.
func (s Spec) CarriesTopics(r Row) bool { return s.Topics != nil && len(r.Included) == 0 }

// AwaitShipped waits until every lane has passed what its source has committed. The next heartbeat takes it there.
func (l *Link) AwaitShipped(ctx context.Context) error {
	positions := make([]change.LSN, len(l.From.Shards))
	for i, shard := range l.From.Shards {
		err := shard.Briefly(ctx, func(conn *pgx.Conn) error {
			return conn.QueryRow(ctx, "SELECT (pg_current_wal_insert_lsn() - '0/0')::int8").Scan(&positions[i])
		})
		if err != nil {
			return err
		}
	}
	return OnEach(ctx, l.To, "wait for the lanes", func(conn *pgx.Conn) error {
		for source := 0; source < len(positions); {
			lane, err := l.Lane(source).Read(ctx, conn)
			if err != nil {
				return err
			}
			if lane.Last.LSN >= positions[source] {
				source++
			} else if err := pg.Sleep(ctx, 100*time.Millisecond); err != nil {
				return err
			}
		}
		return nil
	})
}
