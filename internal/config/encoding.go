package config

import (
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// decode reads UTF-8, or what a byte-order mark announces. Bytes that are neither become U+FFFD.
func decode(data []byte) (string, error) {
	text, _, err := transform.String(unicode.BOMOverride(unicode.UTF8.NewDecoder()), string(data))
	return text, err
}
