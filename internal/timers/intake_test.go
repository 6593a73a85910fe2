package timers

import (
	"fmt"
	"os"
	"testing"
	"time"

	"waybill/internal/job"
	"waybill/internal/pgtest"
)

// sendCrossed sends "first" and then "second" with one key and due time, and commits them in the other order.
func (f *topic) sendCrossed() {
	const send = `SELECT waybill.send('t', '"%s"', '2020-01-01', 'k')`
	slow := f.db.Session()
	slow.Exec("BEGIN;" + fmt.Sprintf(send, "first"))
	f.db.Exec(fmt.Sprintf(send, "second"))
	slow.Exec("COMMIT")
}

func TestOneKeyAndTimeComeInCommitOrder(t *testing.T) {
	f := newTopic(t).setup()
	f.sendCrossed()
	f.db.Exec("SELECT waybill.send('t', to_jsonb(n), '2020-01-01', 'k') FROM generate_series(1, 300) n")
	f.start()
	f.expectInOrder(append([]string{"second", "first"}, numbers(1, 300)...)...)
}

func TestAfterALostSlotTheyComeInIDOrderAndOnce(t *testing.T) {
	t.Parallel()
	f := newTopic(t, ownServer(t)).setup()
	// An open sender keeps these rows in the outbox after they are in a ledger.
	open := f.db.Session()
	open.Exec("BEGIN;" + sendSQL(0, 0, "1 h"))
	f.send(1, 50, "1 h")
	stop := f.start()
	f.await("intake", func(s Status, main SubscriptionStatus) bool { return main.DelayedMessages == 50 && s.OutboxRows == 50 })
	stop()
	f.dropSlot()
	f.sendCrossed()

	// The open sender also holds up the new slot, but not the messages.
	f.start()
	f.awaitPayloads(f.inbox, 2)
	open.Exec("COMMIT")
	f.awaitHeld(51)
	if got := fmt.Sprint(f.inbox.payloads()); got != "[first second]" {
		t.Errorf("came as %s", got)
	}
	f.db.Await("SELECT active FROM pg_stat_replication r JOIN pg_replication_slots ON active_pid = r.pid", "t")
	f.sendCrossed()
	f.awaitHeld(51)
	if got := fmt.Sprint(f.inbox.payloads()); got != "[first second second first]" {
		t.Errorf("with the new slot, came as %s", got)
	}
}

func TestAStreamThatWaitsForAnAbsentStandbyIsGivenUp(t *testing.T) {
	t.Parallel()
	server := pgtest.NewServer(t, pgtest.TargetInstall(t))
	f := newTopic(t, pgtest.Open(t, server, "postgres")).setup()
	f.start()
	f.send(1, 1, "0")
	f.expect("1")
	if server.Install.Major >= 17 {
		f.db.Exec("SELECT pg_create_physical_replication_slot('absent', true)")
		f.db.Exec("ALTER SYSTEM SET synchronized_standby_slots = absent")
		f.db.Exec("SELECT pg_reload_conf()")
	}
	f.send(2, 3, "0")
	f.expect(numbers(1, 3)...)
}

func TestRowsThatTheStreamMissesAreFound(t *testing.T) {
	for name, damage := range map[string]string{
		"slot moved on":       "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM pg_replication_slots WHERE database = current_database()",
		"publication dropped": "DROP PUBLICATION waybill_topic_1",
	} {
		t.Run(name, func(t *testing.T) {
			f := newTopic(t).setup()
			f.send(1, 10, "0")
			f.db.Exec(damage)
			f.send(11, 20, "0")
			f.start()
			f.expect(numbers(1, 20)...)
		})
	}
}

func TestTheOutboxIsEmptiedWithoutDeadRowsOrLostSends(t *testing.T) {
	t.Parallel()
	f := newTopic(t, ownServer(t)).setup()
	f.start()
	open := f.db.Session()
	open.Exec("BEGIN ISOLATION LEVEL REPEATABLE READ;" + sendSQL(0, 0, "0"))
	n := 0
	pgtest.Eventually(t, func() error {
		n++
		f.send(n, n, "0")
		if f.db.Value("SELECT count(*) > 1 FROM pg_class WHERE relname ~ '^outbox_1_' AND relfilenode <> oid") != "t" {
			return fmt.Errorf("two leaves have yet to be truncated")
		}
		return nil
	})
	open.Exec(sendSQL(n+1, n+1, "0") + "COMMIT")
	f.expect(numbers(0, n+1)...)
	f.db.Expect("SELECT sum(pg_relation_size(relid)), sum(n_tup_del + n_tup_upd) FROM pg_stat_user_tables WHERE relname ~ '^outbox_'", "0|0")
	f.db.Await("SELECT convert_from(positions, 'UTF8')::jsonb #> '{positions,0,taken}' FROM waybill.topic_state", "{}")
}

