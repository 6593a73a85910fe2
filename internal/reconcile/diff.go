package reconcile

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/task"
)

// tid is a row's place in its table: a page, and 16 bits of line number. Lines
// count from 1, so 0 is no row. It holds for as long as the table is locked.
type tid uint64

func parseTID(wire []byte) tid {
	return tid(binary.BigEndian.Uint32(wire))<<16 | tid(binary.BigEndian.Uint16(wire[4:]))
}

func (t tid) String() string { return fmt.Sprintf("(%d,%d)", t>>16, uint16(t)) }

// tidArray is the text of a tid[].
func tidArray(tids []tid) string {
	text := []byte{'{'}
	for i, t := range tids {
		if i > 0 {
			text = append(text, ',')
		}
		text = append(append(append(text, '"'), t.String()...), '"')
	}
	return string(text) + "}"
}

func atSQL(tids []tid) string { return "ctid = ANY ('" + tidArray(tids) + "'::tid[])" }

// byAddress makes the rest of a unit fetch rows by tid, however many it asks for.
const byAddress = "SET LOCAL enable_seqscan = off; SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_nestloop = on"

// filter picks some of a scope's rows, the same on both sides.
type filter struct {
	sql    func(on *session) string
	bitmap []byte // its parameter, if it has one
}

var everyRow = filter{sql: func(*session) string { return "true" }}

// entry stands for one row.
type entry struct {
	key, row int64 // hashes
	at       tid
}

// listing streams entries, ordered by their hashes.
type listing struct {
	rows *pgconn.ResultReader
	entry
	ended bool
	err   error
}

func (s *session) list(ctx context.Context, p *pair, f filter) *listing {
	if err := s.prime(ctx); err != nil {
		return &listing{err: err}
	}
	sql := "SELECT " + p.keyHash(s) + ", " + s.row(p.columns) + ", ctid" + p.from(s) + " AND " + f.sql(s) + " ORDER BY 1, 2"
	var parameters [][]byte
	if f.bitmap != nil {
		parameters = [][]byte{f.bitmap}
	}
	binaryFormat := []int16{pgtype.BinaryFormatCode}
	l := &listing{rows: s.conn.PgConn().ExecParams(ctx, sql, parameters, nil, binaryFormat[:len(parameters)], binaryFormat)}
	l.advance()
	return l
}

func (l *listing) advance() {
	if !l.rows.NextRow() {
		l.ended = true
		_, l.err = l.rows.Close()
		return
	}
	values := l.rows.Values()
	l.entry = entry{int64(binary.BigEndian.Uint64(values[0])), int64(binary.BigEndian.Uint64(values[1])), parseTID(values[2])}
}

// listBoth starts a listing on each side at once.
func (w *worker) listBoth(ctx context.Context, p *pair, f filter) (source, target *listing) {
	var starting task.WaitGroup
	starting.Go(func() { target = w.target.list(ctx, p, f) })
	starting.Go(func() { source = w.source.list(ctx, p, f) })
	starting.Wait()
	return source, target
}

// difference is a row that one side lacks, or a key whose rows differ.
type difference struct {
	key            int64 // its hash
	source, target tid
}

func (d difference) kind() string {
	switch {
	case d.target == 0:
		return Missing
	case d.source == 0:
		return Extra
	}
	return Changed
}

// diff visits the differences among the rows that the filters pick. Both
// connections are busy meanwhile.
func (w *worker) diff(ctx context.Context, p *pair, filters []filter, visit func(difference) error) error {
	for _, f := range filters {
		source, target := w.listBoth(ctx, p, f)
		if err := merge(source, target, visit); err != nil {
			return err
		}
	}
	return nil
}

// merge cancels equal rows one for one, so duplicates count, and pairs what is
// left by key. It holds one row back, whatever the listings' length.
func merge(source, target *listing, visit func(difference) error) error {
	var held difference
	release := func(next difference) error {
		previous := held
		if held = next; previous == (difference{}) {
			return nil
		}
		return visit(previous)
	}
	for {
		// A listing that failed has not said that its other rows are absent.
		if err := cmp.Or(source.err, target.err); err != nil {
			return err
		}
		if source.ended && target.ended {
			return release(difference{})
		}
		var next difference
		switch order := compareListings(source, target); {
		case order == 0:
			source.advance()
			target.advance()
			continue
		case order < 0:
			next = difference{key: source.key, source: source.at}
			source.advance()
		default:
			next = difference{key: target.key, target: target.at}
			target.advance()
		}
		if held.key == next.key && (held.source == 0) != (next.source == 0) && (held.target == 0) != (next.target == 0) {
			held.source, held.target = held.source|next.source, held.target|next.target
		} else if err := release(next); err != nil {
			return err
		}
	}
}

func compareListings(source, target *listing) int {
	switch {
	case source.ended:
		return 1
	case target.ended:
		return -1
	}
	return cmp.Or(cmp.Compare(source.key, target.key), cmp.Compare(source.row, target.row))
}
