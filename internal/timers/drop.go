package timers

import (
	"cmp"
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
// the topic, while any message is pending or dead, or if one of its shards has left the file.
func Drop(ctx context.Context, spec Spec) error {
	spec = spec.withDefaults().AtWriter(ctx)
	err := whileIdle(ctx, spec, func(d dropping) error { return d.dropEverywhere(ctx) })
	if errors.Is(err, ErrNotSetUp) {
		err = refuseHomeless(ctx, spec)
	}
	if err != nil {
		return fmt.Errorf("drop topic %s: %w", spec.Name, err)
	}
	return nil
}

// refuseHomeless fails if any shard has the topic, which the home has not.
func refuseHomeless(ctx context.Context, spec Spec) error {
	return eachShard(ctx, spec.Site, func(i int, conn *pgx.Conn) error {
		o, err := findOutbox(ctx, conn, spec.Name)
		if errors.Is(err, ErrNotSetUp) {
			return nil
		}
		return cmp.Or(err, o.requireMember(spec, spec.Site.Shards[i], outbox{}))
	})
}

// dropping is a topic that no node has, or can take.
type dropping struct {
	spec      Spec
	home      outbox
	conn      *pgx.Conn // to the home
	displaced bool
	lineage   string
}

func whileIdle(ctx context.Context, spec Spec, work func(dropping) error) error {
	return withHome(ctx, spec, func(conn *pgx.Conn, home outbox) error {
		claim := job.Claim{Job: home.job(spec.Name), Shard: spec.Site.Home()}
		lease, err := claim.Acquire(ctx, conn)
		if errors.Is(err, job.ErrOwned) {
			return &pg.UserError{What: "a node is running it", Next: "stop the node, or restart it with a file that lacks the topic"}
		}
		if err != nil {
			return err
		}
		defer lease.Release(job.Stopped, "")
		d := dropping{spec: spec, home: home, conn: conn, lineage: home.lineage()}
		if _, d.displaced, err = home.locate(ctx, conn, spec.Site.Home()); err != nil {
			return err
		}
		if d.displaced {
			d.lineage = rand.Text() // the stored one is the original's
		}
		return work(d)
	})
}

func (d dropping) dropEverywhere(ctx context.Context) error {
	spec := d.spec
	if err := refusePending(ctx, d.conn, spec); err != nil {
		return err
	}
	if err := refuseAbsent(ctx, spec); err != nil {
		return err
	}
	// The home goes last, so that an interrupted drop can be run again.
	for i := range slices.Backward(spec.Site.Shards) {
		err := d.withOutbox(ctx, i, func(conn *pgx.Conn, o outbox) error {
			if err := refusePending(ctx, conn, spec); err != nil {
				return err
			}
			return o.remove(ctx, conn, spec.Name, func(tx pgx.Tx) error { return refusePending(ctx, tx, spec) })
		})
		if err != nil {
			return err
		}
	}
	p := d.home.place(spec)
	if p.inDatabase() {
		return nil
	}
	if d.displaced {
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
	if err != nil || pending == 0 {
		return err
	}
	next := "let a node deliver them, or run " + spec.command("clear")
	if spec.isStray() {
		next = "put the topic back in the file, and " + next
	}
	return &pg.UserError{What: fmt.Sprintf("it holds %d messages", pending), Next: next}
}

// withOutbox has remove take the topic out of the shard at some position in the file, if it is there and may go.
func (d dropping) withOutbox(ctx context.Context, position int, remove func(*pgx.Conn, outbox) error) error {
	shard := d.spec.Site.Shards[position]
	err := shard.With(ctx, func(conn *pgx.Conn) error {
		o, err := findOutbox(ctx, conn, d.spec.Name)
		if err != nil {
			return err
		}
		if position == 0 {
			return remove(conn, o)
		}
		if err := d.mayLeave(ctx, conn, shard, o); err != nil {
			return err
		}
		if err := remove(conn, o); err != nil {
			return err
		}
		return d.home.delist(ctx, d.conn, o.shard)
	})
	if err != nil && !errors.Is(err, ErrNotSetUp) {
		return fmt.Errorf("shard %s: %w", shard.Name, err)
	}
	return nil
}

// mayLeave refuses a shard that belongs to another home, or has the only copy of some messages in its spares.
func (d dropping) mayLeave(ctx context.Context, conn *pgx.Conn, shard pg.Endpoint, o outbox) error {
	if err := o.requireMember(d.spec, shard, d.home); err != nil {
		return err
	}
	if _, err := o.requireLineage(ctx, conn, d.spec, shard, d.lineage); err != nil {
		return err
	}
	mark, err := o.latestMark(ctx, conn)
	if err != nil {
		return err
	}
	r, err := d.home.readRoster(ctx, d.conn)
	if err == nil && mark > r.mark(o.shard) {
		return errHomeBehind
	}
	return err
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
