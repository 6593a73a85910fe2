package pg

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"

	"github.com/jackc/pgx/v5"

	"waybill/internal/task"
)

const (
	binaryCopyHeader  = "PGCOPY\n\xff\r\n\x00" + "\x00\x00\x00\x00" + "\x00\x00\x00\x00"
	binaryCopyTrailer = "\xff\xff"
)

// CopyValues loads a table with the rows that each yields: every column in its
// binary form, and nil for NULL.
func CopyValues(ctx context.Context, conn *pgx.Conn, table Name, each func(yield func(row [][]byte) error) error) error {
	reader, writer := io.Pipe()
	writing := task.Go(func() error {
		err := task.Guard(func() error { return writeValues(writer, each) })
		if err != nil {
			writer.CloseWithError(errors.New("the rows could not be read"))
		}
		return errors.Join(err, writer.Close())
	})
	_, err := conn.PgConn().CopyFrom(ctx, reader, "COPY "+table.SQL()+" FROM STDIN (FORMAT binary)")
	reader.CloseWithError(err)
	if writeErr := writing.Wait(); writeErr != nil {
		return writeErr
	}
	return err
}

func writeValues(out io.Writer, each func(func([][]byte) error) error) error {
	buffer := bufio.NewWriterSize(out, 64<<10)
	if _, err := buffer.WriteString(binaryCopyHeader); err != nil {
		return err
	}
	err := each(func(row [][]byte) error {
		encoded := binary.BigEndian.AppendUint16(buffer.AvailableBuffer(), uint16(len(row)))
		for _, value := range row {
			length := len(value)
			if value == nil {
				length = -1
			}
			encoded = append(binary.BigEndian.AppendUint32(encoded, uint32(length)), value...)
		}
		_, err := buffer.Write(encoded)
		return err
	})
	if err != nil {
		return err
	}
	if _, err := buffer.WriteString(binaryCopyTrailer); err != nil {
		return err
	}
	return buffer.Flush()
}

var copyEscapes = [256]byte{'\\': '\\', '\n': 'n', '\r': 'r', '\t': 't'}

// AppendCopyText appends a value as COPY's text format has it.
func AppendCopyText(out, value []byte) []byte {
	for _, c := range value {
		if escape := copyEscapes[c]; escape != 0 {
			out = append(out, '\\', escape)
		} else {
			out = append(out, c)
		}
	}
	return out
}
