package console

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"waybill/internal/lifecycle"
	"waybill/internal/link/health"
	"waybill/internal/node"
	"waybill/internal/pg"
	"waybill/internal/task"
	"waybill/internal/timers"
)

const (
	// How long a request waits for the reads that it has started.
	pagePatience   = time.Second
	scrapePatience = 5 * time.Second // within Prometheus's default timeout

	readTimeout    = 2 * time.Minute
	sampleInterval = 5 * time.Second
)

// pace says how often a part is read, and for how long its last value stands in for a read that has not ended.
type pace struct{ freshFor, silentAfter time.Duration }

var (
	linkPace  = pace{time.Second, 5 * time.Second}
	topicPace = pace{time.Second, 10 * time.Second}      // it first waits for any site that may have taken over
	groupPace = pace{10 * time.Second, 20 * time.Second} // it lists its cold store too
	listPace  = pace{10 * time.Second, 20 * time.Second}
	sizePace  = pace{5 * time.Minute, time.Minute} // it samples the shards' tables
)

// watcher reads statuses when they are asked for, each by itself, and keeps the links' history.
type watcher struct {
	node    func() node.Status
	history *charts

	starting sync.Mutex // no read starts once close has cancelled them
	reading  task.WaitGroup
	cancel   context.CancelFunc

	links  []*cached[health.Status]
	sites  []*cached[Site]
	groups []*cached[lifecycle.Status]
	topics []*cached[timers.Status]
	extras extraCaches
}

// newWatcher's reads outlast the requests that start them. The caller must close it.
func newWatcher(ctx context.Context, s sources) *watcher {
	ctx, cancel := context.WithCancel(ctx)
	w := &watcher{node: s.node, history: newCharts(), cancel: cancel}
	start := func(read func(context.Context)) {
		w.starting.Lock()
		defer w.starting.Unlock()
		if ctx.Err() != nil {
			return
		}
		w.reading.Go(func() {
			limited, cancel := context.WithTimeout(ctx, readTimeout)
			defer cancel()
			read(limited)
		})
	}
	w.links = cacheAll(s.links, linkPace, start, func(last health.Status, why string) health.Status {
		if last.Health == health.Unavailable {
			return last
		}
		return last.Unanswered(why)
	})
	w.sites = cacheAll(s.sites, linkPace, start, func(last Site, why string) Site {
		last.Error = cmp.Or(last.Error, why)
		return last
	})
	w.groups = cacheAll(s.groups, groupPace, start, func(last lifecycle.Status, why string) lifecycle.Status {
		if last.Error != "" || last.StageUnread() {
			return last
		}
		return lifecycle.Status{Name: last.Name, Error: why}
	})
	w.topics = cacheAll(s.topics, topicPace, start, func(last timers.Status, why string) timers.Status {
		if last.State == timers.Unavailable {
			return last
		}
		return timers.Status{Name: last.Name, Site: last.Site, State: timers.Unavailable, Reason: why}
	})
	for _, c := range w.links {
		w.remember(c)
	}
	w.extras = newExtraCaches(s, start)
	return w
}

func (w *watcher) close() {
	w.starting.Lock()
	w.cancel()
	w.starting.Unlock()
	w.reading.Wait()
}

// remember charts a link, and keeps what its targets have stored for when one of them is away.
func (w *watcher) remember(c *cached[health.Status]) {
	known := health.Status{TargetUnread: true}
	c.onRead = func(status health.Status) {
		if !status.TargetUnread && status.KnownAt == nil {
			known = status
		}
		w.history.add(time.Now(), status)
	}
	c.complete = func(status health.Status) health.Status { return status.Recalling(known) }
}

// status waits no longer than patience, so a part that hangs holds up no other.
func (w *watcher) status(patience time.Duration) Status {
	links, sites := askAll(w.links, patience), askAll(w.sites, patience)
	groups, topics := askAll(w.groups, patience), askAll(w.topics, patience)
	s := Status{Links: links(), Sites: sites(), Groups: groups(), Topics: topics()}
	s.GeneratedAt, s.Node = time.Now().UTC(), w.node()
	s.Concerns = Concerns(s)
	return s
}

// sample keeps the history going while nobody looks.
func (w *watcher) sample(ctx context.Context) {
	for pg.Sleep(ctx, sampleInterval) == nil {
		askAll(w.links, 0)
	}
}

// source is one part of a Status: how to read it, and what is known of it before that.
type source[T any] struct {
	blank T
	read  func(context.Context) T
}

// cached is a source that has at most one read under way.
type cached[T any] struct {
	pace
	read   func(context.Context) T
	start  func(func(context.Context))
	silent func(last T, why string) T

	// These two run under mu.
	onRead   func(T)
	complete func(T) T

	mu      sync.Mutex
	value   T
	readAt  time.Time
	askedAt time.Time
	done    chan struct{} // closed when the latest read has ended
	busy    bool
}

func cacheAll[T any](sources []source[T], p pace, start func(func(context.Context)), silent func(T, string) T) []*cached[T] {
	var all []*cached[T]
	for _, s := range sources {
		all = append(all, &cached[T]{
			pace: p, read: s.read, start: start, silent: silent, value: s.blank,
			onRead: func(T) {}, complete: func(value T) T { return value },
		})
	}
	return all
}

// askAll starts the reads that are due, and returns a function that collects the values.
func askAll[T any](all []*cached[T], patience time.Duration) func() []T {
	for _, c := range all {
		c.ask()
	}
	return func() []T {
		values := make([]T, len(all))
		for i, c := range all {
			values[i] = c.get(patience)
		}
		return values
	}
}

func (c *cached[T]) ask() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.busy || time.Since(c.readAt) < c.freshFor {
		return
	}
	done := make(chan struct{})
	c.busy, c.askedAt, c.done = true, time.Now(), done
	c.start(func(ctx context.Context) {
		var value T
		err := task.Guard(func() error {
			value = c.read(ctx)
			return nil
		})
		c.mu.Lock()
		defer c.mu.Unlock()
		if err != nil {
			value = c.silent(c.value, err.Error())
		}
		c.value, c.readAt, c.busy = value, time.Now(), false
		close(done)
		c.onRead(value)
	})
}

// get follows an ask. A value that is too old to vouch for gives way to an unknown one.
func (c *cached[T]) get(patience time.Duration) T {
	c.mu.Lock()
	done, left := c.done, patience-time.Since(c.askedAt)
	c.mu.Unlock()
	select {
	case <-done:
	case <-time.After(left):
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch waited := time.Since(c.askedAt); {
	case !c.busy:
		return c.complete(c.value)
	case waited >= c.silentAfter:
		return c.complete(c.silent(c.value, fmt.Sprintf("no answer for %s", waited.Round(time.Second))))
	case c.askedAt.Sub(c.readAt) > c.freshFor+2*sampleInterval:
		return c.complete(c.silent(c.value, awaited))
	}
	return c.complete(c.value)
}

// awaited is the reason of a part that is unknown only because nobody has asked lately.
const awaited = "waiting for its answer"
