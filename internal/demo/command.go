package demo

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"waybill/internal/localpg"
)

// stopGrace is how long a command may take to end after SIGTERM.
const stopGrace = 5 * time.Second

// waybill shows a command and its output, which it also returns. Any other exit status than want is a failure.
func (s *stage) waybill(want int, line string) string {
	s.say("  $ waybill %s", line)
	output := s.unseen(want, line)
	s.show(output)
	return output
}

// unseen is waybill without the showing.
func (s *stage) unseen(want int, line string) string {
	if s.err != nil {
		return ""
	}
	var stdout, stderr strings.Builder
	cmd := s.command(s.ctx, line)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		s.fail(err)
	} else if status := cmd.ProcessState.ExitCode(); status != want {
		s.fail(fmt.Errorf("waybill %s exited %d, not %d:\n%s%s", line, status, want, &stdout, &stderr))
	}
	return stdout.String()
}

// background shows a command, and runs it until stop is called or the demo ends.
func (s *stage) background(line string) (stop func()) {
	s.say("  $ waybill %s &", line)
	ctx, cancel := context.WithCancel(context.Background())
	var log strings.Builder
	cmd := s.command(ctx, line)
	cmd.Stderr = &log
	if s.err == nil {
		s.fail(cmd.Start())
	}
	stop = sync.OnceFunc(func() {
		cancel()
		_ = cmd.Wait() // the scenes' checks judge what it did
		if s.failed && log.Len() > 0 {
			fmt.Fprintf(s.out, "\nThe log of waybill %s:\n%s", line, &log)
		}
	})
	s.atEnd(func() error { stop(); return nil })
	return stop
}

// command splits a line at spaces. Single quotes around a word are dropped, and $NAME is a database's URL.
func (s *stage) command(ctx context.Context, line string) *exec.Cmd {
	words := strings.Fields(line)
	for i, word := range words {
		words[i] = os.Expand(strings.Trim(word, "'"), func(name string) string { return s.variables[name] })
	}
	cmd := exec.CommandContext(ctx, s.program, words...)
	cmd.Dir, cmd.Env = s.dir, os.Environ()
	for name, url := range s.variables {
		cmd.Env = append(cmd.Env, name+"="+url)
	}
	cmd.SysProcAttr = localpg.Detached()
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = stopGrace
	return cmd
}
