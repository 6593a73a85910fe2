package demo

import (
	"context"
	_ "embed" // the sample schema
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/fence"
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
	stopNode   func()
	close      func() // ends the application

	mu     sync.Mutex // held to pause the application
	booked int        // commits acknowledged
	unsure int        // commits that were cut off, and may have happened
	err    error      // what ended the application
}

// open starts the application. It connects again when it finds its server read-only, and any other error ends it.
func (sh *shop) open(s *stage) {
	url := fmt.Sprintf("postgres://clerk@127.0.0.1:%d,127.0.0.1:%d/shop?sslmode=disable&target_session_attrs=read-write",
		s.east.Port, s.west.Port)
	ctx, cancel := context.WithCancel(context.Background())
	application := task.Go(func() error {
		for pg.Sleep(ctx, 20*time.Millisecond) == nil {
			conn, err := pgx.Connect(ctx, url)
			if err != nil {
				continue // for a moment, neither server may take writes
			}
			err = sh.book(ctx, conn)
			pg.Close(conn)
			if pg.Unavailable(err) { // the way back ends sessions that began as the fence was lowered
				sh.paused(func() { sh.unsure++ })
			} else if pg.Code(err) != fence.Code {
				sh.paused(func() { sh.err = err })
				break
			}
		}
		return nil
	})
	sh.close = sync.OnceFunc(func() {
		cancel()
		_ = application.Wait() // its error is in sh.err
	})
	s.atEnd(func() error { sh.close(); return nil })
}

// book goes on until the first error.
func (sh *shop) book(ctx context.Context, conn *pgx.Conn) (err error) {
	for err == nil {
		sh.paused(func() {
			if _, err = conn.Exec(ctx, bookParcel, pgx.QueryExecModeExec); err == nil {
				sh.booked++
			}
		})
		err = errors.Join(err, pg.Sleep(ctx, 5*time.Millisecond))
	}
	return err
}

// requireWriter checks that the application has moved to a database, and has lost nothing on its way.
func (sh *shop) requireWriter(s *stage, db database) {
	var before int
	sh.paused(func() { before = sh.booked })
	moved := fmt.Sprintf("SELECT count(*) > %d AND EXISTS (SELECT FROM pg_stat_activity WHERE usename = 'clerk') FROM parcel", firstParcels+before)
	for s.err == nil && s.value(db, moved) != "t" {
		sh.paused(func() { s.fail(sh.err) })
		s.fail(pg.Sleep(s.ctx, 50*time.Millisecond))
	}
	sh.paused(func() {
		least := firstParcels + sh.booked
		s.check(s.value(db, fmt.Sprintf("SELECT count(*) BETWEEN %d AND %d FROM parcel", least, least+sh.unsure)) == "t",
			"the application now writes to %s, which has all %d parcels that it was told were booked", db.name, sh.booked)
	})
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
		s.unseen(0, "wait shop")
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
