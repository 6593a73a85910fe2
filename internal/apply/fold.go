package apply

import (
	"encoding/binary"
	"slices"

	"waybill/internal/change"
)

// segment is the net effect of consecutive changes to one table, written as
// deletes, then updates, then inserts. The changes in after follow, in order.
//
// Keys are compared as bytes. That is sound for keys that are equal only by
// type, such as 1.0 and 1.00: the stream names a row by the bytes that it holds,
// a change of those bytes folds as a delete and an insert, and deletes go first.
type segment struct {
	entries []entry
	index   index
	kinds   []change.Kind // the one encoding of each column, or 0 while it has had no value
	updates bool          // some entry is or was an update
	partial bool          // some update is or was left with Unchanged values
	after   []edit
}

// entry is what became of one row.
type entry struct {
	row   change.Tuple
	order [2]uint64 // the start of the key, for writing in roughly index order
	op    change.Op // 0 for a row that came and went
}

func (e *entry) live() bool { return e.op == change.Insert || e.op == change.Update }

// fold adds the change that is decoded in b.old and b.new.
func (b *Batch) fold(r *run, e edit) {
	t := r.table
	if !t.foldable(e) {
		r.keepInOrder(e)
		return
	}
	s := b.segmentFor(r, e)
	switch {
	case e.op == change.Insert:
		s.add(t, change.Insert, e.new, b.new)
	case e.op == change.Delete:
		s.remove(t, s.find(t, b.old), e.old, b.old)
	case t.identity == byKey && !e.moved:
		b.update(t, s, e)
	default:
		at := s.find(t, b.old)
		row := b.complete(s, at, e.new, t.identifies)
		if firstUnsent(b.new, t.written) >= 0 {
			r.keepInOrder(e) // only the target has the rest of the row
			return
		}
		s.remove(t, at, e.old, b.old)
		s.add(t, change.Insert, row, b.new)
	}
}

func (t *Table) foldable(e edit) bool {
	switch {
	case e.op == change.Insert:
		return true
	case t.identity == byColumns:
		return false
	case e.op == change.Update && t.ownColumns:
		return t.identity == byKey && !e.moved
	}
	return true
}

func (r *run) keepInOrder(e edit) {
	if r.segments == nil {
		r.segments = []*segment{{}}
	}
	last := r.segments[len(r.segments)-1]
	last.after = append(last.after, e)
}

// segmentFor returns the run's last segment if the change can join it, and otherwise a new one.
func (b *Batch) segmentFor(r *run, e edit) *segment {
	if n := len(r.segments); n > 0 {
		s := r.segments[n-1]
		if s.after == nil && s.admits(b.old) && s.admits(b.new) && (e.op == change.Insert || s.catchUp(r.table)) {
			return s
		}
	}
	s := &segment{kinds: make([]change.Kind, len(r.table.columns))}
	r.segments = append(r.segments, s)
	s.admits(b.old)
	s.admits(b.new)
	return s
}

// admits records the values' encodings, unless one differs from its column's.
// The same key has other bytes as text than in binary.
func (s *segment) admits(values []change.Value) bool {
	for i := range values {
		kind := values[i].Kind
		if kind == s.kinds[i] || kind == change.Null || kind == change.Unchanged {
			continue
		}
		if s.kinds[i] != 0 {
			return false
		}
		s.kinds[i] = kind
	}
	return true
}

// update folds an update that leaves the key alone. Other unsent values stay
// unsent even if the old tuple has them, which spares the target rewriting them.
func (b *Batch) update(t *Table, s *segment, e edit) {
	at := s.find(t, b.old)
	row := b.complete(s, at, e.new, t.inKey)
	if at < 0 {
		at = s.add(t, change.Update, row, b.new)
		s.index.claim(at)
		s.updates = true
	}
	s.entries[at].row = row
	s.partial = s.partial || firstUnsent(b.new, t.written) >= 0
}

// complete fills the Unchanged values of b.new from the row's entry, if it has
// one, and then from the columns of b.old that fromOld allows.
func (b *Batch) complete(s *segment, at int, row change.Tuple, fromOld func(int) bool) change.Tuple {
	filled, loaded := false, false
	for i := range b.new {
		if b.new[i].Kind != change.Unchanged {
			continue
		}
		if at >= 0 {
			if !loaded {
				b.spare, loaded = s.entries[at].row.Values(b.spare), true
			}
			b.new[i] = b.spare[i]
		}
		if b.new[i].Kind == change.Unchanged && fromOld(i) {
			b.new[i] = b.old[i]
		}
		filled = filled || b.new[i].Kind != change.Unchanged
	}
	if !filled {
		return row
	}
	row = change.NewTuple(b.new...)
	b.bytes += len(row)
	return row
}

func (s *segment) add(t *Table, op change.Op, row change.Tuple, values []change.Value) int {
	e := entry{row: row, op: op}
	if t.identity == byKey {
		var start [16]byte
		n := 0
		for _, at := range t.match {
			n += copy(start[n:], values[at].Data)
		}
		e.order = [2]uint64{binary.BigEndian.Uint64(start[:]), binary.BigEndian.Uint64(start[8:])}
	}
	if len(s.entries) == cap(s.entries) {
		// append alone grows a long slice by a quarter, and so copies it five times over.
		s.entries = slices.Grow(s.entries, max(foldFrom, len(s.entries)))
	}
	s.entries = append(s.entries, e)
	return len(s.entries) - 1
}

// remove folds a delete. A later insert of the key gets an entry of its own, so
// the delete is still sent, and still shows whether the target had the row.
func (s *segment) remove(t *Table, at int, old change.Tuple, values []change.Value) {
	switch {
	case at < 0:
		s.add(t, change.Delete, old, values)
	case s.entries[at].op == change.Insert:
		s.entries[at] = entry{}
		s.index.release()
	default:
		s.entries[at].op = change.Delete
		s.index.release()
	}
}
