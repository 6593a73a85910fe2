// Package historytest reads saved rows back, for tests.
package historytest

import (
	"testing"

	"waybill/internal/history"
	"waybill/internal/pgtest"
)

// Read returns the lines of a saved file.
func Read(t *testing.T, path string) (rows []history.Line) {
	t.Helper()
	for row, err := range history.Read(path) {
		pgtest.Must(t, err)
		rows = append(rows, row)
	}
	return rows
}
