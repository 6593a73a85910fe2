package timers

import (
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/site"
)

func TestAShardsMessagesOutlastARestoredHome(t *testing.T) {
	t.Parallel()
	home, other, west := ownServer(t), pgtest.Source(t), site.Plain(pgtest.Source(t).Endpoint("west"))
	f := newTopic(t, home, other).setup()
	f.inbox.answerWith(refuse)
	other.Exec(sendSQL(1, 3, "0") + `SELECT waybill.send('t', '"cancelled lately"', key => 'late')`)
	stop := f.start()
	f.awaitHeld(4)
	stop()
	backup := cloneOf(t, home)

	// A cancel rewrites the spare of one ledger. Compaction replaces that of the other.
	other.Exec(sendSQL(4, 6, "0") + `SELECT waybill.send('t', '"cancelled"', key => 'k')`)
	stop = f.start()
	f.awaitHeld(8)
	other.Exec(`SELECT waybill.send('t', '"distant"', now() + '1 h', 'd'), waybill.cancel('t', 'k');
		SELECT waybill.send('t', '0', now() + '1 h', 'j') FROM generate_series(1, 9); SELECT waybill.cancel('t', 'j');
		UPDATE waybill.topic_cancel SET sent = sent - interval '1 h'; SELECT waybill.cancel('t', 'late')`)
	other.Await("SELECT count(*) FROM waybill.topic_cancel WHERE key <> 'late'", "0")
	home.Expect("SELECT totals -> 'cancelled' FROM waybill.topic_subscription", "11")
	home.Await("SELECT count(*) FROM waybill.topic_ledger WHERE messages = 1", "1")
	other.Await("SELECT count(*) FROM waybill.topic_object WHERE key ~ '^spares/0*"+home.Value("SELECT max(id) FROM waybill.topic_ledger")+"-'", "1")
	f.awaitHeld(7)
	stop()

	f.locate(backup, other)
	pgtest.Must(t, AcceptHome(t.Context(), f.spec))
	f.awaitReason(errHomeBehind.Error())
	expectRefusal(t, DropShard(t.Context(), f.spec, "e2", false), errHomeBehind.Error())
	expectRefusal(t, Carrier{}.Copy(t.Context(), "link", f.spec.Site, west, nil), errHomeBehind.Error())
	f.start()
	f.awaitHeld(7) // a message that the home delivered before the shard's came back would come twice
	f.inbox.answerWith(nil)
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

func TestAnUpgradeRemembersAShardThatHasLeft(t *testing.T) {
	f := newTopic(t)
	conn, o := f.db.Connect(), outbox{number: 1, id: "0badcafe-0000-4000-8000-000000000000"}
	pgtest.Must(t, pg.Migrate(t.Context(), conn, pg.Component{Name: component.Name, Steps: steps[:1]}))
	f.db.Exec(o.createSQL("t"))
	_, err := conn.Exec(t.Context(), "UPDATE waybill.topic_state SET positions = $1", fixture(t, "v1.note"))
	pgtest.Must(t, err)
	f.setup().awaitReason("drop t --shard 1")
}

func TestTheSlotOfATopicThatLeftTheFileHasABudget(t *testing.T) {
	f := newTopic(t).setup()
	allowed, err := strayBudget(Spec{}, f.spec.Site.Home()).Allow(t.Context(), f.db.Connect())
	pgtest.Must(t, err)
	f.db.Expect("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()", allowed.Slot)
}
