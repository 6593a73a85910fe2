package lifecycle

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/reconcile"
	"waybill/internal/task"
)

// shipment is rows on their way into a PostgreSQL stage.
type shipment struct {
	id     string // its receipts' name; loading an id again replaces what it loaded before
	table  pg.Name
	window segment.Window   // holds every row that the id ever had
	cells  []segment.Window // the partitions that it needs

	conn    *pgx.Conn // on which rows does not change
	rows    string    // what follows FROM, ending in a WHERE clause
	columns []pg.Column

	announce func(ctx context.Context, copy string) error // may be nil
	task     progress.Task
}

// errBehind reports that the rows have a column which the next stage has yet to follow.
var errBehind = errors.New("the next stage's table does not have its columns")

// load routes a shipment to a stage's shards, and returns how many of its rows they hold.
func (s *session) load(ctx context.Context, to *stage, ship shipment) (int64, error) {
	if err := s.requireInPlace(ctx, to, ship.id); err != nil {
		return 0, err
	}
	var total int64
	for _, sh := range to.shards {
		d := delivery{shipment: ship, group: s.Name, shard: sh, target: sh.tables[ship.table]}
		if ranges := to.shardMap.Placed(ship.table); ranges != nil {
			d.rows += " AND (" + ranges.Predicate(sh.Name) + ")"
		} else if len(to.shards) > 1 && to.places(ship.table) {
			return 0, fmt.Errorf("site %s has no shard map for %s", to.Site.Name, ship.table)
		}
		rows, err := d.deliver(ctx)
		if err == nil {
			err = fault.At(ctx, "delivered")
		}
		if err != nil {
			return 0, fmt.Errorf("load into %s: %w", sh.Name, err)
		}
		if !to.mirrors(sh, ship.table) {
			total += rows
		}
	}
	return total, nil
}

// delivery is one shard's share of a shipment.
type delivery struct {
	shipment
	group  string
	shard  *shard
	target *partition.Table

	written pg.Table // the columns that travel
	binary  bool
}

// digest stands for a multiset of rows.
type digest struct {
	rows int64
	sum  string
}

func rowHash(conn *pgx.Conn, columns *pg.Table) string {
	return reconcile.RowHash(columns, conn.PgConn().ParameterStatus("server_encoding"))
}

// digestOf digests what follows FROM.
func digestOf(ctx context.Context, conn *pgx.Conn, columns *pg.Table, rows string) (d digest, err error) {
	err = conn.QueryRow(ctx, "SELECT count(*), coalesce(sum("+rowHash(conn, columns)+"), 0)::text FROM "+rows).Scan(&d.rows, &d.sum)
	return d, err
}

func (d *delivery) deliver(ctx context.Context) (int64, error) {
	if err := d.matchColumns(); err != nil {
		return 0, err
	}
	earlier, err := findReceipt(ctx, d.shard.work, d.group, d.id)
	if err != nil || earlier == nil && len(d.cells) == 0 {
		return 0, err
	}
	if earlier != nil {
		sent, held, _, err := d.compare(ctx, earlier.XID)
		if err != nil || sent == held {
			d.task.Add(held.rows)
			return held.rows, err
		}
	}
	for _, cell := range d.cells {
		if err := d.target.Cover(ctx, d.shard.work, cell); err != nil {
			return 0, err
		}
	}
	d.shard.watchLocks(ctx)
	tx, err := d.shard.work.BeginTx(ctx, pgx.TxOptions{BeginQuery: "BEGIN; SET CONSTRAINTS ALL IMMEDIATE; " + partition.Origin.MarkSQL()})
	if err != nil {
		return 0, err
	}
	defer rollback(ctx, tx)
	if earlier != nil {
		if _, err := earlier.takeBack(ctx, tx, d.target); err != nil {
			return 0, err
		}
	}
	rows, err := d.write(ctx, tx)
	if err != nil {
		return 0, err
	}
	return rows, tx.Commit(ctx)
}

func (d *delivery) matchColumns() error {
	if d.target == nil {
		return errBehind
	}
	d.binary = true
	for _, c := range d.columns {
		held := d.target.Column(c.Name)
		if held == nil || held.Type != c.Type {
			return errBehind
		}
		if !held.Generated {
			c.Generated, c.CheckedInput = false, held.CheckedInput
			d.written.Columns = append(d.written.Columns, c)
			d.binary = d.binary && c.Binary && held.Binary
		}
	}
	return nil
}

// write copies the rows, reads them back, and leaves a receipt.
func (d *delivery) write(ctx context.Context, tx pgx.Tx) (int64, error) {
	var xid string
	if err := tx.QueryRow(ctx, "SELECT pg_current_xact_id()::xid::text").Scan(&xid); err != nil {
		return 0, err
	}
	if d.announce != nil {
		if err := d.announce(ctx, copyPrefix(d.shard)+xid); err != nil {
			return 0, err
		}
	}
	columns, format := pg.Idents(d.written.Stored()), ""
	if d.binary {
		format = " (FORMAT binary)"
	}
	err := d.target.Through(tx, partition.Insert, d.cells...).Quietly(ctx, tx, func() error {
		via := d.target.Confinement(len(d.written.Columns))
		_, err := via.CopyFrom(ctx, tx.Conn().PgConn(), d.written.Columns, format, func(copyIn string) (int64, error) {
			return reconcile.Relay(ctx, d.conn.PgConn(), tx.Conn().PgConn(),
				"COPY (SELECT "+columns+" FROM "+d.rows+") TO STDOUT"+format, copyIn,
				func(rows int) error { d.task.Add(int64(rows)); return nil })
		})
		return err
	})
	if err != nil {
		return 0, err
	}
	sent, held, others, err := d.compare(ctx, xid)
	if err != nil {
		return 0, err
	}
	if sent != held {
		return 0, &pg.UserError{
			What:  "the copy did not read back as it was sent",
			Cause: fmt.Sprintf("%d rows with digest %s became %d with digest %s", sent.rows, sent.sum, held.rows, held.sum),
			Next:  "compare the definitions of " + d.table.String() + " and of its types in the two stages",
		}
	}
	starts, ends := d.window.Seconds()
	_, err = tx.Exec(ctx, `INSERT INTO waybill.lifecycle_receipts (group_name, load, root, starts, ends, loaded, others)
		VALUES ($1, $2, $3, $4, $5, $6, $7)`, d.group, d.id, d.table.String(), starts, ends, held.rows, others)
	return held.rows, err
}

// copyPrefix starts the name of a load on a shard. The load's transaction id follows.
func copyPrefix(sh *shard) string { return sh.Name + "/" }

// compare digests the rows at their origin and, at the same time, those that
// one transaction wrote here. It also counts the window's other rows.
func (d *delivery) compare(ctx context.Context, xid string) (sent, held digest, others int64, err error) {
	var both task.Group
	both.Go(func() (err error) {
		sent, err = digestOf(ctx, d.conn, &d.written, d.rows)
		return err
	})
	both.Go(func() error {
		return d.shard.work.QueryRow(ctx, fmt.Sprintf(
			"SELECT count(*) FILTER (WHERE %s), coalesce(sum(%s) FILTER (WHERE %[1]s), 0)::text, count(*) FROM %[3]s WHERE %s",
			"xmin = "+pg.Literal(xid)+"::xid", rowHash(d.shard.work, &d.written), d.table.SQL(), d.target.Axis.Where(segment.Between(d.window.Seconds())),
		)).Scan(&held.rows, &held.sum, &others)
	})
	err = both.Wait()
	return sent, held, others - held.rows, err
}
