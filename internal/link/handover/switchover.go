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
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// Options say where a switchover goes, and how.
type Options struct {
	Back   bool // make each link's From the writer, and not its To
	OneWay bool // start no reverse link
	DryRun bool

	// Timeout is the longest pause in writes, and the longest wait for any one transaction. 0 means the defaults.
	Timeout time.Duration

	// The hooks may be nil. One that was cut short is called again by the next run.
	BeforeFence, AfterOpen, OnAbort Hook
}

// Hook is the user's part in a pause.
type Hook func(context.Context, Pause) error

// Pause is what a Hook is told.
type Pause struct {
	Links    []state.Spec // each from the side that has the writes to the one that is to get them
	From, To Server       // of the first link
}

// Server is the host of an address that was reached.
type Server struct {
	Host string
	Port uint16
}

// Switched is what a Switchover did to one link, or would do.
type Switched struct {
	Name string `json:"name,omitempty"`
	From string `json:"from"` // the side that is to follow
	To   string `json:"to"`   // the side that is to take the writes

	Already bool `json:"already"` // To had the writes before
	OneWay  bool `json:"one_way"`

	// PauseSeconds runs from the start of one hook to the end of the other. It is 0 if an earlier run began the pause.
	PauseSeconds float64 `json:"pause_seconds"`

	Findings []pg.Finding `json:"findings,omitempty"` // what differs, or would stay behind
	Obstacle string       `json:"obstacle,omitempty"` // for a dry run, another reason to refuse
	Warnings []string     `json:"warnings,omitempty"`
}

// Result is the result of a Switchover.
type Result struct {
	Links    []Switched   `json:"links"`
	Unlinked []pg.Finding `json:"unlinked,omitempty"` // the old servers' other databases, which are no reason to refuse
}

// ErrFindings reports that a switchover refuses, or would, for the reasons in its Result.
var ErrFindings = errors.New("something differs, or would stay behind")

// switchover is one run of the command.
type switchover struct {
	Options
	moves    []*move
	unlinked []pg.Finding

	// helpers end with fenceAndDrain. They are waited for only once no client is waiting.
	helpers task.WaitGroup

	resumed  bool      // an earlier run began the pause
	pausedAt time.Time // zero until this run begins the pause
	pause    time.Duration
}

// Switchover gives the writes of all the links to their To, or of none, and loses nothing. If it fails before
// the decision, the sources are opened again. If it is killed, run it again. A link that is there already is left alone.
func Switchover(ctx context.Context, options Options, specs ...state.Spec) (Result, error) {
	s := &switchover{Options: options}
	for _, spec := range specs {
		s.moves = append(s.moves, newMove(spec, &s.Options))
	}
	err := s.run(ctx)
	s.helpers.Wait()
	_ = s.each(s.moves, func(m *move) error { // which cannot fail
		m.close()
		return nil
	})
	result := Result{Unlinked: s.unlinked}
	for _, m := range s.moves {
		if !m.result.Already {
			m.result.PauseSeconds = s.pause.Round(time.Millisecond).Seconds()
		}
		result.Links = append(result.Links, m.result)
	}
	return result, err
}

func (s *switchover) run(ctx context.Context) error {
	if err := s.each(s.moves, func(m *move) error { return m.orient(ctx) }); err != nil {
		return err
	}
	work := s.at(pending, decided, blocked)
	if err := s.each(work, func(m *move) error { return m.connect(ctx) }); err != nil {
		return err
	}
	if s.DryRun {
		return s.rehearse(ctx)
	}
	if err := lockAll(ctx, work); err != nil {
		return err
	}
	if err := s.each(work, func(m *move) error { return m.reorient(ctx) }); err != nil {
		return err
	}
	if opposed := s.at(blocked); len(opposed) > 0 {
		if err := s.callOff(ctx, opposed); err != nil {
			return err
		}
	}
	if err := s.decide(ctx); err != nil {
		return err
	}
	if err := s.finish(ctx); err != nil {
		return unfinished(err)
	}
	return nil
}

func unfinished(err error) error {
	return &pg.UserError{What: "the switchover is decided but not finished", Err: err, Next: "run the same command again"}
}

// at lists the moves that are at any of some stages.
func (s *switchover) at(stages ...stage) []*move {
	return slices.DeleteFunc(slices.Clone(s.moves), func(m *move) bool { return !slices.Contains(stages, m.stage) })
}

// each works on some moves at once.
func (s *switchover) each(moves []*move, work func(*move) error) error {
	return errors.Join(task.Each(moves, func(_ int, m *move) error { return s.blame(m, work(m)) })...)
}

// all is each for work that is of no use once a part of it has failed.
func (s *switchover) all(ctx context.Context, moves []*move, work func(*move, context.Context) error) error {
	group, ctx := task.WithContext(ctx)
	for _, m := range moves {
		group.Go(func() error { return s.blame(m, work(m, ctx)) })
	}
	return group.Wait()
}

func (s *switchover) blame(m *move, err error) error {
	if err == nil || len(s.moves) == 1 {
		return err
	}
	return fmt.Errorf("link %s: %w", m.given.Name, err)
}

