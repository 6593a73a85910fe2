package fence

import (
	"context"
	_ "embed" // the SQL
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// sessionSQL names the holder of a lock l, whose activity is a. What the role may not see is left out.
const sessionSQL = `CASE WHEN l.pid IS NULL THEN 'a prepared transaction' ELSE format('process %s (%s)', l.pid,
	concat_ws(', ', 'role ' || a.usename, 'database ' || a.datname, 'application ' || nullif(a.application_name, ''),
		'open for ' || (clock_timestamp() - a.xact_start)::interval(0))) END`

var (
	// ownSessionsSQL lists the sessions of every Waybill process.
	ownSessionsSQL = fmt.Sprintf("SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = %d AND pid IS NOT NULL",
		pg.LockProcess)

	//go:embed writers.sql
	writersTemplate string
	writersSQL      = strings.ReplaceAll(writersTemplate, "{{session}}", sessionSQL)

	//go:embed blockers.sql
	blockersTemplate string
	blockersSQL      = strings.NewReplacer("{{session}}", sessionSQL, "{{own}}", ownSessionsSQL).Replace(blockersTemplate)
)

// BusyError reports transactions that stayed in the way for too long.
type BusyError struct{ Sessions []string }

func (e *BusyError) Error() string {
	return "a transaction stays open in " + strings.Join(e.Sessions, ", and in ")
}

// AwaitWriters waits for the transactions that are writing to fenced tables now.
// If it runs out of patience or of time, the error is a *BusyError.
func (f Fence) AwaitWriters(ctx context.Context, q pg.Querier, patience time.Duration) error {
	deadline := time.Now().Add(patience)
	if end, limited := ctx.Deadline(); limited && end.Before(deadline) {
		deadline = end
	}
	var open, names []string
	for attempt := 0; ; attempt++ {
		err := q.QueryRow(ctx, writersSQL, f.trigger(), f.Covers == nil, open).Scan(&open, &names)
		if err == nil && len(open) == 0 {
			return nil
		}
		if err == nil {
			err = pg.Sleep(ctx, pg.Backoff(attempt, time.Millisecond, 50*time.Millisecond))
		}
		if len(names) > 0 && !time.Now().Before(deadline) {
			return &BusyError{names}
		}
		if err != nil {
			return fmt.Errorf("look for open transactions: %w", err)
		}
	}
}

// Blocker is an application's transaction for which one of Waybill's sessions has had to wait.
type Blocker struct{ Transaction, Session string }

// Blockers lists those that Waybill waits for now in some of a server's databases, and those of known that are still open.
func Blockers(ctx context.Context, q pg.Querier, databases, known []string) ([]Blocker, error) {
	rows, _ := q.Query(ctx, blockersSQL, databases, known) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[Blocker])
}
