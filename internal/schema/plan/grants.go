package plan

import (
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// withoutRole spares the target's log an error for each object of a missing role.
func withoutRole(role string) Way {
	return Way{NoRole: role, Obstacle: missingRoleError(role)}
}

type missingRoleError string

func (role missingRoleError) Error() string {
	return fmt.Sprintf("the target has no such role; run CREATE ROLE %s there", pg.Ident(string(role)))
}

func setOwner(p *Planner, have, goal *object) []Way {
	if !goal.has(attrOwner) {
		return nil
	}
	missing := withoutRole(goal.get(attrOwner))
	missing.First = disown(p.applied, have)
	return []Way{missing, {SQL: p.applied.alter(have) + "OWNER TO " + pg.Ident(goal.get(attrOwner))}}
}

// afterOwner notes that the new owner's grants have merged with its rights as owner.
func afterOwner(p *Planner, have, goal *object) {
	p.state.unset(have.key, grantTo(goal.get(attrOwner)))
}

// Grantable is how GRANT and REVOKE refer to an object.
type Grantable struct {
	On string // such as TABLE public.item

	prefix, columns string
}

func grantable(p *Planner, o *object) (g Grantable) {
	switch parent := p.applied.get(o.parent); o.kind {
	case kindDefaultGrants:
		if g.prefix, g.On = "ALTER DEFAULT PRIVILEGES FOR ROLE "+pg.Ident(o.get(attrRole))+" ", o.get(attrClass); parent != nil {
			g.prefix += "IN SCHEMA " + pg.Ident(parent.name) + " "
		}
	case kindColumn:
		g.columns, g.On = " ("+pg.Ident(o.name)+")", "TABLE "+p.applied.sqlName(parent)
	case kindOther:
		g.On = otherGrantSpec(o)
	default:
		g.On = kinds[o.kind].grantOn + " " + p.applied.sqlName(o)
	}
	return g
}

func (g Grantable) grant(role, privilege string) string {
	sql := g.prefix + "GRANT " + strings.TrimSuffix(privilege, "*") + g.columns + " ON " + g.On + " TO " + pg.Ident(role)
	if strings.HasSuffix(privilege, "*") {
		sql += " WITH GRANT OPTION"
	}
	return sql + ";"
}

func (g Grantable) revoke(role, privilege string) string {
	return g.prefix + "REVOKE " + strings.TrimSuffix(privilege, "*") + g.columns + " ON " + g.On + " FROM " + pg.Ident(role) + " CASCADE;"
}

// privileges splits a list, without those that a version lacks.
func privileges(major int, list string) []string {
	return slices.DeleteFunc(strings.Split(list, ","), func(privilege string) bool {
		return privilege == "" || strings.HasPrefix(privilege, "MAINTAIN") && major < 17
	})
}

// grantSetting is the setting of one role's privileges.
func grantSetting(role string) setting {
	name := grantTo(role)
	return setting{name: name,
		set: func(p *Planner, have, goal *object) []Way {
			missing := withoutRole(role)
			if !goal.has(name) {
				missing.Obstacle = nil
			}
			return append([]Way{missing}, setGrant(p, role, have, goal)...)
		},
		after: func(p *Planner, have, goal *object) {
			delegated := slices.ContainsFunc(ParseGrants(have.get(attrGrantors)), func(g Grant) bool { return g.Grantee == role })
			if delegated && have.get(attrGrantors) == goal.get(attrGrantors) {
				p.state.unset(have.key, attrGrantors) // the owner may have repeated what another has granted
			}
			// A table's REVOKE reaches its columns.
			kept := privileges(p.Major, goal.get(name))
			if slices.ContainsFunc(privileges(p.Major, have.get(name)), func(held string) bool { return !slices.Contains(kept, held) }) {
				for _, column := range p.applied.parts(have.key, kindColumn) {
					if column.has(attrGrantors) {
						p.grantAgain(column)
					}
					p.state.unset(column.key, name)
				}
			}
		}}
}

func setGrant(p *Planner, role string, have, goal *object) []Way {
	name := grantTo(role)
	if role == have.get(attrOwner) {
		if !goal.has(name) {
			return nil
		}
		return refuse(errNotYet) // the target's owner, until the source's can be
	}
	on := grantable(p, have)
	wanted := privileges(p.Major, goal.get(name))
	var sql string
	for _, privilege := range privileges(p.Major, have.get(name)) {
		if !slices.Contains(wanted, privilege) {
			sql += on.revoke(role, privilege)
		}
	}
	for _, privilege := range wanted {
		sql += on.grant(role, privilege)
	}
	return statement(sql)
}

// setRevoked follows the privileges that an owner has given up.
func setRevoked(p *Planner, have, goal *object) []Way {
	if have.get(attrOwner) != goal.get(attrOwner) {
		return refuse(errNotYet)
	}
	if !goal.has(attrOwner) {
		return nil
	}
	on, owner := grantable(p, have), have.get(attrOwner)
	sql := on.grant(owner, "ALL")
	for _, privilege := range privileges(p.Major, goal.get(attrRevoked)) {
		sql += on.revoke(owner, privilege)
	}
	return statement(sql)
}

// withUsualGrants returns default privileges as they are before anyone changes them.
func (o *object) withUsualGrants() *object {
	if o.parent != (key{}) {
		return o
	}
	return o.with(grantTo("public"), map[string]string{"FUNCTIONS": "EXECUTE", "TYPES": "USAGE"}[o.get(attrClass)])
}

func resetDefaultGrants(p *Planner, have *object, gone Way) error {
	usual := bare(have).withUsualGrants()
	for _, s := range settingsOf(have, usual) {
		if !s.same(have, usual) {
			outcome := p.emit("drop", have.key, nil, append([]Way{gone}, s.set(p, have, usual)...)...)
			if outcome.Err != nil {
				return outcome.Err
			}
		}
	}
	return nil
}
