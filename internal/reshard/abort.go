package reshard

import (
	"context"
	"fmt"
	"log/slog"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/serial"
	"waybill/internal/site"
)

// Abort undoes the move of the range that holds a key, unless its new owner has opened.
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
	if r.Move.Phase == site.Cleaning {
		return &pg.UserError{
			What: fmt.Sprintf("it is too late to abort the move of %s", m), Cause: m.to.Name + " owns it now",
			Next: "you can move the range back after finishing with " + m.moveCommand(),
		}
	}
	m.owner.ousts = true
	return m.abort(ctx)
}

// reopen gives a closed range back to its old owner, in a new epoch. The editor has read every shard's
// map under its lock, and so knows that the new owner has not opened, even if a commit's answer was lost.
func (m *mover) reopen(ctx context.Context) error {
	return m.edit(ctx, func(e *site.Editor) error {
		r := m.in(site.Copying)
		r.Epoch++
		err := m.commit(ctx, e, m.from.Name, r, func(tx pgx.Tx, _ *site.Map) error {
			return site.WriteBarrier(ctx, tx, m.barrier(serial.Open, r.Epoch, m.from.Name))
		})
		if err != nil {
			return err
		}
		return e.Fence(ctx)
	})
}

// tryToReopen follows a failure behind the fence. If it fails too, the move's error says that the range has no owner.
func (m *mover) tryToReopen(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), ownerPatience)
	defer cancel()
	if err := m.reopen(ctx); err != nil {
		slog.Debug("cannot give the range back to its old owner", "range", m.String(), "error", err)
	}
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
	if m.r.Closed() {
		if err := m.reopen(ctx); err != nil {
			return err
		}
	}
	if err := m.deleteRange(ctx, m.to, "deleting the copy on "+m.to.Name); err != nil {
		return err
	}
	return m.end(ctx)
}
