package cold

import (
	"encoding/binary"
	"math"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/parquet-go/parquet-go"
)

// form is how values of one kind pass between PostgreSQL's binary format and Parquet.
type form struct {
	wireType      string
	oid, arrayOID uint32 // 0 for forms that choose picks by name
	node          parquet.Node

	// store reports false for a value that Parquet's type cannot hold. Its result may alias wire.
	store func(wire []byte) (parquet.Value, bool)
	// load appends the value as it was on the wire.
	load func(wire []byte, v parquet.Value) []byte
}

// The forms that travel as text.
const (
	textForm    = "text"
	rawTextForm = "raw_text" // text that is not UTF-8, from a SQL_ASCII database
	jsonForm    = "json"
	decimalForm = "decimal"
)

// PostgreSQL counts from 2000, and Parquet from 1970.
const (
	epochDays   = 10957
	epochMicros = epochDays * 86400 * 1_000_000
)

var wireOrder = binary.BigEndian

func delta(node parquet.Node) parquet.Node { return parquet.Encoded(node, &parquet.DeltaBinaryPacked) }

func dictionary(node parquet.Node) parquet.Node { return parquet.Encoded(node, &parquet.RLEDictionary) }

func plain(node parquet.Node) parquet.Node { return parquet.Encoded(node, &parquet.Plain) }

// The names are part of the file format.
var forms = map[string]form{
	"bool":   {"bool", pgtype.BoolOID, pgtype.BoolArrayOID, parquet.Leaf(parquet.BooleanType), storeBool, loadBool},
	"int2":   {"int2", pgtype.Int2OID, pgtype.Int2ArrayOID, delta(parquet.Int(16)), storeInt2, loadInt2},
	"int4":   {"int4", pgtype.Int4OID, pgtype.Int4ArrayOID, delta(parquet.Int(32)), storeInt4, loadInt4},
	"int8":   {"int8", pgtype.Int8OID, pgtype.Int8ArrayOID, delta(parquet.Int(64)), storeInt8, loadInt8},
	"float4": {"float4", pgtype.Float4OID, pgtype.Float4ArrayOID, parquet.Leaf(parquet.FloatType), storeFloat4, loadFloat4},
	"float8": {"float8", pgtype.Float8OID, pgtype.Float8ArrayOID, parquet.Leaf(parquet.DoubleType), storeFloat8, loadFloat8},
	"bytea":  {"bytea", pgtype.ByteaOID, pgtype.ByteaArrayOID, plain(parquet.Leaf(parquet.ByteArrayType)), storeBytes, loadBytes},
	"uuid":   {"uuid", pgtype.UUIDOID, pgtype.UUIDArrayOID, parquet.UUID(), storeUUID, loadBytes},
	"date":   {"date", pgtype.DateOID, pgtype.DateArrayOID, delta(parquet.Date()), storeDate, loadDate},
	"time": {
		"time", pgtype.TimeOID, pgtype.TimeArrayOID,
		delta(parquet.TimeAdjusted(parquet.Microsecond, false)), storeInt8, loadInt8,
	},
	"timestamp": {
		"timestamp", pgtype.TimestampOID, pgtype.TimestampArrayOID,
		delta(parquet.TimestampAdjusted(parquet.Microsecond, false)), storeTimestamp, loadTimestamp,
	},
	"timestamptz": {
		"timestamptz", pgtype.TimestamptzOID, pgtype.TimestamptzArrayOID,
		delta(parquet.TimestampAdjusted(parquet.Microsecond, true)), storeTimestamp, loadTimestamp,
	},
	textForm:    {"text", pgtype.TextOID, pgtype.TextArrayOID, dictionary(parquet.String()), storeText, loadBytes},
	jsonForm:    {"text", 0, 0, dictionary(parquet.JSON()), storeText, loadBytes},
	rawTextForm: {"text", 0, 0, plain(parquet.Leaf(parquet.ByteArrayType)), storeBytes, loadBytes},
}

