package test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pgtest"
	"waybill/test/harness"
)

// The steps of the runbook, with a client that must see no error. The first
// switchover is killed once it has fenced the source.
func TestSwitchoverBehindPgBouncer(t *testing.T) {
	t.Parallel()
	old, fresh := pgtest.Source(t), pgtest.Target(t)
	old.Exec("CREATE TABLE sale (id bigserial PRIMARY KEY)")
	forward := harness.Link(t, old.URL(), fresh.URL())
	forward.Start("sync")
	forward.Must("wait")

	pooled, pointAt := pgtest.MovablePgBouncer(t, old, "transaction")
	connect := func(url string) *pgconn.PgConn {
		conn, err := pgconn.Connect(t.Context(), url)
		pgtest.Must(t, err)
		t.Cleanup(func() { pgtest.Must(t, conn.Close(context.Background())) })
		return conn
	}
	client, console := connect(pooled), connect(strings.Replace(pooled, "/"+old.Name, "/pgbouncer", 1))
	admin := func(command string) { pgtest.Must(t, console.Exec(t.Context(), command).Close()) }

	var acknowledged atomic.Int64
	var stop atomic.Bool
	failure := make(chan error, 1)
	go func() {
		var err error
		for err == nil && !stop.Load() {
			if err = client.Exec(t.Context(), "INSERT INTO sale DEFAULT VALUES; SELECT pg_sleep(0.005)").Close(); err == nil {
				acknowledged.Add(1)
			}
		}
		failure <- err
	}()
	old.Await("SELECT count(*) > 20 FROM sale", "t")
	forward.Must("wait")

	admin("PAUSE " + old.Name)
	killed := forward.Start("switchover")
	pgtest.Eventually(t, func() error {
		if old.Try("DELETE FROM sale WHERE false") == nil {
			return fmt.Errorf("the source is not fenced: %s", killed.Output())
		}
		return nil
	})
	killed.Kill()
	requireText(t, forward.Must("switchover").Stdout, fresh.Name+" takes the writes now")
	pointAt(fresh)
	admin("RELOAD")
	admin("RESUME " + old.Name)

	fresh.Await(fmt.Sprint("SELECT count(*) > 20 + ", acknowledged.Load(), " FROM sale"), "t")
	stop.Store(true)
	pgtest.Must(t, <-failure)
	fresh.Expect("SELECT count(*) FROM sale", fmt.Sprint(acknowledged.Load()))
	harness.Link(t, fresh.URL(), old.URL()).Must("wait") // the same sync has turned round
	pgtest.Equal(t, fresh, old)
}
