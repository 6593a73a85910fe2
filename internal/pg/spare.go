package pg

import (
	"context"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg/libpq"
	"waybill/internal/task"
)

// A new session costs several round trips, and its server process has cold caches.
// So one that has done its work is kept for a moment, for the command's next step.

const (
	// spareFor outlasts the pause between a node's chores, and between its looks at a link's status.
	spareFor = 7 * time.Second

	// oldestSpare bounds how out of date a session can be about its role, and about the server that its address means.
	oldestSpare = time.Minute

	roomAttempts = 4
)

// resetSQL undoes all that work can leave on a session, except its prepared statements.
const resetSQL = "CLOSE ALL; UNLISTEN *; RESET ROLE; RESET ALL; DISCARD TEMP; DISCARD SEQUENCES;"

type spare struct {
	address *libpq.Address
	conn    *pgx.Conn
	ready   *task.Task // its reset, or its opening; nil if it needs neither
	giveUp  func()     // on opening it
	expiry  *time.Timer
}

var spares struct {
	sync.Mutex
	kept []*spare
}

// With runs use on a session that is as good as new.
func (e Endpoint) With(ctx context.Context, use func(*pgx.Conn) error) error {
	return e.lend(ctx, use, e.Release)
}

// Briefly is With for work that leaves nothing on its session: no lock, no setting and no temporary object.
func (e Endpoint) Briefly(ctx context.Context, use func(*pgx.Conn) error) error {
	return e.lend(ctx, use, func(conn *pgx.Conn) {
		if conn.PgConn().TxStatus() == 'I' {
			e.keep(conn, nil)
		} else {
			e.Release(conn)
		}
	})
}

func (e Endpoint) lend(ctx context.Context, use func(*pgx.Conn) error, giveBack func(*pgx.Conn)) error {
	conn, err := e.Connect(ctx)
	if err != nil {
		return err
	}
	finish := Close // after a failure it may have a cancellation on its way
	defer func() { finish(conn) }()
	if err = use(conn); err == nil && ctx.Err() == nil {
		finish = giveBack
	}
	return err
}

// Release is Close for a connection from Connect that nothing uses any more. A nil one is ignored.
func (e Endpoint) Release(conn *pgx.Conn) {
	e.keep(conn, func() error {
		session := conn.PgConn()
		sql := resetSQL + pinSQL(session) + "; SELECT pg_advisory_unlock_all()" + socketOf(session).markSQL()
		if session.TxStatus() != 'I' {
			sql = "ROLLBACK;" + sql
		}
		ctx, cancel := context.WithTimeout(context.Background(), cancelGrace)
		defer cancel()
		return session.Exec(ctx, sql).Close()
	})
}

func (e Endpoint) keep(conn *pgx.Conn, reset func() error) {
	if conn == nil || conn.IsClosed() || conn.PgConn().IsBusy() || time.Since(socketOf(conn.PgConn()).opened) > oldestSpare {
		Close(conn)
		return
	}
	sightOf(conn.PgConn()).versions = nil
	s := &spare{address: e.address, conn: conn, giveUp: func() {}}
	if reset != nil {
		s.ready = task.Go(reset)
	}
	s.offer()
}

// Anticipate has sessions opened in the background until that many are spare, for work that is about to want them.
func (e Endpoint) Anticipate(ctx context.Context, sessions int) {
	spares.Lock()
	for _, s := range spares.kept {
		if s.address == e.address {
			sessions--
		}
	}
	spares.Unlock()
	for range sessions {
		opening, giveUp := context.WithCancel(ctx)
		s := &spare{address: e.address, giveUp: giveUp}
		s.ready = task.Go(func() (err error) {
			defer giveUp()
			s.conn, err = e.connect(opening, nil)
			return err
		})
		s.offer()
	}
}

// makingRoom gives up the spare sessions if the server has no room for a new one, and tries again.
func (e Endpoint) makingRoom(ctx context.Context, open func() (*pgx.Conn, error)) (*pgx.Conn, error) {
	conn, err := open()
	// A server counts a session until its process has ended, so this also waits a little for those that others have closed.
	for attempt := 0; Code(err) == TooManyConnections && attempt < roomAttempts; attempt++ {
		for s := e.takeAnySpare(); s != nil; s = e.takeAnySpare() {
			s.close()
		}
		if Sleep(ctx, 10*time.Millisecond<<attempt) != nil {
			break
		}
		conn, err = open()
	}
	return conn, err
}

func (e Endpoint) takeAnySpare() *spare {
	return takeSpare(func(s *spare) bool { return s.address == e.address })
}

func (s *spare) offer() {
	spares.Lock()
	defer spares.Unlock()
	spares.kept = append(spares.kept, s)
	s.expiry = time.AfterFunc(spareFor, func() { takeSpare(func(other *spare) bool { return other == s }).close() })
}

// takeSpare removes the newest one that is wanted, and returns nil if there is none.
func takeSpare(wanted func(*spare) bool) *spare {
	spares.Lock()
	defer spares.Unlock()
	for i, s := range slices.Backward(spares.kept) {
		if wanted(s) {
			spares.kept = slices.Delete(spares.kept, i, i+1)
			s.expiry.Stop()
			return s
		}
	}
	return nil
}

func (s *spare) close() {
	if s != nil {
		s.giveUp()
		_ = s.await() // a failure changes nothing now
		Close(s.conn)
	}
}

func (s *spare) await() error {
	if s.ready == nil {
		return nil
	}
	return s.ready.Wait()
}

func (s *spare) isReady() bool {
	if s.ready == nil {
		return true
	}
	select {
	case <-s.ready.Done():
		return true
	default:
		return false
	}
}

// reuse returns a spare session, or nil.
func (e Endpoint) reuse(ctx context.Context) *pgx.Conn {
	for ctx.Err() == nil {
		s := takeSpare(func(s *spare) bool { return s.address == e.address && s.isReady() })
		if s == nil {
			s = e.takeAnySpare()
		}
		if s == nil {
			break
		}
		stop := context.AfterFunc(ctx, s.giveUp)
		err := s.await()
		if stop(); err == nil && socketOf(s.conn.PgConn()).isQuiet() {
			return s.conn
		}
		s.close()
	}
	return nil
}

// isQuiet reports that the server has sent nothing, as it does when it ends a session. It does not wait.
func (s *socket) isQuiet() bool {
	file, ok := s.Conn.(syscall.Conn)
	if !ok || s.server.inDoubt() {
		return false
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return false
	}
	var peekErr error
	err = raw.Control(func(fd uintptr) {
		_, _, peekErr = syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK|syscall.MSG_DONTWAIT)
	})
	return err == nil && peekErr == syscall.EAGAIN
}

// CloseSpares ends the sessions that are being kept, so that no server logs a lost connection when the process exits.
func CloseSpares() {
	stopWatches(0)
	spares.Lock()
	kept := spares.kept
	spares.kept = nil
	spares.Unlock()
	task.Each(kept, func(_ int, s *spare) error {
		s.close()
		return nil
	})
}
