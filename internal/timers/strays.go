package timers

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/task"
)

// A stray is a topic that has left the file and is still in its database. Its spec has only a name and a site,
// which is enough for GetStatus and Drop.

const strayEvery = time.Minute

func (s Spec) isStray() bool { return len(s.Subscriptions) == 0 }

// Strays lists the topics that some sites write, unless they are among the named, or a node with another file runs them.
// With an error, it still has those of the sites that answered.
func Strays(ctx context.Context, sites []site.Site, named []Spec) ([]Spec, error) {
	ctx, cancel := context.WithTimeout(ctx, lookPatience)
	defer cancel()
	found := make([][]Spec, len(sites))
	errs := task.Each(sites, func(i int, at site.Site) error {
		return at.Home().Briefly(ctx, func(conn *pgx.Conn) (err error) {
			found[i], err = straysAt(ctx, conn, at, named)
			return err
		})
	})
	return slices.Concat(found...), errors.Join(errs...)
}

func straysAt(ctx context.Context, conn *pgx.Conn, at site.Site, named []Spec) (strays []Spec, err error) {
	topics, err := readOriginals(ctx, conn)
	if err != nil {
		return nil, err
	}
	for _, t := range topics {
		if !t.Writes || slices.ContainsFunc(named, func(s Spec) bool { return s.Name == t.Name && s.mayBeAt(at) }) {
			continue
		}
		o, err := findOutbox(ctx, conn, t.Name)
		if err != nil {
			return nil, err
		}
		owned, err := o.job(t.Name).Owned(ctx, conn)
		if err != nil {
			return nil, err
		}
		if !owned && o.shard == 0 {
			strays = append(strays, Spec{Name: t.Name, Site: at, DataDir: at.DataDir})
		}
	}
	return strays, nil
}

func (s Spec) mayBeAt(at site.Site) bool {
	same := func(own site.Site) bool { return own.Home().Address() == at.Home().Address() }
	return same(s.Site) || slices.ContainsFunc(s.Linked, same)
}

// strayBudget limits the WAL of the topics' slots on a shard that nobody reads, the fullest first. Their own limits are
// in no file, so it is a generous one.
func strayBudget(spec Spec, shard pg.Endpoint) capture.Budget {
	allow := func(ctx context.Context, conn *pgx.Conn) (capture.Allowance, error) {
		allowed := capture.Allowance{Bytes: max(spec.MaxRetainedWAL, DefaultMaxRetainedWAL)}
		err := conn.QueryRow(ctx, `SELECT coalesce((SELECT slot_name::text FROM pg_replication_slots
			WHERE database = current_database() AND slot_name ~ '^waybill_topic_[0-9a-f]{8}_[0-9]+$' AND NOT active
			ORDER BY restart_lsn LIMIT 1), '')`).Scan(&allowed.Slot)
		return allowed, err
	}
	return capture.Budget{Source: shard, Every: strayEvery, Log: slog.With("shard", shard.Name), Allow: allow}
}
