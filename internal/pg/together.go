package pg

import (
	"context"
	"errors"
	"iter"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Step is some statements, each of which may depend on the answer to the last. Its arguments travel as with Once.
type Step func(Querier) error

// Do is a step of one message.
func Do(ctx context.Context, sql string, arguments ...any) Step {
	return func(q Querier) error {
		_, err := q.Exec(ctx, sql, arguments...)
		return err
	}
}

// Into is a step that keeps what a function reads.
func Into[T any](ctx context.Context, value *T, read func(context.Context, Querier) (T, error)) Step {
	return func(q Querier) (err error) {
		*value, err = read(ctx, q)
		return err
	}
}

// Together runs steps on one connection, in as many round trips as the longest of them takes. The server gets
// each step's first statement, in order, then each one's second, and so on. One that fails stops no other step,
// unless it ends a transaction. The error is the first to arise.
//
// A step joins in by the Querier that it is given, by Exchange, or by Together. Steps take turns, so they may share variables.
func Together(ctx context.Context, q Querier, steps ...Step) error {
	conn := ConnOf(q)
	var failures []error
	var turns []*turn
	for _, step := range steps {
		t := &turn{}
		resume, stop := iter.Pull(func(yield func([]request) bool) {
			t.yield = yield
			if err := step(sharing{conn}); err != nil {
				failures = append(failures, err)
			}
		})
		defer stop()
		t.resume, turns = resume, append(turns, t)
	}
	for {
		var round []request
		turns = slices.DeleteFunc(turns, func(t *turn) bool {
			requests := t.take(conn.PgConn())
			round = append(round, requests...)
			return len(requests) == 0
		})
		if len(round) == 0 {
			return firstCause(failures)
		}
		replies, err := ask(ctx, conn.PgConn(), round)
		for _, t := range turns {
			if t.replies, t.err = nil, err; err == nil {
				t.replies, replies = replies[:t.asked], replies[t.asked:]
			}
		}
	}
}

// firstCause passes over the errors that only say that an earlier one has ended the transaction.
func firstCause(failures []error) error {
	if len(failures) == 0 {
		return nil
	}
	return failures[max(0, slices.IndexFunc(failures, func(err error) bool { return Code(err) != inFailedTransaction }))]
}

// turn is a step between two round trips.
type turn struct {
	resume func() ([]request, bool)
	yield  func([]request) bool

	asked   int
	replies []Reply
	err     error
}

const turnKey = "turn"

// take lets the step run until it has something to send, or has ended.
func (t *turn) take(conn *pgconn.PgConn) []request {
	outer := conn.CustomData()[turnKey]
	conn.CustomData()[turnKey] = t
	defer func() { conn.CustomData()[turnKey] = outer }()
	requests, _ := t.resume()
	t.asked = len(requests)
	return requests
}

// ask sends requests at once, or within a step together with the other steps'.
func ask(ctx context.Context, conn *pgconn.PgConn, requests []request) ([]Reply, error) {
	t, within := conn.CustomData()[turnKey].(*turn)
	switch {
	case len(requests) == 0:
		return nil, nil
	case !within:
		return Converse(ctx, conn, len(requests), func(send Sender) error {
			for _, message := range slices.Concat(requests...) {
				if err := send(message); err != nil {
					return err
				}
			}
			return nil
		})
	case !t.yield(requests):
		return nil, errors.New("another step has panicked")
	}
	return t.replies, t.err
}

// Transact runs steps, the first of which begins a transaction, and then the steps from finish together with the commit.
// Each of those must be one message. finish may be nil.
func Transact(ctx context.Context, conn *pgx.Conn, steps []Step, finish func() ([]Step, error)) error {
	err := Together(ctx, conn, steps...)
	var last []Step
	if err == nil && finish != nil {
		last, err = finish()
	}
	if err == nil {
		err = commitAfter(ctx, conn, last)
	}
	if err != nil && !conn.IsClosed() && conn.PgConn().TxStatus() != 'I' {
		if _, failure := conn.Exec(ctx, "ROLLBACK"); failure != nil {
			Close(conn) // or it would keep its locks
		}
	}
	return err
}

// commitAfter holds back the commit if a step fails before it has sent anything, since the server would not know of that.
func commitAfter(ctx context.Context, conn *pgx.Conn, steps []Step) error {
	var failed bool
	var all []Step
	for _, step := range steps {
		all = append(all, func(q Querier) error {
			err := step(q)
			failed = failed || err != nil
			return err
		})
	}
	return Together(ctx, conn, append(all, func(q Querier) error {
		if failed {
			return nil
		}
		tag, err := q.Exec(ctx, "COMMIT")
		if err == nil && tag.String() != "COMMIT" {
			return pgx.ErrTxCommitRollback
		}
		return err
	})...)
}

// ConnOf is the connection behind a Querier.
func ConnOf(q Querier) *pgx.Conn {
	if conn, ok := q.(*pgx.Conn); ok {
		return conn
	}
	return q.(interface{ Conn() *pgx.Conn }).Conn()
}
