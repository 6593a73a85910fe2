package site

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/serial"
)

// BarrierTable is the table whose inserted rows are barriers. A link publishes it.
var BarrierTable = pg.Name{Schema: "waybill", Name: "barriers"}

// BarrierColumn is the column of BarrierTable that serial.ParseBarrier reads.
const BarrierColumn = "barrier"

// WriteBarrier puts a barrier in a shard's log, in the transaction that changes what the shard owns.
func WriteBarrier(ctx context.Context, tx pgx.Tx, b serial.Barrier) error {
	data, err := b.Encode()
	if err == nil {
		_, err = tx.Exec(ctx, "INSERT INTO waybill.barriers (barrier) VALUES ($1)", string(data))
	}
	if err != nil {
		return fmt.Errorf("write the barrier that %ss epoch %d: %w", b.Kind, b.Epoch, err)
	}
	return nil
}

// PruneBarriers deletes the barriers that every slot of the database has passed.
// Links read barriers from the log, so the rows are only a record for people.
func PruneBarriers(ctx context.Context, q pg.Querier) error {
	if version, err := pg.Version(ctx, q, Component); err != nil || version == 0 {
		return err
	}
	_, err := q.Exec(ctx, `DELETE FROM waybill.barriers WHERE NOT EXISTS (SELECT FROM pg_replication_slots
		WHERE database = current_database() AND wal_status <> 'lost' AND confirmed_flush_lsn <= written_at)`)
	if err != nil {
		return fmt.Errorf("delete old barriers: %w", err)
	}
	return nil
}

// View is what the placement says about one source shard, for a lane that resumes from its snapshot.
func (p *Placed) View(shard string) serial.View {
	var view serial.View
	for _, r := range p.Ranges {
		ended := r.Epoch - 1
		if r.Closed() {
			ended++
		}
		view.Ended = view.Ended.With(r.Interval, ended)
		if r.OwnedBy(shard) {
			view.Owned = view.Owned.With(r.Interval, r.Epoch)
		}
	}
	return view
}
