package cold

import (
	"cmp"
	"context"
	"encoding/json"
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

var errUnfit = errors.New("a value does not fit its Parquet type")

const (
	binaryFormat = 1
	progressRows = 8192
)

// Write stores the rows under key, replacing any file there, and returns their
// number once the stored file has given the same values back.
func (x Export) Write(ctx context.Context, store blob.Store, key string) (int64, error) {
	columns, err := x.chooseForms(ctx)
	if err != nil {
		return 0, err
	}
	var sent *encoder
	for err = errUnfit; errors.Is(err, errUnfit); {
		err = blob.Stream(ctx, store, key, func(out io.Writer) (err error) {
			sent, err = x.encode(ctx, out, columns)
			return err
		})
	}
	if err != nil {
		return 0, err
	}
	return sent.rows, With(ctx, store, key, func(f *File) error {
		stored, err := f.checksums()
		if err == nil && (f.Rows != sent.rows || !slices.Equal(stored, sent.checksums)) {
			err = fmt.Errorf("%s did not read back as it was written (%d rows sent, %d read)", key, sent.rows, f.Rows)
		}
		return err
	})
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

// encode widens, in place, each column that had a value which did not fit.
func (x Export) encode(ctx context.Context, out io.Writer, columns []Column) (*encoder, error) {
	header, err := json.Marshal(Header{
		Version: formatVersion, Group: x.Group, Table: x.Table,
		From: x.Segment.From.Unix(), To: x.Segment.To.Unix(), Columns: columns,
	})
	if err != nil {
		return nil, err
	}
	e := newEncoder(out, columns, string(header))
	result := x.Conn.PgConn().ExecParams(ctx, "SELECT "+selectList(columns)+" FROM "+x.Rows.SQL(), nil, nil, nil, []int16{binaryFormat})
	for err == nil && result.NextRow() {
		if err = e.add(result.Values()); e.rows%progressRows == 0 {
			x.Progress.Add(progressRows)
		}
	}
	x.Progress.Add(e.rows % progressRows)
	_, readErr := result.Close()
	err = cmp.Or(readErr, err, e.close())
	for i, c := range e.columns {
		if c.unfit {
			columns[i] = columns[i].widen()
		}
	}
	if errors.Is(err, errUnfit) {
		x.Progress.Add(-e.rows)
	}
	return e, err
}
