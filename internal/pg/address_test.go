package pg_test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/test/proxy"
)

// The server's certificate is for 127.0.0.1 and, by its common name, for db.example. It is revoked in bad.crl.
// The client's key comes in several forms. PORT is the server's, and nothing listens at CLOSED.
const addressFiles = `set -e; umask 077
printf '[ca]\ndefault_ca=d\n[d]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=2\n' >ca.cnf; : >index
new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
ca='openssl ca -config ca.cnf -keyfile ca.key -cert ca.crt'
$new -subj /CN=ca -keyout ca.key -out ca.crt; $new -subj /CN=other -keyout other.key -out other.crt
$new -subj /CN=db.example -addext subjectAltName=IP:127.0.0.1 -CA ca.crt -CAkey ca.key -keyout server.key -out server.crt
$new -subj /CN=certified -CA ca.crt -CAkey ca.key -keyout client.key -out client.crt
openssl pkey -in client.key -aes128 -passout 'pass:open sesame' -out pkcs8.key
openssl pkey -in client.key -aes128 -passout 'pass:open sesame' -traditional -out legacy.key
openssl pkey -in client.key -outform DER -out der.key; cp client.key shared.key; chmod 644 shared.key
$ca -gencrl -out good.crl; $ca -revoke server.crt; $ca -gencrl -out bad.crl
mkdir -p lists etc home/.postgresql revoking/.postgresql; cp bad.crl lists; openssl rehash lists
cp bad.crl revoking/.postgresql/root.crl; cp ca.crt home/.postgresql/root.crt
cp client.crt home/.postgresql/postgresql.crt; cp client.key home/.postgresql/postgresql.key
printf '%s\r\n' '# a comment' "127.0.0.1:$CLOSED:*:*:wrong" "127.0.0.1:$PORT:*:app:a\\:b c :ignored" '*:*:*:*:wrong' >pgpass
cp pgpass home/.pgpass; cp pgpass shared.pgpass; chmod 644 shared.pgpass; echo 'db.example:*:*:*:a\:b c ' >named.pgpass
printf '[revoked]\nsslcrl=bad.crl\n[twice]\ndbname=template1\ndbname=none\n[twice]\nuser=none\n[spaced]\ndbname = x\n' >services
printf '[machine]\r\napplication_name=of the machine\r\n' >etc/pg_service.conf`

const addressHBA = `local all postgres trust
hostssl all certified 127.0.0.1/32 cert
hostssl all encrypted 127.0.0.1/32 trust
hostnossl all plain 127.0.0.1/32 trust
host all app 127.0.0.1/32 scram-sha-256
host all postgres 127.0.0.1/32 trust
`

// addressServer starts a server with TLS and a socket, and makes the folder of addressFiles the working one.
func addressServer(t *testing.T) (db *pgtest.DB, places *strings.Replacer) {
	sockets, err := os.MkdirTemp("", "sockets")
	pgtest.Must(t, err)
	t.Cleanup(func() { os.RemoveAll(sockets) })
	pgtest.Must(t, os.Chmod(sockets, 0o777))
	server := pgtest.NewServer(t, pgtest.TargetInstall(t), "unix_socket_directories="+sockets)
	db = pgtest.Open(t, server, "postgres")
	closed, err := proxy.New(server.Port)
	pgtest.Must(t, err)
	closed.Close()
	places = strings.NewReplacer("$PORT", fmt.Sprint(server.Port), "$CLOSED", fmt.Sprint(closed.Port), "$SOCKETS", sockets)

	t.Chdir(t.TempDir())
	t.Setenv("HOME", "nowhere")
	if output, err := exec.Command("sh", "-c", places.Replace(addressFiles)).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	pgtest.Must(t, os.WriteFile("pg_hba.conf", []byte(addressHBA), 0o600))
	for _, name := range []string{"server.crt", "server.key", "ca.crt", "pg_hba.conf"} {
		text, err := os.ReadFile(name)
		pgtest.Must(t, err)
		object := db.Value("SELECT lo_from_bytea(0, " + pg.Literal(string(text)) + ")")
		db.Exec("SELECT lo_export(" + object + ", " + pg.Literal(name) + ")") // so that the server's user owns it
		pgtest.Must(t, os.Chmod(filepath.Join(server.Data(), name), 0o600))
	}
	db.Exec(`CREATE ROLE app LOGIN PASSWORD 'a:b c '; CREATE ROLE certified LOGIN; CREATE ROLE encrypted LOGIN; CREATE ROLE plain LOGIN`)
	db.Exec("ALTER SYSTEM SET ssl_ca_file = 'ca.crt'")
	db.Exec("ALTER SYSTEM SET ssl = on")
	db.Exec("SELECT pg_reload_conf()")
	db.Await("SHOW ssl", "on")
	return db, places
}

