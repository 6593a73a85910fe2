package lifecycle

import (
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"waybill/internal/fault"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

const deleteDisk = "DELETE FROM metrics WHERE name = 'disk'"

func TestOnlyATrueNotFoundMakesAnOrphan(t *testing.T) {
	// The registry is a view over a function, so that reading it can go wrong in any way.
	const failing = `ALTER TABLE metrics RENAME TO stored;
		CREATE VIEW metrics AS SELECT name FROM stored WHERE public.sabotage()`
	sabotage := func(body string) string {
		return "CREATE OR REPLACE FUNCTION sabotage() RETURNS bool LANGUAGE plpgsql AS $$ BEGIN " + body + "; RETURN true; END $$"
	}
	for _, catalog := range []Catalog{Measure, Stream} {
		t.Run(string(catalog), func(t *testing.T) {
			t.Parallel()
			w := metrics(t, 1)
			w.Catalog, w.Fields = catalog, nil
			role := "reader_" + w.hot.Name
			w.hot.Exec(deleteDisk + ";" + sabotage("NULL") + ";" + failing + `; CREATE ROLE ` + role + `; GRANT SELECT ON stored TO ` + role)
			before := rowsOf(w.hots, "samples")
			for _, c := range []struct{ damage, mend, word string }{
				{sabotage("PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60)"), sabotage("NULL"), "57P01"},
				{sabotage("PERFORM pg_cancel_backend(pg_backend_pid()), pg_sleep(60)"), sabotage("NULL"), "57014"},
				{"ALTER VIEW metrics RENAME TO away", "ALTER VIEW away RENAME TO metrics", "does not exist"},
				{"ALTER VIEW metrics RENAME name TO title", "ALTER VIEW metrics RENAME title TO name", "no column"},
				{"ALTER VIEW metrics OWNER TO " + role + "; REVOKE ALL ON stored FROM " + role, "GRANT SELECT ON stored TO " + role, "42501"},
				{"ALTER TABLE stored ENABLE ROW LEVEL SECURITY", "ALTER TABLE stored DISABLE ROW LEVEL SECURITY", "row-level security"},
				{"ALTER TABLE series RENAME TO away", "ALTER TABLE away RENAME TO series", "public.series"},
			} {
				w.hot.Exec(c.damage)
				w.expectOrphans(w.fail("cannot read", c.word), nil)
				w.hot.Exec(c.mend)
			}
			ctx, cancel := context.WithCancel(t.Context())
			w.at("snapshot", 1, func() error { cancel(); return nil })
			contains(t, strings.Join(Run(fault.With(ctx, w.step), w.Spec).Errors, ""), "context")

			pgtest.SameLines(t, before, rowsOf(w.hots, "samples"))
			equal(t, "files", w.files(string(catalog)), nil)
			w.expectOrphans(w.run(), counts{"disk": 24})
		})
	}
}

// It runs alone: another test's open transaction would rightly make these rows count as new.
func TestMeasuresReadTheRegistryOnceAndStreamsLookEachSubjectUp(t *testing.T) {
	for catalog, wantReads := range map[Catalog]string{Measure: "1", Stream: "2"} {
		w := metrics(t, 1)
		w.Catalog, w.Fields = catalog, nil
		w.hot.Exec(deleteDisk + `; CREATE SEQUENCE reads; ALTER TABLE metrics RENAME TO stored;
			CREATE VIEW metrics AS WITH counted AS MATERIALIZED (SELECT nextval('reads')) SELECT name FROM stored, counted`)
		w.Options.AcceptOrphans = true
		w.execAt("settled", 1, w.hot, "DELETE FROM stored")
		report := w.run()
		w.hot.Expect("SELECT last_value FROM reads", wantReads)
		if catalog == Measure {
			w.expectOrphans(report, counts{"disk": 24})
		} else {
			w.expectOrphans(report, counts{"disk": 24, "cpu": 12})
		}
	}
}

func TestTheRegistryIsAsNewAsTheRowsItJudges(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.execAt("settled", 1, w.hot, "INSERT INTO metrics VALUES ('new'); INSERT INTO samples VALUES ('2020-06-02', 'new', 1)")
	w.expectOrphans(w.run(), nil)
	w.warm.Expect("SELECT count(*) FROM samples WHERE metric = 'new'", "1")
}

func TestASubjectExistsByTheRegistrysOwnEqualityOnAnyShard(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	w.onHot("CREATE EXTENSION citext; ALTER TABLE metrics ALTER name TYPE citext USING upper(name); INSERT INTO samples (ts, host) VALUES ('2020-06-01', 'h0')")
	w.hot.Exec(deleteDisk)
	report := w.run()
	w.expectOrphans(report, nil)
	equal(t, "rows moved", report.Summary.RowsMoved, 50)
}

func TestDiscardWritesNothingAndStillCounts(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.Options.Policy = Discard
	w.hot.Exec(deleteDisk)
	report := w.run()
	w.expectOrphans(report, counts{"disk": 24})
	equal(t, "policy", report.Orphans.Policy, Discard)
	if _, err := os.Stat(w.Options.MeasureRoot); !os.IsNotExist(err) {
		t.Fatalf("the root was made: %v", err)
	}
	w.warm.Expect("SELECT metric, count(*) FROM samples GROUP BY 1", "cpu|24")
	w.hot.Expect(partitionsSQL, "future")
}

func TestNoNameInTheDataSteersAPath(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	const name = `../../../x/'"\; DROP TABLE samples`
	w.Options.ArchiveSubdir, w.Options.AcceptOrphans = "a/b", true
	w.hot.Exec("DELETE FROM metrics; UPDATE samples SET metric = " + pg.Literal(name))
	report := w.run()
	w.expectOrphans(report, counts{name: 48})
	for _, file := range w.files("") {
		if !strings.HasPrefix(file, "measure/a/b/metrics/seg-2020060") && !strings.HasPrefix(file, "reports/metrics-") || strings.Contains(file, "x") {
			t.Errorf("wrote %s", file)
		}
	}
	// A segment with only orphans is deleted as usual.
	equal(t, "summary", report.Summary, Summary{SegmentsDeleted: 2})
	w.hot.Expect(partitionsSQL, "future")
}

func TestAnUnwritableArchiveFailsTheRunAndCountsAddUp(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	w.onHot(deleteDisk)
	for _, path := range []string{"measure", "measure/archive/metrics/seg-20200602/shard-1"} {
		blocker := filepath.Join(w.dir, path)
		pgtest.Must(t, os.MkdirAll(filepath.Dir(blocker), 0o750))
		pgtest.Must(t, os.WriteFile(blocker, nil, 0o600))
		equal(t, "retained", w.fail("cannot archive").Summary.SegmentsRetained, 1)
		pgtest.Must(t, os.Remove(blocker))
	}
	for _, db := range w.hots {
		db.Expect(partitionsSQL, "day2 future")
		db.Expect("SELECT count(*) FROM samples", "12")
	}
	begun := slices.Collect(maps.Keys(w.archived("measure")))

	w.expectOrphans(w.run(), counts{"disk": 24})

	archived := w.archived("measure")
	equal(t, "files", len(archived), len(begun)+1)
	equal(t, "archived rows", w.archivedRows(), 24)
	contains(t, w.read("measure/archive/metrics/seg-20200602/manifest.json"), `"total_rows": 12,`)
	equal(t, "warm rows", len(rowsOf(w.warms, "samples")), 24)
	w.expectOrphans(w.run(), nil)
}

func TestASecondPassJudgesAfresh(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec(deleteDisk)
	w.killAt("detached", 1)
	equal(t, "archived rows", w.archivedRows(), 12)

	w.hot.Exec("UPDATE metrics SET name = 'disk'")
	w.killAt("detached", 1)
	w.warm.Expect("SELECT metric, count(*) FROM samples GROUP BY 1", "disk|12")
	contains(t, w.read("measure/archive/metrics/seg-20200601/manifest.json"), `"measure": "cpu"`, `"total_rows": 12,`)

	for _, folder := range []string{"seg-20200601", "seg-20200601/shard-0"} {
		pgtest.Must(t, os.WriteFile(filepath.Join(w.dir, "measure/archive/metrics", folder, ".partial-1"), nil, 0o600))
	}
	w.hot.Exec("INSERT INTO metrics VALUES ('cpu')")
	w.expectOrphans(w.run(), nil)
	equal(t, "files", w.files("measure"), nil)
	w.warm.Expect("SELECT count(*), count(DISTINCT samples) FROM samples", "48|48")
}

func TestALaterPartOfOneSegmentGetsAFileOfItsOwn(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec(deleteDisk)
	w.run()
	w.hot.Exec(`UPDATE waybill.lifecycle_groups SET last_id = 0; TRUNCATE waybill.lifecycle_parts, waybill.lifecycle_settled;
		CREATE TABLE day1 PARTITION OF samples FOR VALUES FROM ('2020-06-01') TO ('2020-06-02');
		INSERT INTO samples VALUES ('2020-06-01', 'disk', 5), ('2020-06-01', 'disk', 9)`) // as if restored from a backup
	w.expectOrphans(w.run(), counts{"disk": 2})
	contains(t, w.read("measure/archive/metrics/seg-20200601/manifest.json"), `"total_rows": 14,`, `"total_series": 4,`)
}

func TestAGapRetainsItsSegmentUntilTheSeriesIsBack(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	w.View = true
	w.onHot(deleteDisk + "; DELETE FROM series WHERE id >= 5") // an orphan is never a gap
	w.hots[1].Exec("INSERT INTO samples SELECT '2020-06-01', 'cpu', 77, 'h1' FROM generate_series(1, 3)")
	kept := rowsOf(w.hots, "samples WHERE metric = 'cpu'")

	report := w.run()
	equal(t, "summary", report.Summary, Summary{RowsMoved: 24, SegmentsDeleted: 1, SegmentsRetained: 1, SeriesGapRows: 3})
	w.expectOrphans(report, counts{"disk": 24})
	contains(t, report.Segments[0].Reason, "series-index gap", "public.series", "77")
	for _, db := range w.hots {
		db.Expect(partitionsSQL, "day1 future")
	}
	equal(t, "rows left", len(rowsOf(w.hots, "samples")), 3)
	pgtest.SameLines(t, kept, rowsOf(w.hots[:1], "waybill.samples_all"))

	report = w.run()
	equal(t, "summary", report.Summary, Summary{SegmentsRetained: 1, SeriesGapRows: 3})
	w.expectOrphans(report, nil)

	w.hot.Exec("INSERT INTO series VALUES (77)")
	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 3, SegmentsDeleted: 1})
	pgtest.SameLines(t, kept, rowsOf(w.warms, "samples"))
	equal(t, "archived rows", w.archivedRows(), 24)
}

