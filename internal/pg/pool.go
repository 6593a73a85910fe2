package pg

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Pool keeps connections to one database. It opens them when they are needed, and again after an error.
type Pool struct {
	endpoint Endpoint
	pool     *pgxpool.Pool
}

// Pool returns a pool of up to size connections with pinned settings. The caller must Close it.
func (e Endpoint) Pool(size int32) (*Pool, error) {
	config, err := pgxpool.ParseConfig("")
	if err != nil {
		return nil, err
	}
	config.ConnConfig, config.MaxConns = e.Config(), size
	config.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error { return e.prepare(ctx, conn, e.config) }
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	return &Pool{e, pool}, err
}

// With lends a connection to work that leaves nothing on its session.
func (p *Pool) With(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := p.pool.Acquire(ctx)
	if _, explained := errors.AsType[*UserError](err); explained {
		return err
	}
	if err != nil {
		return p.endpoint.unreachable(err)
	}
	defer conn.Release()
	return use(conn.Conn())
}

// Close waits for the connections that are in use, and closes all.
func (p *Pool) Close() { p.pool.Close() }
