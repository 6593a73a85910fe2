package cold

import (
	"hash/maphash"
	"io"
	"slices"

	"github.com/parquet-go/parquet-go"
)

// These bound memory, whatever the size of a part.
const (
	batchBytes      = 128 << 10
	rowGroupBytes   = 32 << 20
	dictionaryBytes = 256 << 10
	pageBytes       = 128 << 10
)

// The definition levels of a list column, and the parts of an array on the wire.
const (
	emptyList   = 1
	nullElement = 2
	element     = 3

	arrayHeader = 12 // dimensions, has nulls, element type
	listHeader  = 20 // then length and lower bound
	nullLength  = 0xffffffff
)

// tally summarises rows in order, as they are on the wire.
type tally struct {
	rows int64
	sum  uint64
}

var tallySeed = maphash.MakeSeed()

func (t *tally) add(row [][]byte) {
	const multiplier = 0x9e3779b97f4a7c15
	for _, value := range row {
		t.sum *= multiplier
		if value != nil {
			t.sum += maphash.Bytes(tallySeed, value) + uint64(len(value)) + 1
		}
	}
	t.rows++
}

// encoder writes rows of wire values as Parquet.
type encoder struct {
	writer  *parquet.Writer
	columns []columnEncoder
	tally   tally
	unfit   bool // some value did not fit, so the file is useless

	arena      []byte // the batch's wire values, which its Parquet values alias
	groupBytes int
}

type columnEncoder struct {
	form
	index       int
	list, unfit bool
	values      []parquet.Value
}

func newEncoder(out io.Writer, columns []Column, header string) *encoder {
	e := &encoder{writer: parquet.NewWriter(out, schemaOf(columns),
		parquet.Compression(&parquet.Zstd), parquet.KeyValueMetadata(headerKey, header),
		parquet.DictionaryMaxBytes(dictionaryBytes), parquet.PageBufferSize(pageBytes), parquet.DataPageStatistics(false))}
	for i, c := range columns {
		f, _ := c.form()
		e.columns = append(e.columns, columnEncoder{form: f, index: i, list: c.List})
	}
	return e
}

func (e *encoder) add(row [][]byte) error {
	e.tally.add(row)
	for i, wire := range row {
		c := &e.columns[i]
		start := len(e.arena)
		e.arena = append(append(e.arena, wire...), 0) // the extra byte makes nulls count towards a batch
		switch {
		case wire == nil:
			c.values = append(c.values, parquet.NullValue().Level(0, 0, i))
		case c.list:
			c.addList(e.arena[start : start+len(wire)])
		default:
			c.add(e.arena[start:start+len(wire)], 0, 1)
		}
	}
	if len(e.arena) < batchBytes {
		return nil
	}
	return e.flush()
}

func (c *columnEncoder) add(wire []byte, repetition, definition int) {
	value, fits := c.store(wire)
	c.unfit = c.unfit || !fits
	c.values = append(c.values, value.Level(repetition, definition, c.index))
}

// addList takes an array. A Parquet list has one dimension, and no lower bound but 1.
func (c *columnEncoder) addList(wire []byte) {
	dimensions := wireOrder.Uint32(wire)
	if dimensions == 0 {
		c.values = append(c.values, parquet.NullValue().Level(0, emptyList, c.index))
		return
	}
	if dimensions > 1 || wireOrder.Uint32(wire[listHeader-4:]) != 1 {
		c.unfit = true
		return
	}
	for rest, repetition := wire[listHeader:], 0; len(rest) > 0; repetition = 1 {
		length := wireOrder.Uint32(rest)
		if rest = rest[4:]; length == nullLength {
			c.values = append(c.values, parquet.NullValue().Level(repetition, nullElement, c.index))
			continue
		}
		c.add(rest[:length], repetition, element)
		rest = rest[length:]
	}
}

func (e *encoder) flush() error {
	e.unfit = slices.ContainsFunc(e.columns, func(c columnEncoder) bool { return c.unfit })
	for i, writer := range e.writer.ColumnWriters() {
		c := &e.columns[i]
		if !e.unfit && len(c.values) > 0 {
			if _, err := writer.WriteRowValues(c.values); err != nil {
				return err
			}
		}
		c.values = c.values[:0]
	}
	e.groupBytes += len(e.arena)
	e.arena = e.arena[:0]
	if e.groupBytes < rowGroupBytes {
		return nil
	}
	e.groupBytes = 0
	return e.writer.Flush()
}

func (e *encoder) close() error {
	if err := e.flush(); err != nil {
		return err
	}
	if e.unfit {
		return errUnfit
	}
	return e.writer.Close()
}
