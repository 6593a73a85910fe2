package timers

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// inboxRelation describes waybill.topic_inbox as a stream would. No table of the source has its OID.
var inboxRelation = &change.Relation{OID: 1, Schema: "waybill", Name: "topic_inbox", FullIdentity: true, Columns: []change.Column{
	{Name: "topic", Type: pgtype.TextOID, TypeMod: -1, Key: true},
	{Name: "id", Type: pgtype.Int8OID, TypeMod: -1, Key: true},
	{Name: "sent", Type: pgtype.TimestamptzOID, TypeMod: -1, Key: true},
	{Name: "key", Type: pgtype.TextOID, TypeMod: -1, Key: true},
	{Name: "run", Type: pgtype.TimestamptzOID, TypeMod: -1, Key: true},
	{Name: "due", Type: pgtype.TimestamptzOID, TypeMod: -1, Key: true},
	{Name: "payload", Type: pgtype.TextOID, TypeMod: -1, Key: true},
}}

var inboxColumns = []string{"topic", "id", "sent", "key", "run", "due", "payload"}

// forwarder turns one lane's sends and cancels into rows of its target's inbox.
type forwarder struct {
	link           string
	source, target pg.Endpoint
	position       int // of the target in its site

	seen   map[*change.Relation]bool
	topics map[int]string // ids by their number on the source; "" for one that is not carried
	values []change.Value
}

// Forwarder returns a function that takes an insert into a table that pg.HoldsMessages, and
// returns the insert to make on the target, or nil for none. It is not for concurrent use.
func (Carrier) Forwarder(link string, source, target pg.Endpoint, position int) func(context.Context, change.Change) (*change.Change, error) {
	f := &forwarder{link: link, source: source, target: target, position: position}
	f.seen, f.topics = map[*change.Relation]bool{}, map[int]string{}
	return f.forward
}

func (f *forwarder) forward(ctx context.Context, c change.Change) (*change.Change, error) {
	if !f.seen[c.Relation] { // a new topic may have the number of one that was dropped
		if len(f.seen) > 1000 { // each truncation has its table described anew
			clear(f.seen)
		}
		f.seen[c.Relation] = true
		clear(f.topics)
	}
	f.values = c.New.Values(f.values)
	column := func(name string) change.Value {
		if at := c.Relation.Index(name); at >= 0 {
			return f.values[at]
		}
		return change.Value{Kind: change.Null}
	}
	owner, perTopic := column("topic"), 1
	if owner.Kind == change.Null {
		owner, perTopic = column("leaf"), leaves
	}
	number, err := readInt(owner)
	if err != nil {
		return nil, err
	}
	id, err := f.topic(ctx, number/perTopic)
	if err != nil || id == "" {
		return nil, err
	}
	row := []change.Value{{Kind: owner.Kind, Data: []byte(id)}} // text is the same in binary
	for _, name := range inboxColumns[1:] {
		row = append(row, column(name))
	}
	return &change.Change{Op: change.Insert, Relation: inboxRelation, New: change.NewTuple(row...)}, nil
}

func readInt(v change.Value) (int, error) {
	if v.Kind == change.Binary && len(v.Data) == 4 {
		return int(binary.BigEndian.Uint32(v.Data)), nil
	}
	return strconv.Atoi(string(v.Data))
}

// topic makes the standby if need be, since a message can come before the first Copy.
func (f *forwarder) topic(ctx context.Context, number int) (string, error) {
	if id, known := f.topics[number]; known {
		return id, nil
	}
	topics, err := originalsAt(ctx, f.source)
	if err != nil {
		return "", err
	}
	var id string
	if at := slices.IndexFunc(topics, func(t original) bool { return t.Number == number && t.Writes }); at >= 0 {
		err := f.target.Briefly(ctx, func(conn *pgx.Conn) error {
			_, err := topics[at].enrol(ctx, conn, f.link, f.position)
			return err
		})
		if err == nil {
			id = topics[at].ID
		} else if !errors.Is(err, errRival) {
			return "", err
		}
	}
	f.topics[number] = id
	return id, nil
}

// In a rowSet, a cancel has run 0. These have the same columns, for a FROM clause.

func (o outbox) inboxRows() string {
	return "(SELECT id, sent, key, run, due, payload FROM waybill.topic_inbox WHERE topic = " + pg.Literal(o.id) + ") r"
}

func (o outbox) sentRows() string {
	return "(SELECT id, sent, key, run, due, payload FROM " + o.rows() +
		" UNION ALL SELECT id, sent, key, NULL, NULL, NULL FROM waybill.topic_cancel WHERE topic = " + strconv.Itoa(o.number) + ") r"
}

func readRowSet(ctx context.Context, q pg.Querier, from string) (rowSet, error) {
	set := rowSet{}
	var run time.Time
	var id int64
	rows, _ := q.Query(ctx, "SELECT coalesce(run, 'epoch'), id FROM "+from) // ForEachRow reports the error
	_, err := pgx.ForEachRow(rows, []any{&run, &id}, func() error {
		set.add(run.UnixMicro(), id)
		return nil
	})
	return set, err
}

// pruneInbox deletes some rows.
func (o outbox) pruneInbox(ctx context.Context, q pg.Querier, rows rowSet) error {
	for run, ids := range rows {
		list := make([]int64, 0, ids.GetCardinality())
		for next := ids.Iterator(); next.HasNext(); {
			list = append(list, int64(next.Next()))
		}
		_, err := q.Exec(ctx, `DELETE FROM waybill.topic_inbox
			WHERE topic = $1 AND coalesce(run, 'epoch') = $2 AND id IN (SELECT unnest($3::int8[]))`,
			pgx.QueryExecModeDescribeExec, o.id, time.UnixMicro(run), list)
		if err != nil {
			return err
		}
	}
	return nil
}

// queueInbox makes sends and cancels of the rows in the inbox.
func (o outbox) queueInbox(batch *pgx.Batch) {
	batch.Queue(`INSERT INTO waybill.outbox SELECT DISTINCT ON (run, id) id, run, due, sent, $1::int, key, payload
		FROM `+o.inboxRows()+` WHERE run IS NOT NULL`, leaves*o.number)
	batch.Queue("INSERT INTO waybill.topic_cancel SELECT DISTINCT $1::int, key, id, sent FROM "+o.inboxRows()+" WHERE run IS NULL", o.number)
}

// fillInbox copies from another database those rows of a FROM clause that are wanted, and takes them out of that set.
func (o outbox) fillInbox(ctx context.Context, tx pgx.Tx, source *pgx.Conn, from string, wanted rowSet) error {
	rows, _ := source.Query(ctx, "SELECT * FROM "+from) // Err reports the error
	defer rows.Close()
	_, err := tx.CopyFrom(ctx, pgx.Identifier{"waybill", "topic_inbox"}, inboxColumns, pgx.CopyFromFunc(func() ([]any, error) {
		for rows.Next() {
			var id int64
			var sent time.Time
			var run, due *time.Time
			var key, payload *string
			if err := rows.Scan(&id, &sent, &key, &run, &due, &payload); err != nil {
				return nil, err
			}
			var started int64
			if run != nil {
				started = run.UnixMicro()
			}
			if wanted.remove(started, id) {
				return []any{o.id, id, sent, key, run, due, payload}, nil
			}
		}
		return nil, rows.Err()
	}))
	return err
}
