// Package reference keeps a site's reference tables equal to its home's, with the mechanism by which a link repairs a table.
//
// Invariant: a shard's copy is written only under a lease, from a snapshot that was taken after the lease was. So it never goes back.
package reference

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/history"
	"waybill/internal/job"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
)

var refreshing = job.Job{Name: "reference tables"}

// Tables is some reference tables of one site.
type Tables struct {
	Home  pg.Endpoint
	Roots []pg.Name
}

// Stamp is a text that changes with the home's rows. It reads them all, but none of their values.
func (t Tables) Stamp(ctx context.Context) (stamp string, err error) {
	var parts []string
	for _, root := range t.Roots {
		parts = append(parts, "(SELECT (count(*), sum(hashtextextended(concat(tableoid, ctid, xmin), 0)))::text FROM "+root.SQL()+")")
	}
	err = t.Home.With(ctx, func(conn *pgx.Conn) error {
		return pg.WithShortLocks(ctx, conn, "read the reference tables", func(tx pgx.Tx) error {
			if err := pg.Prime(ctx, tx, t.Roots...); err != nil {
				return err
			}
			return tx.QueryRow(ctx, "SELECT "+strings.Join(parts, " || "), pg.Once).Scan(&stamp)
		})
	})
	if err != nil {
		return "", fmt.Errorf("read the reference tables on %s: %w", t.Home.Name, err)
	}
	return stamp, nil
}

// Refresh gives a shard the home's rows as they are now. Unless saveIn is "", it first saves there what it overwrites.
func (t Tables) Refresh(ctx context.Context, shard pg.Endpoint, saveIn string) error {
	if len(t.Roots) == 0 || shard.Name == t.Home.Name {
		return nil
	}
	err := shard.With(ctx, func(conn *pgx.Conn) error {
		if err := pg.Migrate(ctx, conn); err != nil {
			return err
		}
		lease, err := job.Claim{Job: refreshing, Shard: shard}.Await(ctx, conn, func(bool) error { return nil })
		if err != nil {
			return err
		}
		defer lease.Release(job.Stopped, "")
		j := reconcile.Job{
			Source: reconcile.Side{Endpoint: t.Home}, Target: reconcile.Side{Endpoint: shard},
			Origin: pg.OriginMove, Guard: lease.GuardSQL(), Workers: 1,
		}
		if saveIn == "" {
			return t.equalize(ctx, j)
		}
		j.Saver = history.NewSaver(saveIn, "reference")
		return errors.Join(t.equalize(ctx, j), j.Saver.Close())
	})
	if err != nil {
		return fmt.Errorf("copy the reference tables to %s: %w", shard.Name, err)
	}
	return nil
}

func (t Tables) equalize(ctx context.Context, j reconcile.Job) error {
	return t.Home.With(ctx, func(home *pgx.Conn) (err error) {
		if j.Source.Snapshot, err = pg.ExportSnapshot(ctx, home); err != nil {
			return err
		}
		scopes, err := t.scopes(ctx, home)
		if err != nil {
			return err
		}
		outcome, err := j.Equalize(ctx, scopes)
		if outcome.Saved > 0 {
			slog.Info("saved a shard's reference rows before changing them", "shard", j.Target.Endpoint.Name, "file", j.Saver.Path())
		}
		return err
	})
}

// scopes fails for a table that the home lacks.
func (t Tables) scopes(ctx context.Context, home pg.Querier) ([]reconcile.Scope, error) {
	var roots []string
	for _, root := range t.Roots {
		roots = append(roots, root.SQL())
	}
	rows, _ := home.Query(ctx, `SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE c.relkind = 'r' AND c.oid IN (
			SELECT coalesce(relid, root) FROM unnest($1::text[]::regclass[]) root LEFT JOIN pg_partition_tree(root) ON true)`,
		pg.Once, roots) // CollectRows reports the error
	return pgx.CollectRows(rows, func(row pgx.CollectableRow) (scope reconcile.Scope, err error) {
		err = row.Scan(&scope.Table.Schema, &scope.Table.Name)
		return scope, err
	})
}
