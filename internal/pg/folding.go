package pg

import (
	"context"
	_ "embed" // the catalog query
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
)

// To plan any query on a table, PostgreSQL folds the constants in the expressions of its indexes, partition key
// and statistics objects. It calls immutable functions for that, with the rights of whoever asked. A read cannot be
// confined as a write is, since it streams its rows. So the owner plans one first, and that must call nothing.

//go:embed folding.sql
var foldingSQL string

// suspect is a table whose planning may call an ordinary role's function.
type suspect struct {
	Root             change.OID // the table that was asked about
	Name             string     // as SQL
	Partitioned      bool
	Owner            change.OID
	OID              change.OID
	Schema, Relation string
	Barred           bool // its owner may not read it by name
}

// RequireSafeReads fails if reading one of the tables would run an ordinary role's function with a superuser's rights.
func RequireSafeReads(ctx context.Context, q Querier, tables ...*Table) error {
	paths := map[change.OID]SearchPath{}
	var oids []change.OID
	for _, t := range tables {
		if t != nil && t.code.role != 0 {
			paths[t.OID], oids = t.code.path, append(oids, t.OID)
		}
	}
	if len(oids) == 0 {
		return nil
	}
	rows, _ := q.Query(ctx, foldingSQL, Once, oids) // CollectRows reports the error
	suspects, err := pgx.CollectRows(rows, pgx.RowToStructByPos[suspect])
	if err != nil || len(suspects) == 0 {
		return err
	}
	return whereWritable(ctx, sessionOf(q), func(conn *pgconn.PgConn) error {
		for _, s := range slices.Compact(suspects) {
			if err := s.probe(ctx, conn, paths[s.Root]); err != nil {
				return err
			}
		}
		return nil
	})
}

// whereWritable keeps to a session that may write, since it may hold locks that another would wait for.
func whereWritable(ctx context.Context, conn *pgconn.PgConn, work func(*pgconn.PgConn) error) error {
	readOnly, err := Confinement{}.Value(ctx, conn, "SHOW transaction_read_only")
	if err != nil {
		return err
	}
	if readOnly == "off" {
		return work(conn)
	}
	w := socketOf(conn).watcher.Load()
	if w == nil {
		return pgconn.ErrConnClosed
	}
	return w.endpoint.With(ctx, func(other *pgx.Conn) error { return work(other.PgConn()) })
}

// callsSQL counts the session's recent calls of each function that an ordinary role owns.
const callsSQL = `SELECT string_agg(p.oid::regprocedure || ' ' || calls, E'\n' ORDER BY p.oid)
	FROM pg_proc p JOIN pg_roles r ON r.oid = proowner AND NOT rolsuper, pg_stat_get_xact_function_calls(p.oid) calls
	WHERE p.oid >= 16384 AND calls > 0`

// probe has the table's owner plan a read, and takes all of that back.
func (s suspect) probe(ctx context.Context, conn *pgconn.PgConn, path SearchPath) error {
	via := Confinement{Role: s.Owner, Path: path, table: Name{s.Schema, s.Relation}, oid: s.OID, partitioned: s.Partitioned, barred: s.Barred}
	if sightOf(conn).installed {
		via = via.Preparable(conn)
	}
	table := via.Table().SQL()
	if !s.Partitioned {
		table = "ONLY " + table
	}
	planning := via.SQL("SET LOCAL row_security = on; SELECT FROM "+table+" WHERE false", RowCount)
	begin, end := readingSQL(conn)
	var before, after string
	err := RetryLocked(ctx, "read table "+s.Name, func() error {
		replies, err := Exchange(ctx, conn, begin, "SET LOCAL track_functions = 'all';"+callsSQL, planning, callsSQL, end)
		for i := 0; i < len(replies) && err == nil; i++ {
			err = replies[i].Err
		}
		if err == nil {
			before, after = replies[1].Results[1].Value, replies[3].Results[0].Value
		}
		return err
	})
	if err == nil && before == after {
		return nil
	}
	if err != nil && (Code(err) == "" || Unavailable(err) || Missing(err) && !FromCode(err)) {
		return fmt.Errorf("plan a read of %s as its owner: %w", s.Name, err)
	}
	return s.refusal(err)
}

func (s suspect) refusal(cause error) error {
	refusal := &UserError{
		What:  "will not read table " + s.Name + " as a superuser",
		Cause: "an index, partition key or statistics object calls an ordinary role's function with constant arguments, and PostgreSQL would run that with Waybill's rights",
		Next:  "write the value in place of the call, or make a superuser the function's owner, or connect as a role that is no superuser",
	}
	if cause != nil {
		refusal.Cause, refusal.Next = "cannot learn whether that would run an ordinary role's function: "+cause.Error(), "connect as a role that is no superuser"
	}
	return refusal
}
