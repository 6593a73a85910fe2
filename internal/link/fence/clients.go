package fence

import (
	"context"
	_ "embed" // the SQL
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

//go:embed turn_away.sql
var turnAwaySQL string

// TurnAway makes a fenced database's new sessions read-only, so that a client with several hosts and
// target_session_attrs=read-write passes it over. Call it only once another host is ready for that client.
// It does nothing if only some tables are fenced, or if the role does not own the database.
func (f Fence) TurnAway(ctx context.Context, conn *pgx.Conn) error {
	if f.Covers != nil {
		return nil
	}
	sql := do(turnAwaySQL, "{{readmit}}", pg.Literal(f.readmit()), "{{setting}}", pg.FenceSetting)
	return change(ctx, conn, "make new sessions read-only", sql)
}

// NotTurnedAway lists the roles whose own setting overrides the one that TurnAway makes.
func (f Fence) NotTurnedAway(ctx context.Context, q pg.Querier) (roles []string, err error) {
	if f.Covers != nil {
		return nil, nil
	}
	err = q.QueryRow(ctx, `SELECT ARRAY(SELECT DISTINCT setrole::regrole::text FROM pg_db_role_setting, unnest(setconfig) entry
		WHERE setrole <> 0 AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
			AND entry ~* ('^' || $1 || '=(of|[fn0])') ORDER BY 1)`, pg.Once, pg.FenceSetting).Scan(&roles)
	return roles, err
}

// turnedAwaySince is the time of TurnAway, or nil.
func (f Fence) turnedAwaySince(ctx context.Context, q pg.Querier) (since *time.Time, err error) {
	const sql = `SELECT (SELECT split_part(prosrc, '-- since ', 2)::timestamptz FROM pg_proc WHERE oid = to_regprocedure($1))`
	if err := q.QueryRow(ctx, sql, f.readmit()).Scan(&since); err != nil {
		return nil, fmt.Errorf("read the fence: %w", err)
	}
	return since, nil
}

// endReadOnlySessions ends the idle sessions that began after a time. They would
// stay read-only for life, and a pool would go on lending them to writers.
func endReadOnlySessions(ctx context.Context, conn *pgx.Conn, since time.Time) error {
	_, err := conn.Exec(ctx, do(`DECLARE session int; BEGIN
		FOR session IN SELECT pid FROM pg_stat_activity
			WHERE datname = current_database() AND backend_type = 'client backend' AND state = 'idle'
				AND backend_start BETWEEN {{since}} AND now() AND pid NOT IN ({{own}})
		LOOP
			BEGIN PERFORM pg_terminate_backend(session); EXCEPTION WHEN insufficient_privilege THEN NULL; END;
		END LOOP; END`, "{{since}}", pg.Literal(since.UTC().Format(time.RFC3339Nano)), "{{own}}", ownSessionsSQL))
	if err != nil {
		return fmt.Errorf("end the sessions that began read-only: %w", err)
	}
	return nil
}
