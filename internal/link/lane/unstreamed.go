package lane

import (
	"context"
	"errors"

	"waybill/internal/history"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/unstreamed"
)

// Large objects and the rows of extensions' tables belong to no placement, so only the home shard's lanes carry them.

// Unstreamed is the job that compares those.
func (h *Handle) Unstreamed() unstreamed.Job {
	link := h.Source.Link
	return unstreamed.Job{Job: h.Job(pg.Export{}), Link: link.ID, Selection: link.Selection(), Ignore: link.Ignored}
}

// CarryUnstreamed brings over what has changed of them. The lane may go on streaming meanwhile.
func (h *Handle) CarryUnstreamed(ctx context.Context) error {
	_, err := h.writeUnstreamed(ctx, "replaced", unstreamed.Job.Carry)
	return err
}

// CarryAnyUnstreamed is CarryUnstreamed for a caller that has read unstreamed.Activity, which mostly shows that there are none.
func (h *Handle) CarryAnyUnstreamed(ctx context.Context, activity string) error {
	if activity == "" && !h.mayHold.Load() {
		return nil
	}
	return h.CarryUnstreamed(ctx)
}

// RepairUnstreamed mends whatever differs of them.
func (h *Handle) RepairUnstreamed(ctx context.Context) (reconcile.Outcome, error) {
	return h.writeUnstreamed(ctx, "repair", unstreamed.Job.Repair)
}

func (h *Handle) writeUnstreamed(ctx context.Context, label string,
	write func(unstreamed.Job, context.Context) (reconcile.Outcome, error),
) (reconcile.Outcome, error) {
	if h.Source.Index != 0 {
		return reconcile.Outcome{}, nil
	}
	h.carrying.Lock()
	defer h.carrying.Unlock()
	h.mayHold.Store(true)
	j := h.Unstreamed()
	j.Saver, j.Retry = history.NewSaver(h.Source.Link.DataDir, label), !h.carried
	outcome, err := write(j, ctx)
	h.carried = h.carried || err == nil
	h.logSaved(outcome, j.Saver)
	return outcome, errors.Join(err, j.Saver.Close())
}

// ClaimUnstreamed is for a target that holds them already, as some earlier state of the source had them.
func (l *Lane) ClaimUnstreamed(ctx context.Context) error {
	if l.Source.Index != 0 {
		return nil
	}
	l.mayHold.Store(true)
	return unstreamed.Claim(ctx, l.Conn, l.Source.Link.ID)
}
