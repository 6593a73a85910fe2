package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"waybill/internal/pg"
	"waybill/internal/timers"
)

const (
	steadySeconds = 3600

	// Each second, messages are sent for up to half a minute ahead, and one in ten is rescheduled by its key.
	steadySQL = `SELECT count(waybill.send('reminders', jsonb_build_object('order', n, 'token', md5(n::text)),
		now() + n %% 30 * interval '1 s', 'order-' || CASE n %% 10 WHEN 0 THEN n - 999 ELSE n END, replace => n %% 10 = 0))
		FROM generate_series(%d::int8, %d) n`

	schemaBytesSQL = `SELECT sum(pg_total_relation_size(oid))::int8 FROM pg_class
		WHERE relnamespace = 'waybill'::regnamespace AND relkind = 'r'`
)

// timersSteady compares the most space taken in the last quarter of the run with that in the second.
func timersSteady(ctx context.Context, e *env) error {
	seconds := max(e.scaled(steadySeconds), 4)
	return e.withTimersRig(ctx, func(r *timersRig) error {
		var received atomic.Int64
		return r.withTopic(func(*http.Request) { received.Add(1) }, func(d *db, _ timers.Spec) error {
			node, err := e.start(ctx, "run")
			if err != nil {
				return err
			}
			sizes, err := r.sendSteadily(d, seconds)
			_, stopErr := node.stop()
			if err := errors.Join(err, stopErr); err != nil {
				return err
			}
			var peaks [4]float64
			for i := range peaks {
				peaks[i] = float64(slices.Max(sizes[i*seconds/4:(i+1)*seconds/4])) / mebibyte
			}
			e.note("%d messages arrived in %d s; the most space in each quarter was %.1f MiB", received.Load(), seconds, peaks)
			e.atMost("space in the last quarter, against the second", peaks[3]/peaks[1], " times", 1.2)
			return nil
		})
	})
}

// sendSteadily returns the size of Waybill's tables after each second.
func (r *timersRig) sendSteadily(d *db, seconds int) ([]int64, error) {
	conn, err := d.connect(r.ctx)
	if err != nil {
		return nil, err
	}
	defer pg.Close(conn)
	sizes, began := make([]int64, seconds), time.Now()
	for i := range sizes {
		if _, err := conn.Exec(r.ctx, fmt.Sprintf(steadySQL, i*duePerSecond, (i+1)*duePerSecond-1)); err != nil {
			return nil, err
		}
		if err := conn.QueryRow(r.ctx, schemaBytesSQL).Scan(&sizes[i]); err != nil {
			return nil, err
		}
		if err := pg.Sleep(r.ctx, time.Until(began.Add(time.Duration(i+1)*time.Second))); err != nil {
			return nil, err
		}
	}
	return sizes, nil
}
