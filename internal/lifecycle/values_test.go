package lifecycle

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"waybill/internal/blob/blobtest"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
)

func duckdb(t *testing.T, sql string) string {
	t.Helper()
	output, err := tryDuckDB(t, sql)
	if err != nil {
		t.Fatalf("duckdb: %v\n%s", err, output)
	}
	return output
}

func tryDuckDB(t *testing.T, sql string) (string, error) {
	program, err := exec.LookPath("duckdb")
	if err != nil {
		program = "/opt/waybill-tools/bin/duckdb"
	}
	output, err := exec.CommandContext(t.Context(), program, "-list", "-noheader", "-c", "SET autoinstall_known_extensions = false; "+sql).CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

// awkward fills a world's samples with values of many types. Those of the
// first day fit real Parquet types, and those of the second do not.
func awkward(t *testing.T) (*world, []string) {
	w := newWorld(t, 1)
	script, err := os.ReadFile("testdata/awkward.sql")
	pgtest.Must(t, err)
	w.hot.Exec(string(script))
	w.Subject = &Lookup{Column: "metric", Table: pg.Name{Schema: "public", Name: "metrics"}, Key: "name"}
	return w, rowsOf(w.hots, "samples")
}

func TestAwkwardValuesSurviveParquet(t *testing.T) {
	t.Parallel()
	w, want := awkward(t)
	w.withCold().Stages[2].Segment = days(1)
	w.run()
	w.warm.Expect("SELECT count(*) FROM samples", "0")
	w.restore(Wanted{})
	pgtest.SameLines(t, want, rowsOf(w.warms, "samples"))

	files := func(segment string) string {
		return pg.Literal(filepath.Join(w.dir, "cold/metrics/public.samples", segment, "*.parquet"))
	}
	first := files("seg-20200601")
	equal(t, "codec", duckdb(t, "SELECT DISTINCT compression FROM parquet_metadata("+first+")"), "ZSTD")
	equal(t, "types", duckdb(t, "SELECT string_agg(column_type, ', ') FROM (FROM (DESCRIBE FROM "+first+") LIMIT 22)"),
		"TIMESTAMP WITH TIME ZONE, VARCHAR, INTEGER, BOOLEAN, SMALLINT, BIGINT, FLOAT, DOUBLE, DECIMAL(9,2), DECIMAL(38,10), "+
			"VARCHAR, BLOB, UUID, DATE, TIME, TIMESTAMP, VARCHAR, JSON, INTEGER[], VARCHAR[], INTEGER, DECIMAL(38,18)")
	equal(t, "values", duckdb(t, `SELECT epoch_us(ts), b, i2, i8, f4, f8, small, big, hex("Odd ""name"""), hex(bytes), u, d, t, local, jb, ints, texts, n
		FROM `+first+" WHERE id IN (1, 2) ORDER BY id"),
		"1590969600000001|true|-32768|-9223372036854775808|nan|5e-324|-0.05|-9999999999999999999999999999.9999999999|0A5CF09F9090|00FF|"+
			"ffffffff-0000-4000-8000-000000000001|-infinity|24:00:00|infinity|{\"a\": 1.00}|[1, NULL, 3]|['', NULL]|1.500000000000000000\n"+
			"1590969600000000|false|32767|9223372036854775807|-inf|-0.0|9999999.99|0.0000000001|||"+
			"00000000-0000-0000-0000-000000000000|0044-03-15 (BC)|00:00:00.000001|1969-12-31 23:59:59.999999|null|[]|[]|NULL")
	equal(t, "what does not fit", duckdb(t, "SELECT small, local, ints, small__exact, local__exact, ints__exact, texts__exact FROM "+files("seg-20200602")),
		"NULL|infinity|[1, 2]|NaN|294276-12-31 23:59:59.999999|[0:1]={1,2}|{{a},{b}}")
	equal(t, "every column of every row", duckdb(t, "SELECT count(DISTINCT hash(s)) FROM "+first+" s; SELECT count(hash(s)) FROM "+files("seg-20200602")+" s"), "3\n1")
}

func TestAwkwardValuesSurviveTheArchive(t *testing.T) {
	t.Parallel()
	w, want := awkward(t)
	w.Options.AcceptOrphans = true
	w.hot.Exec("DELETE FROM metrics")
	w.run()
	w.restore(Wanted{Subject: new("m")})
	pgtest.SameLines(t, want, rowsOf(w.warms, "samples"))
}

func TestBytesThatAreNotUTF8Survive(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	db := pgtest.NewDB(t, w.hot.Server, "ENCODING 'SQL_ASCII' LOCALE 'C'")
	w.Stages[0].Site.Shards[0] = db.Endpoint("bytes")
	w.Stages[1] = Stage{Name: "cold", Store: filepath.Join(w.dir, "cold"), Segment: days(30)}
	w.Subject = &Lookup{Column: "metric", Table: pg.Name{Schema: "public", Name: "metrics"}, Key: "name"}
	db.Exec(samplesSchema + samplesRows + `; UPDATE samples SET host = E'caf\xe9';` + deleteDisk)
	want := rowsOf([]*pgtest.DB{db}, "samples")
	w.run()
	w.restore(Wanted{})
	w.restore(Wanted{Subject: new("disk")})
	pgtest.SameLines(t, want, rowsOf([]*pgtest.DB{db}, "samples"))
}

func TestColdOnS3(t *testing.T) {
	w := metrics(t, 1).withCold()
	want := rowsOf(w.hots, "samples")
	w.Stages[2].Store = blobtest.S3(t)
	secret := os.Getenv("AWS_SECRET_ACCESS_KEY")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "wrong")
	w.fail("stage warm", "s3://")
	t.Setenv("AWS_SECRET_ACCESS_KEY", secret)
	equal(t, "rows moved", w.run().Summary.RowsMoved, 48)
	status, err := GetStatus(t.Context(), w.Spec)
	pgtest.Must(t, err)
	equal(t, "rows on S3", status.Stages[2].Segments[0].Rows, 48)
	w.restore(Wanted{})
	pgtest.SameLines(t, want, rowsOf(w.warms, "samples"))
	checkArchivedFiles(t, w)
}

