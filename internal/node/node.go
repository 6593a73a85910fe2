// Package node runs every job of a file: each link's readers, its groups and
// its topics.
//
// Invariant: a job's failure stays its own. A node chooses only which jobs to
// try; the lock and epoch in a job's database choose who may write.
package node

import (
	"context"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"waybill/internal/config"
	"waybill/internal/lease"
	"waybill/internal/task"
)

// Coordination is how a node learns which jobs to try.
type Coordination string

// The kinds of coordination.
const (
	Locks    Coordination = "locks" // no etcd: it stands by for every job
	Etcd     Coordination = "etcd"
	EtcdAway Coordination = "etcd unreachable"
)

// Status is a node's own state. What its jobs have done is in their databases.
type Status struct {
	Name         string       `json:"name"`
	StartedAt    time.Time    `json:"started_at"`
	Coordination Coordination `json:"coordination"`
	Nodes        []string     `json:"nodes,omitempty"` // the live ones, by etcd
	Jobs         []JobStatus  `json:"jobs"`
}

// Node is one running Waybill.
type Node struct {
	name    string
	started time.Time
	jobs    []*runner
	cluster *lease.Cluster // nil without etcd
	share   atomic.Pointer[lease.Share]
}

// New prepares a node, under the name by which status shows it as an owner.
func New(file *config.File, name string) (*Node, error) {
	n := &Node{name: name, started: time.Now(), jobs: jobsOf(file, name)}
	if len(n.jobs) == 0 {
		return nil, errNoJobs(file)
	}
	if file.Etcd != nil {
		cluster, err := clusterOf(file.Etcd)
		if err != nil {
			return nil, err
		}
		n.cluster = &cluster
	}
	return n, nil
}

// Run runs the node's share of the jobs until ctx ends, or etcd refuses it.
func (n *Node) Run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	var running task.WaitGroup
	defer running.Wait()
	defer stop()

	var ids []string
	for _, j := range n.jobs {
		ids = append(ids, j.id)
		running.Go(func() { j.run(ctx) })
	}
	slog.Info("node started", "node", n.name, "jobs", len(ids))
	if n.cluster == nil {
		n.own(ctx, lease.Share{Jobs: ids})
		<-ctx.Done()
		return context.Cause(ctx)
	}
	return lease.Run(ctx, *n.cluster, n.name, ids, func(share lease.Share) {
		slog.Info("jobs shared out", "here", share.Jobs, "nodes", share.Nodes)
		n.own(ctx, share)
	})
}

func (n *Node) own(ctx context.Context, share lease.Share) {
	n.share.Store(&share)
	for _, j := range n.jobs {
		j.assign(ctx, slices.Contains(share.Jobs, j.id))
	}
}

// Status describes the node. It does no I/O.
func (n *Node) Status() Status {
	status := Status{Name: n.name, StartedAt: n.started.UTC(), Coordination: Locks}
	if n.cluster != nil {
		status.Coordination = Etcd
		if share := n.share.Load(); share != nil {
			if status.Nodes = share.Nodes; len(share.Nodes) == 0 {
				status.Coordination = EtcdAway
			}
		}
	}
	for _, j := range n.jobs {
		status.Jobs = append(status.Jobs, j.currentStatus())
	}
	return status
}
