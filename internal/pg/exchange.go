package pg

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"waybill/internal/task"
)

// Once, as a query's first argument, saves the round trip that would prepare it. The
// other arguments travel as text, so they must be strings, numbers, times or lists of those.
const Once = pgx.QueryExecModeExec

// Reply is the server's answer to one message, which may have had several statements.
type Reply struct {
	Results []Answer // of those that succeeded
	Err     error
}

// Answer is what one statement returned.
type Answer struct {
	Value string // the first, if there is one
	Tag   pgconn.CommandTag
	Rows  [][][]byte // as text

	fields []pgconn.FieldDescription
}

// request is the messages that one Reply answers.
type request []pgproto3.FrontendMessage

// Exchange sends messages without waiting for replies, so that all take one round trip. Each is parsed and fails
// on its own. After an error, and not for one in a Reply, the connection is closed.
func Exchange(ctx context.Context, conn *pgconn.PgConn, messages ...string) ([]Reply, error) {
	requests := make([]request, len(messages))
	for i, sql := range messages {
		requests[i] = request{&pgproto3.Query{String: sql}}
	}
	return ask(ctx, conn, requests)
}

// Sender sends one message of the protocol.
type Sender func(pgproto3.FrontendMessage) error

// Converse is Exchange for a caller that sends its queries itself, and perhaps rows for a COPY after them.
func Converse(ctx context.Context, conn *pgconn.PgConn, queries int, speak func(Sender) error) ([]Reply, error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	hangUp := func() { _ = conn.Conn().Close() } // wakes whichever side is waiting
	abandon := func() {
		limit, cancel := context.WithTimeout(context.Background(), cancelGrace)
		defer cancel()
		_ = conn.CancelRequest(limit) // or a statement would keep its locks until it ends
		hangUp()
	}
	keepGoing := context.AfterFunc(ctx, abandon)
	var replies []Reply
	listening := task.Go(func() (err error) {
		if replies, err = readReplies(conn, queries); err != nil {
			hangUp()
		}
		return err
	})
	speakErr := task.Guard(func() error { return speakBuffered(conn, speak) })
	if speakErr != nil {
		_ = conn.Conn().SetReadDeadline(time.Now().Add(LockTimeout)) // long enough to hear why the server left
	}
	listenErr := listening.Wait()
	if keepGoing() && speakErr == nil && listenErr == nil {
		return replies, nil
	}
	hangUp()
	_ = conn.Close(ctx) // marks it closed
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case Code(listenErr) != "":
		return nil, listenErr
	case speakErr != nil && !errors.Is(speakErr, errUnsent):
		return nil, speakErr
	}
	return nil, fmt.Errorf("%w: %w", pgconn.ErrConnClosed, cmp.Or(speakErr, listenErr))
}

var errUnsent = errors.New("could not send")

func speakBuffered(conn *pgconn.PgConn, speak func(Sender) error) error {
	out := bufio.NewWriterSize(Direct(conn), 64<<10)
	speakErr := speak(func(message pgproto3.FrontendMessage) error {
		encoded, err := message.Encode(out.AvailableBuffer())
		if err == nil {
			_, err = out.Write(encoded)
		}
		return err
	})
	if err := out.Flush(); err != nil { // which repeats the error of any earlier write
		return fmt.Errorf("%w: %w", errUnsent, err)
	}
	return speakErr
}

func readReplies(conn *pgconn.PgConn, count int) ([]Reply, error) {
	replies := make([]Reply, count)
	var answer Answer
	for at := 0; at < count; {
		message, err := conn.ReceiveMessage(context.Background()) // Converse watches the context
		if err != nil {
			return nil, err
		}
		switch m := message.(type) {
		case *pgproto3.RowDescription:
			for _, field := range m.Fields {
				answer.fields = append(answer.fields, pgconn.FieldDescription{Name: string(field.Name), DataTypeOID: field.DataTypeOID})
			}
		case *pgproto3.DataRow:
			answer.add(m.Values)
		case *pgproto3.CommandComplete:
			answer.Tag = pgconn.NewCommandTag(string(m.CommandTag))
			replies[at].Results, answer = append(replies[at].Results, answer), Answer{}
		case *pgproto3.ErrorResponse:
			replies[at].Err, answer = pgconn.ErrorResponseToPgError(m), Answer{}
		case *pgproto3.ReadyForQuery:
			at++
		}
	}
	return replies, nil
}

// add copies a row out of the driver's buffer.
func (a *Answer) add(values [][]byte) {
	row := make([][]byte, len(values))
	for i, value := range values {
		row[i] = bytes.Clone(value)
	}
	if len(a.Rows) == 0 && len(row) > 0 {
		a.Value = string(row[0])
	}
	a.Rows = append(a.Rows, row)
}

// execute is Exchange for one message, whose failure is an error too.
func execute(ctx context.Context, conn *pgconn.PgConn, sql string) ([]Answer, error) {
	replies, err := Exchange(ctx, conn, sql)
	if err != nil {
		return nil, err
	}
	return replies[0].Results, replies[0].Err
}

// AwaitNotification waits for one, but no longer than limit. Unlike the driver's own limit, this cancels nothing in the server.
func AwaitNotification(ctx context.Context, conn *pgx.Conn, limit time.Duration) error {
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	socket := conn.PgConn().Conn()
	interrupting := task.Go(func() error {
		<-limited.Done()
		return socket.SetReadDeadline(time.Now())
	})
	_, _ = conn.WaitForNotification(context.Background()) // the next statement meets any real error
	cancel()
	_, _ = interrupting.Wait(), socket.SetReadDeadline(time.Time{})
	return context.Cause(ctx)
}
