package timers

import (
	"testing"

	"waybill/internal/pgtest"
	"waybill/internal/site"
)

func TestAShardsMessagesOutlastARestoredHome(t *testing.T) {
	t.Parallel()
	home, other, west := ownServer(t), pgtest.Source(t), site.Plain(pgtest.Source(t).Endpoint("west"))
	f := newTopic(t, home, other).setup()
	f.inbox.answerWith(refuse)
	other.Exec(sendSQL(1, 3, "0"))
	stop := f.start()
	f.awaitHeld(3)
	stop()
	backup := cloneOf(t, home)

	// A cancel rewrites the spare of one ledger. Compaction replaces that of the other.
	other.Exec(sendSQL(4, 6, "0") + `SELECT waybill.send('t', '"cancelled"', key => 'k')`)
	stop = f.start()
	f.awaitHeld(7)
	other.Exec(`SELECT waybill.send('t', '"distant"', now() + '1 h', 'd'), waybill.cancel('t', 'k');
		SELECT waybill.send('t', '0', now() + '1 h', 'j') FROM generate_series(1, 9); SELECT waybill.cancel('t', 'j')`)
	other.Await("SELECT count(*) FROM waybill.topic_cancel", "0")
	home.Await("SELECT count(*) FROM waybill.topic_ledger WHERE messages = 1", "1")
	other.Await("SELECT count(*) FROM waybill.topic_object WHERE key ~ '^spares/0*"+home.Value("SELECT max(id) FROM waybill.topic_ledger")+"-'", "1")
	f.awaitHeld(7)
	stop()

	f.locate(backup, other)
	pgtest.Must(t, AcceptHome(t.Context(), f.spec))
	f.awaitReason(errHomeBehind.Error())
	expectRefusal(t, DropShard(t.Context(), f.spec, "e2", false), errHomeBehind.Error())
	expectRefusal(t, Carrier{}.Copy(t.Context(), "link", f.spec.Site, west, nil), errHomeBehind.Error())
	f.inbox.answerWith(nil)
	f.start()
	f.awaitPayloads(f.inbox, 6)
	f.awaitHeld(1)
	f.expectList(Selection{Key: new("d")}, 9, `"distant" pending`)
	pgtest.SameLines(t, numbers(1, 6), f.inbox.payloads())
	_, err := Clear(t.Context(), f.spec, Selection{})
	pgtest.Must(t, err)
	other.Await("SELECT count(*) FROM waybill.topic_object", "0")
}

func TestAShardLeavesOnlyWithItsMessagesAndItsSlot(t *testing.T) {
	t.Parallel()
	home, retired, gone := pgtest.Source(t), pgtest.Source(t), pgtest.Source(t)
	f := newTopic(t, home, retired, gone).setup()
	retired.Exec(sendSQL(1, 3, "0") + `SELECT waybill.send('t', '"cancelled"', key => 'k'); SELECT waybill.cancel('t', 'k')`)

	f.locate(home)
	f.awaitReason("shard e2 has left the file")
	expectRefusal(t, Drop(t.Context(), f.spec), "drop t --shard e2")
	expectRefusal(t, DropShard(t.Context(), f.spec, "e2", false), "put it back")
	found, err := Carrier{}.Check(t.Context(), f.spec.Site, site.Plain(pgtest.Source(t).Endpoint("west")))
	if pgtest.Must(t, err); len(found) != 2 {
		t.Errorf("a switchover would find %v", found)
	}
	pgtest.Must(t, DropShard(t.Context(), f.spec, "e3", true))

	f.locate(home, retired)
	expectRefusal(t, DropShard(t.Context(), f.spec, "e2", true), "not lost")
	pgtest.Eventually(t, func() error { return DropShard(t.Context(), f.spec, "e2", false) })
	const traces = "SELECT to_regnamespace('waybill'), count(*) FROM pg_replication_slots WHERE database = current_database()"
	retired.Expect(traces, "NULL|0")
	f.locate(home)
	stop := f.start()
	f.expect(numbers(1, 3)...)
	f.await("health", func(s Status, _ SubscriptionStatus) bool { return s.Healthy })
	stop()

	pgtest.Eventually(t, func() error { return Drop(t.Context(), f.spec) })
	f.locate(home, gone) // it has turned up after all
	expectRefusal(t, Drop(t.Context(), f.spec), "--shard e2 --lost")
	pgtest.Must(t, DropShard(t.Context(), f.spec, "e2", true))
	gone.Expect(traces, "NULL|0")
}

func TestTheSlotOfATopicThatLeftTheFileHasABudget(t *testing.T) {
	f := newTopic(t).setup()
	allowed, err := strayBudget(Spec{}, f.spec.Site.Home()).Allow(t.Context(), f.db.Connect())
	pgtest.Must(t, err)
	f.db.Expect("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()", allowed.Slot)
}
