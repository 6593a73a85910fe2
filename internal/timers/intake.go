package timers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/job"
	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	roundEvery = time.Second

	// An idle topic's slot is moved on once it keeps this much WAL.
	idleWALBytes = 1 << 20
)

// errGap reports that the stream has missed rows, or could.
var errGap = errors.New("the stream has a gap")

// intake moves one shard's outbox into the journal. The table is the truth. The
// slot only adds commit order and speed, so it is given up at any doubt.
type intake struct {
	s      *session
	shard  pg.Endpoint
	isHome bool
	asks   chan chan<- error // to hear when all that is committed now is in the catalog

	conn      *pgx.Conn
	o         outbox
	spares    *spares       // nil on the home
	swept     rowSet        // gone from the outbox, but a stream could still send them again
	confirmed atomic.Uint64 // the cursor that the catalog has
}

func newIntake(s *session, shard pg.Endpoint, isHome bool) *intake {
	return &intake{s: s, shard: shard, isHome: isHome, asks: make(chan chan<- error), swept: rowSet{}}
}

func (in *intake) part() string { return "intake from " + in.shard.Name }

// run goes on through this shard's failures, which hold up no other shard.
func (in *intake) run(ctx context.Context) error {
	return job.Run(ctx, job.Promptly, func(ctx context.Context) error {
		return in.shard.With(ctx, func(conn *pgx.Conn) error { return in.serve(ctx, conn) })
	}, func(f job.Failure) error {
		in.s.report(ctx, in.part(), f.Err)
		for {
			select {
			case ask := <-in.asks:
				ask <- fmt.Errorf("%s: %w", in.part(), f.Err)
			default:
				return task.OnlyPanic(f.Err)
			}
		}
	})
}

// pause waits, unless someone asks for a round. It returns where to answer, whether or not anyone listens.
func (in *intake) pause(ctx context.Context, d time.Duration) (chan<- error, error) {
	select {
	case ask := <-in.asks:
		return ask, nil
	case <-time.After(d):
	case <-ctx.Done():
	}
	return make(chan error, 1), context.Cause(ctx)
}

// catchUp returns once every message committed before the call is in the catalog.
func (s *session) catchUp(ctx context.Context) error {
	for _, in := range s.intakes {
		for err := errGap; err != nil; {
			answer := make(chan error, 1)
			select {
			case in.asks <- answer:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
			select {
			case err = <-answer:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
			if err != nil && !errors.Is(err, errGap) {
				return err
			}
		}
	}
	return nil
}

func (in *intake) serve(ctx context.Context, conn *pgx.Conn) (err error) {
	home := &in.s.home
	if in.conn = conn; in.isHome {
		home = nil
	}
	// What intake writes on a shard can be done again, so it need not wait for a standby that may be away.
	if _, err := conn.Exec(ctx, "SET synchronous_commit = local"); err != nil {
		return err
	}
	for {
		if in.o, err = install(ctx, conn, in.s.spec, in.shard, home); err != nil {
			return err
		}
		if err := in.o.join(ctx, conn, in.s.spec, in.shard, in.s.home.lineage()); err != nil {
			return err
		}
		if !in.isHome {
			if in.spares, err = in.openSpares(ctx); err != nil {
				return fmt.Errorf("look for messages that the home has lost: %w", err)
			}
		}
		trusted, err := in.trustSlot(ctx)
		if err == nil && !trusted {
			err = in.replaceSlot(ctx)
		}
		if err == nil {
			err = in.follow(ctx)
		}
		if !errors.Is(err, errGap) {
			return err
		}
		in.setCursor(0)
	}
}

func (in *intake) newHaul() haul { return haul{journal: in.s.journal, shard: in.o.shard} }

func (in *intake) cursor() (cursor change.LSN) {
	in.s.journal.at(in.o.shard, func(p *position) { cursor = p.Cursor })
	return cursor
}

func (in *intake) setCursor(cursor change.LSN) {
	in.s.journal.at(in.o.shard, func(p *position) { p.Cursor = cursor })
}

// trustSlot reports whether the slot's stream seems to follow on from the
// cursor. If it does not after all, the next round finds the rows that it missed.
func (in *intake) trustSlot(ctx context.Context) (bool, error) {
	// An owner that was frozen must not take the slot back from its successor.
	if err := in.s.readClock(); err != nil {
		return false, err
	}
	if err := capture.ReleaseSlot(ctx, in.conn, in.o.slot()); err != nil {
		return false, err
	}
	slot, err := capture.ReadSlot(ctx, in.conn, in.o.slot())
	if err != nil || !slot.Usable {
		return false, err
	}
	in.s.journal.begin(in.o.shard, slot.Confirmed)
	cursor := in.cursor()
	return slot.Confirmed <= cursor && cursor <= slot.Confirmed+change.LSN(slot.Behind), nil
}

// seal stores all that has been taken, and then lets the slot move past it.
func (in *intake) seal(ctx context.Context) error {
	cursor := in.cursor()
	if err := in.s.journal.seal(ctx); err != nil {
		return err
	}
	in.confirmed.Store(uint64(cursor))
	return nil
}

// forgetSwept shrinks the position, once no stream can send the swept rows again.
func (in *intake) forgetSwept() {
	in.s.journal.at(in.o.shard, func(p *position) { p.Taken.removeAll(in.swept) })
	clear(in.swept)
}

// budget limits the WAL that a shard's slot keeps. The outbox still has the messages of a slot that is given up.
func budget(spec Spec, shard pg.Endpoint) capture.Budget {
	allow := func(ctx context.Context, conn *pgx.Conn) (capture.Allowance, error) {
		o, err := findOutbox(ctx, conn, spec.Name)
		if errors.Is(err, ErrNotSetUp) {
			return capture.Allowance{}, nil
		}
		if err != nil {
			return capture.Allowance{}, err
		}
		return capture.Allowance{Slot: o.slot(), Bytes: spec.MaxRetainedWAL}, nil
	}
	return capture.Budget{Source: shard, Every: roundEvery, Log: slog.With("topic", spec.Name, "shard", shard.Name), Allow: allow}
}
