package test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"waybill/internal/lifecycle"
	"waybill/internal/pgtest"
	"waybill/test/harness"
	"waybill/test/proxy"
)

const tieredFile = `
listen: 127.0.0.1:0
sites: {east: %q, attic: %q}
groups:
  metrics:
    catalog: measure
    tables: [public.samples]
    subject: {column: metric, registry: public.metrics, key: name}
    fields: [value]
    entity: [host]
    stages:
      - {name: hot, site: east, segment: 1d, ttl: 7d}
      - {name: warm, site: attic, segment: 7d, ttl: 30d}
      - {name: cold, store: ./cold, segment: 30d}
`

// tieredSamples has days of 48 rows each, half of them of a metric that is gone.
func tieredSamples(t *testing.T, days int) *pgtest.DB {
	db := pgtest.Source(t)
	db.Exec(fmt.Sprintf(`CREATE TABLE metrics (name text PRIMARY KEY); INSERT INTO metrics VALUES ('cpu');
		CREATE TABLE samples (ts timestamptz, metric text, host text, value float8) PARTITION BY RANGE (ts);
		DO $$ BEGIN FOR i IN 0..%d - 1 LOOP
			EXECUTE format('CREATE TABLE day_%%s PARTITION OF samples FOR VALUES FROM (%%L) TO (%%L)', i, date '2020-06-01' + i, date '2020-06-02' + i);
		END LOOP; END $$;
		INSERT INTO samples SELECT timestamptz '2020-06-01' + i * interval '1 hour', metric, 'h' || i %% 3, i
		FROM generate_series(0, 24 * %[1]d - 1) i, unnest('{cpu,disk}'::text[]) metric`, days))
	return db
}

func tieredReport(t *testing.T, result harness.Result) (report lifecycle.Report) {
	t.Helper()
	pgtest.Must(t, json.Unmarshal([]byte(result.Stdout), &report))
	return report
}

func TestLifecycleCommands(t *testing.T) {
	t.Parallel()
	hot, warm := tieredSamples(t, 2), pgtest.Target(t)
	network, err := proxy.New(hot.Server.Port)
	pgtest.Must(t, err)
	defer network.Close()
	w := harness.Config(t, fmt.Sprintf(tieredFile, network.Via(hot.URL()), warm.URL()))
	requireText(t, w.Must("lifecycle", "run", "--dry-run").Stdout, "Dry run", "seg-20200601", "disk 48")

	network.Cut()
	for _, flags := range [][]string{
		{"--migration-orphan-policy", "keep"}, {"--migration-orphan-archive-subdir", "/tmp"}, {"--migration-orphan-archive-subdir", "a/../.."},
	} {
		requireText(t, w.Expect(2, append([]string{"lifecycle", "run"}, flags...)...).Stderr, flags[0]) // before it connects
	}
	if report := tieredReport(t, w.Expect(2, "lifecycle", "run", "--json")); len(report.Errors) != 1 || len(report.Orphans.Measure) != 0 {
		t.Fatalf("with the network down: %+v", report)
	}
	network.Mend()

	where := []string{"--measure-root-path", "m", "--migration-orphan-archive-subdir", "lost"}
	requireText(t, w.Must(append([]string{"lifecycle", "run", "metrics", "--report-dir", "r"}, where...)...).Stdout, "Rows moved: 96")
	if reports, err := os.ReadDir(filepath.Join(w.Dir, "r")); len(reports) != 1 {
		t.Fatalf("reports: %v, %v", reports, err)
	}
	reader := exec.CommandContext(t.Context(), "sh", "-c", `gunzip -c m/lost/metrics/seg-*/shard-*/*.jsonl.gz | jq -s 'map(.fields.value.value) | add'`)
	reader.Dir = w.Dir
	if sum, err := reader.CombinedOutput(); strings.TrimSpace(string(sum)) != "1128" {
		t.Fatalf("jq printed %s, %v", sum, err)
	}

	requireText(t, w.Must("lifecycle", "restore", "--since", "2020-06-02").Stdout, "Restored 24 rows")
	requireText(t, w.Must(append([]string{"lifecycle", "restore", "--subject", "disk"}, where...)...).Stdout, "Restored 48 rows", "--hold 2")
	requireText(t, w.Must("lifecycle", "status").Stdout, "held", "Hold 2", "Orphans: disk 48")
	w.Must("lifecycle", "release", "--hold", "2")
	warm.Expect("SELECT metric, count(*) FROM samples GROUP BY 1", "cpu|24")
}

