package cold

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/parquet-go/parquet-go"

	"waybill/internal/blob"
	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	readBytes     = 256 << 10 // for each column; one request to S3
	cursorBatch   = 512
	columnReaders = 4
	wireBytes     = 128 // a whole cache line or two, so that readers share none
)

// File is an open Parquet file.
type File struct {
	Header
	Rows int64

	file *parquet.File
}

// With opens a file for the length of use.
func With(ctx context.Context, store blob.Store, key string, use func(*File) error) error {
	object, err := store.Open(ctx, key)
	if err != nil {
		return err
	}
	f, err := open(object)
	if err != nil {
		err = fmt.Errorf("cannot read %s: %w", key, err)
	} else {
		err = use(f)
	}
	return errors.Join(err, object.Close())
}

func open(object blob.Object) (*File, error) {
	file, err := parquet.OpenFile(object, object.Size(), parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true),
		parquet.ReadBufferSize(readBytes), parquet.OptimisticRead(true))
	if err != nil {
		return nil, err
	}
	text, _ := file.Lookup(headerKey)
	header, err := parseHeader(text)
	if err == nil && len(header.Columns) != len(file.Schema().Columns()) {
		err = errors.New("its header does not match its columns")
	}
	return &File{Header: header, Rows: file.NumRows(), file: file}, err
}

// Unpack creates a table and fills it with the file's rows, numbered from 0 in column n. It returns, for each
// original column, SQL over that table which casts to the column's type without loss.
func (f *File) Unpack(ctx context.Context, conn *pgx.Conn, table pg.Name) (map[string]string, error) {
	definitions, values := []string{"n int8"}, map[string]string{}
	for i, c := range f.Columns {
		value := fmt.Sprint("c", i)
		definitions = append(definitions, value+" "+c.wireType())
		if c.Trimmed && !c.List {
			value = "trim_scale(" + value + "::numeric)"
		}
		if c.Exact != "" {
			value = fmt.Sprintf("coalesce(c%d, %s::text)", position(f.Columns, c.Exact), value)
		}
		if c.Of == "" {
			values[c.Name] = value
		}
	}
	if _, err := conn.Exec(ctx, "CREATE TABLE "+table.SQL()+" ("+strings.Join(definitions, ", ")+")"); err != nil {
		return nil, err
	}
	return values, pg.CopyValues(ctx, conn, table, func(yield func([][]byte) error) error {
		numbered := [][]byte{make([]byte, 8)}
		var n uint64
		return f.each(func(row [][]byte) error {
			wireOrder.PutUint64(numbered[0], n)
			n++
			numbered = append(numbered[:1], row...)
			return yield(numbered)
		})
	})
}

// Decode reads every value, which checks each page against its own checksum.
func (f *File) Decode() error {
	_, err := f.checksums()
	return err
}

// each passes every row as wire values, which last until the next call.
func (f *File) each(visit func(row [][]byte) error) (err error) {
	cursors, row := make([]*cursor, len(f.Columns)), make([][]byte, len(f.Columns))
	for i := range cursors {
		cursors[i] = f.cursor(i)
		defer func() { err = errors.Join(err, cursors[i].close()) }()
	}
	for range f.Rows {
		for i, c := range cursors {
			if row[i], err = c.next(); err != nil {
				return fmt.Errorf("read column %q: %w", f.Columns[i].Name, err)
			}
		}
		if err := visit(row); err != nil {
			return err
		}
	}
	return nil
}

// checksums decodes every value, a few columns at a time.
func (f *File) checksums() ([]checksum, error) {
	sums := make([]checksum, len(f.Columns))
	var readers task.Group
	readers.SetLimit(columnReaders)
	for i := range sums {
		readers.Go(func() error {
			c := f.cursor(i)
			var sum checksum
			for range f.Rows {
				value, err := c.next()
				if err != nil {
					return errors.Join(fmt.Errorf("read column %q: %w", f.Columns[i].Name, err), c.close())
				}
				sum.add(value)
			}
			sums[i] = sum
			return c.close()
		})
	}
	return sums, readers.Wait()
}

func (f *File) cursor(column int) *cursor {
	form, _ := f.Columns[column].form()
	c := &cursor{form: form, list: f.Columns[column].List, batch: make([]parquet.Value, cursorBatch), wire: make([]byte, 0, wireBytes)}
	for _, group := range f.file.RowGroups() {
		c.chunks = append(c.chunks, group.ColumnChunks()[column])
	}
	return c
}

// cursor reads one column.
type cursor struct {
	form
	list bool

	chunks  []parquet.ColumnChunk // not yet begun
	pages   parquet.Pages
	page    parquet.Page
	values  parquet.ValueReader
	batch   []parquet.Value
	pending []parquet.Value
	wire    []byte // never nil, which would mean NULL
}

func (c *cursor) close() (err error) {
	if parquet.Release(c.page); c.pages != nil {
		err = c.pages.Close()
	}
	c.page, c.pages = nil, nil
	return err
}

func (c *cursor) turnPage() (err error) {
	for {
		if c.pages == nil && len(c.chunks) == 0 {
			return io.EOF
		}
		if c.pages == nil {
			c.pages, c.chunks = c.chunks[0].Pages(), c.chunks[1:]
		}
		parquet.Release(c.page)
		if c.page, err = c.pages.ReadPage(); err == nil {
			c.values = c.page.Values()
		}
		if !errors.Is(err, io.EOF) {
			return err
		}
		if err := c.close(); err != nil {
			return err
		}
	}
}

// fill returns io.EOF if the column has no more values.
func (c *cursor) fill() error {
	for len(c.pending) == 0 {
		if c.values == nil {
			if err := c.turnPage(); err != nil {
				return err
			}
		}
		n, err := c.values.ReadValues(c.batch)
		if c.pending = c.batch[:n]; errors.Is(err, io.EOF) {
			c.values = nil
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (c *cursor) next() ([]byte, error) {
	if len(c.pending) == 0 {
		if err := c.fill(); err != nil {
			return nil, err
		}
	}
	value := &c.pending[0]
	switch {
	case value.DefinitionLevel() == 0:
		c.pending = c.pending[1:]
		return nil, nil
	case c.list:
		return c.nextList()
	}
	c.pending = c.pending[1:]
	c.wire = c.load(c.wire[:0], *value)
	return c.wire, nil
}

func (c *cursor) nextList() ([]byte, error) {
	c.wire = append(c.wire[:0], make([]byte, listHeader)...)
	wireOrder.PutUint32(c.wire[8:], c.oid)
	if c.pending[0].DefinitionLevel() == emptyList {
		c.pending = c.pending[1:]
		return c.wire[:arrayHeader], nil
	}
	var length uint32
	for more := true; more; length++ {
		start := len(c.wire)
		c.wire = wireOrder.AppendUint32(c.wire, nullLength)
		if c.pending[0].DefinitionLevel() == element {
			c.wire = c.load(c.wire, c.pending[0])
			wireOrder.PutUint32(c.wire[start:], uint32(len(c.wire)-start-4))
		} else {
			wireOrder.PutUint32(c.wire[4:], 1) // has nulls
		}
		c.pending = c.pending[1:]
		if err := c.fill(); err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		more = len(c.pending) > 0 && c.pending[0].RepetitionLevel() > 0
	}
	wireOrder.PutUint32(c.wire, 1)
	wireOrder.PutUint32(c.wire[arrayHeader:], length)
	wireOrder.PutUint32(c.wire[arrayHeader+4:], 1)
	return c.wire, nil
}
