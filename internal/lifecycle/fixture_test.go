package lifecycle

import (
	"bufio"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"waybill/internal/fault"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/site"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const (
	day   = 24 * time.Hour
	never = 36500 * day
)

var samples = pg.Name{Schema: "public", Name: "samples"}

func days(n int) segment.Length { return segment.Length{Span: time.Duration(n) * day} }

// Two old days, and a partition that is never due.
const samplesSchema = `
CREATE TABLE metrics (name text PRIMARY KEY);
INSERT INTO metrics VALUES ('cpu'), ('disk');
CREATE TABLE series (id int8 PRIMARY KEY);
INSERT INTO series SELECT generate_series(0, 9);
CREATE TABLE samples (ts timestamptz NOT NULL, metric text, series_id int8, host text, value float8) PARTITION BY RANGE (ts);
CREATE INDEX ON samples (host);
CREATE TABLE day1 PARTITION OF samples FOR VALUES FROM ('2020-06-01') TO ('2020-06-02');
CREATE TABLE day2 PARTITION OF samples FOR VALUES FROM ('2020-06-02') TO ('2020-06-03');
CREATE TABLE future PARTITION OF samples FOR VALUES FROM ('2200-01-01') TO (MAXVALUE);`

// Each day has 12 rows of each metric, in three series.
const samplesRows = `
INSERT INTO samples SELECT '2020-06-01'::timestamptz + i * interval '2 hours', metric, i % 3 + CASE metric WHEN 'cpu' THEN 0 ELSE 5 END, 'h' || i % 3, i + 0.5
FROM generate_series(0, 23) i, unnest('{cpu,disk}'::text[]) metric`

// world is a group with a hot and a warm site, and a folder for its files.
type world struct {
	t *testing.T
	Spec
	hot, warm   *pgtest.DB // the homes
	hots, warms []*pgtest.DB
	dir         string
	step        func(name string) error // see at
}

// newWorld has no tables yet. Sites of several shards are split by different keys.
func newWorld(t *testing.T, shards int) *world {
	w := &world{t: t, dir: t.TempDir()}
	hot, warm := site.Site{Name: "east"}, site.Site{Name: "attic"}
	for i := range shards {
		w.hots, w.warms = append(w.hots, pgtest.Source(t)), append(w.warms, pgtest.Target(t))
		hot.Shards = append(hot.Shards, w.hots[i].Endpoint(fmt.Sprint("e", i)))
		warm.Shards = append(warm.Shards, w.warms[i].Endpoint(fmt.Sprint("a", i)))
	}
	if w.hot, w.warm = w.hots[0], w.warms[0]; shards > 1 {
		hot.Placements = []site.Placement{{Name: "samples", Tables: []pg.Name{samples}, Hash: []string{"ts"}}}
		warm.Placements = []site.Placement{{
			Name: "samples", Tables: []pg.Name{samples},
			Range: []site.RangeColumn{{Name: "host"}}, Starts: map[string][]string{"a0": nil, "a1": {"h1"}},
		}}
	}
	w.Spec = Spec{
		Name: "metrics", Catalog: Measure, Tables: []pg.Name{samples}, Options: DefaultOptions(w.dir),
		Stages: []Stage{{Name: "hot", Site: hot, Segment: days(1), TTL: day}, {Name: "warm", Site: warm, Segment: days(7)}},
	}
	return w
}

// metrics is a world with the samples, their registry and their series index.
func metrics(t *testing.T, shards int) *world {
	w := newWorld(t, shards)
	w.Subject = &Lookup{Column: "metric", Table: pg.Name{Schema: "public", Name: "metrics"}, Key: "name"}
	w.Series = &Lookup{Column: "series_id", Table: pg.Name{Schema: "public", Name: "series"}, Key: "id"}
	w.Fields, w.Entity = []string{"value"}, []string{"host"}
	for i, db := range w.hots {
		db.Exec(samplesSchema + samplesRows + fmt.Sprintf(" WHERE i %% %d = %d", shards, i))
	}
	return w
}

// withCold adds a cold stage, for which everything in warm is due.
func (w *world) withCold() *world {
	w.Stages[1].TTL = day
	w.Stages = append(w.Stages, Stage{Name: "cold", Store: filepath.Join(w.dir, "cold"), Segment: days(30)})
	return w
}

