package cursor

import (
	"slices"
	"time"

	"waybill/internal/change"
	"waybill/internal/trust"
)

// Stored is all that a target shard keeps about one lane. Its slices and maps are
// never changed in place, so a copy is safe to keep and to give to another goroutine.
type Stored struct {
	Position
	Record

	// Published maps each streamed table to its entry in the publication. The
	// entry is new if the table was taken out and put back.
	Published Membership
}

// Membership maps tables to their entries in a publication.
type Membership = map[change.OID]change.OID

// Position is the part that every batch moves.
type Position struct {
	Last        change.Txn
	ShipTime    time.Time // everything that committed before it is on the target
	RowsApplied int64
	Decision    string // the last atomic batch that this shard decided to commit
}

// Phase is how far a lane's first copy has come.
type Phase string

// The phases, in order.
const (
	New           Phase = "new"
	TablesCreated Phase = "copying"
	RowsCopied    Phase = "copied" // and the indexes may not be there
	Ready         Phase = "ready"
)

// Record is the part that commits with the position only when it changes.
type Record struct {
	Phase Phase `json:"phase"`
	Landmark
	Seat trust.Seat `json:"seat"` // of the source, as last trusted or loaded from

	// Snapshot is the one that a copy or a recovery loaded. The stream skips
	// what it covers, until Heartbeat, which was written after it, goes by.
	// SnapshotUntil is that heartbeat's Xmax, which any later one exceeds.
	Snapshot      string     `json:"snapshot"`
	SnapshotUntil change.XID `json:"snapshot_until"`

	// Fingerprint is the source's catalog as the target last matched it in full. "" matches none.
	Fingerprint string `json:"fingerprint"`

	// Polled names the tables that no stream can carry, each with the reason.
	Polled []string `json:"polled"`

	// Placed names each table's placements, as the lane last shipped by them.
	Placed map[string]string `json:"placed"`

	// Stale tables have had changes skipped, and Drift lists keys whose update or
	// delete found no row; nil is the whole table. Both are owed a reconcile.
	Stale []change.OID              `json:"stale"`
	Drift map[change.OID][][]string `json:"drift"`

	// Up to IsolateUntil transactions go one by one, to find the one that the
	// target rejects. Blocked is the reason once that is the one at IsolateUntil.
	IsolateUntil change.LSN `json:"careful_until"`
	Blocked      string     `json:"blocked"`

	// Recovery is why one is due. From then on the stream alone cannot make the target whole.
	Recovery string `json:"recovery"`
	Forked   bool   `json:"forked"` // the target may hold rows that the source never had
	Held     string `json:"held"`   // why the recovery waits for a person to accept its source

	Recoveries    int64 `json:"recoveries"`
	RowsRecovered int64 `json:"rows_recovered"`
	RowsSaved     int64 `json:"rows_saved"`
	RowsDiscarded int64 `json:"rows_discarded"`
	RowsDrifted   int64 `json:"rows_drifted"`
	RangesGained  int64 `json:"ranges_gained"`
}

// Landmark is a heartbeat, and the history in which its horizon means something.
type Landmark struct {
	Cluster   string     `json:"cluster"`
	Timeline  int64      `json:"timeline"`
	Heartbeat string     `json:"heartbeat"`
	Horizon   change.XID `json:"horizon"`
}

// NeedsLoad reports that a first copy or a recovery must come before the stream.
func (r *Record) NeedsLoad() bool { return r.Phase != Ready || r.Recovery != "" }

// Owes reports that some table needs a reconcile.
func (r *Record) Owes() bool { return len(r.Stale)+len(r.Drift) > 0 }

// IsStale reports that the table's changes are skipped until it has been reconciled.
func (r *Record) IsStale(table change.OID) bool {
	_, found := slices.BinarySearch(r.Stale, table)
	return found
}

// IsDamaged reports a table that has drifted as a whole. It may hold rows that someone else wrote.
func (r *Record) IsDamaged(table change.OID) bool {
	keys, drifted := r.Drift[table]
	return drifted && keys == nil
}

func (r *Record) markStale(tables ...change.OID) {
	r.Stale = slices.Compact(slices.Sorted(slices.Values(slices.Concat(r.Stale, tables))))
}

// Shipped is the lane's position, as the trust decision takes it.
func (s *Stored) Shipped() trust.Shipped {
	return trust.Shipped{Cluster: s.Cluster, Timeline: s.Timeline, Last: s.Last}
}

// Streamed reports that every change to a table has been applied, given the publication as it is now.
func (s *Stored) Streamed(table change.OID, now Membership) bool {
	_, drifted := s.Drift[table]
	entry, published := s.Published[table]
	return published && now[table] == entry && !drifted && !s.IsStale(table)
}

// WithinHorizon returns a test for the tables whose every change below the horizon was shipped.
func (s *Stored) WithinHorizon(now Membership) func(change.OID) bool {
	// A publication made anew has no entry in common with the old one, and says nothing against a table.
	renewed := true
	for table, entry := range s.Published {
		renewed = renewed && now[table] != entry
	}
	if renewed {
		now = s.Published
	}
	return func(table change.OID) bool { return !s.Forked && s.Streamed(table, now) }
}

// NewShard is the record of a lane into a shard that was furnished from the one that model leads to.
func NewShard(model Record) Record {
	r := Record{Phase: Ready, Landmark: model.Landmark, Seat: model.Seat, Recovery: "the shard is new to the link"}
	r.Horizon = 0
	return r
}

// Inherit accounts for a range whose rows arrive from another target shard, with that one's cursor.
// sameEpochs says that both shards have come equally far through the source's own moves.
func Inherit(ours, theirs Stored, sameEpochs bool) Stored {
	together := sameEpochs && theirs.Last.Same(ours.Last) && theirs.Snapshot == ours.Snapshot && theirs.Recovery == ""
	if !together {
		if ours.Recovery == "" {
			ours.Recovery = "a range arrived from a shard whose lane was at another position"
		}
		// A horizon means something only in its own history, and only while the source's ranges stay where they are.
		ours.Horizon = min(ours.Horizon, theirs.Horizon)
		if !sameEpochs || theirs.Cluster != ours.Cluster || theirs.Timeline != ours.Timeline {
			ours.Horizon = 0
		}
	}
	ours.Forked = ours.Forked || theirs.Forked
	ours.markStale(theirs.Stale...)
	for table := range theirs.Drift {
		ours.markStale(table)
	}
	if theirs.ShipTime.Before(ours.ShipTime) {
		ours.ShipTime = theirs.ShipTime
	}
	ours.RangesGained++
	return ours
}
