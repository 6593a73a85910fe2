package lease_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"waybill/internal/certs"
	"waybill/internal/lease"
	"waybill/internal/lease/leasetest"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var jobs = []string{"a", "b", "c", "d"}

type node struct {
	share atomic.Pointer[lease.Share]
	stop  func()
}

func start(t *testing.T, cluster lease.Cluster, name string) *node {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	n := &node{stop: func() { cancel(); running.Wait() }}
	n.share.Store(&lease.Share{})
	running.Go(func() {
		err := lease.Run(ctx, cluster, name, jobs, func(share lease.Share) { n.share.Store(&share) })
		if ctx.Err() == nil {
			t.Errorf("node %s ended: %v", name, err)
		}
	})
	t.Cleanup(n.stop)
	return n
}

// awaitShared waits until the nodes know of each other, and split the jobs evenly.
func awaitShared(t *testing.T, nodes ...*node) {
	t.Helper()
	pgtest.Eventually(t, func() error {
		var all []string
		for _, n := range nodes {
			share := n.share.Load()
			if len(share.Nodes) != len(nodes) || len(share.Jobs) != len(jobs)/len(nodes) {
				return fmt.Errorf("a node has %+v", share)
			}
			all = append(all, share.Jobs...)
		}
		if slices.Sort(all); !slices.Equal(all, jobs) {
			return fmt.Errorf("together they have %v", all)
		}
		return nil
	})
}

func TestNodesShareJobsThroughAnOutage(t *testing.T) {
	t.Parallel()
	server := leasetest.Start(t, nil)
	cluster := lease.Cluster{Endpoints: []string{server.URL}, Prefix: "/waybill"}
	first := start(t, cluster, "first")
	awaitShared(t, first)
	second := start(t, cluster, "second")
	awaitShared(t, first, second)

	server.Kill()
	late := start(t, cluster, "late")
	for _, n := range []*node{first, second, late} {
		pgtest.Eventually(t, func() error {
			if share := n.share.Load(); len(share.Jobs) != len(jobs) || len(share.Nodes) > 0 {
				return fmt.Errorf("without etcd a node has %+v", share)
			}
			return nil
		})
	}
	second.stop() // it cannot give up its lease, which has to run out

	server.Restart()
	awaitShared(t, first, late)
	late.stop()
	awaitShared(t, first)
}

func TestTLSAndAuthentication(t *testing.T) {
	t.Parallel()
	certificate := leasetest.NewCertificate(t)
	server := leasetest.Start(t, certificate)
	admin, err := etcd.New(etcd.Config{Endpoints: []string{server.URL}, TLS: certificate.Client, Logger: zap.NewNop()})
	pgtest.Must(t, err)
	defer admin.Close()
	ctx := t.Context()
	must := func(_ any, err error) { t.Helper(); pgtest.Must(t, err) }
	for _, name := range []string{"root", "waybill"} {
		must(admin.UserAdd(ctx, name, "hunter2"))
		must(admin.RoleAdd(ctx, name))
		must(admin.UserGrantRole(ctx, name, name))
	}
	must(admin.RoleGrantPermission(ctx, "waybill", "/waybill/", etcd.GetPrefixRangeEnd("/waybill/"), etcd.PermissionType(etcd.PermReadWrite)))
	must(admin.AuthEnable(ctx))

	good := lease.Cluster{Endpoints: []string{server.URL}, Prefix: "/waybill", Username: "waybill", Password: "hunter2",
		TLS: certs.Files{CA: certificate.CertFile, Cert: certificate.CertFile, Key: certificate.KeyFile}}
	awaitShared(t, start(t, good, "first"), start(t, good, "second"))

	wrongPassword, wrongPrefix, nobody := good, good, good
	wrongPassword.Password, wrongPrefix.Prefix, nobody.Username, nobody.Password = "hunter22", "/other", "", ""
	for _, cluster := range []lease.Cluster{wrongPassword, wrongPrefix, nobody} {
		ctx, cancel := context.WithTimeout(ctx, pgtest.Patience)
		err := lease.Run(ctx, cluster, "refused", jobs, func(lease.Share) { cancel() })
		cancel()
		if text := err.Error(); !strings.Contains(text, "etcd refused this node") || strings.Contains(text, "hunter2") {
			t.Errorf("user %q under %s: %v", cluster.Username, cluster.Prefix, err)
		}
	}
}
