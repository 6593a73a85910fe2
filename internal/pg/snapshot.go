package pg

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
)

// Export is a snapshot that other connections can share, for as long as the
// transaction that took it stays open.
type Export struct {
	change.Snapshot
	ID string
}

// ExportSnapshot opens a read-only transaction on conn and exports its snapshot.
func ExportSnapshot(ctx context.Context, conn *pgx.Conn) (Export, error) {
	results, err := conn.PgConn().Exec(ctx, `BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
		SELECT pg_current_snapshot(), pg_export_snapshot()`).ReadAll()
	if err != nil {
		return Export{}, fmt.Errorf("export a snapshot: %w", err)
	}
	row := results[1].Rows[0]
	snapshot, err := change.ParseSnapshot(string(row[0]))
	return Export{Snapshot: snapshot, ID: string(row[1])}, err
}

// ImportSnapshot opens a read-only transaction on conn in an exported snapshot.
func ImportSnapshot(ctx context.Context, conn *pgx.Conn, id string) error {
	_, err := conn.Exec(ctx, ImportSnapshotSQL(id))
	if err != nil {
		return fmt.Errorf("import a snapshot: %w", err)
	}
	return nil
}

// ImportSnapshotSQL is what ImportSnapshot runs.
func ImportSnapshotSQL(id string) string {
	return "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT " + Literal(id)
}
