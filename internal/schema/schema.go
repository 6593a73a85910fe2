// Package schema copies a database's structure and follows its changes.
//
// One set of catalog queries describes every object by its source OID. An event
// trigger logs those descriptions in stream order, Describe reads them all from
// a snapshot, and a Mirror derives the target's DDL from how they differ from
// what it has applied. Statement text is never replayed.
//
// It works in three steps: catalog.go reads, package plan decides, and execute.go runs what was planned.
//
// Invariant: a Mirror's record of what it has applied commits with the DDL
// itself. Whatever is wanted and not applied is retried, and named by
// NotFollowed; a table whose rows the DDL may have left unequal is reported stale.
package schema

import (
	"embed"
	"strings"

	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// The values that callers share with the planner.
type (
	Selection = plan.Selection
	Leaf      = plan.Leaf
	Event     = plan.Event
	Script    = plan.Script
	Phase     = plan.Phase
)

// The phases of a first copy.
const (
	Empty    = plan.Empty
	Created  = plan.Created
	Complete = plan.Complete
)

//go:embed sql/*.sql
var sqlFiles embed.FS

// systemSchemas selects the system's schemas that users can create objects in.
const systemSchemas = "SELECT oid FROM pg_namespace WHERE nspname IN ('pg_catalog', 'information_schema') AND oid < 16384"

// usersTrigger is a condition on a trigger's or an event trigger's columns. Waybill's own run its own functions.
func usersTrigger(name, function string) string {
	return "(" + name + " !~ '^waybill_' OR (SELECT home.nspname <> 'waybill' FROM pg_proc run" +
		" JOIN pg_namespace home ON home.oid = run.pronamespace WHERE run.oid = " + function + "))"
}

// loadSQL returns an embedded file, with each {{name}} replaced as the pairs say.
func loadSQL(name string, pairs ...string) string {
	text, err := sqlFiles.ReadFile("sql/" + name + ".sql")
	if err != nil {
		panic(err) // every call is made at start-up, with a constant name
	}
	sql := strings.NewReplacer(pairs...).Replace(string(text))
	return strings.NewReplacer(
		"{{user_schemas}}", pg.UserSchemas, "{{user_relation}}", pg.UserRelation, "{{other_name}}", plan.OtherNameSQL,
		"{{fence_setting}}", pg.FenceSetting, "{{fenced_functions}}", pg.FencedFunctionsSQL, "{{system_schemas}}", systemSchemas,
		"{{user_trigger}}", usersTrigger("tgname", "tgfoid"), "{{user_event_trigger}}", usersTrigger("evtname", "evtfoid"),
	).Replace(sql)
}
