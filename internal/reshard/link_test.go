package reshard

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"waybill/internal/fault"
	"waybill/internal/link"
	"waybill/internal/link/health"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pgtest"
	"waybill/internal/site"
	"waybill/internal/task"
)

// A link's first copy costs more than most of what is tested with it. So each test takes one link through several steps.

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

	t.Log("rows that the home lacks are reported until it has them")
	l.dbs["e2"].Exec("INSERT INTO countries VALUES ('fi')")
	l.await(func(s health.Status) bool { return s.Health == health.Diverged })
	l.requireLeftBehind("countries")
	report, err := verify.Run(l.patient(), l.spec, state.VerifyOptions{Repair: true})
	if err != nil || len(report.Objects) != 1 || report.Objects[0].Name != "public.countries" {
		t.Fatal(report, err)
	}
	l.dbs["e1"].Exec("INSERT INTO countries VALUES ('fi'), ('se')")
	l.once()
	l.verify()
	west.Expect("SELECT count(*) FROM countries", "4")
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
			if consistency == state.Atomic {
				l.requireSkipTogether()
			}
		})
	}
}

// requireSkipTogether has one target shard reject a transaction that the other would take.
func (l *linked) requireSkipTogether() {
	l.west["w2"].Exec("ALTER TABLE accounts ADD CHECK (balance <> -13)")
	l.dbs[l.owner(50)].Exec("UPDATE accounts SET balance = -13")
	l.await(func(s health.Status) bool { return s.State == health.Blocked })
	_, err := link.Skip(l.patient(), l.spec)
	pgtest.Must(l.t, err)
	l.once()
	for _, db := range l.west {
		db.Expect("SELECT count(*) FROM accounts WHERE balance = -13", "0")
	}
}

func TestALinkLoadsAroundAMove(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	t.Log("a first copy waits while no shard owns the range")
	l.purchase(5, 105)
	l.killedAt(fenced, 5, "e2")
	stop := l.read("e1", "e2")
	l.awaitBarrier("e1", "between two owners")
	l.move(5, "e2")
	l.purchase(5, 105)
	before := l.settle()
	stop()

	t.Log("the new owner's slot is lost, and it recovers first, so what the old owner's stream still holds is out of date")
	l.purchase(5, 7)
	l.move(5, "e1")
	l.purchase(5)
	l.loseSlot("e1")
	stop = l.read("e1")
	l.await(func(s health.Status) bool { return s.Recoveries == before.Recoveries+1 })
	if status := l.settle(); status.RowsDiscarded-before.RowsDiscarded != 10 {
		t.Fatalf("two purchases are ten changes: %+v", status)
	}
	stop()

	t.Log("the old owner's slot is lost before its close")
	l.purchase(5, 7)
	unshipped := time.Now()
	stop = l.read("e2")
	l.await(func(s health.Status) bool {
		return s.Lanes[1].LastShipTime != nil && s.Lanes[1].LastShipTime.After(unshipped)
	})
	l.move(5, "e2")
	l.purchase(5)
	l.awaitBarrier("e2", "e1 has not shipped")
	stop()
	l.loseSlot("e1")
	l.read("e1")
	w1 := l.west["w1"]
	requireUnsafe := func() {
		t.Helper()
		for range 2 { // the first heartbeat may be the one that a recovery wrote
			w1.Await("SELECT max(commit_time) > '"+w1.Value("SELECT now()")+"' FROM waybill.cursor", "t")
		}
		if safe := health.Of(t.Context(), l.spec).SafeTime; safe == nil || safe.After(unshipped) {
			t.Fatalf("the safe time is %v, and a purchase from before %v is missing", safe, unshipped)
		}
	}
	l.await(func(s health.Status) bool { return s.Recoveries == before.Recoveries+2 })
	requireUnsafe()
	obstacle := w1.Session()
	obstacle.Exec("BEGIN; LOCK accounts IN SHARE MODE")
	l.read("e2")
	w1.Await("SELECT abandoned FROM waybill.reached", "f")
	requireUnsafe()
	obstacle.Exec("COMMIT")
	if status := l.settle(); status.Recoveries != before.Recoveries+3 {
		t.Fatalf("%+v", status)
	}
}

func TestAPartitionThatIsDroppedAfterAMoveCostsNoRecovery(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.purchase(5, 105)
	l.once()
	l.move(5, "e2")
	l.migrate("DROP TABLE orders_0")
	if status := l.settle(); status.Recoveries > 0 {
		t.Fatalf("%+v", status)
	}
}

