// Package fault lets a test act between two steps of a job, or end it there as kill -9 would.
//
// Invariant: without With, At does nothing but log.
package fault

import (
	"context"
	"errors"
	"log/slog"
)

// ErrKilled is for a hook to return. The job must then end with no clean-up.
var ErrKilled = errors.New("killed")

type hookKey struct{}

// With returns a context under which At calls hook.
func With(ctx context.Context, hook func(step string) error) context.Context {
	return context.WithValue(ctx, hookKey{}, hook)
}

// At marks the end of a step.
func At(ctx context.Context, step string) error {
	slog.Debug("step done", "step", step)
	if hook, set := ctx.Value(hookKey{}).(func(string) error); set {
		return hook(step)
	}
	return nil
}
