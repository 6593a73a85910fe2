// Package bucket is the index of one subscription's pending messages by due
// time, in memory that does not grow with their number.
//
// New entries go to one mutable bucket. When that is full it is sealed, at a
// ledger boundary, into a snapshot of time-ordered segments, of which only the
// next is in memory. The package reads no clock, starts no lasting goroutine,
// and reaches storage only through an interface.
//
// Invariant: every entry that was added and has not been popped is held by
// exactly one bucket, or is waiting to be read from its ledger again. Snapshots
// only spare that reading: any of them can be lost, damaged or left over, and
// the tracker still yields each pending entry once.
package bucket

import (
	"cmp"
	"maps"
	"slices"

	"github.com/RoaringBitmap/roaring/v2"
)

// LedgerID numbers a topic's ledgers, from 1 upwards.
type LedgerID uint64

// Entry is one message: when it is due, and where it is stored.
type Entry struct {
	Due    int64    // microseconds since 1970
	Origin LedgerID // the ledger that first held it, so that compaction keeps its place in the order
	Ledger LedgerID
	Index  uint32 // within Ledger
}

// Compare orders entries as they are delivered.
func (e Entry) Compare(other Entry) int {
	if e.Due != other.Due {
		return cmp.Compare(e.Due, other.Due)
	}
	return cmp.Or(cmp.Compare(e.Origin, other.Origin), cmp.Compare(e.Ledger, other.Ledger), cmp.Compare(e.Index, other.Index))
}

// holdings is a set of entries, by ledger. It has no empty bitmap.
type holdings map[LedgerID]*roaring.Bitmap

func (h holdings) has(e Entry) bool {
	indexes := h[e.Ledger]
	return indexes != nil && indexes.Contains(e.Index)
}

func (h holdings) remove(e Entry) {
	indexes := h[e.Ledger]
	if indexes.Remove(e.Index); indexes.IsEmpty() {
		delete(h, e.Ledger)
	}
}

// add copies indexes into the set.
func (h holdings) add(ledger LedgerID, indexes *roaring.Bitmap) {
	if indexes.IsEmpty() {
		return
	}
	if h[ledger] == nil {
		h[ledger] = roaring.New()
	}
	h[ledger].Or(indexes)
}

func (h holdings) addAll(other holdings) holdings {
	for ledger, indexes := range other {
		h.add(ledger, indexes)
	}
	return h
}

// take removes and returns the entries that are also in wanted.
func (h holdings) take(wanted holdings) holdings {
	taken := holdings{}
	for ledger, indexes := range wanted {
		if own := h[ledger]; own != nil {
			taken.add(ledger, roaring.And(own, indexes))
			if own.AndNot(indexes); own.IsEmpty() {
				delete(h, ledger)
			}
		}
	}
	return taken
}

func (h holdings) count() int64 {
	var n int64
	for _, indexes := range h {
		n += int64(indexes.GetCardinality())
	}
	return n
}

func (h holdings) ledgers() []LedgerID { return slices.Sorted(maps.Keys(h)) }
