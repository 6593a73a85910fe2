package preflight

import (
	"fmt"

	"waybill/internal/site"
)

// plan says what a sync would do.
func (c *check) plan() {
	if c.home == nil {
		return
	}
	tables := leaves(c.tables)
	from, to := describe(c.From), describe(c.To)
	if c.Linked {
		c.step("go on from where the link stands, with %s from %s to %s", count(len(tables), "table"), from, to)
		return
	}
	c.step("create schema waybill, a publication and a replication slot on %s", from)
	if keyless := where(tables, func(t table) bool { return t.keyless && !t.unlogged }); len(keyless) > 0 {
		c.step("set REPLICA IDENTITY FULL on %s there", count(len(keyless), "keyless table"))
	}
	for _, rule := range c.Selection.Rules.Active() {
		if rule.Where != "" {
			c.step("set REPLICA IDENTITY FULL on %s.%s, unless its key has the columns of its rule's where", rule.Schema, rule.Table)
		}
	}
	if c.dump.Bin != "" {
		c.step("create the schema on %s, with %s for any object that needs it", to, c.dump.Path("pg_dump"))
	}
	if c.Adopt {
		c.step("compare %s%s, write what differs, and save what that overwrites", count(len(tables), "table"), c.size(tables))
	} else {
		c.step("copy %s%s, then build the indexes", count(len(tables), "table"), c.size(tables))
	}
	c.step("follow changes to rows and schema")
}

func (c *check) step(format string, arguments ...any) {
	c.Plan = append(c.Plan, fmt.Sprintf(format, arguments...))
}

// size is the planner's estimate, which tables that were never analysed lack.
func (c *check) size(tables []table) string {
	var rows int64
	for _, t := range tables {
		rows += t.estimatedRows
	}
	switch {
	case rows == 0:
		return ""
	case len(c.From.Shards) > 1:
		return fmt.Sprintf(" (about %d rows on %s alone)", rows, c.home.Name)
	}
	return fmt.Sprintf(" (about %d rows)", rows)
}

func describe(s site.Site) string {
	if len(s.Shards) == 1 {
		return s.Home().String()
	}
	return fmt.Sprintf("the %d shards of %s", len(s.Shards), s.Name)
}
