package console

import (
	"context"
	"errors"
	"time"

	"waybill/internal/link"
	"waybill/internal/link/undo"
	"waybill/internal/reshard"
	"waybill/internal/site"
	"waybill/internal/timers"
)

// How much the page lists.
const (
	shownDeadLetters  = 10
	shownTransactions = 5
	recently          = 24 * time.Hour
)

// Extras is the answer of /api/extras: what costs more to read than a status, and bears on no verdict.
// Each map is by the name of a topic, a site or a link, and lacks those that have not been read.
type Extras struct {
	DeadLetters map[string]DeadLetters `json:"dead_letters"`
	Sizes       map[string]Sizes       `json:"sizes"`
	Large       map[string]Large       `json:"large_transactions"`
}

// DeadLetters are a topic's earliest, without their payloads.
type DeadLetters struct {
	Messages []timers.Message `json:"messages"`
	More     bool             `json:"more"`
	Error    string           `json:"error,omitempty"`
}

// Sizes are a site's ranges as range list prints them.
type Sizes struct {
	reshard.Listing
	MeasuredAt time.Time `json:"measured_at"`
	Error      string    `json:"error,omitempty"`
}

// Large are a link's recent large transactions, newest first. A link that keeps no history has none.
type Large struct {
	Transactions []undo.Transaction `json:"transactions"`
	More         bool               `json:"more"`
	Incomplete   bool               `json:"incomplete"` // the history has a gap, or some of it could not be read
	Error        string             `json:"error,omitempty"`
}

// readers read one kind of extra, by name.
type readers[T any] map[string]func(context.Context) T

// extra is nil until it has been read.
type extra[T any] map[string]*cached[*T]

type extraCaches struct {
	deadLetters extra[DeadLetters]
	sizes       extra[Sizes]
	large       extra[Large]
}

func newExtraCaches(s sources, start func(func(context.Context))) extraCaches {
	return extraCaches{
		deadLetters: cacheExtra(s.deadLetters, listPace, start),
		sizes:       cacheExtra(s.sizes, sizePace, start),
		large:       cacheExtra(s.large, listPace, start),
	}
}

func cacheExtra[T any](all readers[T], p pace, start func(func(context.Context))) extra[T] {
	caches := extra[T]{}
	for name, read := range all {
		one := source[*T]{read: func(ctx context.Context) *T { return new(read(ctx)) }}
		caches[name] = cacheAll([]source[*T]{one}, p, start, func(*T, string) *T { return nil })[0]
	}
	return caches
}

// ask starts the reads that are due, and returns a function that collects the values.
func (e extra[T]) ask(patience time.Duration) func() map[string]T {
	for _, c := range e {
		c.ask()
	}
	return func() map[string]T {
		values := map[string]T{}
		for name, c := range e {
			if value := c.get(patience); value != nil {
				values[name] = *value
			}
		}
		return values
	}
}

func (c extraCaches) read(patience time.Duration) Extras {
	deadLetters, sizes, large := c.deadLetters.ask(patience), c.sizes.ask(patience), c.large.ask(patience)
	return Extras{DeadLetters: deadLetters(), Sizes: sizes(), Large: large()}
}

func readDeadLetters(ctx context.Context, spec timers.Spec) DeadLetters {
	listing, err := timers.List(ctx, spec, timers.Selection{Dead: true}, shownDeadLetters)
	for i := range listing.Messages {
		listing.Messages[i].Payload = nil
	}
	return DeadLetters{listing.Messages, listing.More, errorText(err)}
}

func readSizes(ctx context.Context, s site.Site) Sizes {
	listing, err := reshard.Measure(ctx, s)
	return Sizes{listing, time.Now().UTC(), errorText(err)}
}

func readLarge(ctx context.Context, spec link.Spec) Large {
	listing, err := undo.List(ctx, spec, undo.Query{Since: time.Now().Add(-recently), OnlyLarge: true, Limit: shownTransactions})
	if errors.Is(err, undo.ErrNotKept) {
		return Large{}
	}
	return Large{listing.Transactions, listing.More, len(listing.Gaps)+len(listing.Warnings) > 0, errorText(err)}
}
