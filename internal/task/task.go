// Package task starts goroutines whose panics become errors.
//
// Invariant: a panic ends the job whose goroutine raised it, and no other. A test
// in internal/layers holds every other package to starting its goroutines here.
package task

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"

	"golang.org/x/sync/errgroup"
)

// ErrPanic is wrapped by the error that a panic has become.
var ErrPanic = errors.New("panic")

// OnlyPanic returns err if it comes of a panic, and otherwise nil. A loop inside
// a job rides out other errors, but must not go on with what a panic left half done.
func OnlyPanic(err error) error {
	if errors.Is(err, ErrPanic) {
		return err
	}
	return nil
}

// Guard calls work, and returns its panic as an error.
func Guard(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("panic", "cause", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("%w: %v", ErrPanic, cause)
		}
	}()
	return work()
}

// Group is goroutines that end together. The zero value is ready for use.
type Group errgroup.Group

func (g *Group) group() *errgroup.Group { return (*errgroup.Group)(g) }

// WithContext returns a Group, and a context that ends at its first error or with Wait.
func WithContext(ctx context.Context) (*Group, context.Context) {
	group, ctx := errgroup.WithContext(ctx)
	return (*Group)(group), ctx
}

// SetLimit makes Go wait while this many goroutines are running.
func (g *Group) SetLimit(n int) { g.group().SetLimit(n) }

// Go starts work.
func (g *Group) Go(work func() error) { g.group().Go(func() error { return Guard(work) }) }

// Wait waits for all of the group, and returns the first error.
func (g *Group) Wait() error { return g.group().Wait() }

// WaitGroup is goroutines that return no error. The zero value is ready for use.
type WaitGroup struct{ group Group }

// Go starts work.
func (w *WaitGroup) Go(work func()) { w.group.Go(func() error { work(); return nil }) }

// Wait waits for all of them. If one panicked, so does Wait, as if the caller had done that work itself.
func (w *WaitGroup) Wait() {
	if err := w.group.Wait(); err != nil {
		panic(err)
	}
}

// Each runs work on all items at once, and returns each one's error. A failure does not cut the others short.
func Each[T any](items []T, work func(i int, item T) error) []error {
	failures := make([]error, len(items))
	var running sync.WaitGroup
	for i, item := range items {
		running.Go(func() { failures[i] = Guard(func() error { return work(i, item) }) })
	}
	running.Wait()
	return failures
}

// Task is one goroutine.
type Task struct {
	done chan struct{}
	err  error
}

// Go starts work. The caller must Wait for it.
func Go(work func() error) *Task {
	t := &Task{done: make(chan struct{})}
	go func() {
		defer close(t.done)
		t.err = Guard(work)
	}()
	return t
}

// Background runs work beside the caller, which must call stop. That ends work's context, and waits.
func Background(ctx context.Context, work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running WaitGroup
	running.Go(func() { work(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

// Done is closed once the work has ended.
func (t *Task) Done() <-chan struct{} { return t.done }

// Wait returns the work's error once it has ended.
func (t *Task) Wait() error {
	<-t.done
	return t.err
}

// Signal wakes whoever waits on a channel that has room for one, unless that is done already.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
