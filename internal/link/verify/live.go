package verify

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/sequence"
)

// Live is a lane that a reader is feeding. It is held only while the target's snapshot is taken, or rows are repaired.
type Live struct {
	Lane *lane.Handle

	// AtSyncPoint runs work with the lane held at exactly a snapshot that it takes on conn.
	// It fails for a lane that is stuck, or waits for other source shards' DDL.
	AtSyncPoint func(ctx context.Context, conn *pgx.Conn, work func(*lane.Lane, *source.Snapshot) error) error

	// Sequences returns them as they were last set on the target.
	Sequences func() []sequence.Position
}

// Verify uses this many connections to each side; 0 picks a number.
func (e Live) Verify(ctx context.Context, options state.VerifyOptions, workers int) (*reconcile.Report, error) {
	return verifier{lane: e.Lane, still: e, options: options, workers: workers}.run(ctx)
}

func (e Live) look(ctx context.Context, in *instant) error {
	sequences := e.Sequences()
	err := e.AtSyncPoint(ctx, in.sourceConn, func(l *lane.Lane, snapshot *source.Snapshot) (err error) {
		in.source, in.takenAt, in.standing, in.stale = snapshot.Export, time.Now(), l.Standing(), l.Stored().Stale
		in.target, err = pg.ExportSnapshot(ctx, in.targetConn)
		return err
	})
	if err == nil && sequences != nil {
		in.sequences, err = sequence.Surviving(ctx, in.sourceConn, sequences)
	}
	return err
}

func (e Live) hold(ctx context.Context, work func(*lane.Lane, pg.Export, func(change.OID) bool) error) error {
	return e.Lane.Source.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		return e.AtSyncPoint(ctx, conn, func(l *lane.Lane, snapshot *source.Snapshot) error {
			return work(l, snapshot.Export, l.Stored().IsStale)
		})
	})
}
