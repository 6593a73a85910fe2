// Package health describes a link from what its databases hold, whether or not a node is running.
//
// Invariant: a link is healthy only on the evidence of a recent, clean verification that nothing has outdated.
package health

import (
	"time"

	"waybill/internal/change"
	"waybill/internal/link/state"
	"waybill/internal/pg"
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

	LagSeconds *float64   `json:"lag_seconds"`
	SafeTime   *time.Time `json:"safe_time"`
	VerifiedAt *time.Time `json:"verified_at"`

	HistorySeconds float64 `json:"history_seconds"` // how long the target keeps old rows; 0 if it keeps none

	RetainedWALBytes  int64 `json:"retained_wal_bytes"`
	HistoryBytes      int64 `json:"history_bytes"` // on the target
	Recoveries        int64 `json:"recoveries"`
	RecoveriesPending int64 `json:"recoveries_pending"`
	RowsRecovered     int64 `json:"rows_recovered"`
	RowsApplied       int64 `json:"rows_applied"`
	RowsSaved         int64 `json:"rows_saved"`
	RowsDiscarded     int64 `json:"rows_discarded"`
	RowsDrifted       int64 `json:"rows_drifted"`

	NotFollowed []string      `json:"not_followed,omitempty"`
	Remarks     []pg.Finding  `json:"remarks,omitempty"` // what the last verification named, and only a switchover minds
	Ignored     pg.IgnoreList `json:"ignored"`
	Lanes       []Lane        `json:"lanes"`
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
	InQueue      int64      `json:"in_queue"` // changes read and not yet applied
	RowsApplied  int64      `json:"rows_applied"`

	// Differences is what the last verification found and nothing has repaired.
	Differences []state.Difference `json:"differences,omitempty"`
}
