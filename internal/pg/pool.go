package pg

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"waybill/internal/task"
)

// Pool keeps connections to one database. It opens them when they are needed, and again after an error.
type Pool struct {
	endpoint  Endpoint
	pool      *pgxpool.Pool
	pingAfter time.Duration // for which a connection may be idle, and still be lent untried
}

// Pool returns a pool of up to size connections, each with pinned settings and then set up. The caller must Close it.
func (e Endpoint) Pool(size int32, setUp ...func(context.Context, *pgx.Conn) error) (*Pool, error) {
	config, err := pgxpool.ParseConfig("")
	if err != nil {
		return nil, err
	}
	config.ConnConfig, config.MaxConns = e.Config(), size
	p := &Pool{endpoint: e, pingAfter: time.Second}
	config.ShouldPing = func(_ context.Context, conn pgxpool.ShouldPingParams) bool { return conn.IdleDuration >= p.pingAfter }
	config.PingTimeout = time.Second
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
		return task.Guard(func() error { // the pool has its own goroutine for this
			err := e.prepare(ctx, conn, e.config)
			for i := 0; i < len(setUp) && err == nil; i++ {
				err = setUp[i](ctx, conn)
			}
			return err
		})
	}
	p.pool, err = pgxpool.NewWithConfig(context.Background(), config)
	return p, err
}

// With lends a connection to work that leaves nothing on its session.
func (p *Pool) With(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := p.acquire(ctx)
	if err != nil {
		return err
	}
	return lend(ctx, conn, use)
}

func (p *Pool) acquire(ctx context.Context) (*pgxpool.Conn, error) {
	conn, err := p.pool.Acquire(ctx)
	_, explained := errors.AsType[*UserError](err)
	_, refused := errors.AsType[*pgconn.ConnectError](err)
	if err != nil && !explained && (refused || ctx.Err() != nil) {
		return nil, p.endpoint.unreachable(err)
	}
	return conn, err
}

func lend(ctx context.Context, conn *pgxpool.Conn, use func(*pgx.Conn) error) error {
	defer conn.Release()
	err := use(conn.Conn())
	if err != nil || ctx.Err() != nil {
		Close(conn.Conn()) // it may still hold something, or have a cancellation on its way
	}
	return err
}

// Close waits for the connections that are in use, and closes all.
func (p *Pool) Close() { p.pool.Close() }

// briefPoolLife is long enough to span one command's steps, and too short to get in the way of DROP DATABASE.
const briefPoolLife = time.Second

// Briefly is With for work that leaves nothing on its session: no lock, no setting and no temporary object.
// The connection is kept for a moment, since a server process with warm caches answers many times sooner.
func (e Endpoint) Briefly(ctx context.Context, use func(*pgx.Conn) error) error {
	pool := e.brief.Load()
	if pool == nil {
		var err error
		if pool, err = e.Pool(math.MaxInt16); err != nil {
			return err
		}
		pool.pingAfter = 0 // the caller expects a connection as good as new
		e.brief.Store(pool)
		time.AfterFunc(briefPoolLife, func() {
			e.brief.CompareAndSwap(pool, nil)
			pool.Close()
		})
	}
	conn, err := pool.acquire(ctx)
	switch {
	case err == nil:
		return lend(ctx, conn, use)
	case e.brief.Load() != pool && ctx.Err() == nil: // it was closed meanwhile
		return e.With(ctx, use)
	}
	return err
}
