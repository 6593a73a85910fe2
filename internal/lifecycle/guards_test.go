package lifecycle

import (
	"fmt"
	"testing"
	"time"

	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

const addDay3 = `CREATE TABLE day3 PARTITION OF samples FOR VALUES FROM ('2020-06-03') TO ('2020-06-04');`

func TestARunIsHeldWhenMostSubjectsVanish(t *testing.T) {
	t.Parallel()
	for _, catalog := range []Catalog{Measure, Stream} {
		w := metrics(t, 1)
		w.Catalog, w.Fields = catalog, nil
		w.hot.Exec(`INSERT INTO samples SELECT '2020-06-01', 'm' || i, 1 FROM generate_series(1, 10) i; TRUNCATE metrics`)
		w.Options.DryRun = true
		w.fail("12 of 12 subjects", "public.metrics")
		w.Options.DryRun = false
		w.fail("waybill lifecycle run metrics --accept-orphans")
		w.hot.Exec("INSERT INTO metrics VALUES ('cpu'), ('disk')")
		w.fail("10 of 12 subjects")
		w.hot.Expect("SELECT count(*) FROM samples", "58")
		equal(t, "archived", w.archivedRows(), 0)

		w.Options.AcceptOrphans = true
		w.run()
		w.Options.AcceptOrphans = false
		w.hot.Exec(addDay3 + "INSERT INTO samples SELECT '2020-06-03', 'm' || i, 1 FROM generate_series(1, 10) i")
		w.run() // the same subjects need no second consent
		equal(t, "archived", w.archivedRows(), 20)
	}
}

func TestANewGroupSparesSubscribersOfAllTables(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec("CREATE PUBLICATION feed FOR ALL TABLES")
	w.fail("publication:feed")
	w.hot.Expect("SELECT to_regnamespace('waybill') IS NULL", "t")

	w.Stages[0].Site.Ignore = pg.IgnoreList{{Kind: pg.KindPublication, Pattern: "feed"}}
	w.run()
	w.Stages[0].Site.Ignore = nil
	w.run() // a group that is there already goes on
}

func TestAdviceOnAHoldNamesTheGroupAndItsFile(t *testing.T) {
	equal(t, "reason", hold{ID: 7}.reason(Spec{Name: "metrics", File: "my file.yaml"}),
		"it holds restored rows until you run waybill lifecycle release metrics --hold 7 -c 'my file.yaml'")
}

func TestAFewDeletedSubjectsAreNotMost(t *testing.T) {
	for _, c := range []struct {
		gone, seen, listed int
		held               bool
	}{{1, 2, 1, false}, {2, 2, 50, false}, {20, 20, 1000, false}, {25, 50, 25, false}, {1, 1, 0, true}, {26, 50, 24, true}, {50, 50, 50, true}} {
		equal(t, fmt.Sprint(c), mostVanished(c.gone, c.seen, c.listed), c.held)
	}
}

func TestMonthsFollowTheCalendar(t *testing.T) {
	s := newSession(Spec{Stages: []Stage{{TTLMonths: 1}, {TTLMonths: 12}, {TTL: day}}}, true)
	s.now = time.Date(2025, 3, 31, 12, 0, 0, 0, time.UTC)
	for i, want := range []string{"2025-02-28", "2024-02-29", "2024-02-28"} {
		equal(t, "cutoff", s.cutoff(s.stages[i]).Format(time.DateOnly), want)
	}
}

func TestTheViewTurnsAwayReadersWhomRowSecurityLimits(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.View = true
	w.run()
	role, reader := "reader_"+w.hot.Name, w.hot.Session()
	w.hot.Exec(fmt.Sprintf("CREATE ROLE %s; GRANT USAGE ON SCHEMA waybill TO %[1]s; GRANT SELECT ON waybill.samples_all TO %[1]s", role))
	const count = "SELECT count(*) FROM waybill.samples_all"
	reader.Exec("SET ROLE " + role + "; PREPARE early AS " + count)
	reader.Expect("EXECUTE early", "48")
	w.hot.Exec("ALTER TABLE samples ENABLE ROW LEVEL SECURITY")
	for _, sql := range []string{count, "EXECUTE early", "SET row_security = off;" + count + " WHERE 1 / (value - value) = 0"} {
		contains(t, fmt.Sprint(reader.Try(sql)), "row security limits")
	}
	w.hot.Expect(count, "48")
}

func TestARenamedTableIsRefusedUntilTheGroupFollowsIt(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).withCold()
	w.run()
	w.Stages[1].TTL = never
	w.hot.Exec(addDay3 + "INSERT INTO samples VALUES ('2020-06-03', 'cpu', 1)")
	w.killAt("detached", 1)
	w.hot.Exec("CREATE SCHEMA new; ALTER TABLE samples RENAME TO readings; ALTER TABLE readings SET SCHEMA new")
	w.fail("public.samples", "renamed to new.readings")

	w.Tables = []pg.Name{{Schema: "new", Name: "readings"}}
	w.run()
	w.hot.Expect("SELECT to_regclass('day3')", "NULL")
	w.warm.Expect("SELECT count(*), to_regclass('samples') FROM new.readings", "1|NULL")
	equal(t, "restored from files of the old name", w.restore(Wanted{Since: june(1, 0)}).Rows, 48)

	w.warm.Exec("ALTER TABLE new.readings RENAME TO stray")
	w.fail("renamed to new.stray")
}

func TestACopyOfTheFirstStageLeavesTheLaterOnesAlone(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	original := w.Stages[0].Site.Shards[0]
	w.killAt("copied", 1)
	requireHeld := func(words string) {
		t.Helper()
		w.fail("may be a copy", words, "--accept-source")
		_, err := Release(t.Context(), w.Spec, 1, false)
		contains(t, fmt.Sprint(err), "may be a copy")
		w.warm.Expect("SELECT count(*) FROM samples", "24")
	}
	early := pgtest.Source(t) // a copy from before the first run has no record of its own
	early.Exec(samplesSchema + samplesRows)
	w.Stages[0].Site.Shards[0] = early.Endpoint("copy")
	requireHeld(original.Address())
	w.Stages[0].Site.Shards[0] = original

	// A physical copy has the identity, and a record that was written elsewhere.
	w.hot.Exec(`UPDATE waybill.lifecycle_groups SET source = source || '{"server": "other", "addresses": ["east:5432/shop"]}'`)
	requireHeld("east:5432/shop")
	w.hot.Exec("UPDATE waybill.lifecycle_groups SET source = NULL")

	w.hot.Exec("UPDATE waybill.identity SET birthplace = '[]'") // as a restored dump has it
	requireHeld("another database at that address")
	w.Options.AcceptSource = true
	w.run()
	w.Options.AcceptSource = false
	w.run()
	w.warm.Expect("SELECT count(*) FROM samples", "48")
}

func TestNoRowsGoToAnotherDatabaseThanTheStageHasUsed(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.killAt("copied", 1)
	staging := pgtest.Target(t)
	w.Stages[1].Site.Shards[0] = staging.Endpoint(w.Stages[1].Site.Shards[0].Name)
	w.fail("is not the database that stage warm has used", "--accept-source")
	staging.Expect("SELECT to_regclass('samples')", "NULL")
	w.Options.AcceptSource = true
	w.run()
	w.Options.AcceptSource = false
	w.run()
	staging.Expect("SELECT count(*) > 0 FROM samples", "t")
}
