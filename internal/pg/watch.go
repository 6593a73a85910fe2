package pg

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"

	"waybill/internal/task"
)

const heartbeat = frozenAfter / 4

// processKey tells this process's sessions from those of other processes.
var processKey = rand.Int32()

// markProcessSQL ends the settings of every session. Nobody ever waits for this lock.
var markProcessSQL = fmt.Sprintf("; SELECT pg_catalog.pg_advisory_lock_shared(%d, %d)", LockProcess, processKey)

// watchSQL ends this process's transactions, unless it is cancelled in time.
var watchSQL = fmt.Sprintf(`DO $$ BEGIN -- frees Waybill's locks if its process freezes
  PERFORM pg_sleep(%f);
  PERFORM pg_terminate_backend(pid) FROM pg_stat_activity
  WHERE usename = session_user AND datname = current_database() AND pid <> pg_backend_pid()
    AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid) = (%d, %d))
    AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'relation');
EXCEPTION WHEN query_canceled THEN END $$`, frozenAfter.Seconds(), LockProcess, processKey)

// WatchLocks has the server take back this process's locks in the database if
// the process freezes before it calls stop or ctx ends. It is for work that
// WithShortLocks cannot cover: no timeout ends a session that waits for its client
// inside COPY or a pipeline, and a healthy one may wait long for another database.
//
// So a further session counts down on the server, and a live process keeps restarting the count.
func (e Endpoint) WatchLocks(ctx context.Context) (stop func()) {
	address := e.WithoutSecrets()
	watches.Lock()
	w := watches.byAddress[address]
	if w == nil {
		w = e.startWatch(context.WithoutCancel(ctx))
		watches.byAddress[address] = w
	}
	w.users++
	watches.Unlock()
	select {
	case <-w.armed:
	case <-ctx.Done():
	}
	leave := sync.OnceFunc(w.leave)
	forget := context.AfterFunc(ctx, leave)
	return func() {
		forget()
		leave()
	}
}

// watches has one session for all of this process's work in a database.
var watches = struct {
	sync.Mutex
	byAddress map[string]*lockWatch
}{byAddress: map[string]*lockWatch{}}

type lockWatch struct {
	users int
	left  time.Time // by its last user
	armed <-chan struct{}
	stop  func()
}

func (e Endpoint) startWatch(ctx context.Context) *lockWatch {
	arming, arm := context.WithCancel(ctx)
	return &lockWatch{armed: arming.Done(), stop: task.Background(ctx, func(ctx context.Context) {
		defer arm()
		for ctx.Err() == nil {
			err := e.watch(ctx, arm)
			arm() // the work goes on without it, and reports an outage itself
			slog.Debug("stopped watching for a freeze", "database", e.String(), "cause", err)
			_ = Sleep(ctx, heartbeat) // the loop looks at ctx
		}
	})}
}

// leave keeps the watch for a moment, as Release does a session.
func (w *lockWatch) leave() {
	watches.Lock()
	defer watches.Unlock()
	w.users--
	w.left = time.Now()
	time.AfterFunc(spareFor, func() { stopWatches(spareFor) })
}

// StopIdleWatches is for work that needs VACUUM to free rows at once, which a watch's snapshot prevents.
func StopIdleWatches() { stopWatches(0) }

// stopWatches stops those that have had no user for some time.
func stopWatches(unusedFor time.Duration) {
	var stopping task.WaitGroup
	watches.Lock()
	for address, w := range watches.byAddress {
		if w.users == 0 && time.Since(w.left) >= unusedFor {
			delete(watches.byAddress, address)
			stopping.Go(w.stop)
		}
	}
	watches.Unlock()
	stopping.Wait()
}

func (e Endpoint) watch(ctx context.Context, armed func()) error {
	conn, err := e.ConnectWith(ctx, func(d Driver) {
		d.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
			return &pgconn.DeadlineContextWatcherHandler{Conn: conn.Conn(), DeadlineDelay: LockTimeout}
		}
	}, "SET client_connection_check_interval = '250ms'") // closing must end the count too, or a lost cancellation would end healthy work
	if err != nil {
		return err
	}
	defer Close(conn)
	for err == nil && ctx.Err() == nil {
		err = countDown(ctx, conn, armed)
	}
	return err
}

// countDown runs watchSQL, and cancels it after one heartbeat or when ctx ends.
func countDown(ctx context.Context, conn *pgx.Conn, armed func()) error {
	limit, cancel := context.WithTimeout(ctx, 2*heartbeat)
	defer cancel()
	result := conn.PgConn().Exec(limit, watchSQL)
	armed()
	beat, endBeat := context.WithTimeout(ctx, heartbeat)
	defer endBeat()
	count := task.Go(result.Close)
	select {
	case <-count.Done():
		return count.Wait()
	case <-beat.Done():
	}
	request, endRequest := context.WithTimeout(context.WithoutCancel(ctx), cancelGrace)
	defer endRequest()
	_ = conn.PgConn().CancelRequest(request) // if it is lost, the limit closes the connection
	return count.Wait()
}
