// Package harness runs the built binary as a user would.
//
// Invariant: no process that a test starts outlives the test.
package harness

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
)

// Binary is the path of the program under test.
var Binary = os.Getenv("WAYBILL")

// Main builds the binary, unless $WAYBILL names one, and runs the tests. Call it from TestMain.
func Main(m *testing.M) {
	// These tests mostly wait for other processes, so more of them than cores can run at once.
	_ = flag.Set("test.parallel", "4") // the flag exists, and the command line still overrides it
	os.Exit(buildAndRun(m))
}

func buildAndRun(m *testing.M) int {
	if Binary != "" {
		return pgtest.Run(m)
	}
	dir, err := os.MkdirTemp("", "waybill-test-")
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer os.RemoveAll(dir)
	Binary = filepath.Join(dir, "waybill")
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-w", "-o", Binary, "waybill/cmd/waybill")
	build.Stderr = os.Stderr
	if err := build.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "build waybill:", err)
		return 1
	}
	return pgtest.Run(m)
}

// Waybill runs commands in one working directory.
type Waybill struct {
	Dir  string   // holds waybill-data
	Args []string // added to the end of every command
	Env  []string // added to the environment

	t testing.TB
}

// New runs commands in a fresh directory, each ending in args.
func New(t testing.TB, args ...string) *Waybill { return &Waybill{Dir: t.TempDir(), Args: args, t: t} }

// Link runs commands on the link between two URLs.
func Link(t testing.TB, from, to string) *Waybill { return New(t, "--from", from, "--to", to) }

// Config runs commands with a file of the given text.
func Config(t testing.TB, yaml string) *Waybill {
	t.Helper()
	w := New(t, "-c", "waybill.yaml")
	pgtest.Must(t, os.WriteFile(filepath.Join(w.Dir, "waybill.yaml"), []byte(yaml), 0o600))
	return w
}

// Start runs a command in the background. If the test fails, its output is logged.
func (w *Waybill) Start(args ...string) *Process {
	w.t.Helper()
	cmd := exec.Command(Binary, slices.Concat(args, w.Args)...)
	cmd.Dir, cmd.Env = w.Dir, append(os.Environ(), w.Env...)
	p := Start(w.t, cmd)
	w.t.Cleanup(func() {
		if w.t.Failed() && !p.reported.Load() {
			w.t.Logf("waybill %q:\n%s", args, tail(p.Output()))
		}
	})
	return p
}

// Run runs a command to its end.
func (w *Waybill) Run(args ...string) Result {
	w.t.Helper()
	return w.Start(args...).Wait()
}

// Expect runs a command, and fails the test on any other exit status.
func (w *Waybill) Expect(status int, args ...string) Result {
	w.t.Helper()
	result := w.Run(args...)
	if result.Status != status {
		w.t.Fatalf("waybill %q exited %d, want %d:\n%s", args, result.Status, status, tail(result.Output()))
	}
	return result
}

// Must runs a command that has to succeed.
func (w *Waybill) Must(args ...string) Result {
	w.t.Helper()
	return w.Expect(0, args...)
}

// Status is the first link in status --json.
func (w *Waybill) Status() health.Status {
	w.t.Helper()
	result := w.Run("status", "--json")
	var status struct{ Links []health.Status }
	if err := json.Unmarshal([]byte(result.Stdout), &status); err != nil || len(status.Links) == 0 {
		w.t.Fatalf("status printed no link (%v):\n%s", err, result.Output())
	}
	return status.Links[0]
}

// AwaitStatus polls Status until ready accepts it.
func (w *Waybill) AwaitStatus(ready func(health.Status) bool) (status health.Status) {
	w.t.Helper()
	pgtest.Eventually(w.t, func() error {
		if status = w.Status(); !ready(status) {
			return fmt.Errorf("status is still %+v", status)
		}
		return nil
	})
	return status
}

// AwaitState polls Status until the link is in the given state.
func (w *Waybill) AwaitState(state health.State) health.Status {
	w.t.Helper()
	return w.AwaitStatus(func(s health.Status) bool { return s.State == state })
}

func tail(output string) string { return output[max(0, len(output)-6000):] }