func TestLifecycleSurvivesKills(t *testing.T) {
	t.Parallel()
	const days = 12
	hot, warm := tieredSamples(t, days), pgtest.Target(t)
	want := hot.Query("SELECT * FROM samples")
	w := harness.Config(t, fmt.Sprintf(tieredFile, hot.URL(), warm.URL()))
	random := rand.New(rand.NewPCG(7, 7))
	for left := days; left > 0; left -= 2 {
		run := w.Start("lifecycle", "run")
		hot.Await(fmt.Sprintf("SELECT count(*) < %d FROM pg_tables WHERE tablename ~ '^day_'", left), "t")
		time.Sleep(time.Duration(random.IntN(30_000)) * time.Microsecond) // to land anywhere in a part
		run.Kill()
	}
	w.Must("lifecycle", "run")
	hot.Expect("SELECT count(*) FROM samples", "0")
	warm.Expect("SELECT count(*) FROM samples", "0")
	requireText(t, w.Must("lifecycle", "status").Stdout, fmt.Sprint("Orphans: disk ", 24*days))
	w.Must("lifecycle", "restore", "--until", "2021-01-01")
	w.Must("lifecycle", "restore", "--subject", "disk")
	pgtest.SameLines(t, want, warm.Query("SELECT * FROM samples"))
}

func TestLinksFromBothStagesStayHealthy(t *testing.T) {
	t.Parallel()
	hot, warm := tieredSamples(t, 2), pgtest.Source(t)
	hotCopy, warmCopy := pgtest.Target(t), pgtest.Target(t)
	hot.Exec(`CREATE TABLE hosts (name text PRIMARY KEY); INSERT INTO hosts VALUES ('h0'), ('h1'), ('h2');
		CREATE TABLE rest PARTITION OF samples DEFAULT;
		INSERT INTO samples VALUES ('2020-06-02', 'cpu', 'unknown', 0), ('2020-01-01', 'cpu', 'h0', 0), (now(), 'cpu', 'h0', 0)`)
	w := harness.Config(t, fmt.Sprintf(`
listen: 127.0.0.1:0
sites: {east: %q, attic: %q, west: %q, loft: %q}
links:
  dr: {from: east, to: west}
  old: {from: attic, to: loft}
groups:
  metrics:
    tables: [public.samples]
    subject: {column: metric, registry: public.metrics, key: name}
    series: {column: host, index: public.hosts, key: name}
    premake: 2
    view: true
    stages: [{name: hot, site: east, segment: 1d, ttl: 7d}, {name: warm, site: attic, segment: 7d}]
`, hot.URL(), warm.URL(), hotCopy.URL(), warmCopy.URL()))
	node := w.Start("run")
	w.Must("wait")
	if got, want := tieredReport(t, w.Must("lifecycle", "run", "--json")).Summary,
		(lifecycle.Summary{RowsMoved: 49, SegmentsDeleted: 1, SegmentsRetained: 1, SeriesGapRows: 1}); got != want {
		t.Fatalf("got %+v, want %+v", got, want)
	}
	hot.Exec("INSERT INTO samples VALUES (now() + interval '1 day', 'cpu', 'h0', 1)")
	w.Must("wait")
	pgtest.Equal(t, hot, hotCopy)
	pgtest.Equal(t, warm, warmCopy)
	w.Must("verify")
	node.Stop()

	// A first copy leaves the view out, and with it the password in its user mapping.
	fresh := pgtest.Target(t)
	harness.Link(t, hot.URL(), fresh.URL()).Must("sync", "--once")
	pgtest.Equal(t, hot, fresh)
	fresh.Expect("SELECT count(*) FROM pg_foreign_server", "0")
}

func TestANodeRunsAGroupOnItsSchedule(t *testing.T) {
	t.Parallel()
	hot, warm := tieredSamples(t, 1), pgtest.Target(t)
	w := harness.Config(t, fmt.Sprintf(tieredFile, hot.URL(), warm.URL())+"    schedule: \"@every 1s\"\n")
	node := w.Start("run")
	node.AwaitOutput("finished a lifecycle run")
	hot.Expect("SELECT count(*) FROM samples", "0")
	node.Stop()
}
