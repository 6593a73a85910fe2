package timers

import (
	"testing"

	"waybill/internal/pgtest"
)

// cloneOf copies a database's whole server, as a snapshot of its disk would.
func cloneOf(t *testing.T, db *pgtest.DB) *pgtest.DB {
	pgtest.Must(t, db.Server.Stop())
	server, err := db.Server.Clone(t.Context())
	pgtest.Must(t, err)
	pgtest.Must(t, db.Server.Start(t.Context()))
	return pgtest.Open(t, pgtest.Own(t, server), db.Name)
}

func TestNothingDoneToACopyCostsTheOriginalAMessage(t *testing.T) {
	t.Parallel()
	original := ownServer(t)
	f := newTopic(t, original).onDisk().setup()
	f.inbox.answerWith(refuse)
	stop := f.start()
	f.send(1, 20, "0")
	f.awaitHeld(20)
	stop()

	staging := newTopic(t, cloneOf(t, original))
	staging.spec.DataDir = f.spec.DataDir
	stop = staging.start()
	staging.send(21, 25, "0")
	staging.expect(numbers(1, 25)...)
	stop()

	original.Exec("UPDATE waybill.topic SET seat = NULL; SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
	staging.locate(cloneOf(t, original)) // as from a base backup, before any seat was stored
	_, err := Clear(t.Context(), staging.spec, Selection{})
	pgtest.Must(t, err)
	pgtest.Must(t, Drop(t.Context(), staging.spec))

	f.inbox.answerWith(nil)
	f.start()
	f.expect(numbers(1, 20)...)
}

func TestDroppingAnEmptyCopyKeepsTheOriginalsLedgers(t *testing.T) {
	t.Parallel()
	original := ownServer(t)
	f := newTopic(t, original).onDisk().setup()
	staging := newTopic(t, cloneOf(t, original))
	staging.spec.DataDir = f.spec.DataDir
	f.start()
	f.send(1, 5, "1 h")
	f.awaitHeld(5)
	pgtest.Must(t, Drop(t.Context(), staging.spec))
	if len(f.files(ledgerFiles)) == 0 {
		t.Fatal("the original's ledgers are gone")
	}
}

func TestACopyOfTheHomeLeavesTheOtherShardsAlone(t *testing.T) {
	t.Parallel()
	home, other := ownServer(t), pgtest.Source(t)
	f := newTopic(t, home, other).setup()
	staging := newTopic(t, cloneOf(t, home), other)
	expectRefusal(t, Drop(t.Context(), staging.spec), "--moved")
	other.Exec(sendSQL(1, 5, "0"))
	_, err := Clear(t.Context(), staging.spec, Selection{})
	expectRefusal(t, err, "--moved")
	f.start()
	f.expect(numbers(1, 5)...)
}

func TestSendAndCancelLeaveLastvalAlone(t *testing.T) {
	f := newTopic(t).setup()
	f.db.Exec("CREATE SEQUENCE ids START 5000; SELECT nextval('ids')")
	f.db.Expect("SELECT waybill.send('t', '1') < waybill.send('t', '2')", "t")
	f.db.Exec("BEGIN; SELECT waybill.cancel('t', 'k')")
	f.db.Session().Exec("SELECT waybill.send('t', '3')") // which the open transaction must not hold up
	f.db.Exec("COMMIT")
	f.db.Expect("SELECT lastval()", "5000")
}

func TestANewTopicSparesSubscribersOfAllTables(t *testing.T) {
	f := newTopic(t)
	f.db.Exec("CREATE PUBLICATION feed FOR ALL TABLES")
	expectRefusal(t, Setup(t.Context(), f.spec), "publication:feed")
	f.db.Expect("SELECT to_regnamespace('waybill') IS NULL", "t")
}
