package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

func init() {
	register(
		workload{name: "warm", family: "lifecycle", about: "move 5M metric rows to a warm stage; against a bare binary COPY pipe", run: hotToWarm},
		workload{name: "cold", family: "lifecycle", about: "move 5M metric rows to Parquet; against COPY to CSV and DuckDB", run: hotToCold},
		workload{name: "archive", family: "lifecycle", about: "archive 500k orphans", run: hotToArchive},
		workload{name: "tier-memory", family: "lifecycle", about: "move 5M and 50M rows through warm to Parquet", byName: true, run: tierMemory},
		workload{name: "tier-jobs", family: "lifecycle", about: "adopt, age, verify, restore and erase 50M rows", byName: true, run: tierJobs},
	)
}

const (
	metricRows = 5_000_000

	samplesTable = `CREATE TABLE samples (ts timestamptz NOT NULL, metric text NOT NULL, series_id int8 NOT NULL, host text NOT NULL, value float8)
		PARTITION BY RANGE (ts); CREATE INDEX ON samples (series_id, ts)`
	samplesDay = "CREATE TABLE samples_day PARTITION OF samples FOR VALUES FROM ('2020-06-01 UTC') TO ('2020-06-02 UTC')"

	// 20 metrics on 250 hosts, scraped at even steps through one day.
	samplesRows = `INSERT INTO samples SELECT timestamptz '2020-06-01 UTC' + i / 5000 * (interval '1 day' / (%d / 5000 + 1)),
		'metric_' || i %% 20, i %% 5000, 'host-' || i %% 5000 / 20, abs(hashint4(i) %% 10000) / 100.0 FROM generate_series(0, %[1]d - 1) i`

	tiersFile = `sites: {hot: %q, warm: %q}
groups:
  metrics:
    tables: [public.samples]
    subject: {column: metric, registry: public.metrics, key: name}
    time: ts
    fields: [value]
    entity: [host]
    stages: [{name: hot, site: hot, segment: 1d, ttl: 1d}, %s]
`
	warmStage = "{name: warm, site: warm, segment: 7d}"
	coldStage = "{name: cold, store: ./cold, segment: 30d}"
)

// tiers is a hot database with one expired day, and an empty warm one.
type tiers struct {
	e         *env
	hot, warm *db
	rows      int
	heapBytes int64
	digest    string // of the day's rows
}

const tiersDigest = "SELECT concat(count(*), ' rows, hash ', sum(hashtextextended(s::text, 0))) FROM samples s"

// withTiers gives work new databases, and removes them and the files afterwards.
func withTiers(ctx context.Context, e *env, rows int, stages string, work func(*tiers) error) (err error) {
	t := &tiers{e: e, rows: e.scaled(rows)}
	if t.hot, err = e.newDB(ctx, e.source); err != nil {
		return err
	}
	if t.warm, err = e.newDB(ctx, e.target); err != nil {
		return err
	}
	err = errors.Join(
		t.hot.exec(ctx, samplesTable, "CREATE TABLE metrics AS SELECT 'metric_' || i AS name FROM generate_series(0, 19) i"),
		os.WriteFile(t.path("tiers.yaml"), fmt.Appendf(nil, tiersFile, t.hot.url(), t.warm.url(), stages), 0o600))
	if err == nil {
		err = work(t)
	}
	return errors.Join(err, t.hot.drop(ctx), t.warm.drop(ctx), t.clear())
}

func (t *tiers) path(name string) string { return filepath.Join(t.e.dir, name) }

func (t *tiers) clear() error {
	return errors.Join(os.RemoveAll(t.path("cold")), os.RemoveAll(t.path("samples.csv")), os.RemoveAll(t.path("samples.parquet")),
		os.RemoveAll(t.path("waybill-data/measure")))
}

