package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"waybill/internal/pgtest"
)

// straightToCold leaves the warm stage out.
func (w *world) straightToCold(length int) *world {
	w.Stages = []Stage{w.Stages[0], {Name: "cold", Store: filepath.Join(w.dir, "cold"), Segment: days(length)}}
	return w
}

func (w *world) verify(how Verifying) Verified {
	w.t.Helper()
	verified, err := Verify(w.t.Context(), w.Spec, how)
	pgtest.Must(w.t, err)
	return verified
}

func (w *world) status() Status {
	w.t.Helper()
	status, err := GetStatus(w.t.Context(), w.Spec)
	pgtest.Must(w.t, err)
	return status
}

// inCold asks DuckDB, through the group's views.
func (w *world) inCold(query string) string {
	w.t.Helper()
	views, err := DuckDB(w.t.Context(), w.Spec, nil)
	pgtest.Must(w.t, err)
	return duckdb(w.t, views+query)
}

func TestALostOrDamagedFileIsNamed(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).straightToCold(1)
	w.hot.Exec(deleteDisk)
	w.run()
	w.hot.Exec("DELETE FROM waybill.lifecycle_files")
	rebuilt := w.verify(Verifying{Deep: true})
	equal(t, "the rebuilt catalog", []int64{int64(rebuilt.Files), rebuilt.Rows, int64(len(rebuilt.Faults))}, []int64{4, 48, 0})
	w.hot.Expect("SELECT count(*), sum(rows) FROM waybill.lifecycle_files WHERE sha256 <> ''", "4|48")

	usual := w.Options.MeasureRoot
	w.Options.MeasureRoot = t.TempDir() // as for a command without the run's flags
	equal(t, "files under other settings", w.verify(Verifying{}), Verified{Group: w.Name, Files: 4, Rows: 48, Bytes: rebuilt.Bytes, Faults: []string{}})
	w.Options.MeasureRoot = usual

	second := filepath.Join("cold", w.files("cold")[1])
	whole := w.read(second)
	write := func(text string) { pgtest.Must(t, os.WriteFile(filepath.Join(w.dir, second), []byte(text), 0o600)) }
	write(whole[:40] + "?" + whole[41:])
	equal(t, "a glance", w.verify(Verifying{}).Faults, []string{})
	_, err := Restore(t.Context(), w.Spec, Wanted{})
	contains(t, fmt.Sprint(err), second, "damaged")
	w.hot.Expect("SELECT count(*), (SELECT count(*) FROM waybill.lifecycle_holds) FROM samples", "0|0")
	write(whole)
	w.run()

	write(whole[:40] + "?" + whole[41:])
	w.hot.Exec("UPDATE waybill.lifecycle_files SET checked = checked - interval '1 hour'")
	pgtest.Must(t, patrolOnce(t.Context(), w.Spec))
	equal(t, "healthy", w.status().Healthy, false)
	w.fail(second, "damaged")

	pgtest.Must(t, os.Remove(filepath.Join(w.dir, second)))
	pgtest.Must(t, os.RemoveAll(filepath.Join(w.dir, "measure/archive/metrics/seg-20200601")))
	contains(t, strings.Join(w.status().Faults, "\n"), second+" is missing (12 rows", "seg-20200601/shard-0")
	_, err = Restore(t.Context(), w.Spec, Wanted{Since: june(1, 0)})
	contains(t, fmt.Sprint(err), second, "missing")
	equal(t, "rows beside the gap", w.restore(Wanted{Until: june(2, 0)}).Rows, 12)
	equal(t, "given up", len(w.verify(Verifying{AcceptLoss: true}).Forgotten), 2)
	w.run()
	equal(t, "healthy", w.status().Healthy, true)
}

