package cold

import (
	"math/big"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/parquet-go/parquet-go"
)

const (
	int32Digits  = 9
	int64Digits  = 18
	int128Digits = 38
	int128Bytes  = 16
)

var twoTo128 = new(big.Int).Lsh(big.NewInt(1), 8*int128Bytes)

// decimal is the form of numeric(precision, scale), whose text always has
// scale digits after the point. It reports false if readers have no such type.
func decimal(precision, scale int) (form, bool) {
	if precision < 1 || precision > int128Digits || scale < 0 || scale > precision {
		return form{}, false
	}
	f := form{wireType: "text", oid: pgtype.TextOID}
	f.load = func(wire []byte, v parquet.Value) []byte { return appendWithPoint(wire, unscaled(v), scale) }
	switch {
	case precision <= int32Digits:
		f.node, f.store = delta(parquet.Decimal(scale, precision, parquet.Int32Type)), storeInt32Digits
	case precision <= int64Digits:
		f.node, f.store = delta(parquet.Decimal(scale, precision, parquet.Int64Type)), storeInt64Digits
	default:
		f.node, f.store = parquet.Decimal(scale, precision, parquet.FixedLenByteArrayType(int128Bytes)), storeInt128Digits
	}
	return f, true
}

func unscaled(v parquet.Value) string {
	switch v.Kind() {
	case parquet.Int32:
		return strconv.Itoa(int(v.Int32()))
	case parquet.Int64:
		return strconv.FormatInt(v.Int64(), 10)
	default:
		n := new(big.Int).SetBytes(v.ByteArray())
		if n.BitLen() == 8*int128Bytes {
			n.Sub(n, twoTo128)
		}
		return n.String()
	}
}

// NaN is the one value that fits none of these.

func storeInt32Digits(wire []byte) (parquet.Value, bool) {
	n, err := strconv.ParseInt(withoutPoint(wire), 10, 32)
	return parquet.Int32Value(int32(n)), err == nil
}

func storeInt64Digits(wire []byte) (parquet.Value, bool) {
	n, err := strconv.ParseInt(withoutPoint(wire), 10, 64)
	return parquet.Int64Value(n), err == nil
}

func storeInt128Digits(wire []byte) (parquet.Value, bool) {
	n, ok := new(big.Int).SetString(withoutPoint(wire), 10)
	if !ok || n.BitLen() >= 8*int128Bytes {
		return parquet.Value{}, false
	}
	return parquet.FixedLenByteArrayValue(n.Mod(n, twoTo128).FillBytes(make([]byte, int128Bytes))), true
}

func withoutPoint(text []byte) string { return strings.Replace(string(text), ".", "", 1) }

func appendWithPoint(wire []byte, integer string, scale int) []byte {
	digits, negative := strings.CutPrefix(integer, "-")
	if negative {
		wire = append(wire, '-')
	}
	if scale == 0 {
		return append(wire, digits...)
	}
	digits = strings.Repeat("0", max(0, scale+1-len(digits))) + digits
	point := len(digits) - scale
	return append(append(append(wire, digits[:point]...), '.'), digits[point:]...)
}
