package cursor

import (
	"cmp"
	"maps"
	"slices"

	"waybill/internal/change"
	"waybill/internal/serial"
	"waybill/internal/trust"
)

// The events of a lane that reads the stream.

// Judged is what the source shows when a session starts. Its action is Proceed, Store or Wait.
// A recovery is stored before it is begun, so no crash can forget it.
type Judged struct {
	Evidence trust.Evidence
	Source   trust.Seat
}

func (e Judged) step(m *Machine) Action {
	m.evidence, m.source = e.Evidence, e.Source
	if m.now.Phase == New {
		return Proceed
	}
	return m.judge()
}

func (m *Machine) judge() Action {
	verdict, reason := trust.Decide(m.now.Shipped(), m.evidence)
	m.listening = verdict == trust.Listen
	switch {
	case verdict == trust.Wait:
		return Wait
	case verdict == trust.Trust && m.now.Recovery == "":
		m.settleOnSource()
		fallthrough
	case verdict == trust.Trust, verdict == trust.Listen:
		m.record().Timeline = m.evidence.History.Timeline // the cursor lies on the part that both timelines share
		return Proceed
	case verdict == trust.ByHorizon && m.now.Phase != Ready:
		return Proceed // a first copy that resumes ends with just such a recovery
	}
	r := m.record()
	r.Recovery, r.Forked = reason, r.Forked || verdict == trust.ByDigest
	return Store
}

// Began is the start of a transaction. Its action is Apply, Ignore, Cover, SetAside or Restart.
type Began struct {
	Txn       change.Txn
	SkipAsked bool // a user has asked to skip the transaction at this position
}

func (e Began) step(m *Machine) Action {
	at := m.now.Last
	if m.listening && e.Txn.LSN >= at.LSN {
		first := e.Txn
		m.evidence.Listened, m.evidence.First = true, &first
		m.judge()
	}
	switch {
	case m.now.NeedsLoad():
		return Restart
	case e.Txn.LSN < at.LSN, e.Txn.LSN == at.LSN && at.XID != 0:
		return Ignore
	case m.loaded != nil && m.loaded.Sees(e.Txn.XID):
		return Cover
	case e.SkipAsked && m.now.Blocked != "" && e.Txn.LSN == m.now.IsolateUntil:
		return SetAside
	}
	return Apply
}

// Beat is one of the link's heartbeats, in the present transaction. Its action is Proceed or Restart.
type Beat struct {
	ID       string
	Snapshot change.Snapshot
}

func (e Beat) step(m *Machine) Action {
	if m.loaded != nil && e.ID != m.now.Heartbeat {
		if e.Snapshot.Xmax <= m.now.SnapshotUntil {
			return Proceed // older than the one that the cursor has
		}
		return m.Step(Distrusted("the stream lacks the heartbeat that followed the last snapshot"))
	}
	m.loaded = nil
	r := m.record()
	r.Snapshot, r.SnapshotUntil = "", 0
	r.Heartbeat, r.Horizon = e.ID, e.Snapshot.Xmin
	return Proceed
}

// Ended is the end of a transaction that was not ignored. Its action is Proceed, Commit or Wait.
type Ended struct {
	Txn       change.Txn
	Applied   int64 // changes
	Discarded int64 // changes to keys that another lane has taken over
	SetAside  int64 // changes, which must be durable in their file by now
}

func (e Ended) step(m *Machine) Action {
	if m.pause == AtBarrier {
		return Wait
	}
	m.now.Last, m.unsaved.Position = e.Txn, true
	m.now.RowsApplied += e.Applied
	if e.Discarded+e.SetAside > 0 {
		r := m.record()
		r.RowsDiscarded += e.Discarded + e.SetAside
		r.RowsDrifted += e.SetAside // the target now differs, and health must say so
	}
	if m.loaded == nil && len(m.now.Stale) == 0 && m.stuck == "" {
		m.now.ShipTime = e.Txn.Time
	}
	if m.now.IsolateUntil == 0 {
		return Proceed
	}
	if e.Txn.LSN >= m.now.IsolateUntil {
		r := m.record()
		r.IsolateUntil, r.Blocked = 0, ""
	}
	return Commit
}

