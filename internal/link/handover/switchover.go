package handover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/link/fence"
	"waybill/internal/link/health"
	"waybill/internal/link/reader"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	// How long transactions that are writing get to end: before the fence, and again behind it.
	writerPatience = 5 * time.Second

	// longestPause is how long writes may stand still before the source is opened again.
	longestPause = time.Minute
)

// Switched is the result of a Switchover.
type Switched struct {
	From string `json:"from"` // the old source, which is now fenced and follows
	To   string `json:"to"`   // the old target, which takes the writes

	// PauseSeconds runs from the fence to the opening. It is 0 if an earlier run raised the fence.
	PauseSeconds float64 `json:"pause_seconds"`

	Warnings []string `json:"warnings,omitempty"`
}

func (s Switched) String() string {
	text := fmt.Sprintf("%s takes the writes now, and %s is fenced and follows it.", s.To, s.From)
	if s.PauseSeconds > 0 {
		text += fmt.Sprintf(" Writes paused for %.2f s.", s.PauseSeconds)
	}
	return strings.Join(append([]string{text}, s.Warnings...), "\n")
}

// Switchover reverses a link with no loss: it fences the source, drains the
// link, starts the reverse link and opens the target. If it fails before the
// decision, the source is opened again. If it is killed, run it again.
func Switchover(ctx context.Context, spec state.Spec) (result Switched, err error) {
	d := state.Orient(ctx, spec)
	// Unless this is the same command again, it reverses the link as that runs now.
	again := d.Last != nil && (d.Turned && spec.Name == "" || !d.Last.Finished)
	leader := d.Spec
	if !again {
		leader = d.Reversed()
	}
	result.To, result.From = leader.Titles()
	result.Warnings = leftBehind(ctx, leader)
	err = withLock(ctx, leader.From, func(home *pgx.Conn) (err error) {
		if d, err = reorient(ctx, spec, d); err != nil {
			return err
		}
		var fencedAt time.Time
		switch {
		case !again:
			a := &attempt{spec: d.Spec}
			if err := a.decide(ctx, d, home); err != nil {
				return err
			}
			d, fencedAt = state.Direction{Spec: leader, Last: a.handover}, a.fencedAt
		case !d.Last.Planned || !d.Turned && spec.Name == "":
			return d.Unfinished()
		case d.Last.Finished:
			return nil
		}
		pause, err := finishSwitchover(ctx, d, fencedAt)
		result.PauseSeconds = pause.Round(time.Millisecond).Seconds()
		if err != nil {
			return &pg.UserError{What: "the switchover is decided but not finished", Err: err, Next: "run the same command again"}
		}
		return nil
	})
	return result, err
}

func finishSwitchover(ctx context.Context, d state.Direction, fencedAt time.Time) (pause time.Duration, err error) {
	if err := stopRetired(ctx, d); err != nil {
		return 0, err
	}
	if err := open(ctx, d); err != nil {
		return 0, err
	}
	if !fencedAt.IsZero() {
		pause = time.Since(fencedAt)
	}
	if err := fault.At(ctx, "opened"); err != nil {
		return pause, err
	}
	if err := join(ctx, d); err != nil {
		return pause, err
	}
	d.Last.Finished = true
	return pause, d.Last.Publish(ctx, d.From)
}

// attempt is the part of a Switchover that can still be undone.
type attempt struct {
	spec     state.Spec // as the link runs before it
	old      *state.Link
	handover *state.Handover
	reverse  *successor
	fencedAt time.Time
	resumed  bool // an earlier run left the fence up
}

func (a *attempt) decide(ctx context.Context, d state.Direction, home *pgx.Conn) (err error) {
	if a.old, err = state.FindWhole(ctx, a.spec); err != nil {
		return err
	}
	// The drain and the reverse link would leave out tables that the fence covers, or the other way round.
	if state.New(a.spec, a.old.Row, nil).Reselects() {
		return &pg.UserError{
			What: "cannot switch over", Cause: "the table patterns differ from the link's, and a switchover moves the whole link",
			Next: "use the link's own patterns; or, to change its tables first, run " + a.spec.Command("sync", "--once"),
		}
	}
	a.handover = next(d, a.old)
	a.handover.Planned = true
	if err = a.check(ctx); err == nil {
		err = reader.StandIn(ctx, a.spec, a.fenceAndDrain)
	}
	if errors.Is(err, fault.ErrKilled) {
		return err
	}
	if err != nil {
		return errors.Join(err, a.undo(ctx))
	}
	if err := a.handover.Decide(ctx, home); err != nil {
		// The commit may have happened, so the fence must stay.
		return &pg.UserError{What: "the source is fenced, and the switchover could not be recorded", Err: err, Next: "run the same command again"}
	}
	return fault.At(ctx, "decided")
}

func (a *attempt) check(ctx context.Context) error {
	err := state.OnEach(ctx, a.spec.From, "look for a fence", func(conn *pgx.Conn) error {
		raised, err := a.handover.Fence().Raised(ctx, conn)
		a.resumed = a.resumed || raised
		return err
	})
	if err != nil {
		return err
	}
	if err := a.requireFit(health.AsWritten(ctx, a.spec)); err != nil {
		return err
	}
	if err := a.old.RefuseUpstream(ctx); err != nil {
		return err
	}
	a.reverse = newSuccessor(a.spec.Reversed(), a.handover)
	if err := a.reverse.link.Check(ctx, true).Err(); err != nil {
		return fmt.Errorf("the reverse link could not run: %w", err)
	}
	return nil
}

