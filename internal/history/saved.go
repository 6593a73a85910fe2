package history

import (
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"waybill/internal/pg"
)

// File describes one file of saved rows.
type File struct {
	Path    string           `json:"file"`
	SavedAt time.Time        `json:"saved_at,omitzero"` // of its first row
	Rows    int64            `json:"rows"`
	Tables  map[string]int64 `json:"tables"`  // rows of each
	Reasons map[string]int64 `json:"reasons"` // rows for each
	Error   string           `json:"error,omitempty"`
}

// List describes the files under dataDir, oldest first. One that cannot be read is listed with its error.
func List(dataDir string) ([]File, error) {
	entries, err := os.ReadDir(filepath.Join(dataDir, folder))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list the saved rows: %w", err)
	}
	files := []File{}
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), extension) {
			files = append(files, describe(filepath.Join(dataDir, folder, entry.Name())))
		}
	}
	slices.SortStableFunc(files, func(a, b File) int { return a.SavedAt.Compare(b.SavedAt) })
	return files, nil
}

func describe(path string) File {
	f := File{Path: path, Tables: map[string]int64{}, Reasons: map[string]int64{}}
	for line, err := range Read(path) {
		if err != nil {
			f.Error = err.Error()
			break
		}
		if f.Rows == 0 {
			f.SavedAt = line.SavedAt
		}
		f.Rows++
		f.Tables[line.Table.String()]++
		f.Reasons[line.Reason]++
	}
	return f
}

// Locate returns the path of a file that a user has named, by its path or as one under dataDir.
func Locate(dataDir, name string) string {
	if _, err := os.Stat(name); err == nil || filepath.Base(name) != name {
		return name
	}
	return filepath.Join(dataDir, folder, name)
}

// Read yields a file's lines. A kill can cut off its end, and no committed transaction's rows were there.
func Read(path string) iter.Seq2[Line, error] {
	return func(yield func(Line, error) bool) {
		err := read(path, func(line Line) bool { return yield(line, nil) })
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			yield(Line{}, &pg.UserError{What: "cannot read saved rows from " + path, Err: err, Next: "waybill saved list names the files"})
		}
	}
}

func read(path string, use func(Line) (more bool)) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	var text io.Reader = file
	if !strings.HasSuffix(path, ".jsonl") { // which a user has unpacked
		if text, err = gzip.NewReader(file); err != nil {
			return err
		}
	}
	for lines := json.NewDecoder(text); ; {
		var line Line
		if err := lines.Decode(&line); err != nil {
			return err
		}
		if line.Version != version {
			return fmt.Errorf("a line has format version %d, and this program knows %d", line.Version, version)
		}
		if !use(line) {
			return nil
		}
	}
}
