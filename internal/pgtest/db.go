package pgtest

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/localpg"
	"waybill/internal/pg"
)

// DB is a database that lasts for one test. Its Exec and Query work as an
// application would, in schema public, and fail the test on any error.
type DB struct {
	Server *localpg.Server
	Name   string

	t    testing.TB
	mu   sync.Mutex
	conn *pgx.Conn
}

var databases atomic.Int64

// NewDB creates a database. options go at the end of CREATE DATABASE.
func NewDB(t testing.TB, server *localpg.Server, options ...string) *DB {
	t.Helper()
	name := fmt.Sprintf("db_%d", databases.Add(1))
	admin := Open(t, server, "postgres")
	if server.Install.Major >= 15 {
		// By default the template goes through the WAL, which every other test's slot would have to read.
		options = append(options, "STRATEGY file_copy")
	}
	admin.Exec("CREATE DATABASE " + name + " TEMPLATE template0 " + strings.Join(options, " "))
	admin.disconnect()
	t.Cleanup(func() {
		// Only to free slots and disk: the test may have stopped the server, or left a prepared transaction.
		// A DROP DATABASE that waits has a transaction id, and so would hold up every other test's new slot.
		_ = admin.Try("SET statement_timeout = '15s'")
		_ = admin.Try(`SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '` + name + `';
			SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = '` + name + `'`)
		_ = admin.Try("DROP DATABASE " + name + " WITH (FORCE)")
	})
	return Open(t, server, name)
}

// Open addresses a database that exists already, such as one on a standby.
func Open(t testing.TB, server *localpg.Server, name string) *DB {
	db := &DB{Server: server, Name: name, t: t}
	t.Cleanup(db.disconnect)
	return db
}

// URL addresses the database as its superuser.
func (db *DB) URL() string { return db.Server.URL(db.Name) }

// URLAs addresses the database as another role.
func (db *DB) URLAs(role string) string {
	return strings.Replace(db.URL(), "postgres@", role+"@", 1)
}

// Endpoint is the database as a shard with the given name.
func (db *DB) Endpoint(name string) pg.Endpoint {
	db.t.Helper()
	endpoint, err := pg.ParseEndpoint(name, db.URL())
	Must(db.t, err)
	return endpoint
}

// Connect opens a connection as Waybill does. It is closed when the test ends.
func (db *DB) Connect() *pgx.Conn {
	db.t.Helper()
	conn, err := db.Endpoint(db.Name).Connect(context.Background())
	Must(db.t, err)
	db.t.Cleanup(func() { pg.Close(conn) })
	return conn
}

// Session returns the database with a connection of its own, for a concurrent transaction.
func (db *DB) Session() *DB { return Open(db.t, db.Server, db.Name) }

// Exec runs statements. Several in one string make one transaction.
func (db *DB) Exec(sql string) {
	db.t.Helper()
	db.Query(sql)
}

// Try runs statements and returns their error.
func (db *DB) Try(sql string) error {
	_, err := db.TryQuery(sql)
	return err
}

// Query returns the last statement's rows as text, with | between columns and NULL for nulls.
func (db *DB) Query(sql string) []string {
	db.t.Helper()
	rows, err := db.TryQuery(sql)
	if err != nil {
		db.t.Fatalf("%s: %v\n%s", db.Name, err, sql)
	}
	return rows
}

// Value is Query's rows joined by newlines.
func (db *DB) Value(sql string) string {
	db.t.Helper()
	return strings.Join(db.Query(sql), "\n")
}

// TryQuery is Query that returns its error. It reconnects after a server restart.
func (db *DB) TryQuery(sql string) ([]string, error) {
	db.mu.Lock()
	defer db.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	if err := db.ensureConnected(ctx); err != nil {
		return nil, err
	}
	results, err := db.conn.PgConn().Exec(ctx, sql).ReadAll()
	if err != nil || len(results) == 0 {
		return nil, err
	}
	var lines []string
	for _, row := range results[len(results)-1].Rows {
		fields := make([]string, len(row))
		for i, field := range row {
			if fields[i] = string(field); field == nil {
				fields[i] = "NULL"
			}
		}
		lines = append(lines, strings.Join(fields, "|"))
	}
	return lines, nil
}

func (db *DB) ensureConnected(ctx context.Context) error {
	// A connection lost inside a transaction must fail the next statement, not start afresh.
	if db.conn != nil && !db.conn.IsClosed() && (db.conn.PgConn().TxStatus() != 'I' || db.conn.Ping(ctx) == nil) {
		return nil
	}
	pg.Close(db.conn)
	endpoint, err := pg.ParseEndpoint(db.Name, db.URL()+"&application_name=test")
	if err != nil {
		return err
	}
	if db.conn, err = endpoint.Connect(ctx); err != nil {
		return err
	}
	_, err = db.conn.Exec(ctx, "SET search_path = public; RESET row_security; RESET check_function_bodies; RESET waybill.session")
	return err
}

func (db *DB) disconnect() {
	db.mu.Lock()
	defer db.mu.Unlock()
	pg.Close(db.conn)
	db.conn = nil
}

// SilenceOwners makes the owners of the database's jobs look frozen: their reports no longer count as signs of life.
func (db *DB) SilenceOwners() {
	db.Exec(`CREATE FUNCTION silence() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN new.seen_at := old.seen_at; RETURN new; END';
		CREATE TRIGGER silence BEFORE UPDATE ON waybill.job_status FOR EACH ROW EXECUTE FUNCTION silence()`)
}

// NeedsDump creates empty tables for which a first copy runs pg_dump.
const NeedsDump = "CREATE TABLE ancestor (id int PRIMARY KEY); CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (ancestor);"
