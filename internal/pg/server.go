package pg

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

const (
	// closedKept is more sessions than a process has open on one server.
	closedKept = 1024

	// doubtLasts covers the time in which a job closes its other connections, after one has failed.
	doubtLasts = time.Minute
)

// server is what this process remembers of whatever listens at one place.
type server struct {
	network, location string

	silent   atomic.Bool               // the last attempt to connect timed out
	silenced atomic.Pointer[time.Time] // when a connection was last given up

	// A session whose Close was lost on the way keeps its locks, its snapshot and its slot. Nothing tells which
	// those are. So after trouble on one connection, the next ones end all that were closed and still exist.
	mu         sync.Mutex
	tokens     []int32 // of the sessions that were closed last
	troubled   bool    // since the last time that they were ended
	doubtUntil time.Time
}

var servers sync.Map // by location

func serverAt(network, location string) *server {
	known, _ := servers.LoadOrStore(location, &server{network: network, location: location})
	return known.(*server)
}

func (s *server) silencedSince(then time.Time) bool {
	silenced := s.silenced.Load()
	return silenced != nil && silenced.After(then)
}

func (s *server) closed(tokens ...int32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tokens = append(s.tokens[max(0, len(s.tokens)-closedKept):], tokens...)
}

// doubt notes that the server may not have heard of a Close.
func (s *server) doubt() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.troubled = true
}

// inDoubt reports trouble that the next new session has yet to look into.
func (s *server) inDoubt() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.troubled
}

// endOrphans ends the sessions that this process has closed, if there is a doubt that the server heard.
func (s *server) endOrphans(ctx context.Context, conn *pgconn.PgConn) {
	tokens := s.takeDoubtful()
	if len(tokens) == 0 {
		return
	}
	if err := conn.Exec(ctx, endSessionsSQL(tokens)).Close(); err != nil {
		slog.Debug("could not end sessions that were given up", "server", s.location, "cause", err)
		s.closed(tokens...) // for the next connection
	}
}

func (s *server) takeDoubtful() (tokens []int32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.troubled {
		s.troubled, s.doubtUntil = false, time.Now().Add(doubtLasts)
	}
	if time.Now().Before(s.doubtUntil) {
		tokens, s.tokens = s.tokens, nil
	}
	return tokens
}

// endSessionsSQL ends those of this process's sessions that have one of the tokens, in any database.
func endSessionsSQL(tokens []int32) string {
	list := strings.ReplaceAll(strings.Trim(fmt.Sprint(tokens), "[]"), " ", ",")
	return fmt.Sprintf(`SET LOCAL ROLE NONE; SET LOCAL search_path = pg_catalog, pg_temp;
		WITH held AS MATERIALIZED (SELECT pid, classid, objid FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2)
		SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = session_user
		  AND pid IN (SELECT pid FROM held WHERE classid = %d AND objid = %d)
		  AND pid IN (SELECT pid FROM held WHERE classid = %d AND objid = ANY ('{%s}'))`,
		LockProcess, processKey, LockSession, list)
}
