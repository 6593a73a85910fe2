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

// privilegeStatements returns the makers of GRANT and REVOKE for an object.
func privilegeStatements(p *Planner, o *object, role string) (grant, revoke func(privilege string) string) {
	var prefix, columns, on string
	switch parent := p.applied.get(o.parent); o.kind {
	case kindDefaultGrants:
		if prefix, on = "ALTER DEFAULT PRIVILEGES FOR ROLE "+pg.Ident(o.get(attrRole))+" ", o.get(attrClass); parent != nil {
			prefix += "IN SCHEMA " + pg.Ident(parent.name) + " "
		}
	case kindColumn:
		columns, on = " ("+pg.Ident(o.name)+")", "TABLE "+p.applied.sqlName(parent)
	case kindOther:
		on = otherGrantSpec(o)
	default:
		on = kinds[o.kind].grantOn + " " + p.applied.sqlName(o)
	}
	grant = func(privilege string) string {
		sql := prefix + "GRANT " + strings.TrimSuffix(privilege, "*") + columns + " ON " + on + " TO " + pg.Ident(role)
		if strings.HasSuffix(privilege, "*") {
			sql += " WITH GRANT OPTION"
		}
		return sql + ";"
	}
	revoke = func(privilege string) string {
		return prefix + "REVOKE " + strings.TrimSuffix(privilege, "*") + columns + " ON " + on + " FROM " + pg.Ident(role) + ";"
	}
	return grant, revoke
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
		after: func(p *Planner, have, goal *object) { // a table's REVOKE reaches its columns
			kept := privileges(p.Major, goal.get(name))
			if slices.ContainsFunc(privileges(p.Major, have.get(name)), func(held string) bool { return !slices.Contains(kept, held) }) {
				for _, column := range p.applied.parts(have.key, kindColumn) {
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
	grant, revoke := privilegeStatements(p, have, role)
	wanted := privileges(p.Major, goal.get(name))
	var sql string
	for _, privilege := range privileges(p.Major, have.get(name)) {
		if !slices.Contains(wanted, privilege) {
			sql += revoke(privilege)
		}
	}
	for _, privilege := range wanted {
		sql += grant(privilege)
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
	grant, revoke := privilegeStatements(p, have, have.get(attrOwner))
	sql := grant("ALL")
	for _, privilege := range privileges(p.Major, goal.get(attrRevoked)) {
		sql += revoke(privilege)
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
