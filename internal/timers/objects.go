package timers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/jackc/pgx/v5"

	"waybill/internal/blob"
)

// partBytes is the size of every row of an object but its last.
const partBytes = 1 << 20

// lender lends a connection to the home database, as pg.Pool.With does.
type lender func(context.Context, func(*pgx.Conn) error) error

// only lends one connection, and so is not for concurrent use.
func only(conn *pgx.Conn) lender {
	return func(_ context.Context, use func(*pgx.Conn) error) error { return use(conn) }
}

// objects is a blob.Store in a topic's home database.
type objects struct {
	topic int
	with  lender
}

// Nothing relies on an object until a later commit of the catalog lists it, and that flushes the same WAL.
const lazyCommitSQL = "SET synchronous_commit = off"

const insertPartSQL = "INSERT INTO waybill.topic_object VALUES ($1, $2, $3, $4)"

func (o objects) Put(ctx context.Context, key string, r io.Reader, size int64) error {
	return o.with(ctx, func(conn *pgx.Conn) error {
		if size >= 0 { // in one round trip, so that a process which freezes keeps no lock
			return o.write(ctx, conn, key, r, false)
		}
		return pgx.BeginFunc(ctx, conn, func(pgx.Tx) error { return o.write(ctx, conn, key, r, true) })
	})
}

func (o objects) write(ctx context.Context, conn *pgx.Conn, key string, r io.Reader, streaming bool) error {
	batch := &pgx.Batch{}
	batch.Queue("DELETE FROM waybill.topic_object WHERE topic = $1 AND key = $2", o.topic, key)
	for part := 0; ; part++ {
		data := bytes.NewBuffer([]byte{})
		_, err := io.CopyN(data, r, partBytes)
		last := errors.Is(err, io.EOF)
		if err != nil && !last {
			return err
		}
		batch.Queue(insertPartSQL, o.topic, key, part, data.Bytes())
		if !last && !streaming {
			continue
		}
		if err := conn.SendBatch(ctx, batch).Close(); err != nil || last {
			return err
		}
		batch = &pgx.Batch{}
	}
}

func (o objects) Open(ctx context.Context, key string) (blob.Object, error) {
	var size *int64
	err := o.with(ctx, func(conn *pgx.Conn) error {
		const sql = "SELECT sum(length(data)) FROM waybill.topic_object WHERE topic = $1 AND key = $2"
		return conn.QueryRow(ctx, sql, o.topic, key).Scan(&size)
	})
	if err != nil {
		return nil, err
	}
	if size == nil {
		return nil, fmt.Errorf("%s: %w", key, blob.ErrNotFound)
	}
	return object{ctx: ctx, in: o, key: key, size: *size}, nil
}

func (o objects) List(ctx context.Context, prefix string) (found []blob.Info, err error) {
	err = o.with(ctx, func(conn *pgx.Conn) error {
		var info blob.Info
		rows, _ := conn.Query(ctx, `SELECT key, sum(length(data)) FROM waybill.topic_object
			WHERE topic = $1 AND starts_with(key, $2) GROUP BY key ORDER BY key`, o.topic, prefix) // ForEachRow reports the error
		_, err := pgx.ForEachRow(rows, []any{&info.Key, &info.Size}, func() error {
			found = append(found, info)
			return nil
		})
		return err
	})
	return found, err
}

func (o objects) Delete(ctx context.Context, key string) error {
	return o.with(ctx, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, "DELETE FROM waybill.topic_object WHERE topic = $1 AND key = $2", o.topic, key)
		return err
	})
}

// object is an open one of objects.
type object struct {
	ctx  context.Context
	in   objects
	key  string
	size int64
}

func (o object) Size() int64  { return o.size }
func (o object) Close() error { return nil }

func (o object) ReadAt(p []byte, offset int64) (int, error) {
	end := min(offset+int64(len(p)), o.size)
	var n int
	for at := offset; at < end; at = offset + int64(n) {
		var data []byte
		err := o.in.with(o.ctx, func(conn *pgx.Conn) error {
			const sql = `SELECT (SELECT substr(data, $4, $5) FROM waybill.topic_object WHERE topic = $1 AND key = $2 AND part = $3)`
			return conn.QueryRow(o.ctx, sql, o.in.topic, o.key, at/partBytes, at%partBytes+1, min(end-at, partBytes)).Scan(&data)
		})
		if err != nil {
			return n, err
		}
		if len(data) == 0 {
			return n, fmt.Errorf("%s, from byte %d: %w", o.key, at, blob.ErrNotFound)
		}
		n += copy(p[n:], data)
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}
