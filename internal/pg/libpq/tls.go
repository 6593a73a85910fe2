package libpq

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/youmark/pkcs8"
)

// SSLMode is the sslmode in force.
func (a *Address) SSLMode() string { return a.all.sslMode() }

func (k keywords) sslMode() string {
	if k["sslrootcert"] == "system" {
		return cmp.Or(k["sslmode"], "verify-full")
	}
	return cmp.Or(k["sslmode"], "prefer")
}

func (k keywords) requiresTLS() bool {
	return !slices.Contains([]string{"disable", "allow", "prefer"}, k.sslMode())
}

// tlsVersion is 0 for a value that names none.
func (k keywords) tlsVersion(keyword string) uint16 {
	at := slices.IndexFunc(tlsVersions, func(name string) bool { return strings.EqualFold(name, k[keyword]) })
	if at < 0 {
		return 0
	}
	return tls.VersionTLS10 + uint16(at)
}

func (k keywords) tlsRange() (oldest, newest uint16) {
	return cmp.Or(k.tlsVersion("ssl_min_protocol_version"), tls.VersionTLS12),
		cmp.Or(k.tlsVersion("ssl_max_protocol_version"), tls.VersionTLS13)
}

func (k keywords) checkTLS() error {
	for _, keyword := range []string{"ssl_min_protocol_version", "ssl_max_protocol_version"} {
		if k[keyword] != "" && k.tlsVersion(keyword) == 0 {
			return &SettingError{keyword, "has an unknown value", "write one of " + strings.Join(tlsVersions, ", ")}
		}
	}
	switch oldest, newest := k.tlsRange(); {
	case oldest > newest:
		return &SettingError{"ssl_max_protocol_version", "is below ssl_min_protocol_version", "raise it"}
	case k["sslrootcert"] == "system" && k.sslMode() != "verify-full":
		return &SettingError{"sslmode", "is too weak for sslrootcert=system", "write verify-full"}
	case k["sslnegotiation"] == "direct" && !k.requiresTLS():
		return &SettingError{"sslmode", "is too weak for sslnegotiation=direct", "write require or verify-full"}
	}
	return nil
}

// TLS returns the ways in which to try a host, in order. A nil one is without encryption.
func (a *Address) TLS(host Host) ([]*tls.Config, error) {
	if host.Local() || a.SSLMode() == "disable" {
		return []*tls.Config{nil}, nil
	}
	config, err := a.all.tlsConfig(host)
	switch {
	case err != nil:
		return nil, err
	case a.SSLMode() == "allow":
		return []*tls.Config{nil, config}, nil
	case a.SSLMode() == "prefer":
		return []*tls.Config{config, nil}, nil
	}
	return []*tls.Config{config}, nil
}

func (k keywords) tlsConfig(host Host) (*tls.Config, error) {
	if k.sslMode() == "verify-full" && host.Name == "" {
		return nil, &SettingError{"host", "is missing, and verify-full needs a name to check", "add it beside hostaddr"}
	}
	roots, err := k.roots()
	if err != nil {
		return nil, err
	}
	client, err := k.clientCertificate()
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		InsecureSkipVerify:   true, // VerifyConnection has libpq's rules, which differ from Go's
		VerifyConnection:     func(state tls.ConnectionState) error { return k.verify(host, state.PeerCertificates, roots) },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &client, nil },
	}
	config.MinVersion, config.MaxVersion = k.tlsRange()
	if strings.HasPrefix(cmp.Or(k["sslsni"], "1"), "1") {
		config.ServerName = host.Name
	}
	if k["sslnegotiation"] == "direct" {
		config.NextProtos = []string{"postgresql"}
	}
	if path := k["sslkeylogfile"]; path != "" {
		config.KeyLogWriter = keyLog(path)
	}
	return config, nil
}

