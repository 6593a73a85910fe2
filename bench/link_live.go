package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"waybill/internal/pg"
)

func lag(ctx context.Context, e *env) error {
	p, err := e.standingPair(ctx)
	if err != nil {
		return err
	}
	// A node that finds its link unverified would verify it in the middle of the run.
	if err := p.settle(ctx); err != nil {
		return err
	}
	if _, err := p.ours.waybill(ctx, "verify"); err != nil {
		return err
	}
	seconds := min(max(e.scaled(10), 2), 10)
	figures, err := e.hold(contest{
		before: func() error { return p.settle(ctx) },
		contenders: []contender{
			{"waybill p99", func() (sample, error) {
				node, err := e.start(ctx, p.ours.arguments("sync")...)
				if err != nil {
					return sample{}, err
				}
				p99, errLag := lagUnderLoad(ctx, p.ours, seconds)
				s, errNode := node.stop()
				s.elapsed = p99
				return s, errors.Join(errLag, errNode)
			}},
			{"built-in p99", func() (sample, error) {
				if err := p.builtIn.enable(ctx); err != nil {
					return sample{}, err
				}
				p99, err := lagUnderLoad(ctx, p.builtIn, seconds)
				return sample{elapsed: p99}, errors.Join(err, p.builtIn.disable(ctx))
			}},
		},
	})
	if err != nil {
		return err
	}
	if err := errors.Join(p.settle(ctx), requireEqual(ctx, pgbenchTables, p.all()...)); err != nil {
		return err
	}
	goal := e.goal(1.5, 1.2)
	if !e.fsync {
		goal = 3
	}
	e.atMost(fmt.Sprintf("%s, %s", figures[0], figures[1]), figures[0].elapsed.Seconds()/figures[1].elapsed.Seconds(), "x", goal)
	return nil
}

// lagUnderLoad is the 99th percentile of the time from a commit's return until the target shows it.
func lagUnderLoad(ctx context.Context, r replica, seconds int) (time.Duration, error) {
	const warmUp = 2 * time.Second
	if err := r.awaitMark(ctx); err != nil {
		return 0, err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		_, err := output(r.e.program(ctx, "pgbench", "--no-vacuum", "--client=4", "--protocol=prepared", "--rate=1000",
			"--time", strconv.Itoa(seconds+int(warmUp.Seconds())), r.from.directURL()))
		return err
	})
	// Marks go out on their own schedule, so a stall counts once for each commit that it delays.
	marks := make(chan mark, 1000*seconds)
	group.Go(func() error {
		defer close(marks)
		if err := pg.Sleep(ctx, warmUp); err != nil {
			return err
		}
		return sendMarks(ctx, r.from, time.Duration(seconds)*time.Second, marks)
	})
	var lags []time.Duration
	group.Go(func() (err error) {
		lags, err = watchMarks(ctx, r.to, marks)
		return err
	})
	if err := group.Wait(); err != nil {
		return 0, err
	}
	log.Printf("  %d marks, p50 %s, p90 %s", len(lags), duration(percentile(lags, 50)), duration(percentile(lags, 90)))
	return percentile(lags, 99), nil
}

type mark struct {
	n         int64
	committed time.Time
}

func sendMarks(ctx context.Context, source *db, period time.Duration, marks chan<- mark) error {
	conn, err := source.connect(ctx)
	if err != nil {
		return err
	}
	defer pg.Close(conn)
	for end := time.Now().Add(period); time.Now().Before(end); {
		var n int64
		if err := conn.QueryRow(ctx, "UPDATE mark SET n = n + 1 RETURNING n").Scan(&n); err != nil {
			return err
		}
		marks <- mark{n, time.Now()}
		time.Sleep(4*time.Millisecond + rand.N(8*time.Millisecond))
	}
	return nil
}

func watchMarks(ctx context.Context, target *db, marks <-chan mark) (lags []time.Duration, err error) {
	conn, err := target.connect(ctx)
	if err != nil {
		return nil, err
	}
	defer pg.Close(conn)
	var visible int64
	for m := range marks {
		for visible < m.n {
			// Past the first milliseconds, tight polling would only take a core from the contender.
			if waited := time.Since(m.committed); waited > time.Minute {
				return nil, errors.New("the target is over a minute behind")
			} else if waited > 5*time.Millisecond {
				time.Sleep(time.Millisecond)
			}
			if err := conn.QueryRow(ctx, "SELECT n FROM mark").Scan(&visible); err != nil {
				return nil, err
			}
		}
		lags = append(lags, time.Since(m.committed))
	}
	return lags, nil
}
