package history

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Transaction is as much of a source transaction as one shelf has.
type Transaction struct {
	change.Txn
	Tallies []Tally
	Part    *Part
	Shelf   *Shelf
}

// Filter chooses transactions. Its zero value chooses all.
type Filter struct {
	Table        pg.Name
	Since, Until time.Time
	Large        bool
	XIDs         []uint32
	Limit        int // only so many of the newest
}

func (f Filter) spans(at time.Time) bool {
	return !at.Before(f.Since) && (f.Until.IsZero() || !at.After(f.Until))
}

// NewestFirst orders transactions.
func NewestFirst(a, b change.Txn) int {
	return cmp.Or(b.Time.Compare(a.Time), cmp.Compare(b.LSN, a.LSN))
}

// newest gathers the newest of some items, which come from pages in the order of their last commits.
type newest[T any] struct {
	limit int // 0 for all
	txn   func(T) change.Txn
	items []T
}

// wants reports whether a page with no commit after an instant could add any.
func (n *newest[T]) wants(last time.Time) bool {
	if n.limit == 0 || len(n.items) < n.limit {
		return true
	}
	return !last.Before(n.txn(n.sorted()[n.limit-1]).Time)
}

func (n *newest[T]) sorted() []T {
	slices.SortStableFunc(n.items, func(a, b T) int { return NewestFirst(n.txn(a), n.txn(b)) })
	if n.limit > 0 {
		n.items = n.items[:min(len(n.items), n.limit)]
	}
	return n.items
}

// Transactions lists those that a filter chooses, newest first. It reads only summaries.
func (s *Shelf) Transactions(ctx context.Context, f Filter) ([]Transaction, error) {
	conditions, wanted := []string{"summary IS NOT NULL"}, map[uint32]bool{}
	if f.Table != (pg.Name{}) {
		var terms []term
		for _, shape := range s.called(f.Table) {
			terms = append(terms, tableTerm(shape.Then))
		}
		conditions = append(conditions, hasAny(terms))
	}
	if f.Large {
		conditions = append(conditions, hasAny([]term{largeTerm}))
	}
	if f.XIDs != nil {
		var terms []term
		for _, xid := range f.XIDs {
			terms, wanted[xid] = append(terms, xidTerm(xid)), true
		}
		conditions = append(conditions, hasAny(terms))
	}
	touches := func(t Tally) bool { return f.Table == pg.Name{} || s.Shape(t).Called(f.Table) }
	found := newest[Transaction]{limit: f.Limit, txn: func(t Transaction) change.Txn { return t.Txn }}
	err := s.scan(ctx, "summary", conditions, f, found.wants, func(part *Part, packed []byte) error {
		var damaged error
		err := readSummary(packed, func(txn change.Txn, tallies []Tally) {
			switch {
			case slices.ContainsFunc(tallies, func(t Tally) bool { return s.Shape(t) == nil }):
				damaged = errDamaged
			case f.spans(txn.Time) && (f.XIDs == nil || wanted[txn.XID]) && (!f.Large || Large(tallies)) && slices.ContainsFunc(tallies, touches):
				found.items = append(found.items, Transaction{txn, tallies, part, s})
			}
		})
		return cmp.Or(err, damaged)
	})
	return found.sorted(), err
}

// Has reports whether history mentions a table.
func (s *Shelf) Has(table pg.Name) bool { return len(s.called(table)) > 0 }

// called lists the shapes of a table, or of all tables for the zero Name.
func (s *Shelf) called(table pg.Name) []*Shape {
	return slices.DeleteFunc(slices.Collect(maps.Values(s.shapes)), func(shape *Shape) bool {
		return table != pg.Name{} && !shape.Called(table)
	})
}

func hasAny(terms []term) string {
	slices.Sort(terms)
	list := strings.Fields(strings.Trim(fmt.Sprint(slices.Compact(terms)), "[]"))
	return "terms && '{" + strings.Join(list, ",") + "}'::int4[]"
}

func (s *Shelf) allPages() string {
	selects := make([]string, len(s.parts))
	for i, part := range s.parts {
		selects[i] = fmt.Sprintf("SELECT %d AS part, * FROM %s", i, partTable(part.Name).SQL())
	}
	return "(" + strings.Join(selects, " UNION ALL ") + ") pages"
}

// scan reads one field of the pages that meet some conditions, newest first, for as long as they are wanted.
func (s *Shelf) scan(ctx context.Context, field string, conditions []string, span Filter,
	wants func(last time.Time) bool, use func(*Part, []byte) error,
) error {
	if len(s.parts) == 0 {
		return nil
	}
	if !span.Since.IsZero() {
		conditions = append(conditions, "last_time >= "+pg.Literal(timeText(span.Since)))
	}
	if !span.Until.IsZero() {
		conditions = append(conditions, "first_time <= "+pg.Literal(timeText(span.Until)))
	}
	_, err := s.conn.Exec(ctx, fmt.Sprintf("DECLARE pages NO SCROLL CURSOR FOR SELECT part, last_time, %s FROM %s WHERE %s ORDER BY last_time DESC, number DESC",
		field, s.allPages(), strings.Join(conditions, " AND ")))
	for count, more := 16, true; more && err == nil; count = min(2*count, 1024) {
		var part int
		var last time.Time
		var packed []byte
		var tag pgconn.CommandTag
		rows, _ := s.conn.Query(ctx, fmt.Sprintf("FETCH %d FROM pages", count), pg.Once) // ForEachRow reports the error
		tag, err = pgx.ForEachRow(rows, []any{&part, &last, &packed}, func() error {
			if more = more && wants(last); !more {
				return nil
			}
			return use(&s.parts[part], packed)
		})
		more = more && tag.RowsAffected() == int64(count)
	}
	if err == nil {
		_, err = s.conn.Exec(ctx, "CLOSE pages")
	}
	if err != nil {
		return fmt.Errorf("read the history: %w", err)
	}
	return nil
}

