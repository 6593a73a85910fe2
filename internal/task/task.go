// Package task starts goroutines whose panics become errors.
//
// Invariant: a panic ends the job whose goroutine raised it, and no other. A test
// in internal/layers holds every other package to starting its goroutines here.
package task

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"

	"golang.org/x/sync/errgroup"
)

// Guard calls work, and returns its panic as an error.
func Guard(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("panic", "cause", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	return work()
}

// Group is goroutines that end together.
type Group struct{ group *errgroup.Group }

// WithContext returns a Group, and a context that ends at its first error or with Wait.
func WithContext(ctx context.Context) (*Group, context.Context) {
	group, ctx := errgroup.WithContext(ctx)
	return &Group{group}, ctx
}

// SetLimit makes Go wait while this many goroutines are running.
func (g *Group) SetLimit(n int) { g.group.SetLimit(n) }

// Go starts work.
func (g *Group) Go(work func() error) { g.group.Go(func() error { return Guard(work) }) }

// Wait waits for all of the group, and returns the first error.
func (g *Group) Wait() error { return g.group.Wait() }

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

// Done is closed once the work has ended.
func (t *Task) Done() <-chan struct{} { return t.done }

// Wait returns the work's error once it has ended.
func (t *Task) Wait() error {
	<-t.done
	return t.err
}
