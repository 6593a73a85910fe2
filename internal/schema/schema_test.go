package schema

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/schema/schematest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// lane drives a Mirror as a link would, but reads the events from the log table.
type lane struct {
	t              *testing.T
	ctx            context.Context
	source, target *pgtest.DB
	from, to       *pgx.Conn
	origin         pg.Endpoint
	endpoint       pg.Endpoint
	options        MirrorOptions
	mirror         *Mirror
}

func newLane(t *testing.T, source, target *pgtest.DB) *lane {
	l := &lane{t: t, ctx: t.Context(), source: source, target: target, from: source.Connect(), to: target.Connect(),
		origin: source.Endpoint("source"), endpoint: target.Endpoint("target"), options: MirrorOptions{Link: "link", Source: "s1", Sources: []string{"s1"}}}
	_, err := pg.EnterReplicaMode(l.ctx, l.to)
	pgtest.Must(t, err)
	return l
}

// started is a lane between new databases, past the first copy of a schema and its rows.
func started(t *testing.T, schema string) *lane {
	l := newLane(t, pgtest.Source(t), pgtest.Target(t))
	l.source.Exec(schema)
	l.start()
	return l
}

func (l *lane) open() {
	l.t.Helper()
	var err error
	pgtest.Must(l.t, pg.Migrate(l.ctx, l.to, MirrorComponent))
	l.mirror, err = OpenMirror(l.ctx, l.to, l.options)
	pgtest.Must(l.t, err)
}

func (l *lane) install() {
	l.t.Helper()
	_, err := Install(l.ctx, l.from)
	pgtest.Must(l.t, err)
}

func (l *lane) create() error {
	l.t.Helper()
	l.open()
	return l.mirror.Create(l.ctx, l.catalog(), func() (*Script, error) { return Dump(l.ctx, l.origin, "", l.options.Selection) })
}

func (l *lane) start() {
	l.t.Helper()
	l.install()
	pgtest.Must(l.t, l.create())
	for _, leaf := range l.mirror.Leaves() {
		l.copyRows(leaf.OID)
	}
	pgtest.Must(l.t, l.mirror.Finish(l.ctx, l.endpoint))
}

func (l *lane) catalog() *Catalog {
	l.t.Helper()
	catalog, err := Describe(l.ctx, l.from, l.options.Selection)
	pgtest.Must(l.t, err)
	return catalog
}

// events takes what the trigger has logged.
func (l *lane) events() []Event {
	l.t.Helper()
	rows, _ := l.from.Query(l.ctx, "SELECT event FROM waybill.ddl_log ORDER BY xmin::text::int8, cmin::text::int8") // its ids are random
	relation := &change.Relation{Columns: []change.Column{{Name: "id"}, {Name: "event"}}}
	events, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (Event, error) {
		return DecodeEvent(relation, change.NewTuple(change.Value{Kind: change.Null}, change.Value{Kind: change.Text, Data: row.RawValues()[0]}))
	})
	pgtest.Must(l.t, err)
	pgtest.Must(l.t, PruneLog(l.ctx, l.from))
	return events
}

func (l *lane) tryApply(events []Event) (effects Effects, err error) {
	err = pgx.BeginFunc(l.ctx, l.to, func(pgx.Tx) error {
		effects, err = l.mirror.Apply(l.ctx, events)
		return err
	})
	return effects, err
}

// apply runs statements on the source, and follows their events.
func (l *lane) apply(statements ...string) Effects {
	l.t.Helper()
	var total Effects
	for _, sql := range statements {
		l.source.Exec(sql)
		effects, err := l.tryApply(l.events())
		if err != nil {
			l.t.Fatalf("%s: %v", sql, err)
		}
		total.merge(effects)
	}
	return total
}

// converge runs statements on the source, and follows them by the catalogs alone.
func (l *lane) converge(statements ...string) Effects {
	l.t.Helper()
	for _, sql := range statements {
		l.source.Exec(sql)
	}
	l.events()
	effects, err := l.mirror.Converge(l.ctx, l.catalog())
	pgtest.Must(l.t, err)
	return effects
}

