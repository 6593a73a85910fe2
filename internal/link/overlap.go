package link

import (
	"fmt"
	"math"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
)

const (
	// unplaced stands for the position of a commit that the stream has yet to reach.
	unplaced = change.LSN(math.MaxUint64)

	// An overlap ends once it has held back this much more of other transactions than it has of its own.
	maxOvertakenBytes = 64 << 20
)

var errOverlapEnded = fmt.Errorf("a large transaction must wait for its commit after all: %w", errRestart)

// overlap lets the lanes apply a large transaction while it is still being
// decoded, if the source says that it has committed. Transactions that commit
// before it join its batch in the order of arrival. That order is safe, since
// none of them can have touched a row after the large one locked it, and the
// target shows nothing until the batch ends at the large one's commit.
//
// Anything unusual ends the session, and the next one spools the whole backlog.
// Otherwise two large transactions could take turns at ending it, for ever.
type overlap struct {
	*feed
	allowed bool
	awaited []string         // heartbeats that end the lanes' snapshots
	tried   *change.Snapshot // what an earlier feed could have overlapped

	refused      uint32 // the last transaction that turned out to have aborted
	active       bool
	large, small marking
	balance      int  // the small ones' bytes, less the large one's
	met          bool // the meeting's heartbeat is in the batch
}

// marking is what the feed has learnt from a transaction's first change.
type marking struct{ first, echo bool }

func newOverlap(f *feed) *overlap {
	o := &overlap{feed: f, allowed: f.router.plain && len(f.link.keys) == 1, tried: f.overlapped.Load()}
	for _, l := range f.lanes() {
		o.allowed = o.allowed && l.record.CarefulUntil == 0
		if l.record.Snapshot != "" {
			o.awaited = append(o.awaited, l.record.Heartbeat)
		}
	}
	return o
}

// BeginEarly implements capture.EarlyHandler.
func (o *overlap) BeginEarly(xid uint32) (bool, error) {
	latest := o.beats.latest.Load()
	if !o.allowed || len(o.awaited) > 0 || xid == o.refused || o.tried != nil && o.tried.Sees(xid) || !latest.Sees(xid) ||
		slices.ContainsFunc(o.appliers, func(a *applier) bool { return !a.resumed }) {
		return false, nil
	}
	if committed, err := o.beats.committed(o.ctx, change.Widen(xid, latest.Xmax)); err != nil || !committed {
		o.refused = xid
		return false, err
	}
	o.gate.Lock()
	if o.meeting != nil && o.meeting.snapshot != nil {
		o.gate.Unlock()
		return false, nil
	}
	o.overlapped.Store(latest)
	o.txn, o.inTxn = change.Txn{XID: xid, LSN: unplaced}, true
	o.active, o.large, o.balance, o.met = true, marking{first: true}, 0, false
	return true, nil
}

// ChangeEarly implements capture.EarlyHandler.
func (o *overlap) ChangeEarly(c change.Change) error {
	o.balance -= c.Size()
	return o.merge(&o.large, c)
}

// CommitEarly implements capture.EarlyHandler.
func (o *overlap) CommitEarly(txn change.Txn) error {
	if o.active, o.txn, o.beat = false, txn, ""; o.met {
		o.beat = o.meeting.beat
	}
	return o.feed.Commit()
}

// Begin implements capture.Handler.
func (o *overlap) Begin(txn change.Txn) error {
	if !o.active {
		return o.feed.Begin(txn)
	}
	o.small, o.beat = marking{first: true}, ""
	o.unseen.add(txn, o.beats.latest.Load())
	return nil
}

// Change implements capture.Handler.
func (o *overlap) Change(c change.Change) error {
	if !o.active {
		return o.feed.Change(c)
	}
	if o.balance += c.Size(); o.balance > maxOvertakenBytes {
		return errOverlapEnded
	}
	return o.merge(&o.small, c)
}

// Commit implements capture.Handler.
func (o *overlap) Commit() error {
	if o.active {
		o.met = o.met || o.meeting != nil && o.meeting.beat == o.beat
		return nil
	}
	if len(o.awaited) > 0 {
		o.awaited = slices.DeleteFunc(o.awaited, func(id string) bool { return id == o.beat })
	}
	return o.feed.Commit()
}

func (o *overlap) merge(m *marking, c change.Change) error {
	// DDL and barriers need a commit of their own.
	if rel := c.Relation; rel.Schema == "waybill" && c.Op == change.Insert && rel.Name != heartbeatTable.Name && rel.Name != pg.MarkerTable.Name {
		return errOverlapEnded
	}
	o.first, o.echo = m.first, m.echo
	err := o.feed.Change(c)
	m.first, m.echo = o.first, o.echo
	return err
}
