package test

import (
	"fmt"
	"slices"
	"testing"

	"waybill/internal/pgtest"
	"waybill/test/harness"
)

const linkedGroupFile = `
sites: {east: %q, west: %q, attic: %q}
links: {dr: {from: east, to: west, tables: [public.log]}}
groups:
  audit:
    tables: [public.log]
    time: at
    premake: 2
    stages:
      - {name: hot, site: east, segment: 1d, ttl: 2d}
      - {name: warm, site: attic, segment: 1d, ttl: 10d}
      - {name: cold, store: ./cold, segment: 1mo}
`

// The table has no key, and each row twice.
func TestAnAdoptedTableAgesOnTheSideThatTakesTheWrites(t *testing.T) {
	t.Parallel()
	east, west, attic := pgtest.Source(t), pgtest.Source(t), pgtest.Target(t)
	today := "date '" + east.Value("SELECT current_date") + "'"
	rowsAged := "INSERT INTO log (at, n) SELECT " + today + " - d, n / 2 FROM unnest('{%s}'::int[]) d, generate_series(0, 9) n"
	east.Exec("CREATE TABLE log (at timestamptz NOT NULL, n int); CREATE VIEW latest AS SELECT max(at) FROM log;" + fmt.Sprintf(rowsAged, "0,5,40"))
	w := harness.Config(t, fmt.Sprintf(linkedGroupFile, east.URL(), west.URL(), attic.URL()))
	const all = "SELECT l::text FROM log l"
	want := east.Query(all)
	requireEachRowOnce := func(writer *pgtest.DB) {
		t.Helper()
		w.Must("lifecycle", "restore", "--since", "2000-01-01")
		pgtest.SameLines(t, want, slices.Concat(writer.Query(all), attic.Query(all)))
	}
	w.Must("sync", "--once")
	w.Must("lifecycle", "adopt", "audit")
	w.Must("sync", "--once")
	pgtest.SameLines(t, want, west.Query(all))

	// The link has not shipped this run's deletions when its source is given up.
	w.Must("lifecycle", "run")
	w.Must("failover", "dr")
	west.Expect("SELECT count(*) FROM log", "30")
	w.Must("lifecycle", "run")
	west.Expect("SELECT count(*) FROM log", "10")
	west.Expect("SELECT sum(rows) FROM waybill.lifecycle_files", "10")
	requireEachRowOnce(west)

	w.Must("sync", "--once")
	w.Must("switchover", "dr", "--back")
	w.Must("lifecycle", "release", "--hold", "1")
	east.Exec(fmt.Sprintf(rowsAged, "5"))
	want = append(want, east.Query(all+" WHERE at < "+today)...)
	w.Must("lifecycle", "run")
	w.Must("sync", "--once")
	west.Expect("SELECT count(*) FROM log", "10")
	requireEachRowOnce(east)
}
