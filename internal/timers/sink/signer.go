package sink

import (
	"encoding/base64"
	"errors"
	"strings"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
)

// newSigner returns nil for no secret.
func newSigner(secret string) (*standardwebhooks.Webhook, error) {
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
	return standardwebhooks.NewWebhookRaw(key)
}
