package harness

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"waybill/internal/localpg"
	"waybill/internal/pgtest"
)

// Result is how a process ended. Status is -1 after a signal.
type Result struct {
	Status         int
	Stdout, Stderr string
}

// Output is everything that the process printed.
func (r Result) Output() string { return r.Stdout + r.Stderr }

// Process is a program in the background.
type Process struct {
	t              testing.TB
	cmd            *exec.Cmd
	stdout, stderr buffer
	exited         chan struct{}
	reported       atomic.Bool // the test has been handed its Result
}

// Start runs any program until it ends or the test does.
func Start(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = &p.stdout, &p.stderr
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = localpg.Detached() // so that it also ends if the test binary is killed
	}
	cmd.WaitDelay = time.Second // a killed program's children may hold its output open
	pgtest.Must(t, cmd.Start())
	go func() {
		defer close(p.exited)
		_ = cmd.Wait() // Result has the exit status
	}()
	t.Cleanup(p.Kill)
	return p
}

// Output is everything that the process has printed so far.
func (p *Process) Output() string { return p.stdout.String() + p.stderr.String() }

// TakeLines removes the whole lines from what the process has printed on standard output, and returns them.
func (p *Process) TakeLines() []string {
	p.stdout.mu.Lock()
	defer p.stdout.mu.Unlock()
	whole := bytes.LastIndexByte(p.stdout.data.Bytes(), '\n') + 1
	return slices.Collect(strings.Lines(string(p.stdout.data.Next(whole))))
}

// AwaitOutput waits until the process has printed text.
func (p *Process) AwaitOutput(text string) {
	p.t.Helper()
	pgtest.Eventually(p.t, func() error {
		running := p.Running()
		if strings.Contains(p.Output(), text) {
			return nil
		}
		if !running {
			p.t.Fatalf("%s ended without printing %q:\n%s", p.cmd.Args[:2], text, tail(p.Output()))
		}
		return fmt.Errorf("%s has not printed %q", p.cmd.Args[:2], text)
	})
}

// Running reports whether the process has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(signal os.Signal) {
	_ = p.cmd.Process.Signal(signal) // it fails only if the process has ended
}

// Kill is kill -9. It returns once the process is gone.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.exited
}

// Stop sends SIGTERM and waits.
func (p *Process) Stop() Result {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}

// Wait returns when the process ends. One that hangs fails the test.
func (p *Process) Wait() Result {
	p.t.Helper()
	defer p.reported.Store(true)
	select {
	case <-p.exited:
	case <-time.After(pgtest.Patience):
		before := p.Output()
		p.Signal(syscall.SIGQUIT) // a Go program answers with its stacks
		time.AfterFunc(5*time.Second, p.Kill)
		<-p.exited
		p.t.Fatalf("%s did not end within %s:\n%s%s", p.cmd.Args[:2], pgtest.Patience, tail(before), ownFrames(p.Output()[len(before):]))
	}
	return Result{p.cmd.ProcessState.ExitCode(), p.stdout.String(), p.stderr.String()}
}

// ownFrames cuts a dump of goroutines down to the project's own lines.
func ownFrames(stacks string) string {
	var kept strings.Builder
	for line := range strings.Lines(stacks) {
		if strings.HasPrefix(line, "\t") && strings.Contains(line, "/internal/") && !strings.Contains(line, "/src/") && !strings.Contains(line, "@v") {
			place, _, _ := strings.Cut(line, " ")
			kept.WriteString(strings.TrimRight(place, "\n") + "\n")
		}
	}
	return kept.String()
}

type buffer struct {
	mu   sync.Mutex
	data bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.data.String()
}
