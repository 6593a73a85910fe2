package harness

import (
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"waybill/internal/pgtest"
)

// Saved is the text of every row that w's commands have saved.
func Saved(t testing.TB, w *Waybill) string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(w.Dir, "waybill-data", "saved", "*.jsonl.gz"))
	pgtest.Must(t, err)
	var text strings.Builder
	for _, path := range paths {
		file, err := os.Open(path)
		pgtest.Must(t, err)
		rows, err := gzip.NewReader(file)
		pgtest.Must(t, err)
		_, err = io.Copy(&text, rows)
		pgtest.Must(t, err)
		pgtest.Must(t, file.Close())
	}
	return text.String()
}
