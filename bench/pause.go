package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"waybill/internal/config"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/test/proxy"
)

func init() {
	register(
		workload{name: "pause", family: "switchover", about: "the pause in writes, with one table",
			run: upgrade{databases: 1, tables: 1, goal: 0.25}.run},
		workload{name: "pause-tables", family: "switchover", about: "the same with 2,000 tables",
			run: upgrade{databases: 1, tables: 2000, goal: 1}.run},
		workload{name: "pause-far", family: "switchover", about: "the same with 200 tables, and the source 50 ms away",
			run: upgrade{databases: 1, tables: 200, distance: 50 * time.Millisecond, goal: 1.5}.run},
		workload{name: "pause-pooled", family: "switchover", about: "the same with three databases behind PgBouncer",
			run: upgrade{databases: 3, tables: 1, pooled: true, goal: 1}.run},
	)
}

// upgrade is a server that switches over and back, while a client writes to each of its databases.
type upgrade struct {
	databases, tables int
	distance          time.Duration // Waybill's round trip to the source
	pooled            bool
	goal              float64 // seconds
}

func (u upgrade) run(ctx context.Context, e *env) (err error) {
	links, err := u.create(ctx, e)
	if err != nil {
		return err
	}
	file, err := u.describe(e, links)
	if err != nil {
		return err
	}
	address, hooks, err := u.route(e)
	if err != nil {
		return err
	}
	waybill := func(arguments ...string) error {
		_, err := e.waybill(ctx, slices.Concat(arguments, []string{"-c", file})...)
		return err
	}
	node, err := e.start(ctx, "run", "-c", file, "--listen", "off")
	if err != nil {
		return err
	}
	clients := make([]*client, len(links))
	for i, r := range links {
		clients[i] = &client{url: fmt.Sprintf(address, r.from.name), reconnects: !u.pooled}
	}
	// There and back must alternate, so the two are no contest's contenders.
	var there, back []time.Duration
	turn := func(pauses *[]time.Duration, flags ...string) error {
		if err := waybill("verify"); err != nil { // or the node's own first verification would fall into the pause
			return err
		}
		pause, err := longestPause(ctx, clients, func() error { return waybill(slices.Concat([]string{"switchover"}, hooks, flags)...) })
		*pauses = append(*pauses, pause)
		return errors.Join(err, waybill("wait"))
	}
	err = waybill("wait")
	for run := 0; run < e.runs && err == nil; run++ {
		if err = turn(&there); err == nil {
			err = turn(&back, "--back")
		}
	}
	if _, errNode := node.stop(); err != nil || errNode != nil {
		return errors.Join(err, errNode)
	}
	for i, r := range links {
		if err := clients[i].requireStored(ctx, r); err != nil {
			return err
		}
	}
	e.atMost("longest pause that a client felt", median(there).Seconds(), " s", u.goal)
	e.atMost("on the way back", median(back).Seconds(), " s")
	err = waybill("drop", "--all")
	for _, r := range links {
		err = errors.Join(err, r.from.drop(ctx), r.to.drop(ctx))
	}
	return err
}

// create makes the sources. Waybill makes the targets, under the same names.
func (u upgrade) create(ctx context.Context, e *env) (links []replica, err error) {
	for range u.databases {
		from, err := e.newDB(ctx, e.source)
		if err != nil {
			return nil, err
		}
		err = from.exec(ctx, quickly, forEach(e.scaled(u.tables), "CREATE TABLE t%s (id bigserial PRIMARY KEY, n int)"))
		if err != nil {
			return nil, err
		}
		links = append(links, replica{e, from, &db{e.target, from.name}})
	}
	return links, nil
}

// describe writes the links' file.
func (u upgrade) describe(e *env, links []replica) (file string, err error) {
	source := *e.source
	if u.distance > 0 {
		if source.proxy, err = proxy.New(source.Port); err != nil {
			return "", err
		}
		source.proxy.SetRoundTrip(u.distance)
		e.atEnd(func() error { source.proxy.Close(); return nil })
	}
	var drafts []config.DraftLink
	for _, r := range links {
		from := db{&source, r.from.name}
		drafts = append(drafts, config.DraftLink{Name: from.name, From: from.url(), To: r.to.url()})
	}
	file = filepath.Join(e.dir, e.workload+".yaml")
	return file, os.WriteFile(file, config.Draft(drafts), 0o600)
}

