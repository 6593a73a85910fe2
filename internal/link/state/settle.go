package state

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/link/share"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// Settle returns once every lane has applied all that was committed before the call.
// Lanes answer one by one, so a range that goes to one that has answered is asked about again.
func (l *Link) Settle(ctx context.Context, patience Patience) error {
	var unsettledSince time.Time
	for {
		before, unread := l.Owners(ctx)
		if _, err := (Question[None, None]{Kind: Settle, Patience: patience}).AskAll(ctx, l); err != nil {
			return err
		}
		after, err := l.Owners(ctx)
		err = errors.Join(unread, err, l.requireClaimed(ctx))
		switch {
		case err == nil && slices.EqualFunc(before, after, slices.Equal):
			return nil
		case err == nil:
			unsettledSince = time.Time{}
		case unsettledSince.IsZero():
			unsettledSince = time.Now()
		case !pg.Unavailable(err) && !errors.Is(err, share.ErrSourceMoving):
			return err
		case !patience.Always && time.Since(unsettledSince) > CommandPatience:
			return err
		}
		if err := pg.Sleep(ctx, 100*time.Millisecond); err != nil {
			return err
		}
	}
}

// Owners lists the keys of each shard in each placement of both sites.
func (s Spec) Owners(ctx context.Context) (owned []keyspace.Set, err error) {
	for _, side := range []site.Site{s.From, s.To} {
		m, err := side.Load(ctx)
		if errors.Is(err, site.ErrNoMap) {
			continue // a lane will store it
		} else if err != nil {
			return nil, err
		}
		for _, placed := range m.Placements() {
			for _, shard := range side.ShardNames() {
				owned = append(owned, placed.Owned(shard))
			}
		}
	}
	return owned, nil
}

// requireClaimed fails while some range's changes are missing, and no lane owes them.
func (l *Link) requireClaimed(ctx context.Context) error {
	if len(l.From.Placements) == 0 {
		return nil
	}
	return OnEach(ctx, l.To, "look for ranges that have yet to arrive", func(conn *pgx.Conn) error {
		var abandoned bool
		err := conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM waybill.reached WHERE link = $1 AND abandoned)", pg.Once, l.ID).Scan(&abandoned)
		if abandoned {
			return share.ErrSourceMoving
		}
		return err
	})
}
