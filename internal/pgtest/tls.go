package pgtest

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"waybill/internal/localpg"
)

// EnableTLS restarts a server with a self-signed certificate for 127.0.0.1, and returns the certificate's path.
func EnableTLS(ctx context.Context, server *localpg.Server) (string, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "127.0.0.1"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IsCA: true, BasicConstraintsValid: true,
	}
	certificate, errCertificate := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	secret, errSecret := x509.MarshalPKCS8PrivateKey(key)
	if err := errors.Join(errCertificate, errSecret,
		writePEM(server, "server.crt", "CERTIFICATE", certificate), writePEM(server, "server.key", "PRIVATE KEY", secret),
		server.Stop()); err != nil {
		return "", err
	}
	server.Settings = append(server.Settings[:len(server.Settings):len(server.Settings)], "ssl=on")
	return filepath.Join(server.Data(), "server.crt"), server.Start(ctx)
}

func writePEM(server *localpg.Server, name, kind string, der []byte) error {
	path := filepath.Join(server.Data(), name)
	if err := os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600); err != nil {
		return err
	}
	folder, err := os.Stat(server.Data())
	if err != nil {
		return err
	}
	return os.Chown(path, int(folder.Sys().(*syscall.Stat_t).Uid), -1)
}