// lockAll locks both sides of each link, in an order that every command shares.
func lockAll(ctx context.Context, moves []*move) error {
	var sides []side
	for _, m := range moves {
		sides = append(sides, m.leader, m.follower)
	}
	address := func(s side) string { return s.site.Home().Address() }
	slices.SortFunc(sides, func(a, b side) int { return cmp.Compare(address(a), address(b)) })
	for _, s := range slices.CompactFunc(sides, func(a, b side) bool { return address(a) == address(b) }) {
		if err := s.lock(ctx); err != nil {
			return err
		}
	}
	return nil
}

// decide takes the pending links up to and through the decision, or else undoes what it can.
func (s *switchover) decide(ctx context.Context) error {
	moves := s.at(pending)
	if len(moves) == 0 {
		return nil
	}
	// Once one link is decided, those of its switchover can only go forward. Each is drained again all the same.
	bound := slices.ContainsFunc(moves, s.isBound)
	err := s.requireFit(ctx, moves)
	if err == nil {
		err = s.fenceAndDrain(ctx, moves, bound)
	}
	switch {
	case errors.Is(err, fault.ErrKilled):
		return err
	case err != nil && bound:
		return unfinished(err)
	case err != nil:
		if failure := s.callOff(ctx, moves); failure != nil {
			return fmt.Errorf("%s\n%w", err.Error(), failure) // which matters more than why it was called off
		}
		return err
	}
	if err := s.record(context.WithoutCancel(ctx), moves); err != nil {
		// The commit may have happened, so the fences must stay.
		return &pg.UserError{
			What: "writes are fenced, and the switchover could not be recorded", Err: err, Next: "run the same command again",
		}
	}
	return nil
}

// isBound reports a link that is still fenced for a switchover which another link has on record.
func (s *switchover) isBound(m *move) bool {
	return m.resumed && slices.ContainsFunc(s.at(decided), func(other *move) bool {
		return slices.Contains(other.Last.Together, m.Last.Key())
	})
}

// record commits the decision on the first link, and then copies it to the others.
func (s *switchover) record(ctx context.Context, moves []*move) error {
	var together []string
	for _, m := range s.at(pending, decided) {
		together = append(together, m.Last.Key())
	}
	record := func(m *move) error {
		m.Last.Together, m.stage = together, decided
		return m.Last.Decide(ctx, m.leader.home())
	}
	if err := record(moves[0]); err != nil {
		return err
	}
	if err := fault.At(ctx, "decided"); err != nil {
		return err
	}
	return s.each(moves[1:], record)
}

// finish ends the pause, and then has the old sources follow.
func (s *switchover) finish(ctx context.Context) error {
	moves := s.at(decided)
	if len(moves) == 0 {
		return nil
	}
	urgent := context.WithoutCancel(ctx) // an interrupt must not leave both sides closed
	if err := s.each(moves, func(m *move) error { return m.takeOver(urgent) }); err != nil {
		return err
	}
	if err := fault.At(ctx, "opened"); err != nil {
		return err
	}
	untold := s.tellClients(urgent, moves)
	s.helpers.Wait()
	// The new leaders may be taking writes, so the reverse links start even if some clients were not told.
	if err := cmp.Or(s.each(moves, func(m *move) error { return m.follow(ctx) }), untold); err != nil {
		return err
	}
	return s.each(moves, func(m *move) error { return m.advance(ctx, state.Joined) })
}

// tellClients does at once all that sends clients to the new leaders, which ends the pause.
func (s *switchover) tellClients(ctx context.Context, moves []*move) error {
	turning := task.Go(func() error { return s.each(moves, func(m *move) error { return m.turnClientsAway(ctx) }) })
	hookErr := s.AfterOpen.call(ctx, moves)
	err := errors.Join(hookErr, turning.Wait())
	if !s.pausedAt.IsZero() && !s.resumed {
		s.pause = time.Since(s.pausedAt)
	}
	return err
}

// callOff opens the sources again, even if the command was interrupted, and then removes the reverse links.
func (s *switchover) callOff(ctx context.Context, moves []*move) error {
	ctx = context.WithoutCancel(ctx)
	// An earlier run may have been killed just after its first hook.
	paused := !s.pausedAt.IsZero() || slices.ContainsFunc(moves, func(m *move) bool { return m.resumed || m.triedBefore })
	var err error
	if paused {
		err = s.each(moves, func(m *move) error { return m.reopen(ctx) })
		if err == nil {
			slog.Warn("the switchover is called off, and the writes stay where they were")
		}
		err = errors.Join(err, s.OnAbort.call(ctx, moves))
	}
	s.helpers.Wait()
	for _, m := range moves {
		m.discardReverse(ctx)
	}
	return err
}

func (h Hook) call(ctx context.Context, moves []*move) error {
	if h == nil {
		return nil
	}
	pause := Pause{From: moves[0].follower.server(), To: moves[0].leader.server()}
	for _, m := range moves {
		pause.Links = append(pause.Links, m.Reversed())
	}
	return h(ctx, pause)
}
