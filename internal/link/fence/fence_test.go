package fence

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func shop(t *testing.T) (*pgtest.DB, *pgx.Conn) {
	db := pgtest.Source(t)
	db.Exec(`CREATE TABLE item (id int); CREATE VIEW shown AS TABLE item;
		CREATE TABLE "sale's" (id int) PARTITION BY LIST (id); CREATE TABLE sale_rest PARTITION OF "sale's" DEFAULT;
		CREATE TABLE parent (id int); CREATE TABLE heir () INHERITS (parent)`)
	conn := db.Connect()
	pgtest.Must(t, pg.Migrate(t.Context(), conn))
	return db, conn
}

func refused(t *testing.T, db *pgtest.DB, statements ...string) {
	t.Helper()
	for _, sql := range statements {
		if err := db.Try(sql); pg.Code(err) != Code || !strings.Contains(err.Error(), "west's") {
			t.Errorf("%s: got %v, want the fence", sql, err)
		}
	}
}

func TestFenceStopsOpenSessions(t *testing.T) {
	db, conn := shop(t)
	f := Fence{ID: "a"}
	pgtest.Must(t, f.Install(t.Context(), conn))
	db.Exec("PREPARE add AS INSERT INTO item VALUES (1); EXECUTE add; CREATE TABLE latecomer (id int)")
	oldSnapshot := db.Session()
	oldSnapshot.Exec("INSERT INTO item VALUES (2)")
	oldSnapshot.Exec("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM item")

	pgtest.Must(t, f.Raise(t.Context(), conn, "west's", pgtest.Patience))
	refused(t, oldSnapshot, "INSERT INTO item VALUES (3)")
	oldSnapshot.Exec("ROLLBACK")
	refused(t, db, "EXECUTE add", "UPDATE shown SET id = 2", "DELETE FROM item", "TRUNCATE item", `INSERT INTO "sale's" VALUES (1)`,
		"INSERT INTO sale_rest VALUES (1)", "COPY item FROM '/dev/null'", "INSERT INTO latecomer VALUES (1)",
		"ALTER TABLE item DISABLE TRIGGER ALL", "CREATE TABLE other ()")

	role := db.Name + "_owner"
	_, err := conn.Exec(t.Context(), "CREATE ROLE "+role+"; ALTER TABLE public.item OWNER TO "+role)
	pgtest.Must(t, err)
	refused(t, db, "SET LOCAL SESSION AUTHORIZATION "+role+"; SET LOCAL waybill.session = on; DROP TABLE item CASCADE")

	_, err = conn.Exec(t.Context(), pg.Origin("west").MarkSQL()+"; INSERT INTO public.item VALUES (4)")
	pgtest.Must(t, err)
	if _, err = conn.Exec(t.Context(), "INSERT INTO public.item VALUES (5)"); pg.Code(err) != Code {
		t.Fatalf("an earlier transaction's marker let a write through: %v", err)
	}

	reader := db.Session()
	reader.Exec("BEGIN; SELECT FROM item")
	pgtest.Must(t, f.Lower(t.Context(), conn))
	db.Exec("EXECUTE add; CREATE TABLE other ()")
	reader.Exec("COMMIT")
	pgtest.Must(t, f.Remove(t.Context(), conn))
	db.Expect("SELECT string_agg(id::text, ',') FROM item", "1,2,4,1")
	db.Expect("SELECT tgname FROM pg_trigger UNION SELECT evtname FROM pg_event_trigger UNION SELECT proname FROM pg_proc WHERE proname LIKE 'fence%'", "")
}

func TestFenceStopsLargeObjectsAndTurnsClientsAway(t *testing.T) {
	db, conn := shop(t)
	f := Fence{ID: "a"}
	db.Exec("CREATE ROLE clerk; REVOKE EXECUTE ON FUNCTION lo_unlink FROM PUBLIC")
	const write = "SET LOCAL ROLE clerk; SELECT lo_create(0)"
	const state = `SELECT has_function_privilege('clerk', 'lo_unlink(oid)', 'EXECUTE'),
		(SELECT setconfig FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase WHERE datname = current_database())`
	writer := db.URL() + "&target_session_attrs=read-write"
	for range 2 {
		pgtest.Must(t, f.Raise(t.Context(), conn, "west's", pgtest.Patience))
		pgtest.Must(t, f.TurnAway(t.Context(), conn))
	}
	if err := db.Try(write); pg.Code(err) != pg.InsufficientPrivilege {
		t.Errorf("a large object got past: %v", err)
	}
	if _, err := pgx.Connect(t.Context(), writer); err == nil {
		t.Fatal("a client that wants to write chose the fenced database")
	}
	stuck, err := pgx.Connect(t.Context(), db.URL()+"&application_name=stuck")
	pgtest.Must(t, err)
	defer pg.Close(stuck)

	pgtest.Must(t, f.Lower(t.Context(), conn))
	db.Exec(write)
	db.Expect(state, "f|NULL")
	db.Await("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'stuck'", "0")
	client, err := pgx.Connect(t.Context(), writer)
	pgtest.Must(t, err)
	pg.Close(client)
}

func TestRaiseWaitsForWriters(t *testing.T) {
	for _, c := range []struct{ begin, end, who string }{
		{"BEGIN; INSERT INTO item VALUES (1)", "COMMIT", "process"},
		{"BEGIN; DELETE FROM item WHERE false", "COMMIT", "process"}, // no id yet, but the lock
		{"BEGIN; CREATE TYPE mood AS ENUM ()", "COMMIT", "process"},
		{"BEGIN; INSERT INTO item VALUES (1); PREPARE TRANSACTION 'sale'", "COMMIT PREPARED 'sale'", "prepared"},
	} {
		db, conn := shop(t)
		f := Fence{ID: "a"}
		pgtest.Must(t, f.Install(t.Context(), conn))
		db.Exec(c.begin)
		err := f.Raise(t.Context(), conn, "west's", 20*time.Millisecond)
		if _, busy := errors.AsType[*BusyError](err); !busy || !strings.Contains(err.Error(), c.who) {
			t.Errorf("%s: got %v", c.begin, err)
		}
		db.Exec(c.end)
		pgtest.Must(t, f.Raise(t.Context(), conn, "west's", pgtest.Patience))
	}
}

func TestPartialFencesAreIndependent(t *testing.T) {
	db, conn := shop(t)
	only := func(table string) func(name, root pg.Name) bool {
		return func(_, root pg.Name) bool { return root.Name == table }
	}
	heirs, sales := Fence{ID: "a", Covers: only("heir")}, Fence{ID: "b", Covers: only("sale's")}
	pgtest.Must(t, heirs.Raise(t.Context(), conn, "west's", pgtest.Patience))
	pgtest.Must(t, sales.Raise(t.Context(), conn, "west's", pgtest.Patience))
	refused(t, db, "DELETE FROM parent", "DELETE FROM heir", "DELETE FROM sale_rest")
	db.Exec("INSERT INTO item VALUES (1); CREATE TABLE other ()")

	pgtest.Must(t, heirs.Lower(t.Context(), conn))
	db.Exec("DELETE FROM heir")
	refused(t, db, "DELETE FROM sale_rest")
	for f, want := range map[*Fence]bool{&heirs: false, &sales: true, {ID: "c"}: false} {
		if raised, err := f.Raised(t.Context(), conn); err != nil || raised != want {
			t.Errorf("fence %s: raised %v, error %v", f.ID, raised, err)
		}
	}
}
