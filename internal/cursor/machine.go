// Package cursor makes a lane's decisions. A Machine takes events and returns
// actions; its caller does the I/O. It reads no clock.
//
// Invariant: the position passes a transaction only if that is applied, covered
// by a loaded snapshot, saved aside, or owed to a reconcile that is on record with it.
package cursor

import (
	"waybill/internal/change"
	"waybill/internal/trust"
)

// State is what a lane is doing. It follows from what is stored, so a restart finds the same one.
// Only Stuck and the two waits are learnt again.
type State string

// The states.
const (
	Copying        State = "copying"         // the first copy is not complete
	Recovering     State = "recovering"      // the stream does not continue the cursor
	Held           State = "held"            // the recovery would destroy too much to go on unasked
	Streaming      State = "streaming"       // transactions go in batches
	Isolating      State = "isolating"       // they go one by one, to find the one that the target rejects
	Blocked        State = "blocked"         // it is found, and is tried again until it is mended or skipped
	Stuck          State = "stuck"           // a stale table cannot be reconciled, and the others stream
	AwaitingSchema State = "awaiting schema" // other source shards have yet to send the same DDL
	AtBarrier      State = "at a barrier"    // a range's last owner has yet to ship its part
)

// Action is what the lane must do about an event.
type Action string

// The actions. The zero Action is Wait, so one that was never set lets nothing pass.
const (
	Wait    Action = ""
	Proceed Action = "proceed"

	// What to do with a transaction's changes.
	Apply    Action = "apply"
	Ignore   Action = "ignore"    // it is at or before the cursor
	Cover    Action = "cover"     // the loaded snapshot has it; only its heartbeat counts
	SetAside Action = "set aside" // save it, since the user chose to skip it

	Commit  Action = "commit"  // end the batch here
	Store   Action = "store"   // commit what is unsaved now, outside a batch
	Restart Action = "restart" // roll back, Store, and read the stream again
	Halt    Action = "halt"    // roll back, Store, and report why the lane cannot go on
)

// Event is something that has happened to a lane.
type Event interface{ step(*Machine) Action }

// Machine is one lane's state. It runs ahead of the target while a batch is built.
type Machine struct {
	now       Stored
	committed Stored
	unsaved   Unsaved
	sent      []sending        // the commits between those two that have yet to be answered, oldest first
	loaded    *change.Snapshot // now.Snapshot, parsed

	evidence  trust.Evidence
	source    trust.Seat // where the session has found it
	listening bool       // the stream has yet to prove that it continues the cursor

	stuck  string // why stale tables could not be reconciled
	pause  State  // AwaitingSchema, AtBarrier or ""
	reason string // for the pause
}

// Unsaved says which parts of Stored the next commit must write.
type Unsaved struct{ Position, Record, Published bool }

// sending is a commit that is on its way to the target.
type sending struct {
	stored  Stored
	unsaved Unsaved
}

// Start resumes from what the target holds.
func Start(stored Stored) (*Machine, error) {
	m := &Machine{now: stored, committed: stored}
	if stored.Snapshot == "" {
		return m, nil
	}
	snapshot, err := change.ParseSnapshot(stored.Snapshot)
	m.loaded = &snapshot
	return m, err
}

// Step takes an event.
func (m *Machine) Step(e Event) Action { return e.step(m) }

// Stored is what the next commit will store. The caller must not change it, nor keep the pointer.
func (m *Machine) Stored() *Stored { return &m.now }

// Saved is what the target is known to hold. The caller must not change it, nor keep the pointer.
func (m *Machine) Saved() *Stored { return &m.committed }

// MaySendAhead reports that the lane may go on before its next commit is answered.
// Then no transaction's start, end or heartbeat can make it roll back.
func (m *Machine) MaySendAhead() bool {
	now, _ := m.State()
	return now == Streaming && m.committed.IsolateUntil == 0 && !m.listening && m.loaded == nil
}

// Unsaved says how Stored differs from the target, once what was sent has arrived.
func (m *Machine) Unsaved() Unsaved { return m.unsaved }

// Confirmable is how far the slot may move once the last commit is durable, or 0 if that is in doubt.
func (m *Machine) Confirmable() change.LSN {
	if m.listening || m.committed.NeedsLoad() {
		return 0
	}
	return m.committed.Last.LSN
}

// State names the lane's state, and gives the reason for any but Streaming and Isolating.
func (m *Machine) State() (State, string) {
	switch r := &m.now; {
	case r.Held != "":
		return Held, r.Held
	case r.Phase != Ready:
		return Copying, "the first copy is not complete"
	case r.Recovery != "":
		return Recovering, r.Recovery
	case m.stuck != "":
		return Stuck, m.stuck
	case m.pause != "":
		return m.pause, m.reason
	case r.Blocked != "":
		return Blocked, r.Blocked
	case r.IsolateUntil != 0:
		return Isolating, ""
	}
	return Streaming, ""
}

// AwaitsSchema reports that the lane must take no more from the stream until other source shards have sent some DDL.
func (m *Machine) AwaitsSchema() bool { return m.pause == AwaitingSchema }

// settleOnSource records the session's source as the lane's own.
func (m *Machine) settleOnSource() { m.record().Seat = m.now.Seat.Updated(m.source, "") }

// record is how an event changes the record.
func (m *Machine) record() *Record {
	m.unsaved.Record = true
	return &m.now.Record
}

// rewind forgets the batch that the lane is about to roll back.
func (m *Machine) rewind() { m.now, m.unsaved = m.committed, Unsaved{} }

// Committed says that the target has taken what was unsaved.
type Committed struct{}

func (Committed) step(m *Machine) Action {
	m.committed, m.unsaved = m.now, Unsaved{}
	return Proceed
}

// Sent says that what was unsaved is on its way. Until Acknowledged or Returned has followed, the lane
// must send no event that stores or rolls back.
type Sent struct{}

func (Sent) step(m *Machine) Action {
	m.sent, m.unsaved = append(m.sent, sending{m.now, m.unsaved}), Unsaved{}
	return Proceed
}

// Acknowledged says that the target has taken the oldest commit that was sent.
type Acknowledged struct{}

func (Acknowledged) step(m *Machine) Action {
	m.committed, m.sent = m.sent[0].stored, m.sent[1:]
	return Proceed
}

// Returned says that it has refused that one, and so all that followed. They are unsaved again.
type Returned struct{}

func (Returned) step(m *Machine) Action {
	for _, s := range m.sent {
		m.unsaved.Position = m.unsaved.Position || s.unsaved.Position
		m.unsaved.Record = m.unsaved.Record || s.unsaved.Record
		m.unsaved.Published = m.unsaved.Published || s.unsaved.Published
	}
	m.sent = nil
	return Proceed
}

// Staled owes some tables a reconcile. Until then their changes are skipped.
type Staled []change.OID

func (e Staled) step(m *Machine) Action {
	if len(e) > 0 {
		m.record().markStale(e...)
	}
	return Proceed
}

// Counted adds to the totals that status shows.
type Counted struct{ Recoveries, RowsRecovered, RowsSaved int64 }

func (e Counted) step(m *Machine) Action {
	r := m.record()
	r.Recoveries += e.Recoveries
	r.RowsRecovered += e.RowsRecovered
	r.RowsSaved += e.RowsSaved
	return Proceed
}
