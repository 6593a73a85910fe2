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

// pinOwnSession gives a connection the settings under which every value has one text form, names resolve
// only in pg_catalog, and hidden rows are an error. It refuses a session that is shared: there the
// settings would leak into the application's statements, and session locks would guard nothing.
// more is SQL for the same round trip. The result is the last statement's.
func (e Endpoint) pinOwnSession(ctx context.Context, conn *pgx.Conn, more string) (*pgconn.Result, error) {
	session := conn.PgConn()
	settings, mark := pinSQL(session), socketOf(session).markSQL()
	// A proxy announces a process id of its own making. The division then fails, which undoes the settings.
	guard := fmt.Sprintf("; SELECT 1 / (pg_backend_pid() = %d)::int", session.PID())
	results, err := session.Exec(ctx, settings+guard+mark+more).ReadAll()
	if Code(err) == divisionByZero {
		if err = e.refuseSharedSession(ctx, session, conn.Config()); err == nil {
			results, err = session.Exec(ctx, settings+mark+more).ReadAll()
		}
	}
	if errors.Is(err, ErrSharedSession) {
		return nil, &UserError{What: "cannot work through " + e.String(), Next: "use PostgreSQL's own host and port in the address", Err: err}
	}
	if err != nil {
		return nil, e.unreachable(hostFailure{err: err})
	}
	return results[len(results)-1], nil
}

// refuseSharedSession lets two clients take turns. With sessions of their own,
// each always meets the same server process, and never the other's.
func (e Endpoint) refuseSharedSession(ctx context.Context, conn *pgconn.PgConn, config *pgx.ConnConfig) error {
	ctx, cancel := context.WithTimeout(ctx, e.address.Timeout())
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
