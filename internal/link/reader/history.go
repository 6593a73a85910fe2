package reader

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/history"
)

// expireHistory drops the history that has had its time: on the targets, and on
// the source, which has some if it was a target once. A failure costs only space.
func (u *upkeep) expireHistory(ctx context.Context, now bool) {
	link := u.source.Link
	every := time.Minute
	if link.KeepsHistory() {
		every = min(every, link.HistoryKeep()/8)
	}
	if link.HistoryMS == 0 || !now && time.Since(u.expiredAt) < every {
		return
	}
	u.expiredAt = time.Now()
	err := history.Tend(ctx, u.conn)
	for _, h := range u.feed.lanes() {
		err = errors.Join(err, h.Target.Briefly(ctx, func(conn *pgx.Conn) error { return history.Tend(ctx, conn) }))
	}
	if err != nil && ctx.Err() == nil {
		u.source.Log.Warn("could not drop history that has expired", "error", err)
	}
}
