package link

import (
	"context"

	"waybill/internal/preflight"
)

// Check lists what a sync would do and what stands in its way. It changes nothing.
func Check(ctx context.Context, spec Spec) *preflight.Report {
	b := orient(ctx, spec)
	l, err := find(ctx, b.Spec)
	if err != nil {
		// The checks themselves report a side that cannot be read.
		return newLink(b.Spec, stored{}, nil).check(ctx, b.last != nil)
	}
	return l.check(ctx, true)
}

func (l *link) check(ctx context.Context, linked bool) *preflight.Report {
	return preflight.Check(ctx, preflight.Input{
		From: l.From, To: l.To, Selection: l.selection(), Atomic: l.Consistency == Atomic, Linked: linked,
	})
}
