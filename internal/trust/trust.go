// Package trust decides whether a stream continues what a lane last shipped.
// It does no I/O.
//
// Invariant: only positive evidence gives Trust. The zero verdict is Wait.
package trust

import "waybill/internal/change"

// Verdict is what a lane must do about a stream.
type Verdict int

const (
	// Wait means that the evidence could not be read: ask again.
	Wait Verdict = iota
	// Listen means that all is well so far, and the stream's first element decides.
	Listen
	// Trust means that the stream goes on exactly where the lane stopped.
	Trust
	// ByHorizon means that changes are missing, but all that was shipped still happened.
	ByHorizon
	// ByDigest means that the target may hold what the source never had or has lost.
	ByDigest
)

// History is a source's account of its log.
type History struct {
	Cluster   string // the system identifier and the database's OID
	Timeline  int64
	Ancestors map[int64]change.LSN // where each earlier timeline was left
	End       change.LSN
}

// Shipped is a lane's record of its position.
type Shipped struct {
	Cluster  string
	Timeline int64

	// Last is the last transaction applied. After a copy or a recovery it has
	// only an LSN: the slot's position before the snapshot was taken.
	Last change.Txn
}

// Evidence is what the source shows now.
type Evidence struct {
	Read         bool // all of the below was read without an error
	History      History
	HasHeartbeat bool // the source still has the cursor's heartbeat row

	SlotUsable bool // and so is the publication
	SlotStart  change.LSN

	// Listened is set once the stream was read as far as the lane's position.
	// First is then its first transaction at or after that, if it has one.
	Listened bool
	First    *change.Txn
}

// Decide gives the verdict, and its reason as a phrase for people.
func Decide(shipped Shipped, e Evidence) (Verdict, string) {
	if !e.Read {
		return Wait, "the source's state could not be read"
	}
	if reason := forked(shipped, e); reason != "" {
		return ByDigest, reason
	}
	switch {
	case !e.SlotUsable:
		return ByHorizon, "the slot or its publication is gone"
	case e.SlotStart > shipped.Last.LSN:
		return ByHorizon, "the slot starts after the last transaction shipped"
	case shipped.Last.XID == 0:
		return Trust, "the slot is older than the snapshot that the target was loaded from"
	case !e.Listened:
		return Listen, "the stream has yet to resend the last transaction shipped"
	case e.First == nil:
		return ByHorizon, "the stream offers nothing to judge by"
	case !e.First.Same(shipped.Last):
		// The slot covers that position, so the log itself differs.
		return ByDigest, "the source's log no longer holds the last transaction shipped"
	}
	return Trust, "the stream resends the last transaction shipped"
}

func forked(shipped Shipped, e Evidence) string {
	end, related := e.History.Ancestors[shipped.Timeline]
	if shipped.Timeline == e.History.Timeline {
		end, related = e.History.End+1, true
	}
	switch {
	case shipped.Cluster != e.History.Cluster:
		return "the source is another cluster or database"
	case !related:
		return "the source's timeline does not descend from the one shipped"
	case shipped.Last.LSN >= end && shipped.Timeline != e.History.Timeline:
		return "the source was promoted from a standby that was behind the target"
	case shipped.Last.LSN >= end || !e.HasHeartbeat:
		return "the source was restored to an earlier state"
	}
	return ""
}
