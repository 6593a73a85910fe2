package partition

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

const (
	packBelow = 0.75 // a partition is packed when its rows would fit this share of its pages
	packPages = 64   // in one transaction

	// An update keeps a row on its page until that is full, and no page holds more versions than this.
	packRounds = 300
)

const pagesSQL = `SELECT pg_relation_size(oid) / current_setting('block_size')::int,
	  ceil(1.03 * greatest(reltuples, 0) * (SELECT coalesce(avg(least(pg_column_size(sample.*), 2048)), 0) + 8 FROM (TABLE %s LIMIT 1000) sample)
	    / current_setting('block_size')::int
	    / coalesce((SELECT option_value::float8 / 100 FROM pg_options_to_table(reloptions) WHERE option_name = 'fillfactor'), 1))::int8
	FROM pg_class WHERE oid = $1`

// Pack gives back the space of the rows that have left a partition, while it is in use. VACUUM can only cut off
// empty pages at the end, and the oldest rows were at the start. So the last rows are first updated into their place.
func (t *Table) Pack(ctx context.Context, conn *pgx.Conn, p Partition) error {
	vacuum := "VACUUM (INDEX_CLEANUP ON) " + p.Name.SQL()
	if err := patiently(ctx, conn, vacuum); err != nil {
		return err
	}
	var pages, needed int64
	if err := conn.QueryRow(ctx, fmt.Sprintf(pagesSQL, p.Name.SQL()), p.OID).Scan(&pages, &needed); err != nil {
		return err
	}
	if pages < packPages || float64(needed) > packBelow*float64(pages) {
		return nil
	}
	for end, room := pages, true; end > needed && room; end -= packPages {
		err := pg.WithShortLocks(ctx, conn, "pack "+p.Name.String(), func(tx pgx.Tx) (err error) {
			room, err = t.vacate(ctx, tx, p, max(needed, end-packPages), end)
			return err
		})
		if err != nil {
			return err
		}
	}
	if err := patiently(ctx, conn, vacuum); err != nil {
		return err
	}
	return reindex(ctx, conn, p)
}

// vacate moves the rows out of some pages. It reports false if they found no room before the partition's end.
func (t *Table) vacate(ctx context.Context, tx pgx.Tx, p Partition, from, to int64) (room bool, err error) {
	heap, err := pg.LoadTable(ctx, tx, p.Name)
	if err != nil {
		return false, err
	}
	var size int64
	if err := tx.QueryRow(ctx, "SELECT pg_relation_size($1::oid)", p.OID).Scan(&size); err != nil {
		return false, err
	}
	if _, err := tx.Exec(ctx, Origin.MarkSQL()+"; SET LOCAL enable_seqscan = off; SET LOCAL synchronous_commit = off"); err != nil {
		return false, err
	}
	via := heap.Confinement(pg.AllColumns)
	update := fmt.Sprintf("UPDATE %s SET %s = %[2]s WHERE ctid >= '(%d,0)' AND ctid < '(%d,0)'", via.Table().SQL(), t.Axis.Column, from, to)
	err = Write{Events: Update, Partitions: []Partition{p}, Catalog: tx}.Quietly(ctx, tx, func() error {
		for range packRounds {
			if updated, err := via.Exec(ctx, tx.Conn().PgConn(), update); err != nil || updated == 0 {
				return err
			}
		}
		return nil
	})
	if err == nil {
		err = tx.QueryRow(ctx, "SELECT pg_relation_size($1::oid) <= $2", p.OID, size).Scan(&room)
	}
	return room, err
}

// reindex first drops the copies that a REINDEX which was cut short has left.
func reindex(ctx context.Context, conn *pgx.Conn, p Partition) error {
	var statements []string
	err := conn.QueryRow(ctx, `SELECT ARRAY(SELECT 'DROP INDEX CONCURRENTLY ' || indexrelid::regclass FROM pg_index
		WHERE indrelid = $1 AND NOT indisvalid AND indexrelid::regclass::text ~ '_cc(new|old)\d*"?$')`, p.OID).Scan(&statements)
	if err != nil {
		return err
	}
	return patiently(ctx, conn, append(statements, "REINDEX TABLE CONCURRENTLY "+p.Name.SQL())...)
}
