package handover

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/link/fence"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// stage is where a link stands, seen from a switchover's goal.
type stage int

const (
	pending stage = iota // the other side has the writes
	decided              // they are on their way to the goal
	arrived              // the goal has them
	blocked              // it has them, behind the fence of a switchover the other way that was cut short
)

// move is one link's part in a switchover. Its turn leads from the goal, except at stage blocked, where it is the one to undo.
type move struct {
	turn
	given   state.Spec
	options *Options
	stage   stage
	result  Switched

	// These are nil if an earlier run made the decision.
	old     *state.Link
	reverse *successor

	resumed     bool // an earlier run left the fence up
	triedBefore bool // one left its reverse link
	hasNode     bool
	survey      *verify.Survey  // nil if an earlier run has bound the link to go forward
	witnesses   []fence.Witness // by shard of the old source, from the moment at which its fence held
}

func newMove(spec state.Spec, options *Options) *move {
	m := &move{given: spec, options: options}
	m.Spec = spec.Reversed()
	if options.Back {
		m.Spec = spec
	}
	m.result.Name = spec.Name
	m.result.To, m.result.From = m.Titles()
	return m
}

// orient finds the link's stage.
func (m *move) orient(ctx context.Context) (err error) {
	d := state.Orient(ctx, m.given)
	atGoal, cutShort := d.Turned != m.options.Back, d.Last != nil && d.Last.CutShort()
	m.Last, m.old, m.resumed = d.Last, nil, false
	switch {
	case cutShort && atGoal && d.Last.Planned:
		m.stage = decided
	case cutShort:
		return d.Unfinished()
	case atGoal && !d.Fenced && d.Last != nil:
		m.stage = arrived
	default:
		err = m.find(ctx, d, atGoal)
	}
	if err != nil {
		return err
	}
	m.result.Already, m.result.OneWay = m.stage == arrived || m.stage == blocked, m.Ended()
	if m.stage == arrived {
		return requireOpen(ctx, d)
	}
	return nil
}

// find looks up the link as it runs now, and describes its reversal.
func (m *move) find(ctx context.Context, d state.Direction, atGoal bool) (err error) {
	if m.old, err = state.FindWhole(ctx, d.Spec); err != nil {
		return err
	}
	m.Last, m.resumed = next(d, m.old), d.Fenced
	m.Last.Planned, m.Last.OneWay = true, m.options.OneWay && !atGoal
	switch {
	case !atGoal:
		m.stage = pending
	case d.Fenced:
		m.stage, m.Spec = blocked, d.Reversed()
	default:
		m.stage = arrived
	}
	return nil
}

// requireOpen is for a link that needs no switchover. Orient passes over a shard that does not answer.
func requireOpen(ctx context.Context, d state.Direction) error {
	return errors.Join(state.Glance(ctx, d.From.Shards, func(context.Context, int, *pgx.Conn) error { return nil })...)
}

func (m *move) connect(ctx context.Context) (err error) {
	if m.leader, err = connect(ctx, m.From); err != nil {
		return err
	}
	m.follower, err = connect(ctx, m.To)
	if pg.Unavailable(err) && m.stage != blocked {
		return &pg.UserError{
			What: "cannot switch over", Err: err, Next: "if it is gone for good, run " + m.Reversed().Command("failover"),
		}
	}
	return err
}

// reorient looks again under the locks, with the sessions that the switchover will use.
func (m *move) reorient(ctx context.Context) error {
	earlier := m.stage
	if err := m.orient(ctx); err != nil || m.stage == arrived {
		return err
	}
	changed := &pg.UserError{
		What: "the link changed, or one side stopped answering, while this command waited", Next: "see " + m.given.Command("status"),
	}
	if (earlier == blocked) != (m.stage == blocked) {
		return changed
	}
	if m.stage == decided {
		return m.leader.makeRoomForHandover(ctx)
	}
	// No fence may come down unless the shard that would hold the decision says that there is none.
	targets, err := state.ReadRows(ctx, m.leader.home())
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(targets, func(l state.Row) bool { return l.ID == m.old.ID && !l.Dropping }) {
		return changed
	}
	sources, err := state.ReadRows(ctx, m.follower.home())
	if err != nil {
		return err
	}
	m.triedBefore = slices.ContainsFunc(sources, func(l state.Row) bool { return l.ID == state.SuccessorID(m.old.ID) })
	m.hasNode, err = m.old.Lane(0).Announced(ctx, m.follower.home())
	return err
}

func (m *move) close() {
	if m.reverse != nil {
		m.reverse.close()
	}
	m.leader.close()
	m.follower.close()
}

// awaitWriters waits for the transactions that are writing on one side now.
func (m *move) awaitWriters(ctx context.Context, on side) error {
	return on.each("wait for writers", func(_ int, conn *pgx.Conn) error {
		return m.Last.Fence().AwaitWriters(ctx, conn, cmp.Or(m.options.Timeout, writerPatience))
	})
}

