package apply

import (
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// ErrDrift reports that Apply found no row to update or delete, and committed nothing.
var ErrDrift = errors.New("the target lacks a row that the source changed")

// MismatchError reports a target table that cannot take a relation's changes.
type MismatchError struct {
	Table  pg.Name
	Source change.OID
	Detail string
}

func (e *MismatchError) Error() string {
	return fmt.Sprintf("table %s on the target does not fit the source's changes: %s", e.Table, e.Detail)
}

// RejectedError reports rows that the target refused, and will refuse again
// until someone changes it.
type RejectedError struct {
	Table  pg.Name
	Source change.OID
	Key    string // such as (id)=(7), or empty if it is not known
	Err    error
}

func (e *RejectedError) Error() string {
	if e.Key == "" {
		return fmt.Sprintf("the target rejected a change to %s: %v", e.Table, e.Err)
	}
	return fmt.Sprintf("the target rejected a change to %s at %s: %v", e.Table, e.Key, e.Err)
}

func (e *RejectedError) Unwrap() error { return e.Err }

// refusal tells an error that the rows caused from one that the moment did.
func refusal(err *pgconn.PgError) bool {
	switch err.Code {
	case "08P01": // a binary value too short for its type
		return true
	case pg.LockNotAvailable, pg.ObjectInUse:
		return false
	}
	switch err.Code[:min(2, len(err.Code))] {
	case "08", // connection
		"25", // transaction state, such as read-only
		"26", // a prepared statement is gone
		"40", // deadlock, serialization
		"53", // disk, memory
		"57", // cancellation, shutdown
		"58", // I/O
		"72", // snapshot too old
		"XX": // corruption
		return false
	}
	return true
}

// conflict reports a unique or exclusion violation.
func conflict(err *pgconn.PgError) bool {
	return err.Code == pg.UniqueViolation || err.Code == "23P01"
}

// keyInDetail finds (id)=(7) in a conflict's detail, in any language.
func keyInDetail(err *pgconn.PgError) string {
	start, end := strings.Index(err.Detail, "("), strings.LastIndex(err.Detail, ")")
	if err.Code != pg.UniqueViolation || start < 0 || end < start {
		return ""
	}
	return err.Detail[start : end+1]
}
