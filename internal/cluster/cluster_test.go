package cluster

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/schema"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const describeRoles = `SELECT rolname, rolcanlogin, rolinherit, rolcreatedb, rolconnlimit, rolvaliduntil,
	(SELECT array_agg(s ORDER BY s) FROM unnest(rolconfig) s),
	ARRAY(SELECT roleid::regrole || ' ' || admin_option FROM pg_auth_members WHERE member = r.oid ORDER BY 1)
	FROM pg_roles r WHERE rolname !~ '^(pg_|postgres|stranger|keeper)' ORDER BY 1`

func names(findings []pg.Finding) string {
	var names []string
	for _, f := range findings {
		names = append(names, f.Name)
	}
	return strings.Join(names, ",")
}

func TestRoles(t *testing.T) {
	source, target := pgtest.Source(t), pgtest.Target(t) // so each server has a database that the other lacks
	pgtest.Target(t)
	from, to := source.Connect(), target.Connect()
	source.Exec(`CREATE ROLE staff; CREATE ROLE "o'dd writers" IN ROLE staff; CREATE ROLE stranger LOGIN;
		CREATE ROLE app LOGIN CREATEDB CONNECTION LIMIT 7 VALID UNTIL '2100-01-01' PASSWORD 'hunter2' IN ROLE pg_monitor;
		GRANT "o'dd writers" TO app WITH ADMIN OPTION;
		ALTER ROLE app SET search_path = "$user", "A, b", public; ALTER ROLE app SET app.key = 'hunter3';
		CREATE TABLE t (); GRANT INSERT ON t TO "o'dd writers"`)
	compare := func(scope Scope) *Roles {
		t.Helper()
		roles, err := CompareRoles(t.Context(), from, to, scope)
		pgtest.Must(t, err)
		return roles
	}
	expect := func(scope Scope, want string) {
		t.Helper()
		if found := compare(scope).Findings("new"); names(found) != want {
			t.Fatalf("got %v, want %q", found, want)
		}
	}
	expect(Scope{}, "app,o'dd writers,staff")
	expect(Scope{Selection: schema.Selection{Exclude: []string{"public.t"}}}, "")
	expect(Scope{Ignore: pg.IgnoreList{{Kind: pg.KindRole, Pattern: "*"}}}, "")

	roles := compare(Scope{})
	printed := fmt.Sprint(roles.Recipe(), roles.Findings("new"), roles.Doubts("new"))
	if strings.Contains(printed, "hunter") || strings.Contains(printed, "SCRAM") || !strings.Contains(printed, "stranger") {
		t.Errorf("it printed: %s", printed)
	}
	pgtest.Must(t, compare(Scope{Create: true}).Rehearse(t.Context(), to))
	target.Expect(describeRoles, "")

	t.Log("the printed fix gives all but the secrets")
	target.Exec(roles.Recipe())
	expect(Scope{}, "app")
	target.Exec("ALTER ROLE app PASSWORD 'hunter2'; ALTER ROLE app SET app.key = 'hunter3'")
	expect(Scope{}, "")
	pgtest.SameLines(t, source.Query(describeRoles), target.Query(describeRoles))

	t.Log("a link with create follows every change")
	scope := Scope{Create: true, Kept: compare(Scope{}).Kept()}
	mend := func() {
		t.Helper()
		roles := compare(scope)
		pgtest.Must(t, pgx.BeginFunc(t.Context(), to, func(tx pgx.Tx) error { return roles.Mend(t.Context(), tx) }))
		scope.Kept = roles.Kept()
		expect(scope, "")
	}
	source.Exec(`ALTER ROLE app NOCREATEDB PASSWORD 'other'; ALTER ROLE app RESET search_path; REVOKE pg_monitor FROM app;
		REVOKE ADMIN OPTION FOR "o'dd writers" FROM app; ALTER ROLE staff SET work_mem = '9MB'`)
	mend()
	pgtest.SameLines(t, source.Query(describeRoles), target.Query(describeRoles))
	const password = "SELECT rolpassword FROM pg_authid WHERE rolname = 'app'"
	target.Expect(password, source.Value(password))
	target.Expect("SELECT to_regrole('stranger')", "NULL")

	t.Log("but takes nothing from the role that it works as, and locks out one that is dropped")
	source.Exec("DROP ROLE app; CREATE ROLE keeper; GRANT SELECT ON t TO keeper")
	target.Exec("CREATE ROLE keeper LOGIN SUPERUSER")
	_, err := to.Exec(t.Context(), "SET SESSION AUTHORIZATION keeper")
	pgtest.Must(t, err)
	mend()
	target.Expect("SELECT rolname FROM pg_roles WHERE rolname IN ('app', 'keeper') AND rolcanlogin", "keeper")
}

func TestRolesAreNotCopiedBackOverTheOriginals(t *testing.T) {
	r := &Roles{
		comparison: comparison{target: &roster{HalfSwitched: true}},
		found:      []difference{{role: "app", sql: alter("app", "NOLOGIN")}},
	}
	if err := r.Mend(t.Context(), nil); err != nil || len(r.found) != 1 {
		t.Fatalf("left %v, error %v", r.found, err)
	}
}

func TestOutsiders(t *testing.T) {
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec(`SELECT pg_create_logical_replication_slot(name, 'pgoutput')
		FROM unnest('{debezium,moved,waybill_abcdefghijkl_12345678,waybill_publications_feed,waybill_topic_feed}'::text[]) name`)
	target.Exec("SELECT pg_create_logical_replication_slot('moved', 'pgoutput')")
	source.Exec("CREATE SUBSCRIPTION feed CONNECTION '' PUBLICATION p WITH (connect = false, slot_name = NONE)")
	defer source.Exec("DROP SUBSCRIPTION feed")
	found, err := Outsiders(t.Context(), source.Connect(), target.Connect(), "old")
	if err != nil || names(found) != "debezium,waybill_publications_feed,waybill_topic_feed,feed" {
		t.Fatalf("got %v, error %v", found, err)
	}
}

func TestWhatAWholeServerHas(t *testing.T) {
	old := pgtest.Open(t, pgtest.NewServer(t, pgtest.TargetInstall(t)), "postgres")
	target := pgtest.Open(t, pgtest.NewServer(t, pgtest.TargetInstall(t)), "postgres")
	for _, options := range []string{"shop CONNECTION LIMIT 40", "tpl IS_TEMPLATE true", "shut ALLOW_CONNECTIONS false"} {
		old.Exec("CREATE DATABASE " + options)
	}
	source := pgtest.Open(t, old.Server, "shop")
	from := source.Connect()
	found, err := Unlinked(t.Context(), from, "old", []pg.Endpoint{source.Endpoint("old")})
	if err != nil || names(found) != "shut,tpl" {
		t.Errorf("got %v, error %v", found, err)
	}
	open, closed, err := Databases(t.Context(), source.Endpoint("old"))
	if got := fmt.Sprint(open, closed); err != nil || got != "[postgres shop] [shut tpl]" {
		t.Errorf("got %s, error %v", got, err)
	}
	pgtest.Must(t, Provide(t.Context(), source.Endpoint("old"), target.Endpoint("new").InDatabase("shop"), Scope{Create: true}))
	target.Expect("SELECT datconnlimit FROM pg_database WHERE datname = 'shop'", "40")
	target = pgtest.Open(t, target.Server, "shop")
	to := target.Connect()

	mend := func(left string) []pg.Finding {
		t.Helper()
		roles, err := CompareRoles(t.Context(), from, to, Scope{Create: true})
		pgtest.Must(t, err)
		pgtest.Must(t, pgx.BeginFunc(t.Context(), to, func(tx pgx.Tx) error { return roles.Mend(t.Context(), tx) }))
		found := roles.Findings("new")
		if names(found) != left {
			t.Fatalf("got %v, want %q", found, left)
		}
		return found
	}
	// Parameters have grants from PostgreSQL 15 on.
	hasGrants := pg.Major(from.PgConn()) >= 15
	grant := func(db *pgtest.DB, sql string) {
		if hasGrants {
			db.Exec(sql)
		}
	}
	expect := func(settings, grants string) {
		t.Helper()
		target.Expect("SELECT (SELECT setconfig FROM pg_db_role_setting WHERE (setdatabase, setrole) = (0, 0))", settings)
		if hasGrants {
			target.Expect(`SELECT has_parameter_privilege('app', 'log_statement', 'SET WITH GRANT OPTION'),
				has_parameter_privilege('app', 'log_duration', 'SET'), has_parameter_privilege('app', 'session_replication_role', 'SET')`, grants)
		}
	}
	source.Exec("CREATE ROLE app LOGIN; ALTER ROLE ALL SET work_mem = '7MB'")
	grant(source, "GRANT SET ON PARAMETER log_statement TO app WITH GRANT OPTION; GRANT SET ON PARAMETER log_duration TO PUBLIC")
	target.Exec("CREATE ROLE app LOGIN")
	grant(target, "GRANT SET ON PARAMETER session_replication_role TO app")

	t.Log("a server with databases of its own is only told what would change for all of them")
	target.Exec("CREATE DATABASE own")
	source.Exec("CREATE TABLE t (); GRANT SELECT ON t TO app")
	mend("public")
	expect("NULL", "t|f|t")
	target.Exec("DROP DATABASE own")
	mend("")
	expect("{work_mem=7MB}", "t|t|t")

	t.Log("a grant is taken back, and a setting that may be the target's own is left")
	grant(source, "REVOKE GRANT OPTION FOR SET ON PARAMETER log_statement FROM app; REVOKE SET ON PARAMETER log_duration FROM PUBLIC")
	target.Exec("ALTER ROLE ALL SET work_mem = '9MB'")
	found = mend("public")
	expect("{work_mem=9MB}", "f|f|t")
	target.Exec(found[0].Fix)
	mend("")
}
