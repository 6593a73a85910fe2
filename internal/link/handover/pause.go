package handover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"waybill/internal/fault"
	"waybill/internal/link/fence"
	"waybill/internal/link/reader"
	"waybill/internal/pg"
)

// These hold unless a timeout is given.
const (
	writerPatience  = 5 * time.Second  // for a transaction that is writing: before the fence, and again behind it
	blockerPatience = 20 * time.Second // for one that holds a lock which Waybill needs
	longestPause    = time.Minute
)

// fenceAndDrain is all of a switchover that can be undone. It does what it can before the fence, to keep the pause short.
func (s *switchover) fenceAndDrain(ctx context.Context, moves []*move, bound bool) error {
	ctx, refuse := context.WithCancelCause(ctx)
	defer refuse(nil)
	for _, m := range moves {
		s.helpers.Go(func() { refuse(s.blame(m, reader.SeeOut(ctx, m.Reversed()))) }) // they stand by if a node is running
	}
	watch := &blockers{patience: cmp.Or(s.Timeout, blockerPatience), refuse: refuse, open: map[string][]string{}}
	for _, databases := range byServer(moves) {
		s.helpers.Go(func() { watch.run(ctx, databases) })
	}
	err := s.prepare(ctx, moves, bound)
	if err == nil {
		err = s.pauseWrites(ctx, moves, watch)
	}
	if err != nil {
		err = cmp.Or(context.Cause(ctx), err)
	}
	if _, busy := errors.AsType[*fence.BusyError](err); busy {
		return &pg.UserError{What: "cannot switch over", Err: err, Next: "let it end, or give a longer --timeout, and try again"}
	}
	return err
}

// step takes every link through one step before any goes on.
func (s *switchover) step(ctx context.Context, moves []*move, done string, work func(*move, context.Context) error) error {
	if err := s.all(ctx, moves, work); err != nil {
		return err
	}
	return fault.At(ctx, done)
}

func (s *switchover) prepare(ctx context.Context, moves []*move, bound bool) error {
	slog.Info("catching up and comparing; writes go on")
	if err := s.step(ctx, moves, "caught up", (*move).catchUp); err != nil {
		return err
	}
	if !bound {
		if err := s.refuseFindings(ctx, moves); err != nil {
			return err
		}
	}
	if err := s.all(ctx, moves, (*move).requireEqual); err != nil {
		return err
	}
	slog.Info("preparing the fence and the new side; writes go on")
	if err := s.all(ctx, moves, (*move).prepare); err != nil {
		return err
	}
	return s.step(ctx, moves, "prepared", (*move).catchUp)
}

func (s *switchover) pauseWrites(ctx context.Context, moves []*move, watch *blockers) error {
	slog.Info("pausing writes")
	limit := cmp.Or(s.Timeout, longestPause)
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	s.pausedAt = time.Now()
	s.resumed = slices.ContainsFunc(moves, func(m *move) bool { return m.resumed })
	err := s.drain(limited, moves)
	_, named := errors.AsType[*fence.BusyError](err)
	if err == nil || named || !errors.Is(limited.Err(), context.DeadlineExceeded) {
		return err
	}
	if busy := watch.seen(); busy != nil {
		err = busy
	}
	return fmt.Errorf("the pause in writes reached its limit of %s: %w", limit, err)
}

func (s *switchover) drain(ctx context.Context, moves []*move) error {
	if !s.resumed { // or else the earlier run's hook has done its work
		if err := s.BeforeFence.call(ctx, moves); err != nil {
			return err
		}
	}
	if err := s.step(ctx, moves, "fenced", (*move).raiseFence); err != nil {
		return err
	}
	if err := s.step(ctx, moves, "drained", (*move).drain); err != nil {
		return err
	}
	return s.step(ctx, moves, "confirmed", (*move).confirm)
}
