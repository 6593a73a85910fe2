package node

import (
	"fmt"

	"waybill/internal/config"
	"waybill/internal/lease"
)

func clusterOf(e *config.Etcd) (lease.Cluster, error) {
	if _, err := e.TLS.Load(); err != nil {
		return lease.Cluster{}, fmt.Errorf("etcd: %w", err)
	}
	return lease.Cluster{
		Endpoints: e.Endpoints, Prefix: e.Prefix, Username: e.Username, Password: string(e.Password), TLS: e.TLS,
	}, nil
}
