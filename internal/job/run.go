package job

import (
	"context"
	"errors"
	"time"

	"waybill/internal/pg"
	"waybill/internal/task"
)

// Policy says how soon failed work starts again. The pause doubles from First up to Last.
type Policy struct {
	First, Last time.Duration
	Settled     time.Duration // work that has lasted this long has its earlier failures forgotten
}

// The policies.
var (
	// Promptly is for streams, which lag for as long as they stand still.
	Promptly = Policy{First: 20 * time.Millisecond, Last: 3 * time.Second, Settled: 6 * time.Second}

	// Patiently is for a job that has given up by itself, which seldom mends at once.
	Patiently = Policy{First: time.Second, Last: 30 * time.Second, Settled: time.Minute}

	// Seldom is for a scheduled run, which costs much and is in no hurry.
	Seldom = Policy{First: 30 * time.Second, Last: 30 * time.Minute, Settled: 24 * time.Hour}
)

// standByPoll is how often a process asks for a job that is another's.
const standByPoll = 500 * time.Millisecond

// Failure is the end of one attempt.
type Failure struct {
	Err   error
	New   bool          // it reads differently from the one before, so it is worth a line in the log
	Pause time.Duration // until the next attempt
}

// Run calls attempt again and again, until it returns nil, ctx ends or failed
// returns an error. A panic is a failure like any other.
func Run(ctx context.Context, policy Policy, attempt func(context.Context) error, failed func(Failure) error) error {
	var last string
	for failures := 0; ; failures++ {
		began := time.Now()
		err := task.Guard(func() error { return attempt(ctx) })
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case time.Since(began) > policy.Settled:
			failures = 0
			last = ""
		}
		failure := Failure{Err: err, New: err.Error() != last, Pause: pg.Backoff(failures, policy.First, policy.Last)}
		last = err.Error()
		if errors.Is(err, ErrStandBy) {
			failures, failure.Pause = 0, standByPoll
		}
		if err := failed(failure); err != nil {
			return err
		}
		if err := pg.Sleep(ctx, failure.Pause); err != nil {
			return err
		}
	}
}
