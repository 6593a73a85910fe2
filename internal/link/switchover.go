package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"waybill/internal/link/fence"
	"waybill/internal/pg"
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

// titles names the sites: as in the file, or else by address, since "source" has just changed meaning.
func (s Spec) titles() (from, to string) {
	if s.Name == "" {
		return s.From.Home().Address(), s.To.Home().Address()
	}
	return s.From.Name, s.To.Name
}

// Switchover reverses a link with no loss: it fences the source, drains the
// link, starts the reverse link and opens the target. If it fails before the
// decision, the source is opened again. If it is killed, run it again.
func Switchover(ctx context.Context, spec Spec) (result Switched, err error) {
	b := orient(ctx, spec)
	// Unless this is the same command again, it reverses the link as that runs now.
	again := b.last != nil && (b.turned && spec.Name == "" || !b.last.Finished)
	leader := b.Spec
	if !again {
		leader = b.reversed()
	}
	result.To, result.From = leader.titles()
	result.Warnings = leftBehind(ctx, leader)
	err = withHandoverLock(ctx, leader.From, func(home *pgx.Conn) (err error) {
		if b, err = reorient(ctx, spec, b); err != nil {
			return err
		}
		var fencedAt time.Time
		switch {
		case !again:
			s := &switchover{bearing: b}
			if err := s.decide(ctx, home); err != nil {
				return err
			}
			b, fencedAt = bearing{Spec: leader, last: s.handover}, s.fencedAt
		case !b.last.Planned || !b.turned && spec.Name == "":
			return b.unfinished()
		case b.last.Finished:
			return nil
		}
		pause, err := b.finishSwitchover(ctx, fencedAt)
		if result.PauseSeconds = pause.Round(time.Millisecond).Seconds(); err != nil {
			return &pg.UserError{What: "the switchover is decided but not finished", Err: err, Next: "run the same command again"}
		}
		return nil
	})
	return result, err
}

// leftBehind says what does not move to the new leader.
func leftBehind(ctx context.Context, leader Spec) []string {
	counts := make([]map[string]int64, len(leader.To.Shards))
	// A shard that does not answer stops the command later, or is the reason for it.
	_ = glance(ctx, leader.To.Shards, func(ctx context.Context, i int, conn *pgx.Conn) (err error) {
		counts[i], err = pg.PendingTopics(ctx, conn)
		return err
	})
	pending := map[string]int64{}
	for _, shard := range counts {
		for topic, n := range shard {
			pending[topic] += n
		}
	}
	if _, follower := leader.titles(); len(pending) > 0 {
		return []string{pg.TopicsStay(follower, pending)}
	}
	return nil
}

func (b bearing) unfinished() error {
	command := "failover"
	if b.last.Planned {
		command = "switchover"
	}
	if b.last.Finished {
		return b.handedOver()
	}
	return &pg.UserError{What: fmt.Sprintf("a %s to %s was cut short", command, b.From.Home().Address()), Next: "run that command again first"}
}

func (b bearing) finishSwitchover(ctx context.Context, fencedAt time.Time) (pause time.Duration, err error) {
	h := b.last
	if err := h.stopRetired(ctx, b); err != nil {
		return 0, err
	}
	if err := passed(ctx, "stopped"); err != nil {
		return 0, err
	}
	if err := h.open(ctx, b); err != nil {
		return 0, err
	}
	if !fencedAt.IsZero() {
		pause = time.Since(fencedAt)
	}
	if err := passed(ctx, "opened"); err != nil {
		return pause, err
	}
	if err := b.join(ctx); err != nil {
		return pause, err
	}
	h.Finished = true
	return pause, h.publish(ctx, b.From)
}

// switchover is the part of a Switchover that can still be undone.
type switchover struct {
	bearing
	old      *link
	handover *handover
	reverse  *successor
	fencedAt time.Time
	resumed  bool // an earlier run left the fence up
}

