package reconcile

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgtype"

	"waybill/internal/pg"
)

// firstAssignedOID is where the types end that have one OID in every cluster.
const firstAssignedOID = 10000

const moneyOID = 790

// senders give the exact bytes of types whose own hash is blind to something:
// a numeric's sign and scale, an interval's units, half of a 64-bit value.
var senders = map[uint32]string{
	pgtype.Int8OID: "int8send", pgtype.NumericOID: "numeric_send", pgtype.IntervalOID: "interval_send",
	pgtype.TimestampOID: "timestamp_send", pgtype.TimestamptzOID: "timestamptz_send",
	pgtype.TimeOID: "time_send", pgtype.TimetzOID: "timetz_send", moneyOID: "cash_send",
}

// hasher writes the SQL that hashes values in one database. Equal values hash
// alike in every version, collation and encoding.
type hasher struct {
	transcode bool // stored text is not what a client is sent
}

func hasherFor(serverEncoding string) hasher {
	return hasher{transcode: serverEncoding != "UTF8" && serverEncoding != "SQL_ASCII"}
}

// RowHash is a bigint expression over t's bare column names that tells apart any
// two rows whose stored values differ. The order of the columns does not matter.
func RowHash(t *pg.Table, serverEncoding string) string {
	columns := slices.Clone(t.Columns)
	sortByName(columns)
	return hasherFor(serverEncoding).row(columns)
}

func sortByName(columns []pg.Column) {
	slices.SortFunc(columns, func(a, b pg.Column) int { return strings.Compare(a.Name, b.Name) })
}

// row mixes the record's hash once more. That hash is linear, so a plain sum of
// it would miss a value that two rows have exchanged.
func (h hasher) row(columns []pg.Column) string {
	values := make([]string, len(columns))
	for i, c := range columns {
		values[i] = h.value(c)
	}
	return "hashint4extended(0, hash_record_extended(ROW(" + strings.Join(values, ", ") + "), 0))"
}

// key is row, but spares the commonest keys the cost of building a record.
func (h hasher) key(columns []pg.Column) string {
	if len(columns) != 1 {
		return h.row(columns)
	}
	name := pg.Ident(columns[0].Name)
	var hash string
	switch columns[0].TypeOID {
	case pgtype.Int4OID:
		hash = "hashint4extended(" + name + ", 0)"
	case pgtype.Int8OID: // hashint8extended folds the halves together, so add one of them back
		hash = "hashint4extended((" + name + " >> 32)::int4, hashint8extended(" + name + ", 0))"
	case pgtype.UUIDOID:
		hash = "uuid_hash_extended(" + name + ", 0)"
	default:
		return h.row(columns)
	}
	return "coalesce(" + hash + ", 1)" // a side that has lost its key may hold nulls
}

// value is a column in a form whose hash sees all of it.
func (h hasher) value(c pg.Column) string {
	name := pg.Ident(c.Name)
	if send, ok := senders[c.TypeOID]; ok {
		return send + "(" + name + ")"
	}
	switch c.TypeOID {
	case pgtype.BoolOID, pgtype.Int2OID, pgtype.Int4OID, pgtype.DateOID, pgtype.UUIDOID, pgtype.ByteaOID:
		return name
	case pgtype.Float4OID, pgtype.Float8OID: // NaN has many bit patterns, and text carries only one
		return "float8send(CASE WHEN " + name + " = 'NaN' THEN 'NaN' ELSE " + name + " END)"
	case pgtype.XMLOID: // each trip through xml_out drops a default declaration or a leading newline
		return h.text("ltrim(textin(xml_out(" + name + ")), chr(10))")
	case pgtype.BPCharOID:
		if c.TypeMod < 0 { // with no fixed length, trailing blanks are data
			return h.text("textin(bpcharout(" + name + "))")
		}
		return h.text(name)
	}
	if c.TypeOID != 0 && c.TypeOID < firstAssignedOID {
		return h.text(name + "::text")
	}
	// A record prints through the type's output function; a cast to text might be a lossy one.
	return h.text("ROW(" + name + ")::text")
}

// text relies on bytea and C-collated text hashing alike when their bytes are equal.
func (h hasher) text(expression string) string {
	if h.transcode {
		return "convert_to(" + expression + ", 'UTF8')"
	}
	return expression + ` COLLATE "C"`
}

// Digest stands for a multiset of rows. Unlike XOR, a sum lets no duplicates cancel.
type Digest struct {
	Rows int64
	Sum  uint64 // of the rows' hashes, modulo 2^64
}

// Add makes d the digest of both sets of rows.
func (d *Digest) Add(other Digest) {
	d.Rows += other.Rows
	d.Sum += other.Sum
}

func (d Digest) String() string { return fmt.Sprintf("%d:%016x", d.Rows, d.Sum) }

// DigestOf digests the rows of t that match where, or all of them if that is "".
// It leaves out the rows of tables that inherit from t, but not its partitions'.
func DigestOf(ctx context.Context, q pg.Querier, t *pg.Table, where string) (Digest, error) {
	var encoding string
	if err := q.QueryRow(ctx, "SELECT current_setting('server_encoding')").Scan(&encoding); err != nil {
		return Digest{}, fmt.Errorf("digest %s: %w", t.Name, err)
	}
	from := t.Name.SQL()
	if !t.Partitioned {
		from = "ONLY " + from
	}
	var rows, sum []byte
	sql := fmt.Sprintf("SELECT count(*)::text, sum(%s)::text FROM %s WHERE %s", RowHash(t, encoding), from, condition(where))
	if err := q.QueryRow(ctx, sql).Scan(&rows, &sum); err != nil {
		return Digest{}, fmt.Errorf("digest %s: %w", t.Name, err)
	}
	return parseDigest(rows, sum), nil
}

func condition(where string) string {
	if where == "" {
		return "true"
	}
	return "(" + where + ")"
}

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
