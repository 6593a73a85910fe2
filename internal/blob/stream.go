package blob

import (
	"bufio"
	"context"
	"errors"
	"io"

	"waybill/internal/task"
)

const streamBytes = 256 << 10

// Stream stores under key whatever write produces. If write fails, nothing is stored.
func Stream(ctx context.Context, store Store, key string, write func(io.Writer) error) error {
	reader, writer := io.Pipe()
	storing := task.Go(func() error {
		err := task.Guard(func() error { return store.Put(ctx, key, reader, -1) })
		reader.CloseWithError(err)
		return err
	})
	buffer := bufio.NewWriterSize(writer, streamBytes)
	err := task.Guard(func() error { return write(buffer) })
	if err == nil {
		err = buffer.Flush()
	}
	if err != nil {
		// Not err itself: a store would take an io.ErrUnexpectedEOF for the object's end.
		writer.CloseWithError(errors.New("the writer failed"))
		<-storing.Done()
		return err
	}
	return errors.Join(writer.Close(), storing.Wait())
}
