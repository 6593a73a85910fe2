package timers

import (
	"context"
	"fmt"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/jackc/pgx/v5"

	"waybill/internal/ledger"
	"waybill/internal/pg"
)

const (
	// Folding reads every keyed ledger, so it waits for one cancel in this many of their messages.
	foldRatio = 50
	// maxFold bounds a fold's memory. This many cancels are folded whatever the ratio.
	maxFold = 200_000

	// A message id has its shard and timeline above this bit; see schema.sql.
	eraShift = 44
)

// cancel is a call of waybill.cancel.
type cancel struct{ id, sent int64 }

// cancelSet holds cancels by key.
type cancelSet map[string][]cancel

// covers reports whether a message was sent before a cancel of its key. Ids give
// that order within one timeline of a shard, and the servers' clocks otherwise: an upgrade starts timelines anew.
func (s cancelSet) covers(m ledger.Message) bool {
	if m.Key == nil {
		return false
	}
	for _, c := range s[string(m.Key)] {
		if sameEra := m.ID>>eraShift == c.id>>eraShift; sameEra && m.ID < c.id || !sameEra && m.Sent <= c.sent {
			return true
		}
	}
	return false
}

// read adds the rows of a query for key, id and sent, and returns their ids.
func (s cancelSet) read(rows pgx.Rows) (ids []int64, err error) {
	var key string
	var id int64
	var sent time.Time
	_, err = pgx.ForEachRow(rows, []any{&key, &id, &sent}, func() error {
		s[key], ids = append(s[key], cancel{id, sent.UnixMicro()}), append(ids, id)
		return nil
	})
	return ids, err
}

// cancels reads the cancels that are still rows on the shards. Asking there just
// before an attempt honours a cancel at once, however far intake lags.
type cancels struct {
	spec  Spec
	pools []*pg.Pool // by shard
}

const (
	queryPatience = 15 * time.Second

	// topicCancels is a FROM clause, with the topic's name as $1.
	topicCancels = "waybill.topic_cancel WHERE topic = (SELECT number FROM waybill.topic WHERE name = $1)"
)

// openCancels connects when it needs to. admit refuses a shard that must not be used.
func openCancels(spec Spec, admit func(context.Context, pg.Querier, pg.Endpoint, outbox) error) (*cancels, error) {
	c := &cancels{spec: spec}
	for _, shard := range spec.Site.Shards {
		pool, err := shard.Pool(1, func(ctx context.Context, conn *pgx.Conn) error {
			o, err := findOutbox(ctx, conn, spec.Name)
			if err != nil {
				return err
			}
			if err := admit(ctx, conn, shard, o); err != nil {
				return err
			}
			// A plan made while a table was empty must not scan it once it is full.
			_, err = conn.Exec(ctx, "SET enable_seqscan = off; SET plan_cache_mode = force_generic_plan")
			return err
		})
		if err != nil {
			c.close()
			return nil, err
		}
		c.pools = append(c.pools, pool)
	}
	return c, nil
}

func (c *cancels) close() {
	for _, pool := range c.pools {
		pool.Close()
	}
}

func (c *cancels) onEach(ctx context.Context, work func(context.Context, *pgx.Conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, queryPatience)
	defer cancel()
	for i, pool := range c.pools {
		if err := pool.With(ctx, func(conn *pgx.Conn) error { return work(ctx, conn) }); err != nil {
			return fmt.Errorf("shard %s: %w", c.spec.Site.Shards[i].Name, err)
		}
	}
	return nil
}

// of returns the latest cancel of each key in each era.
func (c *cancels) of(ctx context.Context, keys []string) (cancelSet, error) {
	set := cancelSet{}
	return set, c.onEach(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		rows, _ := conn.Query(ctx, "SELECT key, max(id), max(sent) FROM "+topicCancels+" AND key = ANY($2) GROUP BY key, id >> $3",
			c.spec.Name, keys, eraShift) // read reports the error
		_, err := set.read(rows)
		return err
	})
}

// foldCancels marks the cancelled messages in the catalog, and then deletes the
// cancels' rows. So the rows stay few beside the messages that are pending.
func (k compactor) foldCancels(ctx context.Context) error {
	if worthwhile, err := k.worthFolding(ctx); err != nil || !worthwhile {
		return err
	}
	set, ids := cancelSet{}, make([][]int64, len(k.s.spec.Site.Shards))
	err := k.onShards(ctx, func(i int, conn *pgx.Conn, o outbox) (err error) {
		rows, _ := conn.Query(ctx, "SELECT key, id, sent FROM waybill.topic_cancel WHERE topic = $1 LIMIT $2", o.number, maxFold/len(ids)) // read reports the error
		ids[i], err = set.read(rows)
		return err
	})
	if err != nil {
		return err
	}
	// The messages that they cancel may still be in an outbox.
	if err := k.s.catchUp(ctx); err != nil {
		return err
	}
	for _, r := range k.keyedLedgers() {
		if err := k.markCancelled(ctx, r, set); err != nil {
			return err
		}
	}
	if err := k.s.commit(); err != nil {
		return err
	}
	return k.onShards(ctx, func(i int, conn *pgx.Conn, o outbox) error {
		_, err := conn.Exec(ctx, "DELETE FROM waybill.topic_cancel WHERE topic = $1 AND id IN (SELECT unnest($2::int8[]))", o.number, ids[i])
		return err
	})
}

func (k compactor) worthFolding(ctx context.Context) (bool, error) {
	var waiting, messages int
	err := k.s.cancels.onEach(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		var n int
		err := conn.QueryRow(ctx, "SELECT count(*) FROM "+topicCancels, k.s.spec.Name).Scan(&n)
		waiting += n
		return err
	})
	for _, r := range k.keyedLedgers() {
		messages += r.messages
	}
	return waiting > 0 && waiting >= min(messages/foldRatio, maxFold), err
}

// onShards runs slow work on connections of its own, so that it holds up no delivery.
func (k compactor) onShards(ctx context.Context, work func(i int, conn *pgx.Conn, o outbox) error) error {
	for i, shard := range k.s.spec.Site.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			o, err := findOutbox(ctx, conn, k.s.spec.Name)
			if err != nil {
				return err
			}
			return work(i, conn, o)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (k compactor) keyedLedgers() (keyed []*ledgerRecord) {
	k.s.catalog.with(func() {
		for _, r := range k.s.catalog.ledgers {
			if r.keyed {
				keyed = append(keyed, r)
			}
		}
	})
	return keyed
}

func (k compactor) markCancelled(ctx context.Context, r *ledgerRecord, set cancelSet) error {
	c := k.s.catalog
	l, err := k.s.shelf.Read(ctx, r.Ref)
	marks := roaring.New()
	if k.s.noteDamage(r.ID, err); err == nil {
		for i, m := range l.Messages {
			if set.covers(m) {
				marks.AddInt(i)
			}
		}
	}
	c.with(func() {
		if c.ledgers[r.ID] == nil {
			err = nil // settled meanwhile
		} else if !marks.IsEmpty() {
			r.cancelled.Or(marks)
			c.changedLedgers[r.ID] = true
		}
	})
	return err
}
