package link

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/link/health"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/sequence"
	"waybill/internal/site"
	"waybill/internal/task"
)

const accounts = `CREATE TABLE accounts (id serial PRIMARY KEY, balance int NOT NULL, note text);
	INSERT INTO accounts (balance) SELECT i FROM generate_series(1, 200) i;`

func TestOnceCopiesFollowsAndDrops(t *testing.T) {
	p := newPair(t, accounts)
	p.once()
	p.source.Exec("UPDATE accounts SET balance = -balance WHERE id % 3 = 0; DELETE FROM accounts WHERE id < 9; INSERT INTO accounts (balance) VALUES (1)")
	p.once()
	p.target.Expect("SELECT nextval('accounts_id_seq')", "202")
	if s := health.Of(t.Context(), p.spec); s.Recoveries != 0 || s.State != health.Stopped || s.SafeTime == nil {
		t.Errorf("status is %s", asJSON(s))
	}

	dropped, err := Drop(t.Context(), p.spec)
	if err != nil || len(dropped.Left) > 0 {
		t.Fatal(dropped, err)
	}
	for _, db := range []*pgtest.DB{p.source, p.target} {
		db.Expect(`SELECT to_regnamespace('waybill'), (SELECT count(*) FROM pg_publication),
			(SELECT count(*) FROM pg_replication_slots WHERE database = current_database())`, "NULL|0|0")
	}
	pgtest.Equal(t, p.source, p.target)
}

func TestATableTakenOutOfThePublicationIsReconciled(t *testing.T) {
	p := newPair(t, accounts)
	p.once()
	publication := p.source.Value("SELECT pubname FROM pg_publication")
	p.source.Exec("ALTER PUBLICATION " + publication + " DROP TABLE accounts")
	p.source.Exec("UPDATE accounts SET note = 'unsent'")
	p.source.Exec("ALTER PUBLICATION " + publication + " ADD TABLE accounts")
	p.once()
}

func TestDriftIsMendedAndShownUntilVerified(t *testing.T) {
	p := newPair(t, accounts)
	p.once()
	p.target.Exec("DELETE FROM accounts WHERE id = 7")
	p.source.Exec("UPDATE accounts SET balance = 0 WHERE id IN (7, 8)")
	p.once()
	if s := health.Of(t.Context(), p.spec); s.Health != health.Diverged || s.RowsDrifted != 1 {
		t.Fatalf("status is %s", asJSON(s))
	}
	if report, err := verify.Run(t.Context(), p.spec, state.VerifyOptions{}); err != nil || !report.Equal() {
		t.Fatal(report, err)
	}
	if s := health.Of(t.Context(), p.spec); s.Health == health.Diverged {
		t.Fatalf("status is %s", asJSON(s))
	}
}

func TestABlockedLaneShipsWhatCameBeforeAndGoesOnWhenMended(t *testing.T) {
	p := newPair(t, accounts)
	p.once()
	p.target.Exec("ALTER TABLE accounts ADD CONSTRAINT modest CHECK (balance < 1000)")
	for _, change := range []string{"0 WHERE id = 1", "5000 WHERE id = 2", "0 WHERE id = 3"} {
		p.source.Exec("UPDATE accounts SET balance = " + change)
	}
	startNode(t, p.spec)
	s := awaitStatus(t, p.spec, func(s health.Status) bool { return s.State == health.Blocked })
	for _, part := range []string{"public.accounts", "(2)", "modest"} {
		if !strings.Contains(s.Reason, part) {
			t.Errorf("the reason lacks %s: %s", part, s.Reason)
		}
	}
	p.target.Expect("SELECT balance FROM accounts WHERE id <= 3 ORDER BY id", "0\n2\n3")
	p.target.Exec("ALTER TABLE accounts DROP CONSTRAINT modest")
	p.wait()
}

func TestVerifyWithNoNodeTellsUnappliedFromLost(t *testing.T) {
	p := newPair(t, accounts+"CREATE TABLE quiet AS SELECT 1 AS n")
	p.once()
	p.source.Exec("UPDATE accounts SET balance = 0 WHERE id = 1")
	for _, repair := range []bool{false, true} {
		if report, err := verify.Run(t.Context(), p.spec, state.VerifyOptions{Repair: repair}); err == nil || !strings.Contains(err.Error(), "public.accounts") {
			t.Fatal(report, err)
		}
	}
	p.target.Expect("SELECT balance FROM accounts WHERE id = 1", "1")

	p.target.Exec("UPDATE quiet SET n = 2")
	report, err := verify.Run(t.Context(), p.spec, state.VerifyOptions{})
	if err != nil || len(report.Tables) != 1 || report.Tables[0].Table.Name != "quiet" {
		t.Fatal(report, err)
	}
}

