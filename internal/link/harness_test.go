package link

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"testing"

	"waybill/internal/link/health"
	"waybill/internal/pgtest"
	"waybill/internal/site"
)

func TestMain(m *testing.M) {
	level := slog.LevelError + 1
	if os.Getenv("WAYBILL_TEST_LOG") != "" {
		level = slog.LevelDebug
	}
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level})))
	pgtest.Main(m)
}

// pair is a link between two plain databases.
type pair struct {
	t              *testing.T
	source, target *pgtest.DB
	spec           Spec
}

func newPair(t *testing.T, schema string) *pair {
	t.Parallel()
	return pairOf(t, pgtest.Source(t), pgtest.Target(t), schema)
}

func pairOf(t *testing.T, source, target *pgtest.DB, schema string) *pair {
	source.Exec(schema)
	return &pair{t: t, source: source, target: target, spec: Spec{
		From: site.Plain(source.Endpoint("source")), To: site.Plain(target.Endpoint("target")), DataDir: t.TempDir(),
	}}
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	t.Cleanup(cancel)
	return ctx
}

// once syncs, and requires equal contents by plain SQL.
func (p *pair) once() {
	p.t.Helper()
	pgtest.Must(p.t, Once(patient(p.t), p.spec))
	pgtest.Equal(p.t, p.source, p.target)
}

// wait is once for a link that a node is running.
func (p *pair) wait() {
	p.t.Helper()
	pgtest.Must(p.t, Wait(patient(p.t), p.spec))
	pgtest.Equal(p.t, p.source, p.target)
}

// startNode runs a link until stop is called, or the test ends.
func startNode(t *testing.T, spec Spec) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := Run(ctx, spec); !errors.Is(err, context.Canceled) {
			t.Errorf("the node gave up: %v", err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	t.Cleanup(stop)
	return stop
}

func awaitStatus(t *testing.T, spec Spec, holds func(health.Status) bool) (status health.Status) {
	t.Helper()
	pgtest.Eventually(t, func() error {
		if status = health.Of(t.Context(), spec); !holds(status) {
			return fmt.Errorf("status is %s", asJSON(status))
		}
		return nil
	})
	return status
}

func asJSON[T any](value T) string {
	text, _ := json.Marshal(value) // a failure shows as an empty text
	return string(text)
}
