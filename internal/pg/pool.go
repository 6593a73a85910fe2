package pg

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/puddle/v2"

	"waybill/internal/task"
)

const (
	pingAfter   = time.Second // for which a connection may be idle, and still be lent untried
	pingTimeout = time.Second
)

// Pool keeps connections to one database. It opens them when they are needed, and again after an error.
type Pool struct {
	endpoint Endpoint
	pool     *puddle.Pool[*pgx.Conn]
}

// deadlineKey carries a borrower's deadline to the pool's goroutine, which gets only the values of its context.
type deadlineKey struct{}

// Pool returns a pool of up to size connections, each with pinned settings and then set up. The caller must Close it.
func (e Endpoint) Pool(size int32, setUp ...func(context.Context, *pgx.Conn) error) (*Pool, error) {
	connect := func(ctx context.Context) (conn *pgx.Conn, err error) {
		if deadline, bounded := ctx.Value(deadlineKey{}).(time.Time); bounded {
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadline(ctx, deadline)
			defer cancel()
		}
		err = task.Guard(func() error {
			conn, err = e.Connect(ctx)
			for i := 0; i < len(setUp) && err == nil; i++ {
				err = setUp[i](ctx, conn)
			}
			return err
		})
		if err != nil {
			Close(conn)
		}
		return conn, err
	}
	pool, err := puddle.NewPool(&puddle.Config[*pgx.Conn]{Constructor: connect, Destructor: Close, MaxSize: size})
	return &Pool{endpoint: e, pool: pool}, err
}

// With lends a connection to work that leaves nothing on its session.
func (p *Pool) With(ctx context.Context, use func(*pgx.Conn) error) error {
	kept, err := p.acquire(ctx)
	if err != nil {
		return err
	}
	return lend(ctx, kept, use)
}

func (p *Pool) acquire(ctx context.Context) (*puddle.Resource[*pgx.Conn], error) {
	if deadline, bounded := ctx.Deadline(); bounded {
		ctx = context.WithValue(ctx, deadlineKey{}, deadline)
	}
	for {
		asked := time.Now()
		kept, err := p.pool.Acquire(ctx)
		if _, explained := errors.AsType[*UserError](err); err != nil && !explained && ctx.Err() != nil {
			return nil, p.endpoint.unreachable(hostFailure{err: err})
		}
		if err != nil || kept.CreationTime().After(asked) || kept.IdleDuration() < pingAfter || answers(kept.Value()) {
			return kept, err
		}
		kept.Destroy()
	}
}

func answers(conn *pgx.Conn) bool {
	ctx, cancel := context.WithTimeout(context.Background(), pingTimeout)
	defer cancel()
	return conn.Ping(ctx) == nil
}

func lend(ctx context.Context, kept *puddle.Resource[*pgx.Conn], use func(*pgx.Conn) error) error {
	conn, reusable := kept.Value().PgConn(), false
	defer func() {
		if reusable {
			kept.Release()
			return
		}
		Close(kept.Value()) // it may still hold something, or have a cancellation on its way
		kept.Destroy()
	}()
	err := use(kept.Value())
	reusable = err == nil && ctx.Err() == nil && !conn.IsClosed() && !conn.IsBusy() && conn.TxStatus() == 'I'
	return err
}

// Close waits for the connections that are in use, and closes all.
func (p *Pool) Close() { p.pool.Close() }
