package preflight

import (
	"context"
	"fmt"

	"waybill/internal/cluster"
	"waybill/internal/pg"
)

// judgeRoles compares a target's roles with the source's. A missing one that the schema names is an obstacle.
func (c *check) judgeRoles(ctx context.Context, s *shard) {
	scope := cluster.Scope{Selection: c.Selection, Ignore: s.ignored, Create: c.Create}
	roles, err := cluster.CompareRoles(ctx, c.home.conn, s.conn, scope)
	if err == nil && c.Create {
		err = roles.Rehearse(ctx, s.conn)
	}
	if err != nil {
		c.failure(Obstacle, s.Name, err)
		return
	}
	missing := where(s.lacks.Roles, func(name string) bool { return roles.Lacks(name) })
	if len(missing) > 0 {
		c.add(Obstacle, s.Name, "these roles own or are granted objects on the source, and are missing here: "+list(missing),
			roles.Recipe())
	}
	for _, f := range roles.Findings(s.Name) {
		if len(missing) == 0 || !roles.Lacks(f.Name) {
			what := fmt.Sprintf("role %s %s; a switchover refuses until that is mended or ignored (%s)", f.Name, f.Detail, f.Ignore)
			c.add(Warning, s.Name, what, f.Fix)
		}
	}
}

// judgeUncreated is for a target whose database sync would create.
func (c *check) judgeUncreated(ctx context.Context, s *shard) {
	switch may, err := cluster.MayCreateDatabase(ctx, s.Endpoint); {
	case err != nil:
		c.failure(Obstacle, s.Name, err)
	case !may:
		role := pg.Ident(s.User())
		c.add(Obstacle, s.Name, "role "+role+" may not create the database", "ALTER ROLE "+role+" CREATEDB;")
	default:
		c.step("create %s and the roles that it needs, and check it then", s.Endpoint)
	}
}
