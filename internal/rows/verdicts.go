package rows

import (
	"encoding/binary"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"waybill/internal/change"
)

// Only a server can say whether a condition holds for a row. But the condition is immutable, so each answer
// is good for every row with the same operands, and where it only compares an integer with constants, for a whole interval.

// maxVerdictBytes bounds the memory of one relation's answers.
const maxVerdictBytes = 4 << 20

// Verdicts remembers which rows of one relation a rule's condition holds for. It is not for concurrent use.
type Verdicts struct {
	columns []int     // of the relation, for each operand
	bounds  [][]int64 // for each operand, the constants that it is compared with; nil if it is used in any other way

	known    map[string]bool
	bytes    int
	key      []byte
	operands []change.Value
}

// Verdicts prepares to judge rows of rel. It is nil if rel's changes do not carry the operands, before and after.
func (r *Rule) Verdicts(rel *change.Relation) *Verdicts {
	v := &Verdicts{known: map[string]bool{}}
	for _, operand := range r.Reads {
		at := rel.Index(operand.Name)
		if at < 0 || !rel.FullIdentity && !rel.Columns[at].Key {
			return nil
		}
		var bounds []int64
		if slices.Contains(integerTypes, rel.Columns[at].Type) {
			bounds = comparedWith(string(r.Condition), operand.Name)
		}
		v.columns, v.bounds = append(v.columns, at), append(v.bounds, bounds)
	}
	return v
}

var integerTypes = []change.OID{20, 21, 23}

const constant = `\(?'?-?\d+'?\)?(?:::(?:smallint|integer|bigint))?`

var digits = regexp.MustCompile(`-?\d+`)

// comparedWith lists the constants with which a printed condition compares a column, or is nil if it does more with it.
func comparedWith(condition, column string) (bounds []int64) {
	comparison := regexp.MustCompile(`\(` + regexp.QuoteMeta(column) + ` (?:=|<>|<=?|>=?) (` + constant +
		`|(?:ANY|ALL) \(ARRAY\[` + constant + `(?:, ` + constant + `)*\]\))\)`)
	if strings.Contains(comparison.ReplaceAllString(condition, ""), column) {
		return nil
	}
	for _, match := range comparison.FindAllStringSubmatch(condition, -1) {
		for _, text := range digits.FindAllString(match[1], -1) {
			n, err := strconv.ParseInt(text, 10, 64)
			if err != nil {
				return nil
			}
			bounds = append(bounds, n)
		}
	}
	slices.Sort(bounds)
	return bounds
}

// Holds reports whether the condition holds for a row. ask, which gets the operands, is called if no earlier answer applies.
func (v *Verdicts) Holds(row []change.Value, ask func(operands []change.Value) (bool, error)) (bool, error) {
	v.key, v.operands = v.key[:0], v.operands[:0]
	for i, at := range v.columns {
		if at >= len(row) || row[at].Kind == change.Unchanged {
			return false, ErrKeyUnchanged
		}
		v.key, v.operands = appendClass(v.key, row[at], v.bounds[i]), append(v.operands, row[at])
	}
	if holds, known := v.known[string(v.key)]; known {
		return holds, nil
	}
	holds, err := ask(v.operands)
	if err != nil {
		return false, err
	}
	const entryBytes = 48
	if v.bytes += len(v.key) + entryBytes; v.bytes > maxVerdictBytes {
		clear(v.known)
		v.bytes = 0
	}
	v.known[string(v.key)] = holds
	return holds, nil
}

// appendClass appends what is alike in all values that a condition cannot tell apart.
func appendClass(key []byte, value change.Value, bounds []int64) []byte {
	if n, ok := readInteger(value); bounds != nil && ok {
		rank, equal := slices.BinarySearch(bounds, n)
		class := byte('<')
		if equal {
			class = '='
		}
		return binary.AppendUvarint(append(key, class), uint64(rank))
	}
	key = binary.AppendUvarint(append(key, byte(value.Kind)), uint64(len(value.Data)))
	return append(key, value.Data...)
}

func readInteger(value change.Value) (n int64, ok bool) {
	switch size := len(value.Data); {
	case value.Kind == change.Text && size <= 20:
		n, err := strconv.ParseInt(string(value.Data), 10, 64)
		return n, err == nil
	case value.Kind != change.Binary:
	case size == 2:
		return int64(int16(binary.BigEndian.Uint16(value.Data))), true
	case size == 4:
		return int64(int32(binary.BigEndian.Uint32(value.Data))), true
	case size == 8:
		return int64(binary.BigEndian.Uint64(value.Data)), true
	}
	return 0, false
}
