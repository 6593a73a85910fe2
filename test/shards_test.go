package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
	"waybill/test/harness"
)

const (
	shardedSchema = `
CREATE TABLE readings (k1 int, k2 int, v1 int, v2 text, PRIMARY KEY (k1, k2));
ALTER TABLE readings ALTER v2 SET STORAGE EXTERNAL;
CREATE INDEX ON readings (k1, k2 DESC, v1);
CREATE TABLE events (device text, id serial, PRIMARY KEY (device, id));
CREATE INDEX ON events (id DESC, device DESC);
CREATE TABLE units (name text PRIMARY KEY);
INSERT INTO units VALUES ('kelvin')`

	shardedPlacements = `
    ids: keep
    placements:
      readings: {tables: [readings], range: [k1 asc, k2 desc], starts: {%s}}
      devices: {tables: [events], hash: [device]}
`
)

// sharded is a link from two shards to several. Every bound lies inside one value of k1.
type sharded struct {
	*harness.Waybill
	t          *testing.T
	east, west []*pgtest.DB
}

func newSharded(t *testing.T, options string, east, west []*pgtest.DB) *sharded {
	site := func(name string, dbs []*pgtest.DB, starts ...string) string {
		text := "  " + name + ":\n    shards:\n"
		for i, db := range dbs {
			text += fmt.Sprintf("      %.1s%d: %q\n", name, i+1, db.URL())
		}
		return text + fmt.Sprintf(shardedPlacements, strings.Join(starts[:len(dbs)], ", "))
	}
	for _, db := range east {
		db.Exec(shardedSchema)
	}
	file := "sites:\n" + site("east", east, "e1: min", "e2: [100, 50]") + site("west", west, "w1: min", "w2: [99, 30]", "w3: [100, 20]") +
		"links:\n  dr: {from: east, to: west, " + options + "}\n"
	return &sharded{Waybill: harness.Config(t, file), t: t, east: east, west: west}
}

// fill gives each source shard its own part of a grid of readings.
func (s *sharded) fill() {
	const grid = "INSERT INTO readings SELECT k1, k2, 0, '' FROM generate_series(98, 101) k1, generate_series(1, 80) k2 WHERE "
	s.east[0].Exec(grid + "(k1, -k2) < (100, -50)")
	s.east[1].Exec(grid + "(k1, -k2) >= (100, -50)")
}

func gather(dbs []*pgtest.DB, sql string) (rows []string) {
	for _, db := range dbs {
		rows = append(rows, db.Query(sql)...)
	}
	return rows
}

// equal requires the same rows on both sites, in the heaps and by index-only scans.
func (s *sharded) equal() {
	s.t.Helper()
	const indexOnly = "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; "
	for _, sql := range []string{"TABLE readings", "TABLE events"} {
		pgtest.SameLines(s.t, gather(s.east, sql), gather(s.west, sql))
	}
	for _, sql := range []string{"SELECT k1, k2, v1 FROM readings ORDER BY k1, k2 DESC, v1", "SELECT id, device FROM events ORDER BY id DESC, device DESC"} {
		pgtest.SameLines(s.t, gather(s.east, indexOnly+sql), gather(s.west, indexOnly+sql))
		requireText(s.t, s.west[0].Value(indexOnly+"EXPLAIN "+sql), "Index Only Scan")
	}
	for _, db := range s.west {
		db.Expect("TABLE units", s.east[0].Value("TABLE units"))
	}
}

func (s *sharded) wait() {
	s.t.Helper()
	s.Must("wait")
	s.equal()
}

func dbs(t *testing.T, n int, create func(testing.TB) *pgtest.DB) (list []*pgtest.DB) {
	for range n {
		list = append(list, create(t))
	}
	return list
}

