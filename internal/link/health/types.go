// Package health describes a link from what its databases hold, whether or not a node is running.
//
// Invariant: a link is healthy only on the evidence of a recent, clean verification that nothing has
// outdated, and only while a node is applying its changes.
package health

import (
	"time"

	"waybill/internal/change"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/unknown"
)

// State is what a link or a lane is doing.
type State string

// The states of a link or a lane.
const (
	Copying    State = "copying"
	Streaming  State = "streaming"
	Waiting    State = "waiting"
	Recovering State = "recovering"
	Paused     State = "paused"
	Blocked    State = "blocked"
	Stopped    State = "stopped"
)

// Health is how far a link's target can be trusted.
type Health string

// The levels of health, worst first.
const (
	Diverged    Health = "diverged"
	Unavailable Health = "unavailable"
	Lagging     Health = "lagging"
	Unverified  Health = "unverified"
	Healthy     Health = "healthy"
)

// Status is one link in the output of status --json. What is not known is null.
type Status struct {
	Name   string `json:"name"`
	From   string `json:"from"`
	To     string `json:"to"`
	State  State  `json:"state"`
	Health Health `json:"health"`
	Reason string `json:"reason,omitempty"`

	ReadAt  time.Time  `json:"read_at"`
	KnownAt *time.Time `json:"known_at,omitempty"` // a target is away, and what it stores is given as of this time

	LagSeconds *float64          `json:"lag_seconds"`
	SafeTime   *time.Time        `json:"safe_time"`
	VerifiedAt *time.Time        `json:"verified_at"`
	Progress   *progress.Figures `json:"progress,omitempty"` // of a copy, a recovery or a verification

	RetainedWALBytes int64  `json:"retained_wal_bytes"`
	RetainedWALLimit *int64 `json:"retained_wal_limit_bytes"`
	FullestSlot      *int64 `json:"retained_wal_percent"` // of its own limit
	Totals

	HistorySeconds float64 `json:"history_seconds"` // how long the target keeps old rows; 0 if it keeps none
	HistoryBytes   int64   `json:"history_bytes"`   // on the target

	NotFollowed []string      `json:"not_followed,omitempty"`
	NotStreamed []string      `json:"not_streamed,omitempty"` // tables that are compared from time to time instead
	Remarks     []pg.Finding  `json:"remarks,omitempty"`      // what the last verification named, and only a switchover minds
	Ignored     pg.IgnoreList `json:"ignored"`
	Lanes       []Lane        `json:"lanes"`

	// SwitchoverObstacles are the known ones. A dry run looks for more.
	SwitchoverObstacles []string `json:"switchover_obstacles"`

	SourceUnread  bool `json:"-"` // so RetainedWALBytes is not known
	TargetUnread  bool `json:"-"` // so Totals and HistorySeconds are not known
	HistoryUnread bool `json:"-"` // so HistoryBytes is not known

	partial bool    // rules leave out some rows or columns
	asRead  *Status // before Recalling filled it in
}

// Totals are what a link's targets have counted.
type Totals struct {
	Recoveries        int64 `json:"recoveries"`
	RecoveriesPending int64 `json:"recoveries_pending"`
	RowsRecovered     int64 `json:"rows_recovered"`
	RowsApplied       int64 `json:"rows_applied"`
	RowsSaved         int64 `json:"rows_saved"`
	RowsDiscarded     int64 `json:"rows_discarded"`
	RowsDrifted       int64 `json:"rows_drifted"`
}

// MarshalJSON gives null for what could not be read.
func (s Status) MarshalJSON() ([]byte, error) {
	type plain Status
	var unread []string
	if s.TargetUnread {
		unread = []string{
			"recoveries", "recoveries_pending", "rows_recovered", "rows_applied", "rows_saved", "rows_discarded", "rows_drifted",
			"history_seconds",
		}
	}
	if s.HistoryUnread {
		unread = append(unread, "history_bytes")
	}
	if s.SourceUnread {
		unread = append(unread, "retained_wal_bytes")
	}
	return unknown.Marshal(plain(s), unread...)
}

// Lane is the path from one source shard to one target shard.
type Lane struct {
	From      string `json:"from"`
	To        string `json:"to"`
	State     State  `json:"state"`
	Reason    string `json:"reason,omitempty"`
	Available bool   `json:"available"`
	Owner     string `json:"owner,omitempty"`

	Cursor       change.LSN `json:"cursor"`
	LastShipTime *time.Time `json:"last_ship_time"`
	VerifiedAt   *time.Time `json:"verified_at"`
	Verified     bool       `json:"verified"` // that verification was clean, and nothing has outdated it
	InQueue      int64      `json:"in_queue"` // changes read and not yet applied
	RowsApplied  int64      `json:"rows_applied"`

	// Differences is what the last verification found and nothing has repaired.
	Differences []state.Difference `json:"differences,omitempty"`

	Progress *progress.Figures `json:"progress,omitempty"`

	Reconnecting bool `json:"reconnecting,omitempty"` // a node is running, and is between two sessions
	TargetUnread bool `json:"-"`                      // so Cursor and RowsApplied are not known
}

// MarshalJSON gives null for what could not be read.
func (l Lane) MarshalJSON() ([]byte, error) {
	type plain Lane
	var unread []string
	if l.TargetUnread {
		unread = []string{"cursor", "rows_applied", "in_queue"}
	} else if !l.Available {
		unread = []string{"in_queue"}
	}
	return unknown.Marshal(plain(l), unread...)
}
