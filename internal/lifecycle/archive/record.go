// Package archive keeps orphans, the rows whose subject is gone, as gzipped
// JSON lines with a manifest for each segment.
//
// Invariant: a part has one file, named by its id alone, and a manifest is
// derived from the files. So a second pass replaces, and never adds.
package archive

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"unicode/utf8"
)

const formatVersion = 1

// Record is one line of the archive: one row, with its own names and types.
type Record struct {
	FormatVersion     int               `json:"format_version"`
	Group             string            `json:"group"`
	Catalog           string            `json:"catalog"`
	Measure           string            `json:"measure"` // the subject, for streams too
	Table             string            `json:"table"`
	Source            Source            `json:"source"`
	SeriesID          json.RawMessage   `json:"series_id"`
	Entity            []json.RawMessage `json:"entity"`
	Timestamp         string            `json:"timestamp"`
	TimestampUnixNano json.Number       `json:"timestamp_unix_nano"`
	Version           json.RawMessage   `json:"version,omitempty"`
	ElementID         json.RawMessage   `json:"element_id,omitempty"`
	Tags              map[string]Typed  `json:"tags"`
	IndexedTags       map[string]Typed  `json:"indexed_tags,omitzero"`
	Fields            map[string]Typed  `json:"fields,omitzero"`
}

// Source is where a row was when it was found to be an orphan.
type Source struct {
	Stage   string `json:"stage"`
	Segment string `json:"segment"`
	Shard   int    `json:"shard"`
	PartID  string `json:"part_id"`
}

// Typed is a value with its PostgreSQL type. Integers, finite floats and
// booleans are JSON's own; any other value is PostgreSQL's text for it.
type Typed struct {
	Type     string          `json:"type"`
	Value    json.RawMessage `json:"value"`
	Encoding string          `json:"encoding,omitempty"` // base64, for text that is not UTF-8
}

const base64Encoding = "base64"

var null = json.RawMessage("null")

// typed wraps a value's text, which is nil for NULL.
func typed(sqlType string, text []byte) Typed {
	t := Typed{Type: sqlType}
	switch {
	case text == nil:
		t.Value = null
	case sqlType == "boolean":
		t.Value = fmt.Append(nil, string(text) == "t")
	case numberTypes[sqlType] && json.Valid(text):
		t.Value = bytes.Clone(text)
	case utf8.Valid(text):
		t.Value = quote(string(text))
	default:
		t.Value, t.Encoding = quote(base64.StdEncoding.EncodeToString(text)), base64Encoding
	}
	return t
}

var numberTypes = map[string]bool{"smallint": true, "integer": true, "bigint": true, "real": true, "double precision": true}

func quote(text string) json.RawMessage {
	var quoted bytes.Buffer
	encoder := json.NewEncoder(&quoted)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(text) // a string always encodes
	return bytes.TrimSuffix(quoted.Bytes(), []byte("\n"))
}

func (t Typed) text() ([]byte, error) {
	if len(t.Value) == 0 || bytes.Equal(t.Value, null) {
		return nil, nil
	}
	if t.Value[0] != '"' {
		return t.Value, nil
	}
	var text string
	if err := json.Unmarshal(t.Value, &text); err != nil {
		return nil, err
	}
	if t.Encoding == base64Encoding {
		return base64.StdEncoding.AppendDecode([]byte{}, []byte(text))
	}
	return []byte(text), nil
}

// SubjectName is a subject as the archive and reports spell it, since JSON holds only UTF-8.
func SubjectName(subject string) string { return strings.ToValidUTF8(subject, "\ufffd") }

// Columns is all of a record's values, by name.
func (r *Record) Columns() map[string]Typed {
	columns := map[string]Typed{}
	maps.Copy(columns, r.Tags)
	maps.Copy(columns, r.Fields)
	return columns
}

// Row is the named columns' values as PostgreSQL reads them, with nil for NULL.
func (r *Record) Row(names []string) ([][]byte, error) {
	columns := r.Columns()
	row := make([][]byte, len(names))
	for i, name := range names {
		var err error
		if row[i], err = columns[name].text(); err != nil {
			return nil, fmt.Errorf("column %s: %w", name, err)
		}
	}
	return row, nil
}
