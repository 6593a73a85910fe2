package verify

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// A target computes a materialized view's rows later than its source did, so they differ whenever the tables have changed
// in between. No repair can help that, and so it is a remark. The rows change only with a refresh, so they need no sync point.

// compareViews adds the materialized views whose rows differ, and those of which it cannot tell, to a comparison's findings.
func compareViews(ctx context.Context, c schema.Comparison, workers int, found *schema.Findings) error {
	views := slices.DeleteFunc(slices.Clone(found.Views), func(v schema.View) bool {
		return !v.Carried || c.Selection.Ignore.Covers(contentsOf(v.Name))
	})
	partial := c.Sharded || len(c.Selection.Rules.Active()) > 0
	var readable []pg.Name
	for _, view := range views {
		if !partial && !view.Behind {
			readable = append(readable, view.Name)
		}
	}
	digests, err := digestViews(ctx, c, workers, readable, found.Views)
	if err != nil {
		return fmt.Errorf("compare materialized views: %w", err)
	}
	for _, view := range views {
		f := pg.Finding{Kind: pg.KindView, Name: view.Name.String(), Shard: c.Target.Name, Ignore: contentsOf(view.Name)}
		switch d, read := digests[view.Name]; {
		case partial:
			f.Detail = "its rows cannot be compared, since each side computes them from other rows"
		case !read:
			f.Detail = "a refresh is under way, or has yet to arrive"
		case d.Forbidden:
			f.Detail = "the link's role needs SELECT on it, on both sides"
		case d.Source == d.Target:
			continue
		default:
			f.Detail = fmt.Sprintf("has other rows than on %s (%d here, %d there), since each side computes its own", c.Source.Name, d.Target.Rows, d.Source.Rows)
			f.Fix = refreshAdvice(c, view)
			found.Remarks = append(found.Remarks, f)
			continue
		}
		found.Unchecked = append(found.Unchecked, f)
	}
	return nil
}

// digestViews leaves out those that the source has refreshed since they were listed.
func digestViews(ctx context.Context, c schema.Comparison, workers int, names []pg.Name, listed []schema.View) (map[pg.Name]reconcile.ViewDigests, error) {
	if len(names) == 0 {
		return nil, nil
	}
	if err := fault.At(ctx, "views listed"); err != nil {
		return nil, err
	}
	j := reconcile.Job{Source: reconcile.Side{Endpoint: c.Source}, Target: reconcile.Side{Endpoint: c.Target}, Workers: workers}
	digests, err := j.DigestViews(ctx, names)
	if err != nil {
		return nil, err
	}
	return digests, c.Source.Briefly(ctx, func(conn *pgx.Conn) error {
		refreshed, err := schema.RefreshedSince(ctx, conn, listed)
		for _, name := range refreshed {
			delete(digests, name)
		}
		return err
	})
}

func contentsOf(view pg.Name) pg.Ignore {
	return pg.Ignore{Kind: pg.KindContents, Pattern: view.String()}
}

func refreshAdvice(c schema.Comparison, view schema.View) string {
	sql, where := "REFRESH MATERIALIZED VIEW ", c.Source.Name
	if view.Concurrent {
		sql += "CONCURRENTLY "
	}
	if c.Link == "" {
		where = "both sides"
	}
	return sql + view.Name.SQL() + "; -- on " + where + ", while nothing writes to its tables; the rows that it has there are lost"
}

// RequireUnrefreshed fails if a source has refreshed a view since Definitions compared it. It reads no view's rows.
func (s *Survey) RequireUnrefreshed(ctx context.Context, source *pgx.Conn, ignore pg.IgnoreList) error {
	refreshed, err := schema.RefreshedSince(ctx, source, s.views)
	for _, name := range refreshed {
		if entry := contentsOf(name); !ignore.Covers(entry) {
			return &pg.UserError{
				What: "materialized view " + name.String() + " was refreshed after its rows were compared",
				Next: "hold back what refreshes it, and try again" + entry.Hint(),
			}
		}
	}
	return err
}
