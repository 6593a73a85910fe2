package pg

import (
	"context"
	_ "embed" // a step
	"encoding/json"
	"fmt"
	"maps"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Component is one job's share of the waybill schema. Its stored version is the
// number of steps applied, so a released step is never edited: add another.
type Component struct {
	Name  string
	Steps []string
	Drop  string // removes everything that the steps made
}

// schemaLock serialises changes to the waybill schema within a database.
var schemaLock = fmt.Sprintf("SELECT pg_advisory_xact_lock(%d, 0)", LockSchema)

//go:embed jobs.sql
var jobsStep string

// core is what every other component relies on.
var core = Component{Name: "core", Steps: []string{`
CREATE TABLE waybill.identity (
  id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  only_row boolean NOT NULL UNIQUE DEFAULT true CHECK (only_row));
INSERT INTO waybill.identity DEFAULT VALUES;
CREATE TABLE waybill.marker (pid int PRIMARY KEY, origin text NOT NULL) WITH (fillfactor = 20);
`, birthplaceStep, jobsStep}, Drop: `DROP FUNCTION IF EXISTS waybill.require_epoch;
DROP TABLE IF EXISTS waybill.identity, waybill.marker, waybill.job, waybill.job_status, waybill.job_request, waybill.format`}

// untidySQL is a condition that holds if the rights on the schema are out of date, or a copy still has its original's identity.
var untidySQL = "EXISTS (\n" + backupGrantsSQL + ") OR EXISTS (SELECT FROM waybill.identity i WHERE " + isCopySQL + ")"

// Migrate brings components up to date, creating the schema if need be. If all is in order it writes nothing, and takes one round trip.
func Migrate(ctx context.Context, conn *pgx.Conn, components ...Component) error {
	current, err := Migrated(ctx, conn, components...)
	if err == nil && !current {
		err = RetryLocked(ctx, "update the waybill schema", func() error { return migrate(ctx, conn, components) })
	}
	if Code(err) == InsufficientPrivilege {
		return mayNotCreate(conn, err)
	}
	if err != nil {
		return fmt.Errorf("set up the waybill schema: %w", err)
	}
	return nil
}

// MigrateAfter runs steps together, and then Migrate. If all is in order, that adds no round trip to theirs.
func MigrateAfter(ctx context.Context, conn *pgx.Conn, components []Component, steps ...Step) error {
	var current bool
	look := func(q Querier) (err error) {
		current, err = Migrated(ctx, q, components...)
		return err
	}
	if err := Together(ctx, conn, append(steps, look)...); err != nil || current {
		return err
	}
	return Migrate(ctx, conn, components...)
}

// Migrated reports that Migrate would have nothing to do.
func Migrated(ctx context.Context, q Querier, components ...Component) (bool, error) {
	stored, untidy, err := versionsAnd(ctx, q, untidySQL)
	if err != nil {
		return false, err
	}
	sql, err := migration(sightOf(sessionOf(q)), stored, components)
	return sql == "" && !untidy, err
}

// RequireCreate fails if a Migrate would lack the right to add tables.
func RequireCreate(ctx context.Context, conn *pgx.Conn) error {
	var may bool
	err := conn.QueryRow(ctx, `SELECT coalesce(has_schema_privilege(to_regnamespace('waybill')::oid, 'CREATE'),
		has_database_privilege(current_database(), 'CREATE'))`, Once).Scan(&may)
	if err != nil || may {
		return err
	}
	return mayNotCreate(conn, nil)
}

func mayNotCreate(conn *pgx.Conn, cause error) error {
	config := conn.Config()
	return &UserError{
		What: "cannot set up the waybill schema in database " + config.Database,
		Next: fmt.Sprintf("connect as the schema's owner, or run GRANT CREATE ON DATABASE %s TO %s", Ident(config.Database), Ident(config.User)),
		Err:  cause,
	}
}

// migrate looks again once it has the lock. It leaves the session knowing the schema that it has made.
func migrate(ctx context.Context, conn *pgx.Conn, components []Component) error {
	seen := sightOf(conn.PgConn())
	seen.installed = false // so that it looks before it reads
	var stored map[string]int
	steps := []Step{Do(ctx, "BEGIN; "+ShortLocksSQL+";"+schemaLock), Into(ctx, &stored, versions)}
	err := Transact(ctx, conn, steps, func() ([]Step, error) {
		sql, err := migration(seen, stored, components)
		inspect := func(Querier) error { return seen.inspect(ctx, conn.PgConn()) }
		return []Step{Do(ctx, sql+setRightsSQL+";"+renameCopySQL), inspect}, err
	})
	if seen.versions = stored; err != nil {
		*seen = sight{}
	}
	return err
}

// migration is the SQL that is due, and brings stored up to date. It fails on whatever another role has made since the look.
func migration(seen *sight, stored map[string]int, components []Component) (string, error) {
	var sql strings.Builder
	if seen.schema == 0 {
		sql.WriteString("CREATE SCHEMA waybill;")
	}
	if !seen.installed {
		sql.WriteString("CREATE TABLE waybill.format (component text PRIMARY KEY, version int NOT NULL);")
	}
	for _, c := range append([]Component{core}, components...) {
		if err := c.refuseLater(stored[c.Name]); err != nil {
			return "", err
		}
		if due := c.Steps[stored[c.Name]:]; len(due) > 0 {
			fmt.Fprintf(&sql, `%s
				; INSERT INTO waybill.format VALUES (%s, %d) ON CONFLICT (component) DO UPDATE SET version = excluded.version;`,
				strings.Join(due, "\n;"), Literal(c.Name), len(c.Steps))
			stored[c.Name] = len(c.Steps)
		}
	}
	return sql.String(), nil
}

// Version is the stored version of a component: 0 if it is not installed, and
// an error if a later Waybill wrote it.
func Version(ctx context.Context, q Querier, c Component) (int, error) {
	stored, err := versions(ctx, q)
	if err != nil {
		return 0, err
	}
	return stored[c.Name], c.refuseLater(stored[c.Name])
}

func versions(ctx context.Context, q Querier) (map[string]int, error) {
	stored, _, err := versionsAnd(ctx, q, "false")
	return stored, err
}

// versionsAnd also tests a condition, if the schema is installed. It inspects the
// schema again if that is not the one that the session knows, since another role may have made it.
func versionsAnd(ctx context.Context, q Querier, condition string) (stored map[string]int, holds bool, err error) {
	conn := sessionOf(q)
	seen := sightOf(conn)
	read := func() error {
		results, err := execute(ctx, conn, fmt.Sprintf(`SELECT 1 / (to_regnamespace('waybill')::oid = %d)::int;
			SELECT coalesce(json_object_agg(component, version), '{}'), %s FROM waybill.format`, seen.schema, condition))
		if seen.versions = nil; err != nil {
			return err
		}
		holds = string(results[1].Rows[0][1]) == "t"
		return json.Unmarshal(results[1].Rows[0][0], &seen.versions)
	}
	look := func() (bool, error) {
		err := seen.inspect(ctx, conn)
		return seen.installed, err
	}
	known := seen.installed && conn.TxStatus() == 'I' // within a transaction, a wrong guess would end that
	if known {
		err = read()
	}
	if !known || Missing(err) || Code(err) == divisionByZero {
		err = ifPresent(look, read)
	}
	stored = map[string]int{}
	maps.Copy(stored, seen.versions)
	return stored, holds, err
}

func sessionOf(q Querier) *pgconn.PgConn { return ConnOf(q).PgConn() }

func (c Component) refuseLater(version int) error {
	if version <= len(c.Steps) {
		return nil
	}
	return &UserError{
		What:  "the waybill schema was written by a later Waybill",
		Cause: fmt.Sprintf("its %s tables have version %d, and this program knows %d", c.Name, version, len(c.Steps)),
		Next:  "upgrade Waybill",
	}
}

// IfInstalled calls use unless the component is absent. Another process may
// Remove it at any moment, which then counts as absent too. use may run twice.
func IfInstalled(ctx context.Context, q Querier, c Component, use func() error) error {
	return ifPresent(func() (bool, error) {
		version, err := Version(ctx, q, c)
		return version > 0, err
	}, use)
}

func ifPresent(look func() (bool, error), use func() error) error {
	if present, err := look(); err != nil || !present {
		return err
	}
	failure := use()
	if !Missing(failure) {
		return failure
	}
	switch present, err := look(); {
	case err != nil: // as in a transaction, which the failure has ended
		return failure
	case !present:
		return nil
	}
	return use() // it was removed and installed anew, or else it is damaged
}

// readTables is IfInstalled for a read that fails without the component, and so needs no look if the session has just had one.
func readTables(ctx context.Context, q Querier, c Component, read func() error) error {
	conn := sessionOf(q)
	if sightOf(conn).versions[c.Name] == len(c.Steps) && conn.TxStatus() == 'I' {
		if err := read(); !Missing(err) {
			return err
		}
	}
	return IfInstalled(ctx, q, c, read)
}

// Stored returns the rows of a one-column query on a component's tables, and none if it is absent.
func Stored[T any](ctx context.Context, q Querier, c Component, sql string) (values []T, err error) {
	err = readTables(ctx, q, c, func() (err error) {
		rows, _ := q.Query(ctx, sql, Once) // CollectRows reports the error
		values, err = pgx.CollectRows(rows, pgx.RowTo[T])
		return err
	})
	return values, err
}

// Remove drops components, and the schema too once nothing else uses it.
func Remove(ctx context.Context, conn *pgx.Conn, components ...Component) error {
	return WithShortLocks(ctx, conn, "remove Waybill's tables", func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, schemaLock); err != nil {
			return err
		}
		if version, err := Version(ctx, tx, core); err != nil || version == 0 {
			return err
		}
		for _, c := range components {
			tag, err := tx.Exec(ctx, "DELETE FROM waybill.format WHERE component = $1", c.Name)
			if err == nil && tag.RowsAffected() > 0 {
				_, err = tx.Exec(ctx, c.Drop)
			}
			if err != nil {
				return fmt.Errorf("remove the %s tables: %w", c.Name, err)
			}
		}
		var used bool
		if err := tx.QueryRow(ctx, "SELECT count(*) > 1 FROM waybill.format").Scan(&used); err != nil || used {
			return err
		}
		// Without CASCADE: whatever a user put in the schema keeps it alive.
		_, err := tx.Exec(ctx, core.Drop+`;
			DO $$ BEGIN DROP SCHEMA waybill;
			EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege THEN NULL; END $$`)
		return err
	})
}