func storeBool(wire []byte) (parquet.Value, bool) { return parquet.BooleanValue(wire[0] != 0), true }

func loadBool(wire []byte, v parquet.Value) []byte {
	if v.Boolean() {
		return append(wire, 1)
	}
	return append(wire, 0)
}

func storeInt2(wire []byte) (parquet.Value, bool) {
	return parquet.Int32Value(int32(int16(wireOrder.Uint16(wire)))), true
}

func loadInt2(wire []byte, v parquet.Value) []byte {
	return wireOrder.AppendUint16(wire, uint16(v.Int32()))
}

func storeInt4(wire []byte) (parquet.Value, bool) {
	return parquet.Int32Value(int32(wireOrder.Uint32(wire))), true
}

func loadInt4(wire []byte, v parquet.Value) []byte {
	return wireOrder.AppendUint32(wire, uint32(v.Int32()))
}

func storeInt8(wire []byte) (parquet.Value, bool) {
	return parquet.Int64Value(int64(wireOrder.Uint64(wire))), true
}

func loadInt8(wire []byte, v parquet.Value) []byte {
	return wireOrder.AppendUint64(wire, uint64(v.Int64()))
}

func storeFloat4(wire []byte) (parquet.Value, bool) {
	return parquet.FloatValue(math.Float32frombits(wireOrder.Uint32(wire))), true
}

func loadFloat4(wire []byte, v parquet.Value) []byte {
	return wireOrder.AppendUint32(wire, math.Float32bits(v.Float()))
}

func storeFloat8(wire []byte) (parquet.Value, bool) {
	return parquet.DoubleValue(math.Float64frombits(wireOrder.Uint64(wire))), true
}

func loadFloat8(wire []byte, v parquet.Value) []byte {
	return wireOrder.AppendUint64(wire, math.Float64bits(v.Double()))
}

func storeBytes(wire []byte) (parquet.Value, bool) { return parquet.ByteArrayValue(wire), true }

func storeText(wire []byte) (parquet.Value, bool) {
	return parquet.ByteArrayValue(wire), utf8.Valid(wire)
}

func storeUUID(wire []byte) (parquet.Value, bool) { return parquet.FixedLenByteArrayValue(wire), true }

func loadBytes(wire []byte, v parquet.Value) []byte { return append(wire, v.ByteArray()...) }

// The infinities are stored as plus and minus the largest integer, which is how DuckDB reads them.

func storeDate(wire []byte) (parquet.Value, bool) {
	switch days := int32(wireOrder.Uint32(wire)); days {
	case math.MaxInt32:
		return parquet.Int32Value(math.MaxInt32), true
	case math.MinInt32:
		return parquet.Int32Value(-math.MaxInt32), true
	default:
		return parquet.Int32Value(days + epochDays), true
	}
}

func loadDate(wire []byte, v parquet.Value) []byte {
	days := v.Int32()
	switch days {
	case math.MaxInt32:
	case -math.MaxInt32:
		days = math.MinInt32
	default:
		days -= epochDays
	}
	return wireOrder.AppendUint32(wire, uint32(days))
}

func storeTimestamp(wire []byte) (parquet.Value, bool) {
	switch micros := int64(wireOrder.Uint64(wire)); micros {
	case math.MaxInt64:
		return parquet.Int64Value(math.MaxInt64), true
	case math.MinInt64:
		return parquet.Int64Value(-math.MaxInt64), true
	default:
		return parquet.Int64Value(micros + epochMicros), micros < math.MaxInt64-epochMicros
	}
}

func loadTimestamp(wire []byte, v parquet.Value) []byte {
	micros := v.Int64()
	switch micros {
	case math.MaxInt64:
	case -math.MaxInt64:
		micros = math.MinInt64
	default:
		micros -= epochMicros
	}
	return wireOrder.AppendUint64(wire, uint64(micros))
}