// whoAmISQL describes a session by all that an address decides.
const whoAmISQL = `SELECT concat_ws(' ', session_user, current_database(), inet_server_addr(), version, client_dn,
	current_setting('work_mem'), nullif(nullif(current_setting('application_name'), 'psql'), 'waybill'))
	FROM pg_stat_ssl WHERE pid = pg_backend_pid()`

// addressCases has an address to a line, after any variables and before the words of any refusal.
// They come on top of PGHOST, PGPORT, PGUSER and PGDATABASE for the server. A number is the first libpq to know it.
const addressCases = `
|postgres://|
|postgres://app:a%3Ab%20c%20@127.0.0.1:$PORT/template1?application_name=a%26b&|
|postgres://127.0.0.1:$CLOSED,127.0.0.1:$PORT?ssl=true|
|postgres:///?dbname|exactly one =
|postgres://%zz@|does not encode
|postgres://[::1|IPv6
|postgres://?sslmod=require|sslmod is not
|dbname = 'template1'application_name=a\ b\'c options='-c work_mem=5MB'|
|dbname='template1|neither a URL
|port=0|port
|port=$PORT,$PORT|differ in length
|keepalives=1 keepalives_idle=30 keepalives_interval=9 keepalives_count=2 tcp_user_timeout=9000 connect_timeout=-1|
|keepalives=0 gssencmode=disable krbsrvname=x gsslib=x sslcompression=0 client_encoding=auto replication=0 sslsni=0|
|keepalives_idle=30s|keepalives_idle
|gssencmode=require|gssencmode
18|gssdelegation=0 oauth_issuer=x oauth_client_id=x oauth_scope=x max_protocol_version=latest sslkeylogfile=keys|
16|load_balance_hosts=random host=127.0.0.1,127.0.0.1 port=$CLOSED,$PORT|
|target_session_attrs=prefer-standby|
|target_session_attrs=standby|not in hot standby
PGOPTIONS=-cwork_mem=6MB PGAPPNAME=mine|dbname=postgres|
|host=db.example hostaddr=127.0.0.1|
PGHOSTADDR=127.0.0.1|host=$SOCKETS|
PGHOSTADDR=localhost|dbname=postgres|PGHOSTADDR
|host=a,b hostaddr=127.0.0.1|hostaddr and host
|host=$SOCKETS sslmode=verify-full|
|host=$SOCKETS requirepeer=nobody-at-all|requirepeer
|user=app|password authentication failed
PGPASSFILE=pgpass|user=app host=127.0.0.1,127.0.0.1 port=$CLOSED,$PORT channel_binding=require|
HOME=home|user=app|
|user=app passfile=shared.pgpass|password authentication failed
|user=app passfile=named.pgpass host=db.example hostaddr=127.0.0.1|
|channel_binding=require|channel binding
16|require_auth=scram-sha-256|authentication method requirement
PGSERVICEFILE=services PGSERVICE=twice|port=$PORT|
PGSERVICEFILE=services|service=spaced|line 9 of services
PGSERVICEFILE=services|service=absent|no file has
PGSYSCONFDIR=etc PGSERVICE=machine|port=$PORT|
|sslmode=disable user=encrypted|no pg_hba.conf entry
|sslmode=allow user=encrypted|
|sslmode=allow|
|sslmode=prefer user=plain|
|sslmode=prefer sslrootcert=other.crt|
|sslmode=disable sslrootcert=absent|
|requiressl=1 user=plain|no pg_hba.conf entry
PGREQUIRESSL=1|user=plain|no pg_hba.conf entry
|sslmode=required|sslmode has an unknown value
|sslmode=require sslrootcert=other.crt|not trusted
|ssl_max_protocol_version=tlsv1.2|
|ssl_min_protocol_version=TLSv1.3 ssl_max_protocol_version=TLSv1.2|is below
17|sslnegotiation=direct sslmode=require|
17|sslnegotiation=direct|too weak
SSL_CERT_FILE=ca.crt|sslmode=verify-full|sslrootcert=system
16|sslrootcert=system|not trusted
16|sslrootcert=system sslmode=require|too weak
|sslmode=verify-full sslrootcert=ca.crt host=db.example hostaddr=127.0.0.1|
|sslmode=verify-full sslrootcert=ca.crt host=other.example hostaddr=127.0.0.1|not for "other.example"
|sslmode=verify-full sslrootcert=ca.crt host='' hostaddr=127.0.0.1|needs a name
|sslmode=verify-ca sslrootcert=ca.crt host=other.example hostaddr=127.0.0.1|
|sslmode=verify-full sslrootcert=ca.crt sslcrl=good.crl|
|sslmode=verify-full sslrootcert=ca.crt sslcrl=bad.crl|is revoked
|sslmode=require sslrootcert=ca.crt sslcrldir=lists|is revoked
PGSSLCRL=bad.crl|sslmode=verify-ca sslrootcert=ca.crt|is revoked
PGSSLCRL=bad.crl|sslmode=verify-ca sslrootcert=ca.crt sslcrl=good.crl|
HOME=revoking|sslmode=verify-ca sslrootcert=ca.crt|is revoked
PGSERVICEFILE=services|sslmode=verify-ca sslrootcert=ca.crt service=revoked|is revoked
HOME=home|sslmode=verify-full user=certified|
16 HOME=home|sslmode=require user=certified sslcertmode=disable|valid client certificate
|sslmode=require sslcert=absent|
|user=certified sslcert=client.crt sslkey=pkcs8.key sslpassword='open sesame'|
|user=certified sslcert=client.crt sslkey=legacy.key sslpassword='open sesame'|
|user=certified sslcert=client.crt sslkey=pkcs8.key sslpassword=wrong|sslkey
|user=certified sslcert=client.crt sslkey=der.key|
|user=certified sslcert=client.crt sslkey=shared.key|other users have access
`

