package capture

import (
	"context"
	"crypto/tls"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pg"
)

// loopbackWindow is the receive buffer on loopback. There the walsender itself
// pays for delivering each tiny message, unless a closed window makes the kernel
// gather them. Across a network it would cap the link at a window per round trip.
const loopbackWindow = 32 << 10

// connect opens a replication connection, which also takes simple SQL.
func connect(ctx context.Context, source pg.Endpoint, onNotice func(*pgconn.Notice), setUp ...string) (*pgconn.PgConn, error) {
	conn, err := source.ConnectWith(ctx, func(d pg.Driver) {
		d.RuntimeParams["replication"] = "database"
		d.OnNotice = func(_ *pgconn.PgConn, n *pgconn.Notice) { onNotice(n) }
		d.Dialer.Control = narrowOnLoopback
	}, setUp...)
	if err != nil {
		return nil, err
	}
	return conn.PgConn(), nil
}

func narrowOnLoopback(_, address string, socket syscall.RawConn) error {
	if !isLoopback(address) {
		return nil
	}
	return socket.Control(func(fd uintptr) {
		_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, loopbackWindow) // only an optimisation
	})
}

func isLoopback(address string) bool {
	peer, err := netip.ParseAddrPort(address)
	return err == nil && peer.Addr().IsLoopback()
}

func onLoopback(conn net.Conn) bool { return isLoopback(conn.RemoteAddr().String()) }

// isPaced reports a connection on which the narrow window makes the walsender as cheap as SQL. TLS costs it a record for each message.
func isPaced(conn net.Conn) bool {
	_, encrypted := conn.(*tls.Conn)
	return !encrypted && onLoopback(conn)
}

func hangUp(conn *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = conn.Close(ctx) // the socket is closed either way
}
