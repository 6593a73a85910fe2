package test

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// The runbook's upgrade of a whole server, and the way back. Clients behind PgBouncer must see no error.
func TestUpgradeAServerWithItsClientsFollowing(t *testing.T) {
	t.Parallel()
	oldServer, newServer := pgtest.NewServer(t, pgtest.SourceInstall(t)), pgtest.NewServer(t, pgtest.TargetInstall(t))
	admin := pgtest.Open(t, oldServer, "postgres")
	admin.Exec("CREATE ROLE sellers; CREATE ROLE app LOGIN PASSWORD 'hunter2' IN ROLE sellers; CREATE ROLE boss")
	admin.Exec("CREATE DATABASE shop OWNER boss TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'")
	old, fresh := pgtest.Open(t, oldServer, "shop"), pgtest.Open(t, newServer, "shop")
	for _, db := range []*pgtest.DB{admin, old} {
		db.Exec("CREATE TABLE sale (id bigserial PRIMARY KEY); GRANT ALL ON sale, sale_id_seq TO sellers")
	}

	w := harness.New(t)
	w.Must("init", "--from", oldServer.URL("postgres"), "--to", newServer.URL("postgres"), "--all-databases")
	w.Start("run", "--listen", "off")
	w.Must("wait")
	const likeness = "SELECT datdba::regrole, encoding, datcollate FROM pg_database WHERE datname = 'shop'"
	fresh.Expect(likeness, old.Value(likeness))

	// These come too late for the first copy, and the grant overtakes its role.
	old.Exec("CREATE ROLE auditor; GRANT SELECT ON sale TO auditor; ALTER ROLE app PASSWORD 'changed'")
	admin.Exec("CREATE DATABASE forgotten TEMPLATE template0")

	port, file := pgtest.ServerPgBouncer(t, oldServer, "transaction")
	psql := newServer.Install.Path("psql")
	w.Env = []string{"PSQL=" + psql, "INI=" + file, fmt.Sprintf("CONSOLE=postgres://postgres@127.0.0.1:%d/pgbouncer", port)}
	switchover := []string{
		"switchover", "--before-fence", `"$PSQL" "$CONSOLE" -qc PAUSE`, "--on-abort", `"$PSQL" "$CONSOLE" -qc RESUME`,
		"--after-open", `test -e killed || { touch killed; kill -9 $PPID; exit; }
			text=$(sed "s/port=$WAYBILL_FROM_PORT /port=$WAYBILL_TO_PORT /" "$INI") && echo "$text" >"$INI" &&
			"$PSQL" "$CONSOLE" -q -c RELOAD -c RESUME`,
	}
	pooled := sell(t, fmt.Sprintf("postgres://postgres@127.0.0.1:%d/shop?sslmode=disable", port))
	direct := func(first, second int) string {
		t.Helper()
		url := fmt.Sprintf("postgres://app@127.0.0.1:%d,127.0.0.1:%d/shop?target_session_attrs=read-write", first, second)
		out, err := exec.Command(psql, "-XqAt", url, "-c", "INSERT INTO sale DEFAULT VALUES RETURNING inet_server_port()").CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		return strings.TrimSpace(string(out))
	}
	old.Await("SELECT count(*) > 5 FROM sale", "t")

	requireText(t, w.Run(switchover...).Stderr, "database forgotten") // killed in its second hook, with the clients waiting
	requireText(t, w.Must(switchover...).Stdout, "new-shop takes the writes now", "new-postgres takes the writes now")
	if got := direct(oldServer.Port, newServer.Port); got != fmt.Sprint(newServer.Port) {
		t.Errorf("a client with both hosts wrote on port %s", got)
	}
	const password = "SELECT rolpassword FROM pg_authid WHERE rolname = 'app'"
	fresh.Expect(password, old.Value(password))
	fresh.Expect("SELECT has_table_privilege('auditor', 'sale', 'SELECT')", "t")
	requireText(t, w.Must(switchover...).Stdout, "new-shop takes the writes already")
	fresh.Await(fmt.Sprint("SELECT count(*) > 5 + ", pooled.acknowledged.Load(), " FROM sale"), "t")

	w.Must("wait")
	requireText(t, w.Must(append(switchover, "--back")...).Stdout, "old-shop takes the writes now", "Writes paused for")
	if got := direct(newServer.Port, oldServer.Port); got != fmt.Sprint(oldServer.Port) {
		t.Errorf("after the way back, a client with both hosts wrote on port %s", got)
	}
	old.Await(fmt.Sprint("SELECT count(*) > 5 + ", pooled.acknowledged.Load(), " FROM sale"), "t")
	pooled.stop.Store(true)
	pgtest.Must(t, <-pooled.failure)
	old.Expect("SELECT count(*)-2 FROM sale", fmt.Sprint(pooled.acknowledged.Load()))
	w.Must("wait")
	pgtest.Equal(t, old, fresh)
}

// seller inserts on one connection until it fails or is stopped.
type seller struct {
	acknowledged atomic.Int64
	stop         atomic.Bool
	failure      chan error
}

func sell(t *testing.T, url string) *seller {
	conn, err := pgconn.Connect(t.Context(), url)
	pgtest.Must(t, err)
	s := &seller{failure: make(chan error, 1)}
	go func() {
		defer conn.Close(context.Background())
		var err error
		for err == nil && !s.stop.Load() {
			if err = conn.Exec(t.Context(), "INSERT INTO sale DEFAULT VALUES; SELECT pg_sleep(0.02)").Close(); err == nil {
				s.acknowledged.Add(1)
			}
		}
		s.failure <- err
	}()
	return s
}
