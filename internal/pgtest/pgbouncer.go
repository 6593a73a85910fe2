package pgtest

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"waybill/internal/localpg"
)

// PgBouncer starts a pooler in front of db, and returns the URL that leads
// through it. mode is session or transaction.
func PgBouncer(t testing.TB, db *DB, mode string) string {
	t.Helper()
	port, _ := ServerPgBouncer(t, db.Server, mode)
	return fmt.Sprintf("postgres://postgres@127.0.0.1:%d/%s?sslmode=disable", port, db.Name)
}

// ServerPgBouncer starts a pooler for all of a server's databases, and returns its port and its file.
func ServerPgBouncer(t testing.TB, server *localpg.Server, mode string) (port int, file string) {
	t.Helper()
	port, file, stop, err := StartPgBouncer(server, mode)
	Must(t, err)
	t.Cleanup(stop)
	return port, file
}

// StartPgBouncer is ServerPgBouncer outside a test.
func StartPgBouncer(server *localpg.Server, mode string) (port int, file string, stop func(), err error) {
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		program, err = exec.LookPath("/usr/sbin/pgbouncer")
	}
	if err == nil {
		port, err = localpg.FreePort()
	}
	if err != nil {
		return 0, "", nil, err
	}
	file = filepath.Join(server.Dir, fmt.Sprintf("pgbouncer-%d.ini", port))
	err = os.WriteFile(file, fmt.Appendf(nil, `[databases]
* = host=127.0.0.1 port=%d user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
admin_users = postgres
pool_mode = %s
`, server.Port, port, mode), 0o644)
	if err != nil {
		return 0, "", nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	cmd := server.Command(ctx, program, file)
	stop = func() {
		cancel()
		_ = cmd.Wait() // it reports the kill
	}
	if err = cmd.Start(); err == nil {
		err = awaitPort(port)
	}
	if err != nil {
		stop()
	}
	return port, file, stop, err
}

func awaitPort(port int) error {
	for began := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		conn, err := net.Dial("tcp", fmt.Sprintf("127.0.0.1:%d", port))
		if err == nil {
			return conn.Close()
		}
		if time.Since(began) > Patience {
			return err
		}
	}
}
