package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	mebibyte   = 1 << 20
	memoryGoal = 256 * mebibyte
)

// sample is one run of one contender.
type sample struct {
	elapsed   time.Duration
	cpu       time.Duration // of Waybill's own process; 0 for a peer
	peakBytes int64         // likewise
	busy      time.Duration // CPU time of the whole machine
	stdout    string
}

// timed measures work in this process, or in a server.
func timed(work func() error) (sample, error) {
	began, busy := time.Now(), machineCPU()
	err := work()
	return sample{elapsed: time.Since(began), busy: machineCPU() - busy}, err
}

// waybill runs the binary to its end, and measures it as a whole process.
func (e *env) waybill(ctx context.Context, arguments ...string) (sample, error) {
	p, err := e.start(ctx, arguments...)
	if err != nil {
		return sample{}, err
	}
	return p.wait()
}

// process is the binary in the background.
type process struct {
	cmd            *exec.Cmd
	began          time.Time
	busy           time.Duration
	stdout, stderr bytes.Buffer
}

func (e *env) start(ctx context.Context, arguments ...string) (*process, error) {
	p := &process{cmd: exec.CommandContext(ctx, e.binary, arguments...)}
	p.cmd.Dir, p.cmd.Stdout, p.cmd.Stderr = e.dir, &p.stdout, &p.stderr
	if e.profiles != "" {
		e.serial++
		path, err := filepath.Abs(filepath.Join(e.profiles, fmt.Sprintf("%s-%03d-%s.prof", e.workload, e.serial, arguments[0])))
		if err == nil {
			err = os.MkdirAll(e.profiles, 0o755)
		}
		if err != nil {
			return nil, err
		}
		p.cmd.Env = append(os.Environ(), "WAYBILL_CPUPROFILE="+path)
	}
	forgetPeakMemory()
	p.began, p.busy = time.Now(), machineCPU()
	return p, p.cmd.Start()
}

// stop ends the process cleanly.
func (p *process) stop() (sample, error) {
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // if it has ended already, wait says how
	return p.wait()
}

func (p *process) wait() (sample, error) {
	if err := p.cmd.Wait(); err != nil {
		return sample{}, fmt.Errorf("waybill %s: %w\n%s%s", p.cmd.Args[1], err, &p.stdout, &p.stderr)
	}
	state := p.cmd.ProcessState
	peak := state.SysUsage().(*syscall.Rusage).Maxrss
	if runtime.GOOS != "darwin" { // which alone counts bytes
		peak *= 1024
	}
	return sample{time.Since(p.began), state.UserTime() + state.SystemTime(), peak, machineCPU() - p.busy, p.stdout.String()}, nil
}

// output runs another program, and explains its failure.
func output(cmd *exec.Cmd) (string, error) {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, &stderr)
	}
	return string(stdout), nil
}

// contender is one way to do a workload's work.
type contender struct {
	name string
	run  func() (sample, error)
}

// figure sums up a contender's runs: median times, and the highest peak of memory.
type figure struct {
	name string
	sample
	least, most time.Duration // of several runs
}

// contest is a workload's runs. The hooks, which may be nil, are not timed.
type contest struct {
	before, after func() error // around each round, in which every contender runs once
	contenders    []contender
}

// hold runs the contest, with the order reversed in every other round. It returns a figure for each contender.
func (e *env) hold(c contest) ([]figure, error) {
	samples := make([][]sample, len(c.contenders))
	for round := range e.runs {
		if c.before != nil {
			if err := c.before(); err != nil {
				return nil, err
			}
		}
		for i := range c.contenders {
			if round%2 == 1 {
				i = len(c.contenders) - 1 - i
			}
			s, err := c.contenders[i].run()
			if err != nil {
				return nil, fmt.Errorf("%s: %w", c.contenders[i].name, err)
			}
			log.Printf("  run %d: %s", round+1, figure{name: c.contenders[i].name, sample: s})
			samples[i] = append(samples[i], s)
		}
		if c.after != nil {
			if err := c.after(); err != nil {
				return nil, err
			}
		}
	}
	figures := make([]figure, len(samples))
	for i := range samples {
		figures[i] = summarize(c.contenders[i].name, samples[i])
	}
	return figures, nil
}

func summarize(name string, samples []sample) figure {
	f := figure{name: name}
	var elapsed, cpu, busy []time.Duration
	for _, s := range samples {
		elapsed, cpu, f.peakBytes = append(elapsed, s.elapsed), append(cpu, s.cpu), max(f.peakBytes, s.peakBytes)
		busy = append(busy, s.busy)
	}
	f.elapsed, f.cpu, f.busy = median(elapsed), median(cpu), median(busy)
	f.least, f.most = slices.Min(elapsed), slices.Max(elapsed)
	return f
}

func median(values []time.Duration) time.Duration {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

func percentile(values []time.Duration, percent int) time.Duration {
	slices.Sort(values)
	return values[(len(values)-1)*percent/100]
}