// Key is the text of a row's key, by the present names of its columns. The name "" stands for a key's only column.
type Key map[string]string

// Version is one change to a row that was sought by its key.
type Version struct {
	Change
	Part *Part
}

// Versions lists the changes to the rows that had a key, newest first. It reports false if no table has such a key.
func (s *Shelf) Versions(ctx context.Context, f Filter, key Key) (versions []Version, fits bool, err error) {
	sought := map[*Shape][]wanted{}
	var terms []term
	for _, shape := range s.called(f.Table) {
		values, err := s.wantedOf(ctx, shape, key)
		if err != nil {
			return nil, false, err
		}
		if values != nil {
			row := make([]change.Value, len(shape.Columns))
			for i, at := range shape.Key {
				row[at].Data = values[i].text
			}
			sought[shape], terms = values, append(terms, keyTerm(tableTerm(shape.ThenRoot), row, shape.Key))
		}
	}
	has := func(shape *Shape, row []change.Value) bool {
		values := sought[shape]
		return row != nil && values != nil && slices.EqualFunc(shape.Key, values, func(at int, w wanted) bool {
			return row[at].Kind == change.Text && w.is(row[at].Data)
		})
	}
	found := newest[Version]{limit: f.Limit, txn: func(v Version) change.Txn { return v.Txn }}
	err = s.scan(ctx, "changes", []string{hasAny(terms)}, f, found.wants, func(part *Part, packed []byte) error {
		start := len(found.items)
		err := readChanges(packed, s.shapes, func(c Change) error {
			if f.spans(c.Txn.Time) && (has(c.Shape, c.Before) || has(c.Shape, c.After)) {
				c.Before, c.After = detach(c.Before), detach(c.After)
				found.items = append(found.items, Version{c, part})
			}
			return nil
		})
		slices.Reverse(found.items[start:])
		return err
	})
	return found.sorted(), len(sought) > 0, err
}

// detach copies a row out of its page.
func detach(row []change.Value) []change.Value {
	if row == nil {
		return nil
	}
	return change.NewTuple(row...).Values(nil)
}

// wanted is the value that one of a key's columns must have.
type wanted struct {
	text             []byte
	decimal, anyCase bool // the column's type holds such other spellings equal
}

func (w wanted) is(text []byte) bool {
	switch {
	case w.decimal:
		return bytes.Equal(trimZeros(text), trimZeros(w.text))
	case w.anyCase:
		return bytes.Equal(foldCase(text), foldCase(w.text))
	}
	return bytes.Equal(text, w.text)
}

// wantedOf has a value for each column of a shape's key, or is nil if the key is of other columns.
func (s *Shelf) wantedOf(ctx context.Context, shape *Shape, key Key) (values []wanted, err error) {
	if len(shape.Key) != len(key) {
		return nil, nil
	}
	for _, at := range shape.Key {
		names := []string{shape.Now[at], shape.Columns[at], ""}
		given := slices.IndexFunc(names, func(name string) bool { _, ok := key[name]; return ok })
		if given < 0 {
			return nil, nil
		}
		value, err := s.respell(ctx, shape, shape.Now[at], key[names[given]])
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, nil
}

// keyTypeSQL describes the type beneath the domains of column $3, in table $1 or else in its root $2.
const keyTypeSQL = `WITH RECURSIVE under(type, mod, collated) AS (
		SELECT atttypid, atttypmod, attcollation FROM pg_attribute WHERE attrelid = coalesce(to_regclass($1), to_regclass($2)) AND attname = $3
		UNION ALL SELECT typbasetype, typtypmod, collated FROM under JOIN pg_type ON oid = type AND typtype = 'd')
	SELECT format_type(type, mod), type < 16384 AND typname <> 'varchar', typname = 'numeric',
		typname = 'citext' OR EXISTS (SELECT FROM pg_collation c WHERE c.oid = collated AND NOT collisdeterministic)
	FROM under JOIN pg_type y ON y.oid = type AND typtype <> 'd'`

// respell writes a value as its column would, since a time or a uuid has many spellings. It leaves one that does not fit.
func (s *Shelf) respell(ctx context.Context, shape *Shape, column, value string) (w wanted, err error) {
	err = pg.ReadAndUnlock(ctx, s.conn, func() error {
		var typeName string
		var casts bool
		err := s.conn.QueryRow(ctx, keyTypeSQL, shape.Name.SQL(), shape.Root.SQL(), column).Scan(&typeName, &casts, &w.decimal, &w.anyCase)
		if err != nil || !casts {
			return err
		}
		return s.conn.QueryRow(ctx, "SELECT format('%s', $1::text::"+typeName+")", pg.Once, value).Scan(&value)
	})
	w.text = []byte(value)
	if errors.Is(err, pgx.ErrNoRows) || strings.HasPrefix(pg.Code(err), "22") {
		return w, nil
	}
	return w, err
}