// roots is nil if the server's certificate goes unchecked.
func (k keywords) roots() (*x509.CertPool, error) {
	if k["sslrootcert"] == "system" {
		return x509.SystemCertPool()
	}
	const next = "name the file of the server's certificate authority, or write sslrootcert=system for the machine's"
	path := cmp.Or(k["sslrootcert"], inHome(".postgresql/root.crt"))
	// Under require, libpq would overlook a named file that is missing, and trust any server.
	needed := strings.HasPrefix(k.sslMode(), "verify") || k.requiresTLS() && k["sslrootcert"] != ""
	if !needed && !exists(path) {
		return nil, nil
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, &SettingError{"sslrootcert", "cannot be read: " + err.Error(), next}
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(text) {
		return nil, &SettingError{"sslrootcert", "names " + path + ", which has no certificate in PEM", next}
	}
	return roots, nil
}

func (k keywords) verify(host Host, sent []*x509.Certificate, roots *x509.CertPool) error {
	if roots == nil {
		return nil
	}
	options := x509.VerifyOptions{Roots: roots, Intermediates: x509.NewCertPool()}
	for _, certificate := range sent[1:] {
		options.Intermediates.AddCert(certificate)
	}
	chains, err := sent[0].Verify(options)
	if err == nil {
		err = k.refuseRevoked(chains[0])
	}
	if err == nil && k.sslMode() == "verify-full" {
		err = checkName(sent[0], host.Name)
	}
	if err != nil {
		return &CertificateError{err}
	}
	return nil
}

// CertificateError reports a server whose certificate the address does not trust.
type CertificateError struct{ error }

func (e *CertificateError) Error() string {
	return "its certificate is not trusted: " + strings.TrimPrefix(e.error.Error(), "x509: ")
}

// checkName differs from Go's rule in that the common name counts, if there is no alternative name of the host's kind.
func checkName(certificate *x509.Certificate, host string) error {
	ip := net.ParseIP(host)
	names := slices.Clone(certificate.DNSNames)
	if ip == nil && len(names) == 0 || ip != nil && len(certificate.IPAddresses) == 0 {
		names = append(names, certificate.Subject.CommonName)
	}
	label, domain, _ := strings.Cut(host, ".")
	matches := func(name string) bool {
		return strings.EqualFold(name, host) || label != "" && domain != "" && strings.EqualFold(name, "*."+domain)
	}
	if slices.ContainsFunc(names, matches) || slices.ContainsFunc(certificate.IPAddresses, ip.Equal) {
		return nil
	}
	for _, other := range certificate.IPAddresses {
		names = append(names, other.String())
	}
	return fmt.Errorf("it is for %q, not for %q", names, host)
}

// clientCertificate is empty if there is none to send.
func (k keywords) clientCertificate() (tls.Certificate, error) {
	path := cmp.Or(k["sslcert"], inHome(".postgresql/postgresql.crt"))
	if k["sslcertmode"] == "disable" || !exists(path) {
		return tls.Certificate{}, nil
	}
	chain, err := os.ReadFile(path)
	if err != nil {
		return tls.Certificate{}, &SettingError{"sslcert", "cannot be read: " + err.Error(), "check its owner"}
	}
	var certificate tls.Certificate
	keyPath := cmp.Or(k["sslkey"], inHome(".postgresql/postgresql.key"))
	key, err := readKey(keyPath, []byte(k["sslpassword"]))
	if err == nil {
		certificate, err = tls.X509KeyPair(chain, key)
	}
	if err != nil {
		return certificate, &SettingError{"sslkey", "cannot be used: " + err.Error(),
			fmt.Sprintf("make %s the key of %s, with mode 600 and any passphrase in sslpassword", keyPath, path)}
	}
	return certificate, nil
}

// readKey returns a private key in unencrypted PEM.
func readKey(path string, passphrase []byte) ([]byte, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	forbidden := os.FileMode(0o077)
	if info.Sys().(*syscall.Stat_t).Uid == 0 {
		forbidden = 0o037 // root may share a key with a group
	}
	if info.Mode().Perm()&forbidden != 0 {
		return nil, errors.New("other users have access to it")
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	der := text // unless it has a key in PEM
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if strings.HasSuffix(block.Type, "PRIVATE KEY") {
			der, err = decryptKey(block, passphrase)
			break
		}
	}
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), err
}

//nolint:staticcheck // the legacy encryption is weak, but libpq reads it
func decryptKey(block *pem.Block, passphrase []byte) ([]byte, error) {
	switch {
	case x509.IsEncryptedPEMBlock(block):
		return x509.DecryptPEMBlock(block, passphrase)
	case block.Type != "ENCRYPTED PRIVATE KEY":
		return block.Bytes, nil
	case len(passphrase) == 0:
		return nil, errors.New("it needs a passphrase")
	}
	key, _, err := pkcs8.ParsePrivateKey(block.Bytes, passphrase)
	if err != nil {
		return nil, err
	}
	return x509.MarshalPKCS8PrivateKey(key)
}

// keyLog is the path of sslkeylogfile.
type keyLog string

func (path keyLog) Write(line []byte) (int, error) {
	file, err := os.OpenFile(string(path), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return 0, fmt.Errorf("sslkeylogfile: %w", err)
	}
	n, err := file.Write(line)
	return n, errors.Join(err, file.Close())
}
