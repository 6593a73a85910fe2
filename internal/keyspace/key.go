// Package keyspace gives every key of a placement a position, and describes
// sets of positions. It does no I/O and reads no clock.
//
// Invariant: a position is computed from the whole key, and one encoding serves
// routing, bounds and SQL predicates, so they cannot disagree about a row.
package keyspace

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"unicode/utf8"
)

// Position is a place in a key's order: positions compare as bytes. The empty
// position comes before every key.
type Position string

// MarshalText writes the position in hexadecimal.
func (p Position) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, []byte(p)), nil }

// UnmarshalText reads what MarshalText wrote.
func (p *Position) UnmarshalText(text []byte) error {
	data, err := hex.AppendDecode(nil, text)
	*p = Position(data)
	return err
}

// Key is the columns that place a row. Hashed keys are ordered by PostgreSQL's
// partition hash, and others as an index on Parts with collation "C" would be.
type Key struct {
	Hashed bool   `json:"hashed"`
	Parts  []Part `json:"parts"`
}

// Part is one column of a Key. As in an index, NULL is its greatest value.
type Part struct {
	Column     string `json:"column"`
	Type       Type   `json:"type"`
	Descending bool   `json:"descending,omitempty"`
}

// MaxHashedParts bounds a hashed key, whose SQL triples in size with each part.
const MaxHashedParts = 4

// Format says how a Value is written. The zero Format is NULL.
type Format byte

// A value is absent, or in one of PostgreSQL's two wire formats.
const (
	Null Format = iota
	Text
	Binary
)

// Value is one column of one row.
type Value struct {
	Format Format
	Data   []byte
}

// TextValue is the value that text spells.
func TextValue(text string) Value { return Value{Text, []byte(text)} }

// Each part starts with a tag. A string ends in 0x00 0x01 and escapes its own
// zero bytes, so no encoding is a prefix of another and inverting reverses the order.
const (
	tagValue   = 0x01
	tagNull    = 0x02
	terminator = 0x01
	escaped    = 0xff
	signBit    = 1 << 63
)

// Encoder computes positions without allocating. It is not for concurrent use.
type Encoder struct {
	key               Key
	position, scratch []byte
}

// Encoder returns an encoder for the key.
func (k Key) Encoder() *Encoder { return &Encoder{key: k} }

// Encode returns the position of a whole key, valid until the next call.
func (e *Encoder) Encode(values []Value) ([]byte, error) {
	if len(values) != len(e.key.Parts) {
		return nil, e.key.wrongLength(len(values))
	}
	return e.encode(values)
}

func (e *Encoder) encode(values []Value) ([]byte, error) {
	e.position = e.position[:0]
	var hash uint64
	for i, value := range values {
		part := &e.key.Parts[i]
		d, ok := part.Type.read(value, &e.scratch)
		switch {
		case !ok:
			return nil, fmt.Errorf("column %s: %.80q is not a valid %s", part.Column, value.Data, part.Type)
		case !e.key.Hashed:
			e.position = part.append(e.position, d)
		case !d.null:
			hash = combine(hash, part.Type.hash(d))
		}
	}
	if e.key.Hashed {
		e.position = binary.BigEndian.AppendUint64(e.position, hash)
	}
	return e.position, nil
}

func (p *Part) append(out []byte, d datum) []byte {
	start := len(out)
	switch {
	case d.null:
		out = append(out, tagNull)
	case p.Type.numeric():
		out = binary.BigEndian.AppendUint64(append(out, tagValue), uint64(d.number)^signBit)
	default:
		out = append(out, tagValue)
		for _, b := range d.bytes {
			if out = append(out, b); b == 0 {
				out = append(out, escaped)
			}
		}
		out = append(out, 0, terminator)
	}
	if p.Descending {
		for i := start; i < len(out); i++ {
			out[i] = ^out[i]
		}
	}
	return out
}

