package schema

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// View is a materialized view that is filled on the source.
type View = plan.View

// contentsMark changes whenever the materialized view in pg_class c is refreshed. A concurrent refresh keeps the file, but writes that row.
const contentsMark = "c.relfilenode || '/' || c.xmin"

// RefreshedSince names the carried views that a source has refreshed since a comparison listed them, and those that it has filled since.
// It reads none of their rows.
func RefreshedSince(ctx context.Context, source pg.Querier, listed []View) (refreshed []pg.Name, err error) {
	earlier := map[change.OID]View{}
	for _, view := range listed {
		earlier[view.OID] = view
	}
	rows, _ := source.Query(ctx, `SELECT c.oid, n.nspname, c.relname, `+contentsMark+` FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE c.relkind = 'm' AND c.relispopulated AND `+pg.UserSchemas+" AND "+pg.UserRelation, pg.Once) // ForEachRow reports the error
	var now View
	_, err = pgx.ForEachRow(rows, []any{&now.OID, &now.Name.Schema, &now.Name.Name, &now.Mark}, func() error {
		if was, known := earlier[now.OID]; !known || was.Carried && was.Mark != now.Mark {
			refreshed = append(refreshed, now.Name)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("look for refreshed views: %w", err)
	}
	return refreshed, nil
}
