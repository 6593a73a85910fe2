package cli

import (
	"io"
	"sync"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"waybill/internal/progress"
)

// screen is standard error: log lines, above the bars of any running tasks.
type screen struct {
	out io.Writer

	mu    sync.Mutex
	bars  *mpb.Progress // nil while no task runs, so that an idle screen is not redrawn
	tasks map[*barTask]bool
}

func (s *screen) Write(line []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bars != nil {
		return printable{s.bars}.Write(line)
	}
	return printable{s.out}.Write(line)
}

type barTask struct {
	*meter
	screen *screen
	bar    *mpb.Bar
}

// Start shows a bar with the task's rate and the time left.
func (s *screen) Start(name string, total int64, unit progress.Unit) progress.Task {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bars == nil {
		s.bars, s.tasks = mpb.New(mpb.WithOutput(s.out), mpb.WithAutoRefresh()), map[*barTask]bool{}
	}
	t := &barTask{meter: newMeter(name, total, unit), screen: s}
	var style mpb.BarFillerBuilder = mpb.SpinnerStyle().PositionLeft()
	if total > 0 {
		style = mpb.BarStyle()
	}
	// Given a total at its start, a bar would end on reaching what is only an estimate.
	t.bar = s.bars.New(0, style, mpb.BarWidth(30),
		mpb.PrependDecorators(decor.Name(t.name, decor.WCSyncWidthR)),
		mpb.AppendDecorators(decor.Any(func(decor.Statistics) string { return t.figures() })))
	t.bar.SetTotal(total, false)
	s.tasks[t] = true
	return t
}

func (t *barTask) figures() string {
	text := t.amount(t.done.Load()) + "  " + t.rate()
	if left, known := t.left(); known {
		text += "  " + left.String() + " left"
	}
	return text
}

func (t *barTask) Add(n int64) { t.bar.SetCurrent(t.done.Add(n)) }

func (t *barTask) Done() {
	t.screen.mu.Lock()
	running := t.screen.remove(t)
	t.screen.mu.Unlock()
	if running {
		t.logEnd()
	}
}

func (s *screen) remove(t *barTask) (running bool) {
	if !s.tasks[t] {
		return false
	}
	delete(s.tasks, t)
	t.bar.Abort(true)
	if len(s.tasks) == 0 {
		s.bars.Wait()
		s.bars = nil
	}
	return true
}

// close takes down the bars of tasks that never ended.
func (s *screen) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for t := range s.tasks {
		s.remove(t)
	}
}
