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
	e.atMost(fmt.Sprintf("%s, %s", figures[0], figures[1]), figures[0].elapsed.Seconds()/figures[1].elapsed.Seconds(), "x", 3, 1.5)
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

func switchover(ctx context.Context, e *env) error {
	r, err := e.ownSource(ctx, "CREATE TABLE event (id bigserial PRIMARY KEY, n int NOT NULL)")
	if err != nil {
		return err
	}
	if _, err := r.once(ctx); err != nil {
		return err
	}
	figures, err := e.hold(contest{contenders: []contender{{"longest pause in writes", func() (sample, error) {
		pause, err := switchUnderLoad(ctx, r)
		r.from, r.to = r.to, r.from
		return sample{elapsed: pause}, err
	}}}})
	if err != nil {
		return err
	}
	e.atMost(figures[0].name, figures[0].elapsed.Seconds(), " s", 2)
	return errors.Join(r.unlink(ctx), r.from.drop(ctx))
}

// switchUnderLoad writes to the source until it refuses, and to the target as soon as the command has returned.
func switchUnderLoad(ctx context.Context, r replica) (pause time.Duration, err error) {
	var before, after int
	if err := r.from.scan(ctx, "SELECT count(*) FROM event", &before); err != nil {
		return 0, err
	}
	node, err := r.e.start(ctx, r.arguments("sync")...)
	if err != nil {
		return 0, err
	}
	w := writer{last: time.Now()}
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error {
		if err := pg.Sleep(groupCtx, 2*time.Second); err != nil {
			return err
		}
		_, err := r.waybill(groupCtx, "switchover")
		return err
	})
	refusal := w.write(groupCtx, r.from, int(patience/writeInterval))
	if err = group.Wait(); err == nil && pg.Code(refusal) == "" {
		err = errors.Join(errors.New("the old source was not fenced"), refusal)
	}
	if err == nil {
		err = w.write(ctx, r.to, 100)
	}
	if _, errNode := node.stop(); err != nil || errNode != nil {
		return 0, errors.Join(err, errNode)
	}

	back := replica{r.e, r.to, r.from}
	if _, err := back.once(ctx); err != nil {
		return 0, err
	}
	if err := r.to.scan(ctx, "SELECT count(*) FROM event", &after); err != nil {
		return 0, err
	}
	if after-before != w.acknowledged {
		return 0, fmt.Errorf("%d commits were acknowledged, and the new source has %d", w.acknowledged, after-before)
	}
	return w.longestPause, requireEqual(ctx, []string{"event"}, r.from, r.to)
}

const writeInterval = time.Second / 500

type writer struct {
	acknowledged int
	last         time.Time
	longestPause time.Duration
}

func (w *writer) write(ctx context.Context, d *db, rows int) error {
	conn, err := d.connect(ctx)
	if err != nil {
		return err
	}
	defer pg.Close(conn)
	tick := time.NewTicker(writeInterval)
	defer tick.Stop()
	for n := range rows {
		if _, err := conn.Exec(ctx, "INSERT INTO event (n) VALUES ($1)", n); err != nil {
			return err
		}
		w.acknowledged++
		w.longestPause, w.last = max(w.longestPause, time.Since(w.last)), time.Now()
		<-tick.C
	}
	return nil
}
