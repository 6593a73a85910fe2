package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/localpg"
	"waybill/internal/pg"
)

// stage is what scenes play on. After the first failure its methods do
// nothing, so that a scene reads as a script.
type stage struct {
	ctx        context.Context // the present scene's
	east, west *localpg.Server
	shop       *shop

	program   string
	dir       string // where commands run
	out       io.Writer
	variables map[string]string // the databases' URLs, by the names that commands and files use
	cleanups  []func() error
	err       error
	failed    bool // err ended the demo, and was no interruption
}

// database is known to commands and files as $NAME.
type database struct{ name, url string }

func (s *stage) fail(err error) {
	if s.err == nil {
		s.err = err
	}
}

func (s *stage) atEnd(cleanup func() error) { s.cleanups = append(s.cleanups, cleanup) }

func (s *stage) clear() (err error) {
	for _, cleanup := range slices.Backward(s.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}

// say narrates.
func (s *stage) say(format string, arguments ...any) {
	if s.err == nil {
		fmt.Fprintf(s.out, format+"\n", arguments...)
	}
}

// show prints what a command or a file holds.
func (s *stage) show(text string) {
	for line := range strings.Lines(text) {
		s.say("    %s", strings.TrimRight(line, "\n"))
	}
}

// check is a claim of the demo's.
func (s *stage) check(holds bool, format string, arguments ...any) {
	if !holds {
		s.fail(fmt.Errorf("this does not hold: "+format, arguments...))
	}
	s.say("  ok: "+format, arguments...)
}

// create makes a database.
func (s *stage) create(server *localpg.Server, name string) database {
	s.exec(database{url: server.URL("postgres")}, "CREATE DATABASE "+pg.Ident(name))
	s.variables[strings.ToUpper(name)] = server.URL(name)
	return database{name, server.URL(name)}
}

// file writes and shows a file in the folder where commands run.
func (s *stage) file(name, text string) {
	s.fail(os.WriteFile(filepath.Join(s.dir, name), []byte(text), 0o600))
	s.say("  $ cat %s", name)
	s.show(text)
}

// sql shows a statement, and runs it.
func (s *stage) sql(db database, sql string) {
	s.say("  %s=# %s;", db.name, sql)
	s.exec(db, sql)
}

// exec runs statements unseen.
func (s *stage) exec(db database, sql string) {
	s.connected(db, func(conn *pgx.Conn) error {
		_, err := conn.Exec(s.ctx, sql)
		return err
	})
}

// value is the one value that a query yields, as text.
func (s *stage) value(db database, sql string) (value string) {
	s.connected(db, func(conn *pgx.Conn) error {
		return conn.QueryRow(s.ctx, "SELECT concat(("+sql+"))").Scan(&value)
	})
	return value
}

// await polls a query until it yields true.
func (s *stage) await(db database, sql string) {
	for s.err == nil && s.value(db, sql) != "t" {
		s.fail(pg.Sleep(s.ctx, 50*time.Millisecond))
	}
}

// digest stands for a table's rows, by no code of Waybill's.
func (s *stage) digest(db database, table string) string {
	return s.value(db, "SELECT md5(string_agg(t::text, ',' ORDER BY t::text)) FROM "+table+" t")
}

func (s *stage) connected(db database, use func(*pgx.Conn) error) {
	if s.err != nil {
		return
	}
	conn, err := pgx.Connect(s.ctx, db.url)
	if err == nil {
		defer pg.Close(conn)
		err = use(conn)
	}
	s.fail(err)
}
