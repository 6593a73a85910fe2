package reshard

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/site"
	"waybill/route"
)

func TestMain(m *testing.M) {
	level := slog.LevelError + 1
	if os.Getenv("WAYBILL_TEST_LOG") != "" {
		level = slog.LevelDebug
	}
	slog.SetLogLoggerLevel(level)
	pgtest.Main(m)
}

const (
	customers = 200

	// A keyed table, a partitioned one that refers to it, and a keyless one.
	shopSQL = `
CREATE TABLE accounts (customer int PRIMARY KEY, balance int NOT NULL, twice int GENERATED ALWAYS AS (balance * 2) STORED, note text);
CREATE TABLE orders (customer int REFERENCES accounts ON DELETE CASCADE, id bigint GENERATED ALWAYS AS IDENTITY, PRIMARY KEY (customer, id)) PARTITION BY HASH (id);
CREATE TABLE orders_0 PARTITION OF orders FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE TABLE visits (customer int, page text);
CREATE TABLE countries (code text PRIMARY KEY);
INSERT INTO countries VALUES ('nz'), ('pt')`
)

// move is Move with a hook that is called after each step.
func move(ctx context.Context, s site.Site, key Key, to string, hook func(step string) error) (Moved, error) {
	return Move(fault.With(ctx, hook), s, key, to)
}

// shop is a site of two shards, and the number of purchases that it has acknowledged.
type shop struct {
	t    *testing.T
	site site.Site
	dbs  map[string]*pgtest.DB
	acks [customers]atomic.Int64
}

func newShop(t *testing.T, hashed bool) *shop {
	p := site.Placement{Name: "customers", Hash: []string{"customer"}}
	if !hashed {
		p = site.Placement{Name: "customers", Range: []site.RangeColumn{{Name: "customer"}}, Starts: map[string][]string{"e1": nil, "e2": {"100"}}}
	}
	for _, table := range []string{"accounts", "orders", "visits"} {
		p.Tables = append(p.Tables, pg.Name{Schema: "public", Name: table})
	}
	s := &shop{t: t, site: site.Site{Name: "east", IDs: site.Keep, Placements: []site.Placement{p}}, dbs: map[string]*pgtest.DB{}}
	s.add("e1", pgtest.Source(t)).Exec(shopSQL)
	s.add("e2", pgtest.Source(t)).Exec(shopSQL)
	_, err := Prepare(t.Context(), s.site, s.site.Home())
	pgtest.Must(t, err)
	for name, db := range s.dbs {
		db.Exec(fmt.Sprintf(`INSERT INTO accounts (customer, balance) SELECT n, 0 FROM generate_series(0, %d) n
			WHERE waybill.shard_for('customers', jsonb_build_array(n)) = '%s'`, customers-1, name))
	}
	return s
}

func (s *shop) add(name string, db *pgtest.DB) *pgtest.DB {
	s.dbs[name], s.site.Shards = db, append(s.site.Shards, db.Endpoint(name))
	return db
}

func at(customer int) Key { return Key{Placement: "customers", At: fmt.Sprintf("[%d]", customer)} }

func (s *shop) owner(customer int) string {
	m, err := s.site.Load(s.t.Context())
	pgtest.Must(s.t, err)
	p, position, err := at(customer).locate(m)
	pgtest.Must(s.t, err)
	return p.Ranges[p.Find(position)].Shard
}

func (s *shop) other(customer int) string {
	return map[string]string{"e1": "e2", "e2": "e1"}[s.owner(customer)]
}

func (s *shop) router() *route.Router {
	shards := map[string]route.DB{}
	for name, db := range s.dbs {
		shards[name] = db.Connect()
	}
	router, err := route.Open(s.t.Context(), shards)
	pgtest.Must(s.t, err)
	return router
}

// buy writes to all three tables, as an application would.
func (s *shop) buy(ctx context.Context, router *route.Router, customer int) error {
	ctx, cancel := context.WithTimeout(ctx, pgtest.Patience)
	defer cancel()
	err := router.Do(ctx, "customers", route.Key{customer}, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, fmt.Sprintf(`UPDATE public.accounts SET balance = balance + 1 WHERE customer = %d;
			INSERT INTO public.orders VALUES (%[1]d); INSERT INTO public.visits VALUES (%[1]d, 'cart'), (%[1]d, 'paid');
			DELETE FROM public.visits WHERE customer = %[1]d AND page = 'cart'`, customer))
		return err
	})
	if err == nil {
		s.acks[customer].Add(1)
	}
	return err
}

// trade buys for random customers until the returned function is called. No purchase may fail.
func (s *shop) trade() (stop func()) {
	var group sync.WaitGroup
	var stopped atomic.Bool
	router := s.router()
	group.Go(func() {
		for !stopped.Load() {
			if err := errors.Join(s.buy(s.t.Context(), router, rand.IntN(customers)), pg.Sleep(s.t.Context(), pg.LockTimeout/8)); err != nil {
				s.t.Error(err)
				return
			}
		}
	})
	s.t.Cleanup(group.Wait)
	return func() { stopped.Store(true); group.Wait() }
}

// killedAt runs a move that dies at a step.
func (s *shop) killedAt(last string, customer int, to string) {
	s.t.Helper()
	_, err := move(s.t.Context(), s.site, at(customer), to, func(reached string) error {
		if reached == last {
			return fault.ErrKilled
		}
		return nil
	})
	if !errors.Is(err, fault.ErrKilled) {
		s.t.Fatalf("the move did not reach step %s: %v", last, err)
	}
}

func (s *shop) move(customer int, to string) Moved {
	s.t.Helper()
	moved, err := Move(s.t.Context(), s.site, at(customer), to)
	pgtest.Must(s.t, err)
	return moved
}

// writable lists the shards that accept a customer's rows.
func (s *shop) writable(customer int) (shards []string) {
	for _, name := range s.site.ShardNames() {
		err := s.dbs[name].Try(fmt.Sprintf("BEGIN; INSERT INTO visits VALUES (%d, 'probe')", customer))
		s.dbs[name].Exec("ROLLBACK")
		if err == nil {
			shards = append(shards, name)
		} else if !route.IsWrongShard(err) {
			s.t.Fatal(err)
		}
	}
	return shards
}

// audit requires every acknowledged purchase once, on its owner, and nothing left of any move.
func (s *shop) audit() {
	s.t.Helper()
	var want, got []string
	for customer := range customers {
		want = append(want, fmt.Sprintf("%d|%d|%[2]d|%[2]d|t", customer, s.acks[customer].Load()))
	}
	for name, db := range s.dbs {
		got = append(got, db.Query(`SELECT customer, balance, (SELECT count(*) FROM orders o WHERE o.customer = a.customer),
			(SELECT count(*) FROM visits v WHERE v.customer = a.customer), waybill.shard_for('customers', jsonb_build_array(customer)) = '`+name+`' FROM accounts a`)...)
		db.Expect(`SELECT count(*) FROM (SELECT customer FROM visits UNION SELECT customer FROM orders EXCEPT SELECT customer FROM accounts) strays`, "0")
		db.Expect(`SELECT count(*) FROM pg_proc WHERE proname ~ '^waybill_move'`, "0")
		db.Expect(`SELECT count(*) FROM waybill.shard_map WHERE document::text ~ 'phase'`, "0")
		db.Expect(`SELECT count(*) FROM waybill.barriers`, "0")
	}
	pgtest.SameLines(s.t, want, got)
}
