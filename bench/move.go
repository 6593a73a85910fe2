package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"waybill/internal/pg"
	"waybill/internal/reshard"
	"waybill/route"
)

const (
	movingWriters, steadyWriters = 5, 1
	writeEvery                   = 10 * time.Millisecond
)

// moveRange sends one range back and forth. Each shard also keeps a range, to which the application writes as well.
func moveRange(ctx context.Context, e *env) error {
	rows := e.scaled(1_000_000)
	kept := max(1, rows/10)
	first, err := e.loadAccounts(ctx, e.source, 0, rows+kept)
	if err != nil {
		return err
	}
	second, err := e.loadAccounts(ctx, e.target, rows+kept, rows+2*kept)
	if err != nil {
		return err
	}
	shards, file := []*db{first, second}, filepath.Join(e.dir, "move.yaml")
	if err := os.WriteFile(file, []byte("sites:\n"+siteYAML("east", shards, 2*(rows+kept))), 0o600); err != nil {
		return err
	}
	at := fmt.Sprintf("[%d]", kept)
	if _, err := e.waybill(ctx, "range", "split", "-c", file, "east", "accounts", "--at", at); err != nil {
		return err
	}

	var moves []sample
	var paused, others []time.Duration
	var acknowledged int
	for run := range e.runs {
		owner := run % 2
		if err := each(shards, func(_ int, d *db) error { return d.exec(ctx, "VACUUM ANALYZE", "CHECKPOINT") }); err != nil {
			return err
		}
		moving, steady := &writes{first: kept, count: rows}, &writes{first: owner * (rows + kept), count: kept}
		err := underWrites(ctx, shards, moving, steady, func() error {
			s, err := e.waybill(ctx, "range", "move", "--json", "-c", file, "east", "accounts", "--at", at, "--to", fmt.Sprint("s", 1-owner))
			var moved reshard.Moved
			if err = errors.Join(err, json.Unmarshal([]byte(s.stdout), &moved)); err == nil && moved.RowsVerified != int64(rows) {
				err = fmt.Errorf("the move verified %d rows of %d", moved.RowsVerified, rows)
			}
			moves = append(moves, s)
			return err
		})
		if err != nil {
			return err
		}
		acknowledged += len(moving.waits) + len(steady.waits)
		paused, others = append(paused, slices.Max(moving.waits)), append(others, slices.Max(steady.waits))
	}
	if err := requireBalance(ctx, shards, rows+2*kept, acknowledged); err != nil {
		return err
	}
	e.note("%s", summarize("the whole move", moves))
	e.atMost("longest write to the moving range", median(paused).Seconds(), " s", 1)
	e.atMost("longest write to another range of the old owner", median(others).Seconds(), " s", pg.LockTimeout.Seconds())
	return errors.Join(first.drop(ctx), second.drop(ctx))
}

func requireBalance(ctx context.Context, shards []*db, rows, acknowledged int) error {
	for _, d := range shards {
		var count, balance int
		if err := d.scan(ctx, "SELECT count(*), sum(balance) FROM account", &count, &balance); err != nil {
			return err
		}
		rows, acknowledged = rows-count, acknowledged-balance
	}
	if rows != 0 || acknowledged != 0 {
		return fmt.Errorf("%d rows and %d acknowledged writes are missing", rows, acknowledged)
	}
	return nil
}

// writes is an application's increments of some accounts, and how long each took to be acknowledged.
type writes struct {
	first, count int

	mu    sync.Mutex
	waits []time.Duration
}

func underWrites(ctx context.Context, shards []*db, moving, steady *writes, work func() error) error {
	done := make(chan struct{})
	writers, ctx := errgroup.WithContext(ctx)
	for _, w := range append(slices.Repeat([]*writes{moving}, movingWriters), slices.Repeat([]*writes{steady}, steadyWriters)...) {
		writers.Go(func() error { return w.run(ctx, shards, done) })
	}
	err := work()
	close(done)
	return errors.Join(err, writers.Wait())
}

func (w *writes) run(ctx context.Context, shards []*db, done <-chan struct{}) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conns := map[string]route.DB{}
	for i, d := range shards {
		conn, err := d.connect(ctx)
		if err != nil {
			return err
		}
		defer pg.Close(conn)
		conns[fmt.Sprint("s", i)] = conn
	}
	router, err := route.Open(ctx, conns)
	tick := time.NewTicker(writeEvery)
	defer tick.Stop()
	for err == nil {
		id, began := w.first+rand.IntN(w.count), time.Now()
		err = router.Do(ctx, "accounts", route.Key{id}, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, "UPDATE account SET balance = balance + 1 WHERE id = $1", id)
			return err
		})
		w.mu.Lock()
		w.waits = append(w.waits, time.Since(began))
		w.mu.Unlock()
		select {
		case <-done:
			return err
		case <-tick.C:
		}
	}
	return err
}