func TestTwoShardsToThree(t *testing.T) {
	t.Parallel()
	s := newSharded(t, "consistency: shard", dbs(t, 2, pgtest.Source), dbs(t, 3, pgtest.Source))
	e1, e2, w1, w2, w3 := s.east[0], s.east[1], s.west[0], s.west[1], s.west[2]
	s.fill()
	e2.Exec("INSERT INTO readings VALUES (100, 99)")
	requireText(t, s.Expect(1, "check").Output(), "wrong shard", "(100,99)")
	e2.Exec("DELETE FROM readings WHERE k2 = 99")
	node := s.Start("sync")
	s.Must("wait")

	t.Log("transactions that span target shards, and a row that changes shard with a value that is not sent")
	for i, db := range s.east {
		db.Exec(fmt.Sprintf(`UPDATE readings SET v1 = k1 * k2; DELETE FROM readings WHERE k2 %% 7 = 0; INSERT INTO events
			SELECT d, nextval('events_id_seq') FROM generate_series(1, 60) n, concat('device ', n) d WHERE waybill.shard_for('devices', jsonb_build_array(d)) = 'e%d'`, i+1))
	}
	e1.Exec("UPDATE readings SET v2 = repeat('toast', 2000) WHERE (k1, k2) = (98, 1); INSERT INTO units VALUES ('pascal')")
	e1.Exec("UPDATE readings SET k1 = 100, k2 = 90 WHERE (k1, k2) = (98, 1)")
	s.wait()
	const ends = "SELECT min(ARRAY[k1, -k2]), max(ARRAY[k1, -k2]) FROM readings"
	pgtest.SameLines(t, []string{"{98,-80}|{99,-31}", "{99,-30}|{100,-22}", "{100,-20}|{101,-1}"}, gather(s.west, ends))
	for _, db := range s.west {
		db.Expect("SELECT count(*) > 0, (SELECT last_value FROM events_id_seq) >= max(id) FROM events", "t|t")
	}

	t.Log("DDL from both source shards, and a TRUNCATE from one")
	for _, db := range s.east {
		db.Exec("ALTER TABLE readings ADD v3 int DEFAULT 3, DROP v2; UPDATE readings SET v3 = k2 WHERE k1 = 100")
	}
	e2.Exec("TRUNCATE events")
	s.wait()

	t.Log("a fault that judges by the key's last part alone loses rows, and the lag does not show it")
	for _, db := range []*pgtest.DB{w2, w3} {
		db.Exec(`CREATE SCHEMA fault; CREATE FUNCTION fault.lose() RETURNS trigger LANGUAGE plpgsql AS
				$$ BEGIN DELETE FROM public.readings WHERE (k1, k2) = (NEW.k1, NEW.k2); RETURN NULL; END $$;
			CREATE TRIGGER waybill_fault AFTER INSERT ON readings FOR EACH ROW WHEN (NEW.k2 > 30) EXECUTE FUNCTION fault.lose();
			ALTER TABLE readings ENABLE ALWAYS TRIGGER waybill_fault`)
	}
	e1.Exec("INSERT INTO readings VALUES (98, 81), (100, 81)")
	e2.Exec("INSERT INTO readings VALUES (101, 81)")
	s.Must("wait")
	for _, db := range []*pgtest.DB{w2, w3} {
		db.Exec("DROP SCHEMA fault CASCADE")
	}
	w1.Exec("INSERT INTO readings VALUES (101, 5)") // and this one is now on two shards
	requireText(t, s.Expect(1, "verify", "--json").Stdout, `"key":["100","81"]`, `"key":["101","81"]`, `"key":["101","5"]`, "misplaced")
	applied := s.AwaitStatus(func(status health.Status) bool {
		return status.Health == health.Diverged && status.LagSeconds != nil && *status.LagSeconds < 2
	}).RowsApplied
	const untouched = "SELECT xmin FROM readings WHERE (k1, k2) = (101, 1)"
	before := w3.Value(untouched)
	s.Must("verify", "--repair")
	s.equal()
	w3.Expect(untouched, before)
	if status := s.Status(); status.Health == health.Diverged || status.RowsApplied != applied || status.Recoveries != 0 {
		t.Fatalf("%+v", status)
	}

	t.Log("a row on the wrong shard of the source")
	e1.Exec("SET LOCAL session_replication_role = replica; INSERT INTO readings VALUES (500, 1)")
	requireText(t, s.Expect(1, "verify", "--rows-only").Stdout, "wrong shard of the source")
	e1.Exec("SET LOCAL session_replication_role = replica; DELETE FROM readings WHERE k1 = 500")

	t.Log("a move that is killed, and run again")
	s.Must("range", "split", "east", "readings", "--at", "[99, 40]")
	writer := e1.Session()
	writer.Exec("BEGIN; UPDATE readings SET v1 = -1 WHERE k1 = 100")
	move := []string{"range", "move", "east", "readings", "--at", "[100, 60]", "--to", "e2"}
	mover := s.Start(move...)
	e1.Await("SELECT document::text ~ 'copying' FROM waybill.shard_map", "t")
	mover.Kill()
	writer.Exec("COMMIT")
	requireText(t, s.Must("range", "list", "east").Stdout, "[99, 40]", "e1 -> e2, copying")
	s.Must("range", "abort", "east")
	requireText(t, s.Must(move...).Stdout, "Moved range [99, 40] .. [100, 50] of readings from e1 to e2")
	e2.Exec("UPDATE readings SET v1 = v1 - 1")
	s.wait()

	requireText(t, s.Expect(1, "range", "verify", "east").Stdout, "public.units")
	e2.Exec("INSERT INTO units VALUES ('pascal')")
	s.Must("range", "verify", "east")
	const shardMap = "SELECT document::text FROM waybill.shard_map"
	planned := w1.Value(shardMap)
	requireText(t, s.Must("range", "rebalance", "west", "--dry-run").Stdout, "readings")
	w1.Expect(shardMap, planned)
	requireText(t, s.Must("range", "plan", "east", "--root", "public.events.device").Stdout, "hash: [device]")

	t.Log("a lost slot")
	node.Stop()
	e2.Await("SELECT count(pg_drop_replication_slot(slot_name)) FROM pg_replication_slots WHERE database = current_database() AND NOT temporary", "1")
	e2.Exec("DELETE FROM readings WHERE k2 = 10; UPDATE readings SET v1 = 1 WHERE k2 = 33")
	s.Must("sync", "--once")
	s.equal()
	s.Must("verify", "--rows-only")

	t.Log("a switchover, after which three shards feed two")
	s.Must("range", "move", "west", "readings", "--at", "[100, 20]", "--to", "w2")
	s.Must("sync", "--once")
	s.Must("switchover")
	if status := s.Status(); status.SafeTime == nil {
		t.Fatalf("%+v", status)
	}
	for _, db := range s.west {
		db.Exec("UPDATE readings SET v1 = 2 WHERE k2 % 5 = 0")
	}
	s.Must("sync", "--once")
	s.equal()
	if status := s.Status(); status.Recoveries != 0 {
		t.Fatalf("%+v", status)
	}

	t.Log("a failover, which gives up what was not shipped")
	w2.Exec("UPDATE readings SET v1 = 999")
	s.Must("failover")
	e2.Exec("UPDATE readings SET v1 = 3 WHERE k2 = 3")
	s.Must("sync", "--once")
	s.equal()
	requireText(t, harness.Saved(t, s.Waybill), `"999"`)
}

