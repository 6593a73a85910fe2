// Package partition reads and changes time-partitioned tables: it finds their
// partitions, makes new ones, and keeps a later stage's table in step with an
// earlier one's.
//
// Invariant: no change here loses a row, or waits long for a lock.
package partition

import (
	"context"
	_ "embed" // catalog queries
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/change"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

// Table is a table that is partitioned by the range of a time column.
type Table struct {
	*pg.Table
	Time       string
	Axis       segment.Axis
	Partitions []Partition // without Default
	Default    *Partition
	Collations map[string]Collation // by column

	// UnitKnown is false for an epoch column when nothing shows its unit.
	UnitKnown bool
}

// Partition is a direct child of a Table. It may have partitions of its own.
type Partition struct {
	OID    change.OID
	Name   pg.Name
	Clause string         // FOR VALUES ..., or DefaultClause
	Window segment.Window `json:"-"`

	// Unmovable is set for a foreign table, and for one that someone has begun to detach.
	Unmovable bool
}

// DefaultClause is the Clause of a default partition.
const DefaultClause = "DEFAULT"

// Reading says how to take a time column's values.
type Reading struct {
	Zone *time.Location
	Unit time.Duration // of an epoch integer; 0 infers it
}

//go:embed table.sql
var tableSQL string

var kinds = map[change.OID]segment.Kind{
	pgtype.TimestamptzOID: segment.Timestamptz, pgtype.TimestampOID: segment.Timestamp, pgtype.DateOID: segment.Date,
	pgtype.Int4OID: segment.Int4, pgtype.Int8OID: segment.Int8,
}

// Read describes a table. It returns nil if the catalog has no such table.
func Read(ctx context.Context, q pg.Querier, name pg.Name, reading Reading) (*Table, error) {
	found, err := pg.LoadTables(ctx, q, name)
	if err != nil || found[name] == nil {
		return nil, err
	}
	if err := pg.RequireSafeReads(ctx, q, found[name]); err != nil {
		return nil, err
	}
	t := &Table{Table: found[name]}
	var key *string
	var children []Partition
	if err := q.QueryRow(ctx, tableSQL, t.OID).Scan(&key, &children, &t.Collations); err != nil {
		return nil, fmt.Errorf("list the partitions of %s: %w", name, err)
	}
	if !t.Partitioned {
		return nil, ErrPlain
	}
	if key == nil || kinds[t.Column(*key).TypeOID] == 0 {
		return nil, &pg.UserError{
			What: fmt.Sprintf("table %s is not partitioned by range on a time column", name),
			Next: "partition it by one column of type timestamptz, timestamp, date, integer or bigint",
		}
	}
	t.Time = *key
	t.Axis = segment.Axis{Column: pg.Ident(t.Time), Kind: kinds[t.Column(t.Time).TypeOID], Unit: reading.Unit, Zone: reading.Zone}
	if err := t.place(ctx, q, children); err != nil {
		return nil, fmt.Errorf("table %s: %w", name, err)
	}
	return t, nil
}

func (t *Table) place(ctx context.Context, q pg.Querier, children []Partition) error {
	var bounds []segment.Bounds
	var values []string
	for _, p := range children {
		if p.Clause == DefaultClause {
			t.Default = &p
			continue
		}
		b, err := segment.ParseBounds(p.Clause)
		if err != nil {
			return err
		}
		t.Partitions, bounds, values = append(t.Partitions, p), append(bounds, b), append(values, b.Values()...)
	}
	err := t.findUnit(ctx, q, values)
	for i := 0; i < len(bounds) && err == nil; i++ {
		t.Partitions[i].Window, err = t.Axis.Window(bounds[i])
	}
	return err
}

// ErrUnit asks for the unit of an epoch column.
var ErrUnit = errors.New("cannot tell the unit of its time column; set the group's epoch to seconds, milliseconds, microseconds or nanoseconds")

func (t *Table) findUnit(ctx context.Context, q pg.Querier, bounds []string) error {
	if t.UnitKnown = !t.Axis.Epoch() || t.Axis.Unit != 0; t.UnitKnown {
		return nil
	}
	unit, err := segment.GuessUnit(bounds)
	if err == nil && unit == 0 {
		var latest string
		if err := q.QueryRow(ctx, "SELECT coalesce(max("+t.Axis.Column+"), 0)::text FROM "+t.Name.SQL()).Scan(&latest); err != nil {
			return err
		}
		unit, err = segment.GuessUnit([]string{latest})
	}
	if err != nil {
		return fmt.Errorf("%w (%w)", ErrUnit, err)
	}
	if t.Axis.Unit, t.UnitKnown = unit, unit != 0; !t.UnitKnown {
		t.Axis.Unit = time.Second // any unit reads zero rightly
	}
	return nil
}

// RequireVisible refuses a table in which row security hides rows from this role.
func RequireVisible(ctx context.Context, q pg.Querier, name pg.Name) error {
	var hidden bool
	if err := q.QueryRow(ctx, "SELECT row_security_active($1::text)", name.SQL()).Scan(&hidden); err != nil || !hidden {
		return err
	}
	return &pg.UserError{
		What: fmt.Sprintf("row security hides rows of %s from Waybill's role", name),
		Next: fmt.Sprintf("connect as a role with BYPASSRLS, or as the owner after ALTER TABLE %s NO FORCE ROW LEVEL SECURITY", name),
	}
}

// All is the partitions, with the default one.
func (t *Table) All() []Partition {
	if t.Default == nil {
		return t.Partitions
	}
	return append(slices.Clip(t.Partitions), *t.Default)
}

// During is the table's rows in a window.
func (t *Table) During(w segment.Window) rows.Query {
	return rows.Query{From: t.Name.SQL(), View: rows.Condition(t.Axis.Where(w))}
}

// earliest is the first time at or after from among some rows, if there is one.
func (t *Table) earliest(ctx context.Context, q pg.Querier, among rows.Query, from time.Time) (time.Time, bool, error) {
	var text *string
	later := t.Axis.Where(segment.Window{From: from, To: segment.Max})
	if err := q.QueryRow(ctx, "SELECT min("+t.Axis.Column+")::text FROM "+among.SQL()+" AND "+later).Scan(&text); err != nil || text == nil {
		return time.Time{}, false, err
	}
	point, err := t.Axis.Parse(*text)
	return point, err == nil, err
}

// Cells lists, in order, the cells of a grid in which some rows lie, up to a limit.
func (t *Table) Cells(ctx context.Context, q pg.Querier, among rows.Query, grid segment.Grid, until time.Time) ([]segment.Window, error) {
	var cells []segment.Window
	for from := segment.Min; from.Before(until); {
		point, found, err := t.earliest(ctx, q, among, from)
		if err != nil || !found {
			return cells, err
		}
		cell := grid.Cell(point)
		if from = cell.To; !from.After(until) {
			cells = append(cells, cell)
		}
	}
	return cells, nil
}

// Size is a partition's rows, by the server's estimate, and its bytes.
func (p Partition) Size(ctx context.Context, conn *pgx.Conn) (rows, bytes int64, err error) {
	err = pg.ReadWithShortLocks(ctx, conn, "measure "+p.Name.String(), func() error {
		return conn.QueryRow(ctx, `SELECT coalesce(sum(coalesce(nullif(pg_stat_get_live_tuples(c.oid), 0), greatest(c.reltuples, 0)::int8)), 0),
			coalesce(sum(pg_total_relation_size(c.oid)), 0)
			FROM pg_partition_tree($1::oid) t JOIN pg_class c ON c.oid = t.relid WHERE t.isleaf`, p.OID).Scan(&rows, &bytes)
	})
	return rows, bytes, err
}

// Indexed lists the columns that some index of a partition covers.
func (p Partition) Indexed(ctx context.Context, q pg.Querier) ([]string, error) {
	var names []string
	err := q.QueryRow(ctx, `SELECT ARRAY(SELECT DISTINCT a.attname::text FROM pg_index i
		JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = ANY (i.indkey) WHERE i.indrelid = $1)`, p.OID).Scan(&names)
	return names, err
}