func TestVerifyWithNoNodeGivesNoVerdictOnWhatNoStreamCarries(t *testing.T) {
	p := newPair(t, accounts+"CREATE UNLOGGED TABLE scratch (n int)")
	p.once()
	p.source.Exec("INSERT INTO scratch VALUES (1)")
	_, err := verify.Run(t.Context(), p.spec, state.VerifyOptions{})
	failsWith(t, err, "no verdict on public.scratch")
	p.once()
	if report, err := verify.Run(t.Context(), p.spec, state.VerifyOptions{}); err != nil || !report.Equal() {
		t.Fatal(report, err)
	}
}

func TestAnOldEpochCannotCommit(t *testing.T) {
	p := newPair(t, accounts)
	p.once()
	found, err := state.Find(t.Context(), p.spec)
	pgtest.Must(t, err)
	s := source.New(found, 0, source.NewMemory(p.spec, true))
	defer s.Close()
	lanes, err := lane.ClaimAll(t.Context(), s, false)
	pgtest.Must(t, err)
	defer lane.Close(nil, lanes...)
	pgtest.Must(t, lane.Prepare(t.Context(), s, lanes))
	pgtest.Must(t, lanes[0].Store(t.Context()))

	p.target.Exec("UPDATE waybill.cursor SET epoch = epoch + 1")
	if err := lanes[0].Store(t.Context()); !job.Lost(err) {
		t.Fatalf("a stale owner committed: %v", err)
	}
	still := func(ctx context.Context, conn *pgx.Conn, work func(*lane.Lane, *source.Snapshot) error) error {
		export, err := pg.ExportSnapshot(ctx, conn)
		return errors.Join(err, work(lanes[0], &source.Snapshot{Export: export}))
	}
	live := verify.Live{Lane: lanes[0].Handle, AtSyncPoint: still, Sequences: func() []sequence.Position { return nil }}
	if _, err := live.Verify(t.Context(), state.VerifyOptions{}, 1); !job.Lost(err) {
		t.Fatalf("a stale owner verified: %v", err)
	}
	p.target.Expect("SELECT count(*) FROM waybill.verdict", "0")
}

// A commit that waits for a synchronous standby is streamed while snapshots cannot see it.
func TestNoSyncPointWhileAShippedCommitIsInvisible(t *testing.T) {
	t.Parallel()
	server := pgtest.NewServer(t, pgtest.SourceInstall(t), "synchronous_standby_names=absent", "synchronous_commit=local")
	p := pairOf(t, pgtest.NewDB(t, server), pgtest.Target(t), accounts)
	startNode(t, p.spec)
	awaitStatus(t, p.spec, func(s health.Status) bool { return s.Health == health.Healthy })

	committed := make(chan error)
	go func() {
		committed <- p.source.Session().Try("SET synchronous_commit = on; UPDATE accounts SET balance = 0 WHERE id = 1")
	}()
	p.target.Await("SELECT balance FROM accounts WHERE id = 1", "0")
	p.source.Expect("SELECT balance FROM accounts WHERE id = 1", "1")

	verified := make(chan error, 1)
	go func() {
		report, err := verify.Run(patient(t), p.spec, state.VerifyOptions{Repair: true})
		if err == nil && (!report.Equal() || report.Repaired.Rows() > 0) {
			err = errors.New("a false alarm: " + asJSON(report))
		}
		verified <- err
	}()
	// Each attempt at a sync point writes a heartbeat.
	p.target.Await("SELECT count(*) FROM waybill.job_request WHERE kind = 'verify'", "1")
	beats := p.source.Value("SELECT count(*) FROM waybill.heartbeat")
	p.source.Await("SELECT count(*) > "+beats+" + 4 FROM waybill.heartbeat", "t")
	p.source.Exec("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
	pgtest.Must(t, errors.Join(<-committed, <-verified))
	pgtest.Equal(t, p.source, p.target)
}

func TestANodeLeavesADroppedLinkDropped(t *testing.T) {
	p := newPair(t, accounts)
	ctx, cancel := context.WithCancel(patient(t))
	defer cancel()
	ended := make(chan error)
	go func() { ended <- Run(ctx, p.spec) }()
	p.wait()
	_, err := Drop(ctx, p.spec)
	pgtest.Must(t, err)
	if err := <-ended; !errors.Is(err, state.ErrDropped) {
		t.Fatal(err)
	}
	p.source.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "0")
}

