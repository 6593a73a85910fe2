package timers

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/pg"
)

// DropShard takes a topic out of a shard that is to leave the file, and moves its sends and cancels to the home.
// If lost, it gives them up where that cannot be done: the shard has left already, or its topic has another home.
func DropShard(ctx context.Context, spec Spec, name string, lost bool) (err error) {
	spec = spec.withDefaults().AtWriter(ctx)
	position := slices.IndexFunc(spec.Site.Shards, func(shard pg.Endpoint) bool { return shard.Name == name })
	switch {
	case position == 0:
		err = errors.New("it is the home, which goes only with the whole topic")
	case lost:
		err = giveUpShard(ctx, spec, name, position)
	case position < 0:
		err = &pg.UserError{What: "the file has no such shard", Next: "put it back; if its database is gone for good, add --lost"}
	default:
		err = whileIdle(ctx, spec, func(d dropping) error {
			var found bool
			err := d.withOutbox(ctx, position, func(conn *pgx.Conn, o outbox) error {
				found = true
				return o.remove(ctx, conn, spec.Name, func(pgx.Tx) error { return d.moveHome(ctx, conn, o) })
			})
			if err != nil || found {
				return err
			}
			return refuseAbsent(ctx, spec) // the name may lead to the wrong database
		})
	}
	if err != nil {
		return fmt.Errorf("drop topic %s from %s: %w", spec.Name, name, err)
	}
	return nil
}

// moveHome commits on the home what a shard has in no ledger. If the shard's own commit then fails, those messages come twice.
func (d dropping) moveHome(ctx context.Context, shard *pgx.Conn, o outbox) error {
	rows, err := readRowSet(ctx, shard, o.sentRows())
	if err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, d.conn, func(tx pgx.Tx) error {
		taken, _, err := d.home.readTaken(ctx, tx)
		if err != nil {
			return err
		}
		rows.removeAll(taken)
		if err := d.home.fillInbox(ctx, tx, shard, o.sentRows(), rows); err != nil {
			return err
		}
		batch := &pgx.Batch{}
		d.home.queueInbox(batch)
		batch.Queue("DELETE FROM waybill.topic_inbox WHERE topic = $1", o.id)
		if err := tx.SendBatch(ctx, batch).Close(); err != nil {
			return err
		}
		_, err = tx.Exec(ctx, job.Durably)
		return err
	})
}

// giveUpShard takes a name off the roster, or else removes another home's topic from the shard at some position in the file.
func giveUpShard(ctx context.Context, spec Spec, name string, position int) error {
	var home outbox
	var forgotten bool
	err := withHome(ctx, spec, func(conn *pgx.Conn, o outbox) error {
		home = o
		absent, err := findAbsent(ctx, spec)
		for _, m := range absent {
			if err == nil && m.Name == name {
				forgotten, err = true, home.delist(ctx, conn, m.Shard)
			}
		}
		return err
	})
	switch {
	case forgotten || err != nil && !errors.Is(err, ErrNotSetUp):
		return err
	case position < 0:
		return errors.New("the topic has no such shard")
	}
	shard := spec.Site.Shards[position]
	return shard.With(ctx, func(conn *pgx.Conn) error {
		o, err := findOutbox(ctx, conn, spec.Name)
		if err != nil {
			return err
		}
		if o.requireMember(spec, shard, home) == nil {
			return errors.New("its messages are not lost; leave out --lost")
		}
		if err := o.refuseRunning(ctx, conn, spec.Name); err != nil {
			return err
		}
		return o.remove(ctx, conn, spec.Name, func(pgx.Tx) error { return nil })
	})
}

// refuseRunning spares another site's topic that is in use, since then it is this file that is wrong.
func (o outbox) refuseRunning(ctx context.Context, conn *pgx.Conn, name string) error {
	var running bool
	err := conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND active)", o.slot()).Scan(&running)
	if err == nil && !running && o.shard == 0 {
		running, err = o.job(name).Owned(ctx, conn)
	}
	if err != nil || !running {
		return err
	}
	return &pg.UserError{What: "a node is running the topic that it has, so its messages are not lost", Next: "correct the file, or stop that node"}
}
