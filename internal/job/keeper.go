package job

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"

	"waybill/internal/pg"
	"waybill/internal/progress"
)

// A lease's keeper has a connection that does nothing else. So however busy the
// owner is, it shows that the owner is alive, fetches requests, and notices a new epoch.

const (
	reportEvery     = time.Second
	idleReportEvery = Silence / 3 // after a report that had nothing to tell

	// gather lets a burst of reports or requests cost one statement.
	gather = 5 * time.Millisecond
)

// listen opens the keeper's connection.
func (l *Lease) listen(ctx context.Context) (*pgx.Conn, error) {
	return l.claim.Shard.ConnectWith(ctx, func(d pg.Driver) {
		// Each wait ends by its context, which is no reason to cancel anything in the server.
		d.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
			return &pgconn.DeadlineContextWatcherHandler{Conn: conn.Conn()}
		}
		d.OnNotification = func(*pgconn.PgConn, *pgconn.Notification) { l.wakeKeeper() }
	}, "SET synchronous_commit = off", "LISTEN "+l.claim.channel())
}

func (l *Lease) wakeKeeper() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inbox.stale = true
	l.wake()
}

// keep runs until ctx ends or the epoch does. It rides out an outage, which the owner's own work reports.
func (l *Lease) keep(ctx context.Context, conn *pgx.Conn) (err error) {
	defer func() { pg.Close(conn) }()
	for last := false; !last; {
		l.rest(ctx, conn)
		last = ctx.Err() != nil // so this exchange has Release's report
		// Release must not cut a report short, nor wait long for one.
		limit, cancel := context.WithTimeout(context.WithoutCancel(ctx), Silence)
		stop := context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, cancel) })
		if conn == nil || conn.IsClosed() {
			conn, err = l.listen(limit)
		}
		if conn != nil {
			err = l.exchange(limit, conn)
		}
		stop()
		cancel()
		if Lost(err) {
			return err
		}
	}
	return ctx.Err()
}

// rest waits until there is something to tell or to fetch, or a report is due.
func (l *Lease) rest(ctx context.Context, conn *pgx.Conn) {
	l.mu.Lock()
	pause := reportEvery
	if l.idle {
		pause = idleReportEvery
	}
	resting, wake := context.WithTimeout(ctx, pause)
	defer wake()
	l.wake = wake
	due := l.report.fresh || l.inbox.stale
	l.mu.Unlock()
	switch {
	case conn == nil || conn.IsClosed():
		_ = pg.Sleep(ctx, reportEvery/10) // keep looks at ctx
		return
	case !due:
		_ = conn.PgConn().WaitForNotification(resting) // the next statement meets any real error
	}
	_ = pg.Sleep(ctx, gather)
}

// details is the part of a report that travels as JSON. A nil note takes an earlier one back.
type details struct {
	Progress *progress.Figures  `json:"progress"`
	Notes    map[string]*string `json:"notes"`
}

// exchange stores the report and fetches new requests, in one statement.
func (l *Lease) exchange(ctx context.Context, q pg.Querier) error {
	conn := pg.ConnOf(q).PgConn()
	l.mu.Lock()
	told, backlog, known := l.report, l.backlog, l.inbox.ids()
	l.report.fresh, l.inbox.stale = false, false
	notes := map[string]*string{}
	for subject, text := range l.notes {
		if notes[subject] = nil; text != "" {
			notes[subject] = new(pg.Storable(conn, text))
		}
	}
	l.mu.Unlock()
	figures, working := l.gauge.Read()
	var size int
	if backlog != nil {
		size = backlog()
	}
	l.mu.Lock()
	l.idle = !told.fresh && !working && size == 0
	l.mu.Unlock()
	var open []string
	var fresh []Request
	encoded, err := json.Marshal(details{figures, notes})
	if err != nil {
		return err
	}
	err = q.QueryRow(ctx, `WITH told AS (
			INSERT INTO waybill.job_status AS s SELECT $1, $2, $3, $4, $5, clock_timestamp(), clock_timestamp(),
				nullif($8::jsonb -> 'progress', 'null'), $9, jsonb_strip_nulls($8 -> 'notes') `+l.epochSQL()+`
			ON CONFLICT (job) DO UPDATE SET owner = $2, state = $3, reason = $4, backlog = $5,
				progress = excluded.progress, working = $9, notes = jsonb_strip_nulls(s.notes || ($8 -> 'notes')),
				since = CASE WHEN $6 THEN excluded.since ELSE s.since END, seen_at = excluded.seen_at
			RETURNING 1),
		open AS (SELECT id::text, kind, question, asked_at FROM waybill.job_request r
			WHERE job = $1 AND answer IS NULL AND `+askerAliveSQL+`)
		SELECT (SELECT array_agg(id) FROM open), (SELECT json_agg(open ORDER BY asked_at) FROM open WHERE id <> ALL ($7)) FROM told`,
		l.claim.Name, pg.Storable(conn, l.claim.Owner), told.state, pg.Storable(conn, told.reason),
		size, told.fresh, known, string(encoded), working).Scan(&open, &fresh)
	switch {
	case errors.Is(err, pgx.ErrNoRows), pg.Missing(err):
		return errLost
	case err != nil:
		l.mu.Lock()
		defer l.mu.Unlock()
		l.report.fresh = l.report.fresh || told.fresh && conn.IsClosed() // the next connection tells it
		return fmt.Errorf("report on %s: %w", l.claim.Name, err)
	}
	l.receive(open, fresh)
	return nil
}
