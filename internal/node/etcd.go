package node

import (
	"crypto/tls"
	"crypto/x509"
	"os"

	"waybill/internal/config"
	"waybill/internal/lease"
	"waybill/internal/pg"
)

func clusterOf(e *config.Etcd) (lease.Cluster, error) {
	cluster := lease.Cluster{Endpoints: e.Endpoints, Prefix: e.Prefix, Username: e.Username, Password: string(e.Password)}
	if e.CAFile == "" && e.CertFile == "" {
		return cluster, nil
	}
	cluster.TLS = &tls.Config{MinVersion: tls.VersionTLS12}
	if e.CAFile != "" {
		data, err := os.ReadFile(e.CAFile)
		cluster.TLS.RootCAs = x509.NewCertPool()
		if err != nil || !cluster.TLS.RootCAs.AppendCertsFromPEM(data) {
			return cluster, &pg.UserError{What: "cannot read a certificate from " + e.CAFile, Next: "set tls_ca under etcd to a PEM file", Err: err}
		}
	}
	if e.CertFile != "" {
		pair, err := tls.LoadX509KeyPair(e.CertFile, e.KeyFile)
		if err != nil {
			return cluster, &pg.UserError{What: "cannot load the client certificate for etcd", Next: "check tls_cert and tls_key under etcd", Err: err}
		}
		cluster.TLS.Certificates = []tls.Certificate{pair}
	}
	return cluster, nil
}
