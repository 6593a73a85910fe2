package lifecycle

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// receipt says that one transaction loaded a shipment's rows into a shard.
type receipt struct {
	Group, Load    string
	XID            string // as the rows' xmin shows it
	Table          string
	Starts, Ends   int64
	Loaded, Others int64
}

const receiptsSQL = `SELECT group_name, load, xid::xid::text, root, starts, ends, loaded, others
	FROM waybill.lifecycle_receipts WHERE group_name = $1 AND `

// findReceipt returns nil if the load never committed.
func findReceipt(ctx context.Context, q pg.Querier, group, load string) (*receipt, error) {
	rows, _ := q.Query(ctx, receiptsSQL+"load = $2", group, load) // CollectOneRow reports the error
	r, err := pgx.CollectOneRow(rows, pgx.RowToAddrOfStructByPos[receipt])
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, nil
	}
	return r, err
}

// takeBack deletes a receipt and exactly its rows, and returns their number.
func (r *receipt) takeBack(ctx context.Context, tx pgx.Tx, table *partition.Table) (int64, error) {
	where := table.Axis.Where(segment.Between(r.Starts, r.Ends))
	tag, err := table.Quietly(ctx, tx, "DELETE FROM "+table.Name.SQL()+" WHERE "+where+" AND xmin = "+pg.Literal(r.XID)+"::xid")
	if err == nil && tag.RowsAffected() < r.Loaded {
		err = r.checkVanished(ctx, tx, table.Name, where)
	}
	if err != nil {
		return 0, err
	}
	return tag.RowsAffected(), r.forget(ctx, tx)
}

func (r *receipt) forget(ctx context.Context, q pg.Querier) error {
	_, err := q.Exec(ctx, "DELETE FROM waybill.lifecycle_receipts WHERE group_name = $1 AND load = $2", r.Group, r.Load)
	return err
}

// checkVanished makes sure that the rows which were not found are gone. An
// update, or a dump and restore, would only have given them another xmin.
func (r *receipt) checkVanished(ctx context.Context, tx pgx.Tx, table pg.Name, where string) error {
	var strangers int64
	err := tx.QueryRow(ctx, "SELECT count(*) FROM "+table.SQL()+" WHERE "+where+` AND NOT xmin = ANY (ARRAY(
		SELECT later.xid::xid FROM waybill.lifecycle_receipts later, waybill.lifecycle_receipts this
		WHERE (this.group_name, this.load) = ($1, $2) AND later.xid > this.xid))`, r.Group, r.Load).Scan(&strangers)
	if err != nil || strangers <= r.Others {
		return err
	}
	return &pg.UserError{
		What:  fmt.Sprintf("cannot tell which rows of %s came from %s", table, r.Load),
		Cause: fmt.Sprintf("%d rows were changed or added since they were loaded", strangers-r.Others),
		Next:  "delete those rows, which are among the ones WHERE " + where + ", and run again",
	}
}