func TestIntentsAndOutages(t *testing.T) {
	t.Parallel()
	install := pgtest.SourceInstall(t)
	own := func(t testing.TB) *pgtest.DB { return pgtest.NewDB(t, pgtest.NewServer(t, install)) }
	s := newSharded(t, "consistency: shard", dbs(t, 2, own), []*pgtest.DB{pgtest.Target(t), own(t)})
	e1, e2, w1, w2 := s.east[0], s.east[1], s.west[0], s.west[1]
	s.Start("sync")
	s.Must("wait")

	// Each intent is large enough to be streamed before its commit. All go to w2.
	const streamed = "SELECT sum(stream_count) FROM pg_stat_replication_slots"
	intent := func(shard, txn *pgtest.DB, n, k2 int) {
		before := shard.Value(streamed)
		txn.Exec(fmt.Sprintf("INSERT INTO readings SELECT 100, %d * (%d * 10000 + i), %[2]d, repeat('x', 1500) FROM generate_series(1, 3000) i", k2, n))
		shard.Await("SELECT ("+streamed+") > "+before, "t")
	}
	const arrived = "SELECT string_agg(v1 || ':' || n, ' ' ORDER BY v1) FROM (SELECT v1, count(*) n FROM readings GROUP BY v1) c"
	for _, c := range []struct{ end, want string }{{"ROLLBACK", "1:3000 2:3000"}, {"COMMIT", "1:3000 2:3000 3:3000 4:3000"}} {
		t1, t2 := beginWithOneID(e1.Session(), e2.Session())
		intent(e1, t1, 1, 1)
		intent(e1, t1, 2, 1)
		intent(e2, t2, 3, -1)
		t1.Exec("COMMIT")
		s.Must("wait")
		w2.Expect(arrived, "1:3000 2:3000")
		intent(e2, t2, 4, -1)
		t2.Exec(c.end)
		s.Must("wait")
		w2.Expect(arrived, c.want)
		gather(s.east, "TRUNCATE readings")
	}

	t.Log("with one target shard down the other stays current, and it catches up alone")
	pgtest.Must(t, w2.Server.Crash())
	s.fill()
	w1.Await("SELECT count(*) FROM readings", "130")
	pgtest.Must(t, w2.Server.Start(t.Context()))
	s.wait()

	t.Log("with one source shard down the lag is the other's, and health and safe time tell the truth")
	pgtest.Must(t, e2.Server.Stop())
	status := s.AwaitStatus(func(status health.Status) bool {
		return status.LagSeconds != nil && *status.LagSeconds < 2 && status.Lanes[0].LastShipTime.Sub(*status.SafeTime).Seconds() > 2
	})
	if available := slices.IndexFunc(status.Lanes, func(l health.Lane) bool { return !l.Available }); status.Health != health.Unavailable || available != 2 {
		t.Fatalf("%+v", status)
	}
	pgtest.Must(t, e2.Server.Start(t.Context()))
	e2.Exec("UPDATE readings SET v1 = 5")
	s.wait()
}