func TestANodesJobDoesNotCreateADroppedLinkAnew(t *testing.T) {
	p := newPair(t, "")
	p.spec.Name = "dr"
	defer task.Background(t.Context(), func(ctx context.Context) {
		if err := RunReader(ctx, p.spec, "source"); ctx.Err() == nil {
			t.Errorf("the job ended, so its node would start it again: %v", err)
		}
	})()
	p.wait()
	_, err := Drop(patient(t), p.spec)
	pgtest.Must(t, err)
	p.source.Await("SELECT count(*) FROM pg_locks WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database()) AND "+
		fmt.Sprint("classid = ", pg.LockReaderAlive), "0")
	p.source.Exec(accounts)
	p.once()
	p.source.Exec("UPDATE accounts SET balance = 0")
	p.wait() // the job has taken up the new link
}

func TestAReplacedTargetIsNoDrop(t *testing.T) {
	p := newPair(t, accounts)
	running := task.Go(func() error { return RunReader(patient(t), p.spec, "source") })
	p.wait()
	admin := pgtest.Open(t, p.target.Server, "postgres")
	admin.Exec("DROP DATABASE " + p.target.Name + " WITH (FORCE)")
	admin.Exec("CREATE DATABASE " + p.target.Name + " TEMPLATE template0")
	failsWith(t, running.Wait(), "replaced") // so its node starts the job again
}

func TestANodeThatCannotSeeTheTargetDoesNotTakeAReversalForADrop(t *testing.T) {
	p := newPair(t, accounts)
	away := p.spec
	away.To = site.Plain(pgtest.Open(t, p.target.Server, "away").Endpoint("target"))
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	if _, err := reversalOf(ctx, away, state.Direction{Spec: away}, state.ErrDropped); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("in doubt, it ended with: %v", err)
	}
	if _, err := reversalOf(ctx, p.spec, state.Direction{Spec: p.spec}, state.ErrDropped); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("when it was stopped, it ended with: %v", err)
	}
	if _, err := reversalOf(patient(t), p.spec, state.Direction{Spec: p.spec}, state.ErrDropped); !errors.Is(err, state.ErrDropped) {
		t.Errorf("after a drop, it ended with: %v", err)
	}
}

const waitingForAnAdvisoryLock = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"

func TestALinkArrivesWhileTheLastOneLeaves(t *testing.T) {
	p := newPair(t, "CREATE TABLE item AS SELECT 1 AS id")
	done := make(chan error)

	leaving := p.source.Session()
	leaving.Exec(fmt.Sprintf("SELECT pg_advisory_lock(%d, 0)", pg.LockRegistration))
	go func() { done <- Once(patient(t), p.spec) }()
	p.source.Await(waitingForAnAdvisoryLock, "1")
	leaving.Exec("DELETE FROM waybill.format WHERE component = 'reader';" + state.SourceTables.Drop)
	leaving.Exec("SELECT pg_advisory_unlock_all()")
	pgtest.Must(t, <-done)
	pgtest.Equal(t, p.source, p.target)

	arriving := p.target.Session()
	arriving.Exec(fmt.Sprintf("SELECT pg_advisory_lock(%d, 0)", pg.LockLinks))
	go func() {
		_, err := Drop(patient(t), p.spec)
		done <- err
	}()
	p.target.Await(waitingForAnAdvisoryLock, "1")
	arriving.Exec("INSERT INTO waybill.link SELECT * FROM json_populate_record(NULL::waybill.link, " +
		pg.Literal(asJSON(state.Row{ID: "other", Sources: []state.Peer{}})) + "); SELECT pg_advisory_unlock_all()")
	pgtest.Must(t, <-done)
	p.target.Expect("SELECT id FROM waybill.link", "other")
}

func TestATargetMadeAnewReplacesItsOldSlot(t *testing.T) {
	p := newPair(t, accounts)
	p.once()
	p.target.Exec("DROP SCHEMA waybill CASCADE; DROP TABLE accounts")
	p.once()
	p.source.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "1")

	// The same address on another machine is not the same target.
	p.target.Exec("DROP SCHEMA waybill CASCADE; DROP TABLE accounts")
	p.source.Exec(`UPDATE waybill.reader SET targets = jsonb_set(targets, '{0,cluster}', '"1"')`)
	p.once()
	p.source.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "2")
}

func TestALostRecordFallsBackOnTheGlobalHorizon(t *testing.T) {
	for _, table := range []string{"lane", "cursor"} {
		t.Run(table, func(t *testing.T) {
			p := newPair(t, accounts)
			p.once()
			p.target.Exec("DELETE FROM waybill." + table)
			p.source.Exec("UPDATE accounts SET balance = 0 WHERE id = 1; DELETE FROM accounts WHERE id = 2")
			p.once()
			if s := health.Of(t.Context(), p.spec); s.Recoveries != 1 || s.RowsRecovered != 2 || s.RowsSaved != 0 {
				t.Errorf("status is %s", asJSON(s))
			}
		})
	}
}
