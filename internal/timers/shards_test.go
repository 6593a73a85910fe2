package timers

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"waybill/internal/ledger"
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

func TestADamagedSpareIsReportedUntilItIsGivenUp(t *testing.T) {
	t.Parallel()
	home, other := pgtest.Source(t), pgtest.Source(t)
	f := newTopic(t, home, other).setup()
	// Two spares of ledgers that the home does not know, as after its restore.
	o, err := findOutbox(t.Context(), other.Connect(), "t")
	pgtest.Must(t, err)
	for id := range int64(2) {
		m := ledger.Message{ID: id + 1, Origin: ledger.ID(id + 1), Payload: fmt.Append(nil, id)}
		_, err := o.spareShelf(other.Connect()).Write(t.Context(), &ledger.Ledger{Ref: ledger.Ref{ID: m.Origin, Epoch: 1}, Messages: []ledger.Message{m}})
		pgtest.Must(t, err)
	}
	other.Exec("UPDATE waybill.topic_object SET data = substr(data, 2) WHERE key = (SELECT min(key) FROM waybill.topic_object)")

	stop := f.start()
	f.awaitPayloads(f.inbox, 1)
	f.awaitReason("clear t --lost")
	stop()
	f.start()
	other.Exec(sendSQL(2, 2, "0"))
	f.awaitPayloads(f.inbox, 2)
	f.expect("1", "2")
	if status := f.awaitReason("clear t --lost"); status.Healthy {
		t.Error("a restart has made it healthy")
	}
	_, err = Clear(t.Context(), f.spec, Selection{Lost: true})
	pgtest.Must(t, err)
	f.await("health", func(s Status, _ SubscriptionStatus) bool { return s.Healthy })
}

func TestCancelAndClearMissAShardThatHasLeft(t *testing.T) {
	t.Parallel()
	home, away := pgtest.Source(t), pgtest.Source(t)
	f := newTopic(t, home, away).setup()
	away.Exec(`SELECT waybill.send('t', '"cancelled"', key => 'k');` + sendSQL(1, 1, "0"))
	home.Exec(`SELECT waybill.send('t', '"cancelled too"', now() + '1 h', 'k'); SELECT waybill.cancel('t', 'k')`)

	f.locate(home)
	stop := f.start()
	home.Await("SELECT totals -> 'cancelled' FROM waybill.topic_subscription", "1")
	_, err := Clear(t.Context(), f.spec, Selection{})
	expectRefusal(t, err, "there may be more: shard e2 has left the file")
	time.Sleep(300 * time.Millisecond) // for the fold to end
	stop()

	f.locate(home, away)
	f.start()
	f.expect("1")
}

func TestDroppingAShardRefusesTheWrongDatabase(t *testing.T) {
	t.Parallel()
	home, other, empty := pgtest.Source(t), pgtest.Source(t), pgtest.Source(t)
	f := newTopic(t, home, other).setup()
	f.locate(home, empty)
	expectRefusal(t, DropShard(t.Context(), f.spec, "e2", false), "shard e2 has left the file")

	f.locate(home, other)
	f.start()
	other.Await("SELECT count(*) FROM pg_replication_slots WHERE database = current_database() AND active", "1")
	for _, live := range []*pgtest.DB{other, home} {
		f.locate(empty, live)
		expectRefusal(t, DropShard(t.Context(), f.spec, "e2", true), "a node is running")
	}
}

func TestOnlyATopicThatNobodyNamesOrRunsHasLeftTheFile(t *testing.T) {
	t.Parallel()
	home, other := pgtest.Source(t), pgtest.Source(t)
	f := newTopic(t, home, other).setup()
	elsewhere := site.Plain(other.Endpoint("west"))
	expect := func(want int, at site.Site, named ...Spec) []Spec {
		t.Helper()
		strays, err := Strays(t.Context(), []site.Site{at}, named)
		if pgtest.Must(t, err); len(strays) != want {
			t.Fatalf("found %d topics, want %d", len(strays), want)
		}
		return strays
	}
	expect(0, f.spec.Site, f.spec)
	expect(0, f.spec.Site, Spec{Name: "t", Site: elsewhere, Linked: []site.Site{f.spec.Site}})
	expect(0, elsewhere) // which is not its home
	stray := expect(1, f.spec.Site, Spec{Name: "t", Site: elsewhere})[0]
	status, err := GetStatus(t.Context(), stray)
	if pgtest.Must(t, err); status.Healthy || !strings.Contains(strings.Join(status.Problems, ""), "it is not in the file") {
		t.Errorf("its status is %+v", status)
	}
	home.Exec("UPDATE waybill.topic SET standby_for = 'link'")
	expect(0, f.spec.Site)
	home.Exec("UPDATE waybill.topic SET standby_for = NULL")
	f.start()
	f.await("a node", func(s Status, _ SubscriptionStatus) bool { return s.Owner != "" })
	expect(0, f.spec.Site)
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
