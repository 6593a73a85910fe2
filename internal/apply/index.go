package apply

import (
	"bytes"
	"encoding/binary"
	"hash/maphash"

	"waybill/internal/change"
)

var hashSeed = maphash.MakeSeed()

// index finds a segment's live entries by key. It is an open-addressing table
// with no pointers in it, and it is filled only when a change looks a row up, so
// that a run of inserts is never hashed.
type index struct {
	slots []slot // a power of two, at most half full
	used  int
	keys  []byte  // the slots' keys, end to end
	below []int32 // for each entry indexed so far, the equal row that it hides, or -1

	// The last key sought. It follows keys in the same array until it is claimed.
	key  []byte
	hash uint32
	slot *slot

	values []change.Value
}

type slot struct {
	hash  uint32 // 0 if the slot is free
	entry int32  // -1 if the key has no live entry
	start int
	end   int
}

// find returns the live entry with the key in values, or -1.
func (s *segment) find(t *Table, values []change.Value) int {
	return s.index.seek(t.match, values)
}

// catchUp indexes the inserts since the last look-up. It reports false if one
// repeats a live key: the target must see that insert in order to refuse it.
func (s *segment) catchUp(t *Table) bool {
	x := &s.index
	for at := len(x.below); at < len(s.entries); at++ {
		if !s.entries[at].live() {
			x.below = append(x.below, -1)
			continue
		}
		x.values = s.entries[at].row.Values(x.values)
		if x.seek(t.match, x.values) >= 0 && t.identity == byKey {
			return false
		}
		x.claim(at)
	}
	return true
}

func (x *index) seek(columns []int, values []change.Value) int {
	if 2*x.used >= len(x.slots) {
		x.grow()
	}
	start := len(x.keys)
	for _, at := range columns {
		x.keys = append(x.keys, byte(values[at].Kind))
		x.keys = binary.AppendUvarint(x.keys, uint64(len(values[at].Data)))
		x.keys = append(x.keys, values[at].Data...)
	}
	x.key, x.keys = x.keys[start:], x.keys[:start]
	x.hash = uint32(maphash.Bytes(hashSeed, x.key)) | 1<<31

	mask := uint32(len(x.slots) - 1)
	for i := x.hash & mask; ; i = (i + 1) & mask {
		x.slot = &x.slots[i]
		if x.slot.hash == 0 {
			return -1
		}
		if x.slot.hash == x.hash && bytes.Equal(x.keys[x.slot.start:x.slot.end], x.key) {
			return int(x.slot.entry)
		}
	}
}

// claim makes entry, the first one not yet indexed, the live one for the last key sought.
func (x *index) claim(entry int) {
	if x.slot.hash == 0 {
		start := len(x.keys)
		x.keys = x.keys[:start+len(x.key)]
		*x.slot = slot{hash: x.hash, entry: -1, start: start, end: len(x.keys)}
		x.used++
	}
	x.below = append(x.below, x.slot.entry)
	x.slot.entry = int32(entry)
}

// release forgets the entry that the last seek found.
func (x *index) release() { x.slot.entry = x.below[x.slot.entry] }

func (x *index) grow() {
	old := x.slots
	x.slots = make([]slot, max(16, 2*len(old)))
	mask := uint32(len(x.slots) - 1)
	for _, s := range old {
		if s.hash == 0 {
			continue
		}
		i := s.hash & mask
		for x.slots[i].hash != 0 {
			i = (i + 1) & mask
		}
		x.slots[i] = s
	}
}
