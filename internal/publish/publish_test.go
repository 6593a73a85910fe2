package publish

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/schema"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const (
	publishedTables = "SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_publication_tables"
	fullTables      = "SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class WHERE relreplident = 'f'"
)

func (l *source) publish() Result {
	l.t.Helper()
	published, err := Tables(l.ctx, l.conn, "waybill_test", l.sel, []pg.Name{pg.MarkerTable})
	pgtest.Must(l.t, err)
	return published
}

// source is a database with the DDL log installed.
type source struct {
	t    *testing.T
	ctx  context.Context
	db   *pgtest.DB
	conn *pgx.Conn
	sel  schema.Selection
}

func installed(t *testing.T, db *pgtest.DB, tables string) *source {
	db.Exec(tables)
	l := &source{t: t, ctx: t.Context(), db: db, conn: db.Connect()}
	_, err := schema.Install(l.ctx, l.conn)
	pgtest.Must(t, err)
	return l
}

func TestPublishedTablesStayUpdatable(t *testing.T) {
	l := installed(t, pgtest.Source(t), `CREATE TABLE keyless (n int); CREATE TABLE deferred (n int PRIMARY KEY DEFERRABLE);
		CREATE TABLE mine (n int); ALTER TABLE mine REPLICA IDENTITY FULL; CREATE UNLOGGED TABLE scratch (n int); CREATE TABLE skipped (n int);
		CREATE TABLE split (n int PRIMARY KEY) PARTITION BY HASH (n); CREATE TABLE leaf PARTITION OF split FOR VALUES WITH (MODULUS 1, REMAINDER 0);
		CREATE TABLE indexed (n int NOT NULL); CREATE UNIQUE INDEX by_n ON indexed (n); ALTER TABLE indexed REPLICA IDENTITY USING INDEX by_n;
		CREATE DOMAIN code AS int; CREATE TABLE typed (id code PRIMARY KEY, n int); CREATE TABLE rekeyed (id int PRIMARY KEY, n int)`)
	l.sel.Exclude = []string{"skipped"}
	first := l.publish()
	l.db.Expect(publishedTables, "ddl_log deferred indexed keyless leaf marker mine rekeyed typed")
	l.db.Expect(fullTables, "deferred keyless mine")
	if !first.Created || len(first.Added) != 7 || !first.Binary || !slices.Equal(slices.Collect(maps.Values(first.Polled)), []string{"it is unlogged"}) {
		t.Fatalf("first: %+v", first)
	}

	l.db.Exec(`ALTER TABLE split DROP CONSTRAINT split_pkey; DROP INDEX by_n; DROP DOMAIN code CASCADE;
		ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (n); ALTER TABLE keyless REPLICA IDENTITY NOTHING;
		UPDATE split SET n = 1; UPDATE indexed SET n = 1; UPDATE typed SET n = 1; UPDATE keyless SET n = 1`)
	l.db.Expect(fullTables, "deferred indexed keyless leaf mine typed")
	if again := l.publish(); again.Created || len(again.Added) != 0 || !maps.Equal(again.Membership, first.Membership) {
		t.Fatalf("again: %+v", again)
	}

	l.db.Exec("ALTER PUBLICATION waybill_test DROP TABLE mine; ALTER TABLE typed RENAME TO skipped_too; ALTER TABLE rekeyed ADD r regclass")
	l.sel.Exclude = []string{"skipped*"}
	if later := l.publish(); len(later.Added) != 1 || later.Membership[later.Added[0]] == first.Membership[later.Added[0]] || later.Binary {
		t.Fatalf("later: %+v", later)
	}
	l.db.Expect(publishedTables, "ddl_log deferred indexed keyless leaf marker mine rekeyed")

	l.db.Exec(`ALTER TABLE ONLY "public".Rekeyed ADD z int, SET UNLOGGED; ALTER TABLE leaf SET UNLOGGED`)
	if polled := l.publish().Polled; len(polled) != 3 {
		t.Fatalf("polled: %v", polled)
	}

	l.db.Exec("CREATE PUBLICATION theirs FOR TABLE keyless")
	pgtest.Must(t, Drop(l.ctx, l.conn, "waybill_test"))
	pgtest.Must(t, schema.Uninstall(l.ctx, l.conn))
	l.db.Expect(fullTables, "keyless mine")
	l.db.Expect("SELECT to_regnamespace('waybill'), count(*) FROM pg_event_trigger", "NULL|0")
}

