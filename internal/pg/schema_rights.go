package pg

import (
	"context"
	_ "embed" // the catalog queries
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
)

var (
	//go:embed lesser_owner.sql
	lesserOwnerSQL string
	//go:embed backup_grants.sql
	backupGrantsSQL string
)

// ErrLesserOwner reports a waybill schema that a role with fewer rights than Waybill's can change.
var ErrLesserOwner = errors.New("a role with fewer rights owns part of schema waybill")

var inspectSQL = `SELECT EXISTS (SELECT FROM pg_class WHERE relnamespace = to_regnamespace('waybill') AND relname = 'format'), (
` + lesserOwnerSQL + ")"

// inspectSchema reports whether Waybill's schema is installed, and refuses one whose owner would gain by
// its use. No inspection could clear such a schema, since its owner may turn any table
// into a view a moment later, and no session can give up its rights for good.
func inspectSchema(ctx context.Context, q Querier) (installed bool, err error) {
	var lesser *struct{ Object, Owner, Role, Database string }
	if err := q.QueryRow(ctx, inspectSQL).Scan(&installed, &lesser); err != nil {
		return false, fmt.Errorf("look up the owner of schema waybill: %w", err)
	}
	if lesser == nil {
		return installed, nil
	}
	return false, &UserError{
		What:  fmt.Sprintf("will not use schema waybill in database %s as role %s", lesser.Database, lesser.Role),
		Cause: fmt.Sprintf("%s belongs to role %s, which has fewer rights and could take yours through it", lesser.Object, lesser.Owner),
		Next:  fmt.Sprintf("connect as %s if that role set Waybill up, and otherwise drop what it made there", lesser.Owner),
		Err:   ErrLesserOwner,
	}
}

// revokeDefaults undoes ALTER DEFAULT PRIVILEGES, which would otherwise let
// ordinary roles write to new tables in the schema, or add objects to it.
const revokeDefaults = `DO $$
DECLARE g record;
BEGIN
  FOR g IN SELECT DISTINCT what, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role FROM (
    SELECT 'ALL ON ' || c.oid::regclass, a.grantee FROM pg_class c, aclexplode(c.relacl) a
    WHERE c.relnamespace = 'waybill'::regnamespace AND a.grantee <> c.relowner AND a.privilege_type <> 'SELECT'
    UNION ALL
    SELECT 'CREATE ON SCHEMA waybill', a.grantee FROM pg_namespace n, aclexplode(n.nspacl) a
    WHERE n.nspname = 'waybill' AND a.grantee <> n.nspowner AND a.privilege_type = 'CREATE'
      AND pg_has_role(n.nspowner, 'USAGE')) granted(what, grantee)
  LOOP
    EXECUTE format('REVOKE %s FROM %s', g.what, g.role);
  END LOOP;
END $$`

// SetRights must follow the creation of a table or sequence in the schema. It
// leaves other roles no way to write there, and keeps the database owner's pg_dump working.
func SetRights(ctx context.Context, tx pgx.Tx) error {
	if _, err := tx.Exec(ctx, schemaLock+";"+revokeDefaults); err != nil {
		return err
	}
	grants, err := backupGrants(ctx, tx)
	if err != nil || grants == "" {
		return err
	}
	_, err = tx.Exec(ctx, grants)
	return err
}

// reviewRights brings the database owner's rights up to date, and writes nothing if they are.
func reviewRights(ctx context.Context, conn *pgx.Conn) error {
	grants, err := backupGrants(ctx, conn)
	if err == nil && grants != "" {
		err = WithShortLocks(ctx, conn, "set the rights on schema waybill", func(tx pgx.Tx) error { return SetRights(ctx, tx) })
	}
	if err != nil {
		return fmt.Errorf("let the database's owner back up schema waybill: %w", err)
	}
	return nil
}

func backupGrants(ctx context.Context, q Querier) (string, error) {
	rows, _ := q.Query(ctx, backupGrantsSQL) // CollectRows reports the error
	statements, err := pgx.CollectRows(rows, pgx.RowTo[string])
	return strings.Join(statements, ";"), err
}
