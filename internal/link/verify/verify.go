// Package verify compares a link's two sides, repairs them, and stores the verdict.
//
// Invariant: a difference is reported only if both sides were read at one position
// of the stream, or if no unapplied change could explain it. Otherwise there is no verdict.
package verify

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/job"
	"waybill/internal/link/health"
	"waybill/internal/link/share"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/task"
)

// Run compares the two sides of a Spec. After a repair, the report lists what
// still differs. An error means that there is no verdict.
func Run(ctx context.Context, spec state.Spec, options state.VerifyOptions) (*reconcile.Report, error) {
	l, err := state.FindCurrent(ctx, spec)
	if errors.Is(err, state.ErrNoLink) {
		report, failure := runUnlinked(ctx, state.Orient(ctx, spec).Spec, options)
		if failure == nil && report.Equal() {
			return report, nil
		}
		// A node may have started the link meanwhile, and then the difference is only its first copy.
		var patience time.Duration
		if failure == nil && spec.File != "" && slices.ContainsFunc(report.Objects, func(f pg.Finding) bool { return f.Kind == pg.KindTable }) {
			patience = startPatience
		}
		if l, err = awaitLink(ctx, spec, patience); err != nil {
			return report, failure
		}
	}
	if err != nil {
		return nil, err
	}
	if err := l.RequireSources(); err != nil {
		return nil, err
	}
	if l.ChangesRules() {
		return nil, &pg.UserError{What: "the file's rules are not yet the link's", Next: "restart its node, or run " + l.Command("sync", "--once")}
	}
	narrowed, patterns := l.Reselects(), l.Patterns()
	options.Ignore = spec.Ignore
	l.KeepSelection()
	if narrowed {
		options.Only = patterns
		if err := checkCovered(ctx, l, options.Only); err != nil {
			return nil, err
		}
	}
	var hadDiffered bool
	recalling := task.Go(func() error {
		hadDiffered = health.RemembersDifference(ctx, l.Spec)
		return nil
	})
	report, err := compareLanes(ctx, l, options)
	if recalling.Wait() == nil && err == nil && (hadDiffered || !report.Equal()) {
		health.Remember(ctx, l)
	}
	return report, err
}

// awaitLink looks for a link until patience has run out, and at least once.
func awaitLink(ctx context.Context, spec state.Spec, patience time.Duration) (*state.Link, error) {
	for deadline := time.Now().Add(patience); ; {
		l, err := state.FindCurrent(ctx, spec)
		if err == nil || time.Now().After(deadline) || pg.Sleep(ctx, 100*time.Millisecond) != nil {
			return l, err
		}
	}
}

func compareLanes(ctx context.Context, l *state.Link, options state.VerifyOptions) (*reconcile.Report, error) {
	// Lanes are compared in turn, so a range that goes to one that is done has been seen by none.
	var repaired reconcile.Outcome
	for range maxLooks {
		before, err := l.Owners(ctx)
		if err != nil {
			return nil, err
		}
		report, err := eachShare(l.Spec, func(from, to int) (*reconcile.Report, error) { return askOrRun(ctx, l, from, to, options) })
		if err != nil {
			return nil, err
		}
		report.Repaired.Add(repaired)
		repaired = report.Repaired
		if after, err := l.Owners(ctx); err != nil || slices.EqualFunc(before, after, slices.Equal) {
			return report, err
		}
	}
	return nil, &pg.UserError{
		What: "could not compare every range", Cause: "they move faster than they can be read", Next: "try again when the moves have ended",
	}
}

func eachShare(spec state.Spec, verify func(from, to int) (*reconcile.Report, error)) (*reconcile.Report, error) {
	total := &reconcile.Report{}
	for from := range spec.From.Shards {
		for to := range spec.To.Shards {
			report, err := verify(from, to)
			if err != nil {
				return nil, err
			}
			tables := max(total.TablesCompared, report.TablesCompared) // lanes compare shares of the same tables
			total.Merge(report)
			total.TablesCompared = tables
		}
	}
	return total, nil
}

// checkCovered refuses patterns for which "equal" would say less than was asked.
func checkCovered(ctx context.Context, l *state.Link, asked schema.Selection) error {
	if err := asked.Validate(); err != nil {
		return err
	}
	return l.From.Home().Briefly(ctx, func(conn *pgx.Conn) error {
		leaves, err := share.ListLeaves(ctx, conn, asked)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(leaves, l.Covers) {
			return &pg.UserError{What: "no table of this link matches the patterns", Next: "check --table and --exclude-table"}
		}
		// Exclusions alone, given as flags, only narrow the link's own choice.
		if others := slices.DeleteFunc(leaves, l.Covers); len(others) > 0 && (len(asked.Tables) > 0 || l.Name != "") {
			return &pg.UserError{What: fmt.Sprintf("table %s is not part of the link", others[0].Name), Next: "leave it out, or add it to the link's tables and sync"}
		}
		return nil
	})
}

// nodePatience is how long, in all, a command leaves a lane free for a node that is not using it.
var nodePatience = 2 * job.Promptly.Last

// startPatience is how long a node that was started together with the command may take to claim a lane.
const startPatience = 3 * time.Second

// askOrRun asks the lane's owner, or does the work itself if there is none.
func askOrRun(ctx context.Context, l *state.Link, from, to int, options state.VerifyOptions) (*reconcile.Report, error) {
	question := state.Question[state.VerifyOptions, *reconcile.Report]{Kind: state.Verify, Body: options}
	for patience := nodePatience; ; {
		yield := patience > 0 && !l.Paused
		report, err := runIdle(ctx, l, from, to, options, yield)
		began := time.Now()
		switch {
		case errors.Is(err, errNodeAbout):
			_, err = awaitOwner(ctx, l.To.Shards[to], l.Lane(from), patience)
		case errors.Is(err, errUnapplied) && yield:
			if owned, _ := awaitOwner(ctx, l.To.Shards[to], l.Lane(from), startPatience); owned { // or else err stands
				err = nil
			}
		}
		patience -= time.Since(began)
		if report != nil || err != nil && !errors.Is(err, job.ErrOwned) {
			return report, err
		}
		if report, err = question.Ask(ctx, l, from, to); !errors.Is(err, state.ErrUnowned) {
			return report, err
		}
	}
}

// awaitOwner waits until a lane has an owner, or for as long as patience lasts.
func awaitOwner(ctx context.Context, target pg.Endpoint, key state.LaneKey, patience time.Duration) (owned bool, err error) {
	deadline := time.Now().Add(patience)
	err = target.With(ctx, func(conn *pgx.Conn) (err error) {
		for !owned && err == nil && time.Now().Before(deadline) {
			if err = pg.Sleep(ctx, 20*time.Millisecond); err == nil {
				owned, err = key.Job().Owned(ctx, conn)
			}
		}
		return err
	})
	return owned, err
}
