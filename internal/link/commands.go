package link

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/cluster"
	"waybill/internal/cursor"
	"waybill/internal/link/handover"
	"waybill/internal/link/reader"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/preflight"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/task"
)

// Check lists what a sync would do and what stands in its way. It changes nothing.
func Check(ctx context.Context, spec Spec) *preflight.Report {
	d := state.Orient(ctx, spec)
	l, err := d.Find(ctx)
	linked := err == nil || d.Last != nil
	if err != nil { // the checks themselves report a side that cannot be read
		l = state.New(d.Spec, state.Row{}, nil)
	}
	refusal := l.LearnRules(ctx)
	in := l.Checking(linked)
	in.Thorough = true
	report := preflight.Check(ctx, in)
	if refusal != nil && !pg.Unavailable(refusal) {
		report.Refuse(refusal)
	}
	return report
}

// Once applies everything that was committed before the call: rows, schema and
// sequences. It creates the link if need be, and leaves the work to a node if one is running.
func Once(ctx context.Context, spec Spec) error {
	for _, shard := range spec.To.Shards {
		shard.Anticipate(ctx, 3) // for the request, the lane and its lease
	}
	d := state.Orient(ctx, spec)
	if err := d.RequireLink(); err != nil {
		return err
	}
	if err := handover.Rejoin(ctx, d); err != nil {
		return err
	}
	l, err := d.FindOrCreate(ctx)
	if err != nil {
		return err
	}
	if err := command(ctx, l, func(ctx context.Context) error { return l.Settle(ctx, state.Patience{NoOwner: true}) }); err != nil {
		return err
	}
	return handover.Refence(ctx, d)
}

// Wait returns once a node has done what Once does. The node may have yet to start, and the link to exist.
func Wait(ctx context.Context, spec Spec) error {
	var reached, found bool
	for {
		l, err := state.FindCurrent(ctx, spec)
		switch {
		case err == nil && l.RequireSources() == nil:
			// A target shard that has yet to store a new link looks the same as one that has dropped it.
			err = l.Settle(ctx, state.Patience{NoOwner: true, Always: true})
			if l.Dropping || !errors.Is(err, state.ErrDropped) && !pg.Missing(err) {
				return err
			}
			found = true
		case found && errors.Is(err, state.ErrNoLink):
			return state.ErrDropped
		case err == nil || errors.Is(err, state.ErrNoLink) || spec.Create && cluster.NoDatabase(err):
			reached = true
		case ctx.Err() == nil && (!pg.Unavailable(err) || !reached && pg.Code(err) != "" && !strings.HasPrefix(pg.Code(err), "57")):
			return err // a wrong name or password, which no node will mend
		}
		if err := pg.Sleep(ctx, 100*time.Millisecond); err != nil {
			return err
		}
	}
}

// Resync makes the target equal to the source, first saving the rows that it overwrites.
func Resync(ctx context.Context, spec Spec, options state.ResyncOptions) (total reconcile.Outcome, err error) {
	if err := (schema.Selection{Tables: options.Tables}).Validate(); err != nil {
		return total, err
	}
	l, err := state.FindWhole(ctx, spec)
	if err != nil {
		return total, err
	}
	q := state.Question[state.ResyncOptions, reconcile.Outcome]{Kind: state.Resync, Body: options, Patience: state.Patience{NoOwner: true}}
	if options.AcceptSource {
		q.Mends = cursor.Held
	}
	err = command(ctx, l, func(ctx context.Context) error {
		outcomes, err := q.AskAll(ctx, l)
		for _, outcome := range outcomes {
			total.Add(outcome)
		}
		return err
	})
	return total, err
}

// Skip saves and passes the transaction that blocks each blocked lane.
func Skip(ctx context.Context, spec Spec) ([]state.Skipped, error) {
	l, err := state.FindWhole(ctx, spec)
	if err != nil {
		return nil, err
	}
	type blockage struct {
		from, to int
		at       change.LSN
	}
	byTarget := make([][]blockage, len(l.To.Shards))
	err = errors.Join(state.Glance(ctx, l.To.Shards, func(ctx context.Context, to int, conn *pgx.Conn) error {
		for from := range l.Keys {
			stored, err := l.Lane(from).Read(ctx, conn)
			if err != nil {
				return err
			}
			if stored.Blocked != "" {
				byTarget[to] = append(byTarget[to], blockage{from, to, stored.IsolateUntil})
			}
		}
		return nil
	})...)
	if err != nil {
		return nil, err
	}
	blocked := slices.Concat(byTarget...)
	if len(blocked) == 0 {
		return nil, &pg.UserError{What: "no transaction blocks this link", Next: "see " + l.Command("status")}
	}
	if l.Consistency == state.Atomic { // a reader's lanes skip together, so one is asked: the first to be blocked
		slices.SortFunc(blocked, func(a, b blockage) int { return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(a.at, b.at)) })
		blocked = slices.CompactFunc(blocked, func(a, b blockage) bool { return a.from == b.from })
	}
	skipped := make([]state.Skipped, len(blocked))
	err = command(ctx, l, func(ctx context.Context) error {
		return cmp.Or(task.Each(blocked, func(i int, b blockage) (err error) {
			q := state.Question[change.LSN, state.Skipped]{Kind: state.Skip, Body: b.at, Patience: state.Patience{NoOwner: true, Mends: cursor.Blocked}}
			skipped[i], err = q.Ask(ctx, l, b.from, b.to)
			return err
		})...)
	})
	return slices.DeleteFunc(skipped, func(s state.Skipped) bool { return s.From == "" }), err
}

// command runs ask, with readers that stand in if no node is running.
func command(ctx context.Context, l *state.Link, ask func(context.Context) error) error {
	onTargets := func(ctx context.Context, work func(context.Context, *pgx.Conn) error) error {
		return cmp.Or(task.Each(l.To.Shards, func(_ int, shard pg.Endpoint) error {
			return shard.Briefly(ctx, func(conn *pgx.Conn) error { return work(ctx, conn) })
		})...)
	}
	if l.Reselects() || l.ChangesRules() {
		if err := onTargets(ctx, func(ctx context.Context, conn *pgx.Conn) error { return refuseRunningNode(ctx, conn, l) }); err != nil {
			return err
		}
	}
	return reader.StandIn(ctx, l, func(ctx context.Context) error {
		if err := onTargets(ctx, l.Store); err != nil {
			return err
		}
		return ask(ctx)
	})
}

// refuseRunningNode keeps a node from answering for its own tables, when the command means others.
func refuseRunningNode(ctx context.Context, conn *pgx.Conn, l *state.Link) error {
	for _, key := range l.Lanes() {
		owned, err := key.Job().Owned(ctx, conn)
		if err != nil {
			return err
		}
		if owned {
			return &pg.UserError{What: "a node is running this link with other table patterns or rules", Next: "restart it with the new ones"}
		}
	}
	return nil
}

// Pause stops a link's apply. When it returns, nothing more will be written until Resume.
func Pause(ctx context.Context, spec Spec) error { return setPaused(ctx, spec, true) }

// Resume lets a paused link go on.
func Resume(ctx context.Context, spec Spec) error { return setPaused(ctx, spec, false) }

func setPaused(ctx context.Context, spec Spec, paused bool) error {
	l, err := state.FindCurrent(ctx, spec)
	if err != nil {
		return err
	}
	l.KeepSelection()
	var failures []error
	for _, shard := range l.To.Shards {
		failures = append(failures, shard.With(ctx, func(conn *pgx.Conn) error { return l.SetPaused(ctx, conn, paused) }))
	}
	return errors.Join(failures...)
}
