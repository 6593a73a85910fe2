// Package leasetest gives tests a real etcd on loopback, and certificates for it.
package leasetest

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"waybill/internal/localpg"
	"waybill/internal/pgtest"
)

// Etcd is a cluster of one member that lasts for one test.
type Etcd struct {
	URL string

	t         testing.TB
	address   string
	arguments []string
	process   *exec.Cmd
}

// Start runs etcd. With a certificate, it demands TLS and that certificate from clients.
func Start(t testing.TB, certificate *Certificate) *Etcd {
	t.Helper()
	e := &Etcd{t: t, address: FreeAddress(t)}
	e.URL = "http://" + e.address
	if c := certificate; c != nil {
		e.URL = "https://" + e.address
		e.arguments = []string{"--cert-file", c.CertFile, "--key-file", c.KeyFile, "--trusted-ca-file", c.CertFile, "--client-cert-auth"}
	}
	peer := "http://" + FreeAddress(t)
	e.arguments = append(e.arguments, "--data-dir", filepath.Join(t.TempDir(), "etcd"), "--bcrypt-cost", "4",
		"--heartbeat-interval", "50", "--election-timeout", "250",
		"--listen-client-urls", e.URL, "--advertise-client-urls", e.URL,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer)
	t.Cleanup(e.Kill)
	e.Restart()
	return e
}

// Port is where clients connect.
func (e *Etcd) Port() int { return int(netip.MustParseAddrPort(e.address).Port()) }

// Restart runs a killed server again, with its data.
func (e *Etcd) Restart() {
	e.t.Helper()
	process := exec.Command("etcd", e.arguments...)
	process.Env = append(os.Environ(), "ETCD_UNSUPPORTED_ARCH=arm64")
	if err := process.Start(); err != nil {
		e.t.Fatalf("start etcd (on Debian, install etcd-server): %v", err)
	}
	e.process = process
	pgtest.Eventually(e.t, func() error {
		conn, err := net.Dial("tcp", e.address)
		if err == nil {
			err = conn.Close()
		}
		return err
	})
}

// Kill ends the server at once.
func (e *Etcd) Kill() {
	if e.process != nil {
		pgtest.Must(e.t, e.process.Process.Kill())
		_ = e.process.Wait() // it reports the signal
		e.process = nil
	}
}

// FreeAddress returns a host:port on loopback that nothing listens on.
func FreeAddress(t testing.TB) string {
	port, err := localpg.FreePort()
	pgtest.Must(t, err)
	return fmt.Sprintf("127.0.0.1:%d", port)
}
