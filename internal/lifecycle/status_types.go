package lifecycle

import (
	"slices"
	"time"

	"waybill/internal/unknown"
)

// Status is where a group's segments are, and how its last run ended.
type Status struct {
	Name     string     `json:"name"`
	Catalog  Catalog    `json:"catalog"`
	Schedule string     `json:"schedule,omitempty"`
	Running  bool       `json:"running"`
	LastRun  *time.Time `json:"last_run,omitempty"`
	NextRun  *time.Time `json:"next_run,omitempty"`
	Overdue  bool       `json:"overdue"`         // a scheduled run has not taken place
	Errors   []string   `json:"errors"`          // of the last run
	Faults   []string   `json:"faults"`          // the files that are missing or damaged now
	Healthy  bool       `json:"healthy"`         // none of those three, and every stage can be read
	Error    string     `json:"error,omitempty"` // why the group could not be read
	Hidden   bool       `json:"-"`               // the role may not see its segments, holds and totals

	// Stored totals.
	RowsMoved       int64            `json:"rows_moved"`
	SegmentsDeleted int64            `json:"segments_deleted"`
	OrphanRows      int64            `json:"orphan_rows"`
	Orphans         map[string]int64 `json:"orphans"` // by subject

	// As the last run left them.
	SeriesGapRows    int64 `json:"series_gap_rows"`
	SegmentsRetained int   `json:"segments_retained"`

	Stages []StageStatus `json:"stages"`
	Holds  []Hold        `json:"holds"`
}

// StageUnread reports that some stage could not be read.
func (s Status) StageUnread() bool {
	return slices.ContainsFunc(s.Stages, func(st StageStatus) bool { return st.Error != "" })
}

// TotalsKnown is false if some stage's share of the stored totals is missing.
func (s Status) TotalsKnown() bool {
	return s.Error == "" && !s.Hidden && !slices.ContainsFunc(s.Stages, func(st StageStatus) bool { return st.Error != "" && !st.Cold })
}

// FaultsKnown is false if none is listed, but a stage that may have some could not be read.
func (s Status) FaultsKnown() bool { return s.Error == "" && (len(s.Faults) > 0 || !s.StageUnread()) }

// MarshalJSON gives null for what could not be read.
func (s Status) MarshalJSON() ([]byte, error) {
	type plain Status
	var unread []string
	if !s.TotalsKnown() {
		unread = append(unread, "rows_moved", "segments_deleted", "orphan_rows", "orphans")
	}
	if s.Error != "" {
		unread = append(unread, "running", "overdue", "errors", "series_gap_rows", "segments_retained", "stages")
	}
	if !s.FaultsKnown() {
		unread = append(unread, "faults")
	}
	if s.Error != "" || s.Hidden {
		unread = append(unread, "holds")
	}
	return unknown.Marshal(plain(s), unread...)
}

// StageStatus lists one stage's segments, oldest first.
type StageStatus struct {
	Name     string          `json:"name"`
	Location string          `json:"location"` // the site's name, or the store
	Cold     bool            `json:"cold"`
	Segment  string          `json:"segment"`
	TTL      string          `json:"ttl,omitempty"`
	Error    string          `json:"error,omitempty"` // why the stage could not be read
	Segments []SegmentStatus `json:"segments"`
}

// SegmentState is what a segment waits for.
type SegmentState string

// The states of a segment.
const (
	Live     SegmentState = "live"     // not yet due
	Due      SegmentState = "due"      // the next run moves it
	Moving   SegmentState = "moving"   // a run has begun it
	Retained SegmentState = "retained" // the last run had to leave it; see Reason
	Held     SegmentState = "held"     // it holds restored rows
	Damaged  SegmentState = "damaged"  // one of its files is missing or damaged
	Gone     SegmentState = "gone"     // it has left the stage, and is listed for its orphans
)

// SegmentStatus is one segment of one stage.
type SegmentStatus struct {
	Name    string       `json:"name"`           // such as seg-20260601
	From    *time.Time   `json:"from,omitempty"` // nil if unbounded
	To      *time.Time   `json:"to,omitempty"`
	State   SegmentState `json:"state"`
	Reason  string       `json:"reason,omitempty"`
	Parts   int          `json:"parts"` // partitions, or files
	Rows    int64        `json:"rows"`  // the planner's estimate; exact in a cold stage
	Bytes   int64        `json:"bytes"`
	Orphans int64        `json:"orphans"` // rows archived or discarded from it
}

// Hold keeps restored rows from being aged out.
type Hold struct {
	ID      int64     `json:"id"`
	Stage   string    `json:"stage"`
	Subject string    `json:"subject,omitempty"` // set if the rows came from the archive
	Where   string    `json:"where,omitempty"`
	From    time.Time `json:"from"`
	To      time.Time `json:"to"`
}
