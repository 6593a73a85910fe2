package lifecycle

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/progress"
)

// Each gives a column's type, and its value for the timestamptz %s when the session is in the group's zone.
var timeColumns = map[string][2]string{
	"timestamptz":  {"timestamptz", "%s"},
	"timestamp":    {"timestamp", "(%s)::timestamp"},
	"date":         {"date", "(%s)::date"},
	"seconds":      {"int4", "extract(epoch FROM %s)::int4"},
	"milliseconds": {"int8", "(extract(epoch FROM %s) * 1e3)::int8"},
	"nanoseconds":  {"int8", "(extract(epoch FROM %s) * 1e9)::int8"},
}

// Five-day partitions go into seven-day ones, across the night in which Sao Paulo had no midnight.
func TestRowsAreResegmentedForEveryTypeOfTime(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	w.Tables = nil
	var err error
	w.Zone, err = time.LoadLocation("America/Sao_Paulo")
	pgtest.Must(t, err)
	w.Stages[0].Segment = days(5)
	const zone = "SET TimeZone = 'America/Sao_Paulo';"
	value := func(name, moment string) string { return fmt.Sprintf(timeColumns[name][1], moment) }
	bounds := func(name, from string, length int) string {
		return w.hot.Value(zone + fmt.Sprintf("SELECT format('FOR VALUES FROM (%%L) TO (%%L)', %s, %s)",
			value(name, "date '"+from+"'::timestamptz"), value(name, fmt.Sprintf("(date '%s' + %d)::timestamptz", from, length))))
	}
	want := map[string][]string{}
	for name, column := range timeColumns {
		w.Tables = append(w.Tables, pg.Name{Schema: "public", Name: "by_" + name})
		w.hot.Exec(fmt.Sprintf("CREATE TABLE by_%s (t %s, n int) PARTITION BY RANGE (t)", name, column[0]))
		for i, from := range []string{"2018-10-30", "2018-11-04"} {
			w.hot.Exec(fmt.Sprintf("CREATE TABLE by_%s_%d PARTITION OF by_%[1]s %[3]s", name, i, bounds(name, from, 5)))
		}
		w.hot.Exec(fmt.Sprintf("INSERT INTO by_%s SELECT %s, n FROM generate_series(0, 238) n", name, value(name, "timestamptz '2018-10-30' + n * interval '1 hour'")))
		want[name] = rowsOf(w.hots, "by_"+name)
	}

	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 6 * 239, SegmentsDeleted: 2})

	w.warm.Exec(zone)
	for name := range timeColumns {
		pgtest.SameLines(t, want[name], rowsOf(w.warms, "by_"+name))
		got := w.warm.Query("SELECT pg_get_expr(relpartbound, oid) FROM pg_class WHERE relname LIKE 'by_" + name + "\\_p%' ORDER BY relname")
		for i, from := range []string{"2018-10-25", "2018-11-01", "2018-11-08"} {
			equal(t, name, strings.ReplaceAll(got[i], "'", ""), strings.ReplaceAll(bounds(name, from, 7), "'", ""))
		}
	}
}

func TestIntegersThatAreNotTimesAreRefused(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	w.hot.Exec("CREATE TABLE samples (id int)")
	w.fail("not partitioned by range on a time column")
	w.hot.Exec(`DROP TABLE samples; CREATE TABLE samples (id int) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF samples FOR VALUES FROM (0) TO (1000); INSERT INTO samples VALUES (7)`)
	w.fail("set the group's epoch")
	w.Epoch = time.Second
	equal(t, "rows moved", w.run().Summary.RowsMoved, 1)
}

func TestUnusualPartitionsMove(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.Stages[1].Segment = segment.Length{Months: 1}
	w.hot.Exec(addDefault + `CREATE SCHEMA "Old Data";
		CREATE TABLE "Old Data"."the ""rest""" PARTITION OF samples FOR VALUES FROM (MINVALUE) TO ('2020-01-01') PARTITION BY LIST (host);
		CREATE TABLE shuffled (value float8, host text, series_id int8, metric text, ts timestamptz NOT NULL);
		ALTER TABLE "Old Data"."the ""rest""" ATTACH PARTITION shuffled DEFAULT;
		INSERT INTO samples SELECT unnest('{-infinity, 0044-03-15 BC, 1969-12-31, 2019-07-04, 2020-03-01}'::timestamptz[]), 'cpu', 1`)
	w.warm.Exec(`
		CREATE TABLE samples (ts timestamptz, extra int) PARTITION BY RANGE (ts);
		CREATE TABLE by_hand PARTITION OF samples FOR VALUES FROM ('2020-06-01 12:00') TO ('2020-06-02 12:00')`)
	const columns = "(SELECT ts, metric, series_id, host, value FROM samples) s"
	want := rowsOf(w.hots, columns)
	w.hot.Exec("INSERT INTO samples VALUES (now(), 'cpu', 1), ('infinity', 'cpu', 1)")
	w.run()
	pgtest.SameLines(t, want, rowsOf(w.warms, columns))
	w.hot.Expect("SELECT count(*) FROM samples", "2")
	w.warm.Expect(partitionsSQL, "by_hand samples_p00000000 samples_p19691201 samples_p20190701 samples_p20200301 samples_p20200601 samples_p2020060212")
}

