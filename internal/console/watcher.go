package console

import (
	"context"
	"sync"
	"time"

	"waybill/internal/link/health"
	"waybill/internal/pg"
	"waybill/internal/task"
	"waybill/internal/timers"
)

const (
	// However many people watch, a database is asked no more often than this.
	freshFor      = time.Second
	groupFreshFor = 10 * time.Second // a group's status lists its cold store

	readTimeout    = 7 * time.Second // within Prometheus's default scrape timeout
	sampleInterval = 5 * time.Second
)

// watcher reads statuses when they are asked for, and keeps the links' history.
type watcher struct {
	sources sources
	history *history

	links  []*cached[health.Status]
	sites  []*cached[Site]
	groups []*cached[Group]
	topics []*cached[timers.Status]
}

func newWatcher(s sources) *watcher {
	w := &watcher{
		sources: s, history: newHistory(),
		links: cacheAll(s.links, freshFor), sites: cacheAll(s.sites, freshFor),
		groups: cacheAll(s.groups, groupFreshFor), topics: cacheAll(s.topics, freshFor),
	}
	for _, c := range w.links {
		c.onRead = func(status health.Status) { w.history.add(time.Now(), status) }
	}
	return w
}

// status reads all parts side by side, so those that are unreachable share one timeout.
func (w *watcher) status(ctx context.Context) Status {
	var reading task.WaitGroup
	s := Status{
		Links: getAll(ctx, &reading, w.links), Sites: getAll(ctx, &reading, w.sites),
		Groups: getAll(ctx, &reading, w.groups), Topics: getAll(ctx, &reading, w.topics),
	}
	reading.Wait()
	s.GeneratedAt, s.Node = time.Now().UTC(), w.sources.node()
	s.Concerns = concernsOf(s)
	return s
}

// sample keeps the history going while nobody looks.
func (w *watcher) sample(ctx context.Context) {
	for pg.Sleep(ctx, sampleInterval) == nil {
		task.Each(w.links, func(_ int, c *cached[health.Status]) error { // a panic is logged, and costs one sample
			c.get(ctx)
			return nil
		})
	}
}

type cached[T any] struct {
	read     func(context.Context) T
	onRead   func(T)
	freshFor time.Duration

	mu     sync.Mutex
	value  T
	readAt time.Time
}

func cacheAll[T any](readers []func(context.Context) T, freshFor time.Duration) []*cached[T] {
	var all []*cached[T]
	for _, read := range readers {
		all = append(all, &cached[T]{read: read, onRead: func(T) {}, freshFor: freshFor})
	}
	return all
}

// getAll returns a slice that is filled once reading is done.
func getAll[T any](ctx context.Context, reading *task.WaitGroup, all []*cached[T]) []T {
	values := make([]T, len(all))
	for i, c := range all {
		reading.Go(func() { values[i] = c.get(ctx) })
	}
	return values
}

func (c *cached[T]) get(ctx context.Context) T {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.readAt) < c.freshFor {
		return c.value
	}
	limited, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	value := c.read(limited)
	if ctx.Err() == nil { // a caller that hung up says nothing about the database
		c.value, c.readAt = value, time.Now()
		c.onRead(value)
	}
	return value
}
