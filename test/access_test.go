package test

import (
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"waybill/internal/localpg"
	"waybill/internal/pgtest"
	"waybill/test/harness"
)

func TestWithoutASuperuser(t *testing.T) {
	t.Parallel()
	source, target := pgtest.Source(t), pgtest.Target(t)
	source.Exec("CREATE ROLE shop_owner LOGIN REPLICATION")
	target.Exec("CREATE ROLE shop_owner LOGIN")
	for _, db := range []*pgtest.DB{source, target} {
		db.Exec("GRANT CREATE ON DATABASE " + db.Name + " TO shop_owner; GRANT CREATE ON SCHEMA public TO shop_owner")
	}
	application := source.Session()
	application.Exec(`SET ROLE shop_owner;
		CREATE TABLE customer (id serial PRIMARY KEY, name text);
		CREATE TABLE basket (id int PRIMARY KEY, customer int REFERENCES customer ON DELETE CASCADE);
		CREATE TABLE audit (note text);
		CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit VALUES (TG_OP); RETURN NULL; END';
		CREATE TRIGGER noted AFTER INSERT OR UPDATE OR DELETE ON customer FOR EACH ROW EXECUTE FUNCTION note();
		INSERT INTO customer (name) VALUES ('Ada'), ('Bo'); INSERT INTO basket VALUES (1, 1), (2, 2)`)
	w := harness.Link(t, source.URLAs("shop_owner"), target.URLAs("shop_owner"))
	requireText(t, w.Must("check").Stdout, "event triggers", "session_replication_role")

	for _, sql := range []string{
		"",
		"DELETE FROM customer WHERE id = 1; INSERT INTO customer (name) VALUES ('Cy'); UPDATE audit SET note = lower(note)",
		"ALTER TABLE customer ADD joined timestamptz DEFAULT clock_timestamp(); UPDATE customer SET name = upper(name)",
		"CREATE TABLE coupon AS SELECT generate_series(1, 5) AS code; UPDATE coupon SET code = -code; ALTER TABLE basket RENAME customer TO buyer",
	} {
		application.Exec(sql)
		w.Must("sync", "--once")
		pgtest.Equal(t, source, target)
	}

	w.Start("sync")
	application.Exec("ALTER TABLE basket ADD total int; UPDATE basket SET total = 9; DELETE FROM coupon WHERE code = -1")
	w.Must("wait")
	pgtest.Equal(t, source, target)
	target.Exec("UPDATE basket SET total = 0")
	w.Expect(1, "verify")
	w.Must("verify", "--repair")
	pgtest.Equal(t, source, target)

	const guards = `SELECT (SELECT tgenabled FROM pg_trigger WHERE tgname = 'noted'), count(*)
		FROM pg_constraint WHERE contype = 'f' AND conrelid = 'basket'::regclass`
	target.Expect(guards, "D|0")
	w.Must("drop")
	target.Expect(guards, "O|1")
	source.Expect(leftovers, "0")
}

const password = "s3cret/P@ss word"

// guarded is a database whose role keeper gets in only over TLS, with SCRAM. It also returns keeper's URL.
func guarded(t *testing.T, install localpg.Install) (*pgtest.DB, string) {
	server := pgtest.NewServer(t, install)
	rules := "host all postgres 127.0.0.1/32 trust\nhostssl all keeper 127.0.0.1/32 scram-sha-256\n"
	pgtest.Must(t, os.WriteFile(filepath.Join(server.Data(), "pg_hba.conf"), []byte(rules), 0o600))
	certificate, err := pgtest.EnableTLS(t.Context(), server)
	pgtest.Must(t, err)
	db := pgtest.NewDB(t, server)
	db.Exec("CREATE ROLE keeper LOGIN SUPERUSER PASSWORD '" + password + "'")
	return db, fmt.Sprintf("postgres://%s@127.0.0.1:%d/%s?sslmode=verify-full&sslrootcert=%s",
		url.UserPassword("keeper", password), server.Port, db.Name, certificate)
}

func TestTLSWithSCRAMAndNoPasswordAnywhere(t *testing.T) {
	t.Parallel()
	source, from := guarded(t, pgtest.SourceInstall(t))
	target, to := guarded(t, pgtest.TargetInstall(t))
	source.Exec(pgtest.NeedsDump + items)
	var seen strings.Builder
	w := harness.Link(t, from, to)
	seen.WriteString(w.Must("check", "--verbose").Output())
	node := w.Start("sync", "--verbose")
	w.Must("wait")
	source.Exec("UPDATE item SET n = id; INSERT INTO item SELECT generate_series(101, 50000)")
	for _, command := range [][]string{{"wait"}, {"verify", "--json"}, {"status"}, {"status", "--json"}, {"pause"}, {"resume"}} {
		seen.WriteString(w.Must(command...).Output())
	}
	pgtest.Equal(t, source, target)
	for _, db := range []*pgtest.DB{source, target} {
		db.Await("SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'keeper'", "t")
		seen.WriteString(db.Value(`SELECT query_to_xml(format('TABLE waybill.%I', tablename), true, true, '') FROM pg_tables WHERE schemaname = 'waybill'`))
	}
	seen.WriteString(node.Stop().Output())

	for _, faulty := range []string{
		strings.Replace(from, "word@", "wrong@", 1),
		strings.Replace(from, "verify-full", "disable", 1),
		strings.Replace(from, "127.0.0.1:", "127.0.0.1:port", 1),
		"postgres://keeper:" + password + "@127.0.0.1:1/unescaped",
	} {
		for _, command := range [][]string{{"check"}, {"verify"}, {"status"}, {"sync", "--once"}} {
			seen.WriteString(harness.Link(t, faulty, to).Run(command...).Output())
		}
	}
	requireText(t, seen.String(), "password authentication failed")

	pgtest.Must(t, filepath.WalkDir(w.Dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, err := os.ReadFile(path)
		seen.Write(text)
		return err
	}))
	for line := range strings.Lines(seen.String()) {
		if strings.Contains(line, "s3cret") {
			t.Errorf("the password is in: %s", line)
		}
	}
}
