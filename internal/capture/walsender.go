package capture

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/task"
)

const (
	readBuffer  = 256 << 10
	statusEvery = 500 * time.Millisecond

	// A transaction sent this long after its commit is backlog, where batches matter more than delay.
	behindAfter = 200 * time.Millisecond
	pace        = 10 * time.Millisecond
)

// walsender is the replication protocol on a bare socket. The driver allows one
// operation at a time, and status must go out while a Handler blocks.
type walsender struct {
	*reading
	socket  net.Conn
	watched io.Reader // the socket, with a bound on silence
	writing sync.Mutex

	buffer     []byte
	start, end int // the unread part of buffer
	lastRead   int
	sentAt     time.Time // by the source's clock
}

// follow streams until ctx ends or something fails.
func (r *reading) follow(ctx context.Context) error {
	slot := r.Slot
	if r.Borrow {
		if err := r.copySlot(ctx); err != nil {
			return err
		}
		slot = r.copied
	}
	if err := r.conn.SyncConn(ctx); err != nil {
		return err
	}
	watched := pg.Direct(r.conn)
	hijacked, err := r.conn.Hijack()
	if err != nil {
		return err
	}
	r.decoder.early, _ = r.decoder.handler.(EarlyHandler)
	w := &walsender{reading: r, socket: hijacked.Conn, watched: watched, buffer: make([]byte, readBuffer)}
	defer w.socket.Close()
	if err := w.send(&pgproto3.Query{String: r.startCommand(slot)}); err != nil {
		return err
	}

	stop := task.Background(ctx, w.report)
	defer stop()
	for {
		if err := w.receive(); err != nil {
			return err
		}
	}
}

func (r *reading) startCommand(slot string) string {
	var options []string
	for pairs := r.options(); len(pairs) > 0; pairs = pairs[2:] {
		options = append(options, pairs[0]+" "+pg.Literal(pairs[1]))
	}
	return fmt.Sprintf("START_REPLICATION SLOT %s LOGICAL %s (%s)", pg.Ident(slot), r.position, strings.Join(options, ", "))
}

// report confirms until ctx ends, and then asks the server to hang up.
func (w *walsender) report(ctx context.Context) {
	var linger time.Duration
	defer func() { time.AfterFunc(linger, func() { _ = w.socket.Close() }) }() // ends the read, which reports any failure
	for pg.Sleep(ctx, statusEvery) == nil {
		if w.confirm(true) != nil {
			break
		}
	}
	if w.confirm(false) == nil && w.send(&pgproto3.Terminate{}) == nil {
		// Closing with unread data resets the connection, which could lose the last confirmation.
		linger = time.Second
	}
}

// confirm moves the slot, and then withdraws the position. A client with no
// flush position is never chosen as a synchronous standby, so the source's
// commits cannot come to wait for Waybill.
func (w *walsender) confirm(wantReply bool) error {
	position := w.confirmed()
	return w.send(status(position, position, false), status(0, 0, wantReply))
}

func status(written, flushed change.LSN, wantReply bool) *pgproto3.CopyData {
	data := []byte{'r'}
	for _, field := range []uint64{uint64(written), uint64(flushed), uint64(flushed), uint64(time.Now().UnixMicro() - postgresEpoch)} {
		data = binary.BigEndian.AppendUint64(data, field)
	}
	if data = append(data, 0); wantReply {
		data[len(data)-1] = 1
	}
	return &pgproto3.CopyData{Data: data}
}

func (w *walsender) send(messages ...pgproto3.FrontendMessage) (err error) {
	var data []byte
	for _, message := range messages {
		if data, err = message.Encode(data); err != nil {
			return err
		}
	}
	w.writing.Lock()
	defer w.writing.Unlock()
	if err := w.socket.SetWriteDeadline(time.Now().Add(10 * time.Second)); err != nil {
		return err
	}
	_, err = w.socket.Write(data)
	return err
}

func (w *walsender) receive() error {
	header, err := w.next(5)
	if err != nil {
		return err
	}
	kind, size := header[0], int(binary.BigEndian.Uint32(header[1:]))-4
	if size < 0 {
		return errTruncated
	}
	body, err := w.next(size)
	if err != nil {
		return err
	}
	switch kind {
	case 'd':
		return w.copyData(body)
	case 'E', 'N':
		var response pgproto3.ErrorResponse
		if err := response.Decode(body); err != nil {
			return err
		}
		if kind == 'E' {
			return pgconn.ErrorResponseToPgError(&response)
		}
		w.notice(pgconn.ErrorResponseToPgError(&response))
		return w.warning
	case 'c', 'C':
		return fmt.Errorf("the server ended the stream: %w", io.ErrUnexpectedEOF)
	}
	return nil
}

func (w *walsender) copyData(body []byte) error {
	f := fields{rest: body}
	kind, position := f.byte(), f.lsn()
	if kind == 'w' {
		f.lsn()
		if w.sentAt = f.time(); f.err != nil {
			return f.err
		}
		return w.decoder.decode(f.rest)
	}
	f.time()
	if wantsReply := f.byte() == 1; f.err != nil || !wantsReply && !w.Borrow {
		return f.err
	}
	if w.Borrow {
		return w.send(status(position, position, false), status(position, 0, false))
	}
	// A source that is shutting down waits until its position is acknowledged.
	// It accepts "written", which does not move the slot.
	return w.send(status(position, 0, false))
}

// next returns the next n bytes, which are valid until it is called again.
func (w *walsender) next(n int) ([]byte, error) {
	if w.end-w.start < n {
		unread := w.buffer[w.start:w.end]
		if size := max(n, readBuffer); len(w.buffer) != size {
			w.buffer = make([]byte, size)
		}
		w.start, w.end = 0, copy(w.buffer, unread)
		for w.end < n {
			if err := w.fill(); err != nil {
				return nil, err
			}
		}
	}
	w.start += n
	return w.buffer[w.start-n : w.start], nil
}

func (w *walsender) fill() error {
	behind := w.decoder.inSegment() || w.sentAt.Sub(w.decoder.txn.Time) > behindAfter
	if behind && w.lastRead < loopbackWindow/4 && onLoopback(w.socket) {
		time.Sleep(pace) // lets the window close
	}
	if behind {
		if err := w.read(time.Now().Add(pace)); !isTimeout(err) {
			if err == nil {
				w.gather()
			}
			return err
		}
		w.sentAt = time.Time{}
	}
	if err := w.decoder.handler.Idle(); err != nil {
		return handlerError{err}
	}
	return w.read(time.Time{})
}

func (w *walsender) read(deadline time.Time) (err error) {
	if err := w.socket.SetReadDeadline(deadline); err != nil {
		return err
	}
	w.lastRead, err = w.watched.Read(w.buffer[w.end:])
	if w.end += w.lastRead; w.lastRead > 0 {
		return nil
	}
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

// gather takes what else has arrived. A TLS read returns one record, which is one
// message, and to pause after each would slow a backlog to a crawl.
func (w *walsender) gather() {
	if _, encrypted := w.socket.(*tls.Conn); !encrypted {
		return
	}
	// The deadline ends the loop. Any other error comes again at the next read.
	for err := w.socket.SetReadDeadline(time.Now().Add(time.Millisecond)); err == nil && w.end < len(w.buffer); {
		var n int
		n, err = w.socket.Read(w.buffer[w.end:])
		w.end, w.lastRead = w.end+n, w.lastRead+n
	}
}

func isTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}
