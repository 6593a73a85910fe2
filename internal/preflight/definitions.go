package preflight

import (
	"cmp"
	"context"

	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/schema/plan"
)

// compareDefinitions is the comparison that verify makes. Before a first copy it tells whether the relations that
// a target has already can take the rows. A sync skips it if there are none, as it costs more than all other checks.
func (c *check) compareDefinitions(ctx context.Context) {
	for _, target := range c.targets {
		needed := !c.Linked && target.lacks.NamesTaken
		if c.home == nil || target.server.Standby || !needed && !c.Thorough {
			continue
		}
		comparison := schema.Comparison{
			Source: c.home.Endpoint, Target: target.Endpoint, Selection: c.Selection,
			Sharded: len(c.From.Shards)+len(c.To.Shards) > 2, Link: cmp.Or(c.Link, "to be made"), Shard: c.HomeKey,
		}
		found, err := comparison.CompareNow(ctx, c.home.conn, target.conn)
		if err != nil {
			c.failure(Obstacle, target.Name, err)
			continue
		}
		c.judgeDefinitions(target, found)
		if c.Thorough && len(found.Grantors) > 0 {
			c.judgeGrantors(ctx, target, found.Grantors)
		}
	}
}

func (c *check) judgeGrantors(ctx context.Context, s *shard, grantors []string) {
	var barred []string
	err := s.conn.QueryRow(ctx, "SELECT ARRAY(SELECT rolname::text FROM pg_roles WHERE rolname = ANY ($1) AND NOT ("+plan.MayGrantAsSQL+") ORDER BY 1)",
		pg.Once, grantors).Scan(&barred)
	if err != nil {
		c.failure(Obstacle, s.Name, err)
	}
	for _, role := range barred {
		c.add(Warning, s.Name, "the link is not healthy while it cannot grant as role "+pg.Ident(role)+", which must be no superuser",
			"GRANT "+pg.Ident(role)+" TO "+s.role()+"; -- on both sides\n-- if the owner may grant in its place, ignore grantor:*")
	}
}

func (c *check) judgeDefinitions(s *shard, found schema.Findings) {
	var misfits, differences, remarks []pg.Finding
	sort := func(findings []pg.Finding, lasting *[]pg.Finding, mended bool) {
		for _, f := range findings {
			switch prospect := found.Prospects[f]; {
			case c.Linked:
				*lasting = append(*lasting, f)
			case prospect == schema.Bars, prospect == schema.Hinders && !mended:
				misfits = append(misfits, f)
			case prospect != schema.Goes && !mended:
				*lasting = append(*lasting, f)
			}
		}
	}
	sort(found.Differences, &differences, c.Adopt)
	sort(found.Remarks, &remarks, false)
	c.name(Obstacle, s, misfits, "the source's rows may not fit: ",
		"make it like the source's, drop the table so that Waybill creates it, or leave that out with --exclude-table")
	if !c.Thorough {
		return
	}
	c.name(Warning, s, differences, "the link is not healthy while this differs: ", "waybill verify --repair mends what it can")
	c.name(Warning, s, remarks, "a switchover refuses while this differs: ", "make it as on the source")
}

func (c *check) name(severity Severity, s *shard, findings []pg.Finding, consequence, usualFix string) {
	for _, f := range findings[:min(len(findings), maxListed)] {
		fix := usualFix
		if f.Fix != "" {
			fix = f.Fix + ";"
		}
		if f.Ignore.Kind != "" {
			fix += "\n-- if it is meant, ignore " + f.Ignore.String()
		}
		c.add(severity, s.Name, consequence+f.What(), fix)
	}
	if more := len(findings) - maxListed; more > 0 {
		c.add(severity, s.Name, consequence+count(more, "more object"), "waybill verify lists them all")
	}
}
