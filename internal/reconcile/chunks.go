package reconcile

import (
	"bytes"
	"context"
	"crypto/rand"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/rows"
)

// copyChunks copies chunks of tables that are held, and returns the number of rows.
func (w *worker) copyChunks(ctx context.Context, chunks []chunk, task progress.Task) (copied int64, err error) {
	var plain []chunk
	for _, next := range chunks {
		switch {
		case next.source.pages == 0:
		case next.batched() && next.source.PrimeSQL() == "" && !next.confinement().Needed():
			plain = append(plain, next)
		default:
			rows, err := w.copyRows(ctx, next.pair, next.condition(), task.Add)
			if err != nil {
				return 0, w.job.copyFailure(ctx, next, err)
			}
			copied += rows
		}
	}
	if len(plain) == 0 {
		return copied, nil
	}
	rows, err := w.copyInOneGo(ctx, plain)
	if err != nil {
		return 0, err
	}
	task.Add(rows)
	return copied + rows, w.job.throttle(ctx, int(rows))
}

// copyInOneGo asks each side once for the COPY of several small tables.
func (w *worker) copyInOneGo(ctx context.Context, chunks []chunk) (copied int64, err error) {
	boundary := rand.Text() // the driver does not say where one COPY ends
	var out, in strings.Builder
	for _, c := range chunks {
		from := Selection{w.source.conn, c.offered().And(rows.Condition(c.condition())), c.written()}
		out.WriteString(from.copyOutSQL(c.binary()) + "; COPY (SELECT '" + boundary + "') TO STDOUT;")
		in.WriteString(pg.CopyInSQL(c.Table, c.written(), copyOptions(c.binary())) + ";")
	}
	relayed := &copyStream{boundary: []byte(boundary + "\n")}
	replies, err := pg.Converse(ctx, w.target.conn.PgConn(), 1, func(send pg.Sender) error {
		relayed.send = send
		if err := send(&pgproto3.Query{String: in.String()}); err != nil {
			return err
		}
		_, err := w.source.conn.PgConn().CopyTo(ctx, relayed, out.String())
		return err
	})
	failed := relayed.ended
	if err == nil {
		failed, err = len(replies[0].Results), replies[0].Err
	}
	if err != nil {
		return 0, w.job.copyFailure(ctx, chunks[min(failed, len(chunks)-1)], err)
	}
	for _, result := range replies[0].Results {
		copied += result.Tag.RowsAffected()
	}
	return copied, nil
}

// copyStream passes the messages of several COPY TO on to as many COPY FROM.
type copyStream struct {
	send     pg.Sender
	boundary []byte
	ended    int
}

func (s *copyStream) Write(message []byte) (int, error) {
	if !bytes.Equal(message, s.boundary) {
		return len(message), s.send(&pgproto3.CopyData{Data: message})
	}
	s.ended++
	return len(message), s.send(&pgproto3.CopyDone{})
}
