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
	"waybill/internal/rows"
	"waybill/internal/task"
)

// shipment is rows on their way into a PostgreSQL stage.
type shipment struct {
	id     string // its receipts' name; loading an id again replaces what it loaded before
	table  pg.Name
	window segment.Window   // holds every row that the id ever had
	cells  []segment.Window // the partitions that it needs

	conn    *pgx.Conn // on which rows does not change
	rows    rows.Query
	columns []pg.Column

	task progress.Task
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
			d.rows = d.rows.And(ranges.Rows(ranges.Owned(sh.Name)))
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

	written []pg.Column // the columns that travel
	binary  bool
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
			d.task.Add(held.Rows)
			return held.Rows, err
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
			d.written = append(d.written, c)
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
	err := d.target.Through(tx, partition.Insert, d.cells...).Quietly(ctx, tx, func() error {
		_, err := d.origin().CopyTo(ctx, reconcile.Destination{
			Conn: tx.Conn(), Via: d.target.Confinement(len(d.written)), Binary: d.binary,
			OnRows: func(rows int) error { d.task.Add(int64(rows)); return nil },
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
			Cause: fmt.Sprintf("%d rows with digest %016x became %d with digest %016x", sent.Rows, sent.Sum, held.Rows, held.Sum),
			Next:  "compare the definitions of " + d.table.String() + " and of its types in the two stages",
		}
	}
	starts, ends := d.window.Seconds()
	_, err = tx.Exec(ctx, `INSERT INTO waybill.lifecycle_receipts (group_name, load, root, starts, ends, loaded, others)
		VALUES ($1, $2, $3, $4, $5, $6, $7)`, d.group, d.id, d.table.String(), starts, ends, held.Rows, others)
	return held.Rows, err
}

// compare digests the rows at their origin and, at the same time, those that
// one transaction wrote here. It also counts the window's other rows.
func (d *delivery) compare(ctx context.Context, xid string) (sent, held reconcile.Digest, others int64, err error) {
	window := reconcile.Selection{Conn: d.shard.work, Rows: d.target.During(segment.Between(d.window.Seconds())), Columns: d.written}
	var both task.Group
	both.Go(func() (err error) {
		sent, err = d.origin().Digest(ctx)
		return err
	})
	both.Go(func() (err error) {
		held, others, err = window.DigestPart(ctx, writtenBy(xid))
		return err
	})
	err = both.Wait()
	return sent, held, others, err
}

// origin is the rows where they come from.
func (d *delivery) origin() reconcile.Selection {
	return reconcile.Selection{Conn: d.conn, Rows: d.rows, Columns: d.written}
}
