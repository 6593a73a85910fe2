package task

import (
	"errors"
	"fmt"
	"log/slog"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestAPanicBecomesTheErrorOfItsOwnWork(t *testing.T) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	boom := func() error { panic("boom") }

	group, ctx := WithContext(t.Context())
	group.Go(boom)
	group.Go(func() error { <-ctx.Done(); return nil })
	each := Each([]func() error{func() error { return nil }, boom}, func(_ int, work func() error) error { return work() })

	for _, err := range []error{group.Wait(), errors.Join(each...), Go(boom).Wait()} {
		if fmt.Sprint(err) != "panic: boom" {
			t.Errorf("got %v", err)
		}
	}
}
