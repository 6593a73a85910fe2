package cold

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/blob"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/rows"
)

// Export is the rows for one file.
type Export struct {
	Group   string
	Table   pg.Name
	Segment segment.Window

	// Conn must be in a transaction with one snapshot, as the rows may be read again.
	Conn    *pgx.Conn
	Columns []pg.Column
	Rows    rows.Query

	Progress progress.Task
}

// Written is a file that has given back the values which went into it.
type Written struct {
	Header
	Rows, Bytes int64
	SHA256      string
}

var errUnfit = errors.New("a value does not fit its Parquet type")

const (
	binaryFormat = 1
	progressRows = 8192
)

// Write stores the rows under key, replacing any file there.
func (x Export) Write(ctx context.Context, store blob.Store, key string) (Written, error) {
	columns, err := x.chooseForms(ctx)
	if err != nil {
		return Written{}, err
	}
	header := Header{Group: x.Group, Table: x.Table, From: x.Segment.From.Unix(), To: x.Segment.To.Unix(), Columns: columns}
	for {
		header.Columns = withExact(header.Columns)
		e := newEncoder(header)
		written, err := e.store(ctx, store, key, func() error { return x.feed(ctx, e) })
		if !errors.Is(err, errUnfit) {
			return written, err
		}
		x.Progress.Add(-e.rows)
		for i, c := range e.columns {
			if c.unfit {
				header.Columns[i] = header.Columns[i].widen()
			}
		}
	}
}

func (x Export) chooseForms(ctx context.Context) ([]Column, error) {
	names := make([]string, len(x.Columns))
	for i, c := range x.Columns {
		names[i] = c.Name
	}
	described, err := x.Conn.PgConn().Prepare(ctx, "", "SELECT "+pg.Idents(names)+" FROM "+x.Rows.SQL(), nil)
	if err != nil {
		return nil, err
	}
	columns := make([]Column, len(x.Columns))
	for i, c := range x.Columns {
		columns[i] = choose(c, described.Fields[i])
	}
	return columns, nil
}

func (x Export) feed(ctx context.Context, e *encoder) (err error) {
	query := "SELECT " + selectList(e.header.Columns) + " FROM " + x.Rows.SQL()
	result := x.Conn.PgConn().ExecParams(ctx, query, nil, nil, nil, []int16{binaryFormat})
	for err == nil && result.NextRow() {
		if err = e.add(result.Values()); e.rows%progressRows == 0 {
			x.Progress.Add(progressRows)
		}
	}
	x.Progress.Add(e.rows % progressRows)
	_, readErr := result.Close()
	return cmp.Or(readErr, err)
}

// Rewrite stores under key the rows of some files that have the header's columns, but for those to omit.
// Rows are numbered from 0, through all of the files.
func Rewrite(ctx context.Context, store blob.Store, key string, h Header, sources []string, omit func(int64) bool) (Written, error) {
	e := newEncoder(h)
	var n int64
	copyRows := func(f *File) error {
		if !slices.Equal(f.Columns, h.Columns) {
			return errors.New("the files have different columns")
		}
		return f.each(func(row [][]byte) error {
			if n++; omit(n - 1) {
				return nil
			}
			return e.add(row)
		})
	}
	return e.store(ctx, store, key, func() error {
		for _, source := range sources {
			if err := With(ctx, store, source, copyRows); err != nil {
				return err
			}
		}
		return nil
	})
}

// store writes the rows that feed adds, and reads them back.
func (e *encoder) store(ctx context.Context, store blob.Store, key string, feed func() error) (Written, error) {
	hash := sha256.New()
	err := blob.Stream(ctx, store, key, func(out io.Writer) error {
		e.begin(io.MultiWriter(out, hash))
		err := feed()
		return cmp.Or(err, e.close())
	})
	if err != nil {
		return Written{}, err
	}
	written := Written{Rows: e.rows, SHA256: hex.EncodeToString(hash.Sum(nil))}
	err = With(ctx, store, key, func(f *File) error {
		written.Header, written.Bytes = f.Header, f.file.Size()
		stored, err := f.checksums()
		if err == nil && (f.Rows != e.rows || !slices.Equal(stored, e.checksums)) {
			err = fmt.Errorf("%s did not read back as it was written (%d rows sent, %d read)", key, e.rows, f.Rows)
		}
		return err
	})
	return written, err
}
