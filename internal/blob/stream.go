package blob

import (
	"bufio"
	"context"
	"errors"
	"io"
)

const streamBytes = 256 << 10

// Stream stores under key whatever write produces. If write fails, nothing is stored.
func Stream(ctx context.Context, store Store, key string, write func(io.Writer) error) error {
	reader, writer := io.Pipe()
	stored := make(chan error, 1)
	go func() {
		err := store.Put(ctx, key, reader, -1)
		reader.CloseWithError(err)
		stored <- err
	}()
	buffer := bufio.NewWriterSize(writer, streamBytes)
	err := write(buffer)
	if err == nil {
		err = buffer.Flush()
	}
	if err != nil {
		// Not err itself: a store would take an io.ErrUnexpectedEOF for the object's end.
		writer.CloseWithError(errors.New("the writer failed"))
		<-stored
		return err
	}
	return errors.Join(writer.Close(), <-stored)
}
