package lifecycle

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"waybill/internal/blob"
)

const reportVersion = 1

// Report is what one run did.
type Report struct {
	GeneratedAt   time.Time       `json:"generated_at"`
	ReportVersion int             `json:"report_version"`
	DryRun        bool            `json:"dry_run,omitempty"`
	Summary       Summary         `json:"summary"`
	Errors        []string        `json:"errors"` // never about orphans or gaps
	Warnings      []string        `json:"warnings,omitempty"`
	Orphans       Orphans         `json:"orphans"`
	Segments      []SegmentReport `json:"segments"`
}

// Summary adds up a report's segments. A row counts once for each stage that it leaves.
type Summary struct {
	RowsMoved        int64 `json:"rows_moved"`
	SegmentsDeleted  int   `json:"segments_deleted"`
	SegmentsRetained int   `json:"segments_retained"`
	SeriesGapRows    int64 `json:"series_gap_rows"`
	RowsExpired      int64 `json:"rows_expired,omitempty"` // deleted by the last stage's TTL
	FilesJoined      int   `json:"files_joined,omitempty"` // small cold files that went into larger ones
}

// Orphans counts rows by catalog, group and subject. It includes the runs that this one resumes.
type Orphans struct {
	Policy  Policy                      `json:"policy"`
	Measure map[string]map[string]int64 `json:"measure"`
	Stream  map[string]map[string]int64 `json:"stream"`
}

// SegmentReport is what became of one segment of one stage.
type SegmentReport struct {
	Group         string  `json:"group"`
	Stage         string  `json:"stage"`
	Segment       string  `json:"segment"`
	Outcome       Outcome `json:"outcome"`
	Reason        string  `json:"reason,omitempty"` // why it is retained
	RowsMoved     int64   `json:"rows_moved"`
	RowsExpired   int64   `json:"rows_expired,omitempty"`
	OrphanRows    int64   `json:"orphan_rows"`
	SeriesGapRows int64   `json:"series_gap_rows"`

	dropped bool
}

// Outcome is how a run left a segment.
type Outcome string

// The outcomes.
const (
	OutcomeDeleted  Outcome = "deleted"
	OutcomeRetained Outcome = "retained"
	OutcomeSwept    Outcome = "swept" // its rows were all in default partitions, which stay
)

func newReport(began time.Time, options Options) *Report {
	return &Report{
		GeneratedAt: began.UTC().Truncate(time.Second), ReportVersion: reportVersion, DryRun: options.DryRun,
		Errors: []string{}, Segments: []SegmentReport{},
		Orphans: Orphans{Policy: options.Policy, Measure: map[string]map[string]int64{}, Stream: map[string]map[string]int64{}},
	}
}

// fail ignores a nil error.
func (r *Report) fail(group string, err error) {
	if err != nil {
		r.Errors = append(r.Errors, "group "+group+": "+strings.ReplaceAll(err.Error(), "\n", "; "))
	}
}

func (r *Report) warn(group, text string) { r.Warnings = append(r.Warnings, "group "+group+": "+text) }

func (r *Report) add(seg SegmentReport) {
	switch {
	case seg.Reason != "":
		seg.Outcome = OutcomeRetained
		r.Summary.SegmentsRetained++
	case seg.dropped:
		seg.Outcome = OutcomeDeleted
		r.Summary.SegmentsDeleted++
	default:
		seg.Outcome = OutcomeSwept
	}
	r.Summary.RowsMoved += seg.RowsMoved
	r.Summary.RowsExpired += seg.RowsExpired
	r.Summary.SeriesGapRows += seg.SeriesGapRows
	r.Segments = append(r.Segments, seg)
}

func (r *Report) merge(other *Report) {
	r.Errors, r.Warnings = append(r.Errors, other.Errors...), append(r.Warnings, other.Warnings...)
	r.Summary.FilesJoined += other.Summary.FilesJoined
	for _, seg := range other.Segments {
		r.add(seg)
	}
	for _, catalog := range []Catalog{Measure, Stream} {
		for group, counts := range other.Orphans.Of(catalog) {
			r.Orphans.add(catalog, group, counts)
		}
	}
}

// Of is one catalog's counts, by group and subject.
func (o Orphans) Of(catalog Catalog) map[string]map[string]int64 {
	if catalog == Stream {
		return o.Stream
	}
	return o.Measure
}

func (o Orphans) add(catalog Catalog, group string, counts map[string]int64) {
	groups := o.Of(catalog)
	for subject, rows := range counts {
		if groups[group] == nil {
			groups[group] = map[string]int64{}
		}
		groups[group][subject] += rows
	}
}

func (r *Report) save(ctx context.Context, dir, group string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	store, err := blob.Open(ctx, dir)
	if err == nil {
		name := group + "-" + time.Now().UTC().Format("20060102T150405.000Z") + ".json"
		err = store.Put(ctx, name, bytes.NewReader(append(text, '\n')), int64(len(text))+1)
	}
	if err != nil {
		return fmt.Errorf("save the report: %w", err)
	}
	return nil
}
