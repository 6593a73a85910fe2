package pgtest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"waybill/internal/change"
)

// JumpToXID freezes db's rows and restarts its server at a later transaction id.
// The server must be the test's own, with autovacuum off.
func JumpToXID(t testing.TB, db *DB, next change.XID) {
	t.Helper()
	const idsPerSegment, segmentBytes = 1 << 20, "262144"
	server, id := db.Server, uint32(next)
	// An open snapshot would keep rows from freezing.
	db.Exec("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()")
	db.Exec("VACUUM FREEZE")
	Must(t, server.Stop())
	Must(t, server.Run(t.Context(), "pg_resetwal", "-e", fmt.Sprint(uint64(next>>32)), "-x", fmt.Sprint(id), "-u", fmt.Sprint(id), server.Data()))
	// dd runs as the server's user, who must own the commit log's new segment.
	segment := filepath.Join(server.Data(), "pg_xact", fmt.Sprintf("%04X", id/idsPerSegment))
	Must(t, server.Run(t.Context(), "/bin/dd", "if="+os.DevNull, "of="+segment, "bs=1", "seek="+segmentBytes))
	Must(t, server.Start(t.Context()))
	db.Exec(fmt.Sprintf("UPDATE pg_class SET relfrozenxid = '%d' WHERE relfrozenxid <> '0'", id))
}
