package sink

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Headers are a subscription's own, by name. Their values may be secrets.
type Headers map[string]string

// These belong to the transport, or say what Waybill promises about a message.
var (
	reservedHeaders  = []string{"host", "connection", "content-length", "transfer-encoding", "trailer", "upgrade", "expect"}
	reservedPrefixes = []string{"waybill-", "webhook-", "nats-"}
)

// Validate refuses what no request could carry, and the names that Waybill sets itself.
func (h Headers) Validate() error {
	var seen []string
	for _, name := range slices.Sorted(maps.Keys(h)) {
		lower := strings.ToLower(name)
		starts := func(prefix string) bool { return strings.HasPrefix(lower, prefix) }
		switch {
		case !httpguts.ValidHeaderFieldName(name):
			// Not quoted, since a whole "Name: value" may have been written as the name.
			return fmt.Errorf("a header's name may have only letters, digits and dashes; write each as %q", "Name: value")
		case slices.Contains(reservedHeaders, lower) || slices.ContainsFunc(reservedPrefixes, starts):
			return fmt.Errorf("header %s is one that Waybill sets; remove it", name)
		case slices.Contains(seen, lower):
			return fmt.Errorf("header %s is given twice; remove one", name)
		case strings.TrimSpace(h[name]) == "":
			return fmt.Errorf("header %s is empty; give it a value, or remove it", name)
		case !httpguts.ValidHeaderFieldValue(h[name]):
			return fmt.Errorf("the value of header %s has a line break or another control character; remove that", name)
		}
		seen = append(seen, lower)
	}
	return nil
}

// shortestSecret keeps a word such as "Bearer" from counting as one.
const shortestSecret = 7

// redact hides the headers' values in a receiver's reply, which may quote the request.
func (h Headers) redact(reply string) string {
	for _, value := range h {
		for word := range strings.FieldsSeq(value) {
			if len(word) >= shortestSecret {
				reply = strings.ReplaceAll(reply, word, "[hidden]")
			}
		}
	}
	return reply
}
