package pg

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/jackc/pgx/v5/pgtype"
)

// sharing is the Querier of a Step. It has all of an answer in memory before the step reads any.
type sharing struct{ conn *pgx.Conn }

func (s sharing) Conn() *pgx.Conn { return s.conn }

func (s sharing) Exec(ctx context.Context, sql string, arguments ...any) (pgconn.CommandTag, error) {
	answer, err := s.send(ctx, sql, arguments)
	return answer.Tag, err
}

func (s sharing) Query(ctx context.Context, sql string, arguments ...any) (pgx.Rows, error) {
	answer, err := s.send(ctx, sql, arguments)
	return &heldRows{conn: s.conn, answer: answer, err: err}, err
}

func (s sharing) QueryRow(ctx context.Context, sql string, arguments ...any) pgx.Row {
	rows, _ := s.Query(ctx, sql, arguments...) // Scan reports the error
	return firstRow{rows}
}

// send returns the last statement's answer. Only a message without arguments can have several.
func (s sharing) send(ctx context.Context, sql string, arguments []any) (Answer, error) {
	if len(arguments) > 0 {
		if _, isMode := arguments[0].(pgx.QueryExecMode); isMode {
			arguments = arguments[1:]
		}
	}
	messages := request{&pgproto3.Query{String: sql}}
	if len(arguments) > 0 {
		var bound pgx.ExtendedQueryBuilder
		if err := bound.Build(s.conn.TypeMap(), nil, arguments); err != nil {
			return Answer{}, err
		}
		messages = request{
			&pgproto3.Parse{Query: sql}, &pgproto3.Bind{Parameters: bound.ParamValues},
			&pgproto3.Describe{ObjectType: 'P'}, &pgproto3.Execute{}, &pgproto3.Sync{},
		}
	}
	replies, err := ask(ctx, s.conn.PgConn(), []request{messages})
	if err != nil {
		return Answer{}, err
	}
	if results := replies[0].Results; replies[0].Err == nil && len(results) > 0 {
		return results[len(results)-1], nil
	}
	return Answer{}, replies[0].Err
}

// heldRows is an Answer as pgx.Rows.
type heldRows struct {
	conn   *pgx.Conn
	answer Answer
	read   int
	err    error
}

func (r *heldRows) Close()                                       {}
func (r *heldRows) Err() error                                   { return r.err }
func (r *heldRows) CommandTag() pgconn.CommandTag                { return r.answer.Tag }
func (r *heldRows) FieldDescriptions() []pgconn.FieldDescription { return r.answer.fields }
func (r *heldRows) RawValues() [][]byte                          { return r.answer.Rows[r.read-1] }
func (r *heldRows) Conn() *pgx.Conn                              { return r.conn }
func (r *heldRows) TypeMap() *pgtype.Map                         { return r.conn.TypeMap() }
func (r *heldRows) Values() ([]any, error)                       { return nil, errors.ErrUnsupported }

func (r *heldRows) Next() bool {
	r.read++
	return r.err == nil && r.read <= len(r.answer.Rows)
}

func (r *heldRows) Scan(into ...any) error {
	if scanner, whole := into[0].(pgx.RowScanner); whole && len(into) == 1 {
		return scanner.ScanRow(r)
	}
	return pgx.ScanRow(r.TypeMap(), r.answer.fields, r.RawValues(), into...)
}

type firstRow struct{ rows pgx.Rows }

func (r firstRow) Scan(into ...any) error {
	switch {
	case r.rows.Next():
		return r.rows.Scan(into...)
	case r.rows.Err() != nil:
		return r.rows.Err()
	}
	return pgx.ErrNoRows
}