// asOwner makes Waybill, and the test's own sessions, the databases' ordinary owners.
func (w *world) asOwner() *world {
	for i, db := range []*pgtest.DB{w.hot, w.warm} {
		role := "app_" + db.Name
		db.Exec("CREATE ROLE " + role + " LOGIN; ALTER DATABASE " + db.Name + " OWNER TO " + role + "; SET ROLE " + role)
		var err error
		w.Stages[i].Site.Shards[0], err = pg.ParseEndpoint(role, db.URLAs(role))
		pgtest.Must(w.t, err)
	}
	return w
}

func (w *world) onHot(sql string) {
	for _, db := range w.hots {
		db.Exec(sql)
	}
}

// run requires a run without errors.
func (w *world) run() *Report {
	w.t.Helper()
	report := Run(w.context(), w.Spec)
	if len(report.Errors) > 0 {
		w.t.Fatal(report.Errors)
	}
	return report
}

// fail requires a run with one error, which has all the words.
func (w *world) fail(words ...string) *Report {
	w.t.Helper()
	report := Run(w.context(), w.Spec)
	if len(report.Errors) != 1 {
		w.t.Fatalf("got errors %q, want one with %q", report.Errors, words)
	}
	contains(w.t, report.Errors[0], words...)
	return report
}

func contains(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Fatalf("%q does not have %q", text, word)
		}
	}
}

// at does something once, the nth time that a run reaches a step. An empty name is any step.
func (w *world) at(name string, nth int, do func() error) {
	w.step = func(reached string) error {
		if name == "" || reached == name {
			if nth--; nth == 0 {
				return do()
			}
		}
		return nil
	}
}

func (w *world) execAt(name string, nth int, db *pgtest.DB, sql string) {
	w.at(name, nth, func() error { return db.Try(sql) })
}

func (w *world) context() context.Context {
	if w.step == nil {
		return w.t.Context()
	}
	return fault.With(w.t.Context(), w.step)
}

// kill ends a run as kill -9 would: with its connections gone, it can tidy nothing up.
func (w *world) kill() error {
	for _, db := range append(w.hots, w.warms...) {
		db.Exec(`SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'waybill'`)
	}
	return fault.ErrKilled
}

func (w *world) killAt(name string, nth int) {
	w.t.Helper()
	w.at(name, nth, w.kill)
	w.fail(fault.ErrKilled.Error())
}

func rowsOf(dbs []*pgtest.DB, from string) []string {
	var rows []string
	for _, db := range dbs {
		rows = append(rows, db.Query("SELECT s::text FROM (SELECT * FROM "+from+") s")...)
	}
	return rows
}

const partitionsSQL = `SELECT string_agg(inhrelid::regclass::text, ' ' ORDER BY inhrelid::regclass::text) FROM pg_inherits WHERE inhparent = 'samples'::regclass`

// files lists what is under a folder of the world, relative to it.
func (w *world) files(folder string) []string {
	var names []string
	root := filepath.Join(w.dir, folder)
	err := filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			names = append(names, strings.TrimPrefix(path, root+"/"))
		}
		return err
	})
	if !errors.Is(err, fs.ErrNotExist) {
		pgtest.Must(w.t, err)
	}
	return names
}

// archived gives every line under a folder, by file, read without Waybill's code.
func (w *world) archived(folder string) map[string][]string {
	lines := map[string][]string{}
	for _, name := range w.files(folder) {
		if !strings.HasSuffix(name, ".jsonl.gz") {
			continue
		}
		file, err := os.Open(filepath.Join(w.dir, folder, name))
		pgtest.Must(w.t, err)
		text, err := gzip.NewReader(file)
		pgtest.Must(w.t, err)
		scanner := bufio.NewScanner(text)
		for scanner.Scan() {
			lines[name] = append(lines[name], scanner.Text())
		}
		pgtest.Must(w.t, errors.Join(scanner.Err(), file.Close()))
	}
	return lines
}

func (w *world) archivedRows() (rows int) {
	for _, lines := range w.archived(string(w.Catalog)) {
		rows += len(lines)
	}
	return rows
}

func (w *world) read(name string) string {
	w.t.Helper()
	text, err := os.ReadFile(filepath.Join(w.dir, name))
	pgtest.Must(w.t, err)
	return string(text)
}

// canonical spells JSON one way, without the named keys.
func canonical(t *testing.T, text string, without ...string) string {
	t.Helper()
	var object map[string]any
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	pgtest.Must(t, decoder.Decode(&object))
	for _, key := range without {
		delete(object, key)
	}
	spelled, err := json.Marshal(object)
	pgtest.Must(t, err)
	return string(spelled)
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}

type counts = map[string]int64

func (w *world) expectOrphans(report *Report, want counts) {
	w.t.Helper()
	equal(w.t, "orphans", report.Orphans.Of(w.Catalog)[w.Name], want)
}