func TestALeafThatGainedARowIsNotTruncated(t *testing.T) {
	f := newTopic(t).setup()
	in := &intake{conn: f.db.Connect(), o: outbox{number: 1}, swept: rowSet{}}
	f.send(1, 2, "0")
	seen, err := in.readLeaf(t.Context(), 0)
	pgtest.Must(t, err)
	f.send(3, 3, "0")
	pgtest.Must(t, in.truncate(t.Context(), seen))
	f.db.Expect("SELECT count(*) FROM waybill.outbox", "3")
}

func TestALargeTransactionSpansLedgersAndARestart(t *testing.T) {
	f := newTopic(t).setup()
	const n = 2*maxLedgerMessages + 7
	f.send(1, n, "1 h")
	stop := f.start()
	f.await("a first ledger", func(s Status, _ SubscriptionStatus) bool { return s.Ledgers > 0 })
	stop()
	f.start()
	if status := f.awaitHeld(n); status.Ledgers < 3 {
		t.Errorf("%+v", status)
	}
}

// jam makes the store refuse ledgers, by putting a file in the place of their folder.
func (f *topic) jam() (mend func()) {
	folder := f.files("ledgers")[0]
	pgtest.Must(f.t, os.Rename(folder, folder+".away"))
	pgtest.Must(f.t, os.WriteFile(folder, nil, 0o600))
	return func() {
		pgtest.Must(f.t, os.Remove(folder))
		pgtest.Must(f.t, os.Rename(folder+".away", folder))
	}
}

const (
	burnWAL      = "SELECT pg_logical_emit_message(true, 'filler', repeat('x', 1000000)) FROM generate_series(1, %d); CHECKPOINT"
	slotRetained = "SELECT pg_current_wal_lsn() - restart_lsn FROM pg_replication_slots"
)

func TestAStuckStoreGivesUpTheSlotAndNoMessage(t *testing.T) {
	t.Parallel()
	f := newTopic(t, ownServer(t)).onDisk()
	f.spec.MaxRetainedWAL = 8 << 20
	f.setup().start()
	f.send(1, 1, "0")
	f.expect("1")
	mend := f.jam()
	f.send(2, 20, "0")
	f.awaitReason("writing a ledger")
	f.db.Exec(fmt.Sprintf(burnWAL, 10))
	f.db.Await("SELECT count(*) FROM pg_replication_slots", "0")
	f.send(21, 30, "0")
	f.db.Expect("SELECT count(*) FROM waybill.outbox", "29")
	mend()
	f.expect(numbers(1, 30)...)
	f.await("health", func(s Status, _ SubscriptionStatus) bool { return s.State == Delivering })
}

func TestAnIdleTopicLetsWALGo(t *testing.T) {
	t.Parallel()
	f := newTopic(t, ownServer(t)).setup()
	f.start()
	f.db.Exec(fmt.Sprintf(burnWAL, 5))
	pgtest.Eventually(t, func() error {
		// A slot moves only at the records that a checkpoint, or the passing of 15 seconds, writes.
		time.Sleep(200 * time.Millisecond)
		if f.db.Value("CHECKPOINT; SELECT ("+slotRetained+") < 2e6") != "t" {
			return fmt.Errorf("the slot keeps %s bytes", f.db.Value(slotRetained))
		}
		return nil
	})
}

func TestShardsSendCancelAndFailApart(t *testing.T) {
	t.Parallel()
	home, other := pgtest.Source(t), ownServer(t)
	f := newTopic(t, home, other).setup()
	if a, b := home.Value(`SELECT waybill.send('t', '"home"')`), other.Value(`SELECT waybill.send('t', '"other"')`); a == b {
		t.Errorf("both shards gave id %s", a)
	}
	other.Exec(`SELECT waybill.send('t', '"cancelled from home"', key => 'k')`)
	home.Exec(`SELECT waybill.cancel('t', 'k')`)
	other.Exec(`SELECT waybill.send('t', '"after the cancel"', key => 'k')`)
	f.start()
	f.expect("home", "other", "after the cancel")

	pgtest.Must(t, other.Server.Stop())
	f.db.Exec(`SELECT waybill.send('t', '"alone"')`)
	f.awaitPayloads(f.inbox, 4)
	f.db.Exec(`SELECT waybill.send('t', '"might be cancelled there"', key => 'j')`)
	f.awaitReason("delivery to main: shard e2")
	pgtest.Must(t, other.Server.Start(t.Context()))
	other.Exec(`SELECT waybill.send('t', '"back"')`)
	f.awaitPayloads(f.inbox, 6)

	f.locate(other, home)
	expectRefusal(t, Setup(t.Context(), f.spec), "put the shards back in their order")
}

