package cluster

import (
	"context"
	"fmt"
	"log/slog"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

const duplicateDatabase = "42P04"

// NoDatabase reports a connection that failed because the server has no such database.
func NoDatabase(err error) bool { return pg.Code(err) == "3D000" }

// Provide gives a new link's target the database and the roles that it lacks. It changes none that it has.
func Provide(ctx context.Context, source, target pg.Endpoint, scope Scope) error {
	return source.With(ctx, func(from *pgx.Conn) error {
		users, err := readUsers(ctx, from, scope.Selection)
		if err != nil {
			return err
		}
		err = target.With(ctx, func(to *pgx.Conn) error { return createRoles(ctx, from, to, users, scope) })
		if !NoDatabase(err) {
			return err
		}
		return inDatabase(ctx, target, maintenanceDatabase, func(to *pgx.Conn) error {
			if err := createRoles(ctx, from, to, users, scope); err != nil {
				return err
			}
			return createDatabase(ctx, from, to, target, scope.Ignore)
		})
	})
}

// createRoles leaves a role that the target refuses for the link's check to name.
func createRoles(ctx context.Context, source, target *pgx.Conn, users []string, scope Scope) error {
	roles, err := compare(ctx, source, target, scope, func(pg.Querier) ([]string, error) { return users, nil })
	if err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, target, func(tx pgx.Tx) error { return roles.mend(ctx, tx, true) })
}

// likenessSQL gives the options of CREATE DATABASE that would make one like the present: its owner, locale and connection limit.
// to_jsonb reaches the columns that older servers lack. $1 says that the target knows of locale providers.
const likenessSQL = `SELECT pg_get_userbyid(datdba), datdba = 10, concat_ws(' ',
	format('ENCODING %L LC_COLLATE %L LC_CTYPE %L', pg_encoding_to_char(encoding), datcollate, datctype),
	CASE j ->> 'datlocprovider'
		WHEN 'i' THEN format('LOCALE_PROVIDER icu ICU_LOCALE %L', coalesce(j ->> 'datlocale', j ->> 'daticulocale'))
		WHEN 'b' THEN format('LOCALE_PROVIDER builtin BUILTIN_LOCALE %L', j ->> 'datlocale')
		ELSE CASE WHEN $1 THEN 'LOCALE_PROVIDER libc' END END,
	'ICU_RULES ' || quote_literal(j ->> 'daticurules')), datconnlimit
FROM pg_database d, to_jsonb(d) j WHERE datname = current_database()`

func createDatabase(ctx context.Context, source, server *pgx.Conn, target pg.Endpoint, ignore pg.IgnoreList) error {
	var owner, locale string
	var ownerIsFirst bool
	var limit int
	if err := source.QueryRow(ctx, likenessSQL, pg.Major(server.PgConn()) >= 15).Scan(&owner, &ownerIsFirst, &locale, &limit); err != nil {
		return fmt.Errorf("describe the source database: %w", err)
	}
	// Each server has its own first superuser, which Waybill's role there may have no right to name.
	var mayName bool
	const sql = "SELECT EXISTS (SELECT FROM pg_roles WHERE rolname = $1 AND pg_has_role(oid, 'MEMBER'))"
	if err := server.QueryRow(ctx, sql, owner).Scan(&mayName); err != nil {
		return err
	}
	create := "CREATE DATABASE " + pg.Ident(target.Database()) + " TEMPLATE template0"
	if (mayName || !ownerIsFirst) && !ignore.Has(pg.KindRole, owner) {
		create += " OWNER " + pg.Ident(owner)
	}
	if !ignore.Has(pg.KindCollation, "default") {
		create += " " + locale
	}
	if limit > 0 && !ignore.Has(pg.KindOption, "database") { // 0 could keep Waybill out
		create += fmt.Sprintf(" CONNECTION LIMIT %d", limit)
	}
	switch _, err := server.Exec(ctx, create); {
	case pg.Code(err) == duplicateDatabase, pg.Code(err) == pg.UniqueViolation: // another process was quicker
	case err != nil:
		return &pg.UserError{
			What: "cannot create the database of " + target.String(), Err: err,
			Next: "mend that, or have an administrator run: " + create,
		}
	default:
		slog.Info("created the target's database", "database", target.Address())
	}
	return nil
}

// MayCreateDatabase reports whether Waybill's role may do that on a target's server.
func MayCreateDatabase(ctx context.Context, target pg.Endpoint) (may bool, err error) {
	err = onServer(ctx, target, func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT rolsuper OR rolcreatedb FROM pg_roles WHERE rolname = current_user").Scan(&may)
	})
	return may, err
}