func TestAddresses(t *testing.T) {
	db, places := addressServer(t)
	for name, value := range map[string]string{"PGHOST": "127.0.0.1", "PGPORT": "$PORT", "PGUSER": "postgres", "PGDATABASE": "postgres"} {
		t.Setenv(name, places.Replace(value))
	}
	t.Run("mean what they do to psql", func(t *testing.T) {
		for line := range strings.Lines(strings.TrimSpace(addressCases)) {
			fields := strings.Split(places.Replace(strings.TrimSpace(line)), "|")
			t.Run(strings.TrimSpace(line), func(t *testing.T) { compareWithPsql(t, db, fields[0], fields[1], fields[2]) })
		}
	})
	t.Run("have their credentials read for each connection", func(t *testing.T) { rotateCredentials(t, db) })
}

func compareWithPsql(t *testing.T, db *pgtest.DB, variables, address, refusal string) {
	psqlKnowsIt := true
	for variable := range strings.FieldsSeq(variables) {
		if name, value, isVariable := strings.Cut(variable, "="); isVariable {
			t.Setenv(name, value)
		} else {
			psqlKnowsIt = variable <= fmt.Sprint(db.Server.Install.Major)
		}
	}
	var got string
	endpoint, err := pg.ParseEndpoint("db", address)
	if err == nil {
		err = endpoint.With(t.Context(), func(conn *pgx.Conn) error { return conn.QueryRow(t.Context(), whoAmISQL).Scan(&got) })
	}
	if (err != nil) != (refusal != "") || !strings.Contains(fmt.Sprint(err), refusal) {
		t.Fatalf("got %v, want %s", err, cmp.Or(refusal, "a connection"))
	}
	if !psqlKnowsIt {
		return
	}
	want, psqlErr := exec.Command(db.Server.Install.Path("psql"), "-XAtwc", whoAmISQL, address).Output()
	if got != strings.TrimSpace(string(want)) {
		t.Errorf("Waybill: %q, %v\npsql: %q, %v", got, err, want, psqlErr)
	}
}

