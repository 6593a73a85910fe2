package schema

import (
	"fmt"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// PostgreSQL builds an index and fills a materialized view as its owner. But
// ALTER TABLE and ALTER DOMAIN check and compute rows as whoever runs them.

// Only a superuser can have altered a table on the source that has a superuser's table below it.
const (
	tableOwnerSQL = `WITH RECURSIVE altered(oid) AS (
		SELECT unnest(ARRAY[(%[1]s), (%[2]s)]) UNION SELECT inhrelid FROM altered JOIN pg_inherits ON inhparent = altered.oid)
		SELECT relowner FROM pg_class WHERE oid = (%[1]s) AND current_setting('is_superuser')::boolean AND NOT EXISTS (
		  SELECT FROM altered JOIN pg_class c USING (oid) JOIN pg_roles r ON r.oid = c.relowner WHERE r.rolsuper)`
	domainOwnerSQL = `SELECT typowner FROM pg_type t JOIN pg_roles r ON r.oid = t.typowner
		WHERE t.oid = (%s) AND current_setting('is_superuser')::boolean AND NOT r.rolsuper`
)

// confined runs a step that creates or changes goal, as the owner of the table or
// domain that it alters if that may run code of an ordinary role.
func (r *run) confined(goal *object, step func() error) error {
	role, err := r.evaluator(goal)
	if err != nil {
		return err
	}
	r.confinement = pg.Confinement{Role: role}
	if !r.ownTransaction {
		r.confinement = r.confinement.Preparable(r.conn)
	}
	err = step()
	r.confinement = pg.Confinement{}
	return err
}

// evaluating marks a setter whose SQL checks or computes rows.
func evaluating(set setter) setter {
	return func(r *run, have, goal *object) error {
		return r.confined(goal, func() error { return set(r, have, goal) })
	}
}

// evaluator is the role that must run the DDL for goal, or 0 if Waybill's own may.
func (r *run) evaluator(goal *object) (change.OID, error) {
	altered, joining := r.applied.get(goal.parent), r.applied.get(goal.parent)
	if goal.is(kindTable) {
		altered, joining = r.applied.get(goal.ref("partition_of")), r.applied.get(goal.key)
	}
	if !goal.is(kindTable, kindColumn, kindCheck) || !altered.is(kindTable, kindDomain) || joining == nil {
		return 0, nil
	}
	sql := fmt.Sprintf(tableOwnerSQL, r.applied.lookup(altered), r.applied.lookup(joining))
	if altered.is(kindDomain) {
		sql = fmt.Sprintf(domainOwnerSQL, r.applied.lookup(altered))
	}
	owner, err := r.value(sql)
	if err != nil || owner == "" {
		return 0, err
	}
	bringsExpression := goal.is(kindCheck) || goal.has("generated")
	if !bringsExpression && !r.reachesCode(altered, goal.text("type")) && (joining == altered || !r.reachesCode(joining, "")) {
		return 0, r.fatal
	}
	return parseOID(owner)
}

func (r *run) reachesCode(table *object, newType string) bool {
	var role change.OID
	oid, err := parseOID(r.locate(table))
	if err == nil && r.fatal == nil {
		role, err = pg.CodeRole(r.ctx, r.m.conn, oid, newType)
	}
	r.abort(err)
	return role != 0
}

// A function whose role the target lacks would stay a superuser's, and pass for one that a superuser wrote.
const disownSQL = `DO $disown$ DECLARE routine regprocedure := (SELECT p.oid FROM pg_proc p JOIN pg_roles r ON r.oid = p.proowner
	WHERE p.oid = current_setting('waybill.routine')::oid AND r.rolname = current_user AND r.rolsuper);
BEGIN
  IF routine IS NOT NULL THEN EXECUTE format('ALTER ROUTINE %s OWNER TO pg_database_owner', routine); END IF;
END $disown$`

// disown gives a routine to the database's owner until its own can have it.
func (r *run) disown(routine *object) error {
	_, err := r.value("SELECT set_config('waybill.routine', (" + r.applied.lookup(routine) + ")::text, true);" + disownSQL)
	return err
}
