package capture

import (
	"bytes"
	"encoding/binary"
	"errors"
	"time"

	"waybill/internal/change"
)

// pglogrepl parses these messages too, but allocates for every column. Here a
// row is checked once and then stays the bytes that the server sent.

var errTruncated = errors.New("malformed pgoutput message")

// postgresEpoch is 2000-01-01, in Unix microseconds.
const postgresEpoch = 946_684_800_000_000

// fields reads one message. After the first short read it yields zeros, and err is set.
type fields struct {
	rest []byte
	err  error
}

func (f *fields) take(n int) []byte {
	if len(f.rest) < n {
		f.rest, f.err = nil, errTruncated
		return make([]byte, n)
	}
	taken := f.rest[:n]
	f.rest = f.rest[n:]
	return taken
}

func (f *fields) byte() byte      { return f.take(1)[0] }
func (f *fields) uint16() uint16  { return binary.BigEndian.Uint16(f.take(2)) }
func (f *fields) uint32() uint32  { return binary.BigEndian.Uint32(f.take(4)) }
func (f *fields) lsn() change.LSN { return change.LSN(binary.BigEndian.Uint64(f.take(8))) }

func (f *fields) time() time.Time {
	return time.UnixMicro(int64(binary.BigEndian.Uint64(f.take(8))) + postgresEpoch)
}

func (f *fields) string() string {
	text, rest, found := bytes.Cut(f.rest, []byte{0})
	if f.rest = rest; !found {
		f.err = errTruncated
	}
	return string(text)
}

func (f *fields) tuple(columns int) change.Tuple {
	tuple, rest, err := change.CutTuple(f.rest)
	if f.rest = rest; err != nil || tuple.Len() != columns {
		f.err = errTruncated
	}
	return tuple
}

func (f *fields) relation() *change.Relation {
	rel := &change.Relation{OID: f.uint32(), Schema: f.string(), Name: f.string(), FullIdentity: f.byte() == 'f'}
	for n := f.uint16(); n > 0 && f.err == nil; n-- {
		key := f.byte()&1 != 0
		rel.Columns = append(rel.Columns, change.Column{Key: key, Name: f.string(), Type: f.uint32(), TypeMod: int32(f.uint32())})
	}
	return rel
}

// row reads what follows the relation in an insert, an update or a delete.
func (f *fields) row(op change.Op, rel *change.Relation) change.Change {
	c := change.Change{Op: op, Relation: rel}
	tag := f.byte()
	if op != change.Insert && (tag == 'K' || tag == 'O') {
		if c.Old = f.tuple(len(rel.Columns)); op == change.Delete {
			return c
		}
		tag = f.byte()
	}
	if tag != 'N' || op == change.Delete {
		f.err = errTruncated
	}
	c.New = f.tuple(len(rel.Columns))
	return c
}
