package lifecycle

import (
	"testing"

	"waybill/internal/pgtest"
)

func TestATableOnEveryShardMovesOnce(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	w.Stages[0].Site.Placements, w.Stages[1].Site.Placements, w.View = nil, nil, true
	w.onHot("TRUNCATE samples; DELETE FROM metrics WHERE name = 'disk';" + samplesRows)
	kept := rowsOf(w.hots[:1], "samples WHERE metric = 'cpu'")
	w.hots[1].Exec("UPDATE day1 SET value = -value")

	report := w.fail("day1 on e1", "add public.samples to a placement")
	equal(t, "summary", report.Summary, Summary{RowsMoved: 12, SegmentsDeleted: 1, SegmentsRetained: 1})
	for _, db := range w.hots {
		db.Expect(partitionsSQL, "day1 future")
	}

	w.hots[1].Exec("UPDATE day1 SET value = -value")
	w.killAt("detached", 1)
	w.expectOrphans(w.run(), counts{"disk": 24})
	equal(t, "archived rows", w.archivedRows(), 24)
	for i := range 2 {
		w.hots[i].Expect(partitionsSQL, "future")
		pgtest.SameLines(t, kept, rowsOf(w.warms[i:i+1], "samples"))
	}
	pgtest.SameLines(t, kept, rowsOf(w.hots[:1], "waybill.samples_all"))

	equal(t, "rows to cold", w.withCold().run().Summary.RowsMoved, 24)
	equal(t, "rows in warm", rowsOf(w.warms, "samples"), nil)
}

func TestAMirrorWithOnlySomeOfTheHomesRowsMayGo(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	w.Stages[0].Site.Placements = nil
	w.onHot("TRUNCATE samples;" + samplesRows)
	w.hots[1].Exec("DELETE FROM samples WHERE metric = 'cpu'; UPDATE day2 SET value = -1")
	equal(t, "summary", w.fail("day2 on e1").Summary, Summary{RowsMoved: 24, SegmentsDeleted: 1, SegmentsRetained: 1})
}

func TestAMisspeltColumnIsNamed(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.Entity, w.Options.DryRun = []string{"hots"}, true
	warnings := w.run().Warnings
	equal(t, "warnings", len(warnings), 1)
	contains(t, warnings[0], "no table has a column", "hots")
}
