package timers

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/site"
)

// TakeOver wakes a link's standbys as the next generation, which nodes prefer to the
// source's. The link's lanes must have stopped. If it is cut short, call it again.
func (Carrier) TakeOver(ctx context.Context, link string, to site.Site) error {
	return wakeAll(ctx, link, to, 1)
}

// Keep wakes a link's standbys without claiming that the source's have ended.
func (Carrier) Keep(ctx context.Context, link string, to site.Site) error {
	return wakeAll(ctx, link, to, 0)
}

func wakeAll(ctx context.Context, link string, to site.Site, generations int) error {
	var standbys []standby
	err := eachShard(ctx, to, func(_ int, conn *pgx.Conn) error {
		found, err := standbysFor(ctx, conn, link)
		for _, s := range found {
			if !slices.Contains(standbys, s) {
				standbys = append(standbys, s)
			}
		}
		return err
	})
	for _, s := range standbys {
		w := &waking{standby: s, link: link, site: to, generations: generations}
		if failure := w.run(ctx); failure != nil && !errors.Is(failure, errRival) {
			err = errors.Join(err, fmt.Errorf("take over topic %s: %w", s.Name, failure))
		}
	}
	return err
}

// waking is one standby on its way to being the writer.
type waking struct {
	standby
	link        string
	site        site.Site
	generations int // to add

	shards []outbox
}

func (w *waking) run(ctx context.Context) error {
	if err := w.findShards(ctx); err != nil {
		return err
	}
	// The home goes first, and takes the others' inboxes with it.
	return eachShard(ctx, w.site, func(i int, conn *pgx.Conn) error {
		if w.shards[i].standbyFor == "" {
			return nil
		}
		return withSetupLock(ctx, conn, func(tx pgx.Tx) error { return w.wake(ctx, tx, i) })
	})
}

// findShards makes the standby on any shard whose lane has yet to bring a message.
func (w *waking) findShards(ctx context.Context) error {
	var known original
	var lacking []int
	w.shards = make([]outbox, len(w.site.Shards))
	err := eachShard(ctx, w.site, func(i int, conn *pgx.Conn) (err error) {
		o := &w.shards[i]
		switch *o, err = findOutbox(ctx, conn, w.Name); {
		case errors.Is(err, ErrNotSetUp):
			lacking = append(lacking, i)
			return nil
		case err != nil:
			return err
		case o.id != w.ID:
			return errRival
		case o.standbyFor == "":
			return nil
		}
		known = original{ID: w.ID, Name: w.Name, Generation: o.generation, Store: o.store, Lineage: o.lineage()}
		return conn.QueryRow(ctx, "SELECT carried_senders, max_payload FROM waybill.topic WHERE number = $1", o.number).
			Scan(&known.Senders, &known.MaxPayload)
	})
	for _, i := range lacking {
		if err == nil {
			err = w.site.Shards[i].Briefly(ctx, func(conn *pgx.Conn) (err error) {
				w.shards[i], err = known.enrol(ctx, conn, w.link, i)
				return err
			})
		}
	}
	return err
}

func (w *waking) wake(ctx context.Context, tx pgx.Tx, shard int) error {
	o := w.shards[shard]
	digest, err := o.lockStandby(ctx, tx)
	if err != nil {
		return err
	}
	var spec Spec
	err = tx.QueryRow(ctx, `UPDATE waybill.topic SET standby_for = NULL, generation = generation + $2, shard = $3, carried_digest = ''
		WHERE number = $1 RETURNING carried_senders, max_payload`, o.number, w.generations, shard).
		Scan(&spec.Senders, &spec.MaxPayload)
	if err != nil {
		return err
	}
	if shard == 0 {
		if err := w.wakeCatalog(ctx, tx, digest != ""); err != nil {
			return err
		}
	}
	if _, err := tx.Exec(ctx, "DELETE FROM waybill.topic_inbox WHERE topic = $1", o.id); err != nil {
		return err
	}
	if _, err := tx.Exec(ctx, o.deleteSparesSQL()); err != nil { // of the time when it last wrote
		return err
	}
	senders, _, err := findSenders(ctx, tx, spec.Senders)
	if err != nil {
		return err
	}
	if err := o.admit(ctx, tx, spec, senders); err != nil {
		return err
	}
	_, err = tx.Exec(ctx, job.Durably)
	return err
}

// wakeCatalog moves the inboxes to the home's outbox, where a node finds them as it would after a lost slot.
func (w *waking) wakeCatalog(ctx context.Context, tx pgx.Tx, copied bool) error {
	o := w.shards[0]
	if err := w.gatherInboxes(ctx, tx); err != nil {
		return err
	}
	taken, positions, err := o.readTaken(ctx, tx)
	if err != nil {
		return err
	}
	if err := o.pruneInbox(ctx, tx, taken); err != nil {
		return err
	}
	if copied {
		positions = nil // they are the source's
	}
	batch := &pgx.Batch{}
	batch.Queue("UPDATE waybill.topic_state SET positions = $2, last_shard = $3 WHERE topic = $1", o.number, positions, len(w.shards)-1)
	batch.Queue("DELETE FROM waybill.topic_shard WHERE topic = $1", o.number)
	for i, shard := range w.site.Shards[1:] {
		batch.Queue("INSERT INTO waybill.topic_shard VALUES ($1, $2, $3)", o.number, i+1, shard.Name)
	}
	o.queueInbox(batch)
	if err := tx.SendBatch(ctx, batch).Close(); err != nil {
		return err
	}
	home, err := findOutbox(ctx, tx, w.Name) // as of the lock
	if err != nil {
		return err
	}
	return home.dropUnlisted(ctx, tx)
}

// gatherInboxes adds to the home's inbox what has reached only other shards.
func (w *waking) gatherInboxes(ctx context.Context, tx pgx.Tx) error {
	home := w.shards[0]
	for _, shard := range w.site.Shards[1:] {
		present, err := readRowSet(ctx, tx, home.inboxRows())
		if err != nil {
			return err
		}
		err = shard.Briefly(ctx, func(conn *pgx.Conn) error {
			missing, err := readRowSet(ctx, conn, home.inboxRows())
			if err != nil {
				return err
			}
			missing.removeAll(present)
			return home.fillInbox(ctx, tx, conn, home.inboxRows(), missing)
		})
		if err != nil {
			return fmt.Errorf("shard %s: %w", shard.Name, err)
		}
	}
	return nil
}
