package verify

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// Survey is what Definitions found.
type Survey struct {
	Findings []pg.Finding // all that differs, or could not be compared
	Behind   bool         // the source has DDL which a lane has yet to follow

	views []schema.View
}

// Definitions compares a link's definitions and materialized views as they are now, and holds no lane.
func Definitions(ctx context.Context, l *state.Link) (*Survey, error) {
	s := &Survey{}
	for to, target := range l.To.Shards {
		err := l.From.Home().With(ctx, func(source *pgx.Conn) error {
			return target.With(ctx, func(target *pgx.Conn) error {
				found, err := compareNow(ctx, l.Comparison(to), source, target)
				s.Findings, s.views = slices.Concat(s.Findings, found.Differences, found.Remarks, found.Unchecked), found.Views
				if err != nil || len(s.Findings) == 0 {
					return err
				}
				fingerprint, err := schema.Fingerprint(ctx, source)
				if err != nil {
					return err
				}
				stored, err := l.Lane(0).Read(ctx, target)
				s.Behind = s.Behind || stored.Fingerprint != fingerprint
				return err
			})
		})
		if err != nil {
			return nil, err
		}
	}
	return s, nil
}

func compareNow(ctx context.Context, c schema.Comparison, source, target *pgx.Conn) (schema.Findings, error) {
	found, err := c.CompareNow(ctx, source, target)
	if err == nil {
		err = compareViews(ctx, c, 0, &found)
	}
	return found, err
}

// definitions is a verification's comparison of them, which may take more than one look.
type definitions struct {
	schema.Findings
	due      bool
	suspects []pg.Finding // what an earlier look found while DDL was running
}

// compare leaves them due if this instant cannot tell. It returns what may only be unapplied.
func (d *definitions) compare(ctx context.Context, c schema.Comparison, in *instant) (doubts schema.Findings, err error) {
	found, err := c.Compare(ctx, in.sourceConn, in.targetConn)
	switch {
	case errors.Is(err, schema.ErrChanged):
		return doubts, nil
	case err != nil:
		return doubts, err
	case len(found.Differences) == 0:
		d.Findings, d.due = found, false
		return doubts, nil
	}
	if in.schemaUnapplied {
		d.Views, d.due = found.Views, false
		return found, nil
	}
	// PostgreSQL prints definitions as they are now, whatever the snapshot.
	sourceMoved, errSource := hasChanged(ctx, c.Source, in.sourceConn)
	targetMoved, errTarget := hasChanged(ctx, c.Target, in.targetConn)
	if err := errors.Join(errSource, errTarget); err != nil {
		return doubts, err
	}
	switch unsettled := sourceMoved || targetMoved || len(in.stale) > 0; {
	case unsettled && d.suspects == nil:
		d.suspects = found.Differences
		return doubts, nil
	case unsettled:
		found.Differences = slices.DeleteFunc(found.Differences, func(f pg.Finding) bool { return !slices.Contains(d.suspects, f) })
	}
	d.Findings, d.due = found, false
	return doubts, nil
}

// hasChanged reports whether DDL has committed since a connection's snapshot.
func hasChanged(ctx context.Context, shard pg.Endpoint, snapshot *pgx.Conn) (changed bool, err error) {
	then, err := schema.Fingerprint(ctx, snapshot)
	if err != nil {
		return false, err
	}
	err = shard.Briefly(ctx, func(conn *pgx.Conn) error {
		now, err := schema.Fingerprint(ctx, conn)
		changed = now != then
		return err
	})
	return changed, err
}

// withDefinitions returns a report that has the findings too. They replace what the comparison of rows said of the same table.
func withDefinitions(rows *reconcile.Report, found schema.Findings) *reconcile.Report {
	whole := *rows
	whole.Objects = slices.DeleteFunc(slices.Clone(rows.Objects), func(o pg.Finding) bool {
		return slices.ContainsFunc(found.Differences, func(f pg.Finding) bool {
			return f.Name == o.Name && f.Shard == o.Shard && f.Kind == o.Kind && (o.Kind == pg.KindColumn || f.Detail == o.Detail)
		})
	})
	whole.Objects, whole.Remarks = pg.SortFindings(append(whole.Objects, found.Differences...)), found.Remarks
	whole.Unchecked = pg.SortFindings(slices.Concat(rows.Unchecked, found.Unchecked))
	return &whole
}

func (v verifier) mendDefinitions(ctx context.Context, differences []pg.Finding) (outcome reconcile.Outcome, err error) {
	asked := func(found pg.Finding) bool {
		return slices.ContainsFunc(differences, func(f pg.Finding) bool { return f.Name == found.Name && f.Ignore == found.Ignore })
	}
	err = v.still.hold(ctx, func(l *lane.Lane, source pg.Export, _ func(change.OID) bool) (err error) {
		outcome, err = l.MendDefinitions(ctx, source, "repair", asked)
		return errors.Join(err, l.Store(ctx))
	})
	return outcome, err
}

// gone lists the findings whose objects no longer differ in that way.
func gone(before, after []pg.Finding) []pg.Finding {
	return slices.DeleteFunc(slices.Clone(before), func(was pg.Finding) bool {
		return slices.ContainsFunc(after, func(f pg.Finding) bool { return f.Kind == was.Kind && f.Name == was.Name && f.Ignore == was.Ignore })
	})
}
