package demo

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	wallets = 20_000

	shardsFile = `sites:
  bank:
    shards: {b1: "${BANK1}", b2: "${BANK2}"}
    placements:
      wallets: {tables: [wallet], range: [id asc], starts: {b1: min}}
  reports: ${REPORTS}
links:
  merge: {from: bank, to: reports}
`
)

func moveRange(s *stage) {
	b1, b2, reports := s.create(s.east, "bank1"), s.create(s.east, "bank2"), s.create(s.west, "reports")
	s.exec(b1, "CREATE TABLE wallet (id int PRIMARY KEY, balance int); INSERT INTO wallet SELECT i, 0 FROM generate_series(1, "+strconv.Itoa(wallets)+") i")
	s.say("A bank has outgrown shard b1. Shard b2 is an empty database, and a link merges both into one for reports.")
	s.file("shards.yaml", shardsFile)
	s.unseen(0, "sync --once -c shards.yaml")
	s.waybill(0, "range split -c shards.yaml bank wallets --at '[10001]'")

	s.say("The application goes on paying into wallets, and tries the other shard when one answers WB001.")
	var paid int
	s.connected(b1, func(first *pgx.Conn) error {
		s.connected(b2, func(second *pgx.Conn) error {
			stop := make(chan struct{})
			paying := task.Go(func() (err error) {
				paid, err = pay(s.ctx, [2]*pgx.Conn{first, second}, stop)
				return err
			})
			s.waybill(0, "range move -c shards.yaml bank wallets --at '[10001]' --to b2")
			close(stop)
			return paying.Wait()
		})
		return nil
	})
	const halves = "SELECT count(*) = 10000 FROM wallet"
	s.check(s.value(b1, halves) == "t" && s.value(b2, halves) == "t", "each shard holds half of the wallets")
	s.unseen(0, "sync --once -c shards.yaml")
	s.check(s.value(reports, "SELECT count(*) || ' ' || sum(balance) FROM wallet") == strconv.Itoa(wallets)+" "+strconv.Itoa(paid),
		"reports has every wallet once, and all %d acknowledged payments", paid)
}

// pay credits one wallet after another until it is stopped, and counts the commits.
func pay(ctx context.Context, shards [2]*pgx.Conn, stop <-chan struct{}) (paid int, err error) {
	const payment = "SELECT waybill.assert_owner('wallets', '[%d]'); UPDATE wallet SET balance = balance + 1 WHERE id = %[1]d"
	for shard := 0; err == nil; err = pg.Sleep(ctx, 5*time.Millisecond) {
		select {
		case <-stop:
			return paid, nil
		default:
		}
		switch _, err := shards[shard].Exec(ctx, fmt.Sprintf(payment, 1+paid*7919%wallets)); {
		case err == nil:
			paid++
		case pg.Code(err) == pg.WrongShard:
			shard = 1 - shard
		default:
			return paid, err
		}
	}
	return paid, err
}
