package pg

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// LockTimeout is the longest that an application can queue behind Waybill's wait for a lock.
	LockTimeout = 250 * time.Millisecond

	lockPatience = 5 * time.Minute

	// frozenAfter is how long the process may be silent before the server takes its locks back.
	frozenAfter = 20 * time.Second
)

// ShortLocksSQL makes the present transaction wait at most LockTimeout for any
// lock, and has the server end it if the process stops sending or reading.
// A statement may still run for as long as it needs.
var ShortLocksSQL = fmt.Sprintf(
	"SET LOCAL lock_timeout = %d; SET LOCAL idle_in_transaction_session_timeout = %d; SET LOCAL tcp_user_timeout = %[2]d",
	LockTimeout.Milliseconds(), frozenAfter.Milliseconds())

// WithShortLocks runs work in a transaction that waits at most LockTimeout for
// any lock, and tries again after a pause in which the application runs freely.
// work must not wait for anything but this connection: see ShortLocksSQL.
// what completes the phrase "waiting for a lock to ...".
func WithShortLocks(ctx context.Context, conn *pgx.Conn, what string, work func(pgx.Tx) error) error {
	begin := pgx.TxOptions{BeginQuery: "BEGIN; " + ShortLocksSQL}
	return RetryLocked(ctx, what, func() error { return pgx.BeginTxFunc(ctx, conn, begin, work) })
}

// ChangeWithShortLocks is WithShortLocks in two round trips, for work that takes a lock, looks, and then runs the SQL that decide returns.
func ChangeWithShortLocks(ctx context.Context, conn *pgx.Conn, what, lock string, decide func(Querier) (sql string, err error)) error {
	var sql string
	look := func(q Querier) (err error) {
		sql, err = decide(q)
		return err
	}
	return RetryLocked(ctx, what, func() error {
		return Transact(ctx, conn, []Step{Do(ctx, "BEGIN; "+ShortLocksSQL+";"+lock), look}, func() ([]Step, error) { return []Step{Do(ctx, sql)}, nil })
	})
}

// ExecWithShortLocks is WithShortLocks for one step of a longer transaction, which keeps the locks.
func ExecWithShortLocks(ctx context.Context, tx pgx.Tx, what, sql string) error {
	var usual string
	if err := tx.QueryRow(ctx, "SHOW lock_timeout").Scan(&usual); err != nil {
		return err
	}
	sql = fmt.Sprintf("SET LOCAL lock_timeout = %d; %s; SET LOCAL lock_timeout = %s", LockTimeout.Milliseconds(), sql, Literal(usual))
	return RetryLocked(ctx, what, func() error {
		return pgx.BeginFunc(ctx, tx, func(step pgx.Tx) error {
			_, err := step.Exec(ctx, sql)
			return err
		})
	})
}

// ReadAndUnlock runs work, which only reads, waiting at most LockTimeout for any
// lock. It then gives up the locks that work took, which inside a snapshot's
// transaction would otherwise hold up the application's DDL for as long as that lasts.
func ReadAndUnlock(ctx context.Context, conn *pgx.Conn, work func() error) error {
	begin, end := readingSQL(conn.PgConn())
	_, err := conn.Exec(ctx, begin)
	if err != nil {
		return err
	}
	err = work()
	if _, endErr := conn.Exec(ctx, end); endErr != nil {
		Close(conn) // or it would keep them
		return cmp.Or(err, endErr)
	}
	return err
}

func readingSQL(conn *pgconn.PgConn) (begin, end string) {
	if conn.TxStatus() == 'I' {
		return "BEGIN; " + ShortLocksSQL, "ROLLBACK"
	}
	return "SAVEPOINT waybill_read; " + ShortLocksSQL, "ROLLBACK TO waybill_read; RELEASE waybill_read"
}

// ReadAtOnce is ReadWithShortLocks in one round trip, for queries that each return one value.
func ReadAtOnce(ctx context.Context, conn *pgx.Conn, what string, queries []string) (answers []Answer, err error) {
	begin, end := readingSQL(conn.PgConn())
	err = RetryLocked(ctx, what, func() error {
		replies, err := Exchange(ctx, conn.PgConn(), begin, strings.Join(queries, ";"), end)
		if err != nil {
			return err
		}
		if replies[2].Err != nil {
			Close(conn) // or it would keep the locks
		}
		answers = replies[1].Results
		return cmp.Or(replies[0].Err, replies[1].Err, replies[2].Err)
	})
	return answers, err
}

// ReadWithShortLocks is ReadAndUnlock that tries again, as WithShortLocks does.
func ReadWithShortLocks(ctx context.Context, conn *pgx.Conn, what string, work func() error) error {
	return RetryLocked(ctx, what, func() error { return ReadAndUnlock(ctx, conn, work) })
}

// RetryLocked calls try again for as long as it gives way to a lock, up to five minutes.
func RetryLocked(ctx context.Context, what string, try func() error) error {
	deadline := time.Now().Add(lockPatience)
	for attempt := 0; ; attempt++ {
		err := try()
		if !Locked(err) {
			return err
		}
		if time.Now().After(deadline) {
			return &UserError{
				What:  "could not " + what,
				Cause: fmt.Sprintf("another session held a lock for %s", lockPatience),
				Next:  "find its transaction in pg_stat_activity, let it end, and try again",
				Err:   err,
			}
		}
		if attempt%10 == 2 {
			slog.Info("waiting for a lock to " + what)
		}
		if err := Sleep(ctx, Backoff(attempt, LockTimeout/2, 3*time.Second)); err != nil {
			return fmt.Errorf("waiting for a lock to %s: %w", what, err)
		}
	}
}

// Backoff is a jittered pause that doubles with each attempt, from first up to limit.
func Backoff(attempt int, first, limit time.Duration) time.Duration {
	pause := min(first<<min(attempt, 20), limit)
	return pause/2 + rand.N(pause/2+1)
}

// Sleep waits for d, or returns the reason that ctx ended.
func Sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