func TestTTLsAddUpAndTheLastOneDeletes(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).withCold()
	for i := range w.Stages {
		w.Stages[i].Segment, w.Stages[i].TTL = days(1), 10*day
	}
	w.hot.Exec("DROP TABLE day1, day2;" + addDefault + `
		INSERT INTO samples SELECT now() - age * interval '1 day', 'cpu', 1, 'h', age FROM unnest('{9,12,19,22,29,32}'::int[]) age`)
	w.Options.DryRun = true
	equal(t, "foreseen to expire", w.run().Summary.RowsExpired, 1)
	w.Options.DryRun = false
	summary := w.run().Summary
	equal(t, "moved and expired", [2]int64{summary.RowsMoved, summary.RowsExpired}, [2]int64{5 + 3, 1})
	w.hot.Expect("SELECT value FROM samples", "9")
	w.warm.Expect("SELECT value FROM samples ORDER BY 1", "12\n19")
	equal(t, "cold files", len(w.files("cold")), 2)

	w.Stages = w.Stages[:2]
	w.Stages[1].TTL = 5 * day
	equal(t, "summary", w.run().Summary, Summary{SegmentsDeleted: 1, RowsExpired: 1})
	w.warm.Expect("SELECT value FROM samples", "12")
}

func TestLaterStagesFollowTheSchema(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.View = true
	w.hot.Exec(`CREATE TYPE level AS ENUM ('low', 'high');
		ALTER TABLE samples ADD PRIMARY KEY (ts, metric), ADD level level DEFAULT 'low', ADD gone int NOT NULL DEFAULT 1 + 1,
			ADD twice float8 GENERATED ALWAYS AS (value * 2) STORED;
		ALTER TABLE samples DETACH PARTITION day2`)
	w.run()
	w.warm.Expect("SELECT string_agg(indexname, ' ' ORDER BY indexname) FROM pg_indexes WHERE tablename = 'samples'", "samples_host_idx samples_pkey")

	w.hot.Exec(`ALTER TABLE samples ATTACH PARTITION day2 FOR VALUES FROM ('2020-06-02') TO ('2020-06-03');
		ALTER TYPE level ADD VALUE 'mid' BEFORE 'high'; ALTER TABLE samples DROP gone CASCADE`)
	w.hot.Exec("ALTER TABLE samples ADD unit text NOT NULL DEFAULT 'ms'; UPDATE samples SET level = 'mid'")
	w.run()
	w.warm.Expect("SELECT level, unit, gone, count(*), sum(twice) FROM samples GROUP BY 1, 2, 3 ORDER BY 1", "low|ms|2|24|288\nmid|ms|NULL|24|864")
	w.warm.Expect("SELECT enum_range(NULL::level)", "{low,mid,high}")
	w.hot.Expect("SELECT count(unit) FROM waybill.samples_all", "48")

	w.hot.Exec("DROP VIEW waybill.samples_all; ALTER TABLE samples ALTER host TYPE varchar(9)")
	w.fail(`ALTER TABLE public.samples ALTER COLUMN "host" TYPE character varying(9)`, "USING")
	w.warm.Exec("ALTER TABLE samples RENAME ts TO at")
	w.fail("one name in every stage")
}

func TestAColumnAddedDuringARunIsFollowed(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.execAt("detached", 1, w.hot, "ALTER TABLE samples ADD note text; UPDATE samples SET note = 'new'")
	w.run()
	w.warm.Expect("SELECT note, count(*) FROM samples GROUP BY 1 ORDER BY 1", "new|24\nNULL|24")
}

func TestPremakeAdoptsRowsFromTheDefaultPartition(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.Premake = 3
	owner := "owner_" + w.hot.Name
	w.hot.Exec(addDefault + "CREATE ROLE " + owner + "; ALTER TABLE samples OWNER TO " + owner +
		"; INSERT INTO samples SELECT now() + n * interval '1 day' FROM unnest('{1, 3, 9}'::int[]) n")
	w.Stages[1].Site.Shards[0] = pgtest.Open(t, w.warm.Server, "absent").Endpoint("down")
	w.fail("cannot connect to down")
	w.hot.Expect("SELECT count(*) FROM pg_tables WHERE tablename ~ '^samples_p' AND tableowner = '"+owner+"'", "4")
	w.hot.Expect("SELECT count(*), count(*) FILTER (WHERE tableoid = 'rest'::regclass) FROM samples WHERE ts > now()", "3|1")
}

func TestAnOrdinaryOwnerCanRunIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1).asOwner()
	w.hot.Exec(samplesSchema + addDefault + samplesRows + "; INSERT INTO samples VALUES ('2020-01-01')")
	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 49, SegmentsDeleted: 2})
}

func TestADryRunPredictsAndChangesNothing(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	w.Premake, w.View, w.Options.DryRun = 1, true, true
	w.onHot(deleteDisk)
	w.hot.Exec("INSERT INTO samples VALUES ('2020-06-01', 'cpu', 77)")
	before := w.hot.Contents()
	predicted := w.run()
	pgtest.SameLines(t, before, w.hot.Contents())
	equal(t, "warm", w.warm.Contents(), nil)
	equal(t, "files", w.files(""), nil)
	for _, db := range append(w.hots, w.warms...) {
		db.Expect("SELECT to_regnamespace('waybill')", "NULL")
	}
	w.Options.DryRun = false
	actual := w.run()
	equal(t, "the prediction", []any{predicted.Summary, predicted.Orphans}, []any{actual.Summary, actual.Orphans})
}

type rowCounter struct{ total, done int64 }

func (c *rowCounter) Start(_ string, total int64, _ progress.Unit) progress.Task {
	c.total += total
	return c
}
func (c *rowCounter) Add(n int64) { c.done += n }
func (c *rowCounter) Done()       {}

func TestStatusAndProgress(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec(deleteDisk + "; INSERT INTO samples VALUES ('2020-06-01', 'cpu', 77)")
	describe := func() (Status, string) {
		status, err := GetStatus(t.Context(), w.Spec)
		pgtest.Must(t, err)
		var lines []string
		for _, stage := range status.Stages {
			for _, s := range stage.Segments {
				lines = append(lines, fmt.Sprint(stage.Name, " ", s.Name, " ", s.State, " ", s.Orphans))
			}
		}
		return status, strings.Join(lines, ", ")
	}
	_, segments := describe()
	equal(t, "before", segments, "hot seg-20200601 due 0, hot seg-20200602 due 0, hot seg-22000101 live 0")

	var counter rowCounter
	Run(progress.With(t.Context(), &counter), w.Spec)
	equal(t, "progress", counter, rowCounter{total: 48, done: 48})

	status, segments := describe()
	equal(t, "after", segments, "hot seg-20200601 retained 12, hot seg-20200602 gone 12, hot seg-22000101 live 0, warm seg-20200528 live 0")
	equal(t, "totals", []int64{status.RowsMoved, status.SegmentsDeleted, status.Orphans["disk"], status.SeriesGapRows}, []int64{24, 1, 24, 1})

	w.Stages[1].Site.Shards[0] = pgtest.Open(t, w.warm.Server, "absent").Endpoint("down")
	status, _ = describe()
	contains(t, status.Stages[1].Error, "cannot connect")
}

func TestServeRunsOnItsScheduleAndMakesUpAMissedRun(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	serveUntil := func(schedule, rows string) {
		w.Schedule = schedule
		ctx, cancel := context.WithCancel(t.Context())
		stopped := make(chan error)
		go func() { stopped <- Serve(ctx, w.Spec) }()
		w.hot.Await("SELECT last_report #>> '{summary,rows_moved}' FROM waybill.lifecycle_groups", rows)
		cancel()
		equal(t, "the result", <-stopped, context.Canceled)
	}
	serveUntil("@every 2s", "48")
	w.hot.Exec(addDefault + `INSERT INTO samples VALUES ('2020-06-01');
		UPDATE waybill.lifecycle_groups SET last_report = '{"generated_at": "2020-06-09T02:00:00Z"}'`)
	serveUntil("@yearly", "1")
}

func TestAGroupThatMissesItsScheduleIsNotHealthy(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.Schedule = "@daily"
	equal(t, "healthy before its first run", w.status().Healthy, false)
	w.run()
	for _, overdue := range []bool{false, true} {
		status, err := GetStatus(t.Context(), w.Spec)
		pgtest.Must(t, err)
		equal(t, "overdue and healthy", []bool{status.Overdue, status.Healthy}, []bool{overdue, !overdue})
		w.hot.Exec("UPDATE waybill.lifecycle_groups SET last_report = jsonb_set(last_report, '{generated_at}', '\"2020-06-01T00:00:00Z\"')")
	}
}

func TestPremakeLeavesPgPartmansTablesAlone(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.Premake = 1
	w.hot.Exec("CREATE TABLE part_config AS SELECT 'public.samples' AS parent_table")
	contains(t, fmt.Sprint(w.run().Warnings), "pg_partman")
	w.hot.Expect(partitionsSQL, "future")
}
