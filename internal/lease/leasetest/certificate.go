package leasetest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"waybill/internal/pgtest"
)

// Certificate is self-signed for 127.0.0.1, and serves as authority, server and client.
type Certificate struct {
	CertFile, KeyFile string
	Client            *tls.Config // trusts it and presents it
}

// NewCertificate writes a certificate and its key to a temporary folder.
func NewCertificate(t testing.TB) *Certificate {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	pgtest.Must(t, err)
	template := &x509.Certificate{
		DNSNames: []string{"localhost"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IsCA: true, BasicConstraintsValid: true,
		KeyUsage:    x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	template.Subject.Organization = []string{"Waybill tests"}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	pgtest.Must(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	pgtest.Must(t, err)

	dir := t.TempDir()
	c := &Certificate{CertFile: filepath.Join(dir, "test.crt"), KeyFile: filepath.Join(dir, "test.key")}
	pgtest.Must(t, os.WriteFile(c.CertFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}), 0o600))
	pgtest.Must(t, os.WriteFile(c.KeyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600))
	pair, err := tls.LoadX509KeyPair(c.CertFile, c.KeyFile)
	pgtest.Must(t, err)
	c.Client = &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{pair}}
	c.Client.RootCAs.AddCert(pair.Leaf)
	return c
}
