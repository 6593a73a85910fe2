package apply

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Render returns a row's values as text, by column name. NULL is nil, and
// Unchanged values are left out. q is a connection to the target, which converts
// binary values. Outside a transaction, a value that it cannot read, such as an
// enum label that it lacks, is returned as it came: as text if it is that, or else in hex.
func Render(ctx context.Context, q pg.Querier, t *Table, row change.Tuple) (map[string]*string, error) {
	var conn *pgconn.PgConn
	switch q := q.(type) {
	case *pgx.Conn:
		conn = q.PgConn()
	case interface{ Conn() *pgx.Conn }:
		conn = q.Conn().PgConn()
	default:
		return nil, fmt.Errorf("render a row of %s: %T is neither a connection nor a transaction", t.Name(), q)
	}
	f := fields{columns: t.columns, values: row.Values(nil)}
	if len(row) > 0 && len(f.values) != len(f.columns) {
		return nil, t.mismatch(fmt.Sprintf("a row does not have the %d columns that the source described", len(t.columns)))
	}
	if err := toTextOrRaw(ctx, conn, f); err != nil {
		return nil, fmt.Errorf("render a row of %s: %w", t.Name(), err)
	}
	rendered := make(map[string]*string, len(f.values))
	for i, v := range f.values {
		switch v.Kind {
		case change.Null:
			rendered[f.columns[i].Name] = nil
		case change.Text, change.Binary:
			rendered[f.columns[i].Name] = new(string(v.Data))
		case change.Unchanged:
		}
	}
	return rendered, nil
}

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
