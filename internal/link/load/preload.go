package load

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/fault"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// A lane that is held applies nothing. So a large table is first loaded with the lane
// streaming, and the next sync point adds only what has changed in it meanwhile.

// largeTable takes about as long to load as one more sync point takes to make.
const largeTable = 4 << 20

// postpone takes the large tables out of those that are owed, and leaves them to a Preload.
func postpone(ctx context.Context, l *lane.Lane, snapshot *source.Snapshot, owed []schema.Leaf) (rest []schema.Leaf, large []change.OID, err error) {
	var streamed []change.OID
	for _, leaf := range owed {
		if snapshot.Published.Membership[leaf.OID] != 0 {
			streamed = append(streamed, leaf.OID)
		}
	}
	if len(streamed) == 0 || !l.Source.Layout.Plain() { // or a move could change the lane's share meanwhile
		return owed, nil, nil
	}
	err = l.Source.Endpoint.Briefly(ctx, func(conn *pgx.Conn) error {
		return pg.ReadAndUnlock(ctx, conn, func() error {
			return conn.QueryRow(ctx, "SELECT ARRAY(SELECT id FROM unnest($1::oid[]) id WHERE pg_table_size(id) > $2)",
				pg.Once, streamed, largeTable).Scan(&large)
		})
	})
	if err != nil && !pg.Locked(err) {
		return nil, nil, fmt.Errorf("measure the tables to load: %w", err)
	}
	if len(large) == 0 {
		return owed, nil, nil
	}
	l.Preload = &lane.Preload{
		Fingerprint: snapshot.Fingerprint, Published: snapshot.Published.Membership, Horizon: snapshot.Xmin, Changed: map[change.OID]bool{},
	}
	for _, table := range large {
		l.Preload.Changed[table] = false
	}
	return slices.DeleteFunc(owed, func(leaf schema.Leaf) bool { return slices.Contains(large, leaf.OID) }), large, nil
}

// Preloader returns the work that Align has left for after the lane's release, or nil.
// If that fails, the next Align does the whole of it, and reports the trouble.
func Preloader(l *lane.Lane, snapshot *source.Snapshot) func(context.Context) {
	preload, job := l.Preload, l.Job(snapshot.Export)
	if preload == nil {
		return nil
	}
	leaves := slices.DeleteFunc(l.Leaves(), func(leaf schema.Leaf) bool {
		_, loading := preload.Changed[leaf.OID]
		return !loading
	})
	scopes := l.Layout().Scopes(leaves, l.Target.Name)
	return func(ctx context.Context) {
		_, err := job.Equalize(ctx, scopes)
		if err == nil {
			err = fault.At(ctx, "preloaded")
		}
		preload.Done.Store(err == nil)
	}
}

// finishPreload reconciles the tables that a Preload has loaded, and returns the others.
func (r *reconciler) finishPreload(ctx context.Context, preload *lane.Preload, snapshot *source.Snapshot, owed []schema.Leaf) ([]schema.Leaf, error) {
	if !preload.Done.Load() || preload.Fingerprint != snapshot.Fingerprint { // DDL can change rows under their old xmin
		return owed, nil
	}
	var changed, others []schema.Leaf
	for _, leaf := range owed {
		switch skipped, loaded := preload.Changed[leaf.OID]; {
		case !loaded || preload.Published[leaf.OID] != snapshot.Published.Membership[leaf.OID]:
			others = append(others, leaf)
		case skipped:
			changed = append(changed, leaf)
		}
	}
	return others, r.recover(ctx, changed, preload.Horizon)
}
