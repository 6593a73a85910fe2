package handover

import (
	"context"

	"waybill/internal/link/state"
	"waybill/internal/pg"
)

// topics is the source's delayed messages.
type topics struct{ *move }

func (t topics) Check(ctx context.Context) ([]pg.Finding, error) {
	if found, err := t.hasTopics(ctx, t.follower); err != nil || !found {
		return nil, err
	}
	return t.Topics.Check(ctx, t.To, t.From)
}

// Prepare has nothing to do: catching up has brought the standbys up to date.
func (topics) Prepare(context.Context) error { return nil }

func (t topics) Drain(ctx context.Context) error {
	found, err := t.hasTopics(ctx, t.follower)
	if err == nil && !found {
		found, err = t.hasTopics(ctx, t.leader) // the standby of one that was dropped must go
	}
	if err != nil || !found {
		return err
	}
	return t.Topics.Drain(ctx, t.Last.Retired.ID, t.To, t.From)
}

func (t topics) Open(ctx context.Context) error { return t.wakeTopics(ctx) }

// hasTopics asks on sessions that are open already, so a site without topics adds next to nothing to a pause.
func (t *turn) hasTopics(ctx context.Context, on side) (bool, error) {
	if !t.CarriesTopics(t.Last.Retired) {
		return false, nil
	}
	for _, conn := range on.conns {
		if found, err := pg.HasTopics(ctx, conn); err != nil || found {
			return found, err
		}
	}
	return false, nil
}

// wakeTopics lets the new leader send and deliver. The old link's lanes must have stopped.
func (t *turn) wakeTopics(ctx context.Context) error {
	if found, err := t.hasTopics(ctx, t.leader); err != nil || !found {
		return err
	}
	return t.Topics.TakeOver(ctx, t.Last.Retired.ID, t.From)
}

// retireTopics makes standbys of the old source's topics, so that they stay silent even once its fence is gone.
func (t *turn) retireTopics(ctx context.Context) error {
	if found, err := t.hasTopics(ctx, t.follower); err != nil || !found {
		return err
	}
	return t.Topics.Follow(ctx, state.SuccessorID(t.Last.Retired.ID), t.From, t.To)
}
