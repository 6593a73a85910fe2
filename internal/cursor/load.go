package cursor

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"waybill/internal/change"
)

// The events of a lane that is loaded from a snapshot of its source: by a first
// copy, a recovery, or the reconcile of stale tables. Unless one says otherwise, its action is Store.

// RecordLost stands in for a record that is gone from a target that was once loaded.
// It holds the oldest landmark of the reader's lanes, or none.
type RecordLost Landmark

func (e RecordLost) step(m *Machine) Action {
	r := m.record()
	r.Phase, r.Landmark, r.Recovery = Ready, Landmark(e), "the lane's record is gone"
	m.now.Last = change.Txn{}
	return Store
}

// Rejoining starts a lane into an old source, which may hold rows that it never shipped.
type Rejoining struct{}

func (Rejoining) step(m *Machine) Action {
	r := m.record()
	r.Phase, r.Recovery, r.Forked = Ready, "the old source rejoins after a failover", true
	return Store
}

// Adopting starts a lane into a target that holds rows from elsewhere, such as a backup.
type Adopting struct{}

func (Adopting) step(m *Machine) Action {
	r := m.record()
	r.Recovery, r.Forked = "the target's rows are being adopted", true
	return Store
}

// ShareChanged is a reason why the stream cannot bring the lane's rows into line.
// The recovery is stored when it begins, so the action is Proceed.
type ShareChanged string

func (e ShareChanged) step(m *Machine) Action {
	if m.now.Phase == Ready {
		r := m.record()
		r.Recovery = cmp.Or(r.Recovery, string(e))
	}
	return Proceed
}

// Placed names the placements by which the lane ships each table from now on. Its action is Proceed.
type Placed map[string]string

func (e Placed) step(m *Machine) Action {
	m.record().Placed = e
	return Proceed
}

// Published is the publication as the target's rows reflect it; nil if they reflect none. Its action is Proceed.
type Published Membership

func (e Published) step(m *Machine) Action {
	if (e == nil) != (m.now.Published == nil) || !maps.Equal(Membership(e), m.now.Published) {
		m.now.Published, m.unsaved.Published, m.unsaved.Record = e, true, true
	}
	return Proceed
}

// CopyBegan holds the fingerprint of the schema that the tables are about to get.
// With it stored, a crash cannot make those tables look like a lost record's.
type CopyBegan string

func (e CopyBegan) step(m *Machine) Action {
	m.record().Fingerprint = string(e)
	return Store
}

// Anchored comes before any row is written, so that a fork in the middle of the work is
// noticed. It holds the heartbeat that followed the snapshot.
type Anchored Landmark

func (e Anchored) step(m *Machine) Action {
	r := m.record()
	horizon := r.Horizon // the old one holds until the work is done
	if r.Phase == New {
		r.Phase, horizon = TablesCreated, e.Horizon
	}
	m.settleOnSource()
	r.Landmark, r.Held = Landmark(e), ""
	r.Horizon = horizon
	m.now.Last = change.Txn{LSN: m.evidence.SlotStart}
	return Store
}

// Copied is the number of rows that a first copy has loaded.
type Copied int64

func (e Copied) step(m *Machine) Action {
	m.record().Phase = RowsCopied
	m.now.RowsApplied += int64(e)
	return Store
}

// TooDestructive holds a recovery, for a reason, until a person accepts its source. Its action is Halt.
type TooDestructive string

func (e TooDestructive) step(m *Machine) Action {
	m.record().Held = string(e)
	return Halt
}

// Reconciled says that every table but these equals the snapshot. Its action is Proceed.
type Reconciled []change.OID

func (e Reconciled) step(m *Machine) Action {
	r := m.record()
	damaged := slices.DeleteFunc(slices.Clone(e), func(table change.OID) bool { return !r.IsDamaged(table) })
	r.Stale, r.Drift = nil, nil
	r.markStale(e...)
	for _, table := range damaged {
		m.Step(Drifted{Table: table})
	}
	m.stuck = ""
	return Proceed
}

// Postponed is Reconciled where some of the tables have yet to be tried. A lane that is stuck stays so.
type Postponed []change.OID

func (e Postponed) step(m *Machine) Action {
	stuck := m.stuck
	m.Step(Reconciled(e))
	m.stuck = stuck
	return Proceed
}

// CaughtUp says that these tables equal the source again, at the lane's position. Its action is Proceed.
type CaughtUp []change.OID

func (e CaughtUp) step(m *Machine) Action {
	r := m.record()
	r.Stale, r.Drift = slices.Clone(r.Stale), maps.Clone(r.Drift)
	r.Stale = slices.DeleteFunc(r.Stale, func(table change.OID) bool { return slices.Contains(e, table) })
	for _, table := range e {
		delete(r.Drift, table)
	}
	return Proceed
}

// Unreconciled is the reason for which the target refused that. The work stays owed, and the other tables stream.
type Unreconciled string

func (e Unreconciled) step(m *Machine) Action {
	m.rewind()
	m.record().Fingerprint = ""
	m.stuck = string(e)
	return Store
}

// Loaded ends a first copy or a recovery. The stream goes on from the slot's start,
// and skips what the snapshot covers. Matched follows, so the action is Proceed.
type Loaded struct {
	Snapshot change.Snapshot
	Landmark Landmark   // of the heartbeat that followed the snapshot
	Until    change.XID // that heartbeat's Xmax
}

func (e Loaded) step(m *Machine) Action {
	r := m.record()
	m.settleOnSource()
	r.Phase, r.Landmark = Ready, e.Landmark
	r.Snapshot, r.SnapshotUntil = e.Snapshot.String(), e.Until
	r.Recovery, r.Forked, r.Held = "", false, ""
	r.IsolateUntil, r.Blocked = 0, ""
	m.now.Last = change.Txn{LSN: m.evidence.SlotStart}
	m.loaded, m.listening = &e.Snapshot, false
	return Proceed
}

// Adopted follows Loaded for a target that had the snapshot's rows already, at this time. Its action is Proceed.
type Adopted time.Time

func (e Adopted) step(m *Machine) Action {
	m.now.ShipTime = time.Time(e)
	return Proceed
}

// Claimed follows a claim to keys that other lanes may have shipped only up to this time, or zero if that is unknown.
// Its action is Proceed.
type Claimed time.Time

func (e Claimed) step(m *Machine) Action {
	if shipped := time.Time(e); shipped.Before(m.now.ShipTime) {
		m.now.ShipTime, m.unsaved.Position = shipped, true
	}
	return Proceed
}

// Matched says that the target has a snapshot's schema, and the rows of all but the stale tables.
type Matched struct {
	Fingerprint string
	Polled      []string
}

func (e Matched) step(m *Machine) Action {
	r := m.record()
	r.Fingerprint, r.Polled = e.Fingerprint, e.Polled
	return Store
}
