package partition

import (
	"cmp"
	"context"
	_ "embed" // catalog queries
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// A plain table is adopted without copying a row: it becomes the first partition of a new
// table, which takes its name and all that hangs on it. Its rows then leave it a segment at a time.

// ErrPlain reports a table that has no partitions at all.
var ErrPlain = errors.New("it is a plain table")

const (
	adoptedSuffix = "_adopted"

	// boundCheck proves, before any lock that stops the application, that the rows fit the partition.
	boundCheck = "waybill_adoption"
)

// Adopted is the partition that was once the whole table, or nil. Its name marks it, since a link copies that.
func (t *Table) Adopted() *Partition {
	at := slices.IndexFunc(t.Partitions, func(p Partition) bool {
		return strings.HasSuffix(p.Name.Name, adoptedSuffix) && !p.Window.From.After(segment.Min)
	})
	if at < 0 {
		return nil
	}
	return &t.Partitions[at]
}

// Plain is a table that is to be partitioned by a column.
type Plain struct {
	Name    pg.Name
	Time    string
	Reading Reading
}

func (p Plain) adopted() pg.Name {
	return pg.Name{Schema: p.Name.Schema, Name: withSuffix(p.Name.Name, adoptedSuffix)}
}

func (p Plain) rest() pg.Name {
	return pg.Name{Schema: p.Name.Schema, Name: withSuffix(p.Name.Name, "_default")}
}

var (
	//go:embed plain_obstacles.sql
	obstaclesSQL string
	//go:embed plain_swap.sql
	swapSQL string
)

// Obstacles lists what must change before the table can be adopted. It changes nothing.
func (p Plain) Obstacles(ctx context.Context, q pg.Querier) ([]string, error) {
	table, err := pg.LoadTable(ctx, q, p.Name)
	if err != nil {
		return nil, err
	}
	column := table.Column(p.Time)
	if column == nil || kinds[column.TypeOID] == 0 || column.Generated {
		return []string{fmt.Sprintf("it has no stored column %s of type timestamptz, timestamp, date, integer or bigint; correct the group's time",
			pg.Ident(p.Time))}, nil
	}
	obstacles, err := p.catalogObstacles(ctx, q)
	if err != nil {
		return nil, err
	}
	err = RequireVisible(ctx, q, p.Name)
	if hidden, is := errors.AsType[*pg.UserError](err); is {
		return append(obstacles, hidden.Error()), nil
	}
	if err != nil || column.NotNull {
		return obstacles, err
	}
	var timeless bool
	err = q.QueryRow(ctx, "SELECT EXISTS (SELECT FROM "+p.Name.SQL()+" WHERE "+pg.Ident(p.Time)+" IS NULL)").Scan(&timeless)
	if timeless {
		obstacles = append(obstacles, fmt.Sprintf("some rows have NULL for %s, and could never expire; give them a time", pg.Ident(p.Time)))
	}
	return obstacles, err
}

func (p Plain) catalogObstacles(ctx context.Context, q pg.Querier) ([]string, error) {
	rows, _ := q.Query(ctx, obstaclesSQL, p.Name.SQL(), p.Time, []string{p.adopted().SQL(), p.rest().SQL()}) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// boundMargin is the least time for which the table goes on taking rows, should the adoption be killed and leave its check.
const boundMargin = 24 * time.Hour

// Adopt partitions the table while it is in use. Its rows stay where they are, in a partition that ends on the grid.
func (p Plain) Adopt(ctx context.Context, conn *pgx.Conn, length segment.Length, now time.Time) error {
	table, err := pg.LoadTable(ctx, conn, p.Name)
	if err != nil {
		return err
	}
	t := &Table{Table: table, Time: p.Time}
	t.Axis = segment.Axis{Column: pg.Ident(p.Time), Kind: kinds[t.Column(p.Time).TypeOID], Unit: p.Reading.Unit, Zone: p.Reading.Zone}
	if err := t.findUnit(ctx, conn, nil); err != nil || !t.UnitKnown {
		return cmp.Or(err, ErrUnit)
	}
	var text *string
	if err := conn.QueryRow(ctx, "SELECT max("+t.Axis.Column+")::text FROM "+p.Name.SQL()).Scan(&text); err != nil {
		return err
	}
	last := t.Axis.Point(now)
	if text != nil {
		newest, err := t.Axis.Parse(*text)
		if err != nil {
			return err
		}
		if newest.After(last) {
			last = newest
		}
	}
	window := segment.Window{From: segment.Min, To: t.Axis.Grid(length).Cell(last.Add(boundMargin)).To}
	if err := p.prove(ctx, conn, t.Axis.Where(window)); err != nil {
		return err
	}
	return pg.WithShortLocks(ctx, conn, "partition "+p.Name.String(), func(tx pgx.Tx) error {
		return p.swap(ctx, tx, Partition{OID: t.OID, Name: p.adopted(), Clause: t.Axis.Clause(window), Window: window}, t.Axis.Unit)
	})
}

// outwaitVacuumSQL takes a lock that no reader or writer waits for. An autovacuum gives way only after a second.
func (p Plain) outwaitVacuumSQL() string {
	return "SET LOCAL lock_timeout = '5s'; LOCK " + p.Name.SQL() + " IN SHARE UPDATE EXCLUSIVE MODE; " + pg.ShortLocksSQL + ";"
}

func (p Plain) alter(ctx context.Context, conn *pgx.Conn, how string) error {
	return pg.WithShortLocks(ctx, conn, "alter "+p.Name.String(), func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, p.outwaitVacuumSQL()+"ALTER TABLE "+p.Name.SQL()+" "+how)
		return err
	})
}

