package test

import (
	"os"
	"syscall"
	"testing"

	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// demoIn runs the demo in a temporary folder of its own, and returns a check that it has left nothing there.
func demoIn(t *testing.T) (*harness.Process, func()) {
	dir, err := os.MkdirTemp("", "demo-")
	pgtest.Must(t, err)
	t.Cleanup(func() { pgtest.Must(t, os.RemoveAll(dir)) })
	pgtest.Must(t, os.Chmod(dir, 0o755)) // under root, the servers run as another user
	w := harness.New(t)
	w.Env = []string{"TMPDIR=" + dir}
	return w.Start("demo"), func() {
		for _, folder := range []string{dir, w.Dir} {
			if left, err := os.ReadDir(folder); err != nil || len(left) > 0 {
				t.Errorf("the demo left %v (%v)", left, err)
			}
		}
	}
}

func TestDemo(t *testing.T) {
	t.Parallel()
	demo, requireClean := demoIn(t)
	for _, scene := range []string{"== 2.", "== 4.", "== 6.", "== 7."} { // each wait has its own patience
		demo.AwaitOutput(scene)
	}
	if result := demo.Wait(); result.Status != 0 {
		t.Fatal(result.Output())
	}
	requireClean()
}

func TestInterruptedDemoCleansUp(t *testing.T) {
	t.Parallel()
	for _, moment := range []string{"Starting", "waybill run"} {
		demo, requireClean := demoIn(t)
		demo.AwaitOutput(moment)
		demo.Signal(syscall.SIGINT)
		requireText(t, demo.Wait().Stderr, "interrupted")
		requireClean()
	}
}
