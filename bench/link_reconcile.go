package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

func firstCopy(ctx context.Context, e *env) error {
	source, err := e.pgbench(ctx)
	if err != nil {
		return err
	}
	intoNewTarget := func(copyAll func(replica) (sample, error), remove func(replica, context.Context) error) func() (sample, error) {
		return func() (sample, error) {
			r, err := e.newReplica(ctx, source)
			if err != nil {
				return sample{}, err
			}
			if err := r.to.exec(ctx, "CHECKPOINT"); err != nil {
				return sample{}, err
			}
			s, err := copyAll(r)
			if err != nil {
				return sample{}, err
			}
			return s, errors.Join(requireEqual(ctx, allTables, source, r.to), remove(r, ctx))
		}
	}
	figures, err := e.hold(contest{contenders: []contender{
		{"waybill", intoNewTarget(func(r replica) (sample, error) { return r.once(ctx) }, replica.unlink)},
		{"built-in", intoNewTarget(func(r replica) (sample, error) {
			return timed(func() error { return r.subscribe(ctx) })
		}, replica.unsubscribe)},
		{"bare pipe, key and ANALYZE", func() (sample, error) { return bareCopy(ctx, e, source) }},
	}})
	if err == nil {
		e.faster(figures[0], figures[1], e.goal(1.6, 1.4))
		e.faster(figures[2], figures[1])
	}
	return err
}

// bareCopy is the least that a first copy can do: the one large table, with no slot, no schema and no checks.
func bareCopy(ctx context.Context, e *env, source *db) (sample, error) {
	to, err := e.newDB(ctx, e.target)
	if err == nil {
		err = to.exec(ctx, "CREATE TABLE pgbench_accounts (aid int NOT NULL, bid int, abalance int, filler char(84))", "CHECKPOINT")
	}
	if err != nil {
		return sample{}, err
	}
	s, err := timed(func() error {
		if err := e.pipe(ctx, source, to, "pgbench_accounts", "pgbench_accounts"); err != nil {
			return err
		}
		return to.exec(ctx, "ALTER TABLE pgbench_accounts ADD PRIMARY KEY (aid)", "ANALYZE pgbench_accounts")
	})
	return s, errors.Join(err, requireEqual(ctx, []string{"pgbench_accounts"}, source, to), to.drop(ctx))
}

const (
	// onePercent updates 0.6% of the accounts, deletes 0.2% and inserts 0.2%, spread over the table.
	onePercent = `WITH
		updated AS (UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid % 500 IN (100, 200, 300) RETURNING 1),
		deleted AS (DELETE FROM pgbench_accounts WHERE aid % 500 = 0 RETURNING *),
		added AS (INSERT INTO pgbench_accounts SELECT -aid, bid, abalance, filler FROM deleted RETURNING 1)
		SELECT (SELECT count(*) FROM updated) + (SELECT count(*) FROM deleted) + (SELECT count(*) FROM added)`
	restoreAccounts = "UPDATE pgbench_accounts SET aid = -aid WHERE aid < 0"
)

func recovery(ctx context.Context, e *env) error {
	source, err := e.pgbench(ctx)
	if err != nil {
		return err
	}
	var copies []sample
	var surplus float64
	figures, err := e.hold(contest{contenders: []contender{{"recovery", func() (sample, error) {
		r, err := e.newReplica(ctx, source)
		if err != nil {
			return sample{}, err
		}
		copied, err := r.once(ctx)
		if err != nil {
			return sample{}, err
		}
		recovered, written, err := loseSlotAndRecover(ctx, r)
		if err != nil {
			return sample{}, err
		}
		copies, surplus = append(copies, copied), max(surplus, written)
		return recovered, errors.Join(r.unlink(ctx), source.exec(ctx, restoreAccounts, "VACUUM pgbench_accounts", "CHECKPOINT"))
	}}}})
	if err == nil {
		e.faster(figures[0], summarize("first copy", copies), 3)
		e.atMost("rows written for each row changed", surplus, "x", 1.1)
	}
	return err
}