// reconcile copies the stale tables' rows, and only those, and settles.
func (l *lane) reconcile(effects Effects) {
	l.t.Helper()
	for _, oid := range effects.Stale {
		l.copyRows(oid)
	}
	pgtest.Must(l.t, l.mirror.Settle(l.ctx))
}

func (l *lane) copyRows(oid change.OID) {
	l.t.Helper()
	leaf, ok := l.mirror.Table(oid)
	if !ok {
		return
	}
	table, err := pg.LoadTable(l.ctx, l.to, leaf.Name)
	pgtest.Must(l.t, err)
	from, err := pg.LoadTable(l.ctx, l.from, leaf.Name)
	pgtest.Must(l.t, err)
	// Only rows that differ are written: an old one may break a check that is not valid.
	columns := pg.Idents(slices.DeleteFunc(table.Stored(), func(c string) bool { return from.Column(c) == nil }))
	expand := strings.NewReplacer("$table", leaf.Name.SQL(), "($columns)", listed(columns), "$columns", columns, "$row", "ROW("+columns+")::text").Replace
	var rows strings.Builder
	_, err = l.from.PgConn().CopyTo(l.ctx, &rows, expand("COPY (SELECT $columns FROM ONLY $table) TO STDOUT"))
	pgtest.Must(l.t, err)
	_, err = l.to.PgConn().CopyFrom(l.ctx, strings.NewReader(rows.String()), expand(`
		CREATE TEMP TABLE incoming ON COMMIT DROP AS SELECT $columns FROM $table LIMIT 0; COPY incoming FROM STDIN;
		CREATE TEMP TABLE differing ON COMMIT DROP AS SELECT r FROM (
			SELECT $row, 1 FROM incoming UNION ALL SELECT $row, -1 FROM ONLY $table) x(r, n) GROUP BY r HAVING sum(n) <> 0;
		DELETE FROM ONLY $table WHERE $row IN (TABLE differing);
		INSERT INTO $table ($columns) OVERRIDING SYSTEM VALUE SELECT * FROM incoming WHERE $row IN (TABLE differing)`))
	pgtest.Must(l.t, err)
}

func listed(columns string) string {
	if columns == "" {
		return ""
	}
	return "(" + columns + ")"
}

func (l *lane) staleNames(effects Effects) string {
	var names []string
	for _, oid := range effects.Stale {
		if leaf, ok := l.mirror.Table(oid); ok {
			names = append(names, leaf.Name.Name)
		}
	}
	slices.Sort(names)
	return strings.Join(names, " ")
}

func (l *lane) notFollowed() string {
	l.t.Helper()
	problems, err := NotFollowed(l.ctx, l.to, l.options.Link, nil)
	pgtest.Must(l.t, err)
	return strings.Join(problems.Lines, "\n")
}

// requireEqual compares the two sides by pg_dump and by their rows.
func (l *lane) requireEqual() {
	l.t.Helper()
	if problems := l.notFollowed(); problems != "" {
		l.t.Fatalf("not followed:\n%s", problems)
	}
	schematest.Equal(l.t, l.source, l.target)
	pgtest.Equal(l.t, l.source, l.target)
	l.requireNoFinding()
}

// newRole makes a role, with a name of its own, on the servers of the given databases.
func newRole(t *testing.T, options string, dbs ...*pgtest.DB) string {
	role := "role_" + dbs[0].Name
	for _, db := range dbs {
		db.Exec("DO $$ BEGIN CREATE ROLE " + role + " " + options + "; EXCEPTION WHEN duplicate_object THEN END $$")
	}
	return role
}

func connectAs(t *testing.T, db *pgtest.DB, role string) (pg.Endpoint, *pgx.Conn) {
	t.Helper()
	endpoint, err := pg.ParseEndpoint(role, db.URLAs(role))
	pgtest.Must(t, err)
	conn, err := endpoint.Connect(t.Context())
	pgtest.Must(t, err)
	t.Cleanup(func() { pg.Close(conn) })
	return endpoint, conn
}

func requireContains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("%q is missing from:\n%s", part, text)
		}
	}
}
