// River runs the peer of the timers benchmark. It is a module of its own, so
// that Waybill does not depend on it.
//
//	river -url URL -jobs N -after D [-work]
//
// It installs River, inserts jobs that are scheduled for D later, and with -work
// also runs them on a worker that does nothing. It prints the nanoseconds taken.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

// jobsPerTransaction is the same on Waybill's side.
const jobsPerTransaction = 5000

type reminder struct {
	Order int `json:"order"`
}

func (reminder) Kind() string { return "reminder" }

func main() {
	url := flag.String("url", "", "an empty database")
	jobs := flag.Int("jobs", 0, "how many to insert")
	after := flag.Duration("after", time.Second, "how long after its insertion a job is due")
	work := flag.Bool("work", false, "also run the jobs")
	flag.Parse()
	elapsed, err := run(context.Background(), *url, *jobs, *after, *work)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(elapsed.Nanoseconds())
}

func run(ctx context.Context, url string, jobs int, after time.Duration, work bool) (time.Duration, error) {
	pool, err := pgxpool.New(ctx, url+"&pool_max_conns=16")
	if err != nil {
		return 0, err
	}
	defer pool.Close()
	driver := riverpgxv5.New(pool)
	migrator, err := rivermigrate.New(driver, nil)
	if err != nil {
		return 0, err
	}
	if _, err := migrator.Migrate(ctx, rivermigrate.DirectionUp, nil); err != nil {
		return 0, err
	}
	worked := make(chan struct{})
	client, err := river.NewClient(driver, config(jobs, worked))
	if err == nil && work {
		err = client.Start(ctx)
	}
	if err != nil {
		return 0, err
	}

	began := time.Now()
	for first := 0; first < jobs; first += jobsPerTransaction {
		batch := make([]river.InsertManyParams, min(jobsPerTransaction, jobs-first))
		options := &river.InsertOpts{ScheduledAt: time.Now().Add(after)}
		for i := range batch {
			batch[i] = river.InsertManyParams{Args: reminder{first + i}, InsertOpts: options}
		}
		if _, err := client.InsertManyFast(ctx, batch); err != nil {
			return 0, err
		}
	}
	if work {
		<-worked
		err = client.Stop(ctx) // stores the last completions
	}
	return time.Since(began), err
}

// config is tuned for throughput: many workers, and almost no pause between fetches.
func config(jobs int, worked chan<- struct{}) *river.Config {
	var count atomic.Int64
	workers := river.NewWorkers()
	river.AddWorker(workers, river.WorkFunc(func(context.Context, *river.Job[reminder]) error {
		if count.Add(1) == int64(jobs) {
			close(worked)
		}
		return nil
	}))
	return &river.Config{
		Workers: workers, Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 2000}},
		FetchCooldown: 2 * time.Millisecond, FetchPollInterval: 20 * time.Millisecond,
		Logger: slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
	}
}
