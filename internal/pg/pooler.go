package pg

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const divisionByZero = "22012"

// ErrSharedSession reports a pooler that lends one server session to several clients.
var ErrSharedSession = errors.New("a connection pooler such as PgBouncer shares its server sessions between clients")

// pinOwnSession is Pin, unless the session is shared: there the settings would
// leak into the application's statements, and session locks would guard nothing.
func (e Endpoint) pinOwnSession(ctx context.Context, conn *pgconn.PgConn, config *pgx.ConnConfig) error {
	// A proxy announces a process id of its own making. The division then fails, which undoes the settings.
	guard := fmt.Sprintf("; SELECT 1 / (pg_backend_pid() = %d)::int", conn.PID())
	err := conn.Exec(ctx, pinSQL(conn)+guard+markProcessSQL).Close()
	if Code(err) == divisionByZero {
		if err = refuseSharedSession(ctx, conn, config); err == nil {
			err = Pin(ctx, conn)
		}
	}
	if errors.Is(err, ErrSharedSession) {
		return &UserError{What: "cannot work through " + e.String(), Next: "use PostgreSQL's own host and port in the address", Err: err}
	}
	if err != nil {
		return e.unreachable(err)
	}
	return nil
}

// refuseSharedSession lets two clients take turns. With sessions of their own,
// each always meets the same server process, and never the other's.
func refuseSharedSession(ctx context.Context, conn *pgconn.PgConn, config *pgx.ConnConfig) error {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	other, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return err
	}
	defer Close(other)
	var met [4]string
	for turn, client := range []*pgconn.PgConn{conn, other.PgConn(), conn, other.PgConn()} {
		results, err := client.Exec(ctx, "SELECT pg_catalog.pg_backend_pid()").ReadAll()
		if err != nil {
			return err
		}
		met[turn] = string(results[0].Rows[0][0])
	}
	if met[0] == met[1] || met[0] != met[2] || met[1] != met[3] {
		return ErrSharedSession
	}
	return nil
}
