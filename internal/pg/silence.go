package pg

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/task"
)

const (
	// lookEvery is how long a wait may see no progress before the watcher asks after it.
	lookEvery = 10 * time.Second

	// strikesAllowed is how many looks in a row must find the same bad news.
	strikesAllowed = 3

	// haste shortens the period once another connection to the server was given up. Those
	// that were idle have probably gone the same way, and a job meets them one after another.
	haste = 10
)

// watcher ends the waits on a connection that has gone silent. An index build is silent too, so it asks
// the server, on a second connection, what the session is doing. While bytes move, it is only a timer.
type watcher struct {
	socket   *socket
	endpoint Endpoint
	at       candidate
	period   time.Duration

	ctx   context.Context
	stop  func()
	timer *time.Timer

	// As of the last tick.
	ticked          time.Time
	moves, received uint64    // the socket's
	moved           time.Time // when moves last changed
	proven          time.Time // when the connection was last known to work
	last            sighting
	strikes         int
}

// sighting is what the server said of a session.
type sighting struct {
	fault    string // why the wait will never end, or ""
	progress string // what else it said, which changes while it still receives something
}

// watch lasts until the socket is closed.
func (s *socket) watch(e Endpoint, at candidate) {
	ctx, cancel := context.WithCancel(context.Background())
	w := &watcher{socket: s, endpoint: e, at: at, period: min(lookEvery, e.address.Timeout()), ctx: ctx}
	w.ticked, w.proven = time.Now(), time.Now()
	w.timer = time.AfterFunc(time.Hour, func() { _ = task.Guard(w.tick) }) // Guard logs a panic
	w.stop = func() {
		cancel()
		w.timer.Stop()
	}
	s.watcher.Store(w)
	w.timer.Reset(w.period)
}

// markSQL follows a session's settings. It lets another session find this one, even through a pooler.
func (s *socket) markSQL() string {
	return fmt.Sprintf("%s, pg_catalog.pg_advisory_lock_shared(%d, %d)", markProcessSQL, LockSession, s.token)
}

func (w *watcher) tick() error {
	began := time.Now()
	var seen sighting
	looked := w.stalled()
	if looked {
		seen = w.look()
	}
	if !w.stalled() { // the answer may have come meanwhile
		seen = sighting{}
	}
	if seen.fault == "" || seen.progress != w.last.progress {
		w.strikes = 0
	}
	if seen.fault != "" {
		w.strikes++
	}
	if received := w.socket.received.Load(); received != w.received || looked && seen.fault == "" {
		w.received, w.proven = received, w.ticked
	}
	if moves := w.socket.moves.Load(); moves != w.moves {
		w.moves, w.moved = moves, began
	}
	w.last, w.ticked = seen, began
	switch {
	case w.ctx.Err() != nil:
	case w.strikes == strikesAllowed:
		w.abandon(seen.fault)
	case w.at.silencedSince(w.proven):
		w.timer.Reset(w.period / haste)
	default:
		w.timer.Reset(time.Until(began.Add(w.period)))
	}
	return nil
}

// stalled reports that someone has waited since the last tick, in vain.
func (w *watcher) stalled() bool {
	s := w.socket
	return s.readers.Load()+s.writers.Load() > 0 && s.moves.Load() == w.moves
}

// sessionSQL reads the state of the session with a token. Its role can always see that much.
const sessionSQL = `SET statement_timeout = 0; SET ROLE NONE; SET search_path = pg_catalog, pg_temp;
SELECT a.state, a.wait_event, concat_ws(' ', a.state_change, a.query_start,
	(SELECT bytes_processed FROM pg_stat_progress_copy c WHERE c.pid = a.pid))
FROM pg_stat_activity a WHERE pid IN (SELECT pid %s)`

func (w *watcher) look() sighting {
	results, err := w.ask(fmt.Sprintf(sessionSQL, LockSession.HoldersSQL(w.socket.token)))
	switch {
	case err == nil:
		return w.judge(results[len(results)-1].Rows)
	case w.ctx.Err() != nil:
		return sighting{}
	case Code(err) == "" && worthAnotherHost(err):
		return sighting{fault: "a new connection failed too: " + plainCause(err)}
	}
	// Perhaps the server is full, or the password has changed. That is no reason to end a session that may be working.
	cause := plainCause(err)
	if cause != w.last.progress {
		slog.Warn("still waiting for a server, and cannot ask it why", "database", w.endpoint.String(), "cause", cause)
	}
	return sighting{progress: cause}
}

func (w *watcher) ask(sql string) ([]*pgconn.Result, error) {
	conn, err := w.endpoint.logIn(w.ctx, w.at, 1, func(Driver) {})
	if err != nil {
		return nil, err
	}
	defer Close(conn)
	ctx, cancel := w.endpoint.shareOfTime(w.ctx, 1)
	defer cancel()
	w.at.doubt() // the wait may be for a lock that an orphan holds
	w.at.endOrphans(ctx, conn.PgConn())
	results, err := conn.PgConn().Exec(ctx, sql).ReadAll()
	if err != nil && ctx.Err() != nil {
		return nil, os.ErrDeadlineExceeded
	}
	return results, err
}

// judge finds fault if each side is waiting for the other.
func (w *watcher) judge(rows [][][]byte) sighting {
	if len(rows) == 0 {
		return sighting{fault: "the server no longer has the session"}
	}
	state, event, progress := string(rows[0][0]), strings.ToLower(string(rows[0][1])), string(rows[0][2])
	waitsForUs := false
	switch event {
	case "clientread":
		// In the midst of a COPY or a pipeline it may be waiting for rows that we have yet to get ourselves.
		waitsForUs = strings.HasPrefix(state, "idle") || w.socket.asked.Load() || w.socket.writers.Load() > 0
	case "clientwrite", "walsenderwritedata":
		waitsForUs = true
	case "walsenderwaitforwal":
		waitsForUs, progress = true, "" // it would answer the reader's pings
	}
	if !waitsForUs {
		return sighting{}
	}
	return sighting{fault: "the server is waiting too, so the network has lost something", progress: progress}
}

func (w *watcher) abandon(fault string) {
	var lost error = &UserError{
		What:  "gave up a connection to " + w.endpoint.String(),
		Cause: fmt.Sprintf("%s was silent for %s, and %s", hostAndPort(w.at.Host), time.Since(w.moved).Round(time.Second), fault),
		Err:   &connectError{errors.New("silent connection")},
	}
	slog.Warn(lost.Error()) // the driver may report only that the connection is closed
	w.socket.abandoned.Store(&lost)
	// The caller may be a command that is about to exit, so release what the session holds before it hears.
	if !w.at.silent.Load() {
		_, _ = w.ask(endSessionsSQL([]int32{w.socket.token})) // the next connection tries again
	}
	w.at.doubt()
	w.at.silenced.Store(new(time.Now()))
	_ = w.socket.Close() // wakes whoever waits
}
