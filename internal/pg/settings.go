package pg

import (
	"context"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// Querier is a connection or a transaction.
type Querier interface {
	Exec(ctx context.Context, sql string, arguments ...any) (pgconn.CommandTag, error)
	Query(ctx context.Context, sql string, arguments ...any) (pgx.Rows, error)
	QueryRow(ctx context.Context, sql string, arguments ...any) pgx.Row
}

// pinned overrides whatever the server, the database or the role has set. The
// timeouts go first, so that they cannot cut the rest short.
const pinned = `
SET statement_timeout = 0; SET lock_timeout = 0; SET idle_in_transaction_session_timeout = 0;
SET idle_session_timeout = 0; SET search_path = pg_catalog, pg_temp; SET row_security = off;
SET DateStyle = 'ISO, MDY'; SET IntervalStyle = postgres; SET TimeZone = 'UTC'; SET extra_float_digits = 3;
SET bytea_output = hex; SET lc_monetary = 'C'; SET xmloption = content; SET xmlbinary = base64;
SET array_nulls = on; SET standard_conforming_strings = on; SET transform_null_equals = off;
SET quote_all_identifiers = off; SET client_min_messages = warning; SET jit = off;
SET default_transaction_read_only = off; SET default_transaction_isolation = 'read committed';
SET default_transaction_deferrable = off; SET default_tablespace = ''; SET check_function_bodies = off;
SET waybill.session = on;
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;`

func pinSQL(conn *pgconn.PgConn) string {
	sql := pinned
	if Major(conn) >= 17 {
		sql = "SET transaction_timeout = 0;" + sql
	}
	// SQL_ASCII holds arbitrary bytes, which a conversion to UTF-8 would reject.
	if conn.ParameterStatus("server_encoding") == "SQL_ASCII" {
		return sql + "SET client_encoding = 'SQL_ASCII'"
	}
	return sql + "SET client_encoding = 'UTF8'"
}

// Major is the server's major version, such as 15.
func Major(conn *pgconn.PgConn) int {
	version := conn.ParameterStatus("server_version")
	digits := strings.TrimSuffix(version, strings.TrimLeft(version, "0123456789"))
	major, _ := strconv.Atoi(digits) // 0 if the server named no version
	return major
}

// ReplicaModeSQL stops the session from firing ordinary triggers and foreign keys.
const ReplicaModeSQL = "SET session_replication_role = replica"

// EnterReplicaMode runs that, and reports false if the role may not.
func EnterReplicaMode(ctx context.Context, q Querier) (bool, error) {
	_, err := q.Exec(ctx, ReplicaModeSQL)
	if Code(err) == InsufficientPrivilege {
		return false, nil
	}
	return err == nil, err
}
