package pg

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// OutboxTable is the parent of the tables that waybill.send writes to.
var OutboxTable = Name{"waybill", "outbox"}

// HoldsMessages reports whether waybill.send or waybill.cancel writes to a table.
func HoldsMessages(table Name) bool {
	return table.Schema == OutboxTable.Schema && (strings.HasPrefix(table.Name, OutboxTable.Name) || table.Name == "topic_cancel")
}

// OutboxFencedSQL is a condition that holds while a link's fence refuses sends.
const OutboxFencedSQL = `EXISTS (SELECT FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
	WHERE t.tgrelid = to_regclass('waybill.outbox') AND starts_with(t.tgname, 'waybill_fence_') AND p.prosrc LIKE '%RAISE%')`

const hasTopicsSQL = "SELECT to_regclass('waybill.outbox') IS NOT NULL"

// HasTopics reports whether a database has a topic, or the standby of one.
func HasTopics(ctx context.Context, q Querier) (found bool, err error) {
	err = q.QueryRow(ctx, hasTopicsSQL, Once).Scan(&found)
	return found, err
}

// HasOpenTopics is HasTopics, but false behind a fence.
func HasOpenTopics(ctx context.Context, q Querier) (found bool, err error) {
	err = q.QueryRow(ctx, hasTopicsSQL+" AND NOT "+OutboxFencedSQL, Once).Scan(&found)
	return found, err
}

// PendingTopics counts a shard's undelivered messages by topic, for the jobs
// that must say what becomes of them. For a moment a message can count twice.
func PendingTopics(ctx context.Context, q Querier) (map[string]int64, error) {
	pending := map[string]int64{}
	var installed bool
	err := q.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE n.nspname = 'waybill' AND c.relname = 'topic_pending')`).Scan(&installed)
	if err == nil && installed {
		var topic string
		var n int64
		rows, _ := q.Query(ctx, "SELECT topic, in_ledgers + in_outbox FROM waybill.topic_pending") // ForEachRow reports the error
		_, err = pgx.ForEachRow(rows, []any{&topic, &n}, func() error { pending[topic] = n; return nil })
	}
	if err != nil {
		return nil, fmt.Errorf("count pending messages: %w", err)
	}
	return pending, nil
}

// TopicsStay says that a link of some named tables leaves its source site's messages behind. It is "" if the site has no topics.
func TopicsStay(site string, pending map[string]int64) string {
	if len(pending) == 0 {
		return ""
	}
	var counts []string
	for _, topic := range slices.Sorted(maps.Keys(pending)) {
		counts = append(counts, fmt.Sprintf("topic %s holds about %d pending messages", topic, pending[topic]))
	}
	return fmt.Sprintf("%s on %s. A link that names its tables does not carry topics: they stay with %[2]s, "+
		"and are delivered only while a node can reach it.", strings.Join(counts, ", and "), site)
}
