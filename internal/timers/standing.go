package timers

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
)

// standing is a connection to a shard that is opened when it is needed, and again after an error.
type standing struct {
	shard pg.Endpoint
	admit admission // may be nil
	mu    sync.Mutex
	conn  *pgx.Conn
	o     outbox
}

// admission refuses a shard that must not be used.
type admission func(context.Context, pg.Querier, pg.Endpoint, outbox) error

const queryPatience = 15 * time.Second

func (c *standing) use(ctx context.Context, topic string, work func(context.Context, *pgx.Conn, outbox) error) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, queryPatience)
	defer cancel()
	if c.conn == nil {
		err = c.connect(ctx, topic)
	}
	if err == nil {
		err = work(ctx, c.conn, c.o)
	}
	if err != nil {
		pg.Close(c.conn)
		c.conn = nil
		return fmt.Errorf("shard %s: %w", c.shard.Name, err)
	}
	return nil
}

func (c *standing) connect(ctx context.Context, topic string) (err error) {
	if c.conn, err = c.shard.Connect(ctx); err != nil {
		return err
	}
	if c.o, err = findOutbox(ctx, c.conn, topic); err != nil {
		return err
	}
	if c.admit != nil {
		if err := c.admit(ctx, c.conn, c.shard, c.o); err != nil {
			return err
		}
	}
	// A plan made while a table was empty must not scan it once it is full.
	_, err = c.conn.Exec(ctx, "SET enable_seqscan = off; SET plan_cache_mode = force_generic_plan")
	return err
}
