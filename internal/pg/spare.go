package pg

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

// spareFor is long enough to span one command's steps, and too short to get in the way of DROP DATABASE.
const spareFor = 500 * time.Millisecond

// spare is an endpoint's last connection that is as good as new. A server
// process with warm caches answers a command's first queries many times sooner.
type spare struct {
	mu    sync.Mutex
	conn  *pgx.Conn
	timer *time.Timer
}

// Briefly is With for work that leaves nothing on its session: no lock, no
// setting and no temporary object. The next Connect may then reuse it.
func (e Endpoint) Briefly(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := e.Connect(ctx)
	if err != nil {
		return err
	}
	if err = use(conn); err != nil || ctx.Err() != nil || conn.PgConn().TxStatus() != 'I' || !e.spare.keep(conn) {
		Close(conn)
	}
	return err
}

func (s *spare) keep(conn *pgx.Conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn != nil {
		return false
	}
	s.conn, s.timer = conn, time.AfterFunc(spareFor, func() { Close(s.take()) })
	return true
}

func (s *spare) take() *pgx.Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	conn := s.conn
	if s.conn = nil; conn != nil {
		s.timer.Stop()
	}
	return conn
}

// takeAlive returns nil unless there is a spare whose server still answers.
func (s *spare) takeAlive(ctx context.Context) *pgx.Conn {
	conn := s.take()
	if conn == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if conn.Ping(ctx) != nil {
		Close(conn)
		return nil
	}
	return conn
}
