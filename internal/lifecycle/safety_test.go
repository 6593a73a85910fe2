package lifecycle

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"waybill/internal/fault"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/site"
)

const addDefault = "CREATE TABLE rest PARTITION OF samples DEFAULT;"

// Each run dies one step later than the last, so every step is both cut short and resumed.
func TestAKillAtAnyStepLosesAndDoublesNothing(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).withCold()
	w.hot.Exec(deleteDisk + ";" + addDefault + "DROP TABLE day2; INSERT INTO samples SELECT '2020-06-02', name, 1 FROM unnest('{cpu,cpu,disk}'::text[]) name")
	kept := rowsOf(w.hots, "samples WHERE metric = 'cpu'")
	var report *Report
	kills := 0
	for steps := 1; report == nil || len(report.Errors) > 0; kills++ {
		settled := "SELECT count(*) FROM waybill.lifecycle_settled"
		before, _ := w.hot.TryQuery(settled) // the table is not there before the first run
		w.at("", steps, w.kill)
		if report = Run(w.context(), w.Spec); len(report.Errors) > 0 {
			contains(t, report.Errors[0], fault.ErrKilled.Error())
		}
		if steps++; len(before) > 0 && before[0] != w.hot.Value(settled) {
			steps = 1
		}
	}
	if kills < 14 {
		t.Fatalf("only %d runs were killed", kills)
	}
	w.expectOrphans(report, counts{"disk": 13})
	equal(t, "archived rows", w.archivedRows(), 13)
	equal(t, "rows left", len(rowsOf(append(w.hots, w.warm), "samples")), 0)
	w.restore(Wanted{})
	pgtest.SameLines(t, kept, rowsOf(w.warms, "samples"))
}

func TestWritesDuringAMoveAreNeverLost(t *testing.T) {
	writes := map[string]string{
		"insert": "INSERT INTO % VALUES ('2020-06-01 00:00:01', 'cpu', 1, 'late', 1); INSERT INTO % SELECT * FROM % WHERE value = 0.5",
		"update": "UPDATE % SET host = 'changed' WHERE value = 0.5",
		"delete": "DELETE FROM % WHERE value = 0.5",
	}
	for name, write := range writes {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := metrics(t, 1)
			w.hot.Exec("CREATE TABLE mirror (LIKE samples)") // takes the same writes, and never moves
			for _, layout := range []string{"SELECT", addDefault + samplesRows} {
				w.hot.Exec(layout + "; INSERT INTO mirror TABLE samples")
				w.execAt("copied", 1, w.hot, strings.ReplaceAll(write, "%", "samples")+";"+strings.ReplaceAll(write, "%", "mirror"))
				w.run()
				pgtest.SameLines(t, rowsOf(w.hots, "mirror"), rowsOf(append(w.hots, w.warm), "samples"))
				w.run()
				pgtest.SameLines(t, rowsOf(w.hots, "mirror"), rowsOf(w.warms, "samples"))
				w.hot.Exec("TRUNCATE mirror")
				w.warm.Exec("TRUNCATE samples")
			}
		})
	}
}

func TestARedoTakesBackOnlyItsOwnRows(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec(addDefault)
	want := rowsOf(w.hots, "samples")
	w.run()
	w.hot.Exec(samplesRows) // the very same rows again, late
	w.killAt("copied", 1)
	w.hot.Exec("INSERT INTO samples VALUES ('2020-06-01', 'cpu', 1)")
	want = append(want, rowsOf(w.hots, "samples")...)
	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 49})
	pgtest.SameLines(t, want, rowsOf(w.warms, "samples"))
}

func TestALoadIsNotRepeatedUnlessItWasDamaged(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	want := rowsOf(w.hots, "samples")
	w.killAt("copied", 1)
	load := w.warm.Value("SELECT DISTINCT xmin::text FROM samples")
	w.killAt("copied", 1)
	w.warm.Expect("SELECT DISTINCT xmin::text FROM samples", load)

	w.warm.Exec("UPDATE samples SET host = 'edited' WHERE value = 0.5")
	w.fail("cannot tell which rows", "2 rows")
	w.hot.Expect(partitionsSQL, "day1 day2 future")

	w.warm.Exec("DELETE FROM samples WHERE host = 'edited'")
	w.run()
	pgtest.SameLines(t, want, rowsOf(w.warms, "samples"))
}

func TestACopyThatReadsBackWrongIsNotKept(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.killAt("snapshot", 1)
	// Only a trigger that passes for Waybill's own still fires.
	w.warm.Exec(`CREATE FUNCTION waybill.spoil() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.value := round(NEW.value); RETURN NEW; END $$;
		CREATE TRIGGER spoil BEFORE INSERT ON samples FOR EACH ROW EXECUTE FUNCTION waybill.spoil()`)
	w.fail("did not read back")
	w.hot.Expect("SELECT count(*) FROM samples", "48")
	w.warm.Expect("SELECT count(*) FROM samples", "0")
}