func rotateCredentials(t *testing.T, db *pgtest.DB) {
	write := func(name, text string) { pgtest.Must(t, os.WriteFile(name, []byte(text), 0o600)) }
	rotate := func(password string) {
		db.Exec("ALTER ROLE app PASSWORD " + pg.Literal(password))
		write("rotating.pgpass", "*:*:*:*:"+password)
		write("rotating.service", "[app]\npassword="+password)
		write("app.token", password+"\n")
	}
	parse := func(address string) pg.Endpoint {
		endpoint, err := pg.ParseEndpoint("db", address)
		pgtest.Must(t, err)
		return endpoint
	}
	rotate("first")
	pgtest.Must(t, exec.Command("cp", "other.crt", "rotating.crt").Run())
	endpoints := []pg.Endpoint{
		parse("user=app passfile=rotating.pgpass"),
		parse("user=app service=app servicefile=rotating.service"),
		parse("user=app").WithPasswordCommand(pg.PasswordCommand{Arguments: []string{"sh", "-c", "cat $WAYBILL_USER.token"}}),
		parse("sslmode=verify-full sslrootcert=rotating.crt"),
	}
	rotate("second")
	pgtest.Must(t, exec.Command("cp", "ca.crt", "rotating.crt").Run())
	for _, endpoint := range endpoints {
		var direct string
		pgtest.Must(t, endpoint.Briefly(t.Context(), func(conn *pgx.Conn) error {
			return conn.QueryRow(t.Context(), whoAmISQL).Scan(&direct)
		}))
		relayed, err := endpoint.RunTool(t.Context(), exec.Command(db.Server.Install.Path("psql"), "-XAtwc", whoAmISQL))
		if strings.TrimSpace(string(relayed)) != direct {
			t.Errorf("Waybill's session is %q, and its tool's %q, %v", direct, relayed, err)
		}
	}

	intruder := exec.Command("env", "PGPASSWORD=guess", db.Server.Install.Path("psql"), "-XAtwc", "SELECT 1")
	if output, err := endpoints[0].RunTool(t.Context(), intruder); err == nil {
		t.Errorf("the relay served a client without its secret: %s", output)
	}
	for _, script := range []string{"echo hunter2; echo hunter2 >&2; exit 3", "echo hunter2; echo hunter2", "true hunter2"} {
		failing := parse("user=app").WithPasswordCommand(pg.PasswordCommand{Arguments: []string{"sh", "-c", script}})
		_, err := failing.Connect(t.Context())
		if text := fmt.Sprint(err); !strings.Contains(text, "password_command sh") || strings.Contains(text, "hunter2") {
			t.Errorf("%s: got %v", script, err)
		}
	}
}

func TestAForeignServerKeepsHostsAndTLS(t *testing.T) {
	t.Setenv("PGSSLCRL", "/etc/db.crl")
	endpoint, err := pg.ParseEndpoint("db", "postgres://app:secret@a:1,[::1]:2/it's?sslmode=require&channel_binding=require")
	pgtest.Must(t, err)
	const want = "host 'a,::1', port '1,2', dbname 'it''s', target_session_attrs 'primary', " +
		"sslmode 'require', sslcrl '/etc/db.crl', channel_binding 'require'"
	if got := endpoint.ForeignServer(); got != want {
		t.Errorf("got %s", got)
	}
}
