package link

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// Dropped is the result of a Drop.
type Dropped struct {
	// Left says what remains on shards that could not be reached.
	Left []string `json:"left"`
}

// Drop removes a link's slots and objects from both sides, or from the one that can be reached. Users' rows stay.
func Drop(ctx context.Context, spec Spec) (Dropped, error) {
	d := &Dropped{Left: []string{}}
	err := d.drop(ctx, orient(ctx, spec))
	return *d, err
}

// drop removes last whatever an interrupted drop would need to find the rest: the handover, or else the link.
func (d *Dropped) drop(ctx context.Context, b bearing) error {
	l, err := find(ctx, b.Spec)
	if err == nil {
		if isCopy, err := l.dropsACopy(ctx); err != nil {
			return err
		} else if isCopy {
			return onEach(ctx, l.To, "drop the link", func(conn *pgx.Conn) error { return l.forget(ctx, conn) })
		}
	}
	if b.last != nil {
		if err == nil {
			if err := d.dropLink(ctx, l); err != nil {
				return err
			}
		}
		next := successorID(b.last.Retired.ID)
		return d.dropHandovers(ctx, b, b.last.Family, b.last.Retired.ID, next, successorID(next))
	}
	if err != nil {
		return d.withoutTarget(ctx, b.Spec, err)
	}
	if err := d.dropHandovers(ctx, b, l.ID, successorID(l.ID)); err != nil {
		return err
	}
	return d.dropLink(ctx, l)
}

func (d *Dropped) dropLink(ctx context.Context, l *link) error {
	spec := l.Spec
	again := spec.dropAgain()
	steps := []struct {
		shards []pg.Endpoint
		left   string
		step   func(*pgx.Conn) error
	}{
		{spec.To.Shards, "", func(conn *pgx.Conn) error { return l.stopForGood(ctx, conn) }},
		{spec.From.Shards, fmt.Sprintf("its slot still retains WAL; %s, or there: SELECT pg_drop_replication_slot(slot_name) "+
			"FROM pg_replication_slots WHERE starts_with(slot_name, '%s') AND database = current_database()", again, l.publication()),
			func(conn *pgx.Conn) error { return unregister(ctx, conn, l.ID) }},
		{spec.To.Shards, "its waybill schema remains; " + again, func(conn *pgx.Conn) error { return l.forget(ctx, conn) }},
	}
	for _, s := range steps {
		for _, shard := range s.shards {
			if err := d.visit(ctx, shard, s.left, s.step); err != nil {
				return err
			}
		}
	}
	return nil
}

// visit notes a shard that cannot be reached, and goes on.
func (d *Dropped) visit(ctx context.Context, shard pg.Endpoint, left string, step func(*pgx.Conn) error) error {
	conn, err := shard.Connect(ctx)
	if err != nil {
		if left != "" {
			d.Left = append(d.Left, fmt.Sprintf("%s cannot be reached, so %s (%v)", shard, left, err))
		}
		return context.Cause(ctx)
	}
	defer pg.Close(conn)
	if err := step(conn); err != nil {
		return fmt.Errorf("drop the link on %s: %w", shard, err)
	}
	return nil
}

// withoutTarget goes by what the sources remember, when the target is away or has forgotten the link.
func (d *Dropped) withoutTarget(ctx context.Context, spec Spec, lookErr error) error {
	found := false
	for _, shard := range spec.From.Shards {
		err := d.visit(ctx, shard, "any slot there still retains WAL; "+spec.dropAgain(), func(conn *pgx.Conn) error {
			readers, err := registeredFor(ctx, conn, spec)
			if len(readers) > 1 && !errors.Is(lookErr, errNoLink) {
				return &pg.UserError{What: "several links go to that target", Next: "name the one to drop with -c FILE LINK"}
			}
			for _, r := range readers {
				found, err = true, errors.Join(err, forgetHandovers(ctx, conn, r.Link, spec, []string{successorID(r.Link)}), unregister(ctx, conn, r.Link))
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	switch {
	case errors.Is(lookErr, errNoLink) && (found || len(d.Left) == 0):
		return nil
	case !found:
		return lookErr
	}
	d.Left = append(d.Left, fmt.Sprintf("site %s cannot be reached, so its waybill schema remains; %s", spec.To.Name, spec.dropAgain()))
	return nil
}

// stopForGood keeps any node from taking the lanes up again, and ends those that have them.
func (l *link) stopForGood(ctx context.Context, conn *pgx.Conn) error {
	return pg.IfInstalled(ctx, conn, targetComponent, func() error {
		if _, err := conn.Exec(ctx, "UPDATE waybill.link SET dropping = true WHERE id = $1", l.ID); err != nil {
			return err
		}
		for _, source := range l.Sources {
			if err := evict(ctx, conn, ownerLock, laneKey{l.ID, source.Key}); err != nil {
				return err
			}
		}
		return l.interrupt(ctx, conn)
	})
}

// forget removes the link from one target shard. Its own row goes last, so that an interrupted drop can be found again.
func (l *link) forget(ctx context.Context, conn *pgx.Conn) error {
	return pg.IfInstalled(ctx, conn, targetComponent, func() error { return l.erase(ctx, conn) })
}

func (l *link) erase(ctx context.Context, conn *pgx.Conn) error {
	if err := schema.Release(ctx, conn, l.ID); err != nil {
		return err
	}
	if err := schema.Forget(ctx, conn, l.ID); err != nil {
		return err
	}
	for _, source := range l.Sources {
		if err := reconcile.ForgetCopy(ctx, conn, laneKey{l.ID, source.Key}.copyID()); err != nil {
			return err
		}
	}
	var sql string
	for _, table := range []string{"request", "lane_status", "verdict", "global_horizon", "reached", "lane", "cursor"} {
		sql += fmt.Sprintf("DELETE FROM waybill.%s WHERE link = %s;", table, pg.Literal(l.ID))
	}
	if _, err := conn.Exec(ctx, sql+"DELETE FROM waybill.link WHERE id = "+pg.Literal(l.ID)); err != nil {
		return err
	}
	return holding(ctx, conn, linkLock, func() error {
		if others, err := readLinks(ctx, conn); err != nil || len(others) > 0 {
			return err
		}
		return pg.Remove(ctx, conn, reconcile.Component, targetComponent)
	})
}

func releaseSource(ctx context.Context, source pg.Endpoint, linkID string) error {
	return source.With(ctx, func(conn *pgx.Conn) error { return unregister(ctx, conn, linkID) })
}

// unregister removes a link from one source shard, and Waybill's tables with the last link.
func unregister(ctx context.Context, conn *pgx.Conn, linkID string) error {
	return holding(ctx, conn, registryLock, func() error { return removeReader(ctx, conn, linkID) })
}

func removeReader(ctx context.Context, conn *pgx.Conn, linkID string) error {
	rows, _ := conn.Query(ctx, "SELECT slot_name FROM pg_replication_slots WHERE starts_with(slot_name, $1) AND database = current_database()",
		publicationOf(linkID)+"_") // CollectRows reports the error
	slots, err := pgx.CollectRows(rows, pgx.RowTo[string])
	for _, slot := range slots {
		err = errors.Join(err, capture.DropSlot(ctx, conn, slot))
	}
	if err != nil {
		return err
	}
	if err := schema.Unpublish(ctx, conn, publicationOf(linkID)); err != nil {
		return err
	}
	readers, err := readRegistrations(ctx, conn)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(readers, func(other registration) bool { return other.Link != linkID }) {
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
	return pg.Remove(ctx, conn, sourceComponent)
}