func TestVerdictsTruncatesAndDDLAroundAMove(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	e1, e2 := l.dbs["e1"], l.dbs["e2"]
	t.Log("a link is made while the range is on both shards")
	pgtest.Must(t, Split(t.Context(), l.site, at(50)))
	l.purchase(5, 55, 105)
	l.killedAt(verified, 55, "e2")
	l.once()
	l.verify()

	t.Log("a range between owners gets no verdict, and a move outdates the last")
	e2.Exec("TRUNCATE visits")
	l.killedAt(fenced, 55, "e2")
	l.once()
	_, err := verify.Run(l.patient(), l.spec, state.VerifyOptions{RowsOnly: true})
	requireError(t, err, "between two owners")
	l.move(55, "e2")
	e1.Exec("TRUNCATE visits")
	if _, err := verify.Run(l.patient(), l.spec, state.VerifyOptions{Repair: true}); err == nil {
		t.Fatal("a verdict on a move that the link has not passed")
	}
	if status := l.settle(); status.Health == health.Healthy {
		t.Fatalf("%+v", status)
	}
	l.west["w1"].Expect("SELECT customer FROM visits", "55") // each TRUNCATE removed what its sender owned at the time

	t.Log("the same DDL comes before a close, and after its open")
	const ddl = "ALTER TABLE countries RENAME code TO iso"
	e1.Exec(ddl)
	l.purchase(5)
	l.move(5, "e2")
	e2.Exec(ddl)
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

func TestLanesAtDifferentPositions(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).fromHome("w1", "w2")
	e1, balance := l.dbs["e1"], 0
	// stall leaves one lane stuck behind a lock, and the other ahead of it.
	stall := func(behind, ahead string) (blocker *pgtest.DB) {
		blocker = l.west[behind].Session()
		blocker.Exec("BEGIN; LOCK accounts IN SHARE MODE")
		balance++
		e1.Exec(fmt.Sprint("UPDATE accounts SET balance = ", balance))
		l.west[ahead].Await("SELECT max(balance) FROM accounts", fmt.Sprint(balance))
		return blocker
	}
	moveToW2 := func(start string) {
		_, err := Move(t.Context(), l.spec.To, Key{"customers", start}, "w2")
		pgtest.Must(t, err)
		if status := health.Of(t.Context(), l.spec); status.RecoveriesPending == 0 {
			t.Fatalf("%+v", status)
		}
	}
	stop := l.read("e1")
	l.once()

	t.Log("a stuck lane does not hold the others while a command waits")
	blocker, w2 := stall("w1", "w2"), l.west["w2"]
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ended := make(chan error, 1)
	go func() { ended <- link.Once(ctx, l.spec) }()
	w2.Await("SELECT count(*) > 0 FROM waybill.job_request WHERE asked_at < clock_timestamp() - interval '3 s'", "t") // it has reached the lanes
	e1.Exec("UPDATE accounts SET note = 'late'")
	w2.Await("SELECT max(note) FROM accounts", "late")
	cancel()
	<-ended

	t.Log("a range moves to a shard that is ahead")
	stop()
	blocker.Exec("ROLLBACK")
	const quarter = "0x4000000000000000"
	pgtest.Must(t, Split(t.Context(), l.spec.To, Key{"customers", quarter}))
	moveToW2("min")
	stop = l.read("e1")
	l.settle()

	t.Log("and to one that is behind")
	blocker = stall("w2", "w1")
	stop()
	blocker.Exec("ROLLBACK")
	moveToW2(quarter)
	l.settle()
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

func TestARangeChangesLanesOnlyAfterALargeTableIsLoaded(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.dbs["e1"].Exec("INSERT INTO visits SELECT n % 100, repeat('x', 900) FROM generate_series(1, 6000) n")
	l.once()
	publication := l.dbs["e1"].Value("SELECT pubname FROM pg_publication")
	l.dbs["e1"].Exec("ALTER PUBLICATION " + publication + " DROP TABLE visits; UPDATE visits SET page = 'unsent' WHERE customer = 7")
	loading, goOn := make(chan struct{}), make(chan struct{})
	pause := sync.OnceFunc(func() { close(loading); <-goOn })
	ctx, stop := context.WithCancel(fault.With(l.patient(), func(step string) error {
		if step == "preloading" {
			pause()
		}
		return nil
	}))
	reading := task.Go(func() error { return link.Run(ctx, l.spec) })
	resume := sync.OnceFunc(func() { close(goOn) })
	defer func() { resume(); stop(); _ = reading.Wait() }() // only ever its context's error
	select {
	case <-loading:
	case <-reading.Done():
		t.Fatal("the table was loaded with the lane held")
	}
	l.dbs["e1"].Exec("UPDATE accounts SET balance = 5 WHERE customer = 7")
	l.west["w1"].Await("SELECT balance FROM accounts WHERE customer = 7", "5")

	l.move(7, "e2")
	l.dbs["e2"].Exec("UPDATE visits SET page = 'on its new shard' WHERE customer = 7")
	l.awaitBarrier("e1", "a large table must be loaded")
	resume()
	pgtest.Must(t, link.Wait(l.patient(), l.spec))
	stop()
	<-reading.Done()
	l.settle()
}

func TestWaitAsksAgainAboutARangeThatGoesToALaneWhichHasAnswered(t *testing.T) {
	t.Parallel()
	l := newShop(t, false).link("w1")
	l.once()
	w1 := l.west["w1"]
	l.purchase(5)
	l.loseSlot("e1")
	const balance = "SELECT balance FROM accounts WHERE customer = 5"
	const unanswered = "SELECT count(*) FROM waybill.job_request WHERE answer IS NULL"
	want := l.dbs["e1"].Value(balance)
	ctx, onlooker := l.patient(), w1.Session()
	var arrived []string
	waiting := task.Go(func() (err error) {
		if err := link.Wait(ctx, l.spec); err != nil {
			return err
		}
		arrived, err = onlooker.TryQuery(balance)
		return err
	})
	w1.Await(unanswered, "2")
	stop := l.read("e2")
	w1.Await(unanswered, "1")
	stop()
	l.move(5, "e2")
	moved := w1.Value("SELECT now()")
	l.read("e1")
	pgtest.Eventually(t, func() error {
		select {
		case <-waiting.Done():
			return nil
		default:
			return w1.Try("SELECT 1 / count(*) FROM waybill.job_request WHERE asked_at > '" + moved + "'")
		}
	})
	l.read("e2")
	pgtest.Must(t, waiting.Wait())
	pgtest.SameLines(t, []string{want}, arrived)
}
