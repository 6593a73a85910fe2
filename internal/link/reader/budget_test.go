package reader

import (
	"testing"

	"waybill/internal/link/state"
	"waybill/internal/pgtest"
	"waybill/internal/site"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestACommandThatOwnsNoLaneLeavesTheSlotAlone(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("SELECT pg_create_logical_replication_slot('guarded', 'pgoutput')")
	db.Exec("CREATE TABLE t AS SELECT 1 AS n")
	spec := state.Spec{From: site.Plain(db.Endpoint("source")), MaxRetainedWAL: 1}
	for _, c := range []struct {
		forCommand bool
		slots      string
	}{{true, "1"}, {false, "0"}} {
		guard := &budget{reader: newReader(spec, 0, c.forCommand)}
		pgtest.Must(t, guard.allowance("guarded").Enforce(t.Context(), db.Connect(), guard.reader.log))
		db.Expect("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()", c.slots)
	}
}
