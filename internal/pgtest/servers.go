// Package pgtest gives tests real PostgreSQL servers and databases. A missing
// server fails the test.
//
// The source is PostgreSQL 15 if that is installed, and the target the newest
// version found. WAYBILL_TEST_SOURCE and WAYBILL_TEST_TARGET choose others.
package pgtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"waybill/internal/localpg"
	"waybill/internal/pg"
)

var quick = []string{
	"fsync=off", "wal_init_zero=off", "shared_buffers=32MB", "max_wal_size=256MB", "wal_retrieve_retry_interval=100ms",
}

// preferMemory puts the servers' files in shared memory if that has room. Tests mostly create and drop databases.
func preferMemory() {
	var space syscall.Statfs_t
	if err := syscall.Statfs("/dev/shm", &space); err == nil && space.Bavail*uint64(space.Bsize) > 12<<30 {
		localpg.TempRoot = "/dev/shm"
	}
}

var installs = sync.OnceValue(func() []localpg.Install { return localpg.Find(context.Background(), "initdb") })

type sharedKey struct {
	role  string
	major int
}

// shared holds the servers that last until the package's tests end.
var shared = struct {
	sync.Mutex
	servers map[sharedKey]*localpg.Server
}{servers: map[sharedKey]*localpg.Server{}}

// Main runs a package's tests and then removes its shared servers. It fails
// if a goroutine is left. Call it from TestMain.
func Main(m *testing.M) { os.Exit(Run(m)) }

// Run is Main for a TestMain that has more to clean up. It returns the exit status.
func Run(m *testing.M) int {
	preferMemory()
	earlier := goleak.IgnoreCurrent()
	status := m.Run()
	pg.CloseSpares()
	var err error
	for _, server := range shared.servers {
		err = errors.Join(err, server.Remove())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "remove test servers:", err)
		return 1
	}
	if status != 0 {
		return status
	}
	if err := findLeaks(earlier); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

// findLeaks allows for the pools that close themselves after a moment.
func findLeaks(except goleak.Option) error {
	for began := time.Now(); ; {
		if err := goleak.Find(except); err == nil || time.Since(began) > 5*time.Second {
			return err
		}
	}
}

// SourceInstall is the version that sources run.
func SourceInstall(t testing.TB) localpg.Install { return pick(t, "WAYBILL_TEST_SOURCE", 15) }

// TargetInstall is the version that targets run.
func TargetInstall(t testing.TB) localpg.Install { return pick(t, "WAYBILL_TEST_TARGET", 0) }

func pick(t testing.TB, variable string, preferred int) localpg.Install {
	t.Helper()
	found := installs()
	if len(found) == 0 {
		t.Fatal("PostgreSQL's server programs are not installed; run make test, which installs them")
	}
	wanted := os.Getenv(variable)
	for _, install := range found {
		if strconv.Itoa(install.Major) == wanted || wanted == "" && install.Major == preferred {
			return install
		}
	}
	if wanted != "" {
		t.Fatalf("%s asks for PostgreSQL %s, which is not installed", variable, wanted)
	}
	return found[len(found)-1]
}

// Source makes a database on the package's shared source server.
func Source(t testing.TB) *DB { return NewDB(t, Shared(t, "source", SourceInstall(t))) }

// Target makes a database on the package's shared target server.
func Target(t testing.TB) *DB { return NewDB(t, Shared(t, "target", TargetInstall(t))) }

// Shared returns the package's server for a role and version. Tests must not stop it.
func Shared(t testing.TB, role string, install localpg.Install) *localpg.Server {
	t.Helper()
	shared.Lock()
	defer shared.Unlock()
	key := sharedKey{role, install.Major}
	if shared.servers[key] == nil {
		server, err := template(t, install).Clone(context.Background())
		Must(t, err)
		shared.servers[key] = server
	}
	return shared.servers[key]
}

// NewServer starts a server that the test may stop, crash or reconfigure. Servers
// of one version are copies of one cluster, and share its system identifier.
func NewServer(t testing.TB, install localpg.Install, settings ...string) *localpg.Server {
	t.Helper()
	origin := func() *localpg.Server {
		shared.Lock()
		defer shared.Unlock()
		return template(t, install)
	}()
	server, err := origin.Clone(t.Context(), settings...)
	Must(t, err)
	return Own(t, server)
}

// Own removes a server when the test ends.
func Own(t testing.TB, server *localpg.Server) *localpg.Server {
	t.Cleanup(func() { Must(t, server.Remove()) })
	return server
}

// template is a stopped cluster to copy, which is several times quicker than initdb.
func template(t testing.TB, install localpg.Install) *localpg.Server {
	t.Helper()
	key := sharedKey{"", install.Major}
	if shared.servers[key] == nil {
		server, err := localpg.New(context.Background(), install, slices.Clone(quick)...)
		Must(t, err)
		shared.servers[key] = server
		Must(t, server.Stop())
	}
	return shared.servers[key]
}
