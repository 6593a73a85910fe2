package reshard

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/route"
)

func requireError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got error %v, want %q", err, want)
	}
}

func TestThereAndBackUnderLoad(t *testing.T) {
	s := newShop(t, true)
	stop := s.trade()
	home, away := s.owner(50), s.other(50)
	pgtest.Must(t, Split(t.Context(), s.site, at(50)))
	if moved := s.move(50, away); moved.RowsCopied == 0 || moved.RowsVerified == 0 || moved.Epoch != 2 {
		t.Errorf("%+v", moved)
	}
	requireError(t, Merge(t.Context(), s.site, at(50)), "different shards")
	s.move(50, home)
	pgtest.Must(t, Merge(t.Context(), s.site, at(50)))
	if moved := s.move(50, away); moved.Epoch != 4 {
		t.Errorf("after a merge of epochs 1 and 3: %+v", moved)
	}
	stop()
	s.dbs[home].Expect("SELECT count(*) FROM accounts", "0")
	s.audit()
}

func TestOppositeMovesAtOnce(t *testing.T) {
	s := newShop(t, false)
	stop := s.trade()
	var moves, both sync.WaitGroup
	both.Add(2)
	for customer, to := range map[int]string{0: "e2", 100: "e1"} {
		moves.Go(func() {
			arrive := sync.OnceFunc(both.Done)
			defer arrive()
			_, err := move(t.Context(), s.site, at(customer), to, func(reached string) error {
				if reached == verified {
					arrive()
					both.Wait()
				}
				return nil
			})
			if err != nil {
				t.Error(err)
			}
		})
	}
	moves.Wait()
	stop()
	s.dbs["e1"].Expect("SELECT min(customer) FROM accounts", "100")
	s.audit()
}

func TestResumesAfterAKillAtEveryStep(t *testing.T) {
	s := newShop(t, false)
	router := s.router()
	pgtest.Must(t, Split(t.Context(), s.site, at(50)))
	var from, to string
	// Each run resumes the one before. One that resumes after the open publishes nothing at that step, so it takes two moves.
	for _, last := range []string{begun, following, copied, verified, fenced, drained, opened, cleaned, begun, published} {
		if last == begun {
			from, to = s.owner(60), s.other(60)
		}
		s.killedAt(last, 60, to)
		want := map[string][]string{fenced: {}, drained: {}, opened: {to}, published: {to}, cleaned: {to}}[last]
		if want == nil {
			want = []string{from}
		}
		if got := s.writable(60); fmt.Sprint(got) != fmt.Sprint(want) {
			t.Fatalf("killed when %s: %v accept writes, want %v", last, got, want)
		}
		if len(want) > 0 {
			pgtest.Must(t, s.buy(t.Context(), router, 60))
		}
		pgtest.Must(t, s.buy(t.Context(), router, 10))
		if last == cleaned || last == published {
			s.move(60, to)
			s.audit()
		}
	}
}

func TestTheLastWritesBeforeTheFenceArrive(t *testing.T) {
	s := newShop(t, false)
	writer := s.dbs["e1"].Session()
	var commit sync.WaitGroup
	_, err := move(t.Context(), s.site, at(7), "e2", func(reached string) error {
		if reached == verified {
			writer.Exec(`BEGIN; UPDATE accounts SET balance = 1 WHERE customer = 7; INSERT INTO orders VALUES (7); INSERT INTO visits VALUES (7)`)
			commit.Go(func() {
				// The fence has run its last round, and waits for this very transaction.
				writer.Await("SELECT count(*) > 0 FROM pg_locks WHERE relation = 'accounts'::regclass AND NOT granted", "t")
				writer.Exec("COMMIT")
				s.acks[7].Add(1)
			})
		}
		return nil
	})
	commit.Wait()
	pgtest.Must(t, err)
	s.audit()
}

func TestTheFenceBindsOldSnapshotsAndAsserts(t *testing.T) {
	s := newShop(t, false)
	old, asserted := s.dbs["e1"].Session(), s.dbs["e1"].Session()
	old.Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
	asserted.Exec("BEGIN; SELECT waybill.assert_owner('customers', '[7]')")
	var moving sync.WaitGroup
	moving.Go(func() {
		if _, err := Move(t.Context(), s.site, at(7), "e2"); err != nil {
			t.Error(err)
		}
	})
	// The move must now wait, or the update below would match no row and succeed.
	s.dbs["e1"].Await("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid) = (1463900580, 1) AND NOT granted", "1")
	for session, sql := range map[*pgtest.DB]string{old: "INSERT INTO visits VALUES (7)", asserted: "UPDATE accounts SET balance = 1 WHERE customer = 7"} {
		if err := session.Try(sql); !route.IsWrongShard(err) {
			t.Errorf("%s: %v", sql, err)
		}
		session.Exec("ROLLBACK")
	}
	moving.Wait()
	s.audit()
}

