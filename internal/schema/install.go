package schema

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/schema/plan"
)

// LogTable is where the event trigger writes. Each inserted row is an Event.
var LogTable = pg.Name{Schema: "waybill", Name: "ddl_log"}

const (
	triggerFunctions = `waybill.ddl_log, waybill.ddl_dropped, waybill.ddl_ended, waybill.ddl_keep_updatable,
		waybill.ddl_allow_unlogged, waybill.ddl_reach, waybill.ddl_describe, waybill.ddl_touched, waybill.ddl_wrote`
	dropTriggers = `DROP EVENT TRIGGER IF EXISTS waybill_ddl_start, waybill_ddl_end, waybill_ddl_drop, waybill_ddl_rewrite;
		DROP FUNCTION IF EXISTS ` + triggerFunctions + ";\n"
)

// SourceLock serialises the changes that Waybill's processes make to one source.
var SourceLock = fmt.Sprintf("SELECT pg_advisory_xact_lock(%d, 1935894629)", pg.LockSchema)

// SourceComponent is what Waybill stores on a source for its DDL log and its publications.
var SourceComponent = pg.Component{Name: "ddl", Steps: []string{`
CREATE TABLE waybill.ddl_log (id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY, event text NOT NULL);
-- The tables that Waybill gave REPLICA IDENTITY FULL, and what they had.
CREATE TABLE waybill.full_identity (relation regclass PRIMARY KEY, previous "char" NOT NULL);
-- Newly published tables whose earlier writers may still be running.
CREATE TABLE waybill.publishing (publication text, relation regclass, PRIMARY KEY (publication, relation));
`, `
-- The trigger writes in users' sessions, where a sequence would change what lastval() returns.
ALTER TABLE waybill.ddl_log ALTER id DROP IDENTITY, ALTER id SET DEFAULT uuid_hash_extended(gen_random_uuid(), 0);
`}, Drop: dropTriggers + "DROP TABLE waybill.ddl_log, waybill.full_identity, waybill.publishing"}

var (
	// IdentitySQL continues a FROM clause that has pg_class c, with what keeps that table from being published.
	IdentitySQL = loadSQL("identity")
	triggerSQL  = loadSQL("trigger", "{{families}}", describeTouched(), "{{identity}}", IdentitySQL,
		"{{functions}}", triggerFunctions, "{{version}}", plan.EventVersion)

	// triggerRelease is stored as a comment, so that Install replaces another release's trigger.
	triggerRelease = fmt.Sprintf("Waybill's DDL log, release %.8x", sha256.Sum256([]byte(triggerSQL)))
)

// describeTouched is the body of waybill.ddl_describe: Describe's own queries, filtered.
func describeTouched() string {
	const filter = `waybill.ddl_touched(d.w1) OR waybill.ddl_touched(d.w2) OR waybill.ddl_touched(d.w3)
		OR d.catalog || '.' || d.id || '.' || d.sub = ANY ($6)`
	var body strings.Builder
	for i, f := range []plan.Family{plan.Relations, plan.Types, plan.Routines, plan.Containers, plan.Others} {
		parameter := fmt.Sprintf("$%d", i+1)
		fmt.Fprintf(&body, "IF cardinality(%s) > 0 THEN descriptions := descriptions || ARRAY(\n%s); END IF;\n",
			parameter, strings.ReplaceAll(familySQL(f, filter), "$1", parameter))
	}
	return body.String()
}

// Install prepares a source. It reports whether DDL is logged by event
// triggers; if the role may not create them, only Converge sees changes.
func Install(ctx context.Context, conn *pgx.Conn) (events bool, err error) {
	err = pg.MigrateAfter(ctx, conn, []pg.Component{SourceComponent}, pg.Into(ctx, &events, triggersCurrent))
	if err != nil || events {
		return events, err
	}
	err = pg.ChangeWithShortLocks(ctx, conn, "install the DDL trigger", SourceLock, func(q pg.Querier) (string, error) {
		if current, err := triggersCurrent(ctx, q); err != nil || current {
			return "", err
		}
		return dropTriggers + triggerSQL + "COMMENT ON FUNCTION waybill.ddl_log IS " + pg.Literal(triggerRelease), nil
	})
	if pg.Code(err) == pg.InsufficientPrivilege {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("install the DDL trigger: %w", err)
	}
	return true, nil
}

func triggersCurrent(ctx context.Context, q pg.Querier) (current bool, err error) {
	err = q.QueryRow(ctx, `SELECT count(*) = 4 FROM pg_event_trigger
		WHERE evtname ~ '^waybill_ddl_' AND evtenabled = 'A' AND obj_description(evtfoid, 'pg_proc') = $1`, pg.Once, triggerRelease).Scan(&current)
	if err != nil {
		return false, fmt.Errorf("look for the DDL trigger: %w", err)
	}
	return current, nil
}

// Uninstall removes what Install made. Call it after the last publication is dropped.
func Uninstall(ctx context.Context, conn *pgx.Conn) error {
	return pg.Remove(ctx, conn, SourceComponent)
}

// PruneLog empties LogTable. Its rows matter only as changes in the stream.
func PruneLog(ctx context.Context, q pg.Querier) error {
	if _, err := q.Exec(ctx, "DELETE FROM waybill.ddl_log"); err != nil {
		return fmt.Errorf("prune the DDL log: %w", err)
	}
	return nil
}

// DecodeEvent reads a row that was inserted into LogTable.
func DecodeEvent(rel *change.Relation, row change.Tuple) (Event, error) {
	values, at := row.Values(nil), rel.Index("event")
	if at < 0 || at >= len(values) {
		return Event{}, fmt.Errorf("a row of %s has no event", LogTable)
	}
	return plan.ParseEvent(string(values[at].Data)) // text has the same bytes in binary
}
