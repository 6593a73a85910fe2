package cli

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/task"
)

const progressLogInterval = 5 * time.Second

// meter measures one task.
type meter struct {
	name    string
	unit    progress.Unit
	total   int64 // an estimate, or 0
	started time.Time
	done    atomic.Int64
}

func newMeter(name string, total int64, unit progress.Unit) *meter {
	return &meter{name: oneLine(name), unit: unit, total: total, started: time.Now()}
}

func (m *meter) Add(n int64) { m.done.Add(n) }

func (m *meter) amount(n int64) string {
	if m.unit == progress.Bytes {
		return byteSize(n)
	}
	if n == 1 {
		return "1 " + strings.TrimSuffix(string(m.unit), "s")
	}
	return humanize.Comma(n) + " " + string(m.unit)
}

func byteSize(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

func (m *meter) perSecond() float64 {
	return float64(m.done.Load()) / max(time.Since(m.started).Seconds(), 1e-3)
}

func (m *meter) rate() string { return m.amount(int64(m.perSecond())) + "/s" }

// left is the time to go. It is unknown before any work, and past the estimate.
func (m *meter) left() (time.Duration, bool) {
	done := m.done.Load()
	if done <= 0 || done >= m.total {
		return 0, false
	}
	seconds := min(float64(m.total-done)/m.perSecond(), 1e9)
	return time.Duration(seconds+1) * time.Second, true
}

func (m *meter) logProgress() {
	attributes := []any{"done", m.amount(m.done.Load()), "rate", m.rate()}
	if left, known := m.left(); known {
		attributes = append(attributes, "of", m.amount(m.total), "left", left.String())
	}
	slog.Info(m.name, attributes...)
}

// logEnd keeps brief tasks, of which there may be thousands, for --verbose.
func (m *meter) logEnd() {
	log, took := slog.Info, time.Since(m.started)
	if took < time.Second {
		log = slog.Debug
	}
	log(m.name, "done", m.amount(m.done.Load()), "took", took.Round(time.Millisecond).String())
}

// progressLog reports tasks as log lines, for when nobody watches a terminal.
type progressLog struct{}

type loggedTask struct {
	*meter
	end func()
}

func (t loggedTask) Done() { t.end() }

func (progressLog) Start(name string, total int64, unit progress.Unit) progress.Task {
	m := newMeter(name, total, unit)
	stop := task.Background(context.Background(), func(ctx context.Context) {
		for pg.Sleep(ctx, progressLogInterval) == nil {
			m.logProgress()
		}
	})
	return loggedTask{m, sync.OnceFunc(func() {
		stop()
		m.logEnd()
	})}
}