// beginWithOneID opens a transaction on each of two servers, both with the same id.
func beginWithOneID(a, b *pgtest.DB) (_, _ *pgtest.DB) {
	const begin = "ROLLBACK; BEGIN; SELECT lpad(pg_current_xact_id()::text, 20)"
	for x, y := a.Value(begin), b.Value(begin); x != y; {
		if x < y {
			x = a.Value(begin)
		} else {
			y = b.Value(begin)
		}
	}
	return a, b
}

func TestAtomicSettlesWhatACrashLeftInDoubt(t *testing.T) {
	s := newSharded(t, "consistency: atomic", dbs(t, 2, pgtest.Source), dbs(t, 3, pgtest.Target))
	w1, w2 := s.west[0], s.west[1]
	s.fill()
	s.Must("sync", "--once")
	const prepared = "SELECT count(*) FROM pg_prepared_xacts WHERE database = current_database()"
	// The first shard's commit is the decision. This stops it there, once the second is prepared.
	w1.Exec(`CREATE SCHEMA fault; CREATE FUNCTION fault.stall() RETURNS trigger LANGUAGE plpgsql AS
			$$ BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN NULL; END $$;
		CREATE CONSTRAINT TRIGGER waybill_fault AFTER UPDATE ON readings INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fault.stall();
		ALTER TABLE readings ENABLE ALWAYS TRIGGER waybill_fault`)
	const stalled = "FROM pg_locks WHERE locktype = 'advisory' AND objid = 7 AND NOT granted"
	for round, decided := range []bool{false, true} {
		w1.Exec("SELECT pg_advisory_lock(7)")
		// A row that is inserted twice, or an update that finds none, would show a transaction applied twice or in part.
		s.east[0].Exec(fmt.Sprintf("UPDATE readings SET v1 = v1 + 1; INSERT INTO readings VALUES (98, 9%d, 0), (100, 9%[1]d, 0)", round))
		node := s.Start("sync")
		w1.Await("SELECT count(*) "+stalled, "1")
		w2.Expect(prepared, "1")
		node.Kill()
		if !decided {
			w1.Exec("SELECT pg_terminate_backend(pid, 60000) " + stalled)
		}
		w1.Exec("SELECT pg_advisory_unlock(7)")
		w1.Await(fmt.Sprintf("SELECT count(*) > 0 FROM readings WHERE k2 = 9%d", round), fmt.Sprintf("%.1s", fmt.Sprint(decided)))
		s.east[1].Exec("UPDATE readings SET v1 = v1 + 1")
		s.Must("sync", "--once")
		s.equal()
		pgtest.SameLines(t, []string{"0", "0", "0"}, gather(s.west, prepared))
	}
	if status := s.Status(); status.Recoveries+status.RowsDrifted > 0 {
		t.Fatalf("%+v", status)
	}
}

