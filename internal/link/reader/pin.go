package reader

import (
	"context"
	"slices"
	"time"

	"waybill/internal/link/lane"
	"waybill/internal/link/state"
)

// pinLimit is how long a move has to fence, once the lanes are pinned for it.
const pinLimit = 5 * time.Second

// servePins answers state.Inbound.Hold.
func (f *feed) servePins(ctx context.Context) error {
	for {
		if err := doze(ctx, f.pins, time.Hour); err != nil {
			return err
		}
		if slices.ContainsFunc(f.lanes(), func(h *lane.Handle) bool { return len(state.Pin.Pending(h.Lease)) > 0 }) {
			if err := f.pinTogether(ctx); err != nil {
				return err
			}
		}
	}
}

// pinTogether keeps the lanes at one durable position. The move's fence ends the session, and with it the pin.
func (f *feed) pinTogether(ctx context.Context) error {
	f.points.turn.Lock()
	defer f.points.turn.Unlock()
	r := f.points.afterHeartbeat()
	defer r.release()
	_, exact, err := f.points.await(ctx, r, state.PinPatience)
	if !exact {
		f.answerPins(ctx) // or a move that has died would have them pinned again and again
		return err
	}
	for until := time.Now(); err == nil; err = doze(ctx, f.pins, time.Until(until)) {
		if f.answerPins(ctx) {
			until = time.Now().Add(pinLimit)
		} else if !time.Now().Before(until) {
			return nil
		}
	}
	for _, s := range r.stops {
		s.Release(err)
	}
	return err
}

func (f *feed) answerPins(ctx context.Context) (asked bool) {
	for _, h := range f.lanes() {
		for _, r := range state.Pin.Pending(h.Lease) {
			asked = true
			_ = r.Answer(ctx, state.None{}, nil) // without an answer the move goes on all the same
		}
	}
	return asked
}
