package apply

import (
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// source is a database whose changes a test reads from a real slot.
type source struct {
	*pgtest.DB
	t *testing.T
}

func newSource(t *testing.T, db *pgtest.DB, setup string) source {
	t.Helper()
	db.Exec(setup)
	if db.Value("SELECT current_setting('server_version_num')::int >= 180000") == "t" {
		db.Exec("CREATE PUBLICATION everything FOR ALL TABLES WITH (publish_generated_columns = stored)")
	} else {
		db.Exec("CREATE PUBLICATION everything FOR ALL TABLES")
	}
	db.Exec("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')")
	return source{db, t}
}

type recorder struct{ changes []change.Change }

func (*recorder) Begin(change.Txn) error { return nil }
func (*recorder) Commit() error          { return nil }
func (*recorder) Idle() error            { return nil }
func (r *recorder) Change(c change.Change) error {
	r.changes = append(r.changes, c)
	return nil
}

// peek returns the changes since the last advance.
func (s source) peek(format change.Kind) []change.Change {
	s.t.Helper()
	var r recorder
	stream := capture.Stream{Source: s.Endpoint("source"), Slot: s.Name, Publication: "everything", SpoolDir: s.t.TempDir(), Binary: format == change.Binary}
	pgtest.Must(s.t, stream.Peek(s.t.Context(), &r))
	return r.changes
}

func (s source) advance() {
	s.Exec("SELECT pg_replication_slot_advance(current_database(), pg_current_wal_lsn())")
}

// changes runs SQL, and returns what it changed, in binary.
func (s source) changes(sql string) []change.Change {
	s.t.Helper()
	s.Exec(sql)
	defer s.advance()
	return s.peek(change.Binary)
}

// target is a database with a Writer in replica mode.
type target struct {
	*pgtest.DB
	*Writer
	t      *testing.T
	conn   *pgx.Conn
	tables map[*change.Relation]*Table
	where  string
}

func newTarget(t *testing.T, setup string) *target {
	t.Helper()
	db := pgtest.Target(t)
	db.Exec(setup)
	return connectTarget(t, db, "SET session_replication_role = replica")
}

func connectTarget(t *testing.T, db *pgtest.DB, session string) *target {
	t.Helper()
	conn := db.Connect()
	_, err := conn.Exec(t.Context(), session)
	pgtest.Must(t, err)
	writer := NewWriter(conn, session == pg.ReplicaModeSQL)
	return &target{DB: db, Writer: writer, t: t, conn: conn, tables: map[*change.Relation]*Table{}}
}

// pair makes a source and a target that start out the same.
func pair(t *testing.T, setup string) (source, *target) {
	t.Helper()
	return newSource(t, pgtest.Source(t), setup), newTarget(t, setup)
}

func (g *target) bind(relation *change.Relation) (*Table, error) {
	described, err := pg.LoadTable(g.t.Context(), g.conn, pg.Name{Schema: relation.Schema, Name: relation.Name})
	if err != nil {
		return nil, err
	}
	return Bind(relation, described, g.where)
}

func (g *target) fill(b *Batch, changes []change.Change) *Batch {
	g.t.Helper()
	for _, c := range changes {
		if g.tables[c.Relation] == nil {
			table, err := g.bind(c.Relation)
			pgtest.Must(g.t, err)
			g.tables[c.Relation] = table
		}
		b.Add(g.tables[c.Relation], c)
	}
	return b
}

func (g *target) try(changes []change.Change) error {
	g.t.Helper()
	return g.Apply(g.t.Context(), nil, g.fill(NewBatch(), changes), nil)
}

func (g *target) apply(changes []change.Change) {
	g.t.Helper()
	pgtest.Must(g.t, g.try(changes))
}
