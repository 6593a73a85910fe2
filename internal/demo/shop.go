package demo

import (
	"context"
	_ "embed" // the sample schema
	"errors"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/task"
)

//go:embed shop.sql
var shopSQL string

// bookParcel is the application's one transaction.
const bookParcel = `WITH booked AS (
	  INSERT INTO parcel (sender, weight_kg) VALUES (1 + floor(random() * 2000), random() * 30) RETURNING id),
	moved AS (UPDATE parcel SET stage = 'in transit' WHERE id = (SELECT 1 + floor(random() * 50000)::int) RETURNING id)
	INSERT INTO scan SELECT id, 'front desk' FROM booked UNION ALL SELECT id, 'sorting hall' FROM moved`

// shop is the sample database, its replica, and the application that writes to it.
type shop struct {
	east, west database
	stopSync   func()

	mu     sync.Mutex // held to pause the application
	booked int        // commits acknowledged

	stopped chan struct{} // closed when the application has ended
	err     error         // why it did
}

// open starts the application. It runs until its first error, or the end of the demo.
func (sh *shop) open(s *stage) {
	ctx, cancel := context.WithCancel(context.Background())
	sh.stopped = make(chan struct{})
	task.Go(func() error {
		defer close(sh.stopped)
		conn, err := pgx.Connect(ctx, sh.east.url)
		defer pg.Close(conn)
		for err == nil {
			sh.paused(func() {
				if _, err = conn.Exec(ctx, bookParcel, pgx.QueryExecModeExec); err == nil {
					sh.booked++
				}
			})
			err = errors.Join(err, pg.Sleep(ctx, 5*time.Millisecond))
		}
		sh.paused(func() { sh.err = err })
		return err
	})
	s.atEnd(func() error {
		cancel()
		<-sh.stopped
		return nil
	})
}

// awaitError returns the error that ends the application.
func (sh *shop) awaitError(s *stage) error {
	if s.err != nil {
		return nil
	}
	select {
	case <-sh.stopped:
		return sh.err
	case <-s.ctx.Done():
		return nil
	}
}

func (sh *shop) paused(work func()) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	work()
}

// requireEqual pauses the application, lets the link catch up, and compares.
func (sh *shop) requireEqual(s *stage, tables ...string) {
	sh.paused(func() {
		s.fail(sh.err)
		s.unseen(0, "wait"+eastToWest)
		s.check(sh.equal(s, tables...), "plain SQL finds east and west equal, %d live transactions in", sh.booked)
	})
}

func (sh *shop) equal(s *stage, more ...string) bool {
	for _, table := range append([]string{"customer", "parcel", "scan"}, more...) {
		if s.digest(sh.east, table) != s.digest(sh.west, table) {
			return false
		}
	}
	return true
}
