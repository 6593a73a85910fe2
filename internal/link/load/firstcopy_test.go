package load

import (
	"strings"
	"testing"

	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestALaneStopsWaitingForOthersOnceItsNeighbourHasFailed(t *testing.T) {
	conn := pgtest.Source(t).Connect()
	pgtest.Must(t, pg.Migrate(t.Context(), conn, state.TargetTables))
	l := &lane.Lane{Conn: conn, Handle: &lane.Handle{Source: &source.Shard{}}}
	var shared loading
	shared.failed.Store(true)
	err := shared.awaitLanes(t.Context(), l, []string{"absent"}, "rows", cursor.Ready)
	if err == nil || !strings.Contains(err.Error(), "another lane has failed") {
		t.Fatal(err)
	}
}
