package pg

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"

	"waybill/internal/pg/libpq"
)

// candidate is one of the servers that an address leads to: a host, at one of its IP addresses.
type candidate struct {
	libpq.Host
	*server
}

func hostAndPort(host libpq.Host) string {
	return net.JoinHostPort(host.Reached(), strconv.Itoa(int(host.Port)))
}

var roleChecks = map[string]pgconn.ValidateConnectFunc{
	"read-write": requireWritableOrFenced,
	"read-only":  pgconn.ValidateConnectTargetSessionAttrsReadOnly,
	"primary":    pgconn.ValidateConnectTargetSessionAttrsPrimary,
	"standby":    pgconn.ValidateConnectTargetSessionAttrsStandby,
}

// roles lists the values of target_session_attrs to look for, the best first.
func (e Endpoint) roles() []string {
	switch wanted := e.address.Get("target_session_attrs"); {
	case wanted == "prefer-standby":
		return []string{"standby", "any"}
	case wanted != "":
		return []string{wanted}
	case len(e.address.Hosts) > 1:
		return []string{"primary"} // after a failover, the list must lead to whichever that is now
	}
	return []string{"any"}
}

// open logs in to the first server of the address that will do, and watches the connection for silence.
func (e Endpoint) open(ctx context.Context, adjust func(Driver)) (*pgx.Conn, error) {
	candidates, failures := e.candidates(ctx)
	for _, role := range e.roles() {
		for i, c := range candidates {
			conn, err := e.logIn(ctx, c, len(candidates)-i, func(d Driver) {
				d.ValidateConnect = roleChecks[role]
				if adjust != nil {
					adjust(d)
				}
			})
			if err == nil {
				socketOf(conn.PgConn()).watch(e, c)
				return conn, nil
			}
			failures = append(failures, hostFailure{c.Host, err})
			if ctx.Err() != nil || !worthAnotherHost(err) {
				return nil, e.unreachable(failures...)
			}
		}
	}
	return nil, e.unreachable(failures...)
}

// candidates are in the address's order, except that those which were silent when last tried come last.
func (e Endpoint) candidates(ctx context.Context) (found []candidate, failures []hostFailure) {
	for i, host := range e.address.Hosts {
		if host.Local() {
			path := fmt.Sprintf("%s/.s.PGSQL.%d", host.Name, host.Port)
			found = append(found, candidate{host, serverAt("unix", path)})
			continue
		}
		limited, cancel := e.shareOfTime(ctx, len(e.address.Hosts)-i)
		ips, err := net.DefaultResolver.LookupHost(limited, host.Reached())
		cancel()
		if err != nil {
			failures = append(failures, hostFailure{host, err})
		}
		for _, ip := range ips {
			found = append(found, candidate{host, serverAt("tcp", net.JoinHostPort(ip, strconv.Itoa(int(host.Port))))})
		}
	}
	if e.address.Get("load_balance_hosts") == "random" {
		rand.Shuffle(len(found), func(i, j int) { found[i], found[j] = found[j], found[i] })
	}
	var answering, silent []candidate
	for _, c := range found {
		if c.silent.Load() {
			silent = append(silent, c)
		} else {
			answering = append(answering, c)
		}
	}
	return slices.Concat(answering, silent), failures
}

// shareOfTime bounds one of several attempts, so that a silent host leaves the others some of the caller's time.
func (e Endpoint) shareOfTime(ctx context.Context, attemptsLeft int) (context.Context, context.CancelFunc) {
	limit := e.address.Timeout()
	if deadline, bounded := ctx.Deadline(); bounded {
		limit = min(limit, time.Until(deadline)/time.Duration(attemptsLeft))
	}
	return context.WithTimeout(ctx, limit)
}

// logIn tries one server, with and without TLS as sslmode allows. It reads the credentials anew.
func (e Endpoint) logIn(ctx context.Context, c candidate, attemptsLeft int, adjust func(Driver)) (*pgx.Conn, error) {
	password, err := e.password(ctx, c.Host)
	if err != nil {
		return nil, err
	}
	encryptions, err := e.address.TLS(c.Host)
	if err != nil {
		return nil, err
	}
	ctx, cancel := e.shareOfTime(ctx, attemptsLeft)
	defer cancel()
	var failures []error
	for _, encryption := range encryptions {
		conn, err := e.dial(ctx, c, password, encryption, adjust)
		c.silent.Store(timedOut(err))
		if err == nil {
			return conn, nil
		}
		if len(encryptions) == 1 || !offersNoTLS(err) {
			failures = append(failures, err)
		}
		if !worthOtherEncryption(err) {
			break
		}
	}
	slices.Reverse(failures) // the last came furthest
	return nil, errors.Join(failures...)
}

func (e Endpoint) dial(
	ctx context.Context, c candidate, password string, encryption *tls.Config, adjust func(Driver),
) (*pgx.Conn, error) {
	d := Driver{e.address.Driver(), e.address.Dialer()}
	d.Host, d.Port, d.Password, d.TLSConfig = c.Reached(), c.Port, password, encryption
	d.LookupFunc = func(context.Context, string) ([]string, error) { return []string{c.Reached()}, nil }
	// The driver dials again to cancel a statement, and that must reach the same server.
	d.DialFunc = func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := d.Dialer.DialContext(ctx, c.network, c.location)
		if err != nil {
			return nil, err
		}
		if err := e.address.Connected(conn); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	}
	d.OnNotice = keepResult
	// An abandoned statement would keep its locks until it ends, so cancel it in the server.
	d.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
		return &pgconn.CancelRequestContextWatcherHandler{Conn: conn, DeadlineDelay: cancelGrace}
	}
	adjust(d)
	return connectOverSocket(ctx, d.ConnConfig, c.server)
}

// worthOtherEncryption reports a failure that may be due to TLS, or to the lack of it.
func worthOtherEncryption(err error) bool {
	if code := Code(err); code != "" {
		return code == invalidAuthorization // pg_hba.conf may have a line for the other
	}
	network, _ := errors.AsType[*net.OpError](err)
	return !timedOut(err) && !wrongRole(err) && (network == nil || network.Op != "dial")
}

// worthAnotherHost is false once a server has turned the client down, or the client the server. So it is in libpq.
func worthAnotherHost(err error) bool {
	if code := Code(err); code != "" {
		return code == cannotConnectNow
	}
	network, _ := errors.AsType[*net.OpError](err)
	return timedOut(err) || wrongRole(err) || hungUp(err) || network != nil && !strings.HasSuffix(network.Op, " error") // a TLS alert
}

func wrongRole(err error) bool {
	return slices.ContainsFunc([]error{
		pgconn.ErrReadOnlyConnection, pgconn.ErrReadWriteConnection, pgconn.ErrPrimaryConnection, pgconn.ErrStandbyConnection,
	}, func(role error) bool { return errors.Is(err, role) })
}

// offersNoTLS goes by the driver's text, for want of a type.
func offersNoTLS(err error) bool {
	return strings.HasSuffix(err.Error(), "server refused TLS connection")
}