func (s *switchover) decide(ctx context.Context, home *pgx.Conn) (err error) {
	if s.old, err = findWhole(ctx, s.Spec); err != nil {
		return err
	}
	s.handover = s.nextHandover(s.old)
	s.handover.Planned = true
	if err := s.fenceAndDrain(ctx); err != nil {
		if errors.Is(err, errKilled) {
			return err
		}
		return errors.Join(err, s.undo(ctx))
	}
	if err := s.handover.decide(ctx, home); err != nil {
		// The commit may have happened, so the fence must stay.
		return &pg.UserError{What: "the source is fenced, and the switchover could not be recorded", Err: err, Next: "run the same command again"}
	}
	return passed(ctx, "decided")
}

// fenceAndDrain does all that it can before the fence, to keep the pause short.
func (s *switchover) fenceAndDrain(ctx context.Context) (err error) {
	if s.resumed, err = s.isFenced(ctx); err != nil {
		return err
	}
	if err := s.fitToSwitch(getStatus(ctx, s.Spec), s.resumed); err != nil {
		return err
	}
	if err := onEach(ctx, s.From, "look for other links", func(conn *pgx.Conn) error { return s.refuseUpstream(ctx, conn) }); err != nil {
		return err
	}
	s.reverse = newSuccessor(s.reversed(), s.handover)
	if err := s.reverse.check(ctx, true).Err(); err != nil {
		return fmt.Errorf("the reverse link could not run: %w", err)
	}

	ctx, stop := context.WithCancelCause(ctx)
	var reading sync.WaitGroup
	defer reading.Wait()
	defer stop(errAnswered)
	reading.Go(func() { stop(runReaders(ctx, s.Spec, true)) }) // they stand by if a node is running
	defer s.reverse.close()

	for _, step := range []struct {
		name string
		run  func(context.Context) error
	}{{"caught up", s.drain}, {"prepared", s.prepare}, {"fenced", s.raiseFence}, {"drained", s.drain}, {"seeded", s.reverse.startHere}} {
		if !s.fencedAt.IsZero() {
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadlineCause(ctx, s.fencedAt.Add(longestPause), fmt.Errorf("the link did not drain within %s of the fence", longestPause))
			defer cancel()
		}
		if err := step.run(ctx); err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		if err := passed(ctx, step.name); err != nil {
			return err
		}
	}
	return nil
}

// fitToSwitch ignores lag behind a fence: it is then only the time since an earlier run was killed.
func (s Spec) fitToSwitch(status Status, fenced bool) error {
	refuse := func(cause, next string) error {
		return &pg.UserError{What: "cannot switch over", Cause: cause, Next: next}
	}
	switch {
	case status.Health == Diverged:
		return refuse("the link is diverged: "+status.Reason, "try again once this exits 0: "+s.Command("verify"))
	case status.Health == Unavailable:
		return refuse(status.Reason, "if the source is gone for good, run "+s.Command("failover"))
	case status.State == Paused, status.State == Blocked:
		return refuse(status.Reason, "try again once the link is streaming")
	case status.LagSeconds == nil || status.SafeTime == nil:
		return refuse("the first copy is not complete", "first run "+s.Command("sync", "--once"))
	case *status.LagSeconds > maxHealthyLag.Seconds() && !fenced:
		return refuse(fmt.Sprintf("the target is %.0f s behind, and the limit is %s", *status.LagSeconds, maxHealthyLag),
			"let it catch up, or run "+s.Command("sync", "--once")+", and try again")
	}
	return nil
}

// refuseUpstream refuses a source in the middle of a chain. What the link before
// it writes would pass the fence, and never reach the new leader.
func (s *switchover) refuseUpstream(ctx context.Context, conn *pgx.Conn) error {
	links, err := readLinks(ctx, conn)
	links = slices.DeleteFunc(links, func(l stored) bool { return l.ID == successorID(s.old.ID) })
	if err != nil || len(links) == 0 {
		return err
	}
	leaves, err := listLeaves(ctx, conn, s.old.selection())
	for _, upstream := range links {
		for _, leaf := range leaves {
			if (&link{stored: upstream}).selection().Includes(leaf.Name, leaf.Root) {
				return &pg.UserError{
					What: fmt.Sprintf("cannot switch over: another link, from %s, writes %s on the source", upstream.Sources[0].Address, leaf.Name),
					Next: "switch that link over first, or drop it",
				}
			}
		}
	}
	return err
}

