package pg

import (
	"cmp"
	"context"
	_ "embed" // the catalog query
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype/zeronull"

	"waybill/internal/change"
)

// Waybill's sessions find names only in pg_catalog, but users' functions often
// rely on the search_path of their application. They are lent one for as long as they run.

// SearchPath is a value for the setting of that name.
type SearchPath string

const pinnedPath SearchPath = "pg_catalog, pg_temp"

// SetSQL puts the path in force until the transaction ends.
func (p SearchPath) SetSQL() string { return "SET LOCAL search_path = " + string(p) }

// around is sql with the path in force for just that long.
func (p SearchPath) around(sql string) string {
	return p.SetSQL() + "; " + sql + "; " + pinnedPath.SetSQL()
}

//go:embed search_path.sql
var searchPathTemplate string

var searchPathSQL = strings.ReplaceAll(searchPathTemplate, "{{user_schemas}}", UserSchemas)

// pathWish asks for the search path of a role's functions. See search_path.sql.
type pathWish struct {
	owner   change.OID
	schemas []change.OID

	asSuperuser bool   // names may be looked up with a superuser's rights
	statement   string // that is read under the path, if it is known
}

// foundPath answers a pathWish.
type foundPath struct {
	whole    SearchPath
	trusted  SearchPath // without the schemas in which an intruder could capture a superuser's call
	intruder change.OID // one such role, or 0
}

func findPath(ctx context.Context, q Querier, wish pathWish) (foundPath, error) {
	var found foundPath
	var whole, trusted []string
	var schema string
	var intruder zeronull.Int8
	rows, _ := q.Query(ctx, searchPathSQL, wish.owner, wish.schemas, wish.asSuperuser, wish.statement)
	_, err := pgx.ForEachRow(rows, []any{&schema, &intruder}, func() error { // it reports Query's error too
		whole = append(whole, schema)
		if intruder == 0 {
			trusted = append(trusted, schema)
		}
		found.intruder = cmp.Or(found.intruder, change.OID(intruder))
		return nil
	})
	if err != nil {
		return found, fmt.Errorf("work out the search_path of users' functions: %w", err)
	}
	found.whole, found.trusted = pathOf(whole), pathOf(trusted)
	return found, nil
}

func pathOf(schemas []string) SearchPath {
	return SearchPath(Idents(slices.Concat([]string{"pg_catalog"}, schemas, []string{"pg_temp"})))
}

// OperatorPath is a path under which a statement finds the operators that SQL has no way to qualify,
// as in IS DISTINCT FROM. It leaves out a schema in which an ordinary role could capture one of a superuser's names.
func OperatorPath(ctx context.Context, q Querier, statement string) (SearchPath, error) {
	found, err := findPath(ctx, q, pathWish{asSuperuser: true, statement: statement})
	return found.trusted, err
}

// FromCode reports an error that arose within a function, and not in the statement's own text.
func FromCode(err error) bool { return errorContext(err) != "" }

func errorContext(err error) string {
	if serverErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return serverErr.Where
	}
	return ""
}

// LendPaths has exec run a statement that builds an index, fills a view or checks rows. Since PostgreSQL 17 the first two
// ignore the session's search_path. So each function that fails to find a name gets a path of its own, which it loses
// again in the same transaction. A failure of exec must leave q usable.
func LendPaths(ctx context.Context, q Querier, sql string, exec func(sql string) error) error {
	var lent []change.OID
	for {
		err := exec(sql)
		if !Missing(err) && Code(err) != UndefinedObject || !FromCode(err) {
			return err
		}
		borrowers, lookErr := findBorrowers(ctx, q, errorContext(err), lent)
		if lookErr != nil || len(borrowers) == 0 {
			return cmp.Or(lookErr, err)
		}
		for _, b := range borrowers {
			found, err := findPath(ctx, q, pathWish{owner: b.Owner, schemas: []change.OID{b.Schema}, asSuperuser: b.Superuser})
			if err != nil {
				return err
			}
			alter := "ALTER FUNCTION " + b.Signature
			sql = fmt.Sprintf("%s SET search_path = %s;\n%s;\n%[1]s RESET search_path", alter, found.trusted, sql)
			lent = append(lent, b.OID)
		}
	}
}

// borrower is a function that has no search_path of its own.
type borrower struct {
	OID, Owner, Schema change.OID
	Signature          string
	Superuser          bool // its owner is one
}

// findBorrowers goes by names, since the context of an error may be in any language.
func findBorrowers(ctx context.Context, q Querier, errorContext string, known []change.OID) ([]borrower, error) {
	rows, _ := q.Query(ctx, `SELECT p.oid, proowner, pronamespace, p.oid::regprocedure::text, r.rolsuper
		FROM pg_proc p JOIN pg_roles r ON r.oid = p.proowner JOIN pg_namespace n ON n.oid = p.pronamespace
		WHERE p.oid >= 16384 AND prokind = 'f' AND strpos($1, proname) > 0 AND pg_has_role(proowner, 'USAGE')
			AND p.oid <> ALL (coalesce($2::oid[], '{}')) AND `+UserSchemas+` AND `+reliesOnPath,
		errorContext, known) // CollectRows reports the error
	return pgx.CollectRows(rows, pgx.RowToStructByPos[borrower])
}

// reliesOnPath is a condition on pg_proc p: it is not compiled, and sets no search_path of its own.
const reliesOnPath = `p.prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('internal', 'c'))
	AND NOT EXISTS (SELECT FROM unnest(p.proconfig) entry WHERE starts_with(entry, 'search_path='))`

// PrimeSQL must come before a query on the table, or is "". The planner reads the SQL functions in a table's indexes
// even for a query that uses none, and then keeps them. This has it do that under their path, where it looks up nothing else.
func (t *Table) PrimeSQL() string {
	if t.code.path == "" || !t.code.always {
		return ""
	}
	return t.code.path.around("SELECT FROM ONLY "+t.Name.SQL()+" LIMIT 0") + ";"
}

// Prime readies a session to read the named tables: see RequireSafeReads and PrimeSQL.
func Prime(ctx context.Context, q Querier, names ...Name) error {
	tables, err := LoadTables(ctx, q, names...)
	if err == nil {
		err = RequireSafeReads(ctx, q, slices.Collect(maps.Values(tables))...)
	}
	var sql string
	for _, t := range tables {
		sql += t.PrimeSQL()
	}
	if err == nil && sql != "" {
		_, err = q.Exec(ctx, sql)
	}
	return err
}