// catchUp also finds a long transaction now, and not with everyone else waiting for it.
func (m *move) catchUp(ctx context.Context) error {
	if err := m.awaitWriters(ctx, m.follower); err != nil {
		return err
	}
	return contents{m}.Drain(ctx)
}

func (m *move) prepare(ctx context.Context) error {
	if err := cmp.Or(m.leader.makeRoomForHandover(ctx), m.follower.makeRoomForHandover(ctx)); err != nil {
		return err
	}
	return m.carry(ctx, Carrier.Prepare)
}

func (m *move) raiseFence(ctx context.Context) error {
	successor, _ := m.Titles()
	f := m.Last.Fence()
	m.witnesses = make([]fence.Witness, len(m.To.Shards))
	return m.follower.each("raise the fence", func(i int, conn *pgx.Conn) (err error) {
		if err := f.Raise(ctx, conn, successor, cmp.Or(m.options.Timeout, writerPatience)); err != nil {
			return err
		}
		m.witnesses[i], err = f.Witness(ctx, conn)
		return err
	})
}

func (m *move) drain(ctx context.Context) error { return m.carry(ctx, Carrier.Drain) }

// takeOver follows the decision, and ends with the new leader open for writes.
func (m *move) takeOver(ctx context.Context) error {
	if err := m.carry(ctx, Carrier.Open); err != nil {
		return err
	}
	if err := m.advance(ctx, state.Ready); err != nil {
		return err
	}
	return m.open(ctx)
}

func (m *move) turnClientsAway(ctx context.Context) error {
	return m.follower.each("turn clients away", func(_ int, conn *pgx.Conn) error {
		if m.old == nil { // since the decision, the old source may have been replaced
			if raised, err := m.Last.Fence().Raised(ctx, conn); err != nil || !raised {
				return err
			}
		}
		return m.Last.Fence().TurnAway(ctx, conn)
	})
}

// follow starts the reverse link, and removes the old one. Clients no longer wait.
func (m *move) follow(ctx context.Context) error {
	if m.old == nil {
		if err := m.join(ctx); err != nil {
			return err
		}
		return m.forgetRetired(ctx)
	}
	if m.reverse != nil {
		if err := m.reverse.begin(ctx, m.Last.Starts); err != nil {
			return err
		}
		m.reverse.close()
	}
	if err := m.startReverse(ctx); err != nil {
		return err
	}
	if err := m.dropOldSlots(ctx); err != nil {
		return err
	}
	if !m.hasNode && !m.Ended() {
		m.result.Warnings = append(m.result.Warnings,
			"No node is running, so the new source keeps WAL for the way back until you run: "+m.Command("sync"))
	}
	return m.forgetRetired(ctx)
}

func (m *move) dropOldSlots(ctx context.Context) error {
	if !m.hasNode {
		return m.clearOldSource(ctx)
	}
	// A node clears away the rest when it hears that its link has ended.
	return m.follower.each("drop the old link's slot", func(i int, conn *pgx.Conn) error {
		return capture.DropSlot(ctx, conn, m.old.Slot(i))
	})
}

// reopen lowers the fence of an undecided switchover, on new sessions, since the move's own may have been cut off.
func (m *move) reopen(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, state.CommandPatience)
	defer cancel()
	var failures []error
	for _, shard := range m.To.Shards {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			// A reverse link may be holding back triggers, which the first write must fire.
			if err := schema.Release(ctx, conn, state.SuccessorID(m.old.ID)); err != nil {
				return err
			}
			return m.Last.Fence().Lower(ctx, conn)
		})
		if err != nil {
			failures = append(failures, &pg.UserError{
				What: shard.String() + " may still be fenced", Err: err, Next: "run the same command again",
			})
		}
	}
	return errors.Join(failures...)
}

// discardReverse removes the reverse link of an undecided switchover, and lowers a fence that only that put on the target.
func (m *move) discardReverse(ctx context.Context) {
	if m.reverse != nil {
		m.reverse.close()
	} else if !m.triedBefore {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, state.CommandPatience)
	defer cancel()
	for i, shard := range slices.Concat(m.From.Shards, m.To.Shards) {
		err := shard.With(ctx, func(conn *pgx.Conn) error {
			if onTarget := i < len(m.From.Shards); onTarget && m.Last.Generation == 1 {
				if err := m.Last.Fence().Lower(ctx, conn); err != nil {
					return err
				}
			}
			return state.Discard(ctx, conn, m.Spec, state.SuccessorID(m.old.ID))
		})
		if err != nil {
			slog.Warn("the reverse link's slot and the target's fence may remain; the next switchover or drop removes them", "shard", shard.Name, "error", err)
		}
	}
}
