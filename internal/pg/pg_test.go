package pg_test

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestPasswordsStayHidden(t *testing.T) {
	for _, connString := range []string{
		"postgres://app:hunter2@127.0.0.1:1/shop",
		"postgres://app@127.0.0.1:1/shop?password=hunter2&sslmode=disable",
		"host=127.0.0.1 port=1 user=app password='hunter2 x' dbname=shop",
		"postgres://app:hunter2/x@127.0.0.1:1/shop",
		"postgres://app:hunter2%zz@127.0.0.1:1/shop",
		"host=127.0.0.1 password='hunter2",
		"postgres://app:a?hunter2@127.0.0.1:1/shop",
		"postgres://app:a#hunter2@[::1]:1,127.0.0.1/shop",
		"postgres://app@127.0.0.1:1/shop?password=a&password=hunter2&pass%77ord=hunter2",
		"postgres://app@127.0.0.1:1/shop?sslpassword=hunter2",
		`host='127.0.0.1'password = a\ hunter2 sslpassword='it\'s hunter2'`,
	} {
		endpoint, err := pg.ParseEndpoint("source", connString)
		shown := fmt.Sprint(err)
		if err == nil {
			arguments, err := endpoint.RunTool(t.Context(), exec.Command("sh", "-c", `echo "$@"; env`))
			pgtest.Must(t, err)
			shown = fmt.Sprintf("%v %+v %#v %s %s", endpoint, endpoint, endpoint, endpoint.WithoutSecrets(), arguments)
		}
		if strings.Contains(shown, "hunter2") {
			t.Errorf("%s is shown as %s", connString, shown)
		}
	}
}

func TestNamesRoundTrip(t *testing.T) {
	for _, name := range []pg.Name{{Schema: "public", Name: "t"}, {Schema: "A.b", Name: `x"y`}, {Schema: "s", Name: "aBa"}} {
		if got, err := pg.ParseName(name.String()); err != nil || got != name {
			t.Errorf("%s read back as %v, %v", name, got, err)
		}
	}
}

func TestTablesDescribeKeysAndBinarySafety(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec(`CREATE EXTENSION citext; CREATE TYPE pair AS (a int, b regclass);
		CREATE TABLE keyed (id citext PRIMARY KEY, u int UNIQUE, p pair[], c char(3));
		CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE)`)
	tables, err := pg.UserTables(t.Context(), db.Connect())
	pgtest.Must(t, err)
	deferred, keyed := tables[0], tables[1]
	if len(deferred.Key) != 0 || !deferred.OtherUnique || !deferred.Binary() {
		t.Errorf("deferred: %+v", deferred)
	}
	if keyed.Key[0].Equals != "OPERATOR(public.=)" || keyed.Column("p").Binary || keyed.Column("c").BareType != "bpchar" {
		t.Errorf("keyed: %+v", keyed)
	}
}

// A lane describes each table that it meets, so a scan here would be quadratic.
func TestDescribingATableScansNoCatalogThatGrows(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("DO $$ BEGIN FOR i IN 1..400 LOOP EXECUTE format('CREATE TABLE t%s (id int PRIMARY KEY)', i); END LOOP; END $$; ANALYZE")
	tx, err := db.Connect().Begin(t.Context())
	pgtest.Must(t, err)
	scanned := func() (rows int) {
		pgtest.Must(t, tx.QueryRow(t.Context(), `SELECT sum(pg_stat_get_xact_tuples_returned(c))
			FROM unnest('{pg_type, pg_class, pg_attribute, pg_index}'::regclass[]) c`).Scan(&rows))
		return rows
	}
	before := scanned()
	_, err = pg.LoadTable(t.Context(), tx, pg.Name{Schema: "public", Name: "t7"})
	pgtest.Must(t, err)
	if rows := scanned() - before; rows > 0 {
		t.Errorf("it scanned %d catalog rows", rows)
	}
}

func TestMigrationsGoForwardOnly(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("CREATE ROLE migration_bystander; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO migration_bystander")
	conn := db.Connect()
	first := pg.Component{Name: "test", Steps: []string{"CREATE TABLE waybill.t (a int)"}, Drop: "DROP TABLE waybill.t"}
	second := pg.Component{Name: "test", Steps: []string{first.Steps[0], "ALTER TABLE waybill.t ADD b int"}, Drop: first.Drop}
	pgtest.Must(t, pg.Migrate(t.Context(), conn, first))
	pgtest.Must(t, pg.Migrate(t.Context(), conn, second))
	db.Expect("SELECT count(b), has_table_privilege('migration_bystander', 'waybill.t', 'INSERT') FROM waybill.t", "0|f")
	if err := pg.Migrate(t.Context(), conn, first); err == nil {
		t.Error("an older program accepted a newer schema")
	}
	pgtest.Must(t, pg.Remove(t.Context(), conn, second))
	db.Expect("SELECT to_regnamespace('waybill')", "NULL")
}

