package timers

import (
	"encoding/json"
	"fmt"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"waybill/internal/change"
	"waybill/internal/ledger"
)

const noteVersion = 1

// note is what intake records with each ledger, both in it and in the catalog.
type note struct {
	Version   int               `json:"version"`
	Positions map[int]*position `json:"positions"`           // by shard number
	Replaces  []ledger.ID       `json:"replaces,omitempty"`  // the ledgers that a compacted one was made from
	Cancelled []uint32          `json:"cancelled,omitempty"` // its messages that were cancelled by then
	From      rowSet            `json:"from,omitempty"`      // its messages' ids, by the number of their shard; none are listed for the home
}

// position is how much of one shard's outbox has been taken.
type position struct {
	// Cursor is the commit of the last transaction begun. The stream starts again
	// with it. It is 0 while there is no slot whose stream follows on from Taken.
	Cursor change.LSN `json:"cursor"`

	// Taken has every row taken that a scan or the stream could show again.
	Taken rowSet `json:"taken"`
}

func decodeNote(data []byte) (note, error) {
	n := note{Version: noteVersion, Positions: map[int]*position{}, From: rowSet{}}
	if len(data) == 0 {
		return n, nil
	}
	if err := json.Unmarshal(data, &n); err != nil {
		return n, fmt.Errorf("read the outbox's position: %w", err)
	}
	if n.Version != noteVersion {
		return n, fmt.Errorf("the outbox's position has version %d, and this program knows %d; upgrade Waybill", n.Version, noteVersion)
	}
	return n, nil
}

func (n note) shardOf(id int64) int64 {
	for shard := range n.From {
		if n.From.has(shard, id) {
			return shard
		}
	}
	return 0
}

// rowSet is a set of outbox rows: their ids, by the start of the server that made them.
type rowSet map[int64]idSet

// idSet is small however many ids it holds, because they come in runs.
type idSet struct{ *roaring64.Bitmap }

func (s idSet) MarshalText() ([]byte, error) {
	s.RunOptimize()
	text, err := s.ToBase64()
	return []byte(text), err
}

func (s *idSet) UnmarshalText(text []byte) error {
	s.Bitmap = roaring64.New()
	_, err := s.FromBase64(string(text))
	return err
}

func (s rowSet) of(run int64) idSet {
	if s[run].Bitmap == nil {
		s[run] = idSet{roaring64.New()}
	}
	return s[run]
}

// add reports whether the row is new to the set.
func (s rowSet) add(run, id int64) bool { return s.of(run).CheckedAdd(uint64(id)) }

func (s rowSet) has(run, id int64) bool { return s[run].Bitmap != nil && s[run].Contains(uint64(id)) }

// remove reports whether the row was in the set.
func (s rowSet) remove(run, id int64) bool {
	if s[run].Bitmap == nil || !s[run].CheckedRemove(uint64(id)) {
		return false
	}
	if s[run].IsEmpty() {
		delete(s, run)
	}
	return true
}

func (s rowSet) addAll(other rowSet) {
	for run, ids := range other {
		s.of(run).Or(ids.Bitmap)
	}
}

func (s rowSet) removeAll(other rowSet) {
	for run, ids := range other {
		if s.of(run).AndNot(ids.Bitmap); s[run].IsEmpty() {
			delete(s, run)
		}
	}
}

func (s rowSet) covers(other rowSet) bool {
	for run, ids := range other {
		if own := s[run]; own.Bitmap == nil || own.AndCardinality(ids.Bitmap) < ids.GetCardinality() {
			return false
		}
	}
	return true
}