func TestGeneratedColumnsInTheIdentity(t *testing.T) {
	for _, db := range []*pgtest.DB{pgtest.Source(t), pgtest.Target(t)} {
		l := installed(t, db, `CREATE TABLE keyed (n int, id int GENERATED ALWAYS AS (n + 1) STORED PRIMARY KEY);
			CREATE TABLE keyless (n int, m int GENERATED ALWAYS AS (n + 1) STORED)`)
		l.publish()
		db.Exec("UPDATE keyed SET n = 1; UPDATE keyless SET n = 1")
		if pg.Major(l.conn.PgConn()) < 18 {
			db.Expect(fullTables, "keyed keyless")
			continue
		}
		pgtest.Must(t, schema.PruneLog(l.ctx, l.conn))
		db.Exec("ALTER TABLE keyless ADD v int GENERATED ALWAYS AS (n + 2) VIRTUAL; UPDATE keyless SET n = 1")
		if db.Value("SELECT bool_or(event ~ 'doubt,t') FROM waybill.ddl_log") != "t" || len(l.publish().Polled) != 1 {
			t.Fatal("a table that left the publication went unnoticed")
		}
	}
}

func TestPublishOutwaitsEarlierWritersEvenAcrossACrash(t *testing.T) {
	l := installed(t, pgtest.Source(t), "CREATE TABLE a (id int PRIMARY KEY)")
	writer := l.db.Session()
	writer.Exec("BEGIN; INSERT INTO a VALUES (1)")
	var pid uint32
	publish := func(ctx context.Context) <-chan error {
		done, conn := make(chan error, 1), l.db.Connect()
		pid = conn.PgConn().PID()
		go func() {
			published, err := Tables(ctx, conn, "waybill_test", schema.Selection{}, nil)
			if err == nil && len(published.Added) != 1 {
				err = errors.New("the table is not reported as added")
			}
			done <- err
		}()
		pgtest.Eventually(t, func() (err error) {
			var watching bool
			err = l.conn.QueryRow(l.ctx, "SELECT query ~ 'pg_locks' FROM pg_stat_activity WHERE pid = $1", pid).Scan(&watching)
			if err == nil && !watching {
				err = errors.New("publishing is not waiting")
			}
			return err
		})
		return done
	}
	ctx, crash := context.WithCancel(l.ctx)
	done := publish(ctx)
	if crash(); <-done == nil {
		t.Fatal("publishing returned while the writer ran")
	}
	done = publish(l.ctx)
	l.db.Exec("INSERT INTO a VALUES (2)")
	writer.Exec("PREPARE TRANSACTION 'slow'")
	// Tables looks a second time only if its first look at the prepared transaction told it to wait.
	for range 2 {
		now := l.db.Value("SELECT clock_timestamp()")
		l.db.Await(fmt.Sprintf("SELECT query ~ 'pg_locks' AND query_start > '%s' FROM pg_stat_activity WHERE pid = %d", now, pid), "t")
	}
	writer.Exec("COMMIT PREPARED 'slow'")
	pgtest.Must(t, <-done)
}

func TestAnOwnerCanPublish(t *testing.T) {
	db := pgtest.Source(t)
	role := "owner_" + db.Name
	db.Exec(fmt.Sprintf("CREATE ROLE %s LOGIN; GRANT CREATE ON DATABASE %s TO %[1]s; CREATE TABLE a (n int); ALTER TABLE a OWNER TO %[1]s", role, db.Name))
	owner, err := pg.ParseEndpoint("source", db.URLAs(role))
	pgtest.Must(t, err)
	pgtest.Must(t, owner.With(t.Context(), func(conn *pgx.Conn) error {
		_, err := schema.Install(t.Context(), conn)
		if err == nil {
			_, err = Tables(t.Context(), conn, "waybill_test", schema.Selection{}, nil)
		}
		return err
	}))
	db.Expect(publishedTables, "a ddl_log")
}
