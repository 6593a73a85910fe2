package history

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Shelf is the history that some links have kept in one database, as of one instant.
// It holds a read-only transaction open on its connection.
type Shelf struct {
	conn      *pgx.Conn
	links     []string
	installed bool
	parts     []Part
	shapes    map[int64]*Shape
}

// Part is one table of pages, all from one source shard.
type Part struct {
	Name, Link, Lane, Source string
	Keep                     time.Duration
	Omissions                []string
}

// Shape is a table as it was when some changes were recorded, and what has become of it.
type Shape struct {
	Then, ThenRoot pg.Name
	Columns        []string
	Key            []int // positions in Columns; none for a keyless table

	Name, Root pg.Name  // now; for a table that was dropped, its last name
	Now        []string // each column's present name, or "" if it has been dropped
	Present    []string // all the columns that the table has now; nil if it is gone
	Renamed    []Label  // since
}

// Label is an enum's label that a column could hold.
type Label struct {
	At        int // the column's position
	Then, Now string
}

// In reports whether a row may have the label. Within an array or a record it is only looked for as text.
func (l Label) In(row []change.Value) bool {
	if row == nil || row[l.At].Kind != change.Text {
		return false
	}
	text := string(row[l.At].Data)
	return text == l.Then || strings.IndexAny(text, "{([") == 0 && strings.Contains(unquote.Replace(text), unquote.Replace(l.Then))
}

var unquote = strings.NewReplacer(`"`, "", `\`, "")

func (s *Shape) fits(row []change.Value) bool { return row == nil || len(row) == len(s.Columns) }

// Called reports whether the table, or its partition tree, has or had a name.
func (s *Shape) Called(name pg.Name) bool {
	return name == s.Name || name == s.Root || name == s.Then || name == s.ThenRoot
}

// OpenShelf reads the list of parts, and keeps them from expiring until conn is closed.
func OpenShelf(ctx context.Context, conn *pgx.Conn, links []string) (*Shelf, error) {
	s := &Shelf{conn: conn, links: links, shapes: map[int64]*Shape{}}
	err := pg.IfInstalled(ctx, conn, Component, func() error { // which tries again if a part has just been dropped
		err := s.open(ctx)
		if s.installed = err == nil; err != nil {
			_, _ = conn.Exec(ctx, "ROLLBACK") // if this fails, so does the next statement
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read the history: %w", err)
	}
	return s, nil
}

func (s *Shelf) open(ctx context.Context) (err error) {
	if _, err := s.conn.Exec(ctx, "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL cursor_tuple_fraction = 0.01"); err != nil {
		return err
	}
	rows, _ := s.conn.Query(ctx, `SELECT name, link, lane, source, keep, omissions FROM waybill.history_part
		WHERE link = ANY ($1) AND paged AND to_regclass(format('waybill.%I', name)) IS NOT NULL`, s.links) // CollectRows reports the error
	if s.parts, err = pgx.CollectRows(rows, pgx.RowToStructByPos[Part]); err != nil || len(s.parts) == 0 {
		return err
	}
	if _, err := s.conn.Exec(ctx, "SELECT FROM "+s.allPages()+" WHERE false"); err != nil {
		return err
	}
	return s.readShapes(ctx)
}

const shapesSQL = `SELECT s.id, s.name, s.root, s.columns, s.key,
	coalesce(quote_ident(n.nspname) || '.' || quote_ident(c.relname), s.name),
	coalesce((SELECT r.relnamespace::regnamespace || '.' || quote_ident(r.relname) FROM pg_class r WHERE r.oid = coalesce(pg_partition_root(c.oid), c.oid)), s.root),
	CASE WHEN c.oid = s.born THEN ARRAY(
		SELECT coalesce(a.attname::text, '') FROM unnest(s.numbers) WITH ORDINALITY u(number, place)
		LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = u.number AND NOT a.attisdropped ORDER BY place) ELSE s.columns END,
	CASE WHEN c.oid IS NOT NULL THEN ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) END,
	(SELECT json_agg(json_build_object('at', l.at, 'then', l.label, 'now', e.enumlabel))
		FROM jsonb_to_recordset(s.labels) l(at int, id oid, label name) JOIN pg_enum e ON e.oid = l.id AND e.enumlabel <> l.label)
FROM (SELECT DISTINCT ON (id) * FROM waybill.history_shape WHERE part IN (SELECT name FROM waybill.history_part WHERE link = ANY ($1))
	ORDER BY id, rel NULLS FIRST) s
LEFT JOIN pg_class c ON c.oid = s.rel::oid AND c.relkind = 'r'
LEFT JOIN pg_namespace n ON n.oid = c.relnamespace`

func (s *Shelf) readShapes(ctx context.Context) error {
	var id int64
	var names [4]string
	var columns, key, now, present []string
	var renamed []Label
	rows, _ := s.conn.Query(ctx, shapesSQL, s.links) // ForEachRow reports the error
	_, err := pgx.ForEachRow(rows, []any{&id, &names[0], &names[1], &columns, &key, &names[2], &names[3], &now, &present, &renamed}, func() error {
		shape := &Shape{Columns: columns, Now: now, Present: present, Renamed: slices.Clone(renamed)}
		for _, name := range key {
			shape.Key = append(shape.Key, slices.Index(columns, name))
		}
		for i, name := range []*pg.Name{&shape.Then, &shape.ThenRoot, &shape.Name, &shape.Root} {
			if err := name.UnmarshalText([]byte(names[i])); err != nil {
				return err
			}
		}
		s.shapes[id] = shape
		return nil
	})
	return err
}

// Shape returns the shape that a Tally names.
func (s *Shelf) Shape(t Tally) *Shape { return s.shapes[t.Shape] }

// Conn is the shelf's connection.
func (s *Shelf) Conn() *pgx.Conn { return s.conn }

// Changes reads a transaction's changes in their order.
func (t Transaction) Changes(ctx context.Context, use func(Change) error) error {
	s := t.Shelf
	rows, _ := s.conn.Query(ctx, "SELECT changes FROM "+partTable(t.Part.Name).SQL()+
		" WHERE terms && ARRAY[$1::int4] AND $2::text::pg_lsn BETWEEN first_lsn AND last_lsn ORDER BY number",
		xidTerm(t.XID), t.LSN.String()) // ForEachRow reports the error
	var packed []byte
	var seen int64
	_, err := pgx.ForEachRow(rows, []any{&packed}, func() error {
		return readChanges(packed, s.shapes, func(c Change) error {
			if !c.Txn.Same(t.Txn) {
				return nil
			}
			seen++
			return use(c)
		})
	})
	for _, tally := range t.Tallies {
		if tally.Kept == "" {
			seen -= tally.Inserted + tally.Updated + tally.Deleted
		}
	}
	if err == nil && seen != 0 {
		return fmt.Errorf("%w: it has other changes than its summary counts", errDamaged)
	}
	return err
}

// DroppedRows reads the rows of a table that the transaction dropped, as if it had deleted them.
func (t Transaction) DroppedRows(ctx context.Context, dropped Tally, use func(Change) error) error {
	c := Change{Txn: t.Txn, Shape: t.Shelf.Shape(dropped)}
	rows := t.Shelf.conn.PgConn().ExecParams(ctx, "TABLE "+dropped.KeptIn(), nil, nil, nil, nil)
	var useErr error
	for useErr == nil && rows.NextRow() {
		c.Before = textValues(c.Before, rows.Values())
		c.Before = change.NewTuple(c.Before...).Values(c.Before) // the reader reuses the bytes
		useErr = use(c)
	}
	_, err := rows.Close()
	return cmp.Or(useErr, err)
}
