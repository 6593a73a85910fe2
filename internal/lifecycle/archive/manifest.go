package archive

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"waybill/internal/blob"
)

// Manifest sums up one segment's files.
type Manifest struct {
	FormatVersion int       `json:"format_version"`
	Group         string    `json:"group"`
	Catalog       string    `json:"catalog"`
	SourceStage   string    `json:"source_stage"` // of the oldest part; each record names its own
	Segment       string    `json:"segment"`
	Policy        string    `json:"policy"`
	GeneratedAt   time.Time `json:"generated_at"`
	TotalRows     int64     `json:"total_rows"`
	TotalSeries   int       `json:"total_series"`
	Measures      []Subject `json:"measures"`
}

// Subject is one subject's share of a segment.
type Subject struct {
	Measure string   `json:"measure"`
	Rows    int64    `json:"rows"`
	Series  int      `json:"series"` // distinct over all files
	Files   []string `json:"files"`  // relative to the manifest

	series map[uint64]struct{}
}

// brief is what a manifest needs of a Record.
type brief struct {
	FormatVersion int             `json:"format_version"`
	Measure       string          `json:"measure"`
	Source        Source          `json:"source"`
	SeriesID      json.RawMessage `json:"series_id"`
}

func (a Archive) manifestKey(segment string) string { return a.folder(segment) + "manifest.json" }

// DropManifest comes before a change to a segment's files, so that no stale one outlives a kill.
func (a Archive) DropManifest(ctx context.Context, segment string) error {
	return a.Store.Delete(ctx, a.manifestKey(segment))
}

// EnsureManifest writes a segment's manifest if it has none.
func (a Archive) EnsureManifest(ctx context.Context, segment string, now time.Time) error {
	found, err := a.Store.List(ctx, a.manifestKey(segment))
	if err != nil || len(found) > 0 {
		return err
	}
	return a.WriteManifest(ctx, segment, now)
}

// WriteManifest derives a segment's manifest from its files, stores it and reads it back.
func (a Archive) WriteManifest(ctx context.Context, segment string, now time.Time) error {
	key := a.manifestKey(segment)
	m, err := a.survey(ctx, segment)
	if err != nil {
		return err
	}
	if m.TotalRows == 0 {
		return a.Store.Delete(ctx, key)
	}
	m.GeneratedAt = now.UTC().Truncate(time.Second)
	text, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	text = append(text, '\n')
	if err := a.Store.Put(ctx, key, bytes.NewReader(text), int64(len(text))); err != nil {
		return err
	}
	stored, err := blob.Read(ctx, a.Store, key)
	if err == nil && !bytes.Equal(stored, text) {
		err = fmt.Errorf("%s did not read back as it was written", key)
	}
	return err
}

func (a Archive) survey(ctx context.Context, segment string) (Manifest, error) {
	m := Manifest{FormatVersion: formatVersion, Group: a.Group, Catalog: a.Catalog, Segment: segment, Policy: "archive"}
	parts, err := a.list(ctx, a.folder(segment))
	if err != nil {
		return m, err
	}
	subjects := map[string]*Subject{}
	oldest := ""
	for _, object := range parts {
		p, _ := PartOf(object.Key)
		file := p.file()
		count := func(line *brief) error {
			if oldest == "" || line.Source.PartID < oldest {
				oldest, m.SourceStage = line.Source.PartID, line.Source.Stage
			}
			if subjects[line.Measure] == nil {
				subjects[line.Measure] = &Subject{Measure: line.Measure, series: map[uint64]struct{}{}}
			}
			subjects[line.Measure].add(file, line.SeriesID)
			return checkVersion(line.FormatVersion)
		}
		if err := a.unzip(ctx, a.Key(p), func(r io.Reader) error { return decodeLines(r, count) }); err != nil {
			return m, err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(subjects)) {
		s := subjects[name]
		m.Measures = append(m.Measures, *s)
		m.TotalRows += s.Rows
		m.TotalSeries += s.Series
	}
	return m, nil
}

func (s *Subject) add(file string, series json.RawMessage) {
	s.Rows++
	s.series[hash(series)] = struct{}{}
	s.Series = len(s.series)
	if len(s.Files) == 0 || s.Files[len(s.Files)-1] != file {
		s.Files = append(s.Files, file)
	}
}

// MayHold reports whether a part can have rows of a subject. Without a manifest, any can.
func (a Archive) MayHold(ctx context.Context, p Part, subject string) (bool, error) {
	key := a.manifestKey(p.Segment)
	text, err := blob.Read(ctx, a.Store, key)
	if errors.Is(err, blob.ErrNotFound) || errors.Is(err, blob.ErrArchived) {
		return true, nil
	}
	var m Manifest
	if err == nil {
		err = json.Unmarshal(text, &m)
	}
	if err == nil {
		err = checkVersion(m.FormatVersion)
	}
	if err != nil {
		return false, fmt.Errorf("read %s: %w", key, err)
	}
	return slices.ContainsFunc(m.Measures, func(s Subject) bool {
		return s.Measure == subject && slices.Contains(s.Files, p.file())
	}), nil
}
