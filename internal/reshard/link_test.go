package reshard

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"waybill/internal/link"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pgtest"
	"waybill/internal/site"
)

// linked is a shop and a link from it to another site.
type linked struct {
	*shop
	west map[string]*pgtest.DB
	spec link.Spec
}

// fromHome is link for tests of the target's ranges. Its source is the shop's home alone, which halves the lanes.
func (s *shop) fromHome(shards ...string) *linked {
	l := s.link(shards...)
	s.dbs["e1"].Exec(fmt.Sprintf("INSERT INTO accounts (customer, balance) SELECT generate_series(100, %d), 0", customers-1))
	delete(s.dbs, "e2")
	l.spec.From = site.Plain(s.site.Home())
	return l
}

// link joins the shop to a new site, hashed over its shards if it has several.
func (s *shop) link(shards ...string) *linked {
	l := &linked{shop: s, west: map[string]*pgtest.DB{}, spec: link.Spec{Name: "dr", From: s.site, To: site.Site{Name: "west"}, DataDir: s.t.TempDir()}}
	for _, name := range shards {
		l.addTarget(name)
	}
	if len(shards) > 1 {
		l.spec.To.Placements = []site.Placement{{Name: "customers", Tables: s.site.Placements[0].Tables, Hash: []string{"customer"}}}
	}
	return l
}

func (l *linked) addTarget(name string) {
	l.west[name] = pgtest.Target(l.t)
	l.spec.To.Shards = append(l.spec.To.Shards, l.west[name].Endpoint(name))
}

func (l *linked) patient() context.Context {
	ctx, cancel := context.WithTimeout(l.t.Context(), pgtest.Patience)
	l.t.Cleanup(cancel)
	return ctx
}

// read runs the readers of some source shards, until the returned function is called.
func (l *linked) read(shards ...string) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var readers sync.WaitGroup
	spec := l.spec
	for _, shard := range shards {
		readers.Go(func() {
			if err := link.RunReader(ctx, spec, shard); !errors.Is(err, context.Canceled) {
				l.t.Errorf("the reader of %s gave up: %v", shard, err)
			}
		})
	}
	stop = func() { cancel(); readers.Wait() }
	l.t.Cleanup(stop)
	return stop
}

func (l *linked) once() {
	l.t.Helper()
	pgtest.Must(l.t, link.Once(l.patient(), l.spec))
}

func (l *linked) await(holds func(health.Status) bool) (status health.Status) {
	l.t.Helper()
	pgtest.Eventually(l.t, func() error {
		if status = health.Of(l.t.Context(), l.spec); !holds(status) {
			return fmt.Errorf("status is %+v", status)
		}
		return nil
	})
	return status
}

// awaitBarrier waits until the lane from a shard stands at an open.
func (l *linked) awaitBarrier(from, reason string) health.Lane {
	l.t.Helper()
	at := l.spec.From.Index(from) * len(l.west)
	return l.await(func(s health.Status) bool {
		return s.Lanes[at].State == health.Waiting && strings.Contains(s.Lanes[at].Reason, reason)
	}).Lanes[at]
}

// settle syncs, and requires by plain SQL that both sites have the same rows, each once and on its owner.
func (l *linked) settle() health.Status {
	l.t.Helper()
	l.once()
	const rows = `SELECT customer, 'account' || a::text FROM accounts a UNION ALL SELECT customer, 'order' || o::text FROM orders o
		UNION ALL SELECT customer, 'visit' || v::text FROM visits v`
	var want, got []string
	for _, db := range l.dbs {
		want = append(want, db.Query(rows)...)
	}
	for name, db := range l.west {
		got = append(got, db.Query(rows)...)
		db.Expect("SELECT count(*) FROM countries", "2")
		if len(l.west) > 1 {
			db.Expect("SELECT count(*) FROM ("+rows+") r WHERE waybill.shard_for('customers', jsonb_build_array(customer)) <> '"+name+"'", "0")
		}
	}
	pgtest.SameLines(l.t, want, got)
	status := health.Of(l.t.Context(), l.spec)
	if status.RowsDrifted+status.RecoveriesPending > 0 {
		l.t.Fatalf("%+v", status)
	}
	return status
}

func (l *linked) verify() {
	l.t.Helper()
	report, err := verify.Run(l.patient(), l.spec, state.VerifyOptions{Repair: true, RowsOnly: true})
	if err != nil || !report.Equal() || report.Repaired.Rows() > 0 {
		l.t.Fatalf("%+v, %v", report, err)
	}
}

func (l *linked) purchase(customers ...int) {
	l.t.Helper()
	router := l.router()
	for _, customer := range customers {
		pgtest.Must(l.t, l.buy(l.t.Context(), router, customer))
	}
}

func (l *linked) loseSlot(shard string) {
	l.dbs[shard].Await("SELECT count(pg_drop_replication_slot(slot_name)) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary", "1")
}

