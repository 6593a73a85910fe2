package pg

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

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

// TopicsStay says what a link does with its source site's messages. It is "" if the site has no topics.
func TopicsStay(site string, pending map[string]int64) string {
	if len(pending) == 0 {
		return ""
	}
	var counts []string
	for _, topic := range slices.Sorted(maps.Keys(pending)) {
		counts = append(counts, fmt.Sprintf("topic %s holds about %d pending messages", topic, pending[topic]))
	}
	return fmt.Sprintf("%s on %s. Pending messages do not move with a link or a switchover: they stay with %[2]s, and are "+
		"delivered only while a node can reach it. Set the topic up on the other site for new messages, and keep %[2]s until "+
		"waybill topic status shows none left.", strings.Join(counts, ", and "), site)
}
