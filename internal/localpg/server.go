package localpg

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/task"
)

// Server is a throwaway cluster on loopback. Its superuser is postgres, with no password.
type Server struct {
	Install  Install
	Dir      string // holds the data folder and the log
	Port     int
	Settings []string // name=value, read at each Start; later ones win

	process *os.Process
	exited  chan struct{}
}

var baseSettings = []string{
	"listen_addresses=127.0.0.1", "unix_socket_directories=", "wal_level=logical",
	"max_replication_slots=64", "max_wal_senders=64", "max_prepared_transactions=32", "max_connections=200",
}

// New makes a cluster in a temporary folder and starts it.
func New(ctx context.Context, install Install, settings ...string) (*Server, error) {
	return create(ctx, install, settings, func(s *Server) error {
		return s.Run(ctx, "initdb", "-D", s.Data(), "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
	})
}

// Clone starts a copy of the cluster's files. The server must be stopped.
func (s *Server) Clone(ctx context.Context, settings ...string) (*Server, error) {
	return create(ctx, s.Install, slices.Concat(s.Settings, settings), func(clone *Server) error {
		return clone.Run(ctx, "/bin/cp", "-Rp", s.Data(), clone.Data())
	})
}

// Standby starts a streaming standby of the running server.
func (s *Server) Standby(ctx context.Context, settings ...string) (*Server, error) {
	return create(ctx, s.Install, slices.Concat(s.Settings, settings), func(standby *Server) error {
		return standby.Run(ctx, "pg_basebackup", "-d", s.URL("postgres"), "-D", standby.Data(), "-R", "-c", "fast", "--no-sync")
	})
}

func create(ctx context.Context, install Install, settings []string, fill func(*Server) error) (*Server, error) {
	dir, err := ownedTempDir()
	if err != nil {
		return nil, err
	}
	s := &Server{Install: install, Dir: dir, Settings: settings}
	if err = fill(s); err == nil {
		err = s.startOnFreePort(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, s.Remove())
	}
	return s, nil
}

// startOnFreePort tries again, since another process can take a port after FreePort names it.
func (s *Server) startOnFreePort(ctx context.Context) (err error) {
	for range 3 {
		if s.Port, err = FreePort(); err != nil {
			return err
		}
		if err = s.Start(ctx); err == nil || ctx.Err() != nil {
			break
		}
	}
	return err
}

// FreePort returns a loopback port that nothing listened on a moment ago.
func FreePort() (int, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

// Data is the cluster's data folder.
func (s *Server) Data() string { return filepath.Join(s.Dir, "data") }

// Log is the path of the server's log.
func (s *Server) Log() string { return filepath.Join(s.Dir, "server.log") }

// URL addresses one of the server's databases as its superuser.
func (s *Server) URL(database string) string {
	return fmt.Sprintf("postgres://postgres@127.0.0.1:%d/%s?sslmode=disable", s.Port, url.PathEscape(database))
}

// Start runs a stopped server, and returns once it takes connections.
func (s *Server) Start(ctx context.Context) error {
	log, err := os.OpenFile(s.Log(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	arguments := []string{"-D", s.Data(), "-p", strconv.Itoa(s.Port)}
	for _, setting := range slices.Concat(baseSettings, s.Settings) {
		arguments = append(arguments, "-c", setting)
	}
	cmd := s.Command(context.WithoutCancel(ctx), "postgres", arguments...)
	cmd.Stdout, cmd.Stderr = log, log

	started, exited := make(chan error), make(chan struct{})
	task.Go(func() error {
		// The parent-death signal follows the thread that forked, so keep that thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(exited)
		err := cmd.Start()
		if started <- err; err == nil {
			_ = cmd.Wait() // the log has the reason for any exit
		}
		return err
	})
	if err := <-started; err != nil {
		return err
	}
	s.process, s.exited = cmd.Process, exited
	return s.awaitConnections(ctx)
}

func (s *Server) awaitConnections(ctx context.Context) error {
	for {
		conn, err := pgx.Connect(ctx, s.URL("postgres"))
		pg.Close(conn)
		// A refused login also shows that the server is up.
		if code := pg.Code(err); err == nil || code == "28000" || code == "28P01" {
			return nil
		}
		select {
		case <-s.exited:
			s.process = nil
			log, _ := os.ReadFile(s.Log()) // only to explain the failure
			return fmt.Errorf("PostgreSQL did not start:\n%s", log[max(0, len(log)-2000):])
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

// Stop shuts the server down cleanly.
func (s *Server) Stop() error { return s.signal(syscall.SIGINT) }

// Crash stops the server at once, with no checkpoint.
func (s *Server) Crash() error { return s.signal(syscall.SIGQUIT) }

func (s *Server) signal(signal syscall.Signal) error {
	if s.process == nil {
		return nil
	}
	if err := s.process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	<-s.exited
	s.process = nil
	return nil
}

// Promote makes a standby the primary.
func (s *Server) Promote(ctx context.Context) error {
	return s.Run(ctx, "pg_ctl", "promote", "-w", "-D", s.Data())
}

// Remove stops the server and deletes its files.
func (s *Server) Remove() error { return errors.Join(s.Crash(), os.RemoveAll(s.Dir)) }
