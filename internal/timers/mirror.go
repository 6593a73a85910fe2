package timers

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/ledger"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// errOvertaken reports that the source or the standby moved on under a copy, which must start again.
var errOvertaken = errors.New("the topic changes faster than it can be copied")

const mirrorAttempts = 10

// mirroredTables are copied whole, after topic_state.
var mirroredTables = []string{"waybill.topic_ledger", "waybill.topic_subscription", "waybill.topic_account"}

// mirror is one copy of a topic to its standby. The order of its reads is its proof: first the inboxes, then the
// outboxes, and then the catalog. So what was in an inbox, and is in no outbox, has reached the catalog.
type mirror struct {
	original
	link     string
	from, to site.Site
	shipped  func(context.Context) error // may be nil

	standbys []outbox // by target shard
	digest   string   // of the catalog that the standby had at the start
	inboxes  []rowSet // by target shard
	sources  []outbox // by source shard
	marks    []int64  // likewise
	waiting  rowSet   // on the source, and not in the catalog
	image    image
}

// image is a catalog at one instant.
type image struct {
	Topic original
	State struct {
		Epoch, RestoredEpoch, NextLedger int64
		Positions                        []byte
	}
	Tables []string // the rows of mirroredTables, as JSON
}

func (im *image) digest() (string, error) {
	hash := sha256.New()
	err := json.NewEncoder(hash).Encode(im)
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

// takenBy is the outbox rows that some catalog's positions count as in its ledgers.
func takenBy(positions []byte) (rowSet, error) {
	n, err := decodeNote(positions)
	taken := rowSet{}
	for _, p := range n.Positions {
		taken.addAll(p.Taken)
	}
	return taken, err
}

// readTaken is takenBy for the home's stored positions, which it returns too.
func (o outbox) readTaken(ctx context.Context, q pg.Querier) (taken rowSet, positions []byte, err error) {
	if err := q.QueryRow(ctx, "SELECT positions FROM waybill.topic_state WHERE topic = $1", o.number).Scan(&positions); err != nil {
		return nil, nil, err
	}
	taken, err = takenBy(positions)
	return taken, positions, err
}

func (m *mirror) run(ctx context.Context) (err error) {
	if m.standbys, err = m.enrolSite(ctx, m.link, m.to); err != nil {
		return err
	}
	for range mirrorAttempts {
		if err = m.attempt(ctx); !errors.Is(err, errOvertaken) {
			break
		}
	}
	return err
}

func (m *mirror) attempt(ctx context.Context) error {
	for _, read := range []func(context.Context) error{m.readInboxes, m.readOutboxes, m.readCatalog} {
		if err := read(ctx); err != nil {
			return err
		}
	}
	digest, err := m.image.digest()
	if err != nil {
		return err
	}
	covered := func(inbox rowSet) bool { return !m.waiting.covers(inbox) }
	if digest == m.digest && m.inboxes[0].covers(m.waiting) && !slices.ContainsFunc(m.inboxes, covered) {
		return nil
	}
	if m.shipped != nil {
		if err := m.shipped(ctx); err != nil {
			return err
		}
	}
	// The home goes first: its commit is what lets the other shards forget.
	return eachShard(ctx, m.to, func(i int, conn *pgx.Conn) error {
		return pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error { return m.write(ctx, tx, i, digest) })
	})
}

func (m *mirror) readInboxes(ctx context.Context) error {
	m.inboxes = make([]rowSet, len(m.standbys))
	return eachShard(ctx, m.to, func(i int, conn *pgx.Conn) (err error) {
		o := m.standbys[i]
		if i == 0 {
			err = conn.QueryRow(ctx, "SELECT carried_digest FROM waybill.topic WHERE number = $1", o.number).Scan(&m.digest)
		}
		if err == nil {
			m.inboxes[i], err = readRowSet(ctx, conn, o.inboxRows())
		}
		return err
	})
}

func (m *mirror) readOutboxes(ctx context.Context) error {
	m.sources, m.waiting = make([]outbox, len(m.from.Shards)), rowSet{}
	m.marks = make([]int64, len(m.from.Shards))
	return eachShard(ctx, m.from, func(i int, conn *pgx.Conn) error {
		o, err := findOutbox(ctx, conn, m.Name)
		if errors.Is(err, ErrNotSetUp) && i > 0 {
			return nil // so nothing was sent there
		}
		if err != nil {
			return err
		}
		if o.id != m.ID {
			return errors.New("it has a topic of that name that belongs to another site")
		}
		m.sources[i] = o
		if m.marks[i], err = o.latestMark(ctx, conn); err != nil {
			return err
		}
		rows, err := readRowSet(ctx, conn, o.sentRows())
		m.waiting.addAll(rows)
		return err
	})
}

