package pg_test

import (
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

// freezer relays to a server. Once frozen it passes on nothing that a client sends, and closes nothing.
func freezer(t *testing.T, db *pgtest.DB) (pg.Endpoint, *atomic.Bool) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	pgtest.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	direct, frozen := db.Endpoint("db"), &atomic.Bool{}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", "127.0.0.1:"+strconv.Itoa(db.Server.Port))
			if err != nil {
				return
			}
			context.AfterFunc(t.Context(), func() { _ = server.Close() })
			go func() { _, _ = io.Copy(client, server); _ = client.Close() }()
			go func() { _, _ = io.Copy(unlessFrozen{server, frozen}, client) }()
		}
	}()
	endpoint, err := pg.ParseEndpoint("db", "postgres://"+direct.User()+"@"+listener.Addr().String()+"/"+db.Name)
	pgtest.Must(t, err)
	return endpoint, frozen
}

type unlessFrozen struct {
	io.Writer
	frozen *atomic.Bool
}

func (w unlessFrozen) Write(data []byte) (int, error) {
	if w.frozen.Load() {
		return len(data), nil
	}
	return w.Writer.Write(data)
}

// The three cases share one wait, which is as long as the real one.
func TestTheServerTakesBackOnlyTheLocksOfAFrozenProcess(t *testing.T) {
	ctx := t.Context()
	idle, copying, healthy := pgtest.Source(t), pgtest.Source(t), pgtest.Source(t)
	for _, db := range []*pgtest.DB{idle, copying, healthy} {
		db.Exec("CREATE TABLE t (n int); SET lock_timeout = '30s'")
	}
	startCopy := func(db *pgtest.DB, endpoint pg.Endpoint) (rows io.Closer, ended chan error) {
		t.Cleanup(endpoint.WatchLocks(ctx))
		conn := db.Connect()
		reader, writer := io.Pipe()
		ended = make(chan error, 1)
		go func() {
			_, err := conn.PgConn().CopyFrom(ctx, reader, "COPY public.t FROM STDIN")
			ended <- err
		}()
		db.Await("SELECT count(*) FROM pg_stat_progress_copy WHERE datname = current_database()", "1")
		return writer, ended
	}
	slowRows, slowCopy := startCopy(healthy, healthy.Endpoint("db"))
	endpoint, frozen := freezer(t, copying)
	frozenRows, frozenCopy := startCopy(copying, endpoint)
	frozen.Store(true)
	began := time.Now()

	err := pg.WithShortLocks(ctx, idle.Connect(), "lock", func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, "LOCK public.t")
		idle.Exec("INSERT INTO t VALUES (1)")
		return err
	})
	if err == nil {
		t.Error("a transaction that lost its lock committed")
	}
	application, err := pgx.Connect(ctx, copying.URL()+"&lock_timeout=30s") // the watch would take a session of pgtest's for Waybill's
	pgtest.Must(t, err)
	defer pg.Close(application)
	_, err = application.Exec(ctx, "TRUNCATE t")
	pgtest.Must(t, err)
	if waited := time.Since(began); waited > 30*time.Second {
		t.Errorf("the application waited for %s", waited)
	}
	pgtest.Must(t, errors.Join(slowRows.Close(), frozenRows.Close(), <-slowCopy))
	if <-frozenCopy == nil {
		t.Error("the frozen copy committed")
	}
}