func TestALateGapPutsADetachedPartitionBack(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec(addDefault)
	w.execAt("detached", 1, w.hot, "INSERT INTO day1 VALUES ('2020-06-01', 'cpu', 77); INSERT INTO samples VALUES ('2020-06-01', 'cpu', 1)")
	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 49, SegmentsDeleted: 1, SegmentsRetained: 1, SeriesGapRows: 1})
	w.hot.Expect("SELECT tableoid::regclass, series_id FROM samples", "day1|77")
	w.warm.Expect("SELECT count(*) FROM samples", "49")
}

func TestASegmentThatCannotLeaveStaysReadableAndStopsNoOther(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).withCold()
	w.View = true
	want := rowsOf(w.hots, "samples")
	w.hot.Exec("CREATE VIEW in_the_way AS TABLE day1")
	report := w.fail("seg-20200601", "depend")
	w.hot.Expect(partitionsSQL, "day1 future")
	pgtest.SameLines(t, want, rowsOf(w.hots, "waybill.samples_all"))
	// Its copy may yet be taken back, so that must not move on.
	contains(t, report.Segments[2].Reason, "still arriving from seg-20200601")
	equal(t, "cold files", w.files("cold"), nil)
}

func TestAStoreOutageKeepsTheRows(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).withCold()
	blocker := filepath.Join(w.dir, "cold")
	pgtest.Must(t, os.WriteFile(blocker, nil, 0o600))
	w.fail("stage warm", "not a directory")
	w.warm.Expect("SELECT count(*) FROM samples", "48")
	pgtest.Must(t, os.Remove(blocker))
	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 48, SegmentsDeleted: 1})
}

func TestASecondPassRemovesColdFilesThatItNoLongerNeeds(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).withCold()
	w.Stages[2].Segment = days(1)
	w.killAt("copied", 3)
	equal(t, "cold files", len(w.files("cold")), 2)
	pgtest.Must(t, os.WriteFile(filepath.Join(w.dir, "cold/metrics/public.samples/seg-20200602/.partial-1"), nil, 0o600))
	w.warm.Exec("DELETE FROM samples WHERE ts < '2020-06-02'")
	w.run()
	equal(t, "cold files", len(w.files("cold")), 1)
}

func TestASecondRunWaitsForTheFirst(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	second, spec := make(chan *Report, 1), w.Spec
	w.at("copied", 1, func() error {
		go func() { second <- Run(context.WithoutCancel(t.Context()), spec) }()
		w.hot.Await("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query ~ 'pg_try_advisory|min.pid' AND application_name = 'waybill'", "1")
		status, err := GetStatus(t.Context(), spec)
		equal(t, "running", status.Running, true)
		return err
	})
	equal(t, "rows moved", w.run().Summary.RowsMoved, 48)
	report := <-second
	equal(t, "the second run", []any{report.Errors, report.Summary}, []any{[]string{}, Summary{}})
}

func TestAFrozenRunIsTakenOverAndThenChangesNothing(t *testing.T) {
	t.Parallel()
	for _, step := range []string{"copied", "listed"} {
		t.Run(step, func(t *testing.T) {
			t.Parallel()
			w := metrics(t, 1).withCold()
			rows, keeping := rowsOf(w.hots, "samples"), w.Spec
			keeping.Stages = slices.Clone(w.Stages)
			w.Stages[2].TTL = day // the frozen run means to delete every file
			w.at(step, 1, func() error {
				w.hot.SilenceOwners()
				w.warm.SilenceOwners()
				equal(t, "the second run's errors", Run(t.Context(), keeping).Errors, []string{})
				return nil
			})
			contains(t, strings.Join(Run(w.context(), w.Spec).Errors, "\n"), "another run has taken over")
			w.hot.Expect("SELECT last_report -> 'errors' FROM waybill.lifecycle_groups", "[]")
			w.restore(Wanted{})
			pgtest.SameLines(t, rows, rowsOf(append(w.hots, w.warm), "samples"))
		})
	}
}

func TestOverlappingStagesAndGroupsAreRefused(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	warm := w.Stages[1].Site.Shards[0]
	w.Stages[1].Site.Shards[0] = w.hot.Endpoint("again")
	w.fail("are one database")
	w.Name, w.Stages[1].Site.Shards[0] = "other", warm
	w.fail("belongs to group metrics")
	w.hot.Expect("SELECT count(*) FROM samples", "48")
}

