package link

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// live examines a lane that a feed is applying. The lane is held only while the target's snapshot is taken.
type live struct {
	feed *feed
	lane *lane
}

func (e live) look(ctx context.Context, v *view) error {
	sequences := e.feed.sequences.Load()
	err := e.feed.holdLane(ctx, e.lane, v.sourceConn, func(p *syncPoint) (err error) {
		if e.lane.waiting != "" {
			return errors.New("the lane is waiting: " + e.lane.waiting)
		}
		v.source, v.takenAt, v.standing, v.stale = p.snapshot, time.Now(), *e.lane.shared.Load(), slices.Clone(e.lane.record.Stale)
		v.target, err = pg.ExportSnapshot(ctx, v.targetConn)
		return err
	})
	if err == nil && sequences != nil {
		v.sequences, err = schema.SurvivingSequences(ctx, v.sourceConn, *sequences)
	}
	return err
}

func (e live) mend(ctx context.Context, work func(pg.Export, func(change.OID) bool) error) error {
	return e.feed.source.With(ctx, func(conn *pgx.Conn) error {
		return e.feed.holdLane(ctx, e.lane, conn, func(p *syncPoint) error { return work(p.snapshot, e.lane.record.isStale) })
	})
}
