package apply

import (
	"bytes"
	"fmt"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// foldFrom is the number of changes to one table from which folding pays.
// Fewer are replayed as they came, which keeps live traffic cheap.
const foldFrom = 8

// Batch is a run of changes on their way to one target transaction. It does no
// I/O, and writing it does not change it. It is not for concurrent use.
type Batch struct {
	ordered bool
	runs    []*run
	latest  map[change.OID]*run // by target table

	changes, bytes int
	err            error // the first change that no statement could apply

	old, new, spare []change.Value // the change being added, decoded, and scratch space
}

// run is consecutive changes to one table under one binding, or else one
// TRUNCATE of several tables.
type run struct {
	table     *Table
	truncated []*Table
	previous  *run // of the same target table

	log      []edit     // every change in order; nil once segments alone will do
	segments []*segment // the same changes folded; nil while the run is short
}

// edit is a row change that a single statement applies.
type edit struct {
	op    change.Op
	moved bool         // an update that changes the key
	old   change.Tuple // holds the values that find the row; nil for an insert
	new   change.Tuple // nil for a delete
}

// NewBatch returns an empty batch that folds.
func NewBatch() *Batch { return &Batch{latest: map[change.OID]*run{}} }

// NewOrderedBatch returns an empty batch that neither folds nor reorders. Each
// change is a statement of its own, so a RejectedError names the very key.
func NewOrderedBatch() *Batch { return &Batch{ordered: true} }

// Changes counts the changes added.
func (b *Batch) Changes() int { return b.changes }

// Bytes estimates the memory that the batch holds.
func (b *Batch) Bytes() int { return b.bytes }

// Add appends a change, and keeps its tuples. A change that does not fit t
// makes every write of the batch fail with a *MismatchError.
func (b *Batch) Add(t *Table, c change.Change) {
	b.changes++
	b.bytes += c.Size()
	if b.err != nil {
		return
	}
	if c.Op == change.Truncate {
		b.truncate(t)
		return
	}
	e, fault := b.decode(t, c)
	if fault != "" {
		b.err = t.mismatch(fault)
		return
	}
	r := b.runOf(t)
	if r.segments == nil || r.mayConflict() {
		r.log = append(r.log, e)
	}
	switch {
	case r.segments != nil:
		b.fold(r, e)
	case len(r.log) == foldFrom && !b.ordered:
		b.startFolding(r)
	}
}

// decode checks a change, and leaves its values in b.old and b.new.
func (b *Batch) decode(t *Table, c change.Change) (e edit, fault string) {
	e = edit{op: c.Op, old: c.Old, new: c.New}
	if c.Op == change.Update && len(c.Old) == 0 {
		e.old = c.New
	}
	b.load(e)
	switch {
	case c.Op != change.Insert && t.identity == noIdentity:
		return e, "the source sent an update or a delete with no replica identity"
	case c.Op != change.Insert && len(b.old) != len(t.columns), c.Op != change.Delete && len(b.new) != len(t.columns):
		return e, fmt.Sprintf("a row does not have the %d columns that the source described", len(t.columns))
	}
	needed, values := t.match, b.old
	if c.Op == change.Insert {
		needed, values = t.written, b.new
	}
	if at := firstUnsent(values, needed); at >= 0 {
		return e, "the source did not send the value of column " + pg.Ident(t.columns[at].Name)
	}
	e.moved = c.Op == change.Update && len(c.Old) > 0 && !sameValues(b.old, b.new, t.match)
	return e, ""
}

func (b *Batch) load(e edit) {
	b.new = e.new.Values(b.new)
	if len(e.old) > 0 && len(e.new) > 0 && &e.old[0] == &e.new[0] {
		b.old = append(b.old[:0], b.new...)
	} else {
		b.old = e.old.Values(b.old)
	}
}

func (b *Batch) runOf(t *Table) *run {
	if n := len(b.runs); n > 0 && b.runs[n-1].table == t {
		return b.runs[n-1]
	}
	previous := b.latest[t.target.OID]
	if previous != nil && previous.table == t {
		return previous
	}
	r := &run{table: t, previous: previous}
	b.runs = append(b.runs, r)
	if !b.ordered {
		b.latest[t.target.OID] = r
	}
	return r
}

// truncate gathers tables into one statement, as foreign keys between them
// demand. A folding batch forgets the table's earlier changes, after which all
// its truncations can come first.
func (b *Batch) truncate(t *Table) {
	at := 0
	if b.ordered {
		at = len(b.runs)
		if at > 0 && b.runs[at-1].truncated != nil {
			at--
		}
	}
	if at == len(b.runs) || b.runs[at].truncated == nil {
		b.runs = slices.Insert(b.runs, at, &run{})
	}
	b.runs[at].truncated = append(b.runs[at].truncated, t)

	for r := b.latest[t.target.OID]; r != nil; r = r.previous {
		r.log, r.segments = nil, nil
	}
}

func (b *Batch) startFolding(r *run) {
	for _, e := range r.log {
		b.load(e)
		b.fold(r, e)
	}
	if !r.mayConflict() {
		r.log = nil
	}
}

// mayConflict reports whether folded updates could collide in a second unique
// index, as when two rows swap values. The log is then the way back.
func (r *run) mayConflict() bool {
	return r.table.identity == byKey && r.table.target.OtherUnique
}

// firstUnsent returns the first of the columns that is Unchanged, or -1.
func firstUnsent(values []change.Value, columns []int) int {
	for _, at := range columns {
		if values[at].Kind == change.Unchanged {
			return at
		}
	}
	return -1
}

// sameValues compares bytes, so 1.0 and 1.00 differ.
func sameValues(old, new []change.Value, columns []int) bool {
	for _, at := range columns {
		if new[at].Kind != change.Unchanged && (old[at].Kind != new[at].Kind || !bytes.Equal(old[at].Data, new[at].Data)) {
			return false
		}
	}
	return true
}

// Fits reports that every change has fitted its table. If one has not, writing the batch fails.
func (b *Batch) Fits() bool { return b.err == nil }