// readCatalog copies the new ledgers too, since only its snapshot is sure to have them.
func (m *mirror) readCatalog(ctx context.Context) error {
	err := m.from.Home().Briefly(ctx, func(conn *pgx.Conn) error {
		return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}, func(tx pgx.Tx) error {
			if err := m.readImage(ctx, tx); err != nil {
				return err
			}
			if err := m.refuseBehind(ctx, tx); err != nil {
				return err
			}
			if p := m.image.Topic.Store; p == nil || !p.inDatabase() {
				return nil // the files are in a store that all nodes share
			}
			return m.to.Home().Briefly(ctx, func(target *pgx.Conn) error { return m.copyLedgers(ctx, tx, target) })
		})
	})
	if err != nil {
		return fmt.Errorf("copy the catalog and the ledgers: %w", err)
	}
	taken, err := takenBy(m.image.State.Positions)
	m.waiting.removeAll(taken)
	return err
}

// refuseBehind keeps a catalog that has lost messages from replacing the standby's, which may have them.
func (m *mirror) refuseBehind(ctx context.Context, tx pgx.Tx) error {
	if slices.Max(m.marks) == 0 {
		return nil
	}
	r, err := m.sources[0].readRoster(ctx, tx)
	if err != nil {
		return err
	}
	for i, o := range m.sources {
		if m.marks[i] > r.mark(o.shard) {
			return fmt.Errorf("shard %s: %w", m.from.Shards[i].Name, errHomeBehind)
		}
	}
	return nil
}

func (m *mirror) readImage(ctx context.Context, tx pgx.Tx) error {
	topics, err := readOriginals(ctx, tx)
	if err != nil {
		return err
	}
	at := slices.IndexFunc(topics, func(t original) bool { return t.ID == m.ID && t.Writes })
	if at < 0 {
		return errRival // it was dropped or handed over meanwhile
	}
	m.image = image{Topic: topics[at], Tables: make([]string, len(mirroredTables))}
	batch, state := &pgx.Batch{}, &m.image.State
	batch.Queue("SELECT epoch, restored_epoch, next_ledger, positions FROM waybill.topic_state WHERE topic = $1", m.Number).
		QueryRow(func(row pgx.Row) error {
			return row.Scan(&state.Epoch, &state.RestoredEpoch, &state.NextLedger, &state.Positions)
		})
	for i, table := range mirroredTables {
		batch.Queue(`SELECT coalesce(json_agg(to_jsonb(t) || jsonb_build_object('topic', $2::int) ORDER BY t), '[]')::text
			FROM `+table+` t WHERE topic = $1`, m.Number, m.standbys[0].number).
			QueryRow(func(row pgx.Row) error { return row.Scan(&m.image.Tables[i]) })
	}
	return tx.SendBatch(ctx, batch).Close()
}

// listedKeys names the objects of the ledgers that a database's catalog lists.
func listedKeys(ctx context.Context, q pg.Querier, topic int, p place) ([]string, error) {
	rows, _ := q.Query(ctx, "SELECT id, epoch FROM waybill.topic_ledger WHERE topic = $1", topic) // CollectRows reports the error
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (string, error) {
		var ref ledger.Ref
		err := row.Scan(&ref.ID, &ref.Epoch)
		return p.ledgers() + ref.String(), err
	})
}

func (m *mirror) copyLedgers(ctx context.Context, source pgx.Tx, target *pgx.Conn) error {
	keys, err := listedKeys(ctx, source, m.Number, *m.image.Topic.Store)
	if err != nil {
		return err
	}
	standby := m.standbys[0].number
	err = target.QueryRow(ctx, "SELECT ARRAY(SELECT unnest($2::text[]) EXCEPT SELECT key FROM waybill.topic_object WHERE topic = $1)",
		standby, keys).Scan(&keys)
	if err != nil || len(keys) == 0 {
		return err
	}
	var key string
	var parts []int32
	var data [][]byte
	rows, _ := source.Query(ctx, `SELECT key, o.* FROM unnest($2::text[]) wanted(key), LATERAL (SELECT array_agg(part), array_agg(data)
		FROM waybill.topic_object WHERE topic = $1 AND key = wanted.key) o`, m.Number, keys) // ForEachRow reports the error
	_, err = pgx.ForEachRow(rows, []any{&key, &parts, &data}, func() error {
		// A topic that has woken would take an unlisted ledger for its own.
		_, err := target.Exec(ctx, `WITH standby AS (SELECT FROM waybill.topic WHERE number = $1 AND standby_for IS NOT NULL FOR SHARE)
			INSERT INTO waybill.topic_object SELECT $1, $2, p.* FROM standby, unnest($3::int[], $4::bytea[]) p ON CONFLICT DO NOTHING`,
			standby, key, parts, data)
		return err
	})
	return err
}

