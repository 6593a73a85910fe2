package pg

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"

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
// the process freezes before it calls stop. It is for work that WithShortLocks
// cannot cover: no timeout ends a session that waits for its client inside COPY
// or a pipeline, and a healthy one may wait long for another database.
//
// So a further session counts down on the server, and a live process keeps restarting the count.
func (e Endpoint) WatchLocks(ctx context.Context) (stop func()) {
	arming, arm := context.WithCancel(ctx)
	stop = task.Background(ctx, func(ctx context.Context) {
		defer arm()
		for ctx.Err() == nil {
			err := e.watch(ctx, arm)
			arm() // the work goes on without it, and reports an outage itself
			slog.Debug("stopped watching for a freeze", "database", e.String(), "cause", err)
			_ = Sleep(ctx, heartbeat) // the loop looks at ctx
		}
	})
	<-arming.Done()
	return stop
}

func (e Endpoint) watch(ctx context.Context, armed func()) error {
	config := e.Config()
	config.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.DeadlineContextWatcherHandler{Conn: conn.Conn(), DeadlineDelay: LockTimeout}
	}
	conn, err := e.ConnectWith(ctx, config)
	if err != nil {
		return err
	}
	defer Close(conn)
	// Closing the connection must end the count too, or a lost cancellation would end healthy work.
	_, err = conn.Exec(ctx, "SET client_connection_check_interval = '250ms'")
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
