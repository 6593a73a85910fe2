// Package history keeps the rows that Waybill overwrites or deletes. A Recorder keeps those that
// the stream changes, on the target and by transaction. A Saver keeps all others, in files.
//
// Invariant: no row is lost before it has been kept. A Recorder's pages commit
// with the batch that they describe, and a writer calls a Saver's Sync before it commits.
package history

import (
	"cmp"
	"compress/gzip"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/blob"
	"waybill/internal/pg"
)

const (
	version   = 1
	folder    = "saved" // in data_dir
	extension = ".jsonl.gz"
)

// LargeObjects is the table under which the pieces of large objects are saved.
var LargeObjects = pg.Name{Schema: "pg_catalog", Name: "pg_largeobject"}

// Line is one line of a saved file.
type Line struct {
	Version int                `json:"version"`
	SavedAt time.Time          `json:"saved_at"`
	Table   pg.Name            `json:"table"`
	Reason  string             `json:"reason"`
	Row     map[string]*string `json:"row"`
	Base64  []string           `json:"base64,omitempty"` // the columns whose text is not UTF-8, and so is encoded
}

// Saver keeps rows that are about to be lost, in one file that it creates for
// the first of them. It is safe for concurrent use.
type Saver struct {
	dataDir, label string

	mu     sync.Mutex
	path   string
	file   blob.Log
	member *gzip.Writer // each Sync ends a gzip member, so a crash spoils nothing that was synced
	dirty  bool
	err    error // once a write has failed, what the file holds is unknown
}

var unsafeInFileName = regexp.MustCompile(`[^A-Za-z0-9_-]+`)

// NewSaver saves under dataDir/saved, in a file whose name starts with label.
func NewSaver(dataDir, label string) *Saver {
	label = unsafeInFileName.ReplaceAllString(label, "_")
	return &Saver{dataDir: dataDir, label: label[:min(len(label), 100)]}
}

// CanSave reports that a Saver could write to its file.
func CanSave(dataDir string) bool {
	probe := NewSaver(dataDir, "probe")
	err := errors.Join(probe.Save(pg.Name{}, "", nil), probe.Close())
	if probe.Path() != "" {
		err = errors.Join(err, os.Remove(probe.Path()))
	}
	return err == nil
}

// Path is the file's path, or "" if no row has been saved.
func (s *Saver) Path() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.path
}

// Save adds a row, whose values are text or nil. It is durable after Sync.
func (s *Saver) Save(table pg.Name, reason string, row map[string]*string) error {
	line := Line{Version: version, SavedAt: time.Now().UTC(), Table: table, Reason: reason, Row: maps.Clone(row)}
	for column, value := range row {
		if value != nil && !utf8.ValidString(*value) {
			line.Row[column] = new(base64.StdEncoding.EncodeToString([]byte(*value)))
			line.Base64 = append(line.Base64, column)
		}
	}
	slices.Sort(line.Base64)
	return s.do(func() error {
		if err := s.open(); err != nil {
			return err
		}
		s.dirty = true
		encoder := json.NewEncoder(s.member)
		encoder.SetEscapeHTML(false)
		return encoder.Encode(line)
	})
}

// Sync makes every saved row durable.
func (s *Saver) Sync() error { return s.do(s.sync) }

// Close syncs and closes the file. A later Save starts another.
func (s *Saver) Close() error {
	err := s.Sync()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.file != nil {
		err = errors.Join(err, s.file.Close())
		s.file = nil
	}
	return err
}

func (s *Saver) do(step func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return s.err
	}
	if err := step(); err != nil {
		s.err = &pg.UserError{
			What: "cannot save rows in " + filepath.Join(s.dataDir, folder) + ", so they were left in place",
			Next: "make that folder writable, with free space, or choose another data_dir",
			Err:  err,
		}
	}
	return s.err
}

func (s *Saver) sync() error {
	if !s.dirty {
		return nil
	}
	if err := s.member.Close(); err != nil {
		return err
	}
	s.member.Reset(s.file)
	s.dirty = false
	return s.file.Sync()
}

func (s *Saver) open() error {
	if s.file != nil {
		return nil
	}
	name := fmt.Sprintf("%s-%s-*%s", s.label, time.Now().UTC().Format("20060102T150405Z"), extension)
	file, err := blob.CreateLog(s.dataDir, folder, name)
	if err != nil {
		return err
	}
	s.file, s.path, s.member = file, file.Name(), gzip.NewWriter(file)
	return nil
}

// SaveQuery adds the rows of a table that sql reads, and returns their number. They are durable after Sync.
func (s *Saver) SaveQuery(ctx context.Context, conn *pgconn.PgConn, table pg.Name, reason, sql string) (int64, error) {
	rows := conn.ExecParams(ctx, sql, nil, nil, nil, nil)
	var saveErr error
	for saveErr == nil && rows.NextRow() {
		saveErr = s.Save(table, reason, textRow(rows.FieldDescriptions(), rows.Values()))
	}
	tag, err := rows.Close()
	return tag.RowsAffected(), cmp.Or(saveErr, err)
}

// SaveTable durably saves all of one table's own rows, as conn sees them, and returns their number.
func (s *Saver) SaveTable(ctx context.Context, conn *pgconn.PgConn, table pg.Name, reason string) (int64, error) {
	saved, err := s.SaveQuery(ctx, conn, table, reason, "SELECT * FROM ONLY "+table.SQL())
	if err != nil {
		return 0, fmt.Errorf("save the rows of %s: %w", table, err)
	}
	return saved, s.Sync()
}

func textRow(fields []pgconn.FieldDescription, values [][]byte) map[string]*string {
	row := make(map[string]*string, len(fields))
	for i, field := range fields {
		row[field.Name] = nil
		if values[i] != nil {
			row[field.Name] = new(string(values[i]))
		}
	}
	return row
}
