package pg

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5/pgconn"
)

// A switchover's fence changes these two things in the database that it closes.
// So they are no part of a schema: nothing may carry, compare or fingerprint them.
const (
	// FenceSetting is set for the whole database, so that clients with several hosts pass it over.
	FenceSetting = "default_transaction_read_only"

	// ReadmitPrefix begins the name of the function in schema waybill that takes that setting back.
	ReadmitPrefix = "readmit_"

	// FencedFunctionsSQL is a list of the built-in functions that write large objects. PUBLIC loses its right to them.
	FencedFunctionsSQL = `('lo_creat', 'lo_create', 'lo_from_bytea', 'lo_put', 'lowrite', 'lo_truncate', 'lo_truncate64', 'lo_unlink')`
)

// requireWritableOrFenced is target_session_attrs=read-write. The fence turns clients away, and not Waybill, which must write behind it.
func requireWritableOrFenced(ctx context.Context, conn *pgconn.PgConn) error {
	refusal := pgconn.ValidateConnectTargetSessionAttrsReadWrite(ctx, conn)
	if !errors.Is(refusal, pgconn.ErrReadOnlyConnection) {
		return refusal
	}
	results, err := conn.Exec(ctx, `SELECT FROM pg_catalog.pg_proc WHERE NOT pg_catalog.pg_is_in_recovery()
		AND pronamespace OPERATOR(pg_catalog.=) pg_catalog.to_regnamespace('waybill')::pg_catalog.oid
		AND pg_catalog.starts_with(proname::pg_catalog.text, '`+ReadmitPrefix+`')`).ReadAll()
	if err != nil || len(results[0].Rows) > 0 {
		return err
	}
	return refusal
}
