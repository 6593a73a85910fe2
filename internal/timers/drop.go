package timers

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/blob"
	"waybill/internal/capture"
	"waybill/internal/job"
	"waybill/internal/pg"
)

// Drop removes a topic from its site and its store. It refuses while a node has
// the topic, or while any message is pending or dead.
func Drop(ctx context.Context, spec Spec) error {
	spec = spec.withDefaults().AtWriter(ctx)
	err := spec.Site.Home().With(ctx, func(home *pgx.Conn) error {
		o, err := findOutbox(ctx, home, spec.Name)
		if err != nil {
			return err
		}
		if err := o.checkPlace(nil); err != nil {
			return err
		}
		if err := pg.Migrate(ctx, home, component); err != nil {
			return err
		}
		if err := o.requireWriter(ctx, home); err != nil {
			return err
		}
		claim := job.Claim{Job: o.job(spec.Name), Shard: spec.Site.Home()}
		lease, err := claim.Acquire(ctx, home)
		if errors.Is(err, job.ErrOwned) {
			return &pg.UserError{What: "a node is running it", Next: "stop the node, or restart it with a file that lacks the topic"}
		}
		if err != nil {
			return err
		}
		defer lease.Release(job.Stopped, "")
		return dropEverywhere(ctx, spec, home, o)
	})
	if err != nil && !errors.Is(err, ErrNotSetUp) {
		return fmt.Errorf("drop topic %s: %w", spec.Name, err)
	}
	return nil
}

func dropEverywhere(ctx context.Context, spec Spec, home *pgx.Conn, o outbox) error {
	if err := refusePending(ctx, home, spec); err != nil {
		return err
	}
	_, displaced, err := o.locate(ctx, home, spec.Site.Home())
	if err != nil {
		return err
	}
	lineage := o.lineage()
	if displaced {
		lineage = rand.Text() // the stored one is the original's
	}
	// The home goes last, so that an interrupted drop can be run again.
	for _, shard := range slices.Backward(spec.Site.Shards) {
		err := shard.With(ctx, func(conn *pgx.Conn) error { return dropOutbox(ctx, conn, spec, shard, lineage) })
		if err != nil && !errors.Is(err, ErrNotSetUp) {
			return fmt.Errorf("shard %s: %w", shard.Name, err)
		}
	}
	p := o.place(spec)
	if p.inDatabase() {
		return nil
	}
	if displaced {
		slog.Info("the database is a copy or has moved, so the topic's files stay", "topic", spec.Name, "prefix", p.Prefix)
		return nil
	}
	store, err := blob.Open(ctx, p.address(spec))
	if err != nil {
		return err
	}
	return deleteAll(ctx, store, p.Prefix)
}

func refusePending(ctx context.Context, q pg.Querier, spec Spec) error {
	var pending int64
	err := q.QueryRow(ctx, "SELECT in_ledgers + in_outbox FROM waybill.topic_pending WHERE topic = $1", spec.Name).Scan(&pending)
	if err == nil && pending > 0 {
		return &pg.UserError{What: fmt.Sprintf("it holds %d messages", pending), Next: "let a node deliver them, or run " + spec.command("clear")}
	}
	return err
}

func dropOutbox(ctx context.Context, conn *pgx.Conn, spec Spec, shard pg.Endpoint, lineage string) error {
	o, err := findOutbox(ctx, conn, spec.Name)
	if err != nil {
		return err
	}
	if _, err := o.requireLineage(ctx, conn, spec, shard, lineage); err != nil {
		return err
	}
	if err := refusePending(ctx, conn, spec); err != nil {
		return err
	}
	return o.remove(ctx, conn, spec.Name, func(tx pgx.Tx) error { return refusePending(ctx, tx, spec) })
}

// remove takes a topic out of one shard, unless refuse does so once no sender is at work.
func (o outbox) remove(ctx context.Context, conn *pgx.Conn, name string, refuse func(pgx.Tx) error) error {
	if err := capture.DropSlot(ctx, conn, o.slot()); err != nil {
		return err
	}
	var others bool
	err := withSetupLock(ctx, conn, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "LOCK waybill.outbox"); err != nil {
			return err
		}
		if err := refuse(tx); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, pg.OriginTopic.MarkSQL()); err != nil { // passes a link's fence
			return err
		}
		if _, err := tx.Exec(ctx, fmt.Sprintf(`DELETE FROM waybill.topic WHERE number = %d; DELETE FROM waybill.topic_cancel WHERE topic = %[1]d;
			DROP PUBLICATION IF EXISTS %s; DROP TABLE %s; DROP SEQUENCE %s`,
			o.number, o.publication(), strings.Join(o.leaves(), ", "), o.turn())); err != nil {
			return err
		}
		if o.shard == 0 {
			if err := o.job(name).Forget(ctx, tx); err != nil {
				return err
			}
		}
		return tx.QueryRow(ctx, "SELECT EXISTS (SELECT FROM waybill.topic)").Scan(&others)
	})
	if err != nil || others {
		return err
	}
	return pg.Remove(ctx, conn, component)
}

func deleteAll(ctx context.Context, store blob.Store, prefix string) error {
	objects, err := store.List(ctx, prefix)
	for i := 0; i < len(objects) && err == nil; i++ {
		err = store.Delete(ctx, objects[i].Key)
	}
	return err
}
