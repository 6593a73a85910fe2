// Package pg is how Waybill talks to PostgreSQL: connections with pinned
// settings, quoting, short locks, table descriptions and its own schema.
//
// Invariant: no password is printed, or handed to another program; and no wait
// on a connection outlasts a server that has gone silent.
package pg

import (
	"context"
	"errors"
	"net"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg/libpq"
)

const cancelGrace = 2 * time.Second

// Endpoint is one database: a shard. It prints without its password.
type Endpoint struct {
	Name string

	// Behind pointers, so that no formatting verb can print a password.
	address         *libpq.Address
	passwordCommand *PasswordCommand // nil if the address has the password
}

// ParseEndpoint accepts whatever libpq does: URLs, keyword strings, PG*
// variables, password files and service files.
func ParseEndpoint(name, text string) (Endpoint, error) {
	address, err := libpq.Parse(text)
	if err == nil {
		return Endpoint{Name: name, address: address}, nil
	}
	failure := &UserError{What: "cannot read the address of " + name, Err: err}
	if _, explained := errors.AsType[*libpq.SettingError](err); !explained {
		failure.Next = "write it as postgres://user@host:5432/database, with special characters in the password percent-encoded"
	}
	return Endpoint{}, failure
}

// Database is the database's name.
func (e Endpoint) Database() string { return e.address.Database() }

// User is the role that Waybill connects as.
func (e Endpoint) User() string { return e.address.User() }

// InDatabase returns the endpoint of another database on the same server.
func (e Endpoint) InDatabase(name string) Endpoint {
	e.address = e.address.InDatabase(name)
	return e
}

// Server is the first host of the address, and its port.
func (e Endpoint) Server() (host string, port uint16) {
	return e.address.Hosts[0].Reached(), e.address.Hosts[0].Port
}

// Address is host:port/database, which is safe to show.
func (e Endpoint) Address() string {
	if e.address == nil {
		return ""
	}
	return hostAndPort(e.address.Hosts[0]) + "/" + e.Database()
}

func (e Endpoint) String() string { return e.Name + " (" + e.Address() + ")" }

// WithoutSecrets is the whole address as libpq's keywords, less passwords and passphrases.
func (e Endpoint) WithoutSecrets() string { return e.address.WithoutSecrets() }

// Driver is the settings of a connection that is about to be made.
type Driver struct {
	*pgx.ConnConfig
	Dialer *net.Dialer
}

// Connect returns a session with pinned settings.
func (e Endpoint) Connect(ctx context.Context) (*pgx.Conn, error) {
	if conn := e.reuse(ctx); conn != nil {
		return conn, nil
	}
	return e.ConnectWith(ctx, nil)
}

// ConnectWith is Connect that always opens a new session. adjust may be nil.
// The statements in setUp share the round trip of its settings.
func (e Endpoint) ConnectWith(ctx context.Context, adjust func(Driver), setUp ...string) (*pgx.Conn, error) {
	return e.makingRoom(ctx, func() (*pgx.Conn, error) { return e.connect(ctx, adjust, setUp...) })
}

func (e Endpoint) connect(ctx context.Context, adjust func(Driver), setUp ...string) (*pgx.Conn, error) {
	conn, err := e.open(ctx, adjust)
	if err != nil {
		return nil, err
	}
	if err := e.prepare(ctx, conn, strings.Join(setUp, ";")); err != nil {
		Close(conn)
		return nil, err
	}
	return conn, nil
}

func (e Endpoint) prepare(ctx context.Context, conn *pgx.Conn, setUp string) error {
	inspection := ";" + inspectSQL
	if conn.Config().RuntimeParams["replication"] != "" {
		inspection = "" // it reads only the WAL
	}
	last, err := e.pinOwnSession(ctx, conn, ";"+setUp+inspection)
	if err != nil {
		return err
	}
	conn.TypeMap().RegisterDefaultPgType([]change.OID{}, "_oid") // for Once
	socketOf(conn.PgConn()).server.endOrphans(ctx, conn.PgConn())
	if inspection == "" {
		return nil
	}
	return sightOf(conn.PgConn()).read(last.Rows[0][0])
}

// Close ends a connection even when the context that opened it is done. An
// open transaction rolls back. A nil connection is ignored.
func Close(conn *pgx.Conn) {
	if conn == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), cancelGrace)
	defer cancel()
	_ = conn.Close(ctx) // the socket is closed either way
}
