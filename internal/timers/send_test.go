package timers

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func expectRefusal(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want an error with %q", err, text)
		}
	}
}

func TestOnlyCommittedMessagesArriveAndNoneEarly(t *testing.T) {
	f := newTopic(t).setup()
	f.start()
	f.db.Exec("BEGIN; SELECT waybill.send('t', '\"rolled back\"'); ROLLBACK")
	f.db.Exec(`BEGIN; SELECT waybill.send('t', '"kept"'); SAVEPOINT s; SELECT waybill.send('t', '"undone"'); ROLLBACK TO s; COMMIT`)
	id := f.db.Value(`SELECT waybill.send('t', '"later"', deliver_at => now() + interval '1.5 s', key => 'é/1')`)
	f.db.Exec(`SELECT waybill.send('t', '"past"', '0001-01-02', '')`)
	if main := f.expect("kept", "later", "past"); main.Delivered != 3 {
		t.Errorf("counted %+v", main)
	}
	for _, m := range f.inbox.accepted {
		want := map[string]string{`"kept"`: `[]byte(nil)`, `"past"`: `[]byte{}`, `"later"`: fmt.Sprintf("%#v", []byte("é/1"))}[string(m.Payload)]
		if got := fmt.Sprintf("%#v", m.Key); got != want || string(m.Payload) == `"later"` && fmt.Sprint(m.ID) != id {
			t.Errorf("%s came with id %d and key %s", m.Payload, m.ID, got)
		}
	}
	f.db.Await("SELECT count(*) FROM waybill.topic_object WHERE key ~ '.ledger$'", "0")
}

func TestBadCallsFailInTheCallersTransaction(t *testing.T) {
	f := newTopic(t)
	f.spec.MaxPayload = 2000
	f.setup()
	for call, want := range map[string]string{
		"send('nope', '{}')":                       "unknown topic 'nope'",
		"cancel('nope', 'k')":                      "unknown topic 'nope'",
		"send('t', to_jsonb(repeat('é', 1000)))":   "is 2002 bytes, and the limit of topic 't' is 2000 bytes",
		"send('t', '1', key => repeat('k', 1025))": "the limit is 1024 bytes",
		"send('t', NULL)":                          "the payload is NULL",
		"send('t', '1', 'infinity')":               "years 1 to 9999",
		"send('t', '1', NULL)":                     "deliver_at is NULL",
		"send('t', '1', replace => true)":          "the key is NULL",
		"cancel('t', NULL)":                        "the key is NULL",
	} {
		expectRefusal(t, f.db.Try("SELECT waybill."+call), want)
	}
	f.db.Exec("SELECT waybill.send('t', to_jsonb(repeat('x', 1998)))")
	f.db.Expect("SELECT count(*) FROM waybill.outbox", "1")
}

func TestOnlyGrantedRolesMaySend(t *testing.T) {
	f := newTopic(t)
	f.db.Exec(`CREATE ROLE "Senders"; CREATE ROLE member LOGIN IN ROLE "Senders"; CREATE ROLE stranger LOGIN;
		ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO member; ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO member`)
	f.spec.Senders = []string{"Senders"}
	other := f.setup().spec
	other.Name, other.Senders = "other", []string{"stranger"}
	pgtest.Must(t, Setup(t.Context(), other))

	as := func(role, sql string) error { return f.db.Try("SET LOCAL ROLE " + role + "; " + sql) }
	pgtest.Must(t, as("member", "SELECT waybill.send('t', '1'), waybill.cancel('t', 'k')"))
	pgtest.Must(t, as("stranger", "SELECT waybill.send('other', '1')"))
	expectRefusal(t, as("stranger", "SELECT waybill.send('t', '1')"), "permission denied for topic 't' to role stranger")
	expectRefusal(t, as("stranger", "SELECT waybill.cancel('t', 'k')"), "permission denied for topic")
	expectRefusal(t, f.db.Try("SET LOCAL SESSION AUTHORIZATION member; SELECT waybill.send('other', '1')"), "permission denied for topic")
	for _, sql := range []string{"TRUNCATE waybill.outbox_2_0", "DELETE FROM waybill.outbox", "UPDATE waybill.topic SET senders = NULL", "SELECT setval('waybill.topic_turn_2', 1)"} {
		expectRefusal(t, as("member", sql), "permission denied")
	}

	f.db.Exec(`REVOKE USAGE ON SCHEMA waybill FROM "Senders"`) // as a restore without privileges does
	f.setup()
	pgtest.Must(t, as("member", "SELECT waybill.cancel('t', 'k')"))

	f.spec.Senders = nil
	f.setup()
	expectRefusal(t, as("member", "SELECT waybill.send('t', '1')"), "permission denied for topic")
	f.spec.Senders = []string{"nobody"}
	expectRefusal(t, Setup(t.Context(), f.spec), `there is no role "nobody"`)
	f.start() // a node delivers all the same
	f.expect("1")
}

func TestANodeNeedsNoSuperuser(t *testing.T) {
	f := newTopic(t)
	f.db.Exec("CREATE ROLE courier LOGIN; GRANT CREATE ON DATABASE " + f.db.Name + " TO courier")
	endpoint, err := pg.ParseEndpoint("e1", f.db.URLAs("courier"))
	pgtest.Must(t, err)
	f.spec.Site.Shards[0] = endpoint
	expectRefusal(t, Setup(t.Context(), f.spec), `ALTER ROLE "courier" REPLICATION`)
	f.db.Expect("SELECT to_regnamespace('waybill') IS NULL", "t")

	f.db.Exec("ALTER ROLE courier REPLICATION")
	f.setup().start()
	f.send(1, 3, "0")
	f.expect(numbers(1, 3)...)
	_, err = Clear(t.Context(), f.spec, Selection{})
	pgtest.Must(t, err)
}

func TestPendingMessagesAreCountedForOtherJobs(t *testing.T) {
	f := newTopic(t)
	conn := f.db.Connect()
	sentence := func() string {
		pending, err := pg.PendingTopics(t.Context(), conn)
		pgtest.Must(t, err)
		return pg.TopicsStay("east", pending)
	}
	if got := sentence(); got != "" {
		t.Errorf("with no topic: %s", got)
	}
	f.subscribe("second")
	stop := f.setup().start()
	f.send(1, 5, "1 h")
	f.awaitHeld(5)
	stop()
	f.send(6, 7, "1 h")
	if got := sentence(); !strings.Contains(got, "topic t holds about 7 pending messages on east") {
		t.Error(got)
	}
}

func TestDropRemovesOnlyAnEmptyIdleTopic(t *testing.T) {
	f := newTopic(t).onDisk().setup()
	stop := f.start()
	f.send(1, 5, "1 h")
	f.awaitHeld(5)
	expectRefusal(t, Drop(t.Context(), f.spec), "a node is running it")
	stop()
	f.await("the lock's release", func(s Status, _ SubscriptionStatus) bool { return s.State == Stopped })
	expectRefusal(t, Drop(t.Context(), f.spec), "it holds 5 messages")
	_, err := Clear(t.Context(), f.spec, Selection{})
	pgtest.Must(t, err)
	pgtest.Eventually(t, func() error { return Drop(t.Context(), f.spec) })
	f.db.Expect(`SELECT to_regnamespace('waybill'), (SELECT count(*) FROM pg_publication),
		(SELECT count(*) FROM pg_replication_slots WHERE database = current_database())`, "NULL|0|0")
	f.awaitFiles("*/*", 0)
	f.await("no topic", func(s Status, _ SubscriptionStatus) bool { return s.State == NotSetUp })
}