func TestAClosedSegmentIsJoinedWhateverKillsIt(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).straightToCold(30)
	want := rowsOf(w.hots, "samples")
	w.killAt("rewritten", 1)
	equal(t, "rows beside an unproven file", w.inCold("SELECT count(*) FROM samples"), "48")
	w.hot.Exec("CREATE TABLE stale AS TABLE waybill.lifecycle_files")
	w.at("replaced", 2, w.kill)
	Run(w.context(), w.Spec)
	equal(t, "rows beside a replaced file", w.inCold("SELECT count(*) FROM samples"), "48")

	w.hot.Exec("DELETE FROM waybill.lifecycle_files; INSERT INTO waybill.lifecycle_files TABLE stale") // as a restored backup has it
	w.run()
	equal(t, "files", len(w.files("cold")), 1)
	w.restore(Wanted{})
	pgtest.SameLines(t, want, rowsOf(w.hots, "samples"))
}

func TestEraseReachesEveryStageAndSurvivesKills(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).withCold()
	w.hot.Exec(deleteDisk + "; CREATE EXTENSION citext; ALTER TABLE samples ALTER host TYPE citext")
	want := rowsOf(w.hots, "samples WHERE host <> 'h1'")
	w.run()
	w.Stages[1].TTL = never
	w.hot.Exec(addDefault + "INSERT INTO samples SELECT at, 'cpu', 1, host FROM unnest('{2021-01-01,2300-01-01}'::date[]) at, unnest('{h1,NULL}'::text[]) host")
	want = append(want, rowsOf(w.hots, "samples WHERE host IS NULL")...)
	w.run()
	w.restore(Wanted{Since: june(1, 0), Until: june(2, 0)})

	for where, words := range map[string]string{"true) OR (true": "cannot be read", "true; SELECT 1": "cannot be read", "hots = 1": "does not exist"} {
		_, err := Erase(t.Context(), w.Spec, where, true)
		contains(t, fmt.Sprint(err), words)
	}
	const where = "samples.host = 'H1' -- by the column's own equality"
	counted, err := Erase(t.Context(), w.Spec, where, false)
	pgtest.Must(t, err)
	equal(t, "places", counted.Places, []ErasedPlace{
		{"cold", "public.samples", 8, 16, 1}, {"archive", "public.samples", 8, 16, 2}, {"warm", "public.samples", 5, 9, 0}, {"hot", "public.samples", 1, 1, 0},
	})
	for _, step := range []string{"rewritten", "replaced", "rewritten", "erased"} {
		w.at(step, 1, w.kill)
		_, err := Erase(w.context(), w.Spec, where, true)
		contains(t, fmt.Sprint(err), "killed")
	}
	_, err = Erase(t.Context(), w.Spec, where, true)
	pgtest.Must(t, err)
	equal(t, "in the cold files", duckdb(t, "SELECT count(*), count(*) FILTER (host = 'h1') FROM '"+w.dir+"/cold/**/*.parquet'"), "16|0")
	equal(t, "archived rows", w.archivedRows(), 16)
	contains(t, w.read("measure/archive/metrics/seg-20200601/manifest.json"), `"total_rows": 8`)
	equal(t, "faults", w.verify(Verifying{Deep: true}).Faults, []string{})
	w.restore(Wanted{})
	w.restore(Wanted{Subject: new("disk")})
	pgtest.SameLines(t, want, rowsOf(append(w.hots, w.warm), "samples"))
}

