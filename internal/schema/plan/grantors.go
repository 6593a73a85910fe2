package plan

import (
	"cmp"
	_ "embed" // the catalog query
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// A role that holds a grant option can grant in its own name, and only it can then revoke that. Every grant is first made by
// the owner, so a target that cannot act as the grantor still has the rights. Then it is delegated: the grantor makes it,
// and the owner's is revoked. Before those roles' grants change, they are all the owner's again.

//go:embed grantors.sql
var grantorsSQL string

// GrantorsSQL is an expression for what ParseGrants reads. It lists the grants of the grantors too, so that it changes with those.
func GrantorsSQL(acl, owner string) string {
	return strings.NewReplacer("{{acl}}", acl, "{{owner}}", owner).Replace(grantorsSQL)
}

// Grant is one privilege, as one role gave it to another.
type Grant struct {
	Grantor   string // "" for the owner
	Grantee   string
	Privilege string // with a star for the grant option
}

// Grants is some of one object's.
type Grants []Grant

// ParseGrants reads the value of GrantorsSQL.
func ParseGrants(list string) (grants Grants) {
	fields, _ := parseList(list) // PostgreSQL wrote it
	for ; len(fields) >= 3; fields = fields[3:] {
		grants = append(grants, Grant{fields[0], fields[1], fields[2]})
	}
	return grants
}

func (g Grant) plain() string { return strings.TrimSuffix(g.Privilege, "*") }

func (g Grant) sameRight(other Grant) bool {
	return g.Grantee == other.Grantee && g.plain() == other.plain()
}

func (g Grant) isDelegated() bool { return g.Grantor != "" }

// Delegated keeps the rights that some role besides the owner has given, each with all of its grantors.
func (grants Grants) Delegated() Grants {
	return slices.DeleteFunc(slices.Clone(grants), func(g Grant) bool {
		return !slices.ContainsFunc(grants, func(other Grant) bool { return other.isDelegated() && other.sameRight(g) })
	})
}

// without leaves out the grants by or to some roles, and the privileges that a version lacks.
func (grants Grants) without(major int, exempt func(role string) bool) Grants {
	return slices.DeleteFunc(slices.Clone(grants), func(g Grant) bool {
		return len(privileges(major, g.Privilege)) == 0 || exempt(g.Grantee) || g.isDelegated() && exempt(g.Grantor)
	})
}

func (grants Grants) String() string {
	var parts []string
	for _, g := range grants {
		parts = append(parts, fmt.Sprintf("%s to %s by %s", g.Privilege, g.Grantee, cmp.Or(g.Grantor, "the owner")))
	}
	return strings.Join(parts, ", ")
}

// DelegateSQL has the grantors make the grants that an object's owner has made in their place.
func (grants Grants) DelegateSQL(on Grantable) string {
	var given, taken string
	for _, g := range grants {
		if !g.isDelegated() {
			continue
		}
		given += as(g.Grantor, on.grant(g.Grantee, g.Privilege))
		switch own := slices.IndexFunc(grants, func(other Grant) bool { return !other.isDelegated() && other.sameRight(g) }); {
		case own < 0:
			taken += on.revoke(g.Grantee, g.plain())
		case grants[own].Privilege == g.plain():
			taken += on.revoke(g.Grantee, "GRANT OPTION FOR "+g.plain())
		}
	}
	return given + taken
}

func as(role, sql string) string {
	return "SET LOCAL ROLE " + pg.Ident(role) + ";" + sql + "SET LOCAL ROLE NONE;"
}

// MayGrantAsSQL is a condition on pg_roles: the session can grant in that role's name. A superuser grants in the owner's.
const MayGrantAsSQL = `NOT rolsuper
	AND pg_has_role(oid, CASE WHEN current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END)`

func setGrantors(p *Planner, have, goal *object) []Way {
	on, owner := grantable(p, have), p.applied.ownerOf(have)
	exempt := func(role string) bool { return role == owner || p.state.Selection.ignoresRole(role) }
	if !goal.has(attrGrantors) {
		return undelegate(ParseGrants(have.get(attrGrantors)).without(p.Major, exempt), on)
	}
	if have.has(attrGrantors) {
		return refuse(errNotYet)
	}
	grants := ParseGrants(goal.get(attrGrantors)).without(p.Major, exempt)
	var ways []Way
	for _, g := range grants {
		if name := grantTo(g.Grantee); have.get(name) != goal.get(name) {
			return refuse(errNotYet)
		}
		if g.isDelegated() {
			ways = append(ways, obstaclesTo(p, have, g)...)
		}
	}
	return append(ways, statement(grants.DelegateSQL(on))...)
}

// obstaclesTo finds the cases in which a grantor's GRANT would fail, or only warn. The owner's must then stay.
func obstaclesTo(p *Planner, o *object, g Grant) []Way {
	grantor := pg.Ident(g.Grantor)
	ways := []Way{withoutRole(g.Grantor), {
		Unless:   "SELECT true FROM pg_roles WHERE rolname = " + pg.Literal(g.Grantor) + " AND " + MayGrantAsSQL,
		Obstacle: fmt.Errorf("the owner has granted in place of role %s, which must have the link's role as a member, and be no superuser", grantor),
	}}
	if o.is(kindColumn) { // whose grants outlast their grantor's option on the table
		ways = append(ways, Way{
			Unless: fmt.Sprintf("SELECT true WHERE has_column_privilege(%s, (%s), %s, %s)", pg.Literal(g.Grantor),
				p.applied.lookup(p.applied.get(o.parent)), pg.Literal(o.name), pg.Literal(g.plain()+" WITH GRANT OPTION")),
			Obstacle: fmt.Errorf("the owner has granted in place of role %s, which no longer has the grant option", grantor),
		})
	}
	return ways
}

// undelegate makes the grants the owner's. If a grantor can no longer revoke, as when it has lost the use of the schema,
// the owner's CASCADE does. That is second best, as it misses what a grantor owes to a group's option, or to its table's.
func undelegate(grants Grants, on Grantable) []Way {
	var given, returned, cascaded []roleSQL
	for _, g := range grants {
		given = append(given, roleSQL{on.grant(g.Grantee, g.Privilege), []string{g.Grantee}})
		cascaded = append(cascaded, roleSQL{on.revoke(g.Grantee, g.plain()), []string{g.Grantee}})
		if g.isDelegated() {
			returned = append(returned, roleSQL{as(g.Grantor, on.revoke(g.Grantee, g.plain())), []string{g.Grantor, g.Grantee}})
		}
	}
	if len(returned) == 0 {
		return nil
	}
	way := forPresentRoles(slices.Concat(given, returned))
	way.On, way.Else = AnyCause, []Way{forPresentRoles(slices.Concat(cascaded, given))}
	return []Way{way}
}

// roleSQL is SQL that names some roles.
type roleSQL struct {
	sql   string
	roles []string
}

// forPresentRoles leaves out the statements whose roles the target has dropped or renamed.
func forPresentRoles(statements []roleSQL) (way Way) {
	var cases []string
	for _, s := range statements {
		tests := []string{"true"}
		for _, role := range s.roles {
			if role != "public" {
				tests = append(tests, "to_regrole("+pg.Literal(pg.Ident(role))+") IS NOT NULL")
			}
		}
		way.SQL += s.sql
		cases = append(cases, "CASE WHEN "+strings.Join(tests, " AND ")+" THEN "+pg.Literal(s.sql)+" END")
	}
	way.Writer = "SELECT array_to_string(ARRAY[" + strings.Join(cases, ", ") + "], '')"
	return way
}

func afterGrantors(p *Planner, have, _ *object) {
	// What was undelegated is held now, even if a plan since an earlier failure took it for revoked.
	held := map[string][]string{}
	for _, g := range ParseGrants(have.get(attrGrantors)) {
		held[g.Grantee] = append(held[g.Grantee], g.Privilege)
	}
	for role, list := range held {
		slices.Sort(list)
		strongest := slices.DeleteFunc(slices.Clone(list), func(privilege string) bool { return slices.Contains(list, privilege+"*") })
		p.state.record(p.applied.get(have.key).with(grantTo(role), strings.Join(slices.Compact(strongest), ",")))
	}
	// A table's REVOKE reaches its columns.
	for _, column := range p.applied.parts(have.key, kindColumn) {
		p.grantAgain(column)
	}
}

// grantAgain has those of an object's grants made again that are as they should be. The others are due in any case.
func (p *Planner) grantAgain(have *object) {
	goal := p.state.goal(have.key)
	for _, name := range attributesOf(have, nil) {
		if _, isGrant := name.grantee(); (isGrant || name == attrGrantors) && have.get(name) == goal.get(name) {
			p.state.unset(have.key, name)
		}
	}
}

// ownerOf is the owner of an object, or of the table that a column or its identity is in.
func (s *Objects) ownerOf(o *object) string {
	for o.is(kindColumn, kindIdentity) {
		o = s.get(o.parent)
	}
	return o.get(attrOwner)
}

// delegations is what two sides must agree on. An owner grants as the owner, and another owner is a difference already.
func (c *comparison) delegations(o, goal, actual *object) string {
	exempt := func(role string) bool {
		return role == c.source.ownerOf(goal) || role == c.target.ownerOf(actual) || c.state.Selection.ignoresRole(role)
	}
	grants := ParseGrants(o.get(attrGrantors)).without(min(c.SourceMajor, c.TargetMajor), exempt)
	isOurs := func(g Grant) bool {
		return g.Grantee == c.Role && !g.isDelegated() || c.Unlinked && g.Grantee == c.SourceRole
	}
	return slices.DeleteFunc(grants, isOurs).Delegated().String()
}

// Grantors lists the roles in whose name a state's target must grant.
func Grantors(s *State) []string {
	var roles []string
	for k, o := range s.wanted.byKey {
		if !o.has(attrGrantors) || s.goal(k) == nil || s.Selection.ignoresAspect(s.wanted, o, attrGrantors) {
			continue
		}
		for _, g := range ParseGrants(o.get(attrGrantors)) {
			if g.isDelegated() && !s.Selection.ignoresRole(g.Grantor) {
				roles = append(roles, g.Grantor)
			}
		}
	}
	slices.Sort(roles)
	return slices.Compact(roles)
}
