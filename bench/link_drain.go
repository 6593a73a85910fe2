package main

import (
	"context"
	"errors"
	"fmt"
)

// pgbenchTransactions runs pgbench's own transaction inside the server, which writes the same WAL in a fraction of the time.
const pgbenchTransactions = `DO $$
DECLARE account int; teller int; branch int; amount int;
BEGIN
  FOR i IN 1..%d LOOP
    account := 1 + floor(random() * %d * 100000);
    teller := 1 + floor(random() * %[2]d * 10);
    branch := 1 + floor(random() * %[2]d);
    amount := floor(random() * 10001) - 5000;
    UPDATE pgbench_accounts SET abalance = abalance + amount WHERE aid = account;
    UPDATE pgbench_tellers SET tbalance = tbalance + amount WHERE tid = teller;
    UPDATE pgbench_branches SET bbalance = bbalance + amount WHERE bid = branch;
    INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES (teller, branch, account, amount, now());
    COMMIT;
  END LOOP;
END $$`

func backlog(ctx context.Context, e *env) error { return e.pgbenchBacklog(ctx, e.goal(2.7, 2.5)) }

func (e *env) pgbenchBacklog(ctx context.Context, goal float64) error {
	return e.drainContest(ctx, pgbenchTables, "TRUNCATE pgbench_history", goal, func(source *db) error {
		clients := []*db{source, source}
		return each(clients, func(int, *db) error {
			return source.exec(ctx, "SET synchronous_commit = off; SET enable_seqscan = off",
				fmt.Sprintf(pgbenchTransactions, e.scaled(200_000)/len(clients), e.branches()))
		})
	})
}

func bulkUpdate(ctx context.Context, e *env) error {
	return e.drainContest(ctx, []string{"pgbench_accounts"}, "", e.goal(1.6, 1.5), func(source *db) error {
		return source.exec(ctx, fmt.Sprintf("UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid <= %d", e.scaled(1_000_000)))
	})
}

func bulkInsert(ctx context.Context, e *env) error {
	return e.drainContest(ctx, []string{"inserted"}, "TRUNCATE inserted", e.goal(1.9, 1.7), func(source *db) error {
		return source.exec(ctx, fmt.Sprintf("INSERT INTO inserted SELECT i, 1 + i / 100000, 0, '' FROM generate_series(1, %d) i", e.scaled(1_000_000)))
	})
}

// drainContest has each contender in turn apply what write left on the source.
func (e *env) drainContest(ctx context.Context, tables []string, reset string, goal float64, write func(source *db) error) error {
	p, err := e.standingPair(ctx)
	if err != nil {
		return err
	}
	return e.drainPair(ctx, p, tables, reset, goal, write)
}

func (e *env) drainPair(ctx context.Context, p *pair, tables []string, reset string, goal float64, write func(source *db) error) error {
	var writes []sample
	figures, err := e.hold(contest{
		before: func() error {
			if err := errors.Join(p.source.exec(ctx, reset), p.settle(ctx)); err != nil {
				return err
			}
			s, err := timed(func() error { return write(p.source) })
			writes = append(writes, s)
			// The checkpoint keeps the source's writing of these pages out of the first contender's time.
			return errors.Join(err, p.source.exec(ctx, "CHECKPOINT"))
		},
		contenders: []contender{
			{"waybill", func() (sample, error) { return p.ours.once(ctx) }},
			{"built-in", func() (sample, error) { return p.builtIn.drain(ctx) }},
		},
		after: func() error { return requireEqual(ctx, tables, p.all()...) },
	})
	if err == nil {
		e.faster(figures[0], figures[1], goal)
		e.note("%s", summarize("the source itself wrote it in", writes))
	}
	return err
}

func hugeTransaction(ctx context.Context, e *env) error {
	r, err := e.ownSource(ctx, "CREATE TABLE wide (id int PRIMARY KEY, payload text)")
	if err != nil {
		return err
	}
	if _, err := r.once(ctx); err != nil {
		return err
	}
	if err := r.from.exec(ctx, fmt.Sprintf("INSERT INTO wide SELECT i, repeat(md5(i::text), 32) FROM generate_series(1, %d) i", e.scaled(1_000_000))); err != nil {
		return err
	}
	s, err := r.once(ctx)
	if err != nil {
		return err
	}
	if err := requireEqual(ctx, []string{"wide"}, r.from, r.to); err != nil {
		return err
	}
	e.atMost(fmt.Sprintf("%s, peak memory", figure{name: "waybill", sample: s}), float64(s.peakBytes)/mebibyte, " MiB", memoryGoal/mebibyte)
	return errors.Join(r.unlink(ctx), r.from.drop(ctx))
}
