package lifecycle

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"waybill/internal/pgtest"
)

// What every record of the deleted metric must be, worked out by the server. %d is the shard.
const recordsSQL = `
SELECT jsonb_build_object('format_version', 1, 'group', 'metrics', 'measure', 'disk', 'table', 'public.samples',
  'source', jsonb_build_object('stage', 'hot', 'segment', to_char(ts, 'YYYYMMDD'), 'shard', %d, 'part_id', 'ID'),
  'series_id', series_id, 'entity', jsonb_build_array(host),
  'timestamp', to_char(ts, 'YYYY-MM-DD"T"HH24:MI:SS"Z"'), 'timestamp_unix_nano', extract(epoch FROM ts)::int8 * 1000000000) || %s
FROM samples, LATERAL (SELECT
  jsonb_build_object('host', jsonb_build_object('type', 'text', 'value', host)) AS indexed,
  jsonb_build_object('value', jsonb_build_object('type', 'double precision', 'value', value)) AS fields,
  jsonb_build_object('ts', jsonb_build_object('type', 'timestamp with time zone', 'value', ts::text),
    'metric', jsonb_build_object('type', 'text', 'value', metric),
    'series_id', jsonb_build_object('type', 'bigint', 'value', series_id)) AS plain) shapes
WHERE metric = 'disk'`

var ownKeys = map[Catalog]string{
	Measure: `jsonb_build_object('catalog', 'measure', 'version', samples.xmin::text::int8, 'tags', plain || indexed, 'indexed_tags', indexed, 'fields', fields)`,
	Stream:  `jsonb_build_object('catalog', 'stream', 'element_id', samples.ctid::text, 'tags', plain || indexed || fields)`,
}

var partPath = regexp.MustCompile(`^archive/metrics/seg-(2020060[12])/shard-([01])/part-([0-9a-f]{16})\.jsonl\.gz$`)

func TestEachCatalogEndToEndOnShardedStages(t *testing.T) {
	for _, catalog := range []Catalog{Measure, Stream} {
		t.Run(string(catalog), func(t *testing.T) {
			t.Parallel()
			w := metrics(t, 2)
			if w.Catalog = catalog; catalog == Stream {
				w.Fields = nil
			}
			w.onHot("DELETE FROM metrics WHERE name = 'disk'")
			kept := rowsOf(w.hots, "samples WHERE metric = 'cpu'")
			var records []string
			for i, db := range w.hots {
				for _, record := range db.Query(fmt.Sprintf(recordsSQL, i, ownKeys[catalog])) {
					records = append(records, canonical(t, record))
				}
			}

			report := w.run()

			checkReport(w, report)
			pgtest.SameLines(t, kept, rowsOf(w.warms, "samples"))
			w.warms[0].Expect("SELECT DISTINCT host FROM samples", "h0")
			w.warms[1].Expect("SELECT DISTINCT host FROM samples ORDER BY 1", "h1\nh2")
			for _, db := range w.hots {
				db.Expect(partitionsSQL, "future")
				db.Expect("SELECT to_regclass('day1'), to_regclass('day2')", "NULL|NULL")
			}
			checkArchive(w, records)
		})
	}
}

func checkReport(w *world, report *Report) {
	printed, err := json.Marshal(report)
	pgtest.Must(w.t, err)
	other := map[Catalog]Catalog{Measure: Stream, Stream: Measure}[w.Catalog]
	equal(w.t, "report", canonical(w.t, string(printed), "generated_at", "segments"), canonical(w.t, fmt.Sprintf(`{"report_version": 1,
		"summary": {"rows_moved": 24, "segments_deleted": 2, "segments_retained": 0, "series_gap_rows": 0}, "errors": [],
		"orphans": {"policy": "archive", %q: {"metrics": {"disk": 24}}, %q: {}}}`, w.Catalog, other)))
	equal(w.t, "saved report", canonical(w.t, w.read("reports/"+w.files("reports")[0])), canonical(w.t, string(printed)))
	equal(w.t, "the other catalog's files", w.files(string(other)), nil)
}

func checkArchive(w *world, records []string) {
	t, root := w.t, string(w.Catalog)
	archived := w.archived(root)
	equal(t, "files", len(w.files(root)), 6) // four parts and two manifests
	var got []string
	files, ids := map[string][]string{}, map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(archived)) {
		path := partPath.FindStringSubmatch(name)
		if path == nil || ids[path[3]] {
			t.Fatalf("%s is misplaced, or repeats an id", name)
		}
		ids[path[3]], files[path[1]] = true, append(files[path[1]], fmt.Sprintf(`"shard-%s/part-%s.jsonl.gz"`, path[2], path[3]))
		for _, line := range archived[name] {
			contains(t, line, fmt.Sprintf(`"segment":%q,"shard":%s,`, path[1], path[2]))
			got = append(got, canonical(t, strings.Replace(line, path[3], "ID", 1)))
		}
	}
	pgtest.SameLines(t, records, got)
	for segment, names := range files {
		// Both shards have all three series, so a sum over the parts would give six.
		manifest := w.read(root + "/archive/metrics/seg-" + segment + "/manifest.json")
		contains(t, manifest, `"generated_at": "2`)
		equal(t, "manifest", canonical(t, manifest, "generated_at"), canonical(t, fmt.Sprintf(`{"format_version": 1, "group": "metrics",
			"catalog": %q, "source_stage": "hot", "segment": %q, "policy": "archive", "total_rows": 12, "total_series": 3,
			"measures": [{"measure": "disk", "rows": 12, "series": 3, "files": [%s]}]}`, root, segment, strings.Join(names, ","))))
	}
}

func TestRecordsTakeTheirIdentitiesFromKeysAndColumns(t *testing.T) {
	t.Parallel()
	w := metrics(t, 1)
	w.Series, w.Version = nil, "series_id"
	w.hot.Exec("DELETE FROM metrics WHERE name = 'disk'; ALTER TABLE samples ADD PRIMARY KEY (metric, ts)")
	first := func() string {
		archived := w.archived(string(w.Catalog))
		return archived[slices.Min(slices.Collect(maps.Keys(archived)))][0]
	}
	w.killAt("archived", 1)
	contains(t, first(), `"version":5,`)
	w.Catalog, w.Fields, w.Version = Stream, nil, ""
	w.killAt("archived", 1)
	contains(t, first(), `"element_id":"[\"disk\",\"2020-06-01 00:00:00+00\"]"`)
	w.ElementID = "host"
	w.run()
	contains(t, first(), `"element_id":"h0"`)
	contains(t, w.read("stream/archive/metrics/seg-20200601/manifest.json"), `"total_series": 3`) // by entity
}