// record makes the target note each balance that it is given, in order of arrival.
func (l *linked) record() {
	l.west["w1"].Exec(`CREATE SCHEMA audit; CREATE TABLE audit.arrivals (n serial, customer int, balance int);
		CREATE FUNCTION audit.note() RETURNS trigger LANGUAGE plpgsql AS
			$$ BEGIN INSERT INTO audit.arrivals (customer, balance) VALUES (NEW.customer, NEW.balance); RETURN NULL; END $$;
		CREATE TRIGGER waybill_test AFTER INSERT OR UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION audit.note();
		ALTER TABLE accounts ENABLE ALWAYS TRIGGER waybill_test`)
}

// arrivedInOrder requires that each recorded balance only rose.
func (l *linked) arrivedInOrder() {
	l.t.Helper()
	l.west["w1"].Expect(`SELECT count(*) > 0, count(*) FILTER (WHERE balance <= before)
		FROM (SELECT balance, lag(balance) OVER (PARTITION BY customer ORDER BY n) AS before FROM audit.arrivals) a`, "t|0")
}

func TestTheNewOwnersLaneWaitsForTheOldOwnersClose(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	l.record()
	west := l.west["w1"]
	l.purchase(5)
	l.move(5, "e2")
	l.purchase(6)
	l.dbs["e1"].Expect("SELECT count(*) FROM waybill.barriers", "1") // the link has yet to pass it

	// The live reader runs first.
	l.read("e2")
	waiting := l.awaitBarrier("e2", "e1 has not shipped epoch 1 up to its close")
	// Its checks now fail, while heartbeats, which have no rows, queue up behind the open.
	west.Exec("ALTER TABLE waybill.reached RENAME epochs TO hidden")
	l.awaitBarrier("e2", "cannot tell whether e1 has shipped epoch 1")
	stalled := l.await(func(s health.Status) bool { return s.Lanes[1].InQueue > waiting.InQueue }).Lanes[1]
	if stalled.Cursor != waiting.Cursor || stalled.State != health.Waiting {
		t.Fatalf("the lane went from %+v to %+v", waiting, stalled)
	}
	west.Expect("SELECT count(*) FROM audit.arrivals", "0")

	west.Exec("ALTER TABLE waybill.reached RENAME hidden TO epochs")
	l.read("e1")
	if status := l.settle(); status.Recoveries > 0 {
		t.Fatalf("%+v", status)
	}
	// Neither the move's copy nor its clean-up came with them.
	west.Expect("SELECT customer FROM audit.arrivals ORDER BY n", "5\n6")
	conn := l.dbs["e1"].Connect()
	pgtest.Eventually(t, func() error {
		return errors.Join(site.PruneBarriers(t.Context(), conn), l.dbs["e1"].Try("SELECT 1 / (count(*) = 0)::int FROM waybill.barriers"))
	})
}

func TestOrderHoldsThroughOppositeMovesAndBack(t *testing.T) {
	// Atomic lanes share a worker only if there are two. A hash placement needs no more than one.
	for consistency, targets := range map[state.Consistency][]string{state.PerShard: {"w1"}, state.Atomic: {"w1", "w2"}} {
		t.Run(string(consistency), func(t *testing.T) {
			t.Parallel()
			l := newShop(t, consistency == state.PerShard).link(targets...)
			l.spec.Consistency = consistency
			l.read("e1", "e2")
			l.once()
			l.record()
			stop := l.trade()
			other := 100
			for l.owner(other) == l.owner(50) {
				other++
			}
			pgtest.Must(t, Split(t.Context(), l.site, at(50)))
			var moves sync.WaitGroup
			for customer, to := range map[int]string{50: l.other(50), other: l.owner(50)} {
				moves.Go(func() {
					if _, err := Move(t.Context(), l.site, at(customer), to); err != nil {
						t.Error(err)
					}
				})
			}
			moves.Wait()
			l.move(50, l.other(50))
			if consistency == state.PerShard { // the merged range has had two epochs
				pgtest.Must(t, Merge(t.Context(), l.site, at(50)))
				l.move(50, l.other(50))
				l.verify()
			}
			stop()
			if status := l.settle(); status.Recoveries+status.RowsDiscarded > 0 {
				t.Fatalf("%+v", status)
			}
			l.arrivedInOrder()
		})
	}
}

func TestALinkCreatedInMidMove(t *testing.T) {
	for _, last := range []string{verified, fenced} {
		t.Run(last, func(t *testing.T) {
			t.Parallel()
			l := newShop(t, false).link("w1")
			l.purchase(5, 105)
			l.killedAt(last, 5, "e2")
			l.read("e1", "e2")
			if last == fenced { // no shard owns the range, so a copy would lack it
				l.awaitBarrier("e1", "between two owners")
			} else {
				l.once()
				l.verify()
			}
			l.move(5, "e2")
			l.purchase(5, 105)
			l.settle()
		})
	}
}

