// Package historytest reads saved rows back, for tests.
package historytest

import (
	"bufio"
	"compress/gzip"
	"encoding/json"
	"io"
	"os"
	"strings"
	"testing"

	"waybill/internal/history"
	"waybill/internal/pgtest"
)

// Read returns the lines of a saved file.
func Read(t *testing.T, path string) (rows []history.Line) {
	t.Helper()
	file, err := os.Open(path)
	pgtest.Must(t, err)
	defer file.Close()
	var in io.Reader = file
	if strings.HasSuffix(path, ".gz") {
		in, err = gzip.NewReader(file)
		pgtest.Must(t, err)
	}
	lines := bufio.NewScanner(in)
	for lines.Scan() {
		var row history.Line
		pgtest.Must(t, json.Unmarshal(lines.Bytes(), &row))
		rows = append(rows, row)
	}
	pgtest.Must(t, lines.Err())
	return rows
}
