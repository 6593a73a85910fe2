package reshard

import (
	"context"
	"fmt"

	"waybill/internal/pg"
	"waybill/internal/site"
)

// Abort undoes the move of the range that holds a key, unless its old owner has been fenced.
func Abort(ctx context.Context, s site.Site, key Key) error {
	current, err := s.Load(ctx)
	if err != nil {
		return err
	}
	p, at, err := key.locate(current)
	if err != nil {
		return err
	}
	r := p.Ranges[p.Find(at)]
	if r.Move == nil {
		return &pg.UserError{What: fmt.Sprintf("range %s of %s is not moving", p.Key.FormatInterval(r.Interval), p.Name), Next: "to see the moves, run " + ListCommand(s)}
	}
	m, err := newMover(s, p, r, r.Move.From, r.Move.To)
	if err != nil {
		return err
	}
	defer m.owner.release(ctx)
	if r.Move.Phase != site.Copying {
		return &pg.UserError{
			What: fmt.Sprintf("it is too late to abort the move of %s", m), Cause: m.from.Name + " has been fenced",
			Next: "you can move the range back after finishing with " + m.moveCommand(),
		}
	}
	return m.abort(ctx)
}

func (m *mover) abort(ctx context.Context) error {
	// The old owner first: its log stops growing even if the other shard is gone
	// for good. That is safe in any phase, since a move that resumes compares afresh.
	if err := m.connect(ctx, &m.from); err != nil {
		return err
	}
	if err := m.owner.acquire(ctx, m.String(), m.from.Endpoint); err != nil {
		return err
	}
	if err := m.log().stop(ctx); err != nil {
		return err
	}
	if err := m.own(ctx); err != nil {
		return err
	}
	// Only now, with every lease, can the phase no longer change.
	if err := m.edit(ctx, func(*site.Editor) error { return nil }); err != nil {
		return err
	}
	if err := m.deleteRange(ctx, m.to, "deleting the copy on "+m.to.Name); err != nil {
		return err
	}
	return m.end(ctx)
}
