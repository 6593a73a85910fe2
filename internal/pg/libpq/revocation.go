package libpq

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"
)

// refuseRevoked checks a verified chain against the revocation lists, if there are any.
func (k keywords) refuseRevoked(chain []*x509.Certificate) error {
	lists, inUse, err := k.revocationLists()
	if err != nil || !inUse {
		return err
	}
	for i := range max(len(chain)-1, 1) { // a certificate that is its own root is its own issuer
		if err := checkUnrevoked(chain[i], chain[min(i+1, len(chain)-1)], lists); err != nil {
			return err
		}
	}
	return nil
}

// revocationLists returns the lists in DER. As in libpq, a file that does not exist is not in use.
func (k keywords) revocationLists() (lists [][]byte, inUse bool, err error) {
	paths := []string{k["sslcrl"]}
	if folder := k["sslcrldir"]; folder != "" {
		hashed, _ := fs.Glob(os.DirFS(folder), "*.r[0-9]*") // the names that openssl rehash gives; the pattern is valid
		for _, name := range hashed {
			paths = append(paths, filepath.Join(folder, name))
		}
		inUse = true
	} else if k["sslcrl"] == "" {
		paths = []string{inHome(".postgresql/root.crl")}
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, false, fmt.Errorf("read the revocation list: %w", err)
		}
		inUse = true
		for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
			lists = append(lists, block.Bytes)
		}
	}
	return lists, inUse, nil
}

//nolint:staticcheck // x509.ParseRevocationList refuses version 1, which openssl ca writes by default
func checkUnrevoked(certificate, issuer *x509.Certificate, lists [][]byte) error {
	current := false
	for _, der := range lists {
		list, err := x509.ParseDERCRL(der)
		if err != nil || issuer.CheckCRLSignature(list) != nil {
			continue
		}
		for _, revoked := range list.TBSCertList.RevokedCertificates {
			if revoked.SerialNumber.Cmp(certificate.SerialNumber) == 0 {
				return fmt.Errorf("the certificate of %q is revoked", certificate.Subject)
			}
		}
		current = current || list.TBSCertList.NextUpdate.IsZero() || !list.HasExpired(time.Now())
	}
	if !current {
		return fmt.Errorf("sslcrl and sslcrldir have no current revocation list, in PEM, from %q", issuer.Subject)
	}
	return nil
}
