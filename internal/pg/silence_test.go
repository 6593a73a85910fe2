package pg_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/test/proxy"
)

// route leads to a database through a proxy. Its short connect_timeout makes three seconds a long silence.
func route(t *testing.T, db *pgtest.DB, url string) (*proxy.Proxy, pg.Endpoint) {
	p, err := proxy.New(db.Server.Port)
	pgtest.Must(t, err)
	t.Cleanup(p.Close)
	endpoint, err := pg.ParseEndpoint("far", p.Via(url)+"&connect_timeout=1")
	pgtest.Must(t, err)
	return p, endpoint
}

// connect tries until a busy machine makes it within connect_timeout.
func connect(t *testing.T, endpoint pg.Endpoint) (conn *pgx.Conn) {
	pgtest.Eventually(t, func() (err error) {
		conn, err = endpoint.Connect(t.Context())
		return err
	})
	t.Cleanup(func() { pg.Close(conn) })
	return conn
}

// sideBySide runs cases that mostly wait all at once, whatever -parallel allows.
func sideBySide[T any](t *testing.T, cases map[string]T, run func(*testing.T, T)) {
	var running sync.WaitGroup
	for name, c := range cases {
		running.Go(func() { t.Run(name, func(t *testing.T) { run(t, c) }) })
	}
	running.Wait()
}

// then is a reader that acts, and is empty.
type then func()

func (act then) Read([]byte) (int, error) { act(); return 0, io.EOF }

type endlessRows struct{}

func (endlessRows) Read(data []byte) (int, error) {
	return copy(data, strings.Repeat("x\n", len(data)/2)), nil
}

type onWrite func()

func (act onWrite) Write(data []byte) (int, error) { act(); return len(data), nil }

func execute(ctx context.Context, conn *pgx.Conn, sql string) error {
	_, err := conn.Exec(ctx, sql)
	return err
}

func copyIn(ctx context.Context, conn *pgx.Conn, parts ...io.Reader) error {
	_, err := conn.PgConn().CopyFrom(ctx, io.MultiReader(parts...), "COPY sink FROM STDIN")
	return err
}

func TestASilentConnectionIsGivenUpAndItsSessionEnded(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("CREATE ROLE quiet LOGIN; CREATE VIEW sink AS SELECT ''::text a; GRANT ALL ON sink TO quiet;" +
		"CREATE FUNCTION drop_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';" +
		"CREATE TRIGGER t INSTEAD OF INSERT ON sink FOR EACH ROW EXECUTE FUNCTION drop_row()")
	type stage func(ctx context.Context, conn *pgx.Conn, p *proxy.Proxy) error
	sideBySide(t, map[string]stage{
		"request": func(ctx context.Context, conn *pgx.Conn, p *proxy.Proxy) error {
			p.Silence(proxy.ToServer)
			return execute(ctx, conn, "SELECT")
		},
		"reply": func(ctx context.Context, conn *pgx.Conn, p *proxy.Proxy) error {
			p.Silence(proxy.ToClient)
			return execute(ctx, conn, "SELECT")
		},
		"rows out": func(ctx context.Context, conn *pgx.Conn, p *proxy.Proxy) error {
			_, err := conn.PgConn().CopyTo(ctx, onWrite(func() { p.Silence(proxy.ToClient) }),
				"COPY (SELECT repeat('x', 10000) FROM generate_series(1, 100000)) TO STDOUT")
			return err
		},
		"rows in": func(ctx context.Context, conn *pgx.Conn, p *proxy.Proxy) error {
			return copyIn(ctx, conn, then(func() { p.Silence(proxy.BothWays) }), endlessRows{})
		},
		"end of the rows": func(ctx context.Context, conn *pgx.Conn, p *proxy.Proxy) error {
			return copyIn(ctx, conn, then(func() {
				db.Await(fmt.Sprint("SELECT count(*) FROM pg_stat_progress_copy WHERE pid = ", conn.PgConn().PID()), "1")
				p.Silence(proxy.BothWays)
			}))
		},
		"session gone": func(ctx context.Context, conn *pgx.Conn, p *proxy.Proxy) error {
			p.Silence(proxy.BothWays)
			db.Exec(fmt.Sprintf("SELECT pg_terminate_backend(%d)", conn.PgConn().PID()))
			return execute(ctx, conn, "SELECT")
		},
		"machine gone": func(ctx context.Context, conn *pgx.Conn, p *proxy.Proxy) error {
			p.Vanish()
			defer p.Mend()
			return execute(ctx, conn, "SELECT pg_sleep(1000)")
		},
	}, func(t *testing.T, wait stage) {
		p, endpoint := route(t, db, db.URLAs("quiet"))
		conn, idle := connect(t, endpoint), connect(t, endpoint)
		ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience/2)
		defer cancel()
		pgtest.Must(t, execute(ctx, conn, "SET search_path = public; BEGIN"))
		err := wait(ctx, conn, p)
		explained := strings.Contains(fmt.Sprint(err), fmt.Sprintf("127.0.0.1:%d was silent", p.Port))
		if !pg.Unavailable(err) || ctx.Err() != nil || !explained && !errors.Is(err, pgconn.ErrConnClosed) {
			t.Fatalf("got %v", err)
		}
		pg.Close(idle) // into the silence
		successor := connect(t, endpoint)
		db.Await(fmt.Sprintf("SELECT string_agg(pid::text, ' ') FROM pg_stat_activity WHERE pid IN (%d, %d, %d)",
			conn.PgConn().PID(), idle.PgConn().PID(), successor.PgConn().PID()), fmt.Sprint(successor.PgConn().PID()))
	})
}

