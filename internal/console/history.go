package console

import (
	"maps"
	"sync"
	"time"

	"waybill/internal/link/health"
)

const historySpan = time.Hour

// sample is one point of a link's charts. What is not known is null.
type sample struct {
	Time          int64    `json:"time"` // Unix milliseconds
	LagSeconds    *float64 `json:"lag_seconds"`
	RowsPerSecond *float64 `json:"rows_per_second"`

	applied int64
	counted bool
}

// history is the last hour of each link, in memory.
type history struct {
	mu      sync.Mutex
	samples map[string][]sample
}

func newHistory() *history { return &history{samples: map[string][]sample{}} }

func (h *history) add(now time.Time, status health.Status) {
	h.mu.Lock()
	defer h.mu.Unlock()
	samples := h.samples[status.Name]
	next := sample{Time: now.UnixMilli(), LagSeconds: status.LagSeconds, applied: status.RowsApplied, counted: countersKnown(status)}
	if len(samples) > 0 {
		last := samples[len(samples)-1]
		if next.counted && last.counted && next.applied >= last.applied && next.Time > last.Time {
			next.RowsPerSecond = new(float64((next.applied - last.applied) * 1000 / (next.Time - last.Time)))
		}
	}
	for len(samples) > 0 && samples[0].Time < now.Add(-historySpan).UnixMilli() {
		samples = samples[1:]
	}
	h.samples[status.Name] = append(samples, next)
}

// all may share the slices, because a stored sample is never written again.
func (h *history) all() map[string][]sample {
	h.mu.Lock()
	defer h.mu.Unlock()
	return maps.Clone(h.samples)
}

// countersKnown is false if a shard could not be read. Its share of each total
// is then missing, and its return would look like a burst of work.
func countersKnown(status health.Status) bool {
	for _, lane := range status.Lanes {
		if !lane.Available {
			return false
		}
	}
	return status.Health != health.Unavailable
}