// Bound is the position of a key that a user gave. Unless the key is hashed it
// may be cut short, and then stands before every key that starts the same way.
func (k Key) Bound(values []Value) (Position, error) {
	if len(values) > len(k.Parts) || k.Hashed && len(values) != len(k.Parts) {
		return "", k.wrongLength(len(values))
	}
	for i, value := range values {
		if k.Parts[i].Type.textual() && !validText(value.Data) {
			return "", fmt.Errorf("column %s: %q is not text that PostgreSQL can store", k.Parts[i].Column, value.Data)
		}
	}
	position, err := k.Encoder().encode(values)
	if err == nil && k.Hashed {
		return HashPosition(binary.BigEndian.Uint64(position)), nil
	}
	return Position(position), err
}

func validText(data []byte) bool {
	for _, b := range data {
		if b == 0 {
			return false
		}
	}
	return utf8.Valid(data)
}

func (k Key) wrongLength(n int) error {
	return fmt.Errorf("the key is %s, but %d values were given", k, n)
}

var errNotPosition = errors.New("not a position of this key")

// Check reports whether position, which came from storage, can bound the key.
func (k Key) Check(position Position) error {
	if !k.Hashed {
		_, err := k.decode(position)
		return err
	}
	if position != "" && (len(position) != 8 || hashOf(position) == 0) {
		return errNotPosition
	}
	return nil
}

// decode is the inverse of Bound, for a key that is not hashed.
func (k Key) decode(position Position) ([]datum, error) {
	var bound []datum
	for rest := []byte(position); len(rest) > 0; {
		if len(bound) == len(k.Parts) {
			return nil, errNotPosition
		}
		d, size := k.Parts[len(bound)].cut(rest)
		if size == 0 {
			return nil, errNotPosition
		}
		bound, rest = append(bound, d), rest[size:]
	}
	return bound, nil
}

// cut decodes the part at the start of data. Its size is 0 if it is malformed.
func (p *Part) cut(data []byte) (d datum, size int) {
	plain := make([]byte, len(data))
	for i, b := range data {
		if plain[i] = b; p.Descending {
			plain[i] = ^b
		}
	}
	switch {
	case plain[0] == tagNull:
		return datum{null: true}, 1
	case plain[0] != tagValue || p.Type.numeric() && len(plain) < 9:
		return datum{}, 0
	case p.Type.numeric():
		return datum{number: int64(binary.BigEndian.Uint64(plain[1:]) ^ signBit)}, 9
	}
	for i := 1; i+1 < len(plain); i++ {
		d.bytes = append(d.bytes, plain[i])
		if plain[i] != 0 {
			continue
		}
		if i++; plain[i] == terminator {
			d.bytes = d.bytes[:len(d.bytes)-1]
			return d, i + 1
		} else if plain[i] != escaped {
			break
		}
	}
	return datum{}, 0
}

// Columns names the key's parts.
func (k Key) Columns() []string {
	names := make([]string, len(k.Parts))
	for i, part := range k.Parts {
		names[i] = part.Column
	}
	return names
}

// String describes the key, such as range (k1 asc, k2 desc).
func (k Key) String() string {
	text := "range ("
	if k.Hashed {
		text = "hash ("
	}
	for i, part := range k.Parts {
		if i > 0 {
			text += ", "
		}
		switch text += part.Column; {
		case part.Descending:
			text += " desc"
		case !k.Hashed:
			text += " asc"
		}
	}
	return text + ")"
}

// Format shows the start of an interval: min, a hash, or a key as a JSON array.
func (k Key) Format(position Position) string {
	if position == "" {
		return "min"
	}
	bound, err := k.decode(position)
	if k.Hashed || err != nil {
		return fmt.Sprintf("0x%x", string(position))
	}
	text := "["
	for i, d := range bound {
		if i > 0 {
			text += ", "
		}
		switch t := k.Parts[i].Type; {
		case d.null:
			text += "null"
		case t == Integer:
			text += strconv.FormatInt(d.number, 10)
		case t == Boolean:
			text += t.format(d)
		default:
			text += quoteJSON(t.format(d))
		}
	}
	return text + "]"
}

// FormatEnd is Format for the end of an interval.
func (k Key) FormatEnd(position Position) string {
	if position == "" {
		return "max"
	}
	return k.Format(position)
}

// FormatInterval shows an interval, such as min .. [100, 50].
func (k Key) FormatInterval(in Interval) string {
	return k.Format(in.Start) + " .. " + k.FormatEnd(in.End)
}
