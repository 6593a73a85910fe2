package timers

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/bucket/frame"
	"waybill/internal/job"
	"waybill/internal/ledger"
	"waybill/internal/task"
)

const (
	commitPatience = 30 * time.Second
	restPerFailure = 200 * time.Microsecond
)

// catalogStore keeps the catalog in the home database, through the session that has the owner's lock.
type catalogStore struct {
	topic int
	lease *job.Lease

	mu   sync.Mutex
	conn *pgx.Conn
	err  error // once set, nothing more is committed
}

// use runs work on the owner's session. It outlasts the owner's context, so
// that a shutdown can store its last acknowledgements. Any failure ends the session.
func (cs *catalogStore) use(work func(context.Context, *pgx.Conn) error) error {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.err == nil {
		ctx, cancel := context.WithTimeout(context.Background(), commitPatience)
		defer cancel()
		if err := task.Guard(func() error { return work(ctx, cs.conn) }); err != nil {
			cs.err = fmt.Errorf("keep the catalog: %w", err)
		}
	}
	return cs.err
}

// commit stores every change made to the catalog before the call.
func (cs *catalogStore) commit(c *catalog) error {
	return cs.use(func(ctx context.Context, conn *pgx.Conn) error {
		batch := &pgx.Batch{}
		batch.Queue(cs.lease.CheckSQL())
		var torn bool
		c.with(func() {
			torn = c.steps > 1
			c.queueChanges(batch, cs.topic)
		})
		switch {
		case torn:
			return fmt.Errorf("a change was cut short by a %w", task.ErrPanic)
		case batch.Len() == 1:
			return nil
		}
		return conn.SendBatch(ctx, batch).Close() // one transaction
	})
}

func (c *catalog) queueChanges(batch *pgx.Batch, topic int) {
	if c.changed {
		batch.Queue(`UPDATE waybill.topic_state SET restored_epoch = $2, next_ledger = $3, positions = $4, problems = coalesce($5::text[], '{}')
			WHERE topic = $1`, topic, c.restoredEpoch, c.next, c.positions, slices.Sorted(maps.Values(c.problems)))
	}
	for id := range c.changedLedgers {
		if r := c.ledgers[id]; r == nil {
			batch.Queue("DELETE FROM waybill.topic_ledger WHERE topic = $1 AND id = $2", topic, id)
		} else {
			batch.Queue(`INSERT INTO waybill.topic_ledger VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
				ON CONFLICT (topic, id) DO UPDATE SET cancelled = excluded.cancelled, damage = excluded.damage`,
				topic, id, r.Epoch, r.sealed, r.messages, r.bytes, r.largest, r.keyed, r.dues, frame.AppendSet(nil, r.cancelled), r.damage)
		}
	}
	c.changed = false
	clear(c.changedLedgers)
	for _, s := range c.subscriptions {
		s.queueChanges(batch, topic)
	}
	for _, name := range c.unsubscribed {
		batch.Queue("DELETE FROM waybill.topic_subscription WHERE topic = $1 AND name = $2", topic, name)
		batch.Queue("DELETE FROM waybill.topic_account WHERE topic = $1 AND subscription = $2", topic, name)
	}
	c.unsubscribed = nil
}

func (s *subscriber) queueChanges(batch *pgx.Batch, topic int) {
	if s.changed && s.totals.FailedInARow > 0 && !s.hasFailures() {
		s.totals.FailedInARow = 0 // they were cancelled or cleared, and a monitor cannot see that
	}
	if s.changed {
		batch.Queue(`INSERT INTO waybill.topic_subscription VALUES ($1, $2, $3)
			ON CONFLICT (topic, name) DO UPDATE SET totals = excluded.totals`, topic, s.name, s.totals)
	}
	var closed, ids, pending, dead []int64
	var messages [][]byte
	for id := range s.changedAccounts {
		if a := s.accounts[id]; a == nil {
			closed = append(closed, int64(id))
		} else {
			ids, messages = append(ids, int64(id)), append(messages, a.encode())
			pending, dead = append(pending, count(a.pending)), append(dead, count(a.dead))
		}
	}
	if len(closed) > 0 {
		batch.Queue("DELETE FROM waybill.topic_account WHERE topic = $1 AND subscription = $2 AND ledger = ANY($3)", topic, s.name, closed)
	}
	if len(ids) > 0 {
		batch.Queue(`INSERT INTO waybill.topic_account SELECT $1, $2, * FROM unnest($3::int8[], $4::int8[], $5::int8[], $6::bytea[])
			ON CONFLICT (topic, subscription, ledger) DO UPDATE SET pending = excluded.pending, dead = excluded.dead, messages = excluded.messages`,
			topic, s.name, ids, pending, dead, messages)
	}
	s.changed = false
	clear(s.changedAccounts)
	s.queueFailures(batch, topic)
}

