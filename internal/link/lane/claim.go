package lane

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/capture"
	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/task"
	"waybill/internal/trust"
	"waybill/internal/unstreamed"
)

// Claim makes this process the owner of the lanes into some target shards. With
// partial set it leaves out those that cannot be reached, as long as one can.
func Claim(ctx context.Context, s *source.Shard, targets []int, partial bool) (lanes []*Lane, err error) {
	all := make([]*Lane, len(targets))
	failures := task.Each(targets, func(i, target int) (err error) {
		all[i] = &Lane{Handle: &Handle{Source: s, Index: target, Target: s.Link.To.Shards[target]}}
		all[i].Conn, err = all[i].Target.Connect(ctx)
		return err
	})
	lanes = slices.DeleteFunc(all, func(l *Lane) bool { return l.Conn == nil })
	if len(lanes) == 0 || !partial {
		err = errors.Join(failures...)
	}
	// Every lock comes first, in shard order: of two nodes one gets them all, and
	// what a predecessor left in doubt can then be settled before any cursor is read.
	for _, step := range []func(*Lane) error{
		func(l *Lane) error { return l.lock(ctx) },
		func(l *Lane) error { return l.ready(ctx) },
		func(l *Lane) error { return l.open(ctx) },
	} {
		for _, l := range lanes {
			if err == nil {
				err = step(l)
			}
		}
	}
	if err != nil {
		Close(err, lanes...)
		return nil, err
	}
	return lanes, nil
}

// ClaimAll is Claim for every target shard.
func ClaimAll(ctx context.Context, s *source.Shard, partial bool) ([]*Lane, error) {
	targets := make([]int, len(s.Link.To.Shards))
	for i := range targets {
		targets[i] = i
	}
	return Claim(ctx, s, targets, partial)
}

// lock also takes a first measure of the target's distance.
func (l *Lane) lock(ctx context.Context) error {
	sentAt := time.Now()
	err := l.Source.Key.Job().Lock(ctx, l.Conn)
	l.distance = distance(time.Since(sentAt))
	return err
}

// ready settles what is in doubt, and brings Waybill's tables up to date.
func (l *Lane) ready(ctx context.Context) error {
	s := l.Source
	return pg.MigrateAfter(ctx, l.Conn, state.TargetComponents, func(q pg.Querier) error {
		return s.Key.SettleInDoubt(ctx, q, s.Link.To.Home())
	}, func(q pg.Querier) error {
		ledger, err := pg.Version(ctx, q, unstreamed.Component)
		l.mayHold.Store(ledger > 0)
		return err
	})
}

// open starts a new epoch, and reads the lane's position.
func (l *Lane) open(ctx context.Context) error {
	s := l.Source
	claim := job.Claim{
		Job: s.Key.Job(), Shard: l.Target, Owner: s.Link.Node, Lost: s.Restart,
		Prepare: func(q pg.Querier) error { return s.Key.Ensure(ctx, q, s.Link.Paused) },
	}
	var replica bool
	err := pg.Together(ctx, l.Conn, func(q pg.Querier) error { return s.Link.Write(ctx, q) },
		pg.Do(ctx, "SET synchronous_commit = off"), pg.Into(ctx, &replica, pg.EnterReplicaMode),
		func(pg.Querier) (err error) {
			l.Lease, err = claim.Begin(ctx, l.Conn)
			return err
		})
	if err != nil {
		return err
	}
	var stored cursor.Stored
	err = pg.Together(ctx, l.Conn, pg.Into(ctx, &stored, s.Key.ReadWhole), func(pg.Querier) error { return l.openMirror(ctx, replica) })
	if err != nil {
		return err
	}
	if l.machine, err = cursor.Start(stored); err != nil {
		return err
	}
	l.share(l.Stored())
	l.writer = apply.NewWriter(l.Conn, replica)
	l.writer.Prepares = s.Link.Consistency == state.Atomic
	l.ForgetTables()
	return l.openHistory(ctx)
}

func (l *Lane) openMirror(ctx context.Context, replica bool) (err error) {
	s := l.Source
	l.Mirror, err = schema.OpenMirror(ctx, l.Conn, schema.MirrorOptions{
		Link: s.Key.Link, Source: s.Key.Source, Sources: s.Link.Keys, Selection: s.Link.Selection(), Hold: !replica,
		Adopts: s.Link.Adopts, Head: s.Link.Origin(s.Index).MarkSQL() + "; " + l.Lease.GuardSQL(),
	})
	if err != nil {
		return err
	}
	l.mirror = l.Mirror
	l.Mirror.BeforeCommit = func(ctx context.Context, effects schema.Effects) error {
		l.Note(cursor.Staled(effects.Stale))
		if err := l.noteConverted(ctx, effects.Converted); err != nil {
			return err
		}
		if err := state.Execute(ctx, l.Conn, l.tail()...); err != nil {
			return err
		}
		// If this commit fails after all, the marks are stored with the next. They only cost a reconcile.
		l.Note(cursor.Committed{}, cursor.Counted{})
		return nil
	}
	return nil
}

