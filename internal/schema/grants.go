package schema

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// grantPrefix starts the name of an attribute that lists one role's
// privileges, with commas between them and a star for the grant option.
const grantPrefix = "grant "

// requireRole spares the target's log an error for each object of a missing role.
func (r *run) requireRole(role string) error {
	if _, asked := r.roles[role]; !asked {
		found, err := r.value("SELECT true FROM pg_roles WHERE rolname = " + pg.Literal(role))
		if err != nil {
			return err
		}
		r.roles[role] = found != "" || role == "public"
	}
	if !r.roles[role] {
		return fmt.Errorf("the target has no such role; run CREATE ROLE %s there", pg.Ident(role))
	}
	return nil
}

func (r *run) setOwner(have, goal *object) error {
	owner := goal.get("owner")
	if err := r.requireRole(owner); err != nil {
		if have.is(kindRoutine) {
			return cmp.Or(r.disown(have), err)
		}
		return err
	}
	if err := r.exec(r.applied.alter(have) + "OWNER TO " + pg.Ident(owner)); err != nil {
		return err
	}
	r.unset(have.key, grantPrefix+owner) // they have merged with the owner's
	return nil
}

// privilegeStatements returns the makers of GRANT and REVOKE for an object.
func (r *run) privilegeStatements(o *object, role string) (grant, revoke func(privilege string) string) {
	var prefix, columns, on string
	switch parent := r.applied.get(o.parent); o.kind {
	case kindDefaultGrants:
		if prefix, on = "ALTER DEFAULT PRIVILEGES FOR ROLE "+pg.Ident(o.get("role"))+" ", o.get("class"); parent != nil {
			prefix += "IN SCHEMA " + pg.Ident(parent.name) + " "
		}
	case kindColumn:
		columns, on = " ("+pg.Ident(o.name)+")", "TABLE "+r.applied.sqlName(parent)
	default:
		on = kinds[o.kind].grantOn + " " + r.applied.sqlName(o)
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

// privileges splits a list, without those that the target's version lacks.
func (r *run) privileges(list string) []string {
	return slices.DeleteFunc(strings.Split(list, ","), func(p string) bool {
		return p == "" || strings.HasPrefix(p, "MAINTAIN") && pg.Major(r.conn) < 17
	})
}

func (r *run) setGrant(name string, have, goal *object) error {
	role := strings.TrimPrefix(name, grantPrefix)
	if err := r.requireRole(role); err != nil {
		if !goal.has(name) {
			return r.fatal
		}
		return err
	}
	if role == have.get("owner") {
		if !goal.has(name) {
			return nil
		}
		return errNotYet // the target's owner, until the source's can be
	}
	grant, revoke := r.privilegeStatements(have, role)
	wanted := r.privileges(goal.get(name))
	var sql string
	for _, privilege := range r.privileges(have.get(name)) {
		if !slices.Contains(wanted, privilege) {
			sql += revoke(privilege)
		}
	}
	revokes := sql != ""
	for _, privilege := range wanted {
		sql += grant(privilege)
	}
	if err := r.exec(sql); err != nil || !revokes {
		return err
	}
	for _, column := range r.applied.parts(have.key, kindColumn) { // a table's REVOKE reaches its columns
		r.unset(column.key, name)
	}
	return nil
}

// setRevoked follows the privileges that an owner has given up.
func (r *run) setRevoked(have, goal *object) error {
	if have.get("owner") != goal.get("owner") {
		return errNotYet
	}
	if !goal.has("owner") {
		return nil
	}
	grant, revoke := r.privilegeStatements(have, have.get("owner"))
	sql := grant("ALL")
	for _, privilege := range r.privileges(goal.get("revoked")) {
		sql += revoke(privilege)
	}
	return r.exec(sql)
}

// withUsualGrants returns default privileges as they are before anyone changes them.
func (o *object) withUsualGrants() *object {
	if o.parent != (key{}) {
		return o
	}
	return o.with(grantPrefix+"public", map[string]string{"FUNCTIONS": "EXECUTE", "TYPES": "USAGE"}[o.get("class")])
}

func (r *run) resetDefaultGrants(have *object) error {
	usual := bare(have).withUsualGrants()
	for _, s := range settingsOf(have, usual) {
		if !s.same(have, usual) {
			if err := s.set(r, have, usual); err != nil {
				return err
			}
		}
	}
	return nil
}
