package handover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/cluster"
	"waybill/internal/link/health"
	"waybill/internal/link/share"
	"waybill/internal/link/state"
	"waybill/internal/link/verify"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/unstreamed"
)

// findings lists all that differs between the link's two sides, or would stay behind. It changes nothing.
func (m *move) findings(ctx context.Context) ([]pg.Finding, error) {
	survey, err := verify.Definitions(ctx, m.old)
	if err != nil {
		return nil, err
	}
	m.survey = survey
	found := survey.Findings
	if survey.Behind {
		m.result.Warnings = append(m.result.Warnings, "The link has schema changes yet to apply, which may remove some of these findings.")
	}
	for i, conn := range m.follower.conns {
		outsiders, err := cluster.Outsiders(ctx, conn, m.leader.home(), m.To.Shards[i].Name)
		if err != nil {
			return nil, err
		}
		found = append(found, outsiders...)
		roles, err := m.Last.Fence().NotTurnedAway(ctx, conn)
		if err != nil {
			return nil, err
		}
		for _, role := range roles {
			m.result.Warnings = append(m.result.Warnings, fmt.Sprintf(
				"Role %s turns %s off, so its clients will not pass over %s by themselves. Reset that.", role, pg.FenceSetting, m.To.Shards[i].Name))
		}
	}
	for _, conn := range m.leader.conns {
		uncarried, err := unstreamed.Uncarried(ctx, conn, m.old.ID)
		if err != nil {
			return nil, err
		}
		found = append(found, uncarried...)
	}
	for i, conn := range m.leader.conns {
		roles, err := m.compareRoles(ctx, conn)
		if err != nil {
			return nil, err
		}
		found = append(found, roles.Findings(m.From.Shards[i].Name)...)
		m.result.Warnings = append(m.result.Warnings, roles.Doubts(m.From.Shards[i].Name)...)
	}
	return found, nil
}

// compareRoles leaves out what the link would mend by catching up, which a dry run does not wait for.
func (m *move) compareRoles(ctx context.Context, target *pgx.Conn) (*cluster.Roles, error) {
	kept, err := m.old.KeptRoles(ctx, target)
	if err != nil {
		return nil, err
	}
	roles, err := cluster.CompareRoles(ctx, m.follower.home(), target, m.old.RoleScope(kept))
	if err != nil || !m.old.Creates || !m.options.DryRun {
		return roles, err
	}
	return roles, roles.Rehearse(ctx, target)
}

// check asks every carrier, and puts what is not ignored in the result.
func (m *move) check(ctx context.Context) error {
	var failures []error
	for _, c := range m.carriers() {
		found, err := c.Check(ctx)
		m.result.Findings, failures = append(m.result.Findings, m.old.From.Ignore.Without(found)...), append(failures, err)
	}
	m.result.Findings = pg.SortFindings(m.result.Findings)
	m.result.Warnings = append(m.result.Warnings, m.leftBehind(ctx)...)
	return errors.Join(failures...)
}

func (s *switchover) refuseFindings(ctx context.Context, moves []*move) error {
	if err := s.all(ctx, moves, (*move).check); err != nil {
		return err
	}
	if err := s.findUnlinked(ctx, moves); err != nil {
		return err
	}
	if slices.ContainsFunc(moves, func(m *move) bool { return len(m.result.Findings) > 0 }) {
		return ErrFindings
	}
	for _, database := range s.unlinked {
		slog.Warn(database.String())
	}
	return nil
}

// rehearse is the dry run.
func (s *switchover) rehearse(ctx context.Context) error {
	for _, m := range s.at(decided, blocked) {
		m.result.Obstacle = "an earlier switchover was cut short; run this command without --dry-run"
	}
	moves := s.at(pending)
	err := s.each(moves, func(m *move) error {
		status := health.AsWritten(ctx, m.old.Spec)
		if late := m.refuseLag(status); late != nil { // which passes by itself
			m.result.Warnings = append(m.result.Warnings, "Just now it would refuse: "+late.Error())
		}
		if status.Health != health.Diverged && !isVerified(status) {
			m.result.Warnings = append(m.result.Warnings,
				"No recent verification vouches for the rows, so the switchover will compare them first. To do that now, run "+m.given.Command("verify"))
		}
		err := errors.Join(s.refuseRivals(ctx, m), m.refuseDiverged(status), m.refuseUnfit(ctx, status), m.check(ctx), s.nameUnselected(ctx, m))
		if err == nil || pg.Unavailable(err) || ctx.Err() != nil {
			return err
		}
		m.result.Obstacle = err.Error()
		return nil
	})
	if err != nil {
		return err
	}
	if err := s.findUnlinked(ctx, moves); err != nil {
		return err
	}
	if slices.ContainsFunc(s.moves, func(m *move) bool { return len(m.result.Findings) > 0 || m.result.Obstacle != "" }) {
		return ErrFindings
	}
	return nil
}

