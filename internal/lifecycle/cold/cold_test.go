package cold

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"

	"waybill/internal/blob"
	"waybill/internal/pg"
	"waybill/internal/pgtest"
	"waybill/internal/progress"
	"waybill/internal/rows"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var source = pg.Name{Schema: "public", Name: "source"}

func export(t *testing.T, db *pgtest.DB) (Export, blob.Store) {
	conn := db.Connect()
	table, err := pg.LoadTable(t.Context(), conn, source)
	pgtest.Must(t, err)
	store, err := blob.Open(t.Context(), t.TempDir())
	pgtest.Must(t, err)
	return Export{Table: source, Conn: conn, Columns: table.Columns, Rows: rows.Query{From: source.SQL(), View: rows.All}, Progress: progress.Start(t.Context(), "", 0, progress.Rows)}, store
}

// Distinct strings outgrow their dictionary, lists straddle batches, and the last row does not fit its type.
func TestManyRowGroupsReadBack(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec(`CREATE TABLE source AS SELECT i, nullif(md5(i::text), md5((i - i % 7)::text)) AS word, repeat('x', i % 2500) AS filler,
		CASE WHEN i % 5 > 0 THEN array_fill(nullif(i % 3, 0), ARRAY[CASE WHEN i % 1000 = 1 THEN 2000 ELSE i % 4 END]) END AS list,
		(CASE i WHEN 40000 THEN 'NaN' ELSE i / 8.0 END)::numeric(15, 3) AS amount, (-i / 8.0)::numeric(15, 3) AS debt
		FROM generate_series(1, 40000) i`)
	x, store := export(t, db)
	_, err := x.Write(t.Context(), store, "file")
	pgtest.Must(t, err)
	pgtest.Must(t, With(t.Context(), store, "file", func(f *File) error {
		if groups := len(f.file.RowGroups()); groups < 2 || f.Columns[4].Form != decimalForm || f.Columns[4].Exact == "" || f.Columns[5].Exact != "" {
			t.Errorf("%d row groups of %+v", groups, f.Columns)
		}
		return nil
	}))
	unpack(t, db, x, store, "file")
}

// unpack requires that a file holds the rows of the table source.
func unpack(t *testing.T, db *pgtest.DB, x Export, store blob.Store, key string) {
	t.Helper()
	pgtest.Must(t, With(t.Context(), store, key, func(f *File) error {
		values, err := f.Unpack(t.Context(), x.Conn, pg.Name{Schema: "public", Name: "unpacked"})
		var list []string
		for _, c := range x.Columns {
			list = append(list, values[c.Name]+" AS "+c.Name)
		}
		db.Exec("CREATE TABLE copy AS SELECT " + strings.Join(list, ", ") + " FROM unpacked")
		return err
	}))
	const digest = "SELECT count(*), md5(string_agg(md5(t::text), '' ORDER BY i)) FROM "
	db.Expect(digest+"copy t", db.Value(digest+"source t"))
}

// faulty stores something other than what it is given.
type faulty struct {
	blob.Store
	instead func(io.Reader) (io.Reader, error)
}

func (f faulty) Put(ctx context.Context, key string, r io.Reader, size int64) error {
	r, err := f.instead(r)
	if err != nil {
		return err
	}
	return f.Store.Put(ctx, key, r, size)
}

func TestAFileMustReadBack(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec("CREATE TABLE source AS SELECT i, random() FROM generate_series(1, 50000) i")
	x, store := export(t, db)
	_, err := x.Write(t.Context(), store, "old")
	pgtest.Must(t, err)
	old, err := blob.Read(t.Context(), store, "old")
	pgtest.Must(t, err)
	db.Exec("UPDATE source SET random = 0 WHERE i = 50000")

	stale := faulty{store, func(r io.Reader) (io.Reader, error) {
		_, err := io.Copy(io.Discard, r)
		return bytes.NewReader(old), err
	}}
	if _, err := x.Write(t.Context(), stale, "new"); err == nil || !strings.Contains(err.Error(), "did not read back") {
		t.Errorf("a file with one wrong value gave %v", err)
	}
	full := faulty{store, func(io.Reader) (io.Reader, error) { return nil, syscall.ENOSPC }}
	if _, err := x.Write(t.Context(), full, "new"); !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("a full disk gave %v", err)
	}
}

func TestATablesNameStaysInItsFolder(t *testing.T) {
	got := Key("g", pg.Name{Schema: "..", Name: `/../a\b`}, "20260601", 59)
	if want := "g/%2E%2E.%2F%2E%2E%2Fa%5Cb/seg-20260601/part-000000000000003b.parquet"; got != want {
		t.Errorf("got %s", got)
	}
}

func TestALaterVersionIsRefused(t *testing.T) {
	if _, err := parseHeader(`{"version": 3, "columns": 7}`); err == nil || !strings.Contains(err.Error(), "upgrade Waybill") {
		t.Errorf("got %v", err)
	}
}

// testdata/v2.parquet was written from this table by version 2 of the format, and must always open.
const version2Table = `CREATE TABLE source (i int, amount numeric, at timestamptz, tags text[], doc jsonb);
	INSERT INTO source VALUES (1, 1.50, '2020-06-01 12:00Z', '{a,NULL}', '{"k": 1}'), (2, 'NaN', 'infinity', NULL, NULL), (3, 1e-40, NULL, '{}', '7')`

func TestAVersion2FileOpensWhole(t *testing.T) {
	db := pgtest.Source(t)
	db.Exec(version2Table)
	x, _ := export(t, db)
	store, err := blob.Open(t.Context(), "testdata")
	pgtest.Must(t, err)
	unpack(t, db, x, store, "v2.parquet")
}