// maxDriftKeys is how many keys of one table are remembered. Past it, the whole table is reconciled.
const maxDriftKeys = 1000

// Drifted is updates or deletes that found no row. Their keys commit with the cursor, until they are mended.
type Drifted struct {
	Table change.OID
	Keys  [][]string // none if they are not all known
	Rows  int64
}

func (e Drifted) step(m *Machine) Action {
	r := m.record()
	keys, known := r.Drift[e.Table]
	if known && keys == nil || len(e.Keys) == 0 || len(keys)+len(e.Keys) >= maxDriftKeys {
		keys = nil
	} else {
		keys = slices.Concat(keys, e.Keys)
	}
	drift := map[change.OID][][]string{}
	maps.Copy(drift, r.Drift)
	drift[e.Table] = keys
	r.Drift = drift
	r.RowsDrifted += e.Rows
	return Proceed
}

// Altered is DDL that the lane has followed, as far as it could.
type Altered struct {
	Doubt   bool   // the catalogs must be compared at the next chance
	Waiting string // which DDL other source shards have yet to send
}

func (e Altered) step(m *Machine) Action {
	r := m.record()
	if e.Doubt {
		r.Fingerprint = ""
	}
	switch {
	case e.Waiting != "":
		m.pause, m.reason = AwaitingSchema, e.Waiting
	case m.pause == AwaitingSchema:
		m.pause, m.reason = "", ""
	}
	return Commit // some DDL cannot be used until it commits, and all of it holds strong locks
}

// MetBarrier is the present transaction's barrier, with what the target's epochs say of it.
// Its action is Proceed, Wait or Restart.
type MetBarrier struct {
	Kind     serial.Kind
	Decision serial.Decision
}

func (e MetBarrier) step(m *Machine) Action {
	if m.pause == AtBarrier {
		m.pause, m.reason = "", ""
	}
	switch e.Decision.Verdict {
	case serial.Recover:
		action := m.Step(Distrusted(e.Decision.Reason))
		if e.Kind == serial.Regain {
			m.record().Forked = true // the target may have the only copy of the range's rows
		}
		return action
	case serial.Go:
		if e.Kind != serial.Close {
			m.record().RangesGained++
		}
		return Proceed
	}
	m.pause, m.reason = AtBarrier, e.Decision.Reason
	return Wait
}

// Decided names the atomic batch whose fate this lane's next commit decides.
type Decided string

func (e Decided) step(m *Machine) Action {
	m.now.Decision = string(e)
	return Proceed
}

// Rejected is the target's refusal of a batch. First the lane reads the batch again
// and applies it one transaction at a time, which finds the culprit and ships
// everything before it. Then it halts. So its action is Restart or Halt.
type Rejected struct {
	At     change.LSN // the batch's last transaction
	Reason string

	// Reshaped is the table of the row that did not fit, if a reconcile may be all that it needs:
	// DDL has gone unlogged since, or the check that it breaks is the source's own.
	Reshaped change.OID
}

func (e Rejected) step(m *Machine) Action {
	m.rewind()
	r := m.record()
	if e.Reshaped != 0 {
		r.markStale(e.Reshaped)
		return Restart
	}
	isolated := r.IsolateUntil != 0
	r.IsolateUntil = e.At
	if !isolated {
		return Restart
	}
	r.Blocked = e.Reason
	return Halt
}

// Distrusted gives up on a stream in mid-batch, for a reason. Its action is Restart.
type Distrusted string

func (e Distrusted) step(m *Machine) Action {
	m.rewind()
	r := m.record()
	r.Recovery = cmp.Or(r.Recovery, string(e))
	return Restart
}
