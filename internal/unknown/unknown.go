// Package unknown writes the JSON of a status of which some parts could not be read.
//
// Invariant: a figure that was not read is null, since a zero would pass for good news.
package unknown

import (
	"encoding/json"
	"fmt"
)

// Marshal encodes a struct, with null for the named members.
func Marshal[T any](value T, names ...string) ([]byte, error) {
	whole, err := json.Marshal(value)
	if err != nil || len(names) == 0 {
		return whole, err
	}
	var members map[string]json.RawMessage
	if err := json.Unmarshal(whole, &members); err != nil {
		return nil, err
	}
	for _, name := range names {
		if members[name] == nil {
			return nil, fmt.Errorf("%T has no member %s", value, name)
		}
		members[name] = nil
	}
	return json.Marshal(members)
}
