package plan

import (
	"fmt"

	"waybill/internal/pg"
)

// A table that joined an extension at run time is followed like any other, and joins it on the target too.

func membershipSQL(s *Objects, table *object, verb string) string {
	if !table.has(attrJoined) {
		return ""
	}
	return "ALTER EXTENSION " + pg.Ident(table.get(attrJoined)) + " " + verb + " " + s.spec(table) + ";"
}

// leaveSQL must come before a table is dropped, or is "".
func leaveSQL(s *Objects, table *object) string { return membershipSQL(s, table, "DROP") }

func setJoined(p *Planner, have, goal *object) []Way {
	joining := have.with(attrJoined, goal.get(attrJoined))
	return statement(leaveSQL(p.applied, have) + membershipSQL(p.applied, joining, "ADD"))
}

// takeFromScriptSQL is for a table that the target's extension has made by itself. After pg_upgrade, all of a source's
// members look as if they had joined later. The table then does so here too, and the source's rows replace the script's.
func takeFromScriptSQL(s *Objects, table *object) string {
	return "DO " + pg.Literal(fmt.Sprintf(`BEGIN IF EXISTS (SELECT FROM pg_class c WHERE oid = (%s) AND NOT (%s)) THEN
		%s %s DELETE FROM ONLY %s; END IF; END`,
		s.lookup(table), pg.UserRelation, leaveSQL(s, table), membershipSQL(s, table, "ADD"), s.sqlName(table))) + ";"
}
