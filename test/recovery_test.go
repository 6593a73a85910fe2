package test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"waybill/internal/link/health"
	"waybill/internal/localpg"
	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

const (
	// The table is too large to be compared whole, so a recovery has to use its horizon.
	stock = `CREATE TABLE stock (id int PRIMARY KEY, n int, note text);
		INSERT INTO stock SELECT i, 0, repeat('x', 60) FROM generate_series(1, 6000) i;`

	stockChanges = `UPDATE stock SET n = n + 1 WHERE id <= 30; DELETE FROM stock WHERE id BETWEEN 101 AND 120;
		INSERT INTO stock SELECT generate_series(7001, 7010);`
	stockChangedRows = 60

	ownSlots = " FROM pg_replication_slots WHERE database = current_database() AND NOT temporary"
)

// shipped is a link that has copied stock, and then shipped a transaction of the application's.
type shipped struct {
	*harness.Waybill
	t              *testing.T
	source, target *pgtest.DB
}

func ship(t *testing.T, source *pgtest.DB, from string) shipped {
	target := pgtest.Target(t)
	s := shipped{harness.Link(t, from, target.URL()), t, source, target}
	source.Exec(stock)
	s.Must("sync", "--once")
	source.Exec("UPDATE stock SET note = 'shipped' WHERE id = 6000")
	s.Must("sync", "--once")
	return s
}

func ownSource(t *testing.T, install localpg.Install, settings ...string) *pgtest.DB {
	return pgtest.Open(t, pgtest.NewServer(t, install, settings...), "postgres")
}

// expectRecovered syncs, and checks how many recoveries and rows that took in all. It never takes a new copy.
func (s shipped) expectRecovered(recoveries, rows int64) {
	s.t.Helper()
	const untouched = "SELECT xmin, ctid FROM stock WHERE id = 3000"
	before := s.target.Value(untouched)
	s.Must("sync", "--once")
	pgtest.Equal(s.t, s.source, s.target)
	s.target.Expect(untouched, before)
	if status := s.Status(); status.Recoveries != recoveries || status.RowsRecovered != rows || status.RecoveriesPending != 0 {
		s.t.Fatalf("want %d recoveries of %d rows, got %+v", recoveries, rows, status)
	}
}

// expectStreaming checks that the stream is trusted from here on.
func (s shipped) expectStreaming() {
	s.t.Helper()
	before := s.Status()
	s.source.Exec("UPDATE stock SET n = n + 1 WHERE id = 6000")
	s.expectRecovered(before.Recoveries, before.RowsRecovered)
}

func awaitIdleSlot(db *pgtest.DB) { db.Await("SELECT count(*)"+ownSlots+" AND active", "0") }

func dropSlot(db *pgtest.DB) {
	awaitIdleSlot(db)
	db.Exec("SELECT pg_drop_replication_slot(slot_name)" + ownSlots)
}

func TestAStreamWithAGapIsRecoveredFromTheHorizon(t *testing.T) {
	t.Parallel()
	source := ownSource(t, pgtest.SourceInstall(t)) // another test's open transaction would hold up a new slot
	s := ship(t, source, source.URL())
	slot := source.Value("SELECT slot_name" + ownSlots)
	for round, loss := range []string{
		"SELECT pg_drop_replication_slot('$slot')",
		"SELECT pg_drop_replication_slot('$slot'); SELECT pg_create_logical_replication_slot('$slot', 'pgoutput')",
		"SELECT pg_replication_slot_advance('$slot', pg_current_wal_lsn())",
		"DROP PUBLICATION " + source.Value("SELECT pubname FROM pg_publication"),
	} {
		t.Log(loss)
		source.Exec(fmt.Sprintf("UPDATE stock SET n = n + 1 WHERE id <= 8; DELETE FROM stock WHERE id = 100 + %d; INSERT INTO stock VALUES (9000 + %[1]d)", round))
		awaitIdleSlot(source)
		source.Exec(strings.ReplaceAll(loss, "$slot", slot))
		s.expectRecovered(int64(round+1), int64(round+1)*10)
		s.expectStreaming()
	}
	if saved := harness.Saved(t, s.Waybill); saved != "" {
		t.Fatalf("the history did not fork, yet rows were saved:\n%s", saved)
	}
}

func TestARestartedSourceIsTrusted(t *testing.T) {
	t.Parallel()
	source := ownSource(t, pgtest.SourceInstall(t))
	s := ship(t, source, source.URL())
	source.Exec(stockChanges)
	pgtest.Must(t, source.Server.Crash())

	// With no evidence to read, nothing is decided and nothing is written.
	before := s.target.Contents()
	node := s.Start("sync")
	awaitHealth(s.Waybill, health.Unavailable)
	node.Stop()
	pgtest.SameLines(t, before, s.target.Contents())

	pgtest.Must(t, source.Server.Start(t.Context()))
	s.expectRecovered(0, 0)
}

