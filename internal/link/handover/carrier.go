package handover

import (
	"cmp"
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/preflight"
	"waybill/internal/schema"
)

// Carrier is something that crosses at a switchover. Only Drain and Open keep clients waiting.
type Carrier interface {
	Check(context.Context) ([]pg.Finding, error) // changes nothing; a finding or an error is a refusal
	Prepare(context.Context) error               // the slow part, before the fence
	Drain(context.Context) error                 // behind the fence
	Open(context.Context) error                  // after the decision, and again if that run was cut short
}

// carriers lists them in the order of their steps.
func (m *move) carriers() []Carrier {
	if m.Ended() {
		return []Carrier{contents{m}, shards{m}, topics{m}}
	}
	return []Carrier{contents{m}, shards{m}, topics{m}, wayBack{m}}
}

func (m *move) carry(ctx context.Context, step func(Carrier, context.Context) error) error {
	for _, c := range m.carriers() {
		if err := step(c, ctx); err != nil {
			return err
		}
	}
	return nil
}

// contents is all that the link's readers carry: rows, schema, sequences and roles.
type contents struct{ *move }

func (c contents) Check(ctx context.Context) ([]pg.Finding, error) { return c.findings(ctx) }

func (c contents) Prepare(ctx context.Context) error {
	return c.follower.each("prepare the fence", func(_ int, conn *pgx.Conn) error {
		if err := c.Last.Fence().Install(ctx, conn); err != nil {
			return err
		}
		// A session's first run of these takes a round trip more, and fills its caches.
		if _, err := c.Last.Fence().Witness(ctx, conn); err != nil {
			return err
		}
		_, err := schema.Fingerprint(ctx, conn)
		return err
	})
}

func (c contents) Drain(ctx context.Context) error {
	if err := c.old.Settle(ctx, state.Patience{NoOwner: true}); err != nil {
		return fmt.Errorf("wait for the target to catch up: %w", err)
	}
	return nil
}

func (c contents) Open(ctx context.Context) error {
	if err := c.stopRetired(ctx); err != nil {
		return err
	}
	return c.release(ctx)
}

// wayBack is the reverse link.
type wayBack struct{ *move }

func (w wayBack) Check(ctx context.Context) ([]pg.Finding, error) {
	if err := preflight.Check(ctx, newSuccessor(w.Spec, w.Last).link.Checking(true)).Err(); err != nil {
		return nil, fmt.Errorf("the reverse link could not run, and only --one-way does without it: %w", err)
	}
	return nil, nil
}

func (w wayBack) Prepare(ctx context.Context) error {
	if err := w.awaitWriters(ctx, w.leader); err != nil {
		return err
	}
	w.reverse = newSuccessor(w.Spec, w.Last)
	if err := w.fenceLeader(ctx); err != nil {
		return err
	}
	return w.reverse.prepare(ctx)
}

// fenceLeader matters before a first switchover, when the target has no fence yet. A client that the old source
// refuses may try the target at once, and a write from before the reverse link's start would never come back.
func (w wayBack) fenceLeader(ctx context.Context) error {
	_, writer := w.Titles()
	return w.leader.each("fence the target", func(_ int, conn *pgx.Conn) error {
		if err := w.Last.Fence().Install(ctx, conn); err != nil {
			return err
		}
		return w.Last.Fence().Raise(ctx, conn, writer, cmp.Or(w.options.Timeout, writerPatience))
	})
}

func (wayBack) Drain(context.Context) error { return nil }

// Open marks the link's start, unless an earlier run made the decision: the new leader may have been written since.
func (w wayBack) Open(ctx context.Context) (err error) {
	if w.reverse != nil {
		w.Last.Starts, err = w.reverse.mark(ctx, w.leader)
	}
	return err
}
