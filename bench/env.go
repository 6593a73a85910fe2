package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"waybill/internal/localpg"
	"waybill/internal/pgtest"
	"waybill/test/proxy"
)

// Commits are durable, as in production. Vacuums and checkpoints happen between runs, not by chance within them.
var serverSettings = []string{
	"shared_buffers=1GB", "maintenance_work_mem=256MB", "autovacuum=off", "max_wal_size=16GB", "checkpoint_timeout=1h",
	"max_locks_per_transaction=256", "wal_retrieve_retry_interval=20ms",
}

// env is what workloads share: the flags, the binary and two servers.
type env struct {
	binary   string
	runs     int
	scale    float64
	delay    time.Duration
	beside   string
	fsync    bool
	tls      bool
	profiles string

	install        localpg.Install
	source, target *server
	dir            string // Waybill's working directory; removed at the end

	workload string
	summary  []string
	serial   int // numbers databases and profiles
	cleanups []func() error

	bank *db   // see pgbench
	pair *pair // see standingPair
}

// server is a cluster, and the route by which contenders reach it.
type server struct {
	*localpg.Server
	proxy *proxy.Proxy // nil without -delay
	tls   bool
}

func (e *env) open(ctx context.Context) (err error) {
	installs := localpg.Find(ctx, "initdb")
	if len(installs) == 0 {
		return errors.New("PostgreSQL's server programs are not installed; make bench installs them")
	}
	e.install = installs[len(installs)-1]
	if e.dir, err = os.MkdirTemp("", "waybill-bench-"); err != nil {
		return err
	}
	e.atEnd(func() error { return os.RemoveAll(e.dir) })
	if err := e.findBinary(ctx); err != nil {
		return err
	}
	if e.source, err = e.newServer(ctx); err != nil {
		return err
	}
	e.target, err = e.newServer(ctx)
	return err
}

func (e *env) findBinary(ctx context.Context) (err error) {
	if e.binary != "" {
		e.binary, err = filepath.Abs(e.binary)
		return err
	}
	e.binary = filepath.Join(e.dir, "waybill")
	_, err = output(exec.CommandContext(ctx, "go", "build", "-o", e.binary, "waybill/cmd/waybill"))
	return err
}

// newServer starts one more cluster, which lasts until the end.
func (e *env) newServer(ctx context.Context, settings ...string) (*server, error) {
	settings = append(settings, fmt.Sprint("fsync=", e.fsync))
	local, err := localpg.New(ctx, e.install, slices.Concat(serverSettings, settings)...)
	if err != nil {
		return nil, err
	}
	e.atEnd(local.Remove)
	s := &server{Server: local, tls: e.tls}
	if e.tls {
		if _, err := pgtest.EnableTLS(ctx, local); err != nil {
			return nil, err
		}
	}
	if e.delay > 0 {
		if s.proxy, err = proxy.New(local.Port); err != nil {
			return nil, err
		}
		s.proxy.SetRoundTrip(e.delay)
		e.atEnd(func() error { s.proxy.Close(); return nil })
	}
	return s, nil
}

// goal chooses between the goals for loopback and for a distance.
func (e *env) goal(near, far float64) float64 {
	if e.delay > 0 {
		return far
	}
	return near
}

// scaled is a size under -scale.
func (e *env) scaled(n int) int { return max(1, int(float64(n)*e.scale)) }

func (e *env) atEnd(cleanup func() error) { e.cleanups = append(e.cleanups, cleanup) }

func (e *env) close() (err error) {
	for _, cleanup := range slices.Backward(e.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}

func (e *env) describe() string {
	text := fmt.Sprintf("PostgreSQL %d, %d cores, scale %g, medians of %d", e.install.Major, runtime.NumCPU(), e.scale, e.runs)
	if e.delay > 0 {
		text += fmt.Sprintf(", %s round trips, beside %s", e.delay, e.beside)
	}
	if !e.fsync {
		text += ", fsync off"
	}
	if e.tls {
		text += ", TLS"
	}
	return text
}
