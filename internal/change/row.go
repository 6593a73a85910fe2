package change

import (
	"encoding/binary"
	"errors"
)

// Op is what a change does. The values are pgoutput's message types.
type Op byte

// The four operations that a stream carries.
const (
	Insert   Op = 'I'
	Update   Op = 'U'
	Delete   Op = 'D'
	Truncate Op = 'T'
)

// Relation describes a source table as of the changes that point to it. It is
// immutable: a new description is a new Relation, so pointers make cache keys.
type Relation struct {
	OID          OID
	Schema, Name string
	FullIdentity bool // REPLICA IDENTITY FULL: Old holds every column
	Columns      []Column
}

// Column is one column of a Relation, in the order of its tuples.
type Column struct {
	Name    string
	Type    OID // on the source
	TypeMod int32
	Key     bool // part of the replica identity
}

// Index returns the position of the named column, or -1.
func (r *Relation) Index(column string) int {
	for i := range r.Columns {
		if r.Columns[i].Name == column {
			return i
		}
	}
	return -1
}

// Change is one row changed, or one table truncated.
//
// Old is set for a Delete, and for an Update under full identity or one whose
// key changed or is stored out of line. Unless the identity is full, its other
// columns are Null.
type Change struct {
	Op       Op
	Crosses  bool // it stands for an update that took the row into or out of a link's filter
	Anew     bool // the source has just described the table again, alike: its columns may be others of the same names
	Relation *Relation
	Old, New Tuple
}

// Size estimates the memory that the change holds.
func (c Change) Size() int { return 64 + len(c.Old) + len(c.New) }

// Kind says how a Value is encoded. The values are pgoutput's tags.
type Kind byte

// One tuple can mix all four kinds.
const (
	Null      Kind = 'n'
	Unchanged Kind = 'u' // a TOAST value that the update left alone and did not send
	Text      Kind = 't'
	Binary    Kind = 'b'
)

// Value is one column of a Tuple. Data points into the tuple.
type Value struct {
	Kind Kind
	Data []byte
}

// Tuple is a row in pgoutput's TupleData layout. It is immutable, and valid if
// it came from CutTuple or NewTuple.
type Tuple []byte

// ErrMalformed reports bytes that are not a tuple.
var ErrMalformed = errors.New("malformed tuple")

// CutTuple checks the tuple at the start of data, and returns it and the rest.
func CutTuple(data []byte) (Tuple, []byte, error) {
	if len(data) < 2 {
		return nil, nil, ErrMalformed
	}
	at := 2
	for range binary.BigEndian.Uint16(data) {
		if at >= len(data) {
			return nil, nil, ErrMalformed
		}
		kind := Kind(data[at])
		at++
		switch kind {
		case Null, Unchanged:
		case Text, Binary:
			if len(data)-at < 4 {
				return nil, nil, ErrMalformed
			}
			size := int(binary.BigEndian.Uint32(data[at:]))
			if at += 4; size > len(data)-at {
				return nil, nil, ErrMalformed
			}
			at += size
		default:
			return nil, nil, ErrMalformed
		}
	}
	return data[:at:at], data[at:], nil
}

// NewTuple encodes values.
func NewTuple(values ...Value) Tuple {
	tuple := binary.BigEndian.AppendUint16(nil, uint16(len(values)))
	for _, v := range values {
		tuple = append(tuple, byte(v.Kind))
		if v.Kind == Text || v.Kind == Binary {
			tuple = binary.BigEndian.AppendUint32(tuple, uint32(len(v.Data)))
			tuple = append(tuple, v.Data...)
		}
	}
	return tuple
}

// Len is the number of columns.
func (t Tuple) Len() int { return int(binary.BigEndian.Uint16(t)) }

// Values decodes the tuple into buffer's storage.
func (t Tuple) Values(buffer []Value) []Value {
	values := buffer[:0]
	for at := 2; at < len(t); {
		kind := Kind(t[at])
		at++
		if kind == Null || kind == Unchanged {
			values = append(values, Value{Kind: kind})
			continue
		}
		end := at + 4 + int(binary.BigEndian.Uint32(t[at:]))
		values = append(values, Value{Kind: kind, Data: t[at+4 : end : end]})
		at = end
	}
	return values
}
