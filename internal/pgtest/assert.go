package pgtest

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"waybill/internal/pg"
)

// Patience bounds a wait that only a failure would exhaust.
const Patience = 2 * time.Minute

// Must fails the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually polls state that raises no event, until check returns nil.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("after %s: %v", Patience, err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// Expect fails the test unless the query's Value is want.
func (db *DB) Expect(sql, want string) {
	db.t.Helper()
	if got := db.Value(sql); got != want {
		db.t.Fatalf("%s: %s\n got: %s\nwant: %s", db.Name, sql, got, want)
	}
}

// Await waits until the query succeeds and its Value is want.
func (db *DB) Await(sql, want string) {
	db.t.Helper()
	Eventually(db.t, func() error {
		rows, err := db.TryQuery(sql)
		if got := strings.Join(rows, "\n"); err == nil && got != want {
			return fmt.Errorf("%s: %s\n got: %s\nwant: %s", db.Name, sql, got, want)
		}
		return err
	})
}

// Contents lists every user table, column, type and row as sorted lines, by plain SQL.
func (db *DB) Contents() []string {
	db.t.Helper()
	const tables = `FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
		WHERE c.relkind IN ('r', 'p') AND ` + pg.UserSchemas
	lines := db.Query(`SELECT 'table', n.nspname, c.relname, c.relkind, a.attname, format_type(a.atttypid, a.atttypmod) ` + tables)
	for _, query := range db.Query(`SELECT format('SELECT %L, ROW(%s)::text FROM ONLY %s', c.oid::regclass,
		string_agg(quote_ident(a.attname), ', ' ORDER BY a.attname), c.oid::regclass) ` + tables + ` GROUP BY c.oid`) {
		lines = append(lines, db.Query(query)...)
	}
	slices.Sort(lines)
	return lines
}

// Equal fails the test unless both databases have the same Contents.
func Equal(t testing.TB, want, got *DB) {
	t.Helper()
	SameLines(t, want.Contents(), got.Contents())
}

// SameLines fails the test unless both lists hold the same lines equally often, in any order.
func SameLines(t testing.TB, want, got []string) {
	t.Helper()
	surplus := map[string]int{}
	for _, line := range got {
		surplus[line]++
	}
	for _, line := range want {
		surplus[line]--
	}
	var differences []string
	for line, n := range surplus {
		if n != 0 {
			differences = append(differences, fmt.Sprintf("%.300s (%+d)", line, n))
		}
	}
	if slices.Sort(differences); len(differences) > 0 {
		t.Fatalf("%d lines differ (- missing, + extra):\n%s", len(differences), strings.Join(differences[:min(20, len(differences))], "\n"))
	}
}

// SavedRows is the text of every file of saved rows in a data folder.
func SavedRows(t testing.TB, dataDir string) string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(dataDir, "saved", "*.jsonl.gz"))
	Must(t, err)
	var text strings.Builder
	for _, path := range paths {
		packed, err := os.ReadFile(path)
		Must(t, err)
		rows, err := gzip.NewReader(bytes.NewReader(packed))
		Must(t, err)
		_, err = io.Copy(&text, rows)
		Must(t, err)
	}
	return text.String()
}
