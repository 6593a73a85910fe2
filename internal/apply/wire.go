package apply

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	// inlineBytes fits any socket's buffer, so writing it cannot wait on the server.
	inlineBytes = 8 << 10
	flushBytes  = 64 << 10
	// keptBytes is the largest buffer that outlives its exchange.
	keptBytes = 4 << 20

	cancelPatience = 2 * time.Second
)

// wire sends a pipeline of extended-protocol messages, ended by one Sync. It
// stands in for pgconn.Pipeline, which cannot carry a COPY and so would cost a
// round trip for every table.
//
// After an error the server skips to the Sync, so nothing later takes effect.
type wire struct {
	conn   *pgconn.PgConn
	socket io.Writer
	out    []byte

	// A long pipeline's replies are read while it is still being sent. If they
	// were not, both sides could block on full socket buffers.
	reading  *task.Task  // nil if no reader was started
	doomed   atomic.Bool // the server is skipping, so there is no use in sending
	writeErr error
	replies  replies
}

// replies is what the server made of a pipeline.
type replies struct {
	completed int             // statements that succeeded; the next one failed, if any did
	rows      []reply         // the rows of one column that they returned
	failure   *pgconn.PgError // the connection is still good
	lost      error           // it is not
}

type reply struct {
	statement int
	value     string
}

// exchange sends what build appends, and waits for all the replies. If ctx ends
// first, the running statement is cancelled and the connection is closed.
func (w *wire) exchange(ctx context.Context, build func()) (replies, error) {
	if ctx.Err() != nil {
		return replies{}, context.Cause(ctx)
	}
	if w.conn.IsClosed() {
		return replies{}, pgconn.ErrConnClosed
	}
	abandoned := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(abandoned)
		w.abandon(ctx)
	})
	w.out, w.reading, w.writeErr, w.replies = w.out[:0], nil, nil, replies{}
	w.doomed.Store(false)

	build()
	w.finish()

	if !stop() {
		<-abandoned
		if w.replies.lost != nil || w.replies.failure != nil {
			return w.replies, context.Cause(ctx)
		}
	}
	return w.replies, w.replies.lost
}

// abandon cancels first, or a statement that waits for a lock would keep its own.
func (w *wire) abandon(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cancelPatience)
	defer cancel()
	_ = w.conn.CancelRequest(ctx) // closing ends the transaction either way
	w.hangUp()
}

// hangUp wakes whichever of the reader and the writer is blocked.
func (w *wire) hangUp() {
	_ = w.conn.Conn().Close() // it may be closed already
}

func (w *wire) finish() {
	if w.doomed.Load() {
		w.out = w.out[:0]
	}
	w.end(w.begin('S'))
	if w.reading == nil && len(w.out) <= inlineBytes {
		w.write()
		_ = w.read()
	} else {
		w.startReading()
		w.write()
		<-w.reading.Done()
	}
	if w.writeErr != nil && pg.Code(w.replies.lost) == "" {
		w.replies.lost = lostError(w.writeErr)
	}
	if cap(w.out) > keptBytes {
		w.out = nil
	}
}

// flush sends what has gathered, if it is much. It is called between messages.
func (w *wire) flush() {
	if len(w.out) < flushBytes {
		return
	}
	w.startReading()
	if !w.doomed.Load() {
		w.write()
	}
	w.out = w.out[:0]
}

func (w *wire) write() {
	if w.writeErr != nil {
		return
	}
	if _, w.writeErr = w.socket.Write(w.out); w.writeErr != nil {
		w.hangUp()
	}
}

func (w *wire) startReading() {
	if w.reading != nil {
		return
	}
	w.reading = task.Go(w.read)
}

// read gathers the replies. It leaves its error among them too.
func (w *wire) read() error {
	err := task.Guard(w.readReplies)
	if err != nil {
		w.replies.lost = lostError(err)
		w.doomed.Store(true)
		w.hangUp()
	}
	return err
}

func (w *wire) readReplies() error {
	r := &w.replies
	for {
		message, err := w.conn.ReceiveMessage(context.Background()) // exchange watches the context
		if err != nil {
			return err
		}
		switch m := message.(type) {
		case *pgproto3.CommandComplete, *pgproto3.EmptyQueryResponse:
			r.completed++
		case *pgproto3.DataRow:
			if len(m.Values) == 1 {
				r.rows = append(r.rows, reply{r.completed, string(m.Values[0])})
			}
		case *pgproto3.NoticeResponse:
			if m.Code == pg.ResultCode && m.Detail != "0" {
				r.rows = append(r.rows, reply{r.completed, m.Message})
			}
		case *pgproto3.ErrorResponse:
			r.failure = pgconn.ErrorResponseToPgError(m)
			w.doomed.Store(true)
		case *pgproto3.ReadyForQuery:
			return nil
		}
	}
}

// lostError marks every way of losing the connection alike, whatever TLS or the
// kernel called it.
func lostError(err error) error { return fmt.Errorf("%w: %w", pgconn.ErrConnClosed, err) }

// begin starts a message, and returns what end needs to finish it.
func (w *wire) begin(kind byte) int {
	w.out = append(w.out, kind, 0, 0, 0, 0)
	return len(w.out) - 4
}

func (w *wire) end(at int) { binary.BigEndian.PutUint32(w.out[at:], uint32(len(w.out)-at)) }

func (w *wire) string(s string) { w.out = append(append(w.out, s...), 0) }

func (w *wire) int16(n int) { w.out = binary.BigEndian.AppendUint16(w.out, uint16(n)) }

func (w *wire) parse(name, sql string) {
	at := w.begin('P')
	w.string(name)
	w.string(sql)
	w.int16(0) // the statement's casts give the parameters their types
	w.end(at)
}

func (w *wire) close(name string) {
	at := w.begin('C')
	w.out = append(w.out, 'S')
	w.string(name)
	w.end(at)
}

// execute binds a prepared statement and runs it. Results come as text.
func (w *wire) execute(name string, parameters []change.Value) {
	at := w.begin('B')
	w.string("")
	w.string(name)
	w.int16(len(parameters))
	for i := range parameters {
		w.int16(int(formatCode(parameters[i].Kind)))
	}
	w.int16(len(parameters))
	for _, v := range parameters {
		w.out = appendSized(w.out, v)
	}
	w.int16(0)
	w.end(at)

	at = w.begin('E')
	w.out = append(w.out, 0, 0, 0, 0, 0) // the unnamed portal, and no limit on rows
	w.end(at)
	w.flush()
}

func formatCode(kind change.Kind) int16 {
	if kind == change.Binary {
		return 1
	}
	return 0
}

// appendSized appends a length and the bytes, the form that Bind, binary arrays
// and binary COPY share.
func appendSized(out []byte, v change.Value) []byte {
	if v.Kind == change.Null {
		return append(out, 0xff, 0xff, 0xff, 0xff)
	}
	return append(binary.BigEndian.AppendUint32(out, uint32(len(v.Data))), v.Data...)
}
