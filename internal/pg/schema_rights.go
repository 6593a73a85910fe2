package pg

import (
	"context"
	_ "embed" // the catalog queries
	"encoding/json"
	"errors"
	"fmt"

	"waybill/internal/change"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

var (
	//go:embed lesser_owner.sql
	lesserOwnerSQL string
	//go:embed backup_grants.sql
	backupGrantsSQL string
)

// ErrLesserOwner reports a waybill schema that a role with fewer rights than Waybill's can change.
var ErrLesserOwner = errors.New("a role with fewer rights owns part of schema waybill")

var inspectSQL = `SELECT json_build_object('schema', (SELECT oid::int8 FROM pg_namespace WHERE nspname = 'waybill'),
	'installed', EXISTS (SELECT FROM pg_class WHERE relnamespace = to_regnamespace('waybill') AND relname = 'format'),
	'lesser', (
` + lesserOwnerSQL + "))"

// sight is what a session last saw of Waybill's schema.
type sight struct {
	schema    change.OID // 0 if there is none that may be used
	installed bool
	versions  map[string]int // nil unless they were read since the session was lent
}

func sightOf(conn *pgconn.PgConn) *sight {
	const key = "sight"
	seen, ok := conn.CustomData()[key].(*sight)
	if !ok {
		seen = &sight{}
		conn.CustomData()[key] = seen
	}
	return seen
}

// inspect looks at Waybill's schema, and refuses one whose owner would gain by its use.
// No inspection could clear such a schema, since its owner may turn any table
// into a view a moment later, and no session can give up its rights for good.
func (s *sight) inspect(ctx context.Context, conn *pgconn.PgConn) error {
	results, err := execute(ctx, conn, inspectSQL)
	if err != nil {
		return fmt.Errorf("look up the owner of schema waybill: %w", err)
	}
	return s.read(results[0].Rows[0][0])
}

func (s *sight) read(inspection []byte) error {
	var found struct {
		Schema    change.OID
		Installed bool
		Lesser    *struct{ Object, Owner, Role, Database string }
	}
	*s = sight{}
	if err := json.Unmarshal(inspection, &found); err != nil {
		return fmt.Errorf("look up the owner of schema waybill: %w", err)
	}
	if lesser := found.Lesser; lesser != nil {
		return &UserError{
			What:  fmt.Sprintf("will not use schema waybill in database %s as role %s", lesser.Database, lesser.Role),
			Cause: fmt.Sprintf("%s belongs to role %s, which has fewer rights and could take yours through it", lesser.Object, lesser.Owner),
			Next:  fmt.Sprintf("connect as %s if that role set Waybill up, and otherwise drop what it made there", lesser.Owner),
			Err:   ErrLesserOwner,
		}
	}
	s.schema, s.installed = found.Schema, found.Installed
	return nil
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

var setRightsSQL = schemaLock + ";" + revokeDefaults + `;
DO $$ DECLARE statement text; BEGIN FOR statement IN
` + backupGrantsSQL + ` LOOP EXECUTE statement; END LOOP; END $$`

// SetRights must follow the creation of a table or sequence in the schema. It
// leaves other roles no way to write there, and keeps the database owner's pg_dump working.
func SetRights(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, setRightsSQL)
	return err
}