func TestAPromotedStandbyGoesOn(t *testing.T) {
	t.Parallel()
	f := newTopic(t, ownServer(t)).setup()
	server, err := f.db.Server.Standby(t.Context())
	pgtest.Must(t, err)
	standby := pgtest.Open(t, pgtest.Own(t, server), "postgres")
	f.inbox.answerWith(refuse)
	stop := f.start()
	f.send(1, 20, "0")
	f.awaitHeld(20)
	stop()
	f.send(21, 40, "0")
	standby.Await("SELECT pg_last_wal_replay_lsn() >= '"+f.db.Value("SELECT pg_current_wal_flush_lsn()")+"'", "t")
	standby.Await("SELECT count(*) FROM waybill.outbox", "20")
	pgtest.Must(t, f.db.Server.Crash())
	pgtest.Must(t, server.Promote(t.Context()))

	f.locate(standby)
	f.send(41, 60, "0")
	f.inbox.answerWith(nil)
	f.start()
	f.expect(numbers(1, 60)...)
}

// The home goes back to a copy, as a standby does that missed the last commits.
func TestAHomeThatLostCommitsLosesNoMessage(t *testing.T) {
	t.Parallel()
	home, other := ownServer(t), pgtest.Source(t)
	f := newTopic(t, home, other).onDisk().setup()
	f.inbox.answerWith(refuse)
	stop := f.start()
	home.Exec(sendSQL(1, 30, "0") + `SELECT waybill.send('t', '31', now() + interval '1 h')`)
	before := f.awaitHeld(31)
	stop()
	pgtest.Must(t, home.Server.Stop())
	server, err := home.Server.Clone(t.Context())
	pgtest.Must(t, err)
	copied := pgtest.Open(t, pgtest.Own(t, server), "postgres")
	pgtest.Must(t, home.Server.Start(t.Context()))

	// The copy never hears that its ledger was compacted and deleted, or of the new ones.
	f.inbox.answerWith(nil)
	first := f.files(ledgerFiles)[0]
	stop = f.start()
	f.await("compaction", func(s Status, _ SubscriptionStatus) bool {
		_, err := os.Stat(first)
		return s.FirstLedger > before.FirstLedger && os.IsNotExist(err)
	})
	other.Exec(sendSQL(32, 40, "1 h"))
	home.Exec(sendSQL(41, 45, "1 h"))
	f.awaitHeld(15)
	stop()

	f.locate(copied, other)
	pgtest.Must(t, AcceptHome(t.Context(), f.spec))
	f.send(46, 50, "0")
	mend := f.jam() // an owner that fails before it has read the store must not hide those ledgers from the next
	f.start()
	f.awaitReason("starting")
	mend()
	f.awaitPayloads(f.inbox, 35)
	if status := f.awaitHeld(15); status.DamagedLedgers > 0 {
		t.Errorf("%+v", status)
	}
}

func TestASecondNodeStandsByAndAStaleOneCommitsNothing(t *testing.T) {
	f := newTopic(t).setup()
	conn := f.db.Connect()
	home, err := findOutbox(t.Context(), conn, "t")
	pgtest.Must(t, err)
	stale, err := job.Claim{Job: home.job("t"), Shard: f.spec.Site.Home()}.Acquire(t.Context(), conn)
	pgtest.Must(t, err)
	stale.Release(job.Stopped, "")
	f.spec.Node = "one"
	stop := f.start()
	f.send(1, 5, "1 h")
	f.awaitHeld(5)
	f.spec.Node = "two"
	f.start()
	f.send(6, 10, "0")
	if status := f.awaitHeld(5); status.Owner != "one" {
		t.Errorf("%+v", status)
	}
	stop()
	f.send(11, 15, "0")
	if status := f.awaitHeld(5); status.Owner != "two" {
		t.Errorf("%+v", status)
	}
	pgtest.SameLines(t, numbers(6, 15), f.inbox.payloads())

	c, err := loadCatalog(t.Context(), conn, 1)
	pgtest.Must(t, err)
	c.clear("main", false)
	expectRefusal(t, (&catalogStore{topic: 1, lease: stale, conn: conn}).commit(c), "no longer owns the job")
	f.db.Expect("SELECT sum(pending) FROM waybill.topic_account", "5")
}

func TestALostStoreStopsNoLaterMessage(t *testing.T) {
	f := newTopic(t).onDisk().setup()
	stop := f.start()
	f.send(1, 5, "1 h")
	f.awaitHeld(5)
	stop()
	pgtest.Must(t, os.RemoveAll(f.spec.Store))
	f.db.Exec(sendSQL(6, 6, "0") + sendSQL(7, 8, "1 h"))
	f.spec.Store = InDatabase // which must wait, or the files could never be put back
	stop = f.start()
	f.awaitPayloads(f.inbox, 1)
	f.awaitReason("clear t --lost")
	f.awaitReason("moving to store database")
	_, err := Clear(t.Context(), f.spec, Selection{ID: new(int64(1))})
	expectRefusal(t, err, "may hold more")
	if cleared, err := Clear(t.Context(), f.spec, Selection{Lost: true}); cleared != 5 || err != nil {
		t.Errorf("cleared %d: %v", cleared, err)
	}
	f.awaitHeld(2)
	stop()
	if status := f.setup().awaitHeld(2); status.DamagedLedgers > 0 || status.Store != InDatabase {
		t.Errorf("%+v", status)
	}
}