func TestAWriterQueuesOnlyBrieflyBehindADetach(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	reader := w.hot.Session()
	reader.Exec("BEGIN; SELECT FROM samples")
	done := make(chan *Report)
	go func() { done <- Run(t.Context(), w.Spec) }()
	w.hot.Await("SELECT count(*) > 0 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'", "t")
	w.hot.Exec("INSERT INTO samples VALUES ('2020-06-01', 'cpu', 1)") // would wait for the reader if the detach did
	reader.Exec("COMMIT")
	equal(t, "summary", (<-done).Summary, Summary{RowsMoved: 49, SegmentsDeleted: 2})
}

func TestRowsMoveOutWithoutTheApplicationsTriggersOrCascades(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.hot.Exec("DROP TABLE day1, day2;" + addDefault + samplesRows + `; ALTER TABLE samples ADD PRIMARY KEY (ts, metric);
		CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'fired'; END $$;
		CREATE TRIGGER refuse BEFORE DELETE ON samples FOR EACH ROW EXECUTE FUNCTION refuse();
		CREATE TABLE notes (ts timestamptz, metric text, FOREIGN KEY (ts, metric) REFERENCES samples ON DELETE CASCADE);
		INSERT INTO notes SELECT ts, metric FROM samples`)
	if report := Run(t.Context(), w.Spec); len(report.Errors) != 2 { // one segment's refusal does not stop the next
		t.Fatal(report.Errors)
	} else {
		contains(t, report.Errors[1], "a foreign key of public.notes")
	}
	w.warm.Expect("SELECT count(*) FROM samples", "0")
	w.hot.Exec("DELETE FROM notes")
	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 48})
}

// setMove marks the first range of a site as moving, or as at rest.
func setMove(t *testing.T, s site.Site, move *site.Move) error {
	editor, err := s.Edit(t.Context())
	pgtest.Must(t, err)
	defer editor.Close()
	m, err := editor.Map()
	pgtest.Must(t, err)
	placed := *m.Placed(samples)
	placed.Ranges = slices.Clone(placed.Ranges)
	placed.Ranges[0].Move = move
	return errors.Join(editor.Commit(t.Context(), s.Home().Name, m.With(&placed), nil), editor.Publish(t.Context()))
}

// During a range move some rows are on two shards, and would arrive twice.
func TestSegmentsWaitForARangeMove(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	hot := w.Stages[0].Site
	_, err := hot.Install(t.Context(), w.hot.Connect())
	pgtest.Must(t, err)
	w.at("copied", 1, func() error { return setMove(t, hot, &site.Move{From: "e0", To: "e1", Phase: site.Copying}) })
	w.fail("shard map changed")
	report := w.run()
	equal(t, "summary", report.Summary, Summary{SegmentsRetained: 2})
	contains(t, report.Segments[0].Reason, "moving between shards")
	pgtest.Must(t, setMove(t, hot, nil))
	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 48, SegmentsDeleted: 2})
}

func TestASweepStopsForARangeMove(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	w.onHot("DROP TABLE day1, day2;" + addDefault)
	w.hot.Exec(samplesRows)
	hot := w.Stages[0].Site
	_, err := hot.Install(t.Context(), w.hot.Connect())
	pgtest.Must(t, err)
	w.at("copied", 1, func() error { return setMove(t, hot, &site.Move{From: "e0", To: "e1", Phase: site.Copying}) })
	w.fail("shard map changed")
	w.hot.Expect("SELECT count(*) FROM samples", "48")
}

func TestKeyedRowsThatChangedShardAfterTheirLoadStillMove(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	w.onHot("ALTER TABLE samples ADD PRIMARY KEY (ts, metric, host)")
	all := rowsOf(w.hots, "samples")
	w.killAt("copied", 2)
	for _, row := range rowsOf(w.hots[1:], "samples") {
		w.hot.Exec("INSERT INTO samples SELECT (" + pg.Literal(row) + "::samples).*")
	}
	w.hots[1].Exec("DELETE FROM samples")
	w.run()
	pgtest.SameLines(t, all, rowsOf(w.warms, "samples"))
}

func TestALoadThatChangedShardIsNotDoubled(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2)
	all := rowsOf(w.hots, "samples")
	w.killAt("copied", 1)
	// What a range move leaves: the same rows on another shard, under another xmin.
	for _, row := range rowsOf(w.warms[:1], "samples") {
		w.warms[1].Exec("INSERT INTO samples SELECT (" + pg.Literal(row) + "::samples).*")
	}
	w.warms[0].Exec("DELETE FROM samples")

	w.fail("a1: cannot tell which rows")
	w.warms[1].Exec("DELETE FROM samples WHERE host = 'h0'")
	w.run()
	pgtest.SameLines(t, all, rowsOf(w.warms, "samples"))
}