func TestARuleHoldsAcrossShards(t *testing.T) {
	t.Parallel()
	s := newSharded(t, `rules: {public.readings: {where: "v1 % 2 = 0", omit: [v2]}}`, dbs(t, 2, pgtest.Source), dbs(t, 3, pgtest.Target))
	agree := func() {
		t.Helper()
		s.Must("sync", "--once")
		pgtest.SameLines(t, gather(s.east, "SELECT k1, k2, v1 FROM readings WHERE v1 % 2 = 0"), gather(s.west, "TABLE readings"))
	}
	s.fill()
	gather(s.east, "UPDATE readings SET v1 = k2")
	agree()
	gather(s.east, "UPDATE readings SET v1 = v1 + 1 WHERE k2 % 3 = 0")
	s.east[0].Exec("UPDATE readings SET k1 = 100, k2 = k2 + 90, v1 = k2 / 2 WHERE k1 = 98 AND k2 < 9") // to another target shard
	agree()
	s.Must("range", "split", "east", "readings", "--at", "[99, 40]")
	s.Must("range", "move", "east", "readings", "--at", "[100, 60]", "--to", "e2")
	gather(s.east, "UPDATE readings SET v1 = v1 + 1 WHERE k2 % 5 = 0")
	agree()
	s.Must("verify")
}

func TestEachShardRemembersItsOwnDetachedPartitions(t *testing.T) {
	t.Parallel()
	east, west := dbs(t, 2, pgtest.Source), pgtest.Target(t)
	gather(east, `CREATE TABLE visits (day int, tenant int, PRIMARY KEY (day, tenant)) PARTITION BY LIST (day);
		CREATE TABLE monday PARTITION OF visits FOR VALUES IN (1)`)
	w := harness.Config(t, fmt.Sprintf(`
sites:
  east: {shards: {e1: %q, e2: %q}}
  west: %q
links:
  dr: {from: east, to: west, rules: {public.visits: {where: "tenant = 2"}}}`, east[0].URL(), east[1].URL(), west.URL()))
	w.Must("sync", "--once")
	gather(east, "ALTER TABLE visits DETACH PARTITION monday; ALTER TABLE monday RENAME TO attic; INSERT INTO attic VALUES (1, 1), (1, 2)")
	for range 2 {
		w.Must("sync", "--once")
		west.Expect("TABLE attic", "1|2")
	}
	w.Must("verify")
}
