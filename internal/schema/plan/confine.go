package plan

import (
	"fmt"
	"slices"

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

// Evaluation says whether DDL must run as the owner of what it alters, lest an ordinary role's code get Waybill's rights.
type Evaluation struct {
	Owner string // a query for that role, which finds none if Waybill's own will do

	// Unless the DDL brings an expression, only code that these tables or the new type reach can run.
	Expression bool
	Tables     []string // queries for their OIDs
	NewType    string
}

// evaluation is the Evaluation of DDL that creates or changes goal, or nil if that runs no code.
func evaluation(applied *Objects, goal *object) *Evaluation {
	altered, joining := applied.get(goal.parent), applied.get(goal.parent)
	if goal.is(kindTable) {
		altered, joining = applied.get(goal.ref(attrPartitionOf)), applied.get(goal.key)
	}
	if !goal.is(kindTable, kindColumn, kindCheck) || !altered.is(kindTable, kindDomain) || joining == nil {
		return nil
	}
	owner := fmt.Sprintf(tableOwnerSQL, applied.lookup(altered), applied.lookup(joining))
	if altered.is(kindDomain) {
		owner = fmt.Sprintf(domainOwnerSQL, applied.lookup(altered))
	}
	return &Evaluation{Owner: owner, Expression: goal.is(kindCheck) || goal.has(attrGenerated), NewType: goal.text(attrType),
		Tables: slices.Compact([]string{applied.lookup(altered), applied.lookup(joining)})}
}

// ownerColumns names the owner of each kind of object that holds code, or runs it with its owner's rights.
var ownerColumns = map[kind]string{
	kindRoutine: "proowner FROM pg_proc", kindDomain: "typowner FROM pg_type",
	kindTable: "relowner FROM pg_class", kindView: "relowner FROM pg_class", kindMatview: "relowner FROM pg_class",
}

// disown gives such an object to the stand-in until its own role can have it. Otherwise it would pass for a superuser's.
func disown(applied *Objects, o *object) string {
	if ownerColumns[o.kind] == "" {
		return ""
	}
	owner := fmt.Sprintf("SELECT %s WHERE oid = (%s)", ownerColumns[o.kind], applied.lookup(o))
	isOurs := "EXISTS (SELECT FROM pg_roles WHERE rolname = current_user AND rolsuper AND oid = (" + owner + "))"
	return "DO " + pg.Literal("BEGIN IF "+isOurs+" THEN "+applied.alter(o)+"OWNER TO "+StandIn+"; END IF; END")
}