// hasFailures reports a dead letter, or a message that waits for another attempt.
func (s *subscriber) hasFailures() bool {
	for _, a := range s.accounts {
		if !a.dead.IsEmpty() || a.retrying() > 0 {
			return true
		}
	}
	return false
}

// queueFailures rests in proportion to what it writes, so that a receiver's
// outage does not become a flood of WAL. A kill costs only some extra attempts.
func (s *subscriber) queueFailures(batch *pgx.Batch, topic int) {
	if len(s.changedFailures) == 0 || time.Now().Before(s.restUntil) {
		return
	}
	s.restUntil = time.Now()
	for id := range s.changedFailures {
		if a := s.accounts[id]; a != nil {
			batch.Queue("UPDATE waybill.topic_account SET failures = $4, causes = $5 WHERE topic = $1 AND subscription = $2 AND ledger = $3",
				topic, s.name, id, a.encodeFailures(), a.encodeCauses())
			s.restUntil = s.restUntil.Add(time.Duration(len(a.failures)) * restPerFailure)
		}
	}
	clear(s.changedFailures)
}

// loadCatalog reads a topic's catalog. Unless the caller owns the topic, q must be in one snapshot.
func loadCatalog(ctx context.Context, q querier, topic int) (*catalog, error) {
	c := &catalog{
		ledgers: map[ledger.ID]*ledgerRecord{}, subscriptions: map[string]*subscriber{},
		problems: map[string]string{}, changedLedgers: map[ledger.ID]bool{},
	}
	batch := &pgx.Batch{}
	batch.Queue("SELECT restored_epoch, next_ledger, positions FROM waybill.topic_state WHERE topic = $1", topic).
		QueryRow(func(row pgx.Row) error { return row.Scan(&c.restoredEpoch, &c.next, &c.positions) })
	batch.Queue("SELECT id, epoch, sealed, messages, bytes, largest, keyed, dues, cancelled, damage FROM waybill.topic_ledger WHERE topic = $1", topic).
		Query(eachRow(c.scanLedger))
	batch.Queue("SELECT name, totals FROM waybill.topic_subscription WHERE topic = $1", topic).Query(eachRow(c.scanSubscription))
	batch.Queue("SELECT subscription, ledger, messages, failures FROM waybill.topic_account WHERE topic = $1", topic).Query(eachRow(c.scanAccount))
	if err := q.SendBatch(ctx, batch).Close(); err != nil {
		return nil, fmt.Errorf("read the catalog: %w", err)
	}
	return c, nil
}

// loadCauses adds each failure's error, which status can do without.
func (c *catalog) loadCauses(ctx context.Context, conn *pgx.Conn, topic int) error {
	var name string
	var id ledger.ID
	var causes []byte
	rows, _ := conn.Query(ctx, "SELECT subscription, ledger, causes FROM waybill.topic_account WHERE topic = $1 AND causes IS NOT NULL",
		topic) // ForEachRow reports the error
	_, err := pgx.ForEachRow(rows, []any{&name, &id, &causes}, func() error {
		if a := c.subscriptions[name].accounts[id]; a != nil {
			return a.decodeCauses(causes)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("read the messages' errors: %w", err)
	}
	return nil
}

type querier interface {
	SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults
}

func eachRow(scan func(pgx.Row) error) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		defer rows.Close()
		for rows.Next() {
			if err := scan(rows); err != nil {
				return err
			}
		}
		return rows.Err()
	}
}

func (c *catalog) scanLedger(row pgx.Row) error {
	r := &ledgerRecord{}
	var cancelled []byte
	if err := row.Scan(&r.ID, &r.Epoch, &r.sealed, &r.messages, &r.bytes, &r.largest, &r.keyed, &r.dues, &cancelled, &r.damage); err != nil {
		return err
	}
	d := frame.NewDecoder(cancelled)
	r.cancelled, c.ledgers[r.ID] = d.Set(), r
	return d.Close()
}

func (c *catalog) scanSubscription(row pgx.Row) error {
	s := newSubscriber("")
	err := row.Scan(&s.name, &s.totals)
	c.subscriptions[s.name] = s
	return err
}

func (c *catalog) scanAccount(row pgx.Row) error {
	var name string
	var id ledger.ID
	var messages, failures []byte
	if err := row.Scan(&name, &id, &messages, &failures); err != nil {
		return err
	}
	a, err := decodeAccount(messages, failures)
	if err == nil && (c.subscriptions[name] == nil || c.ledgers[id] == nil) {
		err = ledger.ErrDamaged
	}
	if err != nil {
		return fmt.Errorf("the account of subscription %s in ledger %d: %w", name, id, err)
	}
	c.subscriptions[name].accounts[id] = a
	return nil
}

// storable makes outside text, such as a sink's error, short and valid in any database encoding.
func storable(text string) string {
	quoted := strconv.QuoteToASCII(text[:min(len(text), 1000)])
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}
