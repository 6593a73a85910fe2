package handover

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/site"
	"waybill/internal/task"
)

// lockPatience is how long a command waits for another to finish with the same site.
const lockPatience = time.Minute

// side is a session on each shard of a site. They last for a whole handover, so no
// pause waits for a connection, and a server that has restarted meanwhile is an error.
type side struct {
	site  site.Site
	conns []*pgx.Conn
}

func connect(ctx context.Context, to site.Site) (side, error) {
	s := side{to, make([]*pgx.Conn, len(to.Shards))}
	err := errors.Join(task.Each(to.Shards, func(i int, shard pg.Endpoint) (err error) {
		s.conns[i], err = shard.Connect(ctx)
		return err
	})...)
	if err != nil {
		s.close()
	}
	return s, err
}

func connectAndLock(ctx context.Context, to site.Site) (side, error) {
	s, err := connect(ctx, to)
	if err != nil {
		return s, err
	}
	if err := s.lock(ctx); err != nil {
		s.close()
		return s, err
	}
	return s, nil
}

func (s side) close() {
	for _, conn := range s.conns {
		pg.Close(conn)
	}
}

func (s side) home() *pgx.Conn { return s.conns[0] }

func (s side) server() Server {
	reached := s.home().Config()
	return Server{reached.Host, reached.Port}
}

// lock keeps apart the switchovers, failovers and rejoins that concern the site, until close.
func (s side) lock(ctx context.Context) error {
	_, err := s.home().Exec(ctx, fmt.Sprintf("SET LOCAL lock_timeout = %d; SELECT pg_advisory_lock(%d, 0)",
		lockPatience.Milliseconds(), pg.LockHandover))
	if pg.Code(err) == pg.LockNotAvailable {
		return &pg.UserError{
			What: "another switchover, failover or rejoin is at work on " + s.site.Home().String(),
			Next: "let it end, and try again", Err: err,
		}
	}
	return err
}

// each works on all shards at once.
func (s side) each(what string, work func(shard int, conn *pgx.Conn) error) error {
	return errors.Join(task.Each(s.conns, func(i int, conn *pgx.Conn) error {
		if err := work(i, conn); err != nil {
			return fmt.Errorf("%s on %s: %w", what, s.site.Shards[i], err)
		}
		return nil
	})...)
}

func (s side) makeRoomForHandover(ctx context.Context) error {
	return s.each("prepare the handover", func(_ int, conn *pgx.Conn) error { return pg.Migrate(ctx, conn, state.HandoverTable) })
}
