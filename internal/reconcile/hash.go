package reconcile

import (
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/pg"
)

// firstAssignedOID is where the types end that have one OID in every cluster.
const firstAssignedOID = 10000

const moneyOID = 790

// senders give the exact bytes of types whose own hash is blind to something:
// a numeric's sign and scale, an interval's units, half of a timestamp.
var senders = map[uint32]string{
	pgtype.NumericOID: "numeric_send", pgtype.IntervalOID: "interval_send",
	pgtype.TimestampOID: "timestamp_send", pgtype.TimestamptzOID: "timestamptz_send",
	pgtype.TimeOID: "time_send", pgtype.TimetzOID: "timetz_send", moneyOID: "cash_send",
}

// hasher writes the SQL that hashes values in one database. Equal values hash
// alike in every version, collation and encoding.
type hasher struct {
	transcode bool // stored text is not what a client is sent
}

func hasherFor(conn *pgx.Conn) hasher {
	encoding := conn.PgConn().ParameterStatus("server_encoding")
	return hasher{transcode: encoding != "UTF8" && encoding != "SQL_ASCII"}
}

func sortByName(columns []pg.Column) {
	slices.SortFunc(columns, func(a, b pg.Column) int { return strings.Compare(a.Name, b.Name) })
}

// row mixes the columns' hashes once more. They combine linearly, so a plain sum
// could miss a value that two rows have exchanged.
func (h hasher) row(columns []pg.Column) string {
	return "hashint4extended(0, " + h.combined(columns) + ")"
}

// key is row, less the mixing that a single column does not need.
func (h hasher) key(columns []pg.Column) string {
	if len(columns) == 1 {
		return h.combined(columns)
	}
	return h.row(columns)
}

// combined hashes each column with its position as the seed. Bytes go through a
// record, since SQL cannot call their hash function; that costs half as much again.
func (h hasher) combined(columns []pg.Column) string {
	var hashes, bytes []string
	for i, c := range columns {
		if exact := exactBytes(c); exact != "" {
			bytes = append(bytes, exact)
		} else {
			hashes = append(hashes, "coalesce("+h.seeded(c, strconv.Itoa(i+1))+", 0)")
		}
	}
	if bytes != nil || hashes == nil {
		hashes = append(hashes, "hash_record_extended(ROW("+strings.Join(bytes, ", ")+"), 0)")
	}
	return "(" + strings.Join(hashes, " # ") + ")"
}

// exactBytes is a column in a form whose own hash sees all of it, or "" if seeded takes it.
func exactBytes(c pg.Column) string {
	name := pg.Ident(c.Name)
	if send, ok := senders[c.TypeOID]; ok {
		return send + "(" + name + ")"
	}
	switch c.TypeOID {
	case pgtype.DateOID, pgtype.ByteaOID:
		return name
	case pgtype.Float4OID, pgtype.Float8OID: // NaN has many bit patterns, and text carries only one
		return "float8send(CASE WHEN " + name + " = 'NaN' THEN 'NaN' ELSE " + name + " END)"
	}
	return ""
}

// seeded hashes one column. It is null for a null.
func (h hasher) seeded(c pg.Column, seed string) string {
	name := pg.Ident(c.Name)
	switch c.TypeOID {
	case pgtype.BoolOID, pgtype.Int2OID, pgtype.Int4OID:
		return "hashint4extended(" + name + "::int4, " + seed + ")"
	case pgtype.Int8OID: // hashint8extended folds the halves together, so add one of them back
		return "hashint4extended((" + name + " >> 32)::int4, hashint8extended(" + name + ", " + seed + "))"
	case pgtype.UUIDOID:
		return "uuid_hash_extended(" + name + ", " + seed + ")"
	case pgtype.XMLOID: // each trip through xml_out drops a default declaration or a leading newline
		return h.text("hashtextextended", "ltrim(textin(xml_out("+name+")), chr(10))", seed)
	case pgtype.BPCharOID:
		if c.TypeMod < 0 { // with no fixed length, trailing blanks are data
			return h.text("hashtextextended", "textin(bpcharout("+name+"))", seed)
		}
		return h.text("hashbpcharextended", name, seed)
	}
	if c.TypeOID != 0 && c.TypeOID < firstAssignedOID {
		return h.text("hashtextextended", name+"::text", seed)
	}
	// A record prints through the type's output function; a cast to text might be a lossy one.
	return h.text("hashtextextended", "ROW("+name+")::text", seed)
}

// text relies on C-collated text hashing like a record of one bytea with the same bytes.
func (h hasher) text(function, value, seed string) string {
	if h.transcode {
		return "hash_record_extended(ROW(convert_to(" + value + ", 'UTF8')), " + seed + ")"
	}
	return function + "(" + value + ` COLLATE "C", ` + seed + ")"
}

// Digest stands for a multiset of rows. Unlike XOR, a sum lets no duplicates cancel.
type Digest struct {
	Rows int64
	Sum  uint64 // of the rows' hashes, modulo 2^64
}

func (d *Digest) add(other Digest) { d.Rows, d.Sum = d.Rows+other.Rows, d.Sum+other.Sum }

// digest is the select list that parseDigest reads.
func (h hasher) digest(columns []pg.Column) string { return "count(*), sum(" + h.row(columns) + ")" }

func parseDigest(rows, sum []byte) Digest {
	return Digest{Rows: int64(wrapped(rows)), Sum: wrapped(sum)}
}

// wrapped reads an integer that the server printed, modulo 2^64. NULL is 0.
func wrapped(decimal []byte) uint64 {
	if len(decimal) > 0 && decimal[0] == '-' {
		return -wrapped(decimal[1:])
	}
	var n uint64
	for _, digit := range decimal {
		n = n*10 + uint64(digit-'0')
	}
	return n
}

// hashArray is a bigint[] literal.
func hashArray(hashes []int64) string {
	text := []byte("'{")
	for i, hash := range hashes {
		if i > 0 {
			text = append(text, ',')
		}
		text = strconv.AppendInt(text, hash, 10)
	}
	return string(text) + "}'::int8[]"
}
