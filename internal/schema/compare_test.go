package schema

import (
	"fmt"
	"strings"
	"testing"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func (l *lane) comparison() Comparison {
	return Comparison{Source: l.origin, Target: l.endpoint, Selection: l.options.Selection, Link: l.options.Link, Shard: l.options.Source}
}

// compare returns one line for each difference, and one for each remark.
func (l *lane) compare() (differences, remarks string) {
	l.t.Helper()
	found, err := l.comparison().CompareNow(l.ctx, l.from, l.to)
	pgtest.Must(l.t, err)
	for _, f := range found.Differences {
		differences += f.String() + "\n"
	}
	for _, f := range found.Remarks {
		remarks += f.String() + "\n"
	}
	return differences, remarks
}

func (l *lane) requireNoFinding() {
	l.t.Helper()
	if differences, remarks := l.compare(); differences+remarks != "" {
		l.t.Fatalf("found:\n%s%s", differences, remarks)
	}
}

func (l *lane) mend() {
	l.t.Helper()
	_, err := l.mirror.Mend(l.ctx, l.comparison(), func(pg.Finding) bool { return true })
	pgtest.Must(l.t, err)
}

// alterDatabase runs statements in which %[1]s is the database's name.
func alterDatabase(db *pgtest.DB, sql string) { db.Exec(fmt.Sprintf(sql, db.Name)) }

// Much of this is printed differently by another version, or after a dump and a restore.
const clubSQL = `
CREATE EXTENSION citext; CREATE EXTENSION pgcrypto; REVOKE EXECUTE ON FUNCTION gen_salt(text) FROM PUBLIC;
CREATE TYPE grade AS ENUM ('a', 'b');
CREATE DOMAIN tier AS varchar(9) DEFAULT 'x' CONSTRAINT known CHECK (VALUE IN ('x', 'y'));
CREATE TABLE member (id serial PRIMARY KEY, email citext CONSTRAINT one_email UNIQUE, kind varchar(9) DEFAULT 'a', json int, n int NOT NULL,
  CONSTRAINT sane CHECK (kind IN ('a', 'b') AND n BETWEEN 1 AND 9 AND (n > 2 OR json > 1) AND n <> 5),
  is_a boolean GENERATED ALWAYS AS (kind IN ('a', 'c')) STORED);
CREATE TABLE loan (id int PRIMARY KEY, member int CONSTRAINT has_member REFERENCES member, due date) WITH (fillfactor = 70);
CREATE TABLE fee (id int PRIMARY KEY, member int CONSTRAINT paid_by REFERENCES member);
CREATE TABLE spare (id int PRIMARY KEY);
CREATE INDEX by_kind ON member (json, (kind IN ('a', 'b')) DESC) WHERE kind IN ('a', 'b');
CREATE INDEX by_due ON loan (due); CREATE INDEX by_member ON loan (member) WITH (fillfactor = 50);
CREATE STATISTICS together ON n, (kind IN ('a', 'b')) FROM member;
CREATE VIEW active AS SELECT id, json FROM member WHERE kind IN ('a', 'b') AND email IS DISTINCT FROM 'x';
CREATE VIEW late AS SELECT id FROM loan WHERE due < '2020-01-01';
CREATE MATERIALIZED VIEW total AS SELECT count(*) AS n FROM loan WHERE id > 0;
CREATE RULE keep AS ON DELETE TO active DO INSTEAD UPDATE member SET n = 1 WHERE id = old.id AND kind IN ('a', 'b');
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE FUNCTION is_plain(kind varchar) RETURNS boolean LANGUAGE sql RETURN kind IN ('a', 'b');
CREATE TRIGGER touch BEFORE UPDATE ON member FOR EACH ROW WHEN (new.kind IN ('a', 'b')) EXECUTE FUNCTION touch();
CREATE TRIGGER stamp BEFORE UPDATE ON loan FOR EACH ROW EXECUTE FUNCTION touch();
ALTER TABLE member ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON member USING (kind IN ('a', 'b') AND EXISTS (SELECT FROM loan WHERE loan.member = member.id));
CREATE OPERATOR === (function = int4eq, leftarg = int, rightarg = int);
CREATE TEXT SEARCH CONFIGURATION words (COPY = simple);
COMMENT ON TABLE loan IS 'lent'; GRANT SELECT ON loan TO PUBLIC;
INSERT INTO member (email, n) VALUES ('ann@example.com', 3); INSERT INTO loan VALUES (1, 1, NULL), (2, 1, NULL)`

// damages pairs what is done to the target with the entry that the finding must offer.
var damages = [][2]string{
	{"ALTER TABLE member DROP CONSTRAINT one_email", "constraint:public.member.one_email"},
	{"ALTER TABLE loan DROP CONSTRAINT has_member", "constraint:public.loan.has_member"},
	{"ALTER TABLE fee DISABLE TRIGGER ALL", "constraint:public.fee.paid_by"},
	{`ALTER TABLE member DROP CONSTRAINT sane,
		ADD CONSTRAINT sane CHECK ((kind IN ('a', 'b') AND n BETWEEN 1 AND 9 AND n > 2) OR json > 1 AND n <> 5)`, "constraint:public.member.sane"},
	{"ALTER DOMAIN tier DROP CONSTRAINT known", "constraint:public.tier.known"},
	{"ALTER TABLE member DISABLE ROW LEVEL SECURITY", "option:public.member"},
	{"ALTER TABLE loan RESET (fillfactor), ALTER due SET DEFAULT now(), ALTER member SET NOT NULL", "option:public.loan"},
	{"ALTER SEQUENCE member_id_seq INCREMENT 2", "option:public.member_id_seq"},
	{"DROP TABLE spare", "table:public.spare"},
	{"DROP INDEX by_due; CREATE INDEX by_due ON loan (due DESC)", "index:public.by_due"},
	{"UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'by_kind'::regclass", "index:public.by_kind"},
	{"ALTER INDEX by_member RESET (fillfactor)", "index:public.by_member"},
	{"DROP STATISTICS together", "statistics:public.together"},
	{"CREATE OR REPLACE VIEW late AS SELECT id FROM loan WHERE due < '2021-01-01'", "view:public.late"},
	{"REFRESH MATERIALIZED VIEW total WITH NO DATA", "view:public.total"},
	{"DROP RULE keep ON active", "rule:public.active.keep"},
	{"ALTER FUNCTION is_plain SECURITY DEFINER", "function:public.is_plain"},
	{"DROP TRIGGER touch ON member", "trigger:public.member.touch"},
	{"ALTER TABLE loan DISABLE TRIGGER stamp", "trigger:public.loan.stamp"},
	{"ALTER POLICY own ON member USING (true)", "policy:public.member.own"},
	{"DROP OPERATOR === (int, int)", "object:operator public.===(integer,integer)"},
	{"ALTER TEXT SEARCH CONFIGURATION words DROP MAPPING FOR url", "object:text search configuration public.words"},
	{"COMMENT ON TABLE loan IS NULL", "comment:public.loan"},
	{"REVOKE SELECT ON loan FROM PUBLIC", "grant:public.loan"},
	{"GRANT UPDATE (n) ON member TO PUBLIC", "grant:public.member"},
	{"GRANT EXECUTE ON FUNCTION gen_salt(text) TO PUBLIC", "grant:public.gen_salt"},
	{"ALTER TYPE grade OWNER TO pg_monitor", "owner:public.grade"},
}

func TestEachDamageIsFoundAndCanBeIgnoredOrMended(t *testing.T) {
	l := started(t, clubSQL)
	l.requireNoFinding()
	var entries pg.IgnoreList
	for _, damage := range damages {
		l.target.Exec(damage[0])
		entry, err := pg.ParseIgnore(damage[1])
		pgtest.Must(t, err)
		entries = append(entries, entry)
	}
	differences, remarks := l.compare()
	for _, entry := range entries {
		requireContains(t, differences, entry.Hint())
	}
	l.options.Selection.Ignore = entries
	l.requireNoFinding()
	if remarks != "" {
		t.Errorf("remarks: %s", remarks)
	}

	l.options.Selection.Ignore = nil
	l.mend()
	l.requireNoFinding()
	l.target.Expect(`SELECT (SELECT count(*) FROM pg_constraint WHERE conname IN ('one_email', 'has_member', 'known', 'spare_pkey')),
		(SELECT count(*) FROM pg_trigger WHERE tgenabled = 'D'), (SELECT count(*) FROM pg_index WHERE NOT indisvalid), (TABLE total),
		(SELECT relrowsecurity FROM pg_class WHERE relname = 'member'), has_function_privilege('public', 'gen_salt(text)', 'EXECUTE')`, "4|0|0|2|t|f")
	pgtest.Equal(t, l.source, l.target)
}

func TestWhatOnlyTheTargetHasIsNamedAndKept(t *testing.T) {
	l := started(t, "CREATE TABLE item (id int PRIMARY KEY, n int); CREATE TABLE pair (a int, b int); CREATE EXTENSION citext VERSION '1.4'")
	l.target.Exec(`CREATE INDEX mine ON item (n); CREATE TABLE report (n int); ALTER EXTENSION citext UPDATE;
		ALTER TABLE item ADD CONSTRAINT small CHECK (n < 9); ALTER TABLE pair DROP a, ADD a int`)
	l.mend()
	differences, remarks := l.compare()
	requireContains(t, remarks, "index:public.mine", "table:public.report", `DROP CONSTRAINT "small"`)
	requireContains(t, differences, `its order is "b", "a", but "a", "b" on source`)
	if lines := strings.Count(differences+remarks, "\n"); lines != 4 {
		t.Errorf("%d findings:\n%s%s", lines, differences, remarks)
	}
}

func TestTheDatabasesSettingsAndGrantsAreCarriedUnlessTheTargetHasItsOwn(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	role := newRole(t, "", l.source, l.target)
	alterDatabase(l.target, "ALTER DATABASE %s SET work_mem = '9MB'")
	alterDatabase(l.source, `ALTER DATABASE %[1]s SET timezone = 'Asia/Tokyo'; ALTER DATABASE %[1]s SET work_mem = '5MB';
		ALTER DATABASE %[1]s SET app.key = '100%% secret'; ALTER DATABASE %[1]s SET session_replication_role = origin;
		ALTER ROLE `+role+` IN DATABASE %[1]s SET search_path = '$user', "Sales, ""Inc", public;
		REVOKE CONNECT ON DATABASE %[1]s FROM PUBLIC; GRANT CONNECT ON DATABASE %[1]s TO `+role)
	l.start()
	const settings = `SELECT string_agg(s, '; ' ORDER BY s) FROM pg_db_role_setting, unnest(setconfig) s, pg_database d
		WHERE setdatabase = d.oid AND datname = current_database()`
	access := "SELECT has_database_privilege('public', current_database(), 'CONNECT'), has_database_privilege('" + role + "', current_database(), 'CONNECT')"
	l.target.Expect(settings, `TimeZone=Asia/Tokyo; app.key=100% secret; search_path="$user", "Sales, ""Inc", public; work_mem=9MB`)
	l.target.Expect(access, "f|t")

	alterDatabase(l.target, "ALTER DATABASE %s SET app.key = 'our secret'")
	alterDatabase(l.source, `ALTER DATABASE %[1]s SET timezone = 'UTC'; ALTER DATABASE %[1]s RESET work_mem;
		ALTER DATABASE %[1]s SET app.key = 'new secret'; ALTER ROLE `+role+` IN DATABASE %[1]s RESET ALL;
		REVOKE CONNECT ON DATABASE %[1]s FROM `+role)
	l.converge()
	l.target.Expect(settings, "TimeZone=UTC; app.key=our secret; work_mem=9MB")
	l.target.Expect(access, "f|f")
	differences, remarks := l.compare()
	requireContains(t, remarks, "setting:work_mem", "setting:app.key", "setting:session_replication_role")
	if differences != "" || strings.Contains(remarks, "new secret") || strings.Contains(remarks, "our secret") || l.alarm() != "" {
		t.Errorf("found:\n%s%s%s", differences, remarks, l.alarm())
	}
}

func TestAnotherLocaleIsARemark(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.NewDB(t, pgtest.Shared(t, "target", pgtest.TargetInstall(t)), "LOCALE 'C.utf8'"))
	l.start()
	_, remarks := l.compare()
	requireContains(t, remarks, "collation:default", "c.utf8")
}