// write is the transaction on one target shard.
func (m *mirror) write(ctx context.Context, tx pgx.Tx, shard int, digest string) error {
	o := m.standbys[shard]
	if _, err := tx.Exec(ctx, pg.ShortLocksSQL); err != nil {
		return err
	}
	stored, err := o.lockStandby(ctx, tx)
	if pg.Code(err) == pg.LockNotAvailable || err == nil && shard == 0 && stored != m.digest {
		return errOvertaken // by another copy, which may be a later one
	}
	if err != nil {
		return err
	}
	if shard == 0 {
		if err := m.fillGaps(ctx, tx); err != nil {
			return err
		}
	}
	if stored == "" { // it may have been the writer, whose messages the new one has
		_, err := tx.Exec(ctx, fmt.Sprintf("DELETE FROM %s; DELETE FROM waybill.topic_cancel WHERE topic = %d; %s",
			o.rows(), o.number, o.deleteSparesSQL()))
		if err != nil {
			return err
		}
	}
	if stored != digest {
		if err := m.image.Topic.describe(ctx, tx, o, digest); err != nil {
			return err
		}
	}
	if shard == 0 && stored != digest {
		if err := m.writeCatalog(ctx, tx, o); err != nil {
			return err
		}
	}
	m.inboxes[shard].removeAll(m.waiting)
	return o.pruneInbox(ctx, tx, m.inboxes[shard])
}

// fillGaps fetches the rows that no lane has brought, as when they are older than the link.
func (m *mirror) fillGaps(ctx context.Context, tx pgx.Tx) error {
	o := m.standbys[0]
	present, err := readRowSet(ctx, tx, o.inboxRows())
	if err != nil {
		return err
	}
	missing := rowSet{}
	missing.addAll(m.waiting)
	missing.removeAll(present)
	if len(missing) == 0 {
		return nil
	}
	err = eachShard(ctx, m.from, func(i int, conn *pgx.Conn) error {
		if m.sources[i].id == "" {
			return nil
		}
		return o.fillInbox(ctx, tx, conn, m.sources[i].sentRows(), missing)
	})
	if err == nil && len(missing) > 0 {
		return errOvertaken // only a later catalog has them now
	}
	return err
}

func (m *mirror) writeCatalog(ctx context.Context, tx pgx.Tx, o outbox) error {
	batch, state := &pgx.Batch{}, m.image.State
	batch.Queue(`UPDATE waybill.topic_state SET epoch = greatest(epoch + 1, $2), restored_epoch = $3, next_ledger = $4, positions = $5,
		problems = '{}' WHERE topic = $1`, o.number, state.Epoch, state.RestoredEpoch, state.NextLedger, state.Positions)
	for i, table := range mirroredTables {
		// Only the rows that differ are written, so an idle backlog leaves nothing to vacuum.
		batch.Queue(fmt.Sprintf(`DELETE FROM %[1]s t WHERE topic = $1 AND NOT EXISTS (
			SELECT FROM json_populate_recordset(NULL::%[1]s, $2::text::json) fresh WHERE fresh::text = t::text)`, table),
			o.number, m.image.Tables[i])
		batch.Queue(fmt.Sprintf("INSERT INTO %[1]s SELECT * FROM json_populate_recordset(NULL::%[1]s, $1::text::json) ON CONFLICT DO NOTHING",
			table), m.image.Tables[i])
	}
	if _, err := tx.Exec(ctx, "SET LOCAL enable_nestloop = off"); err != nil { // the planner cannot tell how many rows the JSON has
		return err
	}
	if err := tx.SendBatch(ctx, batch).Close(); err != nil {
		return err
	}
	o.store = m.image.Topic.Store
	return o.dropUnlisted(ctx, tx)
}

// dropUnlisted leaves a standby with no object but the ledgers that its catalog lists.
func (o outbox) dropUnlisted(ctx context.Context, tx pgx.Tx) (err error) {
	var keys []string
	if o.store != nil && o.store.inDatabase() {
		if keys, err = listedKeys(ctx, tx, o.number, *o.store); err != nil {
			return err
		}
	}
	_, err = tx.Exec(ctx, `DELETE FROM waybill.topic_object o
		WHERE topic = $1 AND NOT EXISTS (SELECT FROM unnest($2::text[]) listed(key) WHERE listed.key = o.key)`, o.number, keys)
	return err
}