// reset brings the hot day back if a run has taken it, and empties the later stages.
func (t *tiers) reset(ctx context.Context) error {
	var gone bool
	err := t.hot.scan(ctx, "SELECT to_regclass('samples_day') IS NULL", &gone)
	if err == nil && gone {
		err = t.hot.exec(ctx, samplesDay, fmt.Sprintf(samplesRows, t.rows), "VACUUM ANALYZE samples", "CHECKPOINT")
	}
	if err == nil && t.digest == "" {
		err = t.hot.scan(ctx, "SELECT ("+tiersDigest+"), pg_table_size('samples_day')", &t.digest, &t.heapBytes)
	}
	// A run would report the files of the one before as lost.
	const forgetFiles = "DO $$ BEGIN DELETE FROM waybill.lifecycle_files; EXCEPTION WHEN undefined_table OR invalid_schema_name THEN END $$"
	return errors.Join(err, t.hot.exec(ctx, forgetFiles), t.warm.exec(ctx, "DROP TABLE IF EXISTS samples", "CHECKPOINT"), t.clear())
}

// turn is one contender's run from a fresh start, with its result checked.
func (t *tiers) turn(ctx context.Context, run func(context.Context) (sample, error), check func(context.Context) error) func() (sample, error) {
	return func() (sample, error) {
		if err := t.reset(ctx); err != nil {
			return sample{}, err
		}
		s, err := run(ctx)
		if err != nil {
			return sample{}, err
		}
		return s, check(ctx)
	}
}

func (t *tiers) migrate(ctx context.Context) (sample, error) {
	return t.e.waybill(ctx, "lifecycle", "run", "-c", "tiers.yaml", "--accept-orphans") // the archive workload empties the registry
}

func (t *tiers) pipe(ctx context.Context) (sample, error) {
	if err := t.warm.exec(ctx, samplesTable, samplesDay); err != nil {
		return sample{}, err
	}
	return timed(func() error { return t.e.pipe(ctx, t.hot, t.warm, "samples_day", "samples") })
}

func (t *tiers) checkWarm(ctx context.Context) error {
	var digest string
	if err := t.warm.scan(ctx, tiersDigest, &digest); err != nil || digest == t.digest {
		return err
	}
	return fmt.Errorf("warm has %s, and hot had %s", digest, t.digest)
}

func hotToWarm(ctx context.Context, e *env) error {
	return withTiers(ctx, e, metricRows, warmStage, func(t *tiers) error {
		figures, err := e.hold(contest{contenders: []contender{
			{"COPY pipe", t.turn(ctx, t.pipe, t.checkWarm)}, {"waybill", t.turn(ctx, t.migrate, t.checkWarm)},
		}})
		if err == nil {
			e.faster(figures[1], figures[0], 0.5)
		}
		return err
	})
}

// count runs a DuckDB script that ends by counting the rows.
func (t *tiers) count(ctx context.Context, script string) error {
	program, err := exec.LookPath("duckdb")
	if err != nil {
		program = "/opt/waybill-tools/bin/duckdb"
	}
	cmd := exec.CommandContext(ctx, program, "-list", "-noheader", "-c", script)
	cmd.Dir = t.e.dir
	rows, err := output(cmd)
	if err == nil && strings.TrimSpace(rows) != fmt.Sprint(t.rows) {
		err = fmt.Errorf("DuckDB counts %s rows of %d", strings.TrimSpace(rows), t.rows)
	}
	return err
}

func (t *tiers) throughCSV(ctx context.Context) (sample, error) {
	return timed(func() error {
		export := t.e.psql(ctx, t.hot, `\copy samples_day TO samples.csv (FORMAT csv, HEADER)`)
		export.Dir = t.e.dir
		if _, err := output(export); err != nil {
			return err
		}
		return t.count(ctx, "COPY (FROM 'samples.csv') TO 'samples.parquet' (COMPRESSION zstd); SELECT count(*) FROM 'samples.parquet'")
	})
}

