package pg_test

import (
	"errors"
	"os/exec"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

// ownedDB is a database that belongs to an ordinary role.
func ownedDB(t *testing.T) (db *pgtest.DB, owner string) {
	t.Helper()
	db = pgtest.Source(t)
	owner = "owner_of_" + db.Name
	db.Exec("CREATE ROLE " + owner + " LOGIN; ALTER DATABASE " + db.Name + " OWNER TO " + owner)
	return db, owner
}

func connectAs(t *testing.T, db *pgtest.DB, role string) (*pgx.Conn, error) {
	t.Helper()
	endpoint, err := pg.ParseEndpoint("shop", db.URLAs(role))
	pgtest.Must(t, err)
	conn, err := endpoint.Connect(t.Context())
	t.Cleanup(func() { pg.Close(conn) })
	return conn, err
}

func TestALesserRolesSchemaIsRefused(t *testing.T) {
	for name, plant := range map[string]string{
		"schema":       "CREATE SCHEMA waybill AUTHORIZATION pg_database_owner",
		"table":        "CREATE SCHEMA waybill; CREATE TABLE waybill.format (); ALTER TABLE waybill.format OWNER TO pg_database_owner",
		"one function": "CREATE SCHEMA waybill; CREATE FUNCTION waybill.guard() RETURNS int RETURN 1; ALTER FUNCTION waybill.guard OWNER TO pg_database_owner",
	} {
		t.Run(name, func(t *testing.T) {
			db, _ := ownedDB(t)
			earlier := db.Connect()
			db.Exec(plant)
			if err := pg.Migrate(t.Context(), earlier); !errors.Is(err, pg.ErrLesserOwner) {
				t.Errorf("an open session got %v", err)
			}
			if _, err := connectAs(t, db, "postgres"); !errors.Is(err, pg.ErrLesserOwner) {
				t.Errorf("a new session got %v", err)
			}
		})
	}
}

func TestAnOrdinaryRoleKeepsItsOwnSchema(t *testing.T) {
	db, owner := ownedDB(t)
	db.Exec("CREATE ROLE equal_" + owner + " LOGIN IN ROLE " + owner + "; CREATE ROLE above_" + owner + " LOGIN CREATEROLE IN ROLE " + owner)
	for _, role := range []string{owner, owner, "equal_" + owner} {
		conn, err := connectAs(t, db, role)
		pgtest.Must(t, err)
		pgtest.Must(t, pg.Migrate(t.Context(), conn))
	}
	if _, err := connectAs(t, db, "above_"+owner); !errors.Is(err, pg.ErrLesserOwner) {
		t.Errorf("a role with more rights got %v", err)
	}
}

func TestTheOwnersBackupKeepsWorking(t *testing.T) {
	db, owner := ownedDB(t)
	db.Exec("ALTER DEFAULT PRIVILEGES GRANT ALL ON SCHEMAS TO PUBLIC; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC")
	job := pg.Component{Name: "job", Steps: []string{"CREATE TABLE waybill.keys (id serial, key text)"}}
	startAndDump := func() {
		t.Helper()
		pgtest.Must(t, pg.Migrate(t.Context(), db.Connect(), job))
		dump := exec.CommandContext(t.Context(), db.Server.Install.Path("pg_dump"), db.URLAs(owner))
		if out, err := dump.CombinedOutput(); err != nil {
			t.Fatalf("pg_dump: %v\n%s", err, out)
		}
	}
	refused := func(sql string) {
		t.Helper()
		if err := db.Try("SET LOCAL ROLE " + owner + ";" + sql); pg.Code(err) != pg.InsufficientPrivilege {
			t.Errorf("%s: got %v", sql, err)
		}
	}
	startAndDump()
	refused("DELETE FROM waybill.keys")
	refused("CREATE TABLE waybill.planted ()")

	// An earlier release granted nothing.
	db.Exec("REVOKE ALL ON SCHEMA waybill FROM PUBLIC, pg_database_owner; REVOKE ALL ON ALL TABLES IN SCHEMA waybill FROM pg_database_owner")
	startAndDump()

	db.Exec("CREATE TABLE secret (); REVOKE ALL ON secret FROM PUBLIC")
	pgtest.Must(t, pg.Migrate(t.Context(), db.Connect(), job))
	refused("TABLE waybill.keys")
}
