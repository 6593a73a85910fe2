package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"waybill/internal/link/undo"
)

// historyBacklog is backlog for a link that keeps history, against a subscription that keeps none.
func historyBacklog(ctx context.Context, e *env) error {
	p, err := e.standingPair(ctx)
	if err != nil {
		return err
	}
	if _, err := p.ours.waybill(ctx, "sync", "--once", "--history", "7d"); err != nil {
		return err
	}
	if err := e.pgbenchBacklog(ctx, 1); err != nil {
		return err
	}
	changes := 4 * e.runs * e.scaled(200_000)
	for _, search := range [][]string{{}, {"--large"}, {"--table", "pgbench_accounts", "--key", `{"aid": 7}`}} {
		s, err := p.ours.exactly(ctx, append([]string{"history"}, search...)...)
		if err != nil {
			return err
		}
		e.atMost(fmt.Sprintf("history %v among %d changes", search, changes), s.elapsed.Seconds(), " s", 1)
	}
	_, err = p.ours.waybill(ctx, "sync", "--once", "--history", "off") // other workloads share the link
	return err
}

// exactly is waybill for a command that takes no list to ignore.
func (r replica) exactly(ctx context.Context, command ...string) (sample, error) {
	return r.e.waybill(ctx, append(command, "--from", r.from.urlFrom(r.e.beside == "source"), "--to", r.to.urlFrom(r.e.beside == "target"))...)
}

// undoDeletion takes back the deletion of a whole table, against inserting the same rows into its twin.
func undoDeletion(ctx context.Context, e *env) error {
	fill := func(table string) string {
		return fmt.Sprintf("INSERT INTO %s SELECT i, 1 + i / 100000, 0, '' FROM generate_series(1, %d) i", table, e.scaled(1_000_000))
	}
	r, err := e.ownSource(ctx, `CREATE TABLE account (id int PRIMARY KEY, branch int, balance int, filler char(84));
		CREATE TABLE twin (LIKE account INCLUDING ALL)`, fill("account"))
	if err != nil {
		return err
	}
	if _, err := r.waybill(ctx, "sync", "--once", "--history", "7d"); err != nil {
		return err
	}
	var deletion string
	figures, err := e.hold(contest{
		before: func() (err error) {
			if err := r.from.exec(ctx, "TRUNCATE twin", "DELETE FROM account", "VACUUM account"); err != nil {
				return err
			}
			if deletion, err = r.newestTransaction(ctx); err != nil {
				return err
			}
			return r.from.exec(ctx, "CHECKPOINT")
		},
		contenders: []contender{
			{"undo", func() (sample, error) { return r.exactly(ctx, "undo", deletion, "--apply") }},
			{"INSERT", func() (sample, error) { return timed(func() error { return r.from.exec(ctx, fill("twin")) }) }},
		},
		after: func() error {
			return r.from.exec(ctx, `DO $$ BEGIN ASSERT NOT EXISTS (TABLE twin EXCEPT TABLE account)
				AND (SELECT count(*) FROM account) = (SELECT count(*) FROM twin); END $$`)
		},
	})
	if err != nil {
		return err
	}
	e.atMost(fmt.Sprintf("%s against %s", figures[0], figures[1]), figures[0].elapsed.Seconds()/figures[1].elapsed.Seconds(), "x as long", 3)
	e.atMost("its peak memory", float64(figures[0].peakBytes)/mebibyte, " MiB", memoryGoal/mebibyte)
	return errors.Join(r.unlink(ctx), r.from.drop(ctx))
}

func (r replica) newestTransaction(ctx context.Context) (id string, err error) {
	if _, err := r.once(ctx); err != nil {
		return "", err
	}
	s, err := r.exactly(ctx, "history", "--json", "--limit", "1")
	if err != nil {
		return "", err
	}
	var result struct{ Links [1]undo.Listing }
	if err := json.Unmarshal([]byte(s.stdout), &result); err != nil || len(result.Links[0].Transactions) == 0 {
		return "", errors.Join(err, errors.New("the history lists nothing"))
	}
	return result.Links[0].Transactions[0].ID, nil
}
