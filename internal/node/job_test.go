package node

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"waybill/internal/blob"
	"waybill/internal/pg"
	"waybill/internal/task"
)

func TestAFailingJobBacksOffAndStopsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := &Node{jobs: []*runner{
			newRunner("fails", func(context.Context) error { return errors.New("no luck") }),
			newRunner("panics", func(context.Context) error { panic("a bug") }),
			newRunner("works", func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }),
		}}
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		defer cancel()
		ended := make(chan error)
		go func() { ended <- n.Run(ctx) }()

		time.Sleep(time.Minute)
		synctest.Wait()
		jobs := n.Status().Jobs
		for i, want := range []string{"no luck", "panic: a bug"} {
			if j := jobs[i]; j.State != Retrying || j.Error != want || j.Restarts < 6 || j.Restarts > 9 {
				t.Errorf("after a minute: %+v", j)
			}
		}
		if j := jobs[2]; j.State != Running || j.Restarts != 0 {
			t.Errorf("the sound job: %+v", j)
		}
		if err := <-ended; !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the node ended with %v", err)
		}
	})
}

func TestAJobThatComesBackWaitsForItsLastRunToEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var running, runs atomic.Int32
		j := newRunner("slow to stop", func(ctx context.Context) error {
			runs.Add(1)
			if running.Add(1) > 1 {
				t.Error("it runs twice at once")
			}
			defer running.Add(-1)
			<-ctx.Done()
			time.Sleep(time.Second)
			return ctx.Err()
		})
		go j.run(t.Context())
		for _, here := range []bool{true, true, false, true, false, true} {
			j.assign(t.Context(), here)
			synctest.Wait()
		}
		time.Sleep(time.Minute)
		if runs.Load() != 2 || j.currentStatus().State != Running {
			t.Errorf("%d runs, and now %+v", runs.Load(), j.currentStatus())
		}
		j.assign(t.Context(), false)
		time.Sleep(time.Minute)
		if running.Load() != 0 || j.currentStatus() != (JobStatus{ID: j.id, State: Elsewhere}) {
			t.Errorf("given away, it is %+v", j.currentStatus())
		}
	})
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type brokenStore struct{ blob.Store }

func (brokenStore) Put(context.Context, string, io.Reader, int64) error { panic("a bug") }

func TestAPanicInAnInnerGoroutineFailsOnlyItsJob(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ticks atomic.Int32
		n := &Node{jobs: []*runner{
			newRunner("stores", func(ctx context.Context) error {
				return blob.Stream(ctx, brokenStore{}, "key", func(w io.Writer) error {
					_, err := w.Write(make([]byte, 1<<20)) // waits for the goroutine that panics
					return err
				})
			}),
			newRunner("works", func(ctx context.Context) error {
				for pg.Sleep(ctx, time.Second) == nil {
					ticks.Add(1)
				}
				return ctx.Err()
			}),
		}}
		stop := task.Background(t.Context(), func(ctx context.Context) { _ = n.Run(ctx) })
		defer stop()
		time.Sleep(time.Minute)
		synctest.Wait()
		jobs := n.Status().Jobs
		if jobs[0].Error != "panic: a bug" || jobs[1].Restarts != 0 || ticks.Load() != 60 {
			t.Errorf("after %d ticks: %+v", ticks.Load(), jobs)
		}
	})
}
