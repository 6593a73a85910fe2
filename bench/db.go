package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"waybill/internal/pg"
)

// patience bounds a wait that only a failure would exhaust, even at ten times the usual size.
const patience = 20 * time.Minute

// db is a database. The bench's own statements reach it directly, each call on a new connection.
type db struct {
	server *server
	name   string
}

// newDB creates an empty database.
func (e *env) newDB(ctx context.Context, on *server) (*db, error) {
	e.serial++
	d := &db{on, fmt.Sprintf("bench_%d", e.serial)}
	return d, on.admin().exec(ctx, "CREATE DATABASE "+d.name)
}

func (s *server) admin() *db { return &db{s, "postgres"} }

func (d *db) drop(ctx context.Context) error {
	return d.server.admin().exec(ctx, "DROP DATABASE "+d.name+" WITH (FORCE)")
}

// url is the address for contenders: it obeys -delay and -tls.
func (d *db) url() string { return d.urlFrom(false) }

func (d *db) urlFrom(nearby bool) string {
	url := d.directURL()
	if d.server.proxy != nil && !nearby {
		url = d.server.proxy.Via(url)
	}
	if d.server.tls {
		url = strings.Replace(url, "sslmode=disable", "sslmode=require", 1)
	}
	return url
}

func (d *db) directURL() string { return d.server.URL(d.name) }

func (d *db) connect(ctx context.Context) (*pgx.Conn, error) { return pgx.Connect(ctx, d.directURL()) }

// exec runs each string as a transaction of its own, all in one session.
func (d *db) exec(ctx context.Context, statements ...string) error {
	conn, err := d.connect(ctx)
	if err != nil {
		return err
	}
	defer pg.Close(conn)
	for _, sql := range statements {
		if _, err := conn.Exec(ctx, sql); err != nil {
			return fmt.Errorf("%.80s: %w", sql, err)
		}
	}
	return nil
}

// scan reads one row.
func (d *db) scan(ctx context.Context, sql string, into ...any) error {
	conn, err := d.connect(ctx)
	if err != nil {
		return err
	}
	defer pg.Close(conn)
	return conn.QueryRow(ctx, sql).Scan(into...)
}

// await polls a boolean query until it is true.
func (d *db) await(ctx context.Context, sql string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("%s is still false", sql))
	defer cancel()
	conn, err := d.connect(ctx)
	if err != nil {
		return err
	}
	defer pg.Close(conn)
	for {
		var done bool
		if err := conn.QueryRow(ctx, sql).Scan(&done); err != nil || done {
			return err
		}
		if err := pg.Sleep(ctx, 10*time.Millisecond); err != nil {
			return err
		}
	}
}

func (e *env) psql(ctx context.Context, d *db, sql string) *exec.Cmd {
	return e.program(ctx, "psql", "-X", "-q", "-d", d.url(), "-c", sql)
}

// pipe copies a table from one psql to another.
func (e *env) pipe(ctx context.Context, from, to *db, fromTable, toTable string) error {
	reader, writer, err := os.Pipe()
	if err != nil {
		return err
	}
	out, in := e.psql(ctx, from, "COPY "+fromTable+" TO STDOUT (FORMAT binary)"), e.psql(ctx, to, "COPY "+toTable+" FROM STDIN (FORMAT binary)")
	out.Stdout, in.Stdin = writer, reader
	if err := errors.Join(out.Start(), writer.Close()); err != nil {
		return err
	}
	_, err = output(in)
	return errors.Join(err, reader.Close(), out.Wait())
}

// each runs work on every database at once.
func each(dbs []*db, work func(i int, d *db) error) error {
	var group errgroup.Group
	for i, d := range dbs {
		group.Go(func() error { return work(i, d) })
	}
	return group.Wait()
}

// requireEqual checks by plain SQL that tables hold the same rows in every database.
func requireEqual(ctx context.Context, tables []string, dbs ...*db) error {
	for _, table := range tables {
		digests := make([]string, len(dbs))
		if err := each(dbs, func(i int, d *db) error {
			return d.scan(ctx, "SELECT concat(count(*), ' rows, hash ', sum(hashtextextended(t::text, 0))) FROM "+table+" t", &digests[i])
		}); err != nil {
			return err
		}
		for i, digest := range digests {
			if digest != digests[0] {
				return fmt.Errorf("%s has %s in %s, but %s in %s", table, digests[0], dbs[0].name, digest, dbs[i].name)
			}
		}
	}
	return nil
}
