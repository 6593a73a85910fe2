package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/pg"
)

// heapOnly keeps every read away from indexes, which may be what is broken. The
// planner would also sort for a GROUP BY that it can hash in half the time.
const heapOnly = `SET enable_indexscan = off; SET enable_indexonlyscan = off; SET enable_bitmapscan = off;
SET enable_seqscan = on; SET enable_tidscan = on; SET enable_hashagg = on; SET enable_sort = off; SET work_mem = '32MB';`

// A mode is how a session starts a unit of work, and ends it with its locks released.
type mode struct{ begin, end string }

var (
	inSnapshot = mode{"SAVEPOINT unit", "ROLLBACK TO unit; RELEASE unit"}
	atPresent  = mode{"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", "ROLLBACK"} // its snapshot follows its locks
	confining  = mode{"BEGIN ISOLATION LEVEL REPEATABLE READ", "ROLLBACK"}           // atPresent, with temporary objects
	forWriting = mode{"BEGIN", "COMMIT"}
)

// session is one connection to one side. After an error it is only fit to close.
type session struct {
	conn     *pgx.Conn
	endpoint pg.Endpoint
	closing  sync.Once
	shard    string
	isSource bool
	mode     mode
	hasher

	priming string // for the tables that it holds; see pg.Table.PrimeSQL
}

func connect(ctx context.Context, side Side, writing, alone bool) (*session, error) {
	conn, err := side.Endpoint.Connect(ctx)
	if err != nil {
		return nil, err
	}
	s := &session{conn: conn, endpoint: side.Endpoint, shard: side.Endpoint.Name, mode: atPresent, hasher: hasherFor(conn)}
	settings, start := heapOnly, ""
	if alone {
		settings += "SET max_parallel_workers_per_gather = 0"
	}
	switch {
	case writing:
		s.mode, start = forWriting, pg.ReplicaModeSQL
	case side.Snapshot.ID != "":
		s.mode, start = inSnapshot, pg.ImportSnapshotSQL(side.Snapshot.ID)
	}
	replies, err := pg.Exchange(ctx, conn.PgConn(), settings, start)
	for i := 0; i < len(replies) && err == nil; i++ {
		err = replies[i].Err
	}
	if writing && pg.Code(err) == pg.InsufficientPrivilege {
		err = nil // without replica mode, the caller keeps triggers disabled
	}
	if err != nil {
		pg.Close(conn)
		return nil, fmt.Errorf("prepare a connection to %s: %w", s.shard, err)
	}
	return s, nil
}

func (s *session) close() {
	if s != nil {
		s.closing.Do(func() { s.endpoint.Release(s.conn) })
	}
}

func (s *session) exec(ctx context.Context, sql string) error {
	return s.conn.PgConn().Exec(ctx, sql).Close()
}

// prime comes before each query on the tables that are held, since a vacuum makes the planner forget them.
func (s *session) prime(ctx context.Context) error {
	if s.priming == "" {
		return nil
	}
	return s.exec(ctx, s.priming)
}

// results runs several statements in one round trip. Their rows must be few.
func (s *session) results(ctx context.Context, statements []string) ([]*pgconn.Result, error) {
	if err := s.prime(ctx); err != nil {
		return nil, err
	}
	return s.conn.PgConn().Exec(ctx, strings.Join(statements, ";\n")).ReadAll()
}

// scan streams a query's rows as text. The values are valid only during the call.
func (s *session) scan(ctx context.Context, sql string, visit func(values [][]byte) error) error {
	if err := s.prime(ctx); err != nil {
		return err
	}
	rows := s.conn.PgConn().ExecParams(ctx, sql, nil, nil, nil, nil)
	for rows.NextRow() {
		if err := visit(rows.Values()); err != nil {
			return err
		}
	}
	_, err := rows.Close()
	return err
}

