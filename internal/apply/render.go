package apply

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"strings"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// describeKey writes an edit's key as PostgreSQL would: (a, b)=(1, 2).
func describeKey(ctx context.Context, conn *pgconn.PgConn, t *Table, e edit) (string, error) {
	row := e.old
	if e.op == change.Insert {
		row = e.new
	}
	key := t.fields(row, t.match)
	if err := toTextOrRaw(ctx, conn, key); err != nil {
		return "", err
	}
	names := make([]string, len(key.columns))
	for i, column := range key.columns {
		names[i] = column.Name
	}
	return "(" + strings.Join(names, ", ") + ")=(" + strings.Join(key.strings(), ", ") + ")", nil
}

// fields is some of a row's values, with their columns.
type fields struct {
	columns []*pg.Column
	values  []change.Value
}

func (t *Table) fields(row change.Tuple, positions []int) fields {
	var f fields
	values := row.Values(nil)
	for _, at := range positions {
		f.columns, f.values = append(f.columns, t.columns[at]), append(f.values, values[at])
	}
	return f
}

func (f fields) strings() []string {
	texts := make([]string, len(f.values))
	for i, v := range f.values {
		texts[i] = string(v.Data)
	}
	return texts
}

// toText replaces binary values with their text, in at most one round trip.
func toText(ctx context.Context, conn *pgconn.PgConn, rows ...fields) error {
	var batch pgconn.Batch
	var converted []*change.Value
	for _, f := range rows {
		for i, v := range f.values {
			if v.Kind == change.Binary {
				batch.ExecParams("SELECT $1::"+f.columns[i].BaseType, [][]byte{append([]byte{}, v.Data...)}, nil, []int16{formatCode(v.Kind)}, nil)
				converted = append(converted, &f.values[i])
			}
		}
	}
	if converted == nil {
		return nil
	}
	results, err := conn.ExecBatch(ctx, &batch).ReadAll()
	if err != nil {
		return err
	}
	for i, result := range results {
		*converted[i] = change.Value{Kind: change.Text, Data: result.Rows[0][0]}
	}
	return nil
}

// toTextOrRaw is toText for a row that the target may have rejected for its very values.
func toTextOrRaw(ctx context.Context, conn *pgconn.PgConn, f fields) error {
	err := toText(ctx, conn, f)
	if failure, ok := errors.AsType[*pgconn.PgError](err); !ok || !refusal(failure) || conn.TxStatus() != idle {
		return err
	}
	if len(f.values) == 1 {
		if data := f.values[0].Data; !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
			f.values[0].Data = hex.AppendEncode([]byte(`\x`), data)
		}
		return nil
	}
	for i := range f.values {
		if err := toTextOrRaw(ctx, conn, fields{f.columns[i : i+1], f.values[i : i+1]}); err != nil {
			return err
		}
	}
	return nil
}
