package state

import (
	"errors"
	"fmt"

	"waybill/internal/capture"
	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/link/share"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// The errors that more than one part of a link acts on.
var (
	ErrNoLink  = errors.New("no link joins these databases") // every target shard was read, and none knows it
	ErrDropped = errors.New("the link was dropped")
	ErrPaused  = fmt.Errorf("the link is paused; %w", job.ErrStandBy)
	ErrRestart = errors.New("starting again from the stored position")
)

// Refusal is an error that trying again cannot mend.
type Refusal struct{ Err error }

func (r Refusal) Error() string { return r.Err.Error() }
func (r Refusal) Unwrap() error { return r.Err }

// Passing reports an error that is part of normal work: the next session knows better.
func Passing(err error) bool {
	for _, passing := range []error{
		ErrRestart, share.ErrTargetMoving, reconcile.ErrRewritten, schema.ErrChanged,
		capture.ErrTakenBack, capture.ErrNeedsText, capture.ErrPublicationGone, capture.ErrSlotGone,
	} {
		if errors.Is(err, passing) {
			return true
		}
	}
	return job.Lost(err) || pg.Locked(err) || pg.Code(err) == pg.ObjectInUse
}

// Lasting is err, unless it is passing or comes of an outage, which the lane itself reports.
func Lasting(err error) error {
	if pg.Unavailable(err) || Passing(err) {
		return nil
	}
	return err
}

// Halt is a lane that cannot go on until someone acts.
type Halt struct {
	Spec  Spec
	State cursor.State // Blocked, Held or Stuck

	// Reason is stored without advice, since each reader may know the link by another file or address.
	Reason string
}

func (h *Halt) Error() string {
	switch h.State {
	case cursor.Blocked:
		return h.Reason + "; mend the target, or run " + h.Spec.Command("skip")
	case cursor.Held:
		return h.Reason + "; bring the right database back, or fail over to the target; if this source is right, run " +
			h.Spec.Command("resync", "--accept-source")
	}
	return h.Reason
}