// begin starts a unit of work with first, which must send opening before all else. It is tried again for
// as long as it cannot get a lock at once. what completes the phrase "waiting for a lock to ...".
func (s *session) begin(ctx context.Context, what string, first func(opening string) error) error {
	return pg.RetryLocked(ctx, what+" on "+s.shard, func() error {
		err := first(fmt.Sprintf("%s; SET LOCAL lock_timeout = %d;", s.mode.begin, pg.LockTimeout.Milliseconds()))
		if pg.Locked(err) {
			return cmp.Or(s.end(ctx), err)
		}
		return err
	})
}

// end releases the unit's locks, and commits a writer's rows.
func (s *session) end(ctx context.Context) error {
	s.priming = ""
	return s.exec(ctx, s.mode.end)
}

// hold starts a unit of work in which the tables are locked, and known to be
// what the survey found. A table that was rewritten after a snapshot would read
// as empty in it, and its name or a column's might now mean another.
func (s *session) hold(ctx context.Context, tables ...*table) error {
	names := make([]string, len(tables))
	var priming string
	for i, t := range tables {
		names[i] = "ONLY " + t.Name.SQL()
		priming += t.PrimeSQL()
	}
	what, locking := describeTables(tables), "LOCK "+strings.Join(names, ", ")+" IN ACCESS SHARE MODE;"
	if tables[0].materialized {
		locking = "" // LOCK refuses these, and the first query takes the same lock
	}
	err := s.begin(ctx, "read "+what, func(opening string) error {
		s.priming = priming
		return s.checkUnchanged(ctx, opening+locking+priming, tables)
	})
	switch {
	case pg.FromCode(err):
		return fmt.Errorf("a function in an index of %s fails on %s: %w", what, s.shard, err)
	case pg.Missing(err) || pg.Code(err) == pg.UndefinedColumn:
		return fmt.Errorf("%s on %s: %w (%w)", what, s.shard, ErrRewritten, err)
	case pg.Code(err) == pg.InsufficientPrivilege:
		return &pg.UserError{
			What: "cannot read every row on " + s.shard,
			Next: fmt.Sprintf("grant role %s SELECT on the table, and BYPASSRLS if it has row security", pg.Ident(s.conn.Config().User)),
			Err:  err,
		}
	}
	return err
}

// checkUnchanged compares the survey with the present catalog. A query would see
// the snapshot's, but the description of a result always comes from the present.
// locking goes first, and must return no columns.
func (s *session) checkUnchanged(ctx context.Context, locking string, tables []*table) error {
	var sql strings.Builder
	sql.WriteString(locking)
	for _, t := range tables {
		columns := append([]string{"tableoid"}, columnNames(t.Columns)...)
		fmt.Fprintf(&sql, "SELECT %s FROM ONLY %s LIMIT 0; SELECT pg_relation_filenode(%d);", pg.Idents(columns), t.Name.SQL(), t.OID)
	}
	results := s.conn.PgConn().Exec(ctx, sql.String()+"SET LOCAL lock_timeout = 0")
	var changed *table
	for _, t := range tables {
		if !nextWithColumns(results) {
			break
		}
		same := t.describedBy(results.ResultReader().FieldDescriptions())
		if results.ResultReader().Read().Err != nil || !results.NextResult() {
			break
		}
		filenode := results.ResultReader().Read()
		if filenode.Err == nil && (!same || s.mode == inSnapshot && wrapped(filenode.Rows[0][0]) != uint64(t.filenode)) {
			changed = t
		}
	}
	if err := results.Close(); err != nil || changed == nil {
		return err
	}
	return fmt.Errorf("table %s on %s: %w", changed.Name, s.shard, ErrRewritten)
}

func nextWithColumns(results *pgconn.MultiResultReader) bool {
	for results.NextResult() {
		if len(results.ResultReader().FieldDescriptions()) > 0 {
			return true
		}
		_, _ = results.ResultReader().Close() // results has its error too
	}
	return false
}

func describeTables(tables []*table) string {
	if len(tables) == 1 {
		return "table " + tables[0].Name.String()
	}
	return fmt.Sprintf("table %s or one of %d others", tables[0].Name, len(tables)-1)
}