func TestRecoveryFollowsSchemaChangesInTheGapAndIsVerified(t *testing.T) {
	t.Parallel()
	source := ownSource(t, pgtest.SourceInstall(t))
	source.Exec(`CREATE TYPE mood AS ENUM ('sad'); CREATE TABLE a (id int PRIMARY KEY, m mood, v int); CREATE TABLE b (LIKE a INCLUDING ALL);
		CREATE TABLE c (LIKE a INCLUDING ALL); CREATE TABLE doomed (id int); CREATE TABLE loose AS SELECT 1 v FROM generate_series(1, 3);
		INSERT INTO a SELECT i, 'sad', 1 FROM generate_series(1, 9000) i; INSERT INTO b SELECT id, m, 2 FROM a; INSERT INTO c SELECT id, m, 3 FROM a`)
	s := ship(t, source, source.URL())
	dropSlot(source)
	// Each of these changes what rows hold, and leaves their xmin as it was.
	source.Exec(`ALTER TABLE a RENAME TO swap; ALTER TABLE b RENAME TO a; ALTER TABLE swap RENAME TO b;
		ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'; ALTER TABLE c DROP v, ADD v int; ALTER TABLE stock ADD seen timestamptz DEFAULT now();
		CREATE TABLE fresh AS SELECT 1 id; DROP TABLE doomed; DELETE FROM loose WHERE ctid = '(0,1)'`)

	restarted := time.Now()
	s.Start("sync")
	status := s.AwaitStatus(func(s health.Status) bool { return s.Recoveries == 1 && s.Health == health.Healthy })
	if status.VerifiedAt.Before(restarted) {
		t.Fatalf("healthy on a verification from before the recovery: %+v", status)
	}
	pgtest.Equal(t, source, s.target)
}

func TestResyncSinceATime(t *testing.T) {
	t.Parallel()
	source := ownSource(t, pgtest.SourceInstall(t))
	s := ship(t, source, source.URL())
	since := time.Now().UTC().Format(time.RFC3339Nano)
	source.Exec(stockChanges)
	s.Must("sync", "--once")
	s.target.Exec("UPDATE stock SET n = -1 WHERE id IN (1, 4000)")
	s.Must("resync", "--since", since)
	s.target.Expect("SELECT id FROM stock WHERE n = -1", "4000")
	s.Must("resync", "--table", "stock")
	pgtest.Equal(t, source, s.target)
}

func TestRecoveryAcrossWraparound(t *testing.T) {
	t.Parallel()
	source := ownSource(t, pgtest.SourceInstall(t), "autovacuum=off")
	pgtest.JumpToXID(t, source, 1<<32-200)
	s := ship(t, source, source.URL())
	source.Expect("SELECT pg_current_xact_id() < '4294967296'", "t")
	dropSlot(source)
	for id := 1; id <= 200; id++ {
		source.Exec(fmt.Sprintf("UPDATE stock SET n = 1 WHERE id = %d", id))
	}
	source.Expect("SELECT pg_current_xact_id() > '4294967296'", "t")
	s.expectRecovered(1, 200)
	s.expectStreaming()
}

func TestARecoveryThatIsKilledInEachPhaseGoesOn(t *testing.T) {
	t.Parallel()
	source := ownSource(t, pgtest.SourceInstall(t))
	source.Exec("CREATE TABLE other (id int PRIMARY KEY, n int); INSERT INTO other VALUES (1, 0)")
	s := ship(t, source, source.URL())
	dropSlot(source)
	source.Exec(stockChanges + "ALTER TABLE other ADD later int; UPDATE other SET n = 1")
	shipTime := *s.Status().Lanes[0].LastShipTime

	// Each lock on the target holds the recovery in one phase.
	hold := func(lock string) *pgtest.DB {
		holder := s.target.Session()
		holder.Exec("BEGIN; " + lock)
		return holder
	}
	awaitHeld := func(holder *pgtest.DB) {
		s.target.Await("SELECT count(*) > 0 FROM pg_stat_activity WHERE "+holder.Value("SELECT pg_backend_pid()")+" = ANY (pg_blocking_pids(pid))", "t")
	}
	kill := func(node *harness.Process, holder *pgtest.DB) {
		awaitHeld(holder)
		status := s.AwaitState(health.Recovering)
		if status.RecoveriesPending != 1 || !status.Lanes[0].LastShipTime.Equal(shipTime) {
			t.Fatalf("during a recovery from %s: %+v", shipTime, status)
		}
		node.Kill()
		holder.Exec("ROLLBACK")
		source.Exec("UPDATE stock SET n = n + 1 WHERE id <= 30")
	}
	const rowLock = "SELECT FROM stock WHERE id = 1 FOR UPDATE"
	for _, lock := range []string{"LOCK other IN ACCESS SHARE MODE", "LOCK stock", rowLock} { // the schema, the search, the writes
		holder := hold(lock)
		kill(s.Start("sync"), holder)
	}
	writes := hold(rowLock)
	node := s.Start("sync")
	awaitHeld(writes)
	cursor := hold("SELECT FROM waybill.cursor FOR UPDATE")
	writes.Exec("ROLLBACK")
	kill(node, cursor)
	s.target.Expect("SELECT count(*) FROM stock WHERE id > 7000", "10")

	s.Must("sync", "--once")
	pgtest.Equal(t, source, s.target)
	s.expectStreaming()
}