func (l *lane) alarm() string {
	l.t.Helper()
	problems, err := NotFollowed(l.ctx, l.to, l.options.Link, nil)
	pgtest.Must(l.t, err)
	return problems.Alarm
}

func TestWhatIsNotCarriedRaisesTheAlarmUntilItIsMendedOrIgnored(t *testing.T) {
	l := started(t, "CREATE TABLE item (id int PRIMARY KEY); CREATE FOREIGN DATA WRAPPER far; CREATE SERVER there FOREIGN DATA WRAPPER far")
	const mapping = "CREATE USER MAPPING FOR PUBLIC SERVER there OPTIONS (password 'hush')"
	role := newRole(t, "", l.source)
	l.source.Exec("SET allow_in_place_tablespaces = on")
	l.source.Exec("CREATE TABLESPACE fast LOCATION ''")
	l.converge(mapping, "CREATE PUBLICATION feed FOR TABLE item", "ALTER TABLE item SET TABLESPACE fast", "ALTER TABLE item OWNER TO "+role,
		"INSERT INTO pg_seclabel VALUES ('item'::regclass, 'pg_class'::regclass, 0, 'anon', 'MASKED')")
	entries := []string{"publication:feed", "tablespace:fast", "security-label:anon", "role:" + role}
	requireContains(t, l.notFollowed(), append(entries, "user mapping")...)
	differences, _ := l.compare()
	requireContains(t, differences, "ALTER TABLE public.item SET TABLESPACE fast", "user mapping", "CREATE ROLE")
	if l.alarm() == "" || strings.Contains(differences, "hush") {
		t.Fatalf("alarm %q for:\n%s", l.alarm(), differences)
	}

	l.target.Exec(mapping)
	for _, text := range entries {
		entry, err := pg.ParseIgnore(text)
		pgtest.Must(t, err)
		l.options.Selection.Ignore = append(l.options.Selection.Ignore, entry)
	}
	l.open()
	l.converge()
	l.requireNoFinding()
	l.target.Expect("SELECT tableowner FROM pg_tables WHERE tablename = 'item'", "pg_database_owner") // and no superuser
	if problems := l.notFollowed(); problems != "" {
		t.Fatal(problems)
	}
}

func TestWhatIsIgnoredIsNotCarriedUntilTheEntryGoes(t *testing.T) {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	l.source.Exec(`CREATE EXTENSION pgcrypto; CREATE SCHEMA cron; CREATE TABLE cron.job (id serial);
		CREATE TABLE item (id int PRIMARY KEY, n int); CREATE INDEX by_n ON item (n)`)
	l.options.Selection.Ignore = pg.IgnoreList{
		{Kind: pg.KindIndex, Pattern: "public.*"}, {Kind: pg.KindSchema, Pattern: "cron"}, {Kind: pg.KindExtension, Pattern: "pgcrypto"},
	}
	l.start()
	l.apply("CREATE INDEX later ON item (n, id)")
	l.requireNoFinding()
	const present = `SELECT to_regclass('item_pkey'), to_regclass('by_n'), to_regclass('later'), to_regnamespace('cron'), to_regproc('crypt')`
	l.target.Expect(present, "item_pkey|NULL|NULL|NULL|NULL")

	l.options.Selection.Ignore = nil
	l.open()
	if !l.mirror.Owes() {
		t.Error("the mirror asks for no comparison")
	}
	l.reconcile(l.converge())
	l.requireEqual()
}
