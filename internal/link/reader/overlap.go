package reader

import (
	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
)

// An overlap ends once it has held back this much more of other transactions than it has of its own.
const maxOvertakenBytes = 64 << 20

// overlap lets the lanes apply a large transaction while it is still being
// decoded, if the source says that it has committed. Transactions that commit
// before it join its batch in the order of arrival. That order is safe, since
// none of them can have touched a row after the large one locked it, and the
// target shows nothing until the batch ends at the large one's commit.
//
// Anything unusual ends the session, and the next one spools the whole backlog.
// Otherwise two large transactions could take turns at ending it, for ever.
type overlap struct {
	allowed bool
	awaited map[string]bool  // heartbeats that end the lanes' snapshots
	tried   *change.Snapshot // what an earlier feed could have overlapped
	refused uint32           // the last transaction that turned out to have aborted

	active  bool
	large   marks
	balance int      // the small ones' bytes, less the large one's
	beats   []string // the heartbeats among the small ones
}

func newOverlap(s *source.Shard, lanes []*lane.Lane) overlap {
	o := overlap{allowed: s.Layout.Plain() && len(s.Link.Keys) == 1, awaited: map[string]bool{}, tried: s.Memory.Overlapped.Load()}
	o.allowed = o.allowed && !s.Link.KeepsHistory() // which must know each change's own transaction
	for _, l := range lanes {
		o.allowed = o.allowed && l.Stored().IsolateUntil == 0
		if l.Stored().Snapshot != "" {
			o.awaited[l.Stored().Heartbeat] = true
		}
	}
	return o
}

// admit adds a change's bytes to the balance, unless it ends the overlap.
func (o *overlap) admit(c change.Change, bytes int) error {
	o.balance += bytes
	// DDL and barriers need a commit of their own.
	rel := c.Relation
	alone := rel.Schema == "waybill" && c.Op == change.Insert && rel.Name != state.HeartbeatTable.Name && rel.Name != pg.MarkerTable.Name &&
		!pg.HoldsMessages(pg.Name{Schema: rel.Schema, Name: rel.Name})
	if alone || o.balance > maxOvertakenBytes {
		return lane.ErrOverlapEnded
	}
	return nil
}

// BeginEarly implements capture.EarlyHandler.
func (in *intake) BeginEarly(xid uint32) (bool, error) {
	o, latest := &in.overlap, in.source.Beats.Latest()
	tried := xid == o.refused || o.tried != nil && o.tried.Sees(xid)
	if !o.allowed || len(o.awaited) > 0 || tried || !latest.Sees(xid) || !in.out.Resumed() {
		return false, nil
	}
	if committed, err := in.source.Beats.Committed(in.ctx, change.Widen(xid, latest.Xmax)); err != nil || !committed {
		o.refused = xid
		return false, err
	}
	if !in.points.beginOverlap() {
		return false, nil
	}
	in.source.Memory.Overlapped.Store(latest)
	in.txn = change.Txn{XID: xid, LSN: lane.Unplaced}
	o.active, o.large, o.balance, o.beats = true, marks{}, 0, nil
	return true, nil
}

// ChangeEarly implements capture.EarlyHandler.
func (in *intake) ChangeEarly(c change.Change) error {
	if err := in.overlap.admit(c, -c.Size()); err != nil {
		return err
	}
	return in.take(&in.overlap.large, c)
}

// CommitEarly implements capture.EarlyHandler.
func (in *intake) CommitEarly(txn change.Txn) error {
	in.overlap.active, in.txn = false, txn
	return in.end(nil, in.overlap.beats...)
}
