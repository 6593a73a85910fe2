package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// Slot is the state of a replication slot. The zero value is a slot that does not exist.
type Slot struct {
	Exists    bool
	Usable    bool // it still has the WAL and the catalog rows that it needs
	Confirmed change.LSN
	Retained  int64 // bytes of WAL that it keeps on the source
	Behind    int64 // bytes of WAL past Confirmed
}

// ReadSlot describes a slot of the present database.
func ReadSlot(ctx context.Context, q pg.Querier, name string) (Slot, error) {
	slot := Slot{Exists: true}
	// to_jsonb reaches the columns that older servers lack.
	err := q.QueryRow(ctx, `SELECT
			coalesce(wal_status <> 'lost' AND confirmed_flush_lsn IS NOT NULL AND to_jsonb(s)->>'invalidation_reason' IS NULL, false),
			coalesce(confirmed_flush_lsn - '0/0', 0)::int8,
			coalesce(pg_current_wal_lsn() - restart_lsn, 0)::int8, coalesce(pg_current_wal_lsn() - confirmed_flush_lsn, 0)::int8
		FROM pg_replication_slots s WHERE slot_name = $1 AND database = current_database()`, pg.Once, name).
		Scan(&slot.Usable, &slot.Confirmed, &slot.Retained, &slot.Behind)
	if errors.Is(err, pgx.ErrNoRows) {
		return Slot{}, nil
	}
	if err != nil {
		return Slot{}, fmt.Errorf("read slot %s: %w", name, err)
	}
	return slot, nil
}

// CreateSlot makes a slot, once every write transaction now open in the cluster
// has ended. From PostgreSQL 17 on, standbys can keep a copy of it.
func CreateSlot(ctx context.Context, q pg.Querier, name string) error {
	conn := pg.ConnOf(q)
	sql := "SELECT pg_create_logical_replication_slot($1, 'pgoutput')"
	if pg.Major(conn.PgConn()) >= 17 {
		sql = "SELECT pg_create_logical_replication_slot($1, 'pgoutput', failover => true)"
	}
	config, pid := conn.Config(), conn.PgConn().PID()
	stop := task.Background(ctx, func(ctx context.Context) { reportWait(ctx, config, pid, name) })
	defer stop()
	if _, err := q.Exec(ctx, sql, pg.Once, name); err != nil {
		return fmt.Errorf("create slot %s: %w", name, err)
	}
	return nil
}

// blockersSQL says who holds a session up. What the role may not see is left out.
const blockersSQL = `SELECT coalesce(pg_catalog.string_agg(CASE b WHEN 0 THEN 'a prepared transaction' ELSE pg_catalog.concat('process ', b,
		' in database ' || a.datname, ', open for ' || (pg_catalog.now() - a.xact_start)::interval(0), ', waiting on ' || a.wait_event) END, '; '), '')
	FROM pg_catalog.unnest(pg_catalog.pg_blocking_pids($1)) b LEFT JOIN pg_catalog.pg_stat_activity a ON a.pid = b`

// reportWait names the transaction that a new slot waits for, until ctx ends.
func reportWait(ctx context.Context, config *pgx.ConnConfig, pid uint32, slot string) {
	for pause := 3 * time.Second; pg.Sleep(ctx, pause) == nil; pause = time.Minute {
		var blockers string
		if conn, err := pgx.ConnectConfig(ctx, config); err == nil {
			_ = conn.QueryRow(ctx, blockersSQL, pid).Scan(&blockers) // the wait is worth reporting without a name too
			pg.Close(conn)
		}
		if ctx.Err() == nil {
			slog.Info("waiting for the source's open transactions to end, to create a slot", "slot", slot, "for", cmp.Or(blockers, "unknown"))
		}
	}
}

// ReleaseSlot ends the session that is using a slot, such as that of a node that hangs.
func ReleaseSlot(ctx context.Context, q pg.Querier, name string) error {
	for attempt := 0; ; attempt++ {
		tag, err := q.Exec(ctx, `SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots
			WHERE slot_name = $1 AND database = current_database() AND active`, pg.Once, name)
		if err == nil && tag.RowsAffected() > 0 {
			err = pg.Sleep(ctx, pg.Backoff(attempt, 5*time.Millisecond, time.Second))
		} else if err == nil {
			return nil
		}
		if err != nil {
			return fmt.Errorf("release slot %s: %w", name, err)
		}
	}
}

// copyInfix joins a slot's name and a process id in the name of a temporary copy.
const copyInfix = "_read_"

// EndCopies ends the sessions whose copies of a slot are more than limit bytes
// behind. A frozen reader's copy keeps WAL however far the slot itself has moved.
func EndCopies(ctx context.Context, q pg.Querier, name string, limit int64) error {
	_, err := q.Exec(ctx, `SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots
		WHERE temporary AND starts_with(slot_name, $1) AND pg_current_wal_lsn() - confirmed_flush_lsn > $2::int8`, pg.Once, name+copyInfix, limit)
	if err != nil {
		return fmt.Errorf("end the copies of slot %s: %w", name, err)
	}
	return nil
}

// DropSlot removes a slot, even one in use. A slot that does not exist is no error.
func DropSlot(ctx context.Context, q pg.Querier, name string) error {
	for {
		if err := ReleaseSlot(ctx, q, name); err != nil {
			return err
		}
		_, err := q.Exec(ctx, `SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots
			WHERE slot_name = $1 AND database = current_database()`, pg.Once, name)
		switch code := pg.Code(err); {
		case err == nil || code == pg.UndefinedObject:
			return nil
		case code != pg.ObjectInUse:
			return fmt.Errorf("drop slot %s: %w", name, err)
		}
	}
}

// AdvanceSlot confirms a position on a slot that nothing is streaming from.
func AdvanceSlot(ctx context.Context, q pg.Querier, name string, to change.LSN) error {
	_, err := q.Exec(ctx, `SELECT pg_replication_slot_advance(slot_name, $2::pg_lsn) FROM pg_replication_slots
		WHERE slot_name = $1 AND confirmed_flush_lsn < $2::pg_lsn`, name, to.String())
	if err != nil {
		return fmt.Errorf("advance slot %s: %w", name, err)
	}
	return nil
}