func proxyTo(t *testing.T, db *pgtest.DB) *proxy.Proxy {
	p, err := proxy.New(db.Server.Port)
	pgtest.Must(t, err)
	t.Cleanup(p.Close)
	return p
}

func TestASourceThatGoesAwayIsUnavailableUntilItReturns(t *testing.T) {
	t.Parallel()
	source := ownSource(t, pgtest.SourceInstall(t))
	path := proxyTo(t, source)
	s := ship(t, source, path.Via(source.URL()))
	s.Start("sync")
	awaitHealth(s.Waybill, health.Healthy)

	path.Cut()
	status := awaitHealth(s.Waybill, health.Unavailable)
	if lane := status.Lanes[0]; lane.Available || lane.InQueue != 0 || status.SafeTime == nil || status.LagSeconds != nil && *status.LagSeconds > 0 {
		t.Fatalf("with the source away: %+v", status)
	}
	source.Exec(stockChanges)
	path.Mend()
	s.Must("wait")
	pgtest.Equal(t, source, s.target)
	if status = awaitHealth(s.Waybill, health.Healthy); status.RowsRecovered != 0 {
		t.Fatalf("the WAL was still there, yet: %+v", status)
	}
}

// fillWAL moves the log on by 16 MiB for each segment, at little cost.
func fillWAL(db *pgtest.DB, segments int) {
	for range segments {
		db.Exec("SELECT pg_current_xact_id()")
		db.Exec("SELECT pg_switch_wal()")
	}
}

const retainsLittle = "SELECT coalesce(max(pg_current_wal_lsn() - restart_lsn), 0) <= 48 * 2^20 FROM pg_replication_slots"

func TestRetainedWALStaysWithinItsBudget(t *testing.T) {
	t.Parallel()
	source, target := ownSource(t, pgtest.SourceInstall(t)), pgtest.Target(t)
	source.Exec(stock)
	path := proxyTo(t, target)
	w := linkFile(t, source.URL(), path.Via(target.URL()), "max_retained_wal: 48MiB")
	requireText(t, w.Must("sync", "--once").Stderr, "max_slot_wal_keep_size")
	w.Start("sync")
	w.AwaitState(health.Streaming)

	path.Cut()
	source.Exec(stockChanges)
	for range 2 { // a slot that was made again would retain the second helping
		fillWAL(source, 4)
		source.Await(retainsLittle, "t")
	}
	path.Mend()
	w.Must("wait")
	pgtest.Equal(t, source, target)
	if status := awaitHealth(w, health.Healthy); status.Recoveries != 1 || status.RowsRecovered != stockChangedRows {
		t.Fatalf("after the target's return: %+v", status)
	}
}

func TestAnIdleDatabaseInABusyClusterRetainsNothing(t *testing.T) {
	t.Parallel()
	busy := ownSource(t, pgtest.SourceInstall(t))
	idle := pgtest.NewDB(t, busy.Server)
	s := ship(t, idle, idle.URL())
	s.Start("sync")
	s.AwaitState(health.Streaming)
	fillWAL(busy, 4)
	busy.Await("CHECKPOINT; "+retainsLittle, "t") // a slot lets go only at the records that a checkpoint writes
	if status := s.Status(); status.Recoveries != 0 {
		t.Fatalf("the slot was given up: %+v", status)
	}
}

func TestAQueueThatOverflowsCatchesUpFromWAL(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(stock)
	w := linkFile(t, source.URL(), target.URL(), "queue_limit: 1MiB")
	w.Must("sync", "--once")
	w.Start("sync")
	awaitHealth(w, health.Healthy)

	holder := target.Session()
	holder.Exec("BEGIN; LOCK stock")
	const rounds, rows = 40, 500 // 20 MB of changes
	for round := range rounds {
		source.Exec(fmt.Sprintf("UPDATE stock SET n = %d, note = '%s' WHERE id <= %d", round, strings.Repeat("y", 1000), rows))
	}
	if queued := w.AwaitStatus(func(s health.Status) bool { return s.LagSeconds != nil && *s.LagSeconds > 3 }).Lanes[0].InQueue; queued > rounds*rows/4 {
		t.Fatalf("%d changes are queued", queued)
	}
	holder.Exec("COMMIT")
	w.Must("wait")
	pgtest.Equal(t, source, target)
	if status := w.Status(); status.RowsRecovered != 0 {
		t.Fatalf("the WAL was still there, yet: %+v", status)
	}
}