func TestALongWaitOnALiveServerIsNotCutShort(t *testing.T) {
	const long = 12 * time.Second
	db := pgtest.Source(t)
	db.Exec("CREATE ROLE crowded LOGIN CONNECTION LIMIT 1; CREATE TABLE sink (a text)")
	type wait struct {
		role string
		run  func(context.Context, *pgx.Conn) error
	}
	work := func(ctx context.Context, conn *pgx.Conn) error {
		return execute(ctx, conn, fmt.Sprintf("SELECT pg_sleep(%f)", long.Seconds()))
	}
	sideBySide(t, map[string]wait{
		"statement":      {"postgres", work},
		"no room to ask": {"crowded", work},
		"rows come late": {"postgres", func(ctx context.Context, conn *pgx.Conn) error {
			return copyIn(ctx, conn, strings.NewReader("a\n"), then(func() { time.Sleep(long) }))
		}},
		"idle": {"postgres", func(ctx context.Context, conn *pgx.Conn) error {
			time.Sleep(long)
			return conn.Ping(ctx)
		}},
	}, func(t *testing.T, c wait) {
		endpoint, err := pg.ParseEndpoint("db", db.URLAs(c.role)+"&connect_timeout=2")
		pgtest.Must(t, err)
		conn := connect(t, endpoint)
		pgtest.Must(t, execute(t.Context(), conn, "SET search_path = public"))
		pgtest.Must(t, c.run(t.Context(), conn))
	})
}

func TestASilentHostLeavesTimeForTheNext(t *testing.T) {
	db := pgtest.Source(t)
	p, _ := route(t, db, db.URL())
	p.Vanish()
	silent := fmt.Sprintf("127.0.0.1:%d", p.Port)
	endpoint, err := pg.ParseEndpoint("db", strings.Replace(db.URL(), "@", "@"+silent+",", 1)+"&connect_timeout=1000")
	pgtest.Must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	pgtest.Must(t, endpoint.Briefly(ctx, func(*pgx.Conn) error { return nil }))

	// With no deadline it would wait out connect_timeout, had it not learned to ask that host last.
	conn, err := endpoint.ConnectWith(t.Context(), nil)
	pgtest.Must(t, err)
	pg.Close(conn)

	closed, _ := route(t, db, db.URL())
	closed.Cut()
	endpoint, err = pg.ParseEndpoint("db", fmt.Sprintf("postgres://127.0.0.1:%d,%s/x?connect_timeout=1", closed.Port, silent))
	pgtest.Must(t, err)
	_, err = endpoint.Connect(t.Context())
	if text := fmt.Sprint(err); !strings.Contains(text, silent+": it did not answer in time") || strings.Contains(text, "tls") {
		t.Errorf("got %v", err)
	}
}