func TestPartsOfARangeComeBackOnceAndKeptRowsLeaveTheirFiles(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).straightToCold(30)
	w.Series = nil
	w.hot.Exec("ALTER TABLE samples ADD FOREIGN KEY (series_id) REFERENCES series ON DELETE CASCADE")
	w.run()
	w.hot.Exec("DELETE FROM series WHERE id = 0")
	cpu := w.restore(Wanted{Where: "metric = 'cpu'"})
	equal(t, "rows, and those without a parent", []int64{cpu.Rows, cpu.Parentless}, []int64{16, 8})
	h1 := w.restore(Wanted{Where: "host = 'h1'"})
	w.hot.Expect("SELECT count(*), count(DISTINCT s) FROM samples s", "24|24")

	w.hot.Exec("ALTER TABLE samples ADD CONSTRAINT picky CHECK (metric = 'cpu' OR host = 'h1' OR ts < '2020-06-02')")
	_, err := Restore(t.Context(), w.Spec, Wanted{})
	contains(t, fmt.Sprint(err), "picky")
	w.hot.Expect("SELECT count(*), (SELECT count(*) FROM waybill.lifecycle_holds) FROM samples", "24|2")

	w.at("replaced", 1, w.kill)
	_, err = Release(w.context(), w.Spec, h1.Holds[0].ID, true)
	contains(t, fmt.Sprint(err), "killed")
	_, err = Release(t.Context(), w.Spec, h1.Holds[0].ID, false)
	contains(t, fmt.Sprint(err), "cut short")
	w.release(h1.Holds[0], true)
	equal(t, "rows removed", w.release(cpu.Holds[0], false), 16)
	equal(t, "rows left in cold", w.inCold("SELECT count(*) FROM samples"), "40")
	w.run()
	equal(t, "rows", w.inCold("SELECT count(*), count(DISTINCT s) FROM samples s"), "48|48")
}

// A restored backup has a partition that has since been moved, and a subject's rows that were kept on purpose.
func TestRowsThatHaveMovedAlreadyAreNotMovedAgain(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1).straightToCold(30)
	w.hot.Exec(deleteDisk + "; CREATE TABLE backup AS SELECT * FROM samples WHERE metric = 'cpu'")
	w.run()
	w.hot.Exec("INSERT INTO metrics VALUES ('disk')")
	w.release(w.restore(Wanted{Subject: new("disk")}).Holds[0], true)
	w.hot.Exec("INSERT INTO samples TABLE backup; UPDATE waybill.identity SET birthplace = '[]'")
	w.Options.AcceptSource = true
	report := w.run()
	equal(t, "rows moved", report.Summary.RowsMoved, 24)
	contains(t, fmt.Sprint(report.Warnings), "erase them again")
	equal(t, "rows", w.inCold("SELECT count(*), count(DISTINCT s) FROM samples s"), "48|48")
}

func TestAStoreThatHangsLeavesTheOtherStagesReadable(t *testing.T) {
	hung := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	defer hung.Close()
	t.Setenv("AWS_ENDPOINT_URL_S3", hung.URL)
	t.Setenv("AWS_ACCESS_KEY_ID", "test")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "test")
	t.Setenv("AWS_REGION", "us-east-1")
	w := metrics(t, 1).withCold()
	w.Stages[2].Store = "s3://cold/metrics"
	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Second)
	defer cancel()
	status, err := GetStatus(ctx, w.Spec)
	pgtest.Must(t, errors.Join(err, ctx.Err()))
	var unread []string
	for _, stage := range status.Stages {
		if stage.Error != "" {
			unread = append(unread, stage.Name)
		}
	}
	equal(t, "the stages that cannot be read", unread, []string{"cold"})
	equal(t, "faults", status.Faults, []string{})
}

func TestEraseReachesEveryShard(t *testing.T) {
	t.Parallel()
	w := metrics(t, 2).withCold()
	w.onHot(deleteDisk)
	want := rowsOf(w.hots, "samples WHERE value NOT BETWEEN 9 AND 15")
	w.run()
	w.Stages[1].TTL = never
	w.restore(Wanted{Since: june(1, 0), Until: june(2, 0)})
	w.onHot("INSERT INTO samples (ts, value) VALUES ('2300-01-01', 10), ('2300-01-01', 99)")
	want = append(want, rowsOf(w.hots, "samples WHERE value = 99")...)

	_, err := Erase(t.Context(), w.Spec, "value BETWEEN 9 AND 15", true)
	pgtest.Must(t, err)
	equal(t, "in the cold files", w.inCold("SELECT count(*), count(*) FILTER (value BETWEEN 9 AND 15) FROM samples"), "18|0")
	equal(t, "archived rows", w.archivedRows(), 18)
	w.restore(Wanted{})
	w.restore(Wanted{Subject: new("disk")})
	pgtest.SameLines(t, want, rowsOf(append(w.hots, w.warms...), "samples"))
}
