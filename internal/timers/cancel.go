package timers

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"github.com/jackc/pgx/v5"

	"waybill/internal/ledger"
	"waybill/internal/pg"
)

const (
	// maxFold bounds a fold's memory.
	maxFold = 200_000

	// Ids count up from a random point for each run of a database; see message_ids.sql. Two that differ only
	// in these last bits are of one run. Two of one run that differ by more were sent minutes apart.
	nearBits = 26

	// A home that fails over to a standby forgets its last folds. So the other shards keep their cancels this long.
	keepCancels = 15 * time.Minute
)

// cancel is a call of waybill.cancel.
type cancel struct{ id, sent int64 }

// cancelSet holds cancels by key.
type cancelSet map[string][]cancel

// covers reports whether a message was sent before a cancel of its key. Ids give
// that order if they are near each other, and the servers' clocks otherwise.
func (s cancelSet) covers(m ledger.Message) bool {
	if m.Key == nil {
		return false
	}
	for _, c := range s[string(m.Key)] {
		near := max(m.ID-c.id, c.id-m.ID) < 1<<nearBits
		if near && m.ID < c.id || !near && m.Sent <= c.sent {
			return true
		}
	}
	return false
}

// read adds the rows of a query for key, id and sent.
func (s cancelSet) read(rows pgx.Rows) error {
	var key string
	var id int64
	var sent time.Time
	_, err := pgx.ForEachRow(rows, []any{&key, &id, &sent}, func() error {
		s[key] = append(s[key], cancel{id, sent.UnixMicro()})
		return nil
	})
	return err
}

// cancels reads the cancels that are still rows on the shards. Asking there just
// before an attempt honours a cancel at once, however far intake lags.
type cancels struct {
	spec  Spec
	pools []*pg.Pool // by shard

	foldedTo []time.Time // by shard: when the latest cancel that this session has folded was sent
}

const (
	queryPatience = 15 * time.Second

	// A plan made while a table was empty must not scan it once it is full.
	byIndexSQL = "SET enable_seqscan = off; SET plan_cache_mode = force_generic_plan"

	// topicCancels is a FROM clause, with the topic's name as $1.
	topicCancels = "waybill.topic_cancel WHERE topic = (SELECT number FROM waybill.topic WHERE name = $1)"
)

