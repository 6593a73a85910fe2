package pg

import (
	"errors"
	"io"
	"net"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// The SQLSTATEs that Waybill branches on.
const (
	UniqueViolation       = "23505"
	InvalidSchemaName     = "3F000"
	DeadlockDetected      = "40P01"
	InsufficientPrivilege = "42501"
	UndefinedColumn       = "42703"
	UndefinedObject       = "42704"
	DuplicateObject       = "42710"
	UndefinedFunction     = "42883"
	UndefinedTable        = "42P01"
	TooManyConnections    = "53300"
	ObjectInUse           = "55006"
	LockNotAvailable      = "55P03"
	QueryCanceled         = "57014"
	WrongShard            = "WB001" // a write to a range that the shard does not own

	inFailedTransaction  = "25P02"
	invalidAuthorization = "28000"
	cannotConnectNow     = "57P03"
)

// UserError says what failed, why, and what to do next.
type UserError struct {
	What  string
	Cause string // Err's text stands in when this is empty
	Next  string
	Err   error
}

func (e *UserError) Error() string {
	text := e.What
	if e.Cause != "" {
		text += ": " + e.Cause
	} else if e.Err != nil {
		text += ": " + e.Err.Error()
	}
	if e.Next != "" {
		text += "; " + e.Next
	}
	return text
}

func (e *UserError) Unwrap() error { return e.Err }

type connectError struct{ error }

func (e *connectError) Unwrap() error { return e.error }

// Code is the SQLSTATE of err, or "" if no server raised it.
func Code(err error) string {
	if serverErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return serverErr.Code
	}
	return ""
}

// Missing reports that a statement named a schema, table or function that does not exist.
func Missing(err error) bool {
	code := Code(err)
	return code == UndefinedTable || code == InvalidSchemaName || code == UndefinedFunction
}

// Locked reports that a statement gave way to another session's lock.
func Locked(err error) bool { return Code(err) == LockNotAvailable || Code(err) == DeadlockDetected }

// Unavailable reports that err is about reaching a server, not about a statement.
func Unavailable(err error) bool {
	_, connecting := errors.AsType[*connectError](err)
	_, network := errors.AsType[*net.OpError](err)
	code := Code(err)
	return connecting || network || strings.HasPrefix(code, "08") && code != "08P01" || strings.HasPrefix(code, "57P") ||
		errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, pgconn.ErrConnClosed)
}
