package lane

import (
	"cmp"
	"context"
	"errors"

	"waybill/internal/change"
)

// ErrDetached reports a lane whose worker has ended.
var ErrDetached = errors.New("the lane stopped")

// Stop is a place in a worker's queue, between two transactions. There the worker
// does what it is sent, until it is released.
type Stop struct {
	Worker *Worker

	durable  bool
	furthest change.LSN // of the transactions that its lanes have applied; set on arrival
	arrived  chan struct{}
	work     chan func([]*Lane)
	released context.Context
	release  context.CancelCauseFunc
}

// NewStop makes a stop for Inlet.Place. With durable set, the lanes arrive only once their targets have flushed.
func (w *Worker) NewStop(durable bool) *Stop {
	s := &Stop{Worker: w, durable: durable, arrived: make(chan struct{}), work: make(chan func([]*Lane))}
	s.released, s.release = context.WithCancelCause(context.Background())
	return s
}

func (w *Worker) park(ctx context.Context, s *Stop) error {
	var lanes []*Lane
	for _, b := range w.batchers {
		l := b.lane
		if s.durable && l.undurable {
			if err := l.Store(ctx); err != nil {
				return err
			}
		}
		if last := l.Stored().Last; last.XID != 0 {
			s.furthest = max(s.furthest, last.LSN)
		}
		lanes = append(lanes, l)
	}
	w.Inlet.parked.Store(true)
	defer w.Inlet.parked.Store(false)
	close(s.arrived)
	for {
		select {
		case work := <-s.work:
			work(lanes)
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-s.released.Done():
			if cause := context.Cause(s.released); cause != errReleased { //nolint:errorlint // this very value
				return cause
			}
			return nil
		}
	}
}

var errReleased = errors.New("released")

// Await waits for the worker to arrive, and returns the furthest position that
// its lanes have applied. After a restart that can be ahead of the stream. The error may be ErrDetached.
func (s *Stop) Await(ctx context.Context) (change.LSN, error) {
	select {
	case <-s.arrived:
	case <-s.Worker.ended:
	case <-ctx.Done():
	}
	select {
	case <-s.arrived:
		return s.furthest, nil
	default:
		return 0, cmp.Or(context.Cause(ctx), ErrDetached)
	}
}

// Hold has the worker, which has arrived, run work on its lanes. work must not keep them. The error may be ErrDetached.
func (s *Stop) Hold(work func([]*Lane) error) error {
	result := make(chan error, 1)
	select {
	case s.work <- func(lanes []*Lane) { result <- work(lanes) }:
	case <-s.Worker.ended:
		return ErrDetached
	}
	select {
	case err := <-result:
		return err
	case <-s.Worker.ended:
	}
	select {
	case err := <-result:
		return err
	default:
		return ErrDetached // work panicked
	}
}

// Release lets the worker go on, now or when it arrives; or ends it, if failure is not nil. Only the first call counts.
func (s *Stop) Release(failure error) { s.release(cmp.Or(failure, errReleased)) }
