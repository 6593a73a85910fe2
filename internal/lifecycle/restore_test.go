package lifecycle

import (
	"fmt"
	"testing"
	"time"

	"waybill/internal/pgtest"
)

func (w *world) restore(wanted Wanted) Restored {
	w.t.Helper()
	restored, err := Restore(w.t.Context(), w.Spec, wanted)
	pgtest.Must(w.t, err)
	return restored
}

func (w *world) release(hold Hold, keep bool) int64 {
	w.t.Helper()
	released, err := Release(w.t.Context(), w.Spec, hold.ID, keep)
	pgtest.Must(w.t, err)
	return released.RowsRemoved
}

func june(day, hour int) time.Time { return time.Date(2020, 6, day, hour, 0, 0, 0, time.UTC) }

func TestARangeComesBackFromColdAndIsHeld(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2).withCold()
	narrow, wide := rowsOf(w.hots, "samples WHERE ts >= '2020-06-01 12:00' AND ts < '2020-06-02 06:00'"), rowsOf(w.hots, "samples")
	equal(t, "one run through both stages", w.run().Summary, Summary{RowsMoved: 96, SegmentsDeleted: 3, FilesJoined: 2})
	files := w.files("cold")

	for range 2 {
		equal(t, "rows", w.restore(Wanted{Since: june(1, 12), Until: june(2, 6)}).Rows, 18)
		pgtest.SameLines(t, narrow, rowsOf(w.warms, "samples"))
	}
	holds := w.restore(Wanted{Since: june(1, 0), Until: june(9, 0)}).Holds
	w.Stages[1].Name = "renamed"
	report := w.run()
	equal(t, "summary", report.Summary, Summary{SegmentsRetained: 1})
	contains(t, report.Segments[0].Reason, "restored rows")
	pgtest.SameLines(t, wide, rowsOf(w.warms, "samples"))
	w.warm.Expect("SELECT DISTINCT host FROM samples", "h0")

	var removed int64
	for _, hold := range holds {
		removed += w.release(hold, false)
	}
	equal(t, "rows removed", removed, 48)
	equal(t, "summary", w.run().Summary, Summary{SegmentsDeleted: 1})
	equal(t, "cold files", w.files("cold"), files)
}

func TestASubjectComesBackFromTheArchiveAndIsHeld(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).withCold()
	want := rowsOf(w.hots, "samples WHERE metric = 'disk'")
	w.Options.AcceptOrphans = true
	w.hot.Exec("DELETE FROM metrics")
	w.killAt("archived", 1)
	_, err := Restore(t.Context(), w.Spec, Wanted{Subject: new("disk")})
	contains(t, err.Error(), "partly moved")
	w.run()
	_, err = Restore(t.Context(), w.Spec, Wanted{Subject: new("typo")})
	contains(t, err.Error(), "no such rows")

	w.restore(Wanted{Subject: new("disk")})
	restored := w.restore(Wanted{Subject: new("disk")})
	w.expectOrphans(w.run(), nil)
	pgtest.SameLines(t, want, rowsOf(w.warms, "samples"))

	w.hot.Exec("INSERT INTO metrics VALUES ('disk')")
	equal(t, "rows removed", w.release(restored.Holds[0], true), 0)
	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 24, SegmentsDeleted: 1})
	equal(t, "archived rows", w.archivedRows(), 48)
	_, err = Restore(t.Context(), w.Spec, Wanted{Subject: new("disk")})
	contains(t, fmt.Sprint(err), "no such rows") // they are live again
}