func TestATableIsItsOwnSubjectAndAWholeSchemaIsNot(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.Subject, w.Series = nil, nil
	w.Tables = append(w.Tables, pg.Name{Schema: "public", Name: "events"})
	w.hot.Exec(`CREATE TABLE events (ts timestamptz, note text) PARTITION BY RANGE (ts);
		CREATE TABLE events_old PARTITION OF events DEFAULT; INSERT INTO events VALUES ('2020-06-01', 'hello')`)
	w.run()
	w.withCold()

	w.hot.Exec("ALTER TABLE samples RENAME TO away; DROP TABLE events")
	w.expectOrphans(w.fail("renamed to public.away"), nil)
	equal(t, "files", w.files("measure"), nil)

	w.hot.Exec("ALTER TABLE away RENAME TO samples")
	report := w.run()
	w.expectOrphans(report, counts{"public.events": 1})
	equal(t, "rows moved", report.Summary.RowsMoved, 48)
	contains(t, report.Warnings[0], "no table public.events")
	for _, lines := range w.archived("measure") {
		contains(t, lines[0], `"stage":"warm"`, `"note":{"type":"text","value":"hello"}`)
	}

	w.hot.Exec("DROP TABLE samples")
	w.expectOrphans(w.fail("whole schema is gone"), nil)
}
