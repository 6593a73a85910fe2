// Package certs reads the TLS files of a client: of etcd, NATS or Kafka.
//
// Invariant: nothing is kept, so a renewed file counts from the next call.
package certs

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
)

// Files are paths of PEM files. Each may be empty, but Cert and Key go together.
type Files struct {
	CA        string // the authorities to trust in place of the machine's
	Cert, Key string
}

// Any reports whether there is a file to read.
func (f Files) Any() bool { return f != Files{} }

// Load returns the settings for one connection.
func (f Files) Load() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if f.CA != "" {
		text, err := os.ReadFile(f.CA)
		if err != nil {
			return nil, fmt.Errorf("cannot read a certificate from tls_ca: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(text) {
			return nil, fmt.Errorf("cannot read a certificate from %s; set tls_ca to a PEM file", f.CA)
		}
	}
	if f.Cert != "" {
		pair, err := tls.LoadX509KeyPair(f.Cert, f.Key)
		if err != nil {
			return nil, fmt.Errorf("cannot load the client certificate: %w; check tls_cert and tls_key", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
