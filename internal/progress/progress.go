// Package progress lets long work report how far it is, without knowing
// whether a terminal, a log or nobody is watching.
package progress

import "context"

// Unit is what a task counts.
type Unit string

// The units that reporters know how to print.
const (
	Bytes Unit = "bytes"
	Rows  Unit = "rows"
	Steps Unit = "steps"
)

// Reporter shows tasks.
type Reporter interface {
	// Start begins a task. total is an estimate, or 0 if there is none.
	Start(name string, total int64, unit Unit) Task
}

// Task is one piece of work. Its methods are safe for concurrent use.
type Task interface {
	Add(n int64)
	// Done ends the task, whether or not it succeeded.
	Done()
}

type reporterKey struct{}

// With returns a context whose tasks go to r.
func With(ctx context.Context, r Reporter) context.Context {
	return context.WithValue(ctx, reporterKey{}, r)
}

// Start begins a task on the context's reporter, if it has one.
func Start(ctx context.Context, name string, total int64, unit Unit) Task {
	if r, ok := ctx.Value(reporterKey{}).(Reporter); ok {
		return r.Start(name, total, unit)
	}
	return unwatched{}
}

type unwatched struct{}

func (unwatched) Add(int64) {}
func (unwatched) Done()     {}
