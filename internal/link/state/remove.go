package state

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/pg"
	"waybill/internal/publish"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
	"waybill/internal/unstreamed"
)

// SetPaused pauses or resumes the link on one target shard. After a pause nothing more commits there.
func (l *Link) SetPaused(ctx context.Context, conn *pgx.Conn, paused bool) error {
	if err := l.Store(ctx, conn); err != nil {
		return err
	}
	tag, err := conn.Exec(ctx, "UPDATE waybill.link SET paused = $2 WHERE id = $1 AND paused <> $2", l.ID, paused)
	if err != nil || !paused && tag.RowsAffected() == 0 {
		return err
	}
	return l.interrupt(ctx, conn)
}

// interrupt starts a new epoch for every lane into one target shard. Their owners
// can commit nothing more, and start again from what is stored.
func (l *Link) interrupt(ctx context.Context, conn *pgx.Conn) error {
	for _, key := range l.Lanes() {
		// The owner may have just left the cursor locked by a prepared transaction.
		err := pg.RetryLocked(ctx, "interrupt a lane", func() error {
			if err := key.SettleInDoubt(ctx, conn, l.To.Home()); err != nil && pg.Code(err) != pg.UndefinedObject {
				return err
			}
			_, err := conn.Exec(ctx, "SET LOCAL lock_timeout = '1s'; "+key.Job().InterruptSQL())
			return err
		})
		if err != nil {
			return fmt.Errorf("interrupt a lane: %w", err)
		}
		if err := key.Job().EvictWriters(ctx, conn); err != nil {
			return err
		}
	}
	return nil
}

// StopForGood keeps any node from taking up the lanes into one shard again, and ends those that have them.
func (l *Link) StopForGood(ctx context.Context, conn *pgx.Conn) error {
	return pg.IfInstalled(ctx, conn, TargetTables, func() error {
		if _, err := conn.Exec(ctx, "UPDATE waybill.link SET dropping = true WHERE id = $1", l.ID); err != nil {
			return err
		}
		for _, key := range l.Lanes() {
			if err := key.Job().EvictOwner(ctx, conn); err != nil {
				return err
			}
		}
		return l.interrupt(ctx, conn)
	})
}

// Forget removes the link from one target shard. Its own row goes last, so that an interrupted drop can be found again.
func (r Row) Forget(ctx context.Context, conn *pgx.Conn) error {
	return pg.IfInstalled(ctx, conn, TargetTables, func() error { return r.erase(ctx, conn) })
}

func (r Row) erase(ctx context.Context, conn *pgx.Conn) error {
	if err := pg.Migrate(ctx, conn, TargetTables); err != nil { // only the latest tables can be removed
		return err
	}
	if err := schema.Release(ctx, conn, r.ID); err != nil {
		return err
	}
	if err := schema.Forget(ctx, conn, r.ID); err != nil {
		return err
	}
	if err := unstreamed.Forget(ctx, conn, r.ID); err != nil {
		return err
	}
	for _, key := range r.Lanes() {
		if err := errors.Join(reconcile.ForgetCopy(ctx, conn, key.CopyID()), key.Job().Forget(ctx, conn)); err != nil {
			return err
		}
	}
	var sql string
	for _, table := range []string{"verdict", "global_horizon", "reached", "lane", "cursor"} {
		sql += fmt.Sprintf("DELETE FROM waybill.%s WHERE link = %s;", table, pg.Literal(r.ID))
	}
	if _, err := conn.Exec(ctx, sql+"DELETE FROM waybill.link WHERE id = "+pg.Literal(r.ID)); err != nil {
		return err
	}
	// The last link to leave takes the tables with it. The lock keeps a new one from arriving meanwhile.
	return pg.LockLinks.Holding(ctx, conn, func() error {
		if others, err := ReadRows(ctx, conn); err != nil || len(others) > 0 {
			return err
		}
		if err := pg.Remove(ctx, conn, schema.MirrorComponent, reconcile.Component, unstreamed.Component, TargetTables); err != nil {
			return err
		}
		return forgetUndone(ctx, conn)
	})
}

// Discard removes a link that is not in use from one shard, whichever side of it that is.
func Discard(ctx context.Context, conn *pgx.Conn, spec Spec, id string) error {
	links, err := ReadRows(ctx, conn)
	if err != nil {
		return err
	}
	if at := slices.IndexFunc(links, func(l Row) bool { return l.ID == id }); at >= 0 {
		l := &Link{Spec: spec, Row: links[at]}
		return errors.Join(l.StopForGood(ctx, conn), l.Forget(ctx, conn))
	}
	entry, err := ReadRegistration(ctx, conn, id)
	if err != nil || entry.Link == "" {
		return err
	}
	return Unregister(ctx, conn, id)
}

// Unregister removes a link from one source shard, and Waybill's tables with the last link.
func Unregister(ctx context.Context, conn *pgx.Conn, linkID string) error {
	return pg.LockRegistration.Holding(ctx, conn, func() error { return removeReader(ctx, conn, linkID) })
}

func removeReader(ctx context.Context, conn *pgx.Conn, linkID string) error {
	publication := Row{ID: linkID}.Publication()
	rows, _ := conn.Query(ctx, "SELECT slot_name FROM pg_replication_slots WHERE starts_with(slot_name, $1) AND database = current_database()",
		publication+"_") // CollectRows reports the error
	slots, err := pgx.CollectRows(rows, pgx.RowTo[string])
	for _, slot := range slots {
		err = errors.Join(err, capture.DropSlot(ctx, conn, slot))
	}
	if err != nil {
		return err
	}
	if err := publish.Drop(ctx, conn, publication); err != nil {
		return err
	}
	readers, err := readRegistrations(ctx, conn)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(readers, func(other Registration) bool { return other.Link != linkID }) {
		id := pg.Literal(linkID)
		_, err := conn.Exec(ctx, "DELETE FROM waybill.heartbeat WHERE link = "+id+"; DELETE FROM waybill.reader WHERE link = "+id)
		return err
	}
	if err := site.ForgetMembers(ctx, conn); err != nil {
		return err
	}
	if err := schema.Uninstall(ctx, conn); err != nil {
		return err
	}
	if err := pg.Remove(ctx, conn, SourceTables); err != nil {
		return err
	}
	return forgetUndone(ctx, conn)
}

// forgetUndone waits until the database is on neither side of a link, since history outlives a handover.
func forgetUndone(ctx context.Context, conn *pgx.Conn) error {
	return pg.IfInstalled(ctx, conn, UndoTables, func() error {
		inbound, err := ReadRows(ctx, conn)
		if err != nil || len(inbound) > 0 {
			return err
		}
		outbound, err := readRegistrations(ctx, conn)
		if err != nil || len(outbound) > 0 {
			return err
		}
		return pg.Remove(ctx, conn, UndoTables)
	})
}