// openCancels connects when it needs to. admit refuses a shard that must not be used.
func openCancels(spec Spec, admit func(context.Context, pg.Querier, pg.Endpoint, outbox) error) (*cancels, error) {
	c := &cancels{spec: spec, foldedTo: make([]time.Time, len(spec.Site.Shards))}
	for _, shard := range spec.Site.Shards {
		pool, err := shard.Pool(1, func(ctx context.Context, conn *pgx.Conn) error {
			o, err := findOutbox(ctx, conn, spec.Name)
			if err != nil {
				return err
			}
			if err := admit(ctx, conn, shard, o); err != nil {
				return err
			}
			_, err = conn.Exec(ctx, byIndexSQL)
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

func (c *cancels) onEach(ctx context.Context, work func(context.Context, int, *pgx.Conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, queryPatience)
	defer cancel()
	for i, pool := range c.pools {
		if err := pool.With(ctx, func(conn *pgx.Conn) error { return work(ctx, i, conn) }); err != nil {
			return fmt.Errorf("shard %s: %w", c.spec.Site.Shards[i].Name, err)
		}
	}
	return nil
}

// of returns the latest cancel of each key among those with near ids.
func (c *cancels) of(ctx context.Context, keys []string) (cancelSet, error) {
	set := cancelSet{}
	return set, c.onEach(ctx, func(ctx context.Context, _ int, conn *pgx.Conn) error {
		rows, _ := conn.Query(ctx, "SELECT key, max(id), max(sent) FROM "+topicCancels+" AND key = ANY($2) GROUP BY key, id >> $3",
			c.spec.Name, keys, nearBits) // read reports the error
		return set.read(rows)
	})
}

// toFold is a FROM clause for a shard's cancels that are new, or spent: old enough to be deleted.
// One that commits late may be passed over while it is new. Delivery honours it all the same.
func (c *cancels) toFold(shard int) (from string, arguments []any) {
	keep := keepCancels
	if shard == 0 {
		keep = 0
	}
	return "(SELECT *, sent < now() - $3::interval AS spent FROM " + topicCancels + ") c WHERE spent OR sent > $2",
		[]any{c.spec.Name, c.foldedTo[shard], keep}
}

// foldCancels settles the cancelled messages in the catalog, and then deletes the spent cancels' rows.
func (k compactor) foldCancels(ctx context.Context) error {
	if waiting, err := k.s.cancels.exist(ctx); err != nil || !waiting {
		return err
	}
	set, ids, latest := cancelSet{}, make([][]int64, len(k.s.spec.Site.Shards)), slices.Clone(k.s.cancels.foldedTo)
	var r roster
	found := make([]outbox, len(ids))
	err := k.onShards(ctx, func(i int, conn *pgx.Conn, o outbox) (err error) {
		if found[i] = o; i == 0 {
			if r, err = o.readRoster(ctx, conn); err != nil {
				return err
			}
		}
		var key string
		var id int64
		var sent time.Time
		var spent bool
		from, arguments := k.s.cancels.toFold(i)
		rows, _ := conn.Query(ctx, fmt.Sprintf("SELECT key, id, sent, spent FROM %s ORDER BY sent LIMIT %d", from, maxFold/len(ids)),
			arguments...) // ForEachRow reports the error
		_, err = pgx.ForEachRow(rows, []any{&key, &id, &sent, &spent}, func() error {
			set[key] = append(set[key], cancel{id, sent.UnixMicro()})
			if spent {
				ids[i] = append(ids[i], id)
			}
			if sent.After(latest[i]) {
				latest[i] = sent
			}
			return nil
		})
		return err
	})
	if err != nil {
		return err
	}
	// The messages that they cancel may still be in an outbox.
	if err := k.s.catchUp(ctx); err != nil {
		return err
	}
	var keyed []*ledgerRecord
	k.s.catalog.with(func() { keyed = k.s.catalog.keyedLedgers() })
	var unread error // the rows must stay for such a ledger
	for _, r := range keyed {
		err := k.markCancelled(ctx, r, set)
		if err != nil && !isDamage(err) {
			return err
		}
		unread = cmp.Or(unread, err)
	}
	if err := cmp.Or(k.s.commit(), unread); err != nil {
		return err
	}
	k.s.cancels.foldedTo = latest
	if len(r.absent(k.s.spec, found)) > 0 {
		return nil // the rows must stay for what waits on a shard that has left the file
	}
	if err := k.s.catchUp(ctx); err != nil { // takes the cancelled messages out of the spares
		return err
	}
	return k.onShards(ctx, func(i int, conn *pgx.Conn, o outbox) error {
		_, err := conn.Exec(ctx, "DELETE FROM waybill.topic_cancel WHERE topic = $1 AND id IN (SELECT unnest($2::int8[]))", o.number, ids[i])
		return err
	})
}

func (c *cancels) exist(ctx context.Context) (found bool, err error) {
	err = c.onEach(ctx, func(ctx context.Context, i int, conn *pgx.Conn) error {
		from, arguments := c.toFold(i)
		return conn.QueryRow(ctx, "SELECT $4 OR EXISTS (SELECT FROM "+from+")", append(arguments, found)...).Scan(&found)
	})
	return found, err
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

func (k compactor) markCancelled(ctx context.Context, r *ledgerRecord, set cancelSet) error {
	c := k.s.catalog
	l, err := k.s.shelf.Read(ctx, r.Ref)
	k.s.noteDamage(r.ID, err)
	marks := roaring.New()
	if err == nil {
		marks = matching(l, set.covers)
	}
	c.with(func() {
		if c.ledgers[r.ID] == nil {
			err = nil // settled meanwhile
		}
		c.cancel(r.ID, marks)
	})
	return err
}

func (c *catalog) keyedLedgers() (keyed []*ledgerRecord) {
	for _, r := range c.ledgers {
		if r.keyed {
			keyed = append(keyed, r)
		}
	}
	return keyed
}

// cancel settles some of a ledger's messages for every subscription. The ledger
// keeps them marked as well, for a catalog that is rebuilt from the store.
func (c *catalog) cancel(id ledger.ID, marks *roaring.Bitmap) {
	r := c.ledgers[id]
	if r == nil || marks.IsEmpty() {
		return
	}
	if r.cancelled.AndCardinality(marks) < marks.GetCardinality() {
		r.cancelled.Or(marks)
		c.changedLedgers[id] = true
	}
	for _, s := range c.subscriptions {
		s.totals.Cancelled += s.discard(id, marks)
	}
	c.retireIfSettled(id)
}

// settleCancelled settles the messages that are only marked, as earlier versions left them.
func (c *catalog) settleCancelled() {
	for id, r := range c.ledgers {
		c.cancel(id, r.cancelled)
	}
}
