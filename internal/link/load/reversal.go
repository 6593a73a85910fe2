package load

import (
	"context"
	"crypto/rand"
	"errors"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/share"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/schema"
)

// ErrMovedOn reports that the source's schema or shard map is no longer that of a start.
var ErrMovedOn = errors.New("the source has changed since its start was marked")

// Reversal starts new lanes whose targets have the tables and the rows already, from having been the source.
// Of its steps only Mark needs both sides equal, and it is the one that is quick.
type Reversal struct {
	Source *source.Shard
	Lanes  []*lane.Lane

	surveyed *loading
}

// Survey stores the source's schema as the lanes' own. It leaves alone whatever the targets' users see.
func (r *Reversal) Survey(ctx context.Context) error {
	ld := &loading{}
	err := r.Source.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		ld.Snapshot = &source.Snapshot{Conn: conn}
		return r.Source.AwaitOwner(ctx, lane.AwaitingMove(r.Lanes), func() error { return ld.take(ctx, r.Source) })
	})
	if err != nil {
		return err
	}
	for _, l := range r.Lanes {
		if err := l.Mirror.Survey(ctx, ld.Catalog); err != nil {
			return err
		}
	}
	r.surveyed = ld
	return nil
}

// Mark describes the source as it is now. conn is connected to it.
func (r *Reversal) Mark(ctx context.Context, conn *pgx.Conn) (state.Start, error) {
	start, err := r.look(ctx, conn)
	if err == nil && !r.covers(start) {
		// A table that is new since the survey must be in the stream from its first write.
		if _, err := r.Source.Publish(ctx, conn); err != nil {
			return start, err
		}
		start, err = r.look(ctx, conn)
	}
	if err != nil {
		return start, err
	}
	after, err := r.Source.Beats.Write(ctx, rand.Text())
	start.Until, start.Landmark.Heartbeat = after.Snapshot.Xmax, after.ID
	return start, err
}

func (r *Reversal) look(ctx context.Context, conn *pgx.Conn) (start state.Start, err error) {
	s := r.Source
	start.Landmark = cursor.Landmark{Cluster: s.History.Cluster, Timeline: s.History.Timeline}
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		const sql = "SELECT s::text, pg_snapshot_xmin(s)::text::int8, now() FROM pg_current_snapshot() s"
		if err := tx.QueryRow(ctx, sql).Scan(&start.Snapshot, &start.Landmark.Horizon, &start.Time); err != nil {
			return err
		}
		ranges, err := share.ReadSourceMap(ctx, tx, s.Link.From, s.Endpoint.Name)
		if err != nil {
			return err
		}
		start.MapVersion = ranges.Version()
		start.Fingerprint, err = schema.Fingerprint(ctx, tx)
		return err
	})
	return start, err
}

func (r *Reversal) covers(start state.Start) bool {
	ld := r.surveyed
	return ld != nil && ld.Fingerprint == start.Fingerprint && ld.ranges.Version() == start.MapVersion
}

// Claim gives the lanes their ranges as of a start. The error may be ErrMovedOn.
func (r *Reversal) Claim(ctx context.Context, start state.Start) error {
	if !r.covers(start) {
		if err := r.Survey(ctx); err != nil {
			return err
		}
	}
	if !r.covers(start) {
		return ErrMovedOn
	}
	for _, l := range r.Lanes {
		if err := l.TakeOver(ctx, r.surveyed.ranges); err != nil {
			return err
		}
	}
	return nil
}

// Begin sets the lanes to stream from that start. The source may have taken writes since.
// It follows every shard's Claim, since no ship time is stored while a range that once moved has no lane.
func (r *Reversal) Begin(ctx context.Context, start state.Start) error {
	snapshot, err := change.ParseSnapshot(start.Snapshot)
	if err != nil {
		return err
	}
	loaded := cursor.Loaded{Snapshot: snapshot, Until: start.Until, Landmark: start.Landmark}
	for _, l := range r.Lanes {
		if err := l.Mirror.Accept(ctx); err != nil {
			return err
		}
		if err := l.ClaimUnstreamed(ctx); err != nil {
			return err
		}
		l.Note(cursor.Reconciled{}, loaded, cursor.Adopted(start.Time))
		if err := match(ctx, l, r.surveyed.Snapshot); err != nil {
			return err
		}
	}
	return nil
}
