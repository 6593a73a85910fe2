package apply

import (
	"encoding/binary"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// array gathers one column's values into an array parameter, in their own encoding.
type array struct {
	column int
	kind   change.Kind
	data   []byte
}

// start begins an array of count values, reusing the storage of the last.
func (a *array) start(t *Table, column int, kind change.Kind, count int) {
	a.column, a.kind, a.data = column, change.Text, a.data[:0]
	if kind != change.Binary {
		return
	}
	a.kind = change.Binary
	// One dimension, maybe nulls, the element type as the target knows it, the length, the lower bound.
	for _, field := range [...]uint32{1, 1, t.columns[column].BaseOID, uint32(count), 1} {
		a.data = binary.BigEndian.AppendUint32(a.data, field)
	}
}

func (a *array) add(v change.Value) {
	if a.kind == change.Binary {
		a.data = appendSized(a.data, v)
		return
	}
	if v.Kind == change.Null {
		a.data = append(a.data, ",NULL"...)
		return
	}
	a.data = append(a.data, ',', '"')
	for _, c := range v.Data {
		if c == '"' || c == '\\' {
			a.data = append(a.data, '\\')
		}
		a.data = append(a.data, c)
	}
	a.data = append(a.data, '"')
}

// finish returns the parameter, which must have at least one value.
func (a *array) finish() change.Value {
	if a.kind == change.Text {
		a.data[0] = '{'
		a.data = append(a.data, '}')
	}
	return change.Value{Kind: a.kind, Data: a.data}
}

// copyFormat returns the encoding that all the written columns share, or 0: a
// COPY cannot mix them, nor go without columns.
func (t *Table) copyFormat(kinds []change.Kind) change.Kind {
	var seen change.Kind
	for _, at := range t.written {
		if seen == 0 {
			seen = kinds[at]
		} else if kinds[at] != 0 && kinds[at] != seen {
			return 0
		}
	}
	return seen
}

func (t *Table) copySQL(format change.Kind) string {
	names := make([]string, len(t.written))
	for i, at := range t.written {
		names[i] = t.columns[at].Name
	}
	sql := "COPY " + t.Name().SQL() + " (" + pg.Idents(names) + ") FROM STDIN"
	if format == change.Binary {
		sql += " (FORMAT binary)"
	}
	return sql
}

// copyRows follows the execution of copySQL, without waiting to be asked for data.
func (w *wire) copyRows(t *Table, format change.Kind, rows []change.Tuple) {
	var values []change.Value
	at := w.begin('d')
	if format == change.Binary {
		w.out = append(w.out, "PGCOPY\n\xff\r\n\x00\x00\x00\x00\x00\x00\x00\x00\x00"...)
	}
	for _, row := range rows {
		if len(w.out) >= flushBytes {
			w.end(at)
			w.flush()
			at = w.begin('d')
		}
		values = row.Values(values)
		if format == change.Binary {
			w.out = appendBinaryRow(w.out, values, t.written)
		} else {
			w.out = appendTextRow(w.out, values, t.written)
		}
	}
	if format == change.Binary {
		w.int16(-1)
	}
	w.end(at)
	w.end(w.begin('c'))
	w.flush()
}

func appendBinaryRow(out []byte, values []change.Value, columns []int) []byte {
	out = binary.BigEndian.AppendUint16(out, uint16(len(columns)))
	for _, at := range columns {
		out = appendSized(out, values[at])
	}
	return out
}

func appendTextRow(out []byte, values []change.Value, columns []int) []byte {
	for _, at := range columns {
		if values[at].Kind == change.Null {
			out = append(out, `\N`...)
		}
		out = append(pg.AppendCopyText(out, values[at].Data), '\t')
	}
	out[len(out)-1] = '\n'
	return out
}