func (s *switchover) isFenced(ctx context.Context) (fenced bool, err error) {
	err = onEach(ctx, s.From, "look for a fence", func(conn *pgx.Conn) error {
		raised, err := s.handover.fence().Raised(ctx, conn)
		fenced = fenced || raised
		return err
	})
	return fenced, err
}

// drain returns once the target has all that is committed: rows, schema and sequences.
func (s *switchover) drain(ctx context.Context) error {
	_, err := s.old.askAll(ctx, func(int, int) (question, bool) { return question{Kind: askSettle}, true }, whileWorking)
	return err
}

func (s *switchover) prepare(ctx context.Context) error {
	err := onEach(ctx, s.From, "prepare the fence", func(conn *pgx.Conn) error {
		if err := s.handover.fence().Install(ctx, conn); err != nil {
			return err
		}
		// A long transaction is better found now than with everyone else waiting for it.
		return explainBusy(s.handover.fence().AwaitWriters(ctx, conn, writerPatience))
	})
	if err == nil {
		err = onEach(ctx, s.To, "prepare the handover", func(conn *pgx.Conn) error { return pg.Migrate(ctx, conn, handoverComponent) })
	}
	if err != nil {
		return err
	}
	return s.reverse.prepare(ctx)
}

func (s *switchover) raiseFence(ctx context.Context) error {
	s.fencedAt = time.Now()
	_, successor := s.titles()
	raising, ctx := errgroup.WithContext(ctx)
	for _, shard := range s.From.Shards {
		raising.Go(func() error {
			return shard.With(ctx, func(conn *pgx.Conn) error {
				return explainBusy(s.handover.fence().Raise(ctx, conn, successor, writerPatience))
			})
		})
	}
	return raising.Wait()
}

func explainBusy(err error) error {
	if _, busy := errors.AsType[*fence.BusyError](err); busy {
		return &pg.UserError{What: "cannot switch over while a long transaction is open", Err: err, Next: "find it in pg_stat_activity, let it end, and try again"}
	}
	return err
}

// undo opens the source again, even if the command was interrupted, and removes the reverse link.
func (s *switchover) undo(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commandPatience)
	defer cancel()
	var failures []error
	for _, shard := range s.From.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			// The reverse link may be holding back triggers, which the first write must fire.
			if err := discard(ctx, conn, s.reversed(), successorID(s.old.ID)); err != nil {
				return err
			}
			return s.handover.fence().Lower(ctx, conn)
		})
		if err != nil && (s.resumed || !s.fencedAt.IsZero()) {
			failures = append(failures, &pg.UserError{What: shard.String() + " may still be fenced", Err: err, Next: "run the same command again"})
		}
	}
	if (s.resumed || !s.fencedAt.IsZero()) && failures == nil {
		slog.Warn("the switchover is called off, and the source takes writes again")
	}
	for _, shard := range s.To.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error { return discard(ctx, conn, s.reversed(), successorID(s.old.ID)) })
		if err != nil && s.reverse != nil {
			slog.Warn("the reverse link's slot may remain; the next switchover or drop removes it", "shard", shard.Name, "error", err)
		}
	}
	return errors.Join(failures...)
}

// errKilled ends a command with no clean-up, as kill -9 would.
var errKilled = errors.New("killed")

// stepHook is the context key of a func(step string) error, with which a test acts between steps.
type stepHook struct{}

// passed marks the end of a step.
func passed(ctx context.Context, step string) error {
	slog.Debug("handover", "step", step)
	if hook, ok := ctx.Value(stepHook{}).(func(string) error); ok {
		return hook(step)
	}
	return nil
}