// route returns the clients' address, with a %s for the database, and the hooks that make it follow the writer.
func (u upgrade) route(e *env) (address string, hooks []string, err error) {
	if !u.pooled {
		const both = "postgres://postgres@127.0.0.1:%d,127.0.0.1:%d/%%s?sslmode=disable&target_session_attrs=read-write"
		return fmt.Sprintf(both, e.source.Port, e.target.Port), nil, nil
	}
	port, file, stop, err := pgtest.StartPgBouncer(e.source.Server, "transaction")
	if err != nil {
		return "", nil, err
	}
	e.atEnd(func() error { stop(); return nil })
	address = fmt.Sprintf("postgres://postgres@127.0.0.1:%d/%%s?sslmode=disable", port)
	fill := strings.NewReplacer("PSQL", fmt.Sprintf("%q %q -Xq", e.install.Path("psql"), fmt.Sprintf(address, "pgbouncer")),
		"INI", fmt.Sprintf("%q", file)).Replace
	const repoint = `text=$(sed "s/port=$WAYBILL_FROM_PORT /port=$WAYBILL_TO_PORT /" INI) && echo "$text" >INI`
	return address, []string{
		"--before-fence", fill("PSQL -c PAUSE"),
		"--after-open", fill(repoint + " && PSQL -c RELOAD -c RESUME"),
		"--on-abort", fill("PSQL -c RESUME"),
	}, nil
}

// longestPause is the longest time between two commits of one client, while switchover runs.
func longestPause(ctx context.Context, clients []*client, switchover func() error) (time.Duration, error) {
	group, ctx := errgroup.WithContext(ctx)
	switched := make(chan struct{})
	pauses := make([]time.Duration, len(clients))
	for i, c := range clients {
		group.Go(func() (err error) {
			pauses[i], err = c.write(ctx, switched)
			return err
		})
	}
	group.Go(func() error {
		defer close(switched)
		return errors.Join(pg.Sleep(ctx, time.Second), switchover())
	})
	err := group.Wait()
	return slices.Max(pauses), err
}

const (
	writeInterval = time.Second / 500
	retryInterval = 10 * time.Millisecond

	readOnly, terminated = "25006", "57P01"
)

// client is an application that knows nothing of Waybill.
type client struct {
	url          string
	reconnects   bool // when it finds its server read-only; behind a pooler, any error is a failure
	acknowledged int
}

// write goes on until its first commit after done is closed, and returns the longest time between two.
func (c *client) write(ctx context.Context, done <-chan struct{}) (longest time.Duration, err error) {
	var conn *pgx.Conn
	defer func() { pg.Close(conn) }()
	tick := time.NewTicker(writeInterval)
	defer tick.Stop()
	for last := time.Now(); ; {
		if conn == nil {
			conn, err = pgx.Connect(ctx, c.url)
		}
		if err == nil {
			_, err = conn.Exec(ctx, "INSERT INTO t1 (n) VALUES (1)")
		}
		if err != nil {
			refused := conn == nil || pg.Code(err) == readOnly || pg.Code(err) == terminated
			if !c.reconnects || !refused || time.Since(last) > patience || pg.Sleep(ctx, retryInterval) != nil {
				return longest, err
			}
			pg.Close(conn)
			conn = nil
			continue
		}
		c.acknowledged++
		longest, last = max(longest, time.Since(last)), time.Now()
		select {
		case <-done:
			return longest, nil
		case <-tick.C:
		}
	}
}

// requireStored checks that both sides have each acknowledged row, and no other.
func (c *client) requireStored(ctx context.Context, r replica) error {
	var stored int
	if err := r.from.scan(ctx, "SELECT count(*) FROM t1", &stored); err != nil {
		return err
	}
	if stored != c.acknowledged {
		return fmt.Errorf("%d commits were acknowledged, and %s has %d", c.acknowledged, r.from.name, stored)
	}
	return requireEqual(ctx, []string{"t1"}, r.from, r.to)
}
