package state

import (
	"context"

	"waybill/internal/cluster"
	"waybill/internal/pg"
)

// RoleScope says which of the source's roles the link is concerned with. kept is from KeptRoles.
func (l *Link) RoleScope(kept []string) cluster.Scope {
	return cluster.Scope{Selection: l.Selection(), Ignore: l.To.Ignore, Create: l.Creates, Kept: kept}
}

// KeptRoles lists the roles that the link has kept in step on one target shard.
func (r Row) KeptRoles(ctx context.Context, q pg.Querier) (names []string, err error) {
	// to_jsonb also reads a row from before there was such a column.
	err = q.QueryRow(ctx, "SELECT to_jsonb(l) -> 'roles' FROM waybill.link l WHERE id = $1", r.ID).Scan(&names)
	return names, err
}

// SetKeptRoles stores that list.
func (r Row) SetKeptRoles(ctx context.Context, q pg.Querier, names []string) error {
	_, err := q.Exec(ctx, "UPDATE waybill.link SET roles = $2 WHERE id = $1", r.ID, names)
	return err
}

// provide creates what a new link's target lacks of the source's database and roles.
func (l *Link) provide(ctx context.Context) error {
	for _, shard := range l.To.Shards {
		if err := cluster.Provide(ctx, l.From.Home(), shard, l.RoleScope(nil)); err != nil {
			return err
		}
	}
	return nil
}
