package console

import (
	"maps"
	"sync"
	"time"

	"waybill/internal/link/health"
	"waybill/internal/progress"
)

const historySpan = time.Hour

// sample is one point of a link's charts. What is not known is null.
type sample struct {
	Time          int64    `json:"time"` // Unix milliseconds
	LagSeconds    *float64 `json:"lag_seconds"`
	RowsPerSecond *float64 `json:"rows_per_second"`

	rows     int64
	counting string
}

// charts are the last hour of each link, in memory.
type charts struct {
	mu      sync.Mutex
	samples map[string][]sample
}

func newCharts() *charts { return &charts{samples: map[string][]sample{}} }

func (h *charts) add(now time.Time, status health.Status) {
	h.mu.Lock()
	defer h.mu.Unlock()
	samples := h.samples[status.Name]
	next := sample{Time: now.UnixMilli(), LagSeconds: status.LagSeconds}
	next.rows, next.counting = rowsWritten(status)
	if len(samples) > 0 {
		last := samples[len(samples)-1]
		if next.counting != "" && next.counting == last.counting && next.rows >= last.rows && next.Time > last.Time {
			next.RowsPerSecond = new(float64((next.rows - last.rows) * 1000 / (next.Time - last.Time)))
		}
	}
	for len(samples) > 0 && samples[0].Time < now.Add(-historySpan).UnixMilli() {
		samples = samples[1:]
	}
	h.samples[status.Name] = append(samples, next)
}

// all may share the slices, because a stored sample is never written again.
func (h *charts) all() map[string][]sample {
	h.mu.Lock()
	defer h.mu.Unlock()
	return maps.Clone(h.samples)
}

// rowsWritten is a count that rises with a link's writes, and what it counts. That is "" if it is not known.
// A first copy's rows join the stored total all at once, at its end, which would look like a burst of work.
func rowsWritten(status health.Status) (rows int64, counting string) {
	switch p := status.Progress; {
	case p != nil && p.Activity == progress.Copying:
		return p.RowsDone, "copied"
	case status.TargetUnread || status.SafeTime == nil:
		return 0, ""
	}
	return status.RowsApplied, "applied"
}