// nameUnselected warns of the tables that none of the links carries.
func (s *switchover) nameUnselected(ctx context.Context, m *move) error {
	if m.old.Selection().All() {
		return nil
	}
	leaves, err := share.ListLeaves(ctx, m.follower.home(), schema.Selection{})
	for _, other := range s.at(pending) {
		if other.To.Home().Address() == m.To.Home().Address() {
			leaves = slices.DeleteFunc(leaves, other.old.Covers)
		}
	}
	if len(leaves) > 0 {
		m.result.Warnings = append(m.result.Warnings,
			fmt.Sprintf("Tables that are in no link stay on %s: %d in all, such as %s.", m.result.From, len(leaves), leaves[0].Name))
	}
	return err
}

// findUnlinked names the databases that stay on the old servers.
func (s *switchover) findUnlinked(ctx context.Context, moves []*move) error {
	linked, seen := byServer(s.moves), map[string]bool{}
	for _, m := range moves {
		for i, shard := range m.To.Shards {
			server := serverOf(shard)
			if seen[server] {
				continue
			}
			seen[server] = true
			found, err := cluster.Unlinked(ctx, m.follower.conns[i], server, linked[server])
			if err != nil {
				return err
			}
			s.unlinked = append(s.unlinked, m.old.From.Ignore.Without(found)...)
		}
	}
	return nil
}

// requireFit makes the checks that need no catching up.
func (s *switchover) requireFit(ctx context.Context, moves []*move) error {
	return s.each(moves, func(m *move) error {
		status := health.AsWritten(ctx, m.old.Spec)
		return cmp.Or(s.refuseRivals(ctx, m), m.refuseUnfit(ctx, status), m.refuseLag(status))
	})
}

func refusal(cause, next string) error {
	return &pg.UserError{What: "cannot switch over", Cause: cause, Next: next}
}

func (m *move) refuseUnfit(ctx context.Context, s health.Status) error {
	if err := m.old.RefusePartial(); err != nil {
		return err
	}
	spec := m.Reversed()
	switch {
	case state.New(spec, m.old.Row, nil).Reselects():
		// The drain and the reverse link would leave out tables that the fence covers, or the other way round.
		return refusal("the table patterns differ from the link's, and a switchover moves the whole link",
			"use the link's own patterns; or, to change its tables first, run "+spec.Command("sync", "--once"))
	case s.Health == health.Unavailable:
		return refusal(s.Reason, "if the source is gone for good, run "+spec.Command("failover"))
	case s.State == health.Paused, s.State == health.Blocked:
		return refusal(s.Reason, "try again once the link is streaming")
	case s.LagSeconds == nil || s.SafeTime == nil:
		return refusal("the first copy is not complete", "first run "+spec.Command("sync", "--once"))
	}
	return m.old.RefuseUpstream(ctx)
}

// requireEqual is for a link that has caught up, which mends such things as a grant that overtook its role.
// It compares the rows unless a verification vouches for them, or an earlier run has paused the writes.
func (m *move) requireEqual(ctx context.Context) error {
	status := health.AsWritten(ctx, m.old.Spec)
	if status.Health == health.Diverged || isVerified(status) || m.resumed {
		return m.refuseDiverged(status)
	}
	slog.Info("verifying the rows, since no recent verification vouches for them; writes go on")
	report, err := verify.Run(ctx, m.old.Spec, state.VerifyOptions{})
	if err != nil {
		return fmt.Errorf("verify the target: %w", err)
	}
	if !report.Equal() {
		return refusal("the link is diverged: the target differs from its source", "see how with "+m.Reversed().Command("verify"))
	}
	return nil
}

func isVerified(s health.Status) bool {
	return len(s.Lanes) > 0 && !slices.ContainsFunc(s.Lanes, func(l health.Lane) bool { return !l.Verified })
}

func (m *move) refuseDiverged(s health.Status) error {
	if s.Health != health.Diverged {
		return nil
	}
	return refusal("the link is diverged: "+s.Reason, "try again once this exits 0: "+m.Reversed().Command("verify"))
}

// refuseLag ignores lag after a run that was killed: it is then only the time since.
func (m *move) refuseLag(s health.Status) error {
	if s.LagSeconds == nil || *s.LagSeconds <= health.MaxHealthyLag.Seconds() || m.resumed || m.triedBefore {
		return nil
	}
	return refusal(fmt.Sprintf("the target is %.0f s behind, and the limit is %s", *s.LagSeconds, health.MaxHealthyLag),
		"let it catch up, or run "+m.Reversed().Command("sync", "--once")+", and try again")
}

// refuseRivals fails if another of the links would give some of m's tables a second writer.
func (s *switchover) refuseRivals(ctx context.Context, m *move) error {
	for _, other := range s.at(pending) {
		if other == m || other.To.Home().Address() != m.To.Home().Address() {
			continue
		}
		leaves, err := share.ListLeaves(ctx, m.follower.home(), m.old.Selection())
		if err != nil {
			return err
		}
		if at := slices.IndexFunc(leaves, other.old.Covers); at >= 0 {
			return refusal(fmt.Sprintf("link %s also carries %s, and only one side can take its writes", other.given.Name, leaves[at].Name),
				"name the link to switch, as in "+m.given.Command("switchover"))
		}
	}
	return nil
}