func adoption(ctx context.Context, e *env) error {
	source, err := e.pgbench(ctx)
	if err != nil {
		return err
	}
	var copies []sample
	figures, err := e.hold(contest{contenders: []contender{{"adoption", func() (sample, error) {
		r, err := e.newReplica(ctx, source)
		if err != nil {
			return sample{}, err
		}
		copied, err := r.once(ctx)
		if err == nil {
			_, err = r.waybill(ctx, "drop")
		}
		if err := errors.Join(err, r.to.exec(ctx, onePercent, "CHECKPOINT")); err != nil {
			return sample{}, err
		}
		copies = append(copies, copied)
		adopted, err := r.waybill(ctx, "sync", "--once", "--adopt")
		return adopted, errors.Join(err, requireEqual(ctx, allTables, source, r.to), r.unlink(ctx))
	}}}})
	if err == nil {
		e.faster(figures[0], summarize("first copy", copies), 3)
	}
	return err
}

// loseSlotAndRecover also returns the rows written for each row changed, as the target's server counted them.
func loseSlotAndRecover(ctx context.Context, r replica) (sample, float64, error) {
	const slots = "FROM pg_replication_slots WHERE database = current_database()"
	var changed, before, after float64
	if err := errors.Join(
		r.from.await(ctx, "SELECT NOT bool_or(active) "+slots),
		r.from.exec(ctx, "SELECT pg_drop_replication_slot(slot_name) "+slots),
		r.from.scan(ctx, onePercent, &changed),
		accountWrites(ctx, r.to, &before),
	); err != nil {
		return sample{}, 0, err
	}
	s, err := r.once(ctx)
	if err != nil {
		return sample{}, 0, err
	}
	err = errors.Join(accountWrites(ctx, r.to, &after), requireEqual(ctx, allTables, r.from, r.to))
	return s, (after - before) / changed, err
}

// accountWrites waits for Waybill's sessions to end, which is when they report their counts.
func accountWrites(ctx context.Context, d *db, writes *float64) error {
	if err := d.await(ctx, "SELECT count(*) = 0 FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'waybill%'"); err != nil {
		return err
	}
	return d.scan(ctx, "SELECT n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_user_tables WHERE relname = 'pgbench_accounts'", writes)
}

func verify(ctx context.Context, e *env) error {
	p, err := e.standingPair(ctx)
	if err != nil {
		return err
	}
	if err := p.settle(ctx); err != nil {
		return err
	}
	contenders := []contender{
		{"verify --rows-only", func() (sample, error) { return p.ours.waybill(ctx, "verify", "--rows-only") }},
		{"verify", func() (sample, error) { return p.ours.waybill(ctx, "verify") }},
		{"md5(string_agg)", func() (sample, error) { return timed(func() error { return compareByMD5(ctx, p.ours) }) }},
	}
	figures, err := e.hold(contest{contenders: contenders})
	if err == nil {
		e.faster(figures[0], figures[2], 2.5)
		e.faster(figures[1], figures[2], 1)
	}
	return err
}

// compareByMD5 is the usual comparison. One string holds at most 1 GB, so a large table goes in slices of 5 million keys.
func compareByMD5(ctx context.Context, r replica) error {
	const slice = 5_000_000
	accounts := r.e.branches() * 100_000
	var digests [2]string
	err := each([]*db{r.from, r.to}, func(side int, d *db) error {
		conn, err := pgx.Connect(ctx, d.url())
		if err != nil {
			return err
		}
		defer pg.Close(conn)
		for first := 1; first <= accounts; first += slice {
			sql := "SELECT md5(string_agg(t::text, '' ORDER BY aid)) FROM pgbench_accounts t"
			if accounts > slice {
				sql += fmt.Sprintf(" WHERE aid BETWEEN %d AND %d", first, first+slice-1)
			}
			var digest string
			if err := conn.QueryRow(ctx, sql).Scan(&digest); err != nil {
				return err
			}
			digests[side] += digest
		}
		return nil
	})
	if err == nil && digests[0] != digests[1] {
		err = errors.New("the two sides differ")
	}
	return err
}
