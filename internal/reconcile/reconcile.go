// Package reconcile copies, compares and mends tables: the one mechanism behind
// the first copy, recovery, verification and repair.
//
// Invariant: rows are compared by their stored bytes and addressed by their
// place in the heap. No verdict and no write depends on a type's equality, a
// collation's order or an index, since any of those may be what is wrong.
package reconcile

import (
	"context"
	"errors"
	"fmt"

	"waybill/internal/history"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/rows"
)

// ErrRewritten means that a table was truncated, rewritten, renamed or altered
// after the snapshot, which can no longer read it. Take a new one.
var ErrRewritten = errors.New("it was rewritten, renamed or altered after the snapshot")

// TableError is a failure to copy or mend one table.
type TableError struct {
	Table pg.Name
	Err   error

	doing, lane string
}

func (e *TableError) Error() string {
	return fmt.Sprintf("%s table %s (%s): %v", e.doing, e.Table, e.lane, e.Err)
}

func (e *TableError) Unwrap() error { return e.Err }

// Side is one database, as of Snapshot. A zero Snapshot means its present state.
type Side struct {
	Endpoint pg.Endpoint
	Snapshot pg.Export
}

// Scope is some rows of one leaf table, which has the same name on both sides.
type Scope struct {
	Table pg.Name
	View  rows.View // nil is every row

	// Rule is the part of those rows that the source offers. The target's are read whole, so any others are extra.
	Rule *rows.Rule

	materialized bool // it is a materialized view, as are then all of its job's scopes
}

func (s Scope) view() rows.View {
	if s.View == nil {
		return rows.All
	}
	return s.View
}

// Rows reads the scope on either side. It calls the table t.
func (s Scope) Rows() rows.Query {
	return rows.Query{From: "ONLY " + s.Table.SQL() + " t", View: s.view()}
}

// offered reads the scope on the source.
func (s Scope) offered() rows.Query { return s.Rows().And(s.Rule.View()) }

// from is the FROM and WHERE clauses that read the scope on one side.
func (s Scope) from(on *session) string {
	if on.isSource {
		return " FROM " + s.offered().SQL()
	}
	return " FROM " + s.Rows().SQL()
}

// Job reconciles a target with a source. Its writers ignore Target.Snapshot,
// and expect nobody else to write to their scopes meanwhile.
type Job struct {
	Source, Target Side
	Origin         pg.Origin
	Saver          *history.Saver  // keeps the rows that are overwritten or deleted; nil keeps none
	Gauge          *progress.Gauge // nil if no status shows the work

	// Workers is the number of connections to each side; 0 picks one. With 1,
	// the servers start no parallel workers either.
	Workers int

	// Throttle, if set, is told of rows that are about to be written, and may wait.
	Throttle func(ctx context.Context, rows int) error

	// Guard is SQL that runs in every write transaction, after the marker. It
	// raises an error if this process no longer owns the job.
	Guard string

	rangePages int64 // in place of leastRangePages, for tests
}

func (j Job) throttle(ctx context.Context, rows int) error {
	if j.Throttle == nil {
		return nil
	}
	return j.Throttle(ctx, rows)
}

// Outcome counts the rows that were written to the target.
type Outcome struct {
	Inserted int64 `json:"inserted"`
	Updated  int64 `json:"updated"`
	Deleted  int64 `json:"deleted"`
	Saved    int64 `json:"saved"`
}

// Rows is the number of rows inserted, updated or deleted.
func (o Outcome) Rows() int64 { return o.Inserted + o.Updated + o.Deleted }

// Add counts other's rows too.
func (o *Outcome) Add(other Outcome) {
	o.Inserted += other.Inserted
	o.Updated += other.Updated
	o.Deleted += other.Deleted
	o.Saved += other.Saved
}
