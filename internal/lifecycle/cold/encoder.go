package cold

import (
	"bytes"
	"cmp"
	"encoding/json"
	"hash/maphash"
	"io"
	"slices"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/compress/zstd"

	"waybill/internal/task"
)

// These bound memory, whatever the size of a part.
const (
	batchBytes      = 256 << 10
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

// The default level takes twice as long, for files that are hardly smaller.
var compression = &zstd.Codec{Level: zstd.SpeedFastest}

// checksum stands for one column's values in order, as they are on the wire.
type checksum uint64

var checksumSeed = maphash.MakeSeed()

func (c *checksum) add(value []byte) {
	const multiplier = 0x9e3779b97f4a7c15
	sum := (*c + 1) * multiplier
	switch {
	case len(value) == 8: // most values, for which a hash would cost more than their encoding
		sum += checksum(wireOrder.Uint64(value)) ^ multiplier
	case value != nil:
		sum += checksum(maphash.Bytes(checksumSeed, value)) + checksum(len(value)) + 1
	}
	*c = sum ^ sum>>29
}

// batch is some rows' wire values, end to end.
type batch struct {
	data  []byte
	spans []span // row by row
}

type span struct{ start, end int } // start is -1 for NULL

func (b *batch) bytes() int { return len(b.data) + len(b.spans) }

// encoder writes rows of wire values as Parquet. It encodes one batch while it gathers the next.
type encoder struct {
	header    Header
	numbers   []splitNumber
	rows      int64
	checksums []checksum

	filling, encoding batch
	worker            task.Group

	// The worker's.
	writer     *parquet.GenericWriter[any] // written by column, so it has no row type
	columns    []columnEncoder
	unfit      bool // some value did not fit, so the file is useless
	groupBytes int
}

type columnEncoder struct {
	form
	index       int
	list, unfit bool
	values      []parquet.Value // they alias the batch
}

func newEncoder(h Header) *encoder {
	h.Version, h.Beyond = formatVersion, nil
	e := &encoder{header: h, numbers: splitNumbers(h.Columns), checksums: make([]checksum, len(h.Columns))}
	for i, c := range h.Columns {
		f, _ := c.form()
		e.columns = append(e.columns, columnEncoder{form: f, index: i, list: c.List})
	}
	return e
}

func (e *encoder) begin(out io.Writer) {
	e.writer = parquet.NewGenericWriter[any](out, schemaOf(e.header.Columns), parquet.Compression(compression),
		parquet.DictionaryMaxBytes(dictionaryBytes), parquet.PageBufferSize(pageBytes), parquet.DataPageStatistics(false))
}

func (e *encoder) add(row [][]byte) error {
	for _, n := range e.numbers {
		if name := e.header.Columns[n.nearest].Name; n.beyond(row) && !slices.Contains(e.header.Beyond, name) {
			e.header.Beyond = append(e.header.Beyond, name)
		}
	}
	b := &e.filling
	for i, wire := range row {
		e.checksums[i].add(wire)
		start := len(b.data)
		if wire == nil {
			start = -1
		}
		b.data = append(b.data, wire...)
		b.spans = append(b.spans, span{start, len(b.data)})
	}
	if e.rows++; b.bytes() < batchBytes {
		return nil
	}
	return e.handOver()
}

func (e *encoder) handOver() error {
	if err := e.worker.Wait(); err != nil {
		return err
	}
	e.filling, e.encoding = batch{e.encoding.data[:0], e.encoding.spans[:0]}, e.filling
	e.worker.Go(func() error { return e.encode(&e.encoding) })
	return nil
}

// close waits for the worker, and must be called even after an error.
func (e *encoder) close() error {
	if err := cmp.Or(e.handOver(), e.worker.Wait()); err != nil {
		return err
	}
	if e.unfit {
		return errUnfit
	}
	header, err := json.Marshal(e.header)
	if err != nil {
		return err
	}
	e.writer.SetKeyValueMetadata(headerKey, string(header))
	return e.writer.Close()
}

func (e *encoder) encode(b *batch) error {
	for i, writer := range e.writer.ColumnWriters() {
		c := &e.columns[i]
		c.convert(b, len(e.columns))
		if e.unfit = e.unfit || c.unfit; !e.unfit && len(c.values) > 0 {
			if _, err := writer.WriteRowValues(c.values); err != nil {
				return err
			}
		}
	}
	if e.groupBytes += b.bytes(); e.unfit || e.groupBytes < rowGroupBytes {
		return nil
	}
	e.groupBytes = 0
	return e.writer.Flush()
}

func (c *columnEncoder) convert(b *batch, columns int) {
	c.values = c.values[:0]
	var last []byte
	for at := c.index; at < len(b.spans); at += columns {
		switch s := b.spans[at]; {
		case s.start < 0:
			last = nil
			c.values = append(c.values, parquet.NullValue().Level(0, 0, c.index))
		case c.list:
			c.addList(b.data[s.start:s.end])
		case last != nil && bytes.Equal(last, b.data[s.start:s.end]): // to copy a value is much cheaper than to make one
			c.values = append(c.values, c.values[len(c.values)-1])
		default:
			last = b.data[s.start:s.end]
			c.add(last, 0, 1)
		}
	}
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
