package sink

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"hash"
	"strings"
	"sync"
)

// signer makes Standard Webhooks signatures. It keeps its HMACs, since setting one up costs more than using it.
type signer struct{ macs sync.Pool }

// newSigner returns nil for no secret.
func newSigner(secret string) (*signer, error) {
	if secret == "" {
		return nil, nil
	}
	encoded, prefixed := strings.CutPrefix(secret, "whsec_")
	key, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil || len(key) == 0 {
		if prefixed {
			return nil, errors.New("the secret is not base64 after whsec_; make one with: echo whsec_$(openssl rand -base64 32)")
		}
		key = []byte(secret)
	}
	return &signer{macs: sync.Pool{New: func() any { return hmac.New(sha256.New, key) }}}, nil
}

func (s *signer) sign(id, timestamp string, payload []byte) string {
	mac := s.macs.Get().(hash.Hash)
	defer s.macs.Put(mac)
	mac.Reset()
	mac.Write([]byte(id + "." + timestamp + "."))
	mac.Write(payload)
	return "v1," + base64.StdEncoding.EncodeToString(mac.Sum(nil))
}
