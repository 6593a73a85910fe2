package node

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"waybill/internal/job"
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

// runner keeps one reader, group or topic running for as long as it is assigned.
type runner struct {
	id       string
	work     func(context.Context) error
	assigned chan context.Context // holds a term that has yet to be served

	mu      sync.Mutex
	status  JobStatus
	endTerm context.CancelFunc // nil while not assigned
}

func newRunner(id string, work func(context.Context) error) *runner {
	return &runner{id: id, work: work, assigned: make(chan context.Context, 1), status: JobStatus{ID: id, State: Elsewhere}}
}

// assign starts or ends the job's term on this node. It does not block.
func (j *runner) assign(ctx context.Context, here bool) {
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
func (j *runner) run(ctx context.Context) {
	for {
		select {
		case term := <-j.assigned:
			j.serve(term)
		case <-ctx.Done():
			return
		}
	}
}

func (j *runner) serve(term context.Context) {
	defer j.report(Elsewhere, nil)
	attempt := func(ctx context.Context) error {
		j.report(Running, nil)
		return cmp.Or(j.work(ctx), errors.New("it ended unasked")) // a job has no end of its own
	}
	_ = job.Run(term, job.Patiently, attempt, func(f job.Failure) error { // it ends only with the term
		slog.Error("job failed", "job", j.id, "error", f.Err, "retry_in", f.Pause.Round(time.Millisecond).String())
		j.report(Retrying, f.Err)
		return nil
	})
}

func (j *runner) report(state JobState, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.status.State, j.status.Error = state, ""
	if err != nil {
		j.status.Error = err.Error()
		j.status.Restarts++
	}
}

func (j *runner) currentStatus() JobStatus {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.status
}