func TestAComponentRemovedDuringAReadIsAbsent(t *testing.T) {
	notes := pg.Component{Name: "notes", Steps: []string{"CREATE TABLE waybill.note AS SELECT 'first' AS body"}}
	for name, c := range map[string]struct{ change, want string }{
		"the component": {"DROP TABLE waybill.note; DELETE FROM waybill.format WHERE component = 'notes'", "[] "},
		"the schema":    {"DROP SCHEMA waybill CASCADE", "[] "},
		"only a table":  {"DROP TABLE waybill.note", "[] " + pg.UndefinedTable},
	} {
		t.Run(name, func(t *testing.T) {
			db := pgtest.Source(t)
			conn, remover := db.Connect(), db.Session()
			pgtest.Must(t, pg.Migrate(t.Context(), conn, notes))
			remover.Exec("BEGIN; " + c.change)
			result := make(chan string)
			go func() {
				bodies, err := pg.Stored[string](t.Context(), conn, notes, "SELECT body FROM waybill.note")
				result <- fmt.Sprint(bodies, " ", pg.Code(err))
			}()
			db.Await("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'", "1")
			remover.Exec("COMMIT")
			if got := <-result; got != c.want {
				t.Fatalf("got %q, want %q", got, c.want)
			}
		})
	}
}

func TestASpareConnectionIsReusedOnlyWhileAlive(t *testing.T) {
	db := pgtest.Source(t)
	endpoint := db.Endpoint("source")
	visit := func() (pid uint32) {
		pgtest.Must(t, endpoint.Briefly(t.Context(), func(conn *pgx.Conn) error {
			return conn.QueryRow(t.Context(), "SELECT pg_backend_pid()").Scan(&pid)
		}))
		return pid
	}
	pgtest.Eventually(t, func() error {
		if first, second := visit(), visit(); first != second {
			return errors.New("the connection was not reused")
		}
		return nil
	})
	killed := visit()
	db.Exec(fmt.Sprintf("SELECT pg_terminate_backend(%d, 60000)", killed))
	if visit() == killed {
		t.Error("a dead connection was reused")
	}
	db.Await("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'waybill'", "0")
}

func TestSpareSessionsGiveWayToOneThatIsNeeded(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("CREATE ROLE rationed LOGIN CONNECTION LIMIT 1")
	endpoint, err := pg.ParseEndpoint("source", db.URLAs("rationed"))
	pgtest.Must(t, err)
	keepOne := func() {
		db.Await("SELECT count(*) FROM pg_stat_activity WHERE usename = 'rationed'", "0")
		pgtest.Must(t, endpoint.Briefly(t.Context(), func(*pgx.Conn) error { return nil }))
	}
	keepOne()
	conn, err := endpoint.ConnectWith(t.Context(), nil)
	pgtest.Must(t, err)
	pg.Close(conn)
	keepOne()
	_, err = endpoint.RunTool(t.Context(), exec.CommandContext(t.Context(), pgtest.SourceInstall(t).Path("psql"), "-Xc", "SELECT"))
	pgtest.Must(t, err)
}

func TestAReusedSessionKeepsNothingOfItsLastWork(t *testing.T) {
	db := pgtest.Source(t)
	endpoint := db.Endpoint("source")
	const state = `SELECT concat_ws(' ', current_user, current_setting('work_mem'), current_setting('search_path'), to_regclass('pg_temp.scratch'),
		(SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'), now() = statement_timestamp())`
	pgtest.Eventually(t, func() error {
		var pids [2]uint32
		var states [2]string
		for i := range pids {
			pgtest.Must(t, endpoint.With(t.Context(), func(conn *pgx.Conn) error {
				pids[i] = conn.PgConn().PID()
				pgtest.Must(t, conn.QueryRow(t.Context(), state, pgx.QueryExecModeSimpleProtocol).Scan(&states[i]))
				_, err := conn.Exec(t.Context(), `SET work_mem = '1GB'; SET search_path = public; CREATE TEMP TABLE scratch ();
					SELECT pg_advisory_lock(7); SET ROLE pg_monitor; COMMIT; BEGIN`)
				return err
			}))
		}
		if states[0] != states[1] {
			t.Fatalf("a session was %q, and then %q", states[0], states[1])
		}
		if pids[0] != pids[1] {
			return errors.New("the session was not reused")
		}
		return nil
	})
}

func TestEachMessageOfAnExchangeFailsOnItsOwn(t *testing.T) {
	db := pgtest.Source(t)
	conn, err := db.Endpoint("source").Connect(t.Context())
	pgtest.Must(t, err)
	replies, err := pg.Exchange(t.Context(), conn.PgConn(), "SELECT 1; SELECT 1 / 0", "nonsense", "SELECT 'a'; SELECT 'b'")
	pgtest.Must(t, err)
	var got []string
	for _, reply := range replies {
		for _, answer := range reply.Results {
			got = append(got, answer.Value)
		}
		got = append(got, "("+pg.Code(reply.Err)+")")
	}
	if want := "1 (22012) (42601) a b ()"; strings.Join(got, " ") != want {
		t.Errorf("got %q, want %q", got, want)
	}

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	const sleepers = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
	go func() {
		db.Await(sleepers, "1")
		cancel()
	}()
	if _, err := pg.Exchange(ctx, conn.PgConn(), "SELECT pg_sleep(600)"); !errors.Is(err, context.Canceled) || !conn.IsClosed() {
		t.Errorf("a cancelled exchange ended with %v", err)
	}
	db.Await(sleepers, "0")
}
