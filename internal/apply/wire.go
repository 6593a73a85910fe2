package apply

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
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

// wire sends pipelines of extended-protocol messages, each ended by one Sync. It
// stands in for pgconn.Pipeline, which cannot carry a COPY and so would cost a
// round trip for every table.
//
// After an error the server skips to the Sync, so nothing later in that pipeline takes effect.
type wire struct {
	conn   *pgconn.PgConn
	socket io.Writer
	out    []byte

	trips   []*trip      // yet to be awaited, oldest first. While there are any, conn belongs to their readers.
	unwatch func() error // ends the watch on their context, and returns its cause if that closed the connection
}

// trip is one pipeline.
type trip struct {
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
	t, err := w.prepare(ctx, build)
	if err != nil {
		return replies{}, err
	}
	if t.reading == nil && len(w.out) <= inlineBytes {
		w.write()
		_ = w.read(t) // await reports it
	} else {
		w.dispatch()
	}
	return w.await()
}

// send is exchange, but leaves the replies to await. All trips that are out together must have one context.
func (w *wire) send(ctx context.Context, build func()) error {
	_, err := w.prepare(ctx, build)
	if err == nil {
		w.dispatch()
	}
	return err
}

// prepare starts a trip, and leaves the last of its messages in w.out.
func (w *wire) prepare(ctx context.Context, build func()) (*trip, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if len(w.trips) == 0 {
		if w.conn.IsClosed() {
			return nil, pgconn.ErrConnClosed
		}
		w.watch(ctx)
	}
	t := &trip{}
	w.trips, w.out = append(w.trips, t), w.out[:0]
	build()
	if t.doomed.Load() {
		w.out = w.out[:0]
	}
	w.end(w.begin('S'))
	return t, nil
}

func (w *wire) dispatch() {
	w.startReading()
	w.write()
	if cap(w.out) > keptBytes {
		w.out = nil
	}
}

// await waits for the replies to the oldest trip.
func (w *wire) await() (replies, error) {
	t := w.trips[0]
	if t.reading != nil {
		<-t.reading.Done()
	}
	r := t.replies
	if t.writeErr != nil && pg.Code(r.lost) == "" {
		r.lost = lostError(t.writeErr)
	}
	if w.trips = slices.Delete(w.trips, 0, 1); len(w.trips) == 0 {
		if cause := w.unwatch(); cause != nil && (r.lost != nil || r.failure != nil) {
			return r, cause
		}
	}
	return r, r.lost
}

func (w *wire) watch(ctx context.Context) {
	abandoned := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(abandoned)
		w.abandon(ctx)
	})
	w.unwatch = func() error {
		if stop() {
			return nil
		}
		<-abandoned
		return context.Cause(ctx)
	}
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

// sending is the trip that is being written.
func (w *wire) sending() *trip { return w.trips[len(w.trips)-1] }

// flush sends what has gathered, if it is much. It is called between messages.
func (w *wire) flush() {
	if len(w.out) < flushBytes {
		return
	}
	w.startReading()
	if !w.sending().doomed.Load() {
		w.write()
	}
	w.out = w.out[:0]
}

func (w *wire) write() {
	t := w.sending()
	if t.writeErr != nil {
		return
	}
	if _, t.writeErr = w.socket.Write(w.out); t.writeErr != nil {
		w.hangUp()
	}
}

// startReading gives the trip that is being written a reader, which takes its turn after the last one's.
func (w *wire) startReading() {
	t := w.sending()
	if t.reading != nil {
		return
	}
	var earlier *task.Task
	if n := len(w.trips); n > 1 {
		earlier = w.trips[n-2].reading
	}
	t.reading = task.Go(func() error {
		if earlier != nil {
			<-earlier.Done()
		}
		return w.read(t)
	})
}

// read gathers a trip's replies. It leaves its error among them too.
func (w *wire) read(t *trip) error {
	err := task.Guard(func() error { return w.readReplies(t) })
	if err != nil {
		t.replies.lost = lostError(err)
		t.doomed.Store(true)
		w.hangUp()
	}
	return err
}

func (w *wire) readReplies(t *trip) error {
	r := &t.replies
	for {
		message, err := w.conn.ReceiveMessage(context.Background()) // the wire watches the context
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
			t.doomed.Store(true)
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
