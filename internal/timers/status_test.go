package timers

import (
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestStatusSeesAMessageThatLeavesTheOutboxMeanwhile(t *testing.T) {
	t.Parallel()
	shards := []*pgtest.DB{pgtest.Source(t), pgtest.Source(t)}
	f := newTopic(t, shards...).setup()
	f.db.Exec("CREATE ROLE watcher LOGIN IN ROLE pg_read_all_data")
	watched := f.spec
	watched.Site.Shards = nil
	for i, db := range shards {
		// The view lets a lock hold the watcher up at its first look at a shard, and nobody else.
		db.Exec(`ALTER TABLE waybill.topic RENAME TO real_topic; CREATE VIEW waybill.topic AS SELECT * FROM waybill.real_topic
			WHERE CASE session_user WHEN 'watcher' THEN pg_advisory_xact_lock_shared(7)::text = '' ELSE true END`)
		endpoint, err := pg.ParseEndpoint(f.spec.Site.Shards[i].Name, db.URLAs("watcher"))
		pgtest.Must(t, err)
		watched.Site.Shards = append(watched.Site.Shards, endpoint)
	}

	for i, db := range shards {
		sent := int64(i + 1)
		db.Exec(sendSQL(i, i, "1 h") + "SELECT pg_advisory_lock(7)")
		seen := make(chan Status, 1)
		go func() {
			status, _ := readStatus(t.Context(), watched, pgtest.Patience) // its reason carries the error
			seen <- status
		}()
		db.Await("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND usename = 'watcher' AND wait_event = 'advisory'", "1")
		stop := f.start()
		f.awaitHeld(sent)
		stop()
		db.Exec("SELECT pg_advisory_unlock(7)")
		if s := <-seen; s.Subscriptions[0].DelayedMessages != sent {
			t.Errorf("of %d messages, the last on shard %d, the status has %+v", sent, i+1, s)
		}
	}
}