// requireFit ignores lag behind a fence: it is then only the time since an earlier run was killed.
func (a *attempt) requireFit(s health.Status) error {
	refuse := func(cause, next string) error {
		return &pg.UserError{What: "cannot switch over", Cause: cause, Next: next}
	}
	switch {
	case s.Health == health.Diverged:
		return refuse("the link is diverged: "+s.Reason, "try again once this exits 0: "+a.spec.Command("verify"))
	case s.Health == health.Unavailable:
		return refuse(s.Reason, "if the source is gone for good, run "+a.spec.Command("failover"))
	case s.State == health.Paused, s.State == health.Blocked:
		return refuse(s.Reason, "try again once the link is streaming")
	case s.LagSeconds == nil || s.SafeTime == nil:
		return refuse("the first copy is not complete", "first run "+a.spec.Command("sync", "--once"))
	case *s.LagSeconds > health.MaxHealthyLag.Seconds() && !a.resumed:
		return refuse(fmt.Sprintf("the target is %.0f s behind, and the limit is %s", *s.LagSeconds, health.MaxHealthyLag),
			"let it catch up, or run "+a.spec.Command("sync", "--once")+", and try again")
	}
	return nil
}

// fenceAndDrain does all that it can before the fence, to keep the pause short.
func (a *attempt) fenceAndDrain(ctx context.Context) error {
	defer a.reverse.close()
	for _, step := range []struct {
		name string
		run  func(context.Context) error
	}{{"caught up", a.drain}, {"prepared", a.prepare}, {"fenced", a.raiseFence}, {"drained", a.drain}, {"seeded", a.reverse.startHere}} {
		if !a.fencedAt.IsZero() {
			var cancel context.CancelFunc
			late := fmt.Errorf("the link did not drain within %s of the fence", longestPause)
			ctx, cancel = context.WithDeadlineCause(ctx, a.fencedAt.Add(longestPause), late)
			defer cancel()
		}
		if err := step.run(ctx); err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		if err := fault.At(ctx, step.name); err != nil {
			return err
		}
	}
	return nil
}

// drain returns once the target has all that is committed: rows, schema and sequences.
func (a *attempt) drain(ctx context.Context) error {
	return a.old.Settle(ctx, state.Patience{NoOwner: true})
}

func (a *attempt) prepare(ctx context.Context) error {
	err := state.OnEach(ctx, a.spec.From, "prepare the fence", func(conn *pgx.Conn) error {
		if err := a.handover.Fence().Install(ctx, conn); err != nil {
			return err
		}
		// A long transaction is better found now than with everyone else waiting for it.
		return explainBusy(a.handover.Fence().AwaitWriters(ctx, conn, writerPatience))
	})
	if err != nil {
		return err
	}
	err = state.OnEach(ctx, a.spec.To, "prepare the handover", func(conn *pgx.Conn) error { return pg.Migrate(ctx, conn, state.HandoverTable) })
	if err != nil {
		return err
	}
	return a.reverse.prepare(ctx)
}

func (a *attempt) raiseFence(ctx context.Context) error {
	a.fencedAt = time.Now()
	_, successor := a.spec.Titles()
	raising, ctx := task.WithContext(ctx)
	for _, shard := range a.spec.From.Shards {
		raising.Go(func() error {
			return shard.With(ctx, func(conn *pgx.Conn) error {
				return explainBusy(a.handover.Fence().Raise(ctx, conn, successor, writerPatience))
			})
		})
	}
	return raising.Wait()
}

func explainBusy(err error) error {
	if _, busy := errors.AsType[*fence.BusyError](err); busy {
		return &pg.UserError{
			What: "cannot switch over while a long transaction is open", Err: err, Next: "find it in pg_stat_activity, let it end, and try again",
		}
	}
	return err
}

// undo opens the source again, even if the command was interrupted, and removes the reverse link.
func (a *attempt) undo(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), state.CommandPatience)
	defer cancel()
	fenced := a.resumed || !a.fencedAt.IsZero()
	discard := func(conn *pgx.Conn) error {
		return state.Discard(ctx, conn, a.spec.Reversed(), state.SuccessorID(a.old.ID))
	}
	var failures []error
	for _, shard := range a.spec.From.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			// The reverse link may be holding back triggers, which the first write must fire.
			if err := discard(conn); err != nil {
				return err
			}
			return a.handover.Fence().Lower(ctx, conn)
		})
		if err != nil && fenced {
			failures = append(failures, &pg.UserError{What: shard.String() + " may still be fenced", Err: err, Next: "run the same command again"})
		}
	}
	if fenced && failures == nil {
		slog.Warn("the switchover is called off, and the source takes writes again")
	}
	for _, shard := range a.spec.To.Shards {
		if err := shard.With(ctx, discard); err != nil && a.reverse != nil {
			slog.Warn("the reverse link's slot may remain; the next switchover or drop removes it", "shard", shard.Name, "error", err)
		}
	}
	return errors.Join(failures...)
}
