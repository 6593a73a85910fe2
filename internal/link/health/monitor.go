package health

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// readAsMonitor is read for a role that may not see the link's tables, since those quote users' rows.
func (f *laneFacts) readAsMonitor(ctx context.Context, conn *pgx.Conn, key state.LaneKey, ignored pg.IgnoreList) (err error) {
	var seen struct {
		Position struct {
			LSN         uint64    `json:"lsn"`
			ShipTime    time.Time `json:"ship_time"`
			RowsApplied int64     `json:"rows_applied"`
		} `json:"position"`
		Record     cursor.Record  `json:"record"`
		Report     job.Status     `json:"report"`
		Verdict    *state.Verdict `json:"verdict"`
		Unfollowed []string       `json:"unfollowed"` // for each, the entry that would ignore it, if it is an alarm
	}
	err = conn.QueryRow(ctx, "SELECT waybill.monitor_lane($1, $2, $3, $4)", key.Link, key.Source, key.Job().Name, int16(schema.Complete)).Scan(&seen)
	if err != nil {
		return fmt.Errorf("read the link as a member of pg_monitor: %w", err)
	}
	f.stored.Record, f.report, f.verdict = seen.Record, seen.Report, seen.Verdict
	f.stored.Last.LSN, f.stored.ShipTime, f.stored.RowsApplied = change.LSN(seen.Position.LSN), seen.Position.ShipTime, seen.Position.RowsApplied
	for _, text := range seen.Unfollowed {
		const hidden = "a schema change that this role may not see"
		if entry, err := pg.ParseIgnore(text); err != nil {
			f.unfollowed.Lines = append(f.unfollowed.Lines, hidden)
		} else if !ignored.Covers(entry) {
			line := entry.String() + " was not followed" + entry.Hint()
			f.unfollowed.Lines, f.unfollowed.Alarm = append(f.unfollowed.Lines, line), cmp.Or(f.unfollowed.Alarm, line)
		}
	}
	f.hidden = true
	f.report.Owned, err = key.Job().Owned(ctx, conn)
	return err
}
