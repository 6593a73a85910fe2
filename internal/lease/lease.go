// Package lease shares out jobs between nodes, through etcd.
//
// Invariant: etcd only says which node should try a job. Each job guards itself
// with a lock and an epoch in its own database, so a wrong or missing answer
// can cost balance and never data.
package lease

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"waybill/internal/certs"
	"waybill/internal/pg"
)

const (
	// timeToLive is how long a silent node keeps its jobs.
	timeToLive = 4 * time.Second

	renewInterval = 500 * time.Millisecond
	roundTimeout  = 3 * time.Second
)

// Cluster says how to reach etcd.
type Cluster struct {
	Endpoints          []string
	Prefix             string
	Username, Password string
	TLS                certs.Files // without any: plain, or the system's roots for https
}

// Share is what a node should run.
type Share struct {
	Jobs []string

	// Nodes names the live nodes. It is empty while etcd is away, and Jobs is
	// then every job: the databases' locks choose, as they do without etcd.
	Nodes []string
}

// Run keeps the node in the cluster, and calls own whenever its share of jobs
// changes. own must not block. Run returns early only if etcd refuses the node
// before it has ever joined.
func Run(ctx context.Context, cluster Cluster, node string, jobs []string, own func(Share)) error {
	s := &session{cluster: cluster, self: member{Version: formatVersion, Node: node, Jobs: jobs}}
	defer s.leave()
	var last *Share
	announce := func(share Share) {
		if last == nil || !slices.Equal(last.Jobs, share.Jobs) || !slices.Equal(last.Nodes, share.Nodes) {
			last = &share
			own(share)
		}
	}
	var failingSince time.Time
	for {
		began := time.Now()
		share, err := s.round(ctx)
		switch {
		case ctx.Err() != nil:
		case err == nil:
			failingSince = time.Time{}
			announce(share)
		case last == nil && refused(err):
			return &pg.UserError{What: "etcd refused this node", Err: err,
				Next: "check username and password under etcd, and that the user may read and write keys that start with " + cluster.Prefix + "/"}
		case failingSince.IsZero():
			failingSince = began
		case time.Since(failingSince) > timeToLive && (last == nil || len(last.Nodes) > 0):
			slog.Warn("cannot use etcd; until it is back, this node stands by for every job",
				"endpoints", cluster.Endpoints, "error", err)
			announce(Share{Jobs: jobs})
		}
		if err := pg.Sleep(ctx, renewInterval); err != nil {
			return err
		}
	}
}

func refused(err error) bool {
	return errors.Is(err, rpctypes.ErrAuthFailed) || errors.Is(err, rpctypes.ErrPermissionDenied) || errors.Is(err, rpctypes.ErrUserEmpty)
}
