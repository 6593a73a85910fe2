package site

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// Fence makes every shard reject writes to the keys that it does not own, with
// SQLSTATE WB001. It locks only the tables whose fence is missing or out of date.
func (e *Editor) Fence(ctx context.Context) error {
	if err := e.Publish(ctx); err != nil {
		return err
	}
	if err := e.enrol(ctx); err != nil {
		return err
	}
	for _, shard := range e.site.ShardNames() {
		m, err := ReadMap(ctx, e.conns[shard], e.site)
		if err != nil {
			return err
		}
		if err := m.fenceShard(ctx, e.conns[shard], shard); err != nil {
			return err
		}
		if err := e.site.guardReference(ctx, e.conns[shard], shard); err != nil {
			return err
		}
	}
	return nil
}

// FenceShard is Editor.Fence for one shard, by its own copy of the map, whether or not the others are up.
func (s Site) FenceShard(ctx context.Context, shard pg.Endpoint) error {
	if len(s.Placements) == 0 {
		return nil
	}
	return shard.With(ctx, func(conn *pgx.Conn) error {
		m, err := ReadMap(ctx, conn, s)
		if err != nil {
			return err
		}
		if err := s.guardReference(ctx, conn, shard.Name); err != nil {
			return err
		}
		if missing, err := m.missingFences(ctx, conn, shard.Name); err != nil || len(missing) == 0 {
			return err // and without waiting for a move that holds the map
		}
		if _, err := conn.Exec(ctx, lockMapSQL); err != nil {
			return fmt.Errorf("lock the shard map on %s: %w", shard.Name, err)
		}
		if m, err = ReadMap(ctx, conn, s); err != nil {
			return err
		}
		return m.fenceShard(ctx, conn, shard.Name)
	})
}

// Unfenced lists the shard's tables that would take a write which belongs elsewhere. q is connected to it.
func (s Site) Unfenced(ctx context.Context, q pg.Querier, shard string) ([]pg.Name, error) {
	m, err := ReadMap(ctx, q, s)
	if err != nil {
		return nil, err
	}
	placed, err := m.missingFences(ctx, q, shard)
	if err != nil {
		return nil, err
	}
	reference, _, err := s.guards(ctx, q, shard)
	return append(placed, reference...), err
}

// missingFences lists the shard's tables whose fence is absent, disabled or out of date.
func (m *Map) missingFences(ctx context.Context, q pg.Querier, shard string) ([]pg.Name, error) {
	var missing []pg.Name
	for _, p := range m.Placements() {
		for _, table := range p.Tables {
			var stale bool
			err := q.QueryRow(ctx, `SELECT to_regclass($1) IS NOT NULL AND 3 > (SELECT count(*) FROM pg_trigger
				WHERE tgrelid = to_regclass($1) AND tgname ~ '^waybill_range_' AND tgenabled = 'O' AND position($2::text::bytea IN tgargs) > 0)`,
				table.SQL(), p.For(table).fenceDigest(shard)).Scan(&stale)
			if err != nil {
				return nil, fmt.Errorf("read the fence of %s on %s: %w", table, shard, err)
			}
			if stale {
				missing = append(missing, table)
			}
		}
	}
	return missing, nil
}

func (m *Map) fenceShard(ctx context.Context, conn *pgx.Conn, shard string) error {
	if err := m.RequireWholeKeys(); err != nil {
		return err
	}
	missing, err := m.missingFences(ctx, conn, shard)
	if err != nil {
		return err
	}
	for _, table := range missing {
		err := pg.WithShortLocks(ctx, conn, "fence "+table.String(), func(tx pgx.Tx) error {
			if err := OutlastVacuum(ctx, tx, table); err != nil {
				return err
			}
			return m.FenceTables(ctx, tx, m.Placed(table), shard, table)
		})
		if err != nil {
			return fmt.Errorf("fence %s on %s: %w", table, shard, err)
		}
	}
	return nil
}

func (p *Placed) fenceDigest(shard string) string {
	return fmt.Sprintf("%.12x", sha256.Sum256([]byte(p.Predicate(shard))))
}

// FenceTables sets a shard's fence on tables of p, in the caller's transaction.
// It waits out running writers, and holds new ones until that transaction ends.
func (m *Map) FenceTables(ctx context.Context, tx pgx.Tx, p *Placed, shard string, tables ...pg.Name) error {
	owned := p.Owned(shard)
	var sql strings.Builder
	for _, table := range tables {
		own := p.For(table)
		arguments := append([]string{strconv.FormatInt(m.version, 10), p.Name, own.fenceDigest(shard)}, own.Columns()...)
		for i, argument := range arguments {
			arguments[i] = pg.Literal(argument)
		}
		ownsOld, ownsNew := own.Key.Predicate(owned, "old."), own.Key.Predicate(owned, "new.")
		for _, t := range [][2]string{{"insert", ownsNew}, {"update", ownsOld + " AND " + ownsNew}, {"delete", ownsOld}} {
			fmt.Fprintf(&sql, `CREATE OR REPLACE TRIGGER waybill_range_%s AFTER %[1]s ON %s FOR EACH ROW WHEN (NOT (%s))
				EXECUTE FUNCTION waybill.reject_unowned(%s);`, t[0], table.SQL(), t[1], strings.Join(arguments, ", "))
		}
	}
	_, err := tx.Exec(ctx, sql.String())
	return err
}

// OutlastVacuum takes, in a transaction of pg.WithShortLocks, the lock that
// keeps vacuum away from tables. Autovacuum yields only to a waiter that outlasts
// deadlock_timeout. Reads and writes do not queue behind this lock, so it can be that patient.
func OutlastVacuum(ctx context.Context, tx pgx.Tx, tables ...pg.Name) error {
	names := make([]string, len(tables))
	for i, table := range tables {
		names[i] = table.SQL()
	}
	_, err := tx.Exec(ctx, fmt.Sprintf(`SELECT set_config('lock_timeout', (2 * setting::int8)::text, true) FROM pg_settings WHERE name = 'deadlock_timeout';
		LOCK %s IN SHARE UPDATE EXCLUSIVE MODE; SET LOCAL lock_timeout = %d`, strings.Join(names, ", "), pg.LockTimeout.Milliseconds()))
	return err
}
