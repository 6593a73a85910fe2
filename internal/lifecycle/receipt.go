package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/rows"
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

func (r *receipt) where(table *partition.Table) string {
	return table.Axis.Where(segment.Between(r.Starts, r.Ends))
}

// rows is the load's rows.
func (r *receipt) rows(table *partition.Table) rows.Query {
	return table.During(segment.Between(r.Starts, r.Ends)).And(writtenBy(r.XID))
}

// writtenBy is the rows that one transaction wrote.
func writtenBy(xid string) rows.View { return rows.Condition("xmin = " + pg.Literal(xid) + "::xid") }

// takeBack deletes a receipt and exactly its rows, and returns their number.
func (r *receipt) takeBack(ctx context.Context, tx pgx.Tx, table *partition.Table) (int64, error) {
	removed, err := table.Remove(ctx, tx, table.Through(tx, partition.Delete, segment.Between(r.Starts, r.Ends)), r.rows(table).SQL())
	if err == nil && removed < r.Loaded {
		err = r.checkVanished(ctx, tx, table.Name, r.where(table))
	}
	if err != nil {
		return 0, err
	}
	return removed, r.forget(ctx, tx)
}

func (r *receipt) forget(ctx context.Context, q pg.Querier) error {
	_, err := q.Exec(ctx, "DELETE FROM waybill.lifecycle_receipts WHERE group_name = $1 AND load = $2", r.Group, r.Load)
	return err
}

// checkVanished makes sure that the rows which were not found are gone. An
// update, or a dump and restore, would only have given them another xmin.
func (r *receipt) checkVanished(ctx context.Context, q pg.Querier, table pg.Name, where string) error {
	var strangers int64
	err := q.QueryRow(ctx, "SELECT count(*) FROM "+table.SQL()+" WHERE "+where+` AND NOT xmin = ANY (ARRAY(
		SELECT xid::xid FROM waybill.lifecycle_receipts
		WHERE xid >= coalesce((SELECT xid FROM waybill.lifecycle_receipts WHERE group_name = $1 AND load = $2), '0')))`, r.Group, r.Load).Scan(&strangers)
	if err != nil || strangers <= r.Others {
		return err
	}
	return &pg.UserError{
		What:  fmt.Sprintf("cannot tell which rows of %s came from %s", table, r.Load),
		Cause: fmt.Sprintf("%d rows were changed or added since they were loaded", strangers-r.Others),
		Next:  "delete those rows, which are among the ones WHERE " + where + ", and run again",
	}
}

// requireInPlace makes sure that rows which a load has lost on one shard are not
// on another, where a range move would have put them under an unknown xmin.
func (s *session) requireInPlace(ctx context.Context, st *stage, load string) error {
	if len(st.shards) < 2 {
		return nil
	}
	receipts := make([]*receipt, len(st.shards))
	var short *receipt
	var table *partition.Table
	for i, sh := range st.shards {
		r, err := findReceipt(ctx, sh.work, s.Name, load)
		if err != nil {
			return err
		}
		if receipts[i] = r; r == nil || short != nil {
			continue
		}
		if table, err = r.shortIn(ctx, sh); err != nil {
			return err
		} else if table != nil {
			short = r
		}
	}
	if short == nil {
		return nil
	}
	for i, sh := range st.shards {
		r := cmp.Or(receipts[i], &receipt{Group: s.Name, Load: load})
		if err := r.checkVanished(ctx, sh.work, table.Name, short.where(table)); err != nil {
			return fmt.Errorf("%s: %w", sh.Name, err)
		}
	}
	return nil
}

// shortIn returns the receipt's table if that has lost some of the load's rows, and otherwise nil.
func (r *receipt) shortIn(ctx context.Context, sh *shard) (*partition.Table, error) {
	name, err := pg.ParseName(r.Table)
	table := sh.tables[name]
	if err != nil || table == nil {
		return nil, err
	}
	var held int64
	if err := sh.work.QueryRow(ctx, "SELECT count(*) FROM "+r.rows(table).SQL()).Scan(&held); err != nil || held >= r.Loaded {
		return nil, err
	}
	return table, nil
}
