package timers

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/ledger"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// surveyRows bounds the outbox rows and the cancels that a survey reads on each shard.
const surveyRows = 50_000

// survey is what a topic holds, as a process sees it that is not the owner.
//
// It reads every outbox before it takes the catalog's snapshot, so that a message on its way from one to the other
// is seen. A single snapshot would not do: TRUNCATE empties a table for older snapshots too.
type survey struct {
	spec Spec
	key  *string // if set, the outboxes' other rows are left out

	shards   []shardSurvey // the home first
	unread   []string      // why some of the others could not be read
	owner    string
	problems []string
	catalog  *catalog
	cancels  cancelSet     // those that are still rows
	shelf    *ledger.Shelf // for as long as the snapshot lasts
}

// shardSurvey is what a topic keeps on one shard.
type shardSurvey struct {
	outbox
	rows     int64
	unseen   int64       // those beyond surveyRows
	waiting  []outboxRow // the earliest that are in no ledger, without their payloads
	cancels  cancelSet
	walBytes int64
	mark     int64 // of its latest spare
}

// take surveys the topic, and calls use within the catalog's snapshot.
func (v *survey) take(ctx context.Context, patience time.Duration, use func(home *pgx.Conn) error) error {
	v.shards = make([]shardSurvey, len(v.spec.Site.Shards))
	v.readOthers(ctx, patience)
	return v.spec.Site.Home().With(ctx, func(conn *pgx.Conn) error {
		if err := v.readHome(ctx, conn); err != nil {
			return err
		}
		snapshot := pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly}
		return pgx.BeginTxFunc(ctx, conn, snapshot, func(pgx.Tx) error {
			if err := v.readCatalog(ctx, conn); err != nil {
				return err
			}
			if err := v.checkRoster(ctx, conn); err != nil {
				return err
			}
			return use(conn)
		})
	})
}

// readOthers reads the shards but the home side by side.
func (v *survey) readOthers(ctx context.Context, patience time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	others := v.spec.Site.Shards[1:]
	errs := task.Each(others, func(i int, shard pg.Endpoint) error {
		return shard.With(ctx, func(conn *pgx.Conn) error { return v.readShard(ctx, conn, &v.shards[i+1]) })
	})
	for i, err := range errs {
		if err != nil {
			v.unread = append(v.unread, fmt.Sprintf("shard %s: %v", others[i].Name, err))
		}
	}
}

func (v *survey) readShard(ctx context.Context, q *pgx.Conn, s *shardSurvey) (err error) {
	if s.outbox, err = findOutbox(ctx, q, v.spec.Name); err != nil {
		return err
	}
	var mayRead bool
	if err := q.QueryRow(ctx, "SELECT has_table_privilege('waybill.outbox', 'SELECT')").Scan(&mayRead); err != nil || !mayRead {
		return cmp.Or(err, errMayNotRead)
	}
	const ofKey = " AND ($1::text IS NULL OR key = $1)"
	var row outboxRow
	var run, due, sent time.Time
	rows, _ := q.Query(ctx, "SELECT id, run, due, sent, key FROM "+s.outbox.rows()+ofKey+" ORDER BY due, id LIMIT $2",
		v.key, surveyRows) // ForEachRow reports the error
	_, err = pgx.ForEachRow(rows, []any{&row.ID, &run, &due, &sent, &row.Key}, func() error {
		row.run, row.Due, row.Sent = run.UnixMicro(), due.UnixMicro(), sent.UnixMicro()
		s.waiting = append(s.waiting, row)
		return nil
	})
	s.rows = int64(len(s.waiting))
	if err == nil && s.rows == surveyRows {
		err = q.QueryRow(ctx, "SELECT count(*) FROM "+s.outbox.rows()+ofKey, v.key).Scan(&s.rows)
		s.unseen = max(s.rows-surveyRows, 0)
	}
	if err != nil {
		return err
	}
	s.cancels = cancelSet{}
	rows, _ = q.Query(ctx, "SELECT key, id, sent FROM waybill.topic_cancel WHERE topic = $2"+ofKey+" LIMIT $3",
		v.key, s.number, surveyRows) // read reports the error
	if err := s.cancels.read(rows); err != nil {
		return err
	}
	if s.mark, err = s.latestMark(ctx, q); err != nil {
		return err
	}
	slot, err := capture.ReadSlot(ctx, q, s.slot())
	s.walBytes = slot.Retained
	return err
}

func (v *survey) readHome(ctx context.Context, conn *pgx.Conn) error {
	home := &v.shards[0]
	if err := v.readShard(ctx, conn, home); err != nil {
		return err
	}
	if home.standbyFor != "" {
		return errStandby
	}
	if err := home.requireHome(); err != nil {
		return err
	}
	if !home.open {
		return ErrNotSetUp
	}
	owner, err := home.job(v.spec.Name).Status(ctx, conn)
	if owner.Alive() {
		v.owner = owner.Owner
	}
	return err
}

func (v *survey) readCatalog(ctx context.Context, conn *pgx.Conn) error {
	home := v.shards[0].outbox
	err := conn.QueryRow(ctx, "SELECT problems FROM waybill.topic_state WHERE topic = $1", home.number).Scan(&v.problems)
	if err != nil {
		return err
	}
	c, err := loadCatalog(ctx, conn, home.number)
	if err != nil {
		return err
	}
	c.settleCancelled()
	n, err := decodeNote(c.positions)
	if err != nil {
		return err
	}
	v.catalog, v.cancels = c, cancelSet{}
	for i := range v.shards {
		s := &v.shards[i]
		if p := n.Positions[s.shard]; p != nil {
			s.waiting = slices.DeleteFunc(s.waiting, func(row outboxRow) bool { return p.Taken.has(row.run, row.ID) })
		}
		for key, calls := range s.cancels {
			v.cancels[key] = append(v.cancels[key], calls...)
		}
	}
	p := home.place(v.spec)
	store, err := home.openStore(ctx, v.spec, p, only(conn))
	v.shelf = ledger.NewShelf(store, p.ledgers())
	return err
}

// checkRoster notes the shards that have messages which the survey cannot see.
func (v *survey) checkRoster(ctx context.Context, conn *pgx.Conn) error {
	r, err := v.shards[0].readRoster(ctx, conn)
	if err != nil {
		return err
	}
	var found []outbox
	for i, s := range v.shards {
		if found = append(found, s.outbox); s.mark > r.mark(s.shard) {
			v.unread = append(v.unread, fmt.Sprintf("shard %s: %v", v.spec.Site.Shards[i].Name, errHomeBehind))
		}
	}
	for _, m := range r.absent(v.spec, found) {
		v.unread = append(v.unread, m.stranded(v.spec).Error())
	}
	return nil
}

// applyCancels does to the survey's catalog what the owner's next fold will do, if that is little work.
func (v *survey) applyCancels(ctx context.Context) {
	keyed := v.catalog.keyedLedgers()
	work := 0
	for _, r := range keyed {
		work += max(r.messages, surveyRows/100)
	}
	if len(v.cancels) == 0 || work > 2*surveyRows {
		return
	}
	for _, r := range keyed {
		if l, err := v.shelf.Read(ctx, r.Ref); err == nil { // the owner reports what it cannot read
			v.catalog.cancel(r.ID, matching(l, v.cancels.covers))
		}
	}
}
