package progress

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"
)

// Activity is a kind of work on tables.
type Activity string

// The activities.
const (
	Copying     Activity = "copying"
	Recovering  Activity = "recovering"
	Reconciling Activity = "reconciling"
	Verifying   Activity = "verifying"
)

// Figures is how far some work on tables has come.
type Figures struct {
	Activity    Activity `json:"activity"`
	TablesDone  int64    `json:"tables_done"`
	TablesTotal int64    `json:"tables_total"`
	RowsDone    int64    `json:"rows_done"`
	RowsTotal   int64    `json:"rows_total"`   // an estimate, never below RowsDone
	SecondsLeft *float64 `json:"seconds_left"` // nil before any row, and past the estimate
}

// Share corrects the estimates of a copy that takes only one of so many shares of each table's rows.
func (f Figures) Share(shares int) *Figures {
	if f.Activity != Copying || f.TablesDone == f.TablesTotal {
		return &f
	}
	whole := f.RowsTotal
	f.RowsTotal = max(f.RowsDone, whole/int64(shares))
	if f.SecondsLeft == nil || f.RowsTotal == f.RowsDone {
		f.SecondsLeft = nil
	} else {
		f.SecondsLeft = new(math.Ceil(*f.SecondsLeft * float64(f.RowsTotal-f.RowsDone) / float64(whole-f.RowsDone)))
	}
	return &f
}

// Sum adds up work on shares of the same tables, which goes on side by side. Either may be nil.
func Sum(a, b *Figures) *Figures {
	if a == nil {
		return b
	}
	if b == nil {
		return a
	}
	sum := &Figures{
		Activity: a.Activity, TablesDone: min(a.TablesDone, b.TablesDone), TablesTotal: max(a.TablesTotal, b.TablesTotal),
		RowsDone: a.RowsDone + b.RowsDone, RowsTotal: a.RowsTotal + b.RowsTotal,
	}
	for _, part := range []*Figures{a, b} {
		switch {
		case part.TablesDone == part.TablesTotal:
		case part.SecondsLeft == nil:
			sum.SecondsLeft = nil
			return sum
		case sum.SecondsLeft == nil || *part.SecondsLeft > *sum.SecondsLeft:
			sum.SecondsLeft = part.SecondsLeft
		}
	}
	return sum
}

// Gauge keeps a job's work on tables for its status. It is safe for concurrent use, and a nil one keeps nothing.
type Gauge struct {
	mu      sync.Mutex
	running []*Tables
	ended   *Tables
}

// Tables is a Task that counts tables as well as rows.
type Tables struct {
	task  Task
	gauge *Gauge
	began time.Time

	mu      sync.Mutex
	figures Figures
}

// Start begins work on some tables, and shows it on the context's reporter too.
func (g *Gauge) Start(ctx context.Context, activity Activity, where string, tables int, rows int64) *Tables {
	t := &Tables{
		task: Start(ctx, string(activity)+" "+where, rows, Rows), gauge: g, began: time.Now(),
		figures: Figures{Activity: activity, TablesTotal: int64(tables), RowsTotal: rows},
	}
	if g != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.running = append(g.running, t)
	}
	return t
}

// Read returns the oldest work that is running, or else the last that ended, or else nil.
func (g *Gauge) Read() (figures *Figures, running bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.running) > 0 {
		return g.running[0].read(), true
	}
	if g.ended == nil {
		return nil, false
	}
	figures = g.ended.read()
	figures.SecondsLeft = nil // of whatever comes after the rows
	return figures, false
}

// Clear forgets the work that has ended.
func (g *Gauge) Clear() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.ended = nil
}

// Add counts rows.
func (t *Tables) Add(rows int64) { t.Finish(0, rows) }

// Finish counts tables that are done, and those of their rows that Add has not counted.
func (t *Tables) Finish(tables int, rows int64) {
	t.task.Add(rows)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.figures.TablesDone += int64(tables)
	t.figures.RowsDone += rows
}

// Done ends the work, whether or not it succeeded.
func (t *Tables) Done() {
	t.task.Done()
	if g := t.gauge; g != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.running, g.ended = slices.DeleteFunc(g.running, func(other *Tables) bool { return other == t }), t
	}
}

func (t *Tables) read() *Figures {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := t.figures
	if f.RowsDone > f.RowsTotal || f.TablesDone == f.TablesTotal {
		f.RowsTotal = f.RowsDone
	}
	if f.RowsDone > 0 && f.RowsDone < f.RowsTotal {
		left := time.Since(t.began).Seconds() * float64(f.RowsTotal-f.RowsDone) / float64(f.RowsDone)
		f.SecondsLeft = new(float64(int64(left) + 1))
	}
	return &f
}