func (t *tiers) checkCold(ctx context.Context) error {
	return t.count(ctx, "SELECT count(value) FROM 'cold/**/*.parquet'")
}

func hotToCold(ctx context.Context, e *env) error {
	return withTiers(ctx, e, metricRows, coldStage, func(t *tiers) error {
		var stored int64
		measure := func(ctx context.Context) (err error) {
			stored, err = treeBytes(t.path("cold"))
			return errors.Join(err, t.checkCold(ctx))
		}
		figures, err := e.hold(contest{contenders: []contender{
			{"CSV and DuckDB", t.turn(ctx, t.throughCSV, func(context.Context) error { return nil })}, // it counts as part of its work
			{"waybill", t.turn(ctx, t.migrate, measure)},
		}})
		if err == nil {
			e.faster(figures[1], figures[0], 1)
			e.note("Parquet is %.1f times smaller than the table, without its index", float64(t.heapBytes)/float64(stored))
		}
		return err
	})
}

func hotToArchive(ctx context.Context, e *env) error {
	return withTiers(ctx, e, metricRows/10, coldStage, func(t *tiers) error {
		if err := t.hot.exec(ctx, "TRUNCATE metrics"); err != nil {
			return err
		}
		var lines, text int64
		s, err := t.turn(ctx, t.migrate, func(ctx context.Context) error {
			counts, err := output(exec.CommandContext(ctx, "sh", "-c", `gunzip -c "$0"/*/*/*/*/*.gz | wc -lc`, t.path("waybill-data/measure")))
			if err == nil {
				_, err = fmt.Sscan(counts, &lines, &text)
			}
			if err == nil && lines != int64(t.rows) {
				err = fmt.Errorf("the archive has %d lines for %d rows", lines, t.rows)
			}
			return err
		})()
		if err != nil {
			return err
		}
		stored, err := treeBytes(t.path("waybill-data/measure"))
		e.note("%s; gzip makes the lines %.1f times smaller", figure{name: "waybill", sample: s}, float64(text)/float64(stored))
		return err
	})
}

func tierMemory(ctx context.Context, e *env) error {
	for _, rows := range []int{metricRows, 10 * metricRows} {
		err := withTiers(ctx, e, rows, "{name: warm, site: warm, segment: 7d, ttl: 1d}, "+coldStage, func(t *tiers) error {
			s, err := t.turn(ctx, t.migrate, t.checkCold)()
			if err == nil {
				e.atMost(fmt.Sprintf("peak memory for %d rows", t.rows), float64(s.peakBytes)/mebibyte, " MiB", memoryGoal/mebibyte)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// tierJobs takes a plain table through every command, and holds each to the memory goal.
func tierJobs(ctx context.Context, e *env) error {
	return withTiers(ctx, e, 10*metricRows, coldStage, func(t *tiers) error {
		err := t.hot.exec(ctx, "CREATE TABLE plain (LIKE samples); DROP TABLE samples; ALTER TABLE plain RENAME TO samples",
			fmt.Sprintf(samplesRows, t.rows))
		if err != nil {
			return err
		}
		for _, command := range [][]string{
			{"adopt"}, {"run"}, {"verify", "--deep"}, {"sql"}, {"restore", "--where", "series_id = 7"},
			{"erase", "--where", "series_id = 8", "--apply"}, {"release", "--hold", "1", "--keep"},
		} {
			s, err := e.waybill(ctx, append([]string{"lifecycle", command[0], "metrics", "-c", "tiers.yaml"}, command[1:]...)...)
			if err != nil {
				return err
			}
			e.note("%s", figure{name: command[0], sample: s})
			e.atMost("peak memory of "+command[0], float64(s.peakBytes)/mebibyte, " MiB", memoryGoal/mebibyte)
		}
		return nil
	})
}

func treeBytes(root string) (total int64, err error) {
	err = filepath.WalkDir(root, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			total += info.Size()
		}
		return err
	})
	return total, err
}