// checkArchivedFiles has one file, of the 30 days from 2020-05-08, that can no longer be read.
func checkArchivedFiles(t *testing.T, w *world) {
	w.warm.Exec("DELETE FROM samples")
	w.hot.Exec("DELETE FROM waybill.lifecycle_holds")
	blobtest.Front(t, blobtest.Archived)
	segmentsAfterRun := func(length int, cutoff string) int {
		at, err := time.Parse(time.DateOnly, cutoff)
		pgtest.Must(t, err)
		w.Stages[2].Segment, w.Stages[2].TTL = days(length), time.Since(at)-w.Stages[0].TTL-w.Stages[1].TTL
		w.run()
		status, err := GetStatus(t.Context(), w.Spec)
		pgtest.Must(t, err)
		equal(t, "error", status.Stages[2].Error, "")
		return len(status.Stages[2].Segments)
	}
	equal(t, "segments before it is due", segmentsAfterRun(30, "2020-06-01"), 1)
	equal(t, "segments once they are shorter", segmentsAfterRun(1, "2020-06-01"), 1)
	equal(t, "segments once it is due", segmentsAfterRun(1, "2020-07-02"), 0)
}

// The files in testdata/v1 were written by the first version of each format, and must always open.
func TestVersion1FilesRestore(t *testing.T) {
	t.Parallel()
	w, want := awkward(t)
	w.withCold()
	w.Stages[0].TTL = never
	w.run()
	w.Stages[2].Store, w.Options.MeasureRoot = "testdata/v1/cold", "testdata/v1/measure"
	equal(t, "in DuckDB", w.inCold("SELECT count(DISTINCT hash(s)), min(n), min(small), max(ints[2]) FROM samples s"), "4|1.5|-0.05|2")
	w.restore(Wanted{})
	w.restore(Wanted{Subject: new("m")})
	pgtest.SameLines(t, slices.Concat(want, want), rowsOf(w.warms, "samples"))

	report, err := os.ReadFile("testdata/v1/report.json")
	pgtest.Must(t, err)
	w.hot.Exec("UPDATE waybill.lifecycle_groups SET last_report = " + pg.Literal(string(report)))
	status, err := GetStatus(t.Context(), w.Spec)
	pgtest.Must(t, err)
	equal(t, "the stored report", []any{status.SeriesGapRows, status.Stages[0].Segments[0].Name}, []any{int64(1), "seg-20200601"})
}

// testdata/v1/state.sql is a hot and a warm database as a kill left them: one part loaded, detached and not yet dropped.
func TestVersion1StateResumes(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	want := rowsOf(w.hots, "samples")
	script, err := os.ReadFile("testdata/v1/state.sql")
	pgtest.Must(t, err)
	schema, rest, _ := strings.Cut(string(script), "-- hot\n")
	hot, warm, _ := strings.Cut(rest, "-- warm\n")
	for db, rows := range map[*pgtest.DB]string{w.hot: hot, w.warm: warm} {
		pgtest.Must(t, pg.Migrate(t.Context(), db.Connect(), pg.Component{Name: "lifecycle", Steps: []string{schema}}))
		db.Exec(rows)
	}
	equal(t, "summary", w.run().Summary, Summary{RowsMoved: 48, SegmentsDeleted: 2})
	pgtest.SameLines(t, want, rowsOf(w.warms, "samples"))
}
