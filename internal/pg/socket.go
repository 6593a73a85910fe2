package pg

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
)

// writeStep cuts a large write into parts, each of which counts as progress.
const writeStep = 256 << 10

// socket lies under a session's TLS, and keeps the counts from which its watcher tells silence.
type socket struct {
	net.Conn
	server *server
	opened time.Time
	token  int32 // the key of a lock that only this session holds

	moves            atomic.Uint64 // rises whenever bytes pass, or a wait begins
	received         atomic.Uint64 // bytes
	readers, writers atomic.Int32  // who are waiting now
	asked            atomic.Bool   // the last thing sent was the end of a request

	troubled  atomic.Bool           // the last read or write failed, so the server may not hear of Close
	abandoned atomic.Pointer[error] // what all reads and writes return, once the watcher has given up
	watcher   atomic.Pointer[watcher]
}

const socketKey = "socket"

func socketOf(conn *pgconn.PgConn) *socket { return conn.CustomData()[socketKey].(*socket) }

// connectOverSocket is pgx.ConnectConfig with a socket under the connection.
func connectOverSocket(ctx context.Context, config *pgx.ConnConfig, to *server) (*pgx.Conn, error) {
	s := &socket{server: to, opened: time.Now(), token: rand.Int32()}
	dial := config.DialFunc
	// Both hooks are for the first connection only. A cancellation comes later, and so does one made from conn.Config().
	var dialled, built atomic.Bool
	config.DialFunc = func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		if lost := s.abandoned.Load(); lost != nil {
			return nil, *lost
		}
		if conn, err = dial(ctx, network, address); err != nil || dialled.Swap(true) {
			return conn, err
		}
		s.Conn = conn
		return s, nil
	}
	config.BuildFrontend = func(r io.Reader, w io.Writer) *pgproto3.Frontend {
		if built.Swap(true) {
			return pgproto3.NewFrontend(r, w)
		}
		return pgproto3.NewFrontend(plaintext{s, r, w}, plaintext{s, r, w})
	}
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	conn.PgConn().CustomData()[socketKey] = s
	return conn, nil
}

func (s *socket) Read(data []byte) (int, error) {
	n, err := s.note(s.Conn.Read(data))
	s.received.Add(uint64(n))
	return n, err
}

func (s *socket) Write(data []byte) (written int, err error) {
	s.asked.Store(false)
	s.moves.Add(1)
	s.writers.Add(1)
	defer s.writers.Add(-1)
	for written < len(data) && err == nil {
		var n int
		n, err = s.note(s.Conn.Write(data[written:min(written+writeStep, len(data))]))
		written += n
	}
	return written, err
}

func (s *socket) note(moved int, err error) (int, error) {
	if lost := s.abandoned.Load(); lost != nil {
		return 0, *lost
	}
	if moved > 0 {
		s.moves.Add(1)
	}
	return moved, err
}

func (s *socket) Close() error {
	if w := s.watcher.Swap(nil); w != nil {
		w.stop()
		s.server.closed(s.token)
		if s.troubled.Load() {
			s.server.doubt()
		}
	}
	return s.Conn.Close()
}

// plaintext lies over a session's TLS. Only here does a read mean that someone
// waits for it, since the driver may also read ahead; and only here can a write be understood.
type plaintext struct {
	socket *socket
	r      io.Reader
	w      io.Writer
}

// Direct is for a caller that speaks the protocol itself. It is conn.Conn(), with the usual bound on silence.
func Direct(conn *pgconn.PgConn) io.ReadWriter {
	s, ok := conn.CustomData()[socketKey].(*socket)
	if !ok {
		return conn.Conn()
	}
	return plaintext{s, conn.Conn(), conn.Conn()}
}

func (p plaintext) Read(data []byte) (int, error) {
	p.socket.moves.Add(1)
	p.socket.readers.Add(1)
	defer p.socket.readers.Add(-1)
	n, err := p.r.Read(data)
	p.socket.troubled.Store(err != nil && !errors.Is(err, io.EOF))
	return n, err
}

func (p plaintext) Write(data []byte) (int, error) {
	n, err := p.w.Write(data)
	if err != nil {
		p.socket.troubled.Store(true)
	}
	p.socket.asked.Store(endsRequest(data))
	return n, err
}

// endsRequest reports whether the server needs nothing more in order to reply: the data ends in Sync or CopyDone.
func endsRequest(data []byte) bool {
	isCopyData := len(data) > 0 && data[0] == 'd' // rows can end in anything
	return !isCopyData && (bytes.HasSuffix(data, []byte("S\x00\x00\x00\x04")) || bytes.Equal(data, []byte("c\x00\x00\x00\x04")))
}
