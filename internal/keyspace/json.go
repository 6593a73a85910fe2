package keyspace

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
)

// ParseJSON reads a key that is written as a JSON array, such as [100, "a"].
func ParseJSON(text string) ([]Value, error) {
	var elements []json.RawMessage
	if err := json.Unmarshal([]byte(text), &elements); err != nil || elements == nil {
		return nil, fmt.Errorf("%.80q is not a JSON array", text)
	}
	values := make([]Value, len(elements))
	for i, element := range elements {
		switch element[0] {
		case 'n':
		case '[', '{':
			return nil, fmt.Errorf("%.80s is not a number, string, boolean or null", element)
		case '"':
			var s string
			if err := json.Unmarshal(element, &s); err != nil {
				return nil, err
			}
			values[i] = TextValue(s)
		default:
			values[i] = Value{Text, element}
		}
	}
	return values, nil
}

func quoteJSON(text string) string {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(text) // a string always encodes
	return string(bytes.TrimSpace(out.Bytes()))
}

// Parse reads a bound as a user gives it: a JSON array, or what Format wrote.
func (k Key) Parse(text string) (Position, error) {
	if text == "min" {
		return "", nil
	}
	if digits, isHash := strings.CutPrefix(text, "0x"); isHash && k.Hashed {
		hash, err := strconv.ParseUint(digits, 16, 64)
		if err != nil {
			return "", fmt.Errorf("%.80q is not a 64-bit hash", text)
		}
		return HashPosition(hash), nil
	}
	values, err := ParseJSON(text)
	if err != nil {
		return "", err
	}
	return k.Bound(values)
}
