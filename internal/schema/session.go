package schema

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// The SQLSTATEs that call for a remedy.
const (
	dependentsExist     = "2BP01"
	unsafeEnumUse       = "55P04"
	readOnlyTransaction = "25006"
)

const lockPatience = 5 * time.Minute

// session runs statements inside the target's open transaction, each under a
// savepoint. A statement that the target refuses leaves the transaction usable.
type session struct {
	ctx   context.Context
	conn  *pgconn.PgConn
	fatal error // once set, the transaction is lost and nothing more is sent

	futile map[string]error // statements that failed on the rows: slow to repeat, and sure to fail again
}

// exec runs statements as one step.
func (s *session) exec(sql string) error {
	if err := s.futile[sql]; err != nil {
		return err
	}
	_, err := s.value(sql)
	if pg.Code(err) == pg.ObjectInUse {
		// Rows applied earlier in this transaction have queued checks of a deferrable constraint.
		_, err = s.value("SET CONSTRAINTS ALL IMMEDIATE;\n" + sql + ";\nSET CONSTRAINTS ALL DEFERRED")
	}
	if plan.Rows.Covers(err) {
		s.futile[sql] = err
	}
	return err
}

// value runs statements, and returns the last one's first value, or "". Its error is fatal, or a *plan.Refusal.
func (s *session) value(sql string) (string, error) {
	step := fmt.Sprintf("SET LOCAL lock_timeout = %d;\n%s\n; SET LOCAL lock_timeout = 0; RELEASE waybill_step", pg.LockTimeout.Milliseconds(), sql)
	deadline := time.Now().Add(lockPatience)
	for attempt := 0; s.fatal == nil; attempt++ {
		// On its own: the server runs nothing of a message that has a syntax error, as a later version's SQL may.
		replies, err := pg.Exchange(s.ctx, s.conn, "SAVEPOINT waybill_step", step)
		if err == nil {
			err = replies[0].Err
		}
		if s.abort(err); err != nil {
			break
		}
		results, err := replies[1].Results, replies[1].Err
		if err == nil {
			return results[len(results)-3].Value, nil
		}
		if !refusal(err) {
			s.abort(err)
			break
		}
		s.control("ROLLBACK TO waybill_step; RELEASE waybill_step")
		if !pg.Locked(err) {
			return "", refused(err)
		}
		s.awaitLock(attempt, deadline, err)
	}
	return "", s.fatal
}

func (s *session) awaitLock(attempt int, deadline time.Time, err error) {
	if attempt%10 == 2 {
		slog.Info("waiting for a lock to change the target's schema")
	}
	if time.Now().After(deadline) {
		s.fatal = &pg.UserError{What: "could not change the target's schema", Cause: fmt.Sprintf("another session held a lock for %s", lockPatience),
			Next: "find its transaction in the target's pg_stat_activity, and let it end", Err: err}
	} else if err := pg.Sleep(s.ctx, pg.Backoff(attempt, pg.LockTimeout/2, 3*time.Second)); err != nil {
		s.fatal = fmt.Errorf("waiting for a lock to change the target's schema: %w", err)
	}
}

// control runs a statement that must not fail.
func (s *session) control(sql string) {
	if s.fatal == nil {
		s.abort(s.conn.Exec(s.ctx, sql).Close())
	}
}

// abort makes an error, if there is one, the end of the session.
func (s *session) abort(err error) {
	if err != nil && s.fatal == nil {
		s.fatal = fmt.Errorf("change the target's schema: %w", err)
	}
}

// refusal tells an error about the statement from one about the server, its resources or the connection.
func refusal(err error) bool {
	code := pg.Code(err)
	return code != "" && !pg.Unavailable(err) && !strings.HasPrefix(code, "53") && !strings.HasPrefix(code, "57") && code != "58030"
}

// refused puts the server's error in the planner's terms.
func refused(err error) *plan.Refusal {
	cause := plan.OtherCause
	switch code := pg.Code(err); {
	case strings.HasPrefix(code, "22") || strings.HasPrefix(code, "23") || strings.HasPrefix(code, "P0") || code == unsafeEnumUse:
		cause = plan.Rows
	case code == dependentsExist:
		cause = plan.Dependents
	}
	return &plan.Refusal{Cause: cause, Reason: reason(err), Err: err}
}

// reason words an error for status.
func reason(err error) string {
	if serverErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		detail, _, _ := strings.Cut(serverErr.Detail, "\n")
		if detail != "" {
			return serverErr.Message + " (" + strings.TrimSuffix(detail, ".") + ")"
		}
		return serverErr.Message
	}
	return err.Error()
}