func (p Plain) prove(ctx context.Context, conn *pgx.Conn, bounds string) error {
	err := p.alter(ctx, conn, fmt.Sprintf("DROP CONSTRAINT IF EXISTS %s, ADD CONSTRAINT %[1]s CHECK (%s IS NOT NULL AND %s) NOT VALID",
		boundCheck, pg.Ident(p.Time), bounds))
	if err != nil {
		return err
	}
	if err := fault.At(ctx, "bounded"); err != nil {
		return err
	}
	return p.alter(ctx, conn, "VALIDATE CONSTRAINT "+boundCheck)
}

// Abandon removes what an unfinished adoption left.
func (p Plain) Abandon(ctx context.Context, conn *pgx.Conn) error {
	var left bool
	err := conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_constraint WHERE conrelid = to_regclass($1) AND conname = $2)",
		p.Name.SQL(), boundCheck).Scan(&left)
	if err != nil || !left {
		return err
	}
	return p.alter(ctx, conn, "DROP CONSTRAINT "+boundCheck)
}

// lockViewsSQL locks the views over table $1 and nothing beneath them, which LOCK cannot.
// A query locks its view first, so any other order would wait for it while it waits.
const lockViewsSQL = `SELECT coalesce(string_agg(DISTINCT format('ALTER VIEW %s OWNER TO %s;', c.oid::regclass, relowner::regrole), ''), '')
	FROM pg_depend JOIN pg_rewrite r ON r.oid = objid JOIN pg_class c ON c.oid = ev_class AND relkind = 'v'
	WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass AND refobjid = $1`

// swap changes only the catalog, so it takes as long for a large table as for a small one.
func (p Plain) swap(ctx context.Context, tx pgx.Tx, old Partition, unit time.Duration) error {
	var lockViews string
	if err := tx.QueryRow(ctx, lockViewsSQL, old.OID).Scan(&lockViews); err != nil {
		return err
	}
	// It waits for several locks, and the application for their sum.
	if _, err := tx.Exec(ctx, p.outwaitVacuumSQL()+"SET LOCAL lock_timeout = 150;"+lockViews+"LOCK "+p.Name.SQL()); err != nil {
		return err
	}
	if obstacles, err := p.catalogObstacles(ctx, tx); err != nil || len(obstacles) > 0 {
		return cmp.Or(err, errors.New("it changed just now: "+strings.Join(obstacles, "; ")))
	}
	lent, err := lentIdentity(ctx, tx, old)
	if err != nil {
		return err
	}
	var before, after string
	if err := tx.QueryRow(ctx, swapSQL, old.OID, old.Name.Name, p.Time, p.rest().SQL(), lent).Scan(&before, &after); err != nil {
		return err
	}
	if err := run(ctx, tx, before); err != nil {
		return err
	}
	parent, err := Read(ctx, tx, p.Name, Reading{Zone: p.Reading.Zone, Unit: unit})
	if err != nil {
		return err
	}
	if err := parent.Attach(ctx, tx, old); err != nil {
		return err
	}
	if err := run(ctx, tx, after); err != nil {
		return err
	}
	return parent.inherit(ctx, tx, p.rest(), old)
}

// run executes definitions that the server printed, some of which name operators without their schema.
func run(ctx context.Context, tx pgx.Tx, sql string) error {
	path, err := pg.OperatorPath(ctx, tx, sql)
	if err == nil {
		_, err = tx.Exec(ctx, path.SetSQL()+";"+sql+"; SET LOCAL search_path = pg_catalog, pg_temp")
	}
	return err
}

const timeIndexedSQL = `SELECT EXISTS (SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
	JOIN pg_class c ON c.oid = indexrelid JOIN pg_am am ON am.oid = relam
	WHERE indrelid = $1 AND attname = $2 AND indisvalid AND indpred IS NULL AND amname = 'btree')`

// IndexTime lets each segment be found in the adopted partition without a scan of all the others.
func (t *Table) IndexTime(ctx context.Context, conn *pgx.Conn, p Partition) error {
	var indexed bool
	if err := conn.QueryRow(ctx, timeIndexedSQL, p.OID, t.Time).Scan(&indexed); err != nil || indexed {
		return err
	}
	index := pg.Name{Schema: p.Name.Schema, Name: withSuffix(t.Name.Name, adoptedSuffix+"_time")}
	return patiently(ctx, conn, "DROP INDEX CONCURRENTLY IF EXISTS "+index.SQL(),
		fmt.Sprintf("CREATE INDEX CONCURRENTLY %s ON %s (%s)", pg.Ident(index.Name), p.Name.SQL(), t.Axis.Column))
}

// patiently runs statements that wait for old transactions, and that keep no reader or writer waiting meanwhile.
func patiently(ctx context.Context, conn *pgx.Conn, statements ...string) error {
	var usual string
	if err := conn.QueryRow(ctx, "SELECT current_setting('lock_timeout'), set_config('lock_timeout', '5min', false)").Scan(&usual, nil); err != nil {
		return err
	}
	var err error
	for i := 0; i < len(statements) && err == nil; i++ {
		_, err = conn.Exec(ctx, statements[i])
	}
	_, resetErr := conn.Exec(ctx, "SET lock_timeout = "+pg.Literal(usual))
	return cmp.Or(err, resetErr)
}
