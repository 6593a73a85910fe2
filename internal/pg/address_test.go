package pg_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

// The server's certificate is revoked in bad.crl, and the client's key has a passphrase.
const certificates = `set -e
printf '[ca]\ndefault_ca=d\n[d]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=2\n' >ca.cnf; : >index
new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
ca='openssl ca -config ca.cnf -keyfile ca.key -cert ca.crt'
$new -subj /CN=ca -keyout ca.key -out ca.crt
$new -subj /CN=db -addext subjectAltName=IP:127.0.0.1 -CA ca.crt -CAkey ca.key -keyout server.key -out server.crt
openssl genrsa -traditional -aes128 -passout 'pass:open sesame' -out client.key 2048
openssl req -x509 -key client.key -passin 'pass:open sesame' -subj /CN=me -CA ca.crt -CAkey ca.key -out client.crt
$ca -gencrl -out good.crl; $ca -revoke server.crt; $ca -gencrl -out bad.crl
mkdir -p lists home/.postgresql; cp bad.crl lists; openssl rehash lists; cp bad.crl home/.postgresql/root.crl
printf '[db]\nsslcrl=bad.crl\n' >services`

func TestTLSSettingsMeanWhatTheyDoToLibpq(t *testing.T) {
	server := pgtest.NewServer(t, pgtest.SourceInstall(t))
	db := pgtest.NewDB(t, server)
	t.Chdir(t.TempDir())
	if output, err := exec.Command("sh", "-c", certificates).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	folder := db.Value("SHOW data_directory")
	for _, name := range []string{"server.crt", "server.key"} {
		text, err := os.ReadFile(name)
		pgtest.Must(t, err)
		object := db.Value("SELECT lo_from_bytea(0, " + pg.Literal(string(text)) + ")")
		db.Exec("SELECT lo_export(" + object + ", " + pg.Literal(name) + ")") // so that the server's user owns it
		pgtest.Must(t, os.Chmod(filepath.Join(folder, name), 0o600))
	}
	db.Exec("ALTER SYSTEM SET ssl = on")
	db.Exec("SELECT pg_reload_conf()")
	db.Await("SHOW ssl", "on")
	address, _, _ := strings.Cut(db.URL(), "?")
	address += "?sslrootcert=ca.crt&sslmode="

	for _, c := range []struct {
		settings, variable, value string
		revoked                   bool
	}{
		{settings: "verify-full&sslcrl=good.crl"},
		{settings: "verify-full&sslcert=client.crt&sslkey=client.key&sslpassword=open%20sesame"},
		{settings: "verify-full&sslcrl=bad.crl", revoked: true},
		{settings: "require&sslcrldir=lists", revoked: true},
		{"verify-ca", "PGSSLCRL", "bad.crl", true},
		{"verify-ca&sslcrl=good.crl", "PGSSLCRL", "bad.crl", false},
		{"verify-ca", "PGSSLCRLDIR", "lists", true},
		{"verify-ca", "HOME", "home", true},
		{"verify-ca&service=db", "PGSERVICEFILE", "services", true},
	} {
		t.Run(c.settings+" "+c.variable, func(t *testing.T) {
			if c.variable != "" {
				t.Setenv(c.variable, c.value)
			}
			endpoint, err := pg.ParseEndpoint("db", address+c.settings)
			pgtest.Must(t, err)
			err = endpoint.With(t.Context(), func(*pgx.Conn) error { return nil })
			if (err != nil) != c.revoked || err != nil && !strings.Contains(err.Error(), "is revoked") {
				t.Errorf("Waybill: %v", err)
			}
			if _, err := endpoint.RunTool(exec.Command(server.Install.Path("pg_dump"), "-sw")); (err != nil) != c.revoked {
				t.Errorf("pg_dump: %v", err)
			}
		})
	}
}

func TestAForeignServerKeepsHostsAndTLS(t *testing.T) {
	t.Setenv("PGSSLCRL", "/etc/db.crl")
	endpoint, err := pg.ParseEndpoint("db", "postgres://app:secret@a:1,[::1]:2/it's?sslmode=verify-ca&channel_binding=require")
	pgtest.Must(t, err)
	const want = "host 'a,::1', port '1,2', dbname 'it''s', target_session_attrs 'primary', " +
		"sslmode 'verify-ca', sslcrl '/etc/db.crl', channel_binding 'require'"
	if got := endpoint.ForeignServer(); got != want {
		t.Errorf("got %s", got)
	}
}