func TestTheOldOwnersSlotIsLostBeforeItsClose(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	l.purchase(5, 7)
	l.move(5, "e2")
	l.purchase(5)
	l.read("e2")
	l.awaitBarrier("e2", "e1 has not shipped")
	l.loseSlot("e1")
	l.read("e1")
	if status := l.settle(); status.Recoveries != 2 {
		t.Fatalf("%+v", status)
	}
}

func TestTheNewOwnersSlotIsLost(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	l.purchase(5, 7)
	l.move(5, "e2")
	l.purchase(5)
	l.loseSlot("e2")
	// The new owner recovers first, so what the old owner's stream still holds is out of date.
	l.read("e2")
	l.await(func(s health.Status) bool { return s.Recoveries == 1 })
	l.read("e1")
	if status := l.settle(); status.RowsDiscarded != 10 {
		t.Fatalf("two purchases are ten changes: %+v", status)
	}
}

func TestTruncateRemovesWhatItsSenderOwnedAtTheTime(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	pgtest.Must(t, Split(t.Context(), l.site, at(50)))
	l.purchase(5, 55, 105)
	l.dbs["e2"].Exec("TRUNCATE visits")
	l.move(55, "e2")
	l.dbs["e1"].Exec("TRUNCATE visits")
	if _, err := verify.Run(l.patient(), l.spec, state.VerifyOptions{Repair: true}); err == nil {
		t.Fatal("a verdict on a move that the link has not passed")
	}
	l.settle()
	l.west["w1"].Expect("SELECT customer FROM visits", "55")
}

func TestDDLOnBothSidesOfABarrier(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	const ddl = "ALTER TABLE countries RENAME code TO iso"
	l.dbs["e1"].Exec(ddl)
	l.purchase(5)
	l.move(5, "e2")
	l.dbs["e2"].Exec(ddl)
	l.settle()
	l.west["w1"].Expect("SELECT min(iso) FROM countries", "nz")
}

func TestATargetRangeMovesUnderLoad(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1", "w2")
	l.read("e1", "e2")
	l.once()
	stop := l.trade()
	west := l.spec.To
	pgtest.Must(t, Split(t.Context(), west, Key{"customers", "0x4000000000000000"}))
	_, err := move(t.Context(), west, Key{"customers", "min"}, "w2", func(reached string) error {
		if reached == copied {
			l.verify() // the copy is no stray
		}
		return nil
	})
	pgtest.Must(t, err)
	stop()
	t.Logf("recoveries: %d", l.settle().Recoveries) // none, unless the machine is too slow to hold the lanes
}

func TestATargetRangeMovesBetweenLanesAtDifferentPositions(t *testing.T) {
	for _, behind := range []string{"w1", "w2"} {
		t.Run(behind, func(t *testing.T) {
			t.Parallel()
			l := newShop(t, false).fromHome("w1", "w2")
			stop := l.read("e1")
			l.once()
			blocker := l.west[behind].Session()
			blocker.Exec("BEGIN; LOCK accounts IN SHARE MODE")
			l.dbs["e1"].Exec("UPDATE accounts SET balance = 1; INSERT INTO orders SELECT generate_series(1, 20)")
			l.west[map[string]string{"w1": "w2", "w2": "w1"}[behind]].Await("SELECT count(*) > 0 FROM orders", "t")
			stop()
			blocker.Exec("ROLLBACK")

			_, err := Move(t.Context(), l.spec.To, Key{"customers", "min"}, "w2")
			pgtest.Must(t, err)
			if status := health.Of(t.Context(), l.spec); status.RecoveriesPending == 0 {
				t.Fatalf("%+v", status)
			}
			l.settle()
		})
	}
}

func TestOntoNewShardsOfBothSites(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.spec.To.Placements = []site.Placement{{Name: "customers", Tables: l.site.Placements[0].Tables, Hash: []string{"customer"}}}
	l.purchase(5, 105)
	l.once()

	l.add("e3", pgtest.Target(t))
	l.killedAt(begun, 5, "e3")
	l.move(5, "e3")
	l.purchase(5)
	l.dbs["e3"].Expect("SELECT (SELECT count(*) FROM countries), (SELECT count(*) FROM pg_constraint WHERE conrelid = 'orders'::regclass AND contype IN ('p', 'f'))", "2|2")
	requireError(t, link.Once(l.patient(), l.spec), "add the shard to the file")
	l.spec.From = l.site

	l.addTarget("w3")
	_, err := Move(t.Context(), l.spec.To, Key{"customers", "min"}, "w3")
	pgtest.Must(t, err)
	l.purchase(1, 2, 3, 4, 105)
	l.settle()
	l.west["w1"].Expect("SELECT count(*) FROM accounts", "0")
}
