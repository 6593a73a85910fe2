package partition

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

const (
	packBelow = 0.75 // a partition is packed when its rows would fit this share of its pages
	packPages = 64   // in one transaction

	// An update keeps a row on its page until that is full, and no page holds more versions than this.
	packRounds = 300

	// snapshotPatience outlasts the snapshot of a lock watch that other work in this process needs.
	snapshotPatience = 15 * time.Second
)

// pagesSQL measures the rows of about 2,000 pages, since each VACUUM that skips pages distorts reltuples.
const pagesSQL = `SELECT pages, ceil(1.03 * 100 / percent / block
	    * (SELECT coalesce(sum(least(pg_column_size(sample.*), 2048) + 8), 0) FROM %s sample TABLESAMPLE SYSTEM (percent))
	    / coalesce((SELECT option_value::float8 / 100 FROM pg_options_to_table(reloptions) WHERE option_name = 'fillfactor'), 1))::int8
	FROM pg_class, CAST(current_setting('block_size') AS int) block, LATERAL (SELECT pg_relation_size(oid) / block AS pages) size,
	  least(100, 2e5 / (pages + 1)) percent WHERE oid = $1`

var errNoRoom = errors.New("no room")

// Pack gives back the space of the rows that have left a partition, while it is in use. VACUUM can only cut off
// empty pages at the end, and the oldest rows were at the start. So the last rows are first updated into their place.
func (t *Table) Pack(ctx context.Context, conn *pgx.Conn, p Partition) error {
	var pages, needed int64
	if err := conn.QueryRow(ctx, fmt.Sprintf(pagesSQL, p.Name.SQL()), p.OID).Scan(&pages, &needed); err != nil {
		return err
	}
	if pages < packPages || float64(needed) > packBelow*float64(pages) {
		return nil
	}
	end, err := vacuum(ctx, conn, p)
	for ; end > needed && err == nil; end -= packPages {
		err = pg.WithShortLocks(ctx, conn, "pack "+p.Name.String(), func(tx pgx.Tx) error {
			return t.vacate(ctx, tx, p, max(needed, end-packPages), end)
		})
	}
	if err != nil && !errors.Is(err, errNoRoom) {
		return err
	}
	if end, err = vacuum(ctx, conn, p); err != nil {
		return err
	}
	if end >= pages {
		return errors.New("VACUUM freed nothing; a replication slot, a standby's feedback or a lock can cause that")
	}
	return reindex(ctx, conn, p)
}

// olderSQL finds a session that may still see the rows which were deleted before the transaction id $1.
const olderSQL = `SELECT coalesce(min(pid), 0) FROM pg_stat_activity
	WHERE datname = current_database() AND pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
	  AND usesysid IS NOT NULL AND greatest(age(backend_xmin), age(backend_xid)) > age($1::text::xid)`

// vacuum waits until it can remove the rows that are dead now, and returns the pages that are left.
func vacuum(ctx context.Context, conn *pgx.Conn, p Partition) (pages int64, err error) {
	pg.StopIdleWatches()
	var next string
	if err := conn.QueryRow(ctx, "SELECT pg_snapshot_xmax(pg_current_snapshot())::xid::text").Scan(&next); err != nil {
		return 0, err
	}
	for deadline := time.Now().Add(snapshotPatience); ; {
		var older int
		if err := conn.QueryRow(ctx, olderSQL, next).Scan(&older); err != nil {
			return 0, err
		}
		if older == 0 {
			break
		}
		if time.Now().After(deadline) {
			return 0, fmt.Errorf("the transaction of process %d keeps VACUUM from freeing it", older)
		}
		if err := pg.Sleep(ctx, 100*time.Millisecond); err != nil {
			return 0, err
		}
	}
	if err := patiently(ctx, conn, "VACUUM (INDEX_CLEANUP ON) "+p.Name.SQL()); err != nil {
		return 0, err
	}
	err = conn.QueryRow(ctx, "SELECT pg_relation_size($1::oid) / current_setting('block_size')::int", p.OID).Scan(&pages)
	return pages, err
}

// vacate moves the rows out of some pages. It fails if they went past the partition's end, where they would keep it from shrinking.
func (t *Table) vacate(ctx context.Context, tx pgx.Tx, p Partition, from, to int64) error {
	heap, err := pg.LoadTable(ctx, tx, p.Name)
	if err != nil {
		return err
	}
	var size int64
	if err := tx.QueryRow(ctx, "SELECT pg_relation_size($1::oid)", p.OID).Scan(&size); err != nil {
		return err
	}
	if _, err := tx.Exec(ctx, Origin.MarkSQL()+"; SET LOCAL enable_seqscan = off; SET LOCAL synchronous_commit = off"); err != nil {
		return err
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
	if err != nil {
		return err
	}
	var room bool
	if err := tx.QueryRow(ctx, "SELECT pg_relation_size($1::oid) <= $2", p.OID, size).Scan(&room); err != nil || room {
		return err
	}
	return errNoRoom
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
