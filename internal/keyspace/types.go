package keyspace

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"strconv"
)

// Type is a family of column types that order and hash alike. Its value is the
// SQL name of the family's widest member.
type Type string

// The types that a key may have. Others are left out because their order or
// hash depends on the database (enums, citext) or hides differences (floats).
const (
	Integer     Type = "int8"
	Boolean     Type = "bool"
	Date        Type = "date"
	Timestamp   Type = "timestamp"
	TimestampTZ Type = "timestamptz"
	String      Type = "text"
	Padded      Type = "bpchar" // char(n), whose trailing blanks do not count
	Bytes       Type = "bytea"
	UUID        Type = "uuid"
)

// AllowedTypes lists, for messages, the column types that TypeOf accepts.
const AllowedTypes = "smallint, integer, bigint, text, varchar, char, uuid, bytea, boolean, date, timestamp and timestamptz"

var typesByOID = map[uint32]Type{
	16: Boolean, 17: Bytes, 20: Integer, 21: Integer, 23: Integer, 25: String, 1042: Padded, 1043: String,
	1082: Date, 1114: Timestamp, 1184: TimestampTZ, 2950: UUID,
}

// TypeOf finds the family of a built-in type.
func TypeOf(oid uint32) (Type, bool) {
	t, ok := typesByOID[oid]
	return t, ok
}

// Known reports whether t is one of the constants above.
func (t Type) Known() bool { return t.numeric() || t.textual() || t == Bytes || t == UUID }

func (t Type) numeric() bool {
	return t == Integer || t == Boolean || t == Date || t == Timestamp || t == TimestampTZ
}

func (t Type) textual() bool { return t == String || t == Padded }

// datum is a value as PostgreSQL holds it: a number, or else bytes.
type datum struct {
	null   bool
	number int64
	bytes  []byte
}

// read decodes a value. The result may point into value or scratch.
func (t Type) read(value Value, scratch *[]byte) (d datum, ok bool) {
	data := value.Data
	switch {
	case value.Format == Null:
		return datum{null: true}, true
	case t.numeric() && value.Format == Binary:
		d.number, ok = t.readBinary(data)
		return d, ok
	case t.numeric():
		d.number, ok = t.readText(data)
		return d, ok
	case t == Padded:
		return datum{bytes: bytes.TrimRight(data, " ")}, true
	case t == String || value.Format == Binary:
		return datum{bytes: data}, t != UUID || len(data) == 16
	case t == UUID:
		*scratch, ok = appendUUID((*scratch)[:0], data)
		return datum{bytes: *scratch}, ok
	}
	digits, isHex := bytes.CutPrefix(data, []byte(`\x`))
	if !isHex {
		return datum{bytes: data}, bytes.IndexByte(data, '\\') < 0
	}
	var err error
	*scratch, err = hex.AppendDecode((*scratch)[:0], digits)
	return datum{bytes: *scratch}, err == nil
}

func (t Type) readBinary(data []byte) (int64, bool) {
	switch len(data) {
	case 1:
		return int64(data[0]), t == Boolean
	case 2:
		return int64(int16(binary.BigEndian.Uint16(data))), t == Integer
	case 4:
		return int64(int32(binary.BigEndian.Uint32(data))), t == Integer || t == Date
	case 8:
		return int64(binary.BigEndian.Uint64(data)), t != Boolean && t != Date
	}
	return 0, false
}

func (t Type) readText(data []byte) (int64, bool) {
	switch t {
	case Integer:
		n, err := strconv.ParseInt(string(data), 10, 64)
		return n, err == nil
	case Boolean:
		if string(data) == "t" || string(data) == "true" {
			return 1, true
		}
		return 0, string(data) == "f" || string(data) == "false"
	default:
		return t.parseTime(data)
	}
}

func appendUUID(out, text []byte) ([]byte, bool) {
	for group := range bytes.SplitSeq(text, []byte("-")) {
		var err error
		if out, err = hex.AppendDecode(out, group); err != nil {
			return out, false
		}
	}
	return out, len(out) == 16
}

// format spells a value so that PostgreSQL reads it back under any settings.
func (t Type) format(d datum) string {
	switch t {
	case Integer:
		return strconv.FormatInt(d.number, 10)
	case Boolean:
		return strconv.FormatBool(d.number != 0)
	case Date, Timestamp, TimestampTZ:
		return t.formatTime(d.number)
	case Bytes:
		return `\x` + hex.EncodeToString(d.bytes)
	case UUID:
		s := hex.EncodeToString(d.bytes)
		if len(s) == 32 {
			s = s[:8] + "-" + s[8:12] + "-" + s[12:16] + "-" + s[16:20] + "-" + s[20:]
		}
		return s
	default:
		return string(d.bytes)
	}
}
