package reconcile

import (
	"context"
	"errors"
	"io"
	"slices"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/task"
)

const (
	relayBufferBytes = 256 << 10
	relayBuffers     = 4
	relayReportRows  = 1000
)

// errRelayEnded stops the sending end once the receiving end has failed.
var errRelayEnded = errors.New("the receiving COPY ended")

// relay feeds copyOut, a COPY TO STDOUT on from, into copyIn, a COPY FROM STDIN
// on to, and returns the number of rows written. onRows, if not nil, is told of
// rows as they pass, and may wait. After an error, from may be closed.
func relay(ctx context.Context, from, to *pgconn.PgConn, copyOut, copyIn string, onRows func(rows int) error) (int64, error) {
	p := &pipe{
		full:   make(chan []byte, relayBuffers),
		free:   make(chan []byte, relayBuffers+2),
		ended:  make(chan struct{}),
		onRows: onRows,
	}
	// The first end to fail gives the cause; the other only echoes it.
	sendCtx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	sending := task.Go(func() error {
		defer close(p.full)
		p.err = task.Guard(func() error { // or the reader would take a panic for the end of the rows
			tag, err := from.CopyTo(sendCtx, p, copyOut)
			if err != nil {
				return err
			}
			return p.finish(tag.RowsAffected())
		})
		if p.err != nil {
			fail(p.err)
		}
		return p.err
	})
	tag, err := to.CopyFrom(ctx, p, copyIn)
	if err != nil {
		fail(err)
	}
	close(p.ended)
	sendErr := sending.Wait()
	if err != nil || sendErr != nil {
		return 0, context.Cause(sendCtx)
	}
	return tag.RowsAffected(), nil
}

// pipe hands over whole buffers, which is several times faster than io.Pipe's
// hand-over of each row. One goroutine writes and another reads.
type pipe struct {
	full, free chan []byte
	ended      chan struct{} // closed when the reader stops
	onRows     func(rows int) error

	filling            []byte
	messages, reported int64
	err                error // why the writer stopped; set before full is closed

	draining []byte
	offset   int
}

// Write takes one COPY message, which is one row or the binary format's trailer.
func (p *pipe) Write(message []byte) (int, error) {
	if p.messages++; p.messages-p.reported > relayReportRows {
		if err := p.report(relayReportRows); err != nil {
			return 0, err
		}
	}
	// A huge row passes in pieces, so that the buffers never hold several.
	for piece := range slices.Chunk(message, relayBufferBytes) {
		if p.filling = append(p.filling, piece...); len(p.filling) < relayBufferBytes {
			continue
		}
		if err := p.flush(); err != nil {
			return 0, err
		}
	}
	return len(message), nil
}

func (p *pipe) report(rows int64) error {
	if p.reported += rows; p.onRows == nil || rows == 0 {
		return nil
	}
	return p.onRows(int(rows))
}

func (p *pipe) finish(rows int64) error {
	if err := p.report(rows - p.reported); err != nil {
		return err
	}
	return p.flush()
}

func (p *pipe) flush() error {
	select {
	case p.full <- p.filling:
	case <-p.ended:
		return errRelayEnded
	}
	select {
	case p.filling = <-p.free:
	default:
		p.filling = nil
	}
	return nil
}

func (p *pipe) Read(into []byte) (int, error) {
	for p.offset == len(p.draining) {
		if p.draining != nil {
			p.free <- p.draining[:0]
		}
		var open bool
		p.draining, open = <-p.full
		p.offset = 0
		if !open && p.err != nil {
			return 0, p.err
		}
		if !open {
			return 0, io.EOF
		}
	}
	n := copy(into, p.draining[p.offset:])
	p.offset += n
	return n, nil
}
