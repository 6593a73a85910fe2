package test

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/pgtest"
	"waybill/test/harness"
)

func TestATopicThatLeftTheFileIsReportedAndCanBeDropped(t *testing.T) {
	t.Parallel()
	db := pgtest.Source(t)
	sites := fmt.Sprintf("sites: {east: %q}\n", db.URL())
	before := harness.Config(t, sites+`topics: {old: {site: east, subscriptions: {s: {webhook: "http://127.0.0.1:1"}}}}`)
	after := harness.Config(t, sites)
	before.Must("topic", "setup")
	db.Exec("SELECT waybill.send('old', '1')")
	for command, want := range map[string]string{"status --check": "topic drop old", "topic drop old": "put the topic back"} {
		if r := after.Run(strings.Fields(command)...); r.Status == 0 || !strings.Contains(r.Output(), want) {
			t.Errorf("%s: %+v", command, r)
		}
	}
	db.Exec("TRUNCATE waybill.outbox")
	after.Must("topic", "drop", "old")
	db.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", "0")
}
