package schema

import (
	"fmt"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// defineWithRights runs a step's DDL as an ordinary role, if a superuser would otherwise run that role's code.
func (x *executor) defineWithRights(step plan.Step, sql string) error {
	role := x.evaluator(step.Evaluates)
	if role != 0 || step.Author == nil || !x.isLesser(step.Author.Role) {
		return x.define(sql, x.confinedTo(role))
	}
	name := step.Author.Role
	if !x.hasRole(name) {
		name = plan.StandIn
	}
	defer x.lendSchema(step.Author.Schema, name)()
	return x.define(sql, x.confinedTo(x.oid("SELECT oid FROM pg_roles WHERE rolname = "+pg.Literal(name))))
}

func (x *executor) confinedTo(role change.OID) pg.Confinement {
	if role != 0 && x.preparable {
		return pg.Confinement{Role: role}.Preparable(x.conn)
	}
	return pg.Confinement{Role: role}
}

// evaluator finds the role that must run DDL which evaluates rows, or 0. Any failure to tell ends the session.
func (x *executor) evaluator(e *plan.Evaluation) change.OID {
	if e == nil {
		return 0
	}
	text, err := x.value(e.Owner)
	x.abort(err)
	reachesCode := func(table string) bool {
		role, err := pg.CodeRole(x.ctx, x.db, x.oid(table), e.NewType)
		x.abort(err)
		return role != 0
	}
	if text == "" || !e.Expression && !slices.ContainsFunc(e.Tables, reachesCode) {
		return 0
	}
	owner, err := plan.ParseOID(text)
	x.abort(err)
	return owner
}

// isLesser reports that Waybill's role is a superuser on the target, and the named one is not.
func (x *executor) isLesser(role string) bool {
	found, err := x.value("SELECT true WHERE current_setting('is_superuser')::boolean AND NOT EXISTS (" +
		"SELECT FROM pg_roles WHERE rolsuper AND rolname = " + pg.Literal(role) + ")")
	x.abort(err)
	return found != ""
}

// lendSchema lets a role create in a schema, until takeBack. It may own an object there that it could not have made.
func (x *executor) lendSchema(schema, role string) (takeBack func()) {
	lacking := x.find(fmt.Sprintf(`SELECT string_agg(privilege, ', ') FROM pg_namespace n, unnest('{USAGE,CREATE}'::text[]) privilege
		WHERE nspname = %s AND NOT has_schema_privilege(%s, n.oid, privilege)`, pg.Literal(schema), pg.Literal(role)))
	if lacking == "" {
		return func() {}
	}
	x.control(fmt.Sprintf("GRANT %s ON SCHEMA %s TO %s", lacking, pg.Ident(schema), pg.Ident(role)))
	return func() {
		x.control(fmt.Sprintf("REVOKE %s ON SCHEMA %s FROM %s", lacking, pg.Ident(schema), pg.Ident(role)))
	}
}
