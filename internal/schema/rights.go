package schema

import (
	"fmt"
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// defineWithRights runs a step's DDL as an ordinary role, if a superuser would otherwise run that role's code.
func (x *executor) defineWithRights(step plan.Step, sql string) error {
	role := x.evaluator(step.Evaluates)
	if role == 0 && step.Author != nil && x.isLesser(step.Author.Role) {
		name := step.Author.Role
		if !x.hasRole(name) {
			name = plan.StandIn
		}
		role = x.oid("SELECT oid FROM pg_roles WHERE rolname = " + pg.Literal(name))
		defer x.lendSchemas(role, "USAGE,CREATE", step.Author.Schema)()
		defer x.lendReferences(role, step.Author.References)()
	}
	if role != 0 {
		defer x.lendSchemas(role, "USAGE", plan.SchemasNamed(sql)...)()
	}
	return x.define(sql, x.confinedTo(role))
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

// lendSchemas gives a role privileges on schemas, until takeBack. It may own an object that it could not have made.
func (x *executor) lendSchemas(role change.OID, privileges string, schemas ...string) (takeBack func()) {
	names := []string{"NULL"}
	for _, schema := range schemas {
		names = append(names, pg.Literal(schema))
	}
	return x.lend(role, fmt.Sprintf(`SELECT format('%%s ON SCHEMA %%I', privilege, nspname) FROM pg_namespace n, unnest('{%s}'::text[]) privilege
		WHERE nspname IN (%s) AND NOT has_schema_privilege(%d, n.oid, privilege)`, privileges, strings.Join(names, ", "), role))
}

// lendReferences lets a role's foreign key refer to a table. It goes by column, since a table's REVOKE would reach the role's own.
func (x *executor) lendReferences(role change.OID, table pg.Name) (takeBack func()) {
	if table.Name == "" {
		return func() {}
	}
	return x.lend(role, fmt.Sprintf(`SELECT format('REFERENCES (%%I) ON %%s', attname, attrelid::regclass) FROM pg_attribute
		WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped AND NOT has_column_privilege(%d, attrelid, attnum, 'REFERENCES')`,
		pg.Literal(table.SQL()), role))
}

// lend grants what a query lists, each as PRIVILEGE ON OBJECT.
func (x *executor) lend(role change.OID, lacking string) (takeBack func()) {
	statements := func(format string) string {
		return x.find(fmt.Sprintf("SELECT string_agg(format('%s', what, %d::regrole), ';') FROM (%s) lacking(what)", format, role, lacking))
	}
	revoke := statements("REVOKE %s FROM %s")
	if revoke == "" {
		return func() {}
	}
	x.control(statements("GRANT %s TO %s"))
	return func() { x.control(revoke) }
}