// Close gives lanes up, and leaves the reason for status. It must not be called while a Worker has them.
func Close(reason error, lanes ...*Lane) {
	last, text := state.Stopped, ""
	if halt, halted := errors.AsType[*state.Halt](reason); halted {
		last, text = string(halt.State), halt.Reason
	} else if reason != nil && !errors.Is(reason, context.Canceled) && !state.Passing(reason) {
		text = reason.Error()
	}
	for _, l := range lanes {
		l.closing.Do(func() {
			l.watch.end()
			if l.Lease == nil && errors.Is(reason, job.ErrOwned) {
				l.Target.Release(l.Conn) // a process that stands by asks again in a moment
				return
			}
			if l.Lease != nil {
				l.Lease.Release(last, text)
			}
			pg.Close(l.Conn)
		})
	}
}

// Prepare readies the lanes' source, and then judges them.
func Prepare(ctx context.Context, s *source.Shard, lanes []*Lane) error {
	targets := make([]*pgx.Conn, len(s.Link.To.Shards))
	for _, l := range lanes {
		targets[l.Index] = l.Conn
	}
	if err := s.Prepare(ctx, targets, AwaitingMove(lanes)); err != nil {
		return err
	}
	return Judge(ctx, s, lanes)
}

// AwaitingMove returns a function that reports why lanes wait for a range to get its owner.
func AwaitingMove(lanes []*Lane) func(reason string) {
	return func(reason string) {
		for _, l := range lanes {
			l.Lease.Report(state.AwaitingMove, reason)
		}
	}
}

// Judge puts the slot to the trust decision for each lane, and pins the WAL that the lane needs.
func Judge(ctx context.Context, s *source.Shard, lanes []*Lane) error {
	return s.Endpoint.Briefly(ctx, func(conn *pgx.Conn) error {
		for _, l := range lanes {
			if err := l.judge(ctx, conn); err != nil {
				return err
			}
		}
		return nil
	})
}

func (l *Lane) judge(ctx context.Context, conn *pgx.Conn) error {
	s := l.Source
	if err := l.ReadRanges(ctx); err != nil {
		return err
	}
	var slot capture.Slot
	var evidence trust.Evidence
	heartbeat := l.Stored().Heartbeat
	err := pg.Together(ctx, conn, func(q pg.Querier) (err error) {
		slot, err = capture.ReadSlot(ctx, q, s.Slot)
		return err
	}, func(q pg.Querier) (err error) {
		evidence, err = s.Evidence(ctx, q, heartbeat)
		return err
	})
	if err != nil {
		return err
	}
	if !slot.Usable {
		return s.StartOver() // the next session makes a new one
	}
	l.floor = s.Pins.HoldSlot(l.Index, slot.Confirmed)
	// A lane that starts afresh on a target that has been loaded before has lost its record.
	if r := l.Stored(); r.Phase == cursor.New && l.Mirror.Phase() == schema.Complete && (r.Fingerprint == "" || r.Horizon != 0) {
		ownFirst := slices.Concat([]pg.Endpoint{l.Target}, s.Link.To.Shards)
		if err := l.Record(ctx, cursor.RecordLost(s.Key.ReadGlobalHorizon(ctx, ownFirst))); err != nil {
			return err
		}
	}
	if err := l.guardUnlogged(ctx, conn); err != nil {
		return err
	}
	if now := l.Stored().Heartbeat; now != heartbeat { // the record that was lost has been made up for
		if evidence, err = s.Evidence(ctx, conn, now); err != nil {
			return err
		}
	}
	evidence.SlotUsable, evidence.SlotStart = true, l.floor
	return l.Record(ctx, cursor.Judged{Evidence: evidence, Source: s.Seat})
}

// guardUnlogged has the next comparison of the unlogged tables save what it removes, if the source has crashed or been
// promoted since the lane last heard from it. Either empties them there, so the target has the only copy.
func (l *Lane) guardUnlogged(ctx context.Context, conn *pgx.Conn) error {
	stored := l.Stored()
	if len(stored.Polled) == 0 {
		return nil
	}
	var crashed bool // which also resets the statistics
	err := conn.QueryRow(ctx, "SELECT stats_reset < greatest($1::timestamptz, $2) IS NOT TRUE FROM pg_stat_archiver",
		stored.Last.Time, stored.ShipTime).Scan(&crashed)
	if err != nil || !crashed && stored.Timeline == l.Source.History.Timeline {
		return err
	}
	published, err := l.Source.Publish(ctx, conn)
	for table := range published.Polled {
		l.Note(cursor.Drifted{Table: table})
	}
	return err
}
