// Package pg is how Waybill talks to PostgreSQL: connections with pinned
// settings, quoting, short locks, table descriptions and its own schema.
//
// Invariant: no password leaves this package, except in the environment of a
// client program.
package pg

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
)

const (
	connectTimeout = 10 * time.Second
	cancelGrace    = 2 * time.Second
)

// Endpoint is one database: a shard. It prints without its password.
type Endpoint struct {
	Name string

	// Behind pointers, so that no formatting verb can print a password.
	config   *pgx.ConnConfig
	keywords *keywords

	brief *atomic.Pointer[Pool] // nil unless Briefly was called a moment ago
}

// ParseEndpoint accepts whatever libpq does: URLs, keyword strings, PG*
// variables, password files and service files.
func ParseEndpoint(name, connString string) (Endpoint, error) {
	config, err := pgx.ParseConfig(connString)
	var given keywords
	if err == nil {
		given, err = readKeywords(connString)
	}
	if err != nil {
		return Endpoint{}, &UserError{
			What:  "cannot read the address of " + name,
			Cause: parseFailure(err),
			Next:  "write it as postgres://user@host:5432/database, with special characters in the password percent-encoded",
		}
	}
	given.refuseRevoked(config)
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = connectTimeout
	}
	config.OnNotice = keepResult
	config.DialFunc = Dialer(config.ConnectTimeout).DialContext
	if config.RuntimeParams["application_name"] == "" {
		config.RuntimeParams["application_name"] = "waybill"
	}
	if config.ValidateConnect == nil && severalHosts(config) {
		// After a failover the list must lead to whichever server is the primary now.
		config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsPrimary
	}
	// An abandoned statement would keep its locks until it ends, so cancel it in the server.
	config.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.CancelRequestContextWatcherHandler{Conn: conn, DeadlineDelay: cancelGrace}
	}
	return Endpoint{Name: name, config: config, keywords: &given, brief: new(atomic.Pointer[Pool])}, nil
}

// Dialer notices within half a minute that a peer has vanished.
func Dialer(timeout time.Duration) *net.Dialer {
	return &net.Dialer{
		Timeout:         timeout,
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 10 * time.Second, Interval: 5 * time.Second, Count: 3},
	}
}

// parseFailure names the fault without quoting the input: in a malformed
// string, any part might be the password.
func parseFailure(err error) string {
	text := err.Error()
	if at := strings.LastIndex(text, "`: "); at >= 0 {
		cause, _, _ := strings.Cut(text[at+len("`: "):], " (")
		cause, _, _ = strings.Cut(cause, ":")
		return cause
	}
	return "it is neither a URL nor a list of keyword=value settings"
}

func severalHosts(config *pgx.ConnConfig) bool {
	for _, other := range config.Fallbacks {
		if other.Host != config.Host || other.Port != config.Port {
			return true
		}
	}
	return false
}

// Database is the database's name.
func (e Endpoint) Database() string {
	if e.config.Database == "" {
		return e.config.User
	}
	return e.config.Database
}

// User is the role that Waybill connects as.
func (e Endpoint) User() string { return e.config.User }

// Address is host:port/database, which is safe to show.
func (e Endpoint) Address() string {
	if e.config == nil {
		return ""
	}
	return net.JoinHostPort(e.config.Host, strconv.Itoa(int(e.config.Port))) + "/" + e.Database()
}

func (e Endpoint) String() string { return e.Name + " (" + e.Address() + ")" }

// Config returns a copy of the driver's settings, for callers that need a pool
// or their own socket options. They must call Pin on each connection.
func (e Endpoint) Config() *pgx.ConnConfig { return e.config.Copy() }

// Connect opens a connection with pinned settings.
func (e Endpoint) Connect(ctx context.Context) (*pgx.Conn, error) {
	if brief := e.brief.Load(); brief != nil && brief.pool.Stat().IdleConns() > 0 {
		if conn, err := brief.acquire(ctx); err == nil {
			return conn.Hijack(), nil
		}
	}
	return e.ConnectWith(ctx, e.Config())
}

// ConnectWith is Connect for a changed copy of Config.
func (e Endpoint) ConnectWith(ctx context.Context, config *pgx.ConnConfig) (*pgx.Conn, error) {
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return nil, e.unreachable(err)
	}
	if err := e.prepare(ctx, conn, config); err != nil {
		Close(conn)
		return nil, err
	}
	return conn, nil
}

func (e Endpoint) prepare(ctx context.Context, conn *pgx.Conn, config *pgx.ConnConfig) error {
	if err := e.pinOwnSession(ctx, conn.PgConn(), config); err != nil {
		return err
	}
	if config.RuntimeParams["replication"] != "" {
		return nil // it reads only the WAL
	}
	_, err := inspectSchema(ctx, conn)
	return err
}

// With runs use on a connection of its own.
func (e Endpoint) With(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := e.Connect(ctx)
	if err != nil {
		return err
	}
	defer Close(conn)
	return use(conn)
}

func (e Endpoint) unreachable(err error) error {
	failure := &UserError{
		What: "cannot connect to " + e.String(),
		Next: "check the address, and that the server is running",
		Err:  &connectError{err},
	}
	var serverErr *pgconn.PgError
	var netErr *net.OpError
	switch {
	case errors.As(err, &serverErr):
		failure.Cause = serverErr.Message
	case errors.As(err, &netErr):
		failure.Cause = netErr.Err.Error()
	}
	switch Code(err) {
	case "28000", "28P01":
		failure.Next = fmt.Sprintf("check the password of role %s, and the server's pg_hba.conf", Ident(e.User()))
	case "3D000":
		failure.Next = "correct the name, or run CREATE DATABASE " + Ident(e.Database()) + " there"
	case InsufficientPrivilege:
		failure.Next = "run waybill check to list the rights that are missing"
	case "53300":
		failure.Next = "close some connections, or raise max_connections and max_wal_senders"
	}
	return failure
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
