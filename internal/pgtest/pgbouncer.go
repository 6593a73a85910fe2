package pgtest

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"waybill/internal/localpg"
)

// PgBouncer starts a pooler in front of db, and returns the URL that leads
// through it. mode is session or transaction.
func PgBouncer(t testing.TB, db *DB, mode string) string {
	t.Helper()
	url, _ := MovablePgBouncer(t, db, mode)
	return url
}

// MovablePgBouncer is PgBouncer with a way to put another database in its file, for the next RELOAD.
func MovablePgBouncer(t testing.TB, db *DB, mode string) (url string, pointAt func(*DB)) {
	t.Helper()
	program, err := exec.LookPath("pgbouncer")
	if err != nil {
		program, err = exec.LookPath("/usr/sbin/pgbouncer")
	}
	Must(t, err)
	port, err := localpg.FreePort()
	Must(t, err)
	file := filepath.Join(db.Server.Dir, fmt.Sprintf("pgbouncer-%d.ini", port))
	pointAt = func(behind *DB) {
		Must(t, os.WriteFile(file, fmt.Appendf(nil, `[databases]
%s = host=127.0.0.1 port=%d dbname=%s user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
admin_users = postgres
pool_mode = %s
`, db.Name, behind.Server.Port, behind.Name, port, mode), 0o644))
	}
	pointAt(db)

	ctx, stop := context.WithCancel(context.Background())
	cmd := db.Server.Command(ctx, program, file)
	t.Cleanup(func() {
		stop()
		_ = cmd.Wait() // it reports the kill
	})
	Must(t, cmd.Start())
	address := fmt.Sprintf("127.0.0.1:%d", port)
	Eventually(t, func() error {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	return fmt.Sprintf("postgres://postgres@%s/%s?sslmode=disable", address, db.Name), pointAt
}