func TestChangesThatNoTriggerSeesAreCaught(t *testing.T) {
	s := newShop(t, false)
	both := func(sql string) func(_, _ *pgtest.DB) {
		return func(from, to *pgtest.DB) { from.Exec(sql); to.Exec(sql) }
	}
	for _, c := range []struct {
		after string
		spoil func(from, to *pgtest.DB)
	}{
		{copied, func(_, to *pgtest.DB) {
			to.Exec("BEGIN; SET LOCAL session_replication_role = replica; UPDATE accounts SET balance = 99 WHERE customer = 7; COMMIT")
		}},
		{verified, func(from, _ *pgtest.DB) { from.Exec("TRUNCATE visits; INSERT INTO visits VALUES (8)") }},
		{drained, func(_, to *pgtest.DB) { to.Exec("TRUNCATE visits") }},
		{verified, func(from, to *pgtest.DB) {
			both("ALTER TABLE orders RENAME id TO number")(from, to)
			from.Exec("UPDATE orders SET customer = 8") // the log's trigger must not fail it
		}},
	} {
		from, to := s.dbs[s.owner(7)], s.dbs[s.other(7)]
		from.Exec("INSERT INTO visits VALUES (7); INSERT INTO orders VALUES (7)")
		const rows = `SELECT a::text FROM accounts a WHERE customer < 100 UNION ALL SELECT v::text FROM visits v UNION ALL SELECT o::text FROM orders o`
		var want []string
		spoil := sync.OnceFunc(func() { c.spoil(from, to); want = from.Query(rows) })
		_, err := move(t.Context(), s.site, at(7), s.other(7), func(reached string) error {
			if reached == c.after {
				spoil()
			}
			return nil
		})
		pgtest.Must(t, err)
		pgtest.SameLines(t, want, to.Query(rows))
	}
}

func TestAbort(t *testing.T) {
	s := newShop(t, true)
	stop := s.trade()
	home, away := s.owner(7), s.other(7)
	requireError(t, Abort(t.Context(), s.site, at(7)), "is not moving")
	s.killedAt(verified, 7, away)
	requireError(t, Split(t.Context(), s.site, at(7)), "the range is moving")
	_, err := Move(t.Context(), s.site, at(7), home)
	requireError(t, err, "is moving to "+away)
	moves, err := Moves(t.Context(), s.site)
	if err != nil || len(moves) != 1 || moves[0].Phase != "copying" {
		t.Fatal(moves, err)
	}
	pgtest.Must(t, Abort(t.Context(), s.site, Key{"customers", moves[0].Start}))
	stop()
	s.audit()
	s.dbs[home].Expect("SELECT count(*) FROM waybill.move_log", "0")

	s.killedAt(opened, 7, away)
	requireError(t, Abort(t.Context(), s.site, at(7)), "too late")
	s.move(7, away)
	s.audit()
}

func TestRefusalsChangeNothing(t *testing.T) {
	s := newShop(t, false)
	refused := func(key Key, to, want string) {
		t.Helper()
		_, err := Move(t.Context(), s.site, key, to)
		requireError(t, err, want)
	}
	refused(at(7), "e9", "has no shard 'e9'")
	refused(Key{"orders", "[7]"}, "e2", "no placement 'orders'")
	refused(Key{"customers", "7"}, "e2", "not a JSON array")
	refused(Key{"customers", `["seven"]`}, "e2", "not a valid int8")
	refused(Key{"customers", "[7, 8]"}, "e2", "2 values were given")
	s.dbs["e2"].Exec("INSERT INTO visits VALUES (7, 'stray')")
	refused(at(7), "e2", "has rows in that range")
	s.dbs["e2"].Exec("DELETE FROM visits; ALTER TABLE visits DROP page")
	refused(at(7), "e2", "give both shards the same schema")
	if moved := s.move(7, "e1"); moved.From != moved.To {
		t.Errorf("%+v", moved)
	}
	s.dbs["e1"].Expect("SELECT version FROM waybill.shard_map", "1")
}

func TestAMoverThatWasReplacedWritesNothing(t *testing.T) {
	s := newShop(t, false)
	_, err := move(t.Context(), s.site, at(7), "e2", func(reached string) error {
		if reached != following {
			return nil
		}
		for _, db := range s.dbs {
			db.Exec(fmt.Sprintf("SELECT pg_terminate_backend(pid, 60000) FROM pg_locks WHERE locktype = 'advisory' AND classid = %d"+
				" AND pid IN (SELECT pid FROM pg_stat_activity WHERE datname = current_database())", pg.LockJobOwner))
		}
		return Abort(t.Context(), s.site, at(7))
	})
	requireError(t, err, "another process has taken over")
	s.dbs["e2"].Expect("SELECT count(*) FROM accounts WHERE customer < 100", "0")
}

// It stops with the range closed, and with the map's lock on every shard.
func TestALiveMoverKeepsItsMoveAndAFrozenOneLosesIt(t *testing.T) {
	s := newShop(t, false)
	_, err := move(t.Context(), s.site, at(7), "e2", func(reached string) error {
		if reached != fenced {
			return nil
		}
		_, err := Move(t.Context(), s.site, at(7), "e2")
		requireError(t, err, "another process is moving")
		for _, db := range s.dbs {
			db.SilenceOwners()
		}
		s.move(7, "e2")
		return s.buy(t.Context(), s.router(), 7)
	})
	requireError(t, err, "another process has taken over")
	s.audit()
}

func TestSequencesKeepTheirStride(t *testing.T) {
	s := newShop(t, false)
	s.dbs["e1"].Exec("ALTER TABLE orders ALTER id SET INCREMENT 2 RESTART 900001; INSERT INTO orders VALUES (7)")
	s.dbs["e2"].Exec("ALTER TABLE orders ALTER id SET INCREMENT 2 SET START 2 RESTART")
	s.move(7, "e2")
	s.dbs["e2"].Expect("INSERT INTO orders VALUES (7) RETURNING id", "900004")
	if err := s.dbs["e1"].Try("INSERT INTO visits VALUES (7)"); pg.Code(err) != pg.WrongShard {
		t.Fatal(err)
	}
}
