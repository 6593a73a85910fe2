// Package cluster handles what belongs to a whole server, and so is in no
// database's stream: the databases themselves, roles, and other tools' slots.
//
// Invariant: it writes only to a target, drops nothing there, and never takes
// a right from the role that Waybill connects as. No password is in a finding or an error.
package cluster

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// maintenanceDatabase is the one that a new server comes with.
const maintenanceDatabase = "postgres"

// linkSlots matches the names of the slots that links read.
const linkSlots = "^waybill_[a-z0-9]{12}_[a-z0-9]{8}"

// inDatabase runs use on another database of an endpoint's server.
func inDatabase(ctx context.Context, server pg.Endpoint, database string, use func(*pgx.Conn) error) error {
	return server.InDatabase(database).With(ctx, use)
}

// onServer runs use on an endpoint's database, or on another if that does not exist.
func onServer(ctx context.Context, server pg.Endpoint, use func(*pgx.Conn) error) error {
	err := server.With(ctx, use)
	if NoDatabase(err) {
		return inDatabase(ctx, server, maintenanceDatabase, use)
	}
	return err
}

// usersDatabase is a condition on pg_database that leaves out the templates that every server has.
const usersDatabase = "datname NOT IN ('template0', 'template1')"

// Databases lists those of a server that should get a link, and the others: templates, those that allow no
// connections, and those that belong to its administrators alone.
func Databases(ctx context.Context, server pg.Endpoint) (open, closed []string, err error) {
	err = onServer(ctx, server, func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, `SELECT array_agg(datname ORDER BY datname) FILTER (WHERE open),
				array_agg(datname ORDER BY datname) FILTER (WHERE NOT open)
			FROM pg_database, LATERAL (SELECT datallowconn AND NOT datistemplate
				AND has_database_privilege(oid, CASE datname WHEN $1 THEN 'CREATE' ELSE 'CONNECT' END)) d(open)
			WHERE `+usersDatabase, maintenanceDatabase).Scan(&open, &closed)
	})
	return open, closed, err
}

// Unlinked names the databases of q's server that feed no link and have not handed over their writes. linked has at least one that does.
func Unlinked(ctx context.Context, q pg.Querier, server string, linked []pg.Endpoint) ([]pg.Finding, error) {
	rows, _ := q.Query(ctx, `SELECT datname FROM pg_database d WHERE `+usersDatabase+`
		AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE datoid = d.oid AND slot_name ~ $2)
		AND NOT EXISTS (SELECT FROM pg_db_role_setting
			WHERE setdatabase = d.oid AND setrole = 0 AND $1 || '=on' = ANY (setconfig))
		ORDER BY 1`, pg.FenceSetting, linkSlots) // CollectRows reports the error
	names, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return nil, fmt.Errorf("list the databases of %s: %w", server, err)
	}
	var found []pg.Finding
	for _, name := range names {
		known := slices.ContainsFunc(linked, func(e pg.Endpoint) bool { return e.Database() == name })
		if known || name == maintenanceDatabase && isUnused(ctx, linked[0], name) {
			continue
		}
		found = append(found, pg.NewFinding(pg.KindDatabase, name, server, "has no link, so it stays behind"))
	}
	return found, nil
}

// isUnused reports a database that is known to have no tables.
func isUnused(ctx context.Context, server pg.Endpoint, database string) (unused bool) {
	_ = inDatabase(ctx, server, database, func(conn *pgx.Conn) error { // one that cannot be read may have some
		return conn.QueryRow(ctx, `SELECT NOT EXISTS (SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
			WHERE c.relkind = 'r' AND `+pg.UserSchemas+")").Scan(&unused)
	})
	return unused
}
