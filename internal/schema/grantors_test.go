package schema

import (
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

const grantsSQL = `SELECT name, grantor::regrole, grantee::regrole, privilege_type, is_grantable FROM (
		SELECT relname, relacl FROM pg_class WHERE relname = 't' UNION ALL SELECT attname, attacl FROM pg_attribute WHERE attrelid = 's.t'::regclass
		UNION ALL SELECT proname, proacl FROM pg_proc WHERE proname = 'f' UNION ALL SELECT nspname, nspacl FROM pg_namespace WHERE nspname = 's'
	) o(name, acl), aclexplode(acl) WHERE grantee <> (SELECT relowner FROM pg_class WHERE relname = 't') OR name <> 't' AND grantor <> grantee
	ORDER BY 1, grantor::regrole::text, grantee::regrole::text, 4`

// withRoles makes three roles, and returns what writes their names for $a, $b and $c.
func withRoles(dbs ...*pgtest.DB) func(string) string {
	name := dbs[0].Name
	expand := strings.NewReplacer("$a", "a_"+name, "$b", pg.Ident("B, "+name), "$c", "c_"+name).Replace
	for _, db := range dbs {
		db.Exec(expand("DO $$ BEGIN CREATE ROLE $a; CREATE ROLE $b; CREATE ROLE $c; EXCEPTION WHEN duplicate_object THEN END $$"))
	}
	return expand
}

const delegatedSQL = `CREATE SCHEMA s; CREATE TABLE s.t (id int PRIMARY KEY, n int); CREATE FUNCTION s.f() RETURNS int LANGUAGE sql RETURN 1;
	GRANT USAGE ON SCHEMA s TO $a WITH GRANT OPTION; GRANT SELECT, UPDATE ON s.t TO $a WITH GRANT OPTION;
	GRANT EXECUTE ON FUNCTION s.f TO $a WITH GRANT OPTION; GRANT SELECT, SELECT (n) ON s.t TO $b; GRANT SELECT (id) ON s.t TO $c;
	SET ROLE $a; GRANT USAGE ON SCHEMA s TO $b; GRANT SELECT ON s.t TO $b WITH GRANT OPTION; GRANT UPDATE (n) ON s.t TO $c;
	GRANT EXECUTE ON FUNCTION s.f TO PUBLIC; SET ROLE $b; GRANT SELECT ON s.t TO $c; RESET ROLE`

func TestGrantorsAreCarriedComparedAndMended(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	expand := withRoles(l.source, l.target)
	requireAlike := func() {
		t.Helper()
		pgtest.SameLines(t, l.source.Query(grantsSQL), l.target.Query(grantsSQL))
		l.requireNoFinding()
		if problems := l.notFollowed(); problems != "" {
			t.Fatal(problems)
		}
	}
	l.source.Exec(expand(delegatedSQL))
	l.start()
	requireAlike()

	t.Log("the same rights from another grantor are a difference")
	l.target.Exec(expand("SET ROLE $b; REVOKE SELECT ON s.t FROM $c; RESET ROLE; GRANT SELECT ON s.t TO $c"))
	l.requireNamed("grantor:s.t")
	l.options.Selection.Ignore = nil
	l.mend()
	requireAlike()
	l.target.Exec(expand("GRANT DELETE ON s.t TO $c"))
	l.mend()
	requireAlike()

	l.apply(expand("SET ROLE $a; REVOKE UPDATE (n) ON s.t FROM $c; GRANT UPDATE ON s.t TO $b; RESET ROLE"))
	requireAlike()
	l.converge(expand("ALTER TABLE s.t OWNER TO $c"))
	requireAlike()

	t.Log("a grantor that has lost the schema can revoke nothing")
	l.apply(expand("REVOKE USAGE ON SCHEMA s FROM $a CASCADE"), expand("REVOKE ALL ON s.t FROM $a CASCADE"))
	requireAlike()
}

func TestAGrantorThatCannotBeCarriedIsNamedAndItsGrantKept(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	expand := withRoles(l.source, l.target)
	l.source.Exec(expand(delegatedSQL + `; CREATE TABLE s.orphan (n int); GRANT SELECT ON s.orphan TO $a WITH GRANT OPTION;
		CREATE EXTENSION tcn SCHEMA s; GRANT EXECUTE ON FUNCTION s.triggered_change_notification TO $a WITH GRANT OPTION;
		SET ROLE $a; GRANT SELECT (n) ON s.orphan TO $c; GRANT EXECUTE ON FUNCTION s.triggered_change_notification TO $c; RESET ROLE;
		REVOKE GRANT OPTION FOR SELECT ON s.orphan FROM $a`))
	l.target.Exec(expand("ALTER ROLE $b SUPERUSER"))
	l.start()
	l.target.Expect(expand("SELECT has_table_privilege('$c', 's.t', 'SELECT'), has_column_privilege('$c', 's.orphan', 'n', 'SELECT')"), "t|t")
	requireContains(t, l.notFollowed(), "no superuser", "no longer has the grant option", "grantor:s.triggered_change_notification")
	found, err := l.comparison().CompareNow(l.ctx, l.from, l.to)
	pgtest.Must(t, err)
	for _, f := range found.Differences {
		l.target.Exec(f.Fix)
	}
	l.requireNamed("grantor:s.t", "grantor:s.orphan")
}
