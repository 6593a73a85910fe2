package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"time"

	"waybill/internal/pg"
)

const (
	firstRetry = time.Second
	lastRetry  = 30 * time.Second

	// settled is how long a job must run for its earlier failures to be forgotten.
	settled = time.Minute
)

// JobState is what this node is doing about a job.
type JobState string

// The states of a job.
const (
	Running   JobState = "running"   // at work, or standing by for the job's lock
	Retrying  JobState = "retrying"  // it failed, and will be started again
	Elsewhere JobState = "elsewhere" // etcd has not given it to this node
)

// JobStatus is one job as this node sees it.
type JobStatus struct {
	ID       string   `json:"id"`
	State    JobState `json:"state"`
	Restarts int64    `json:"restarts"`
	Error    string   `json:"error,omitempty"` // why it is retrying
}

// job keeps one reader, group or topic running for as long as it is assigned.
type job struct {
	id       string
	work     func(context.Context) error
	assigned chan context.Context // holds a term that has yet to be served

	mu      sync.Mutex
	status  JobStatus
	endTerm context.CancelFunc // nil while not assigned
}

func newJob(id string, work func(context.Context) error) *job {
	return &job{id: id, work: work, assigned: make(chan context.Context, 1), status: JobStatus{ID: id, State: Elsewhere}}
}

// assign starts or ends the job's term on this node. It does not block.
func (j *job) assign(ctx context.Context, here bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case here && j.endTerm == nil:
		var term context.Context
		term, j.endTerm = context.WithCancel(ctx)
		j.assigned <- term
	case !here && j.endTerm != nil:
		j.endTerm()
		j.endTerm = nil
		select {
		case <-j.assigned:
		default:
		}
	}
}

// run serves terms one after another, so a job never runs twice in one process.
func (j *job) run(ctx context.Context) {
	for {
		select {
		case term := <-j.assigned:
			j.serve(term)
		case <-ctx.Done():
			return
		}
	}
}

func (j *job) serve(term context.Context) {
	defer j.report(Elsewhere, nil)
	for failures := 0; ; failures++ {
		j.report(Running, nil)
		began := time.Now()
		err := j.attempt(term)
		if term.Err() != nil {
			return
		}
		if time.Since(began) > settled {
			failures = 0
		}
		pause := pg.Backoff(failures, firstRetry, lastRetry)
		slog.Error("job failed", "job", j.id, "error", err, "retry_in", pause.Round(time.Millisecond).String())
		j.report(Retrying, err)
		if pg.Sleep(term, pause) != nil {
			return
		}
	}
}

// attempt never returns nil: a job has no end of its own.
func (j *job) attempt(ctx context.Context) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("job panicked", "job", j.id, "stack", string(debug.Stack()))
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	if err := j.work(ctx); err != nil {
		return err
	}
	return errors.New("it ended unasked")
}

func (j *job) report(state JobState, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.status.State, j.status.Error = state, ""
	if err != nil {
		j.status.Error = err.Error()
		j.status.Restarts++
	}
}

func (j *job) currentStatus() JobStatus {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.status
}
