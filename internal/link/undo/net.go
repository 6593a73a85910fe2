package undo

import (
	"bytes"
	"cmp"
	"context"
	"hash/maphash"
	"slices"

	"waybill/internal/change"
	"waybill/internal/history"
	"waybill/internal/pg"
)

const changedSince = "the row has been changed or deleted since"

// stage sends the source the net effect of the transactions: each row as they found it and as they left it.
// A row that they changed once goes straight there. Only the others are held in memory, to be folded.
func (u *undoing) stage(ctx context.Context) error {
	repeated, err := u.repeatedKeys(ctx)
	if err != nil {
		return err
	}
	f := fold{live: map[rowKey][]*lineage{}, origins: map[rowKey]*lineage{}}
	err = u.eachChange(ctx, func(t *table, before, after []change.Value, flaw string) error {
		if flaw != "" || repeated.has(t, before) || repeated.has(t, after) {
			f.add(t, before, after, flaw)
			return nil
		}
		return u.send(ctx, t, before, after)
	})
	if err != nil {
		return err
	}
	f.pair()
	for _, l := range f.rows {
		if l.before == nil && l.after == nil {
			continue
		}
		if l.broken || l.flaw != "" {
			u.result.conflict(Conflict{l.table.Name, l.table.describeKey(l.latest()), cmp.Or(l.flaw, changedSince)})
		} else if err := u.send(ctx, l.table, values(l.before), values(l.after)); err != nil {
			return err
		}
	}
	u.archive.close()
	if err := u.flush(ctx); err != nil {
		return err
	}
	return u.eachShard(func(s *shard) error { return s.giveUpUnfitTables(ctx, u.result) })
}

// eachChange reads the changes in the order in which the source made them. The rows are reused.
// flaw, unless empty, says why their text no longer means what it did.
func (u *undoing) eachChange(ctx context.Context, use func(t *table, before, after []change.Value, flaw string) error) error {
	const maxColumns = 1600
	before, after := make([]change.Value, maxColumns), make([]change.Value, maxColumns)
	mapped := func(c history.Change) error {
		m := u.mappings[c.Shape]
		if m == nil {
			return nil
		}
		return use(m.table, m.row(before, c.Before), m.row(after, c.After), relabelled(c))
	}
	for _, t := range u.txns {
		for _, piece := range t.pieces {
			err := piece.Changes(ctx, mapped)
			for _, tally := range piece.Tallies {
				if err == nil && tally.Dropped && u.mappings[piece.Shelf.Shape(tally)] != nil {
					err = piece.DroppedRows(ctx, tally, mapped)
				}
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func relabelled(c history.Change) string {
	for _, l := range c.Shape.Renamed {
		if c.Shape.Now[l.At] != "" && (l.In(c.Before) || l.In(c.After)) {
			return "it has the enum label " + pg.Literal(l.Then) + ", which has been renamed to " + pg.Literal(l.Now)
		}
	}
	return ""
}

// keySet holds hashes of keys. One that it has by chance is only folded for nothing.
type keySet struct {
	seed   maphash.Seed
	hashes map[uint64]bool
	buffer []byte
}

func (s *keySet) hash(t *table, row []change.Value) uint64 {
	s.buffer = history.AppendKey(s.buffer[:0], row, t.key)
	return maphash.Bytes(s.seed, s.buffer) + uint64(t.OID)
}

func (s *keySet) has(t *table, row []change.Value) bool {
	return row != nil && len(s.hashes) > 0 && s.hashes[s.hash(t, row)]
}

// repeatedKeys finds the keys that more than one change mentions, at eight bytes a change.
func (u *undoing) repeatedKeys(ctx context.Context) (*keySet, error) {
	repeated := &keySet{seed: maphash.MakeSeed(), hashes: map[uint64]bool{}}
	onlyDeletes := len(u.txns) == 1
	for _, tally := range tallies(u.txns) {
		onlyDeletes = onlyDeletes && tally.Inserted+tally.Updated == 0
	}
	if onlyDeletes {
		return repeated, nil
	}
	var all []uint64
	err := u.eachChange(ctx, func(t *table, before, after []change.Value, _ string) error {
		start := len(all)
		for _, row := range [...][]change.Value{before, after} {
			if row != nil {
				all = append(all, repeated.hash(t, row))
			}
		}
		all = all[:start+len(slices.Compact(all[start:]))]
		return nil
	})
	slices.Sort(all)
	for i := 1; i < len(all); i++ {
		if all[i] == all[i-1] {
			repeated.hashes[all[i]] = true
		}
	}
	return repeated, err
}

// lineage is one row through all of its changes, even those of its key.
type lineage struct {
	table         *table
	before, after change.Tuple // nil where it did not exist
	broken        bool         // another transaction changed it between two of these
	flaw          string       // of any of its changes
}

func (l *lineage) latest() []change.Value {
	if l.after != nil {
		return values(l.after)
	}
	return values(l.before)
}

func values(row change.Tuple) []change.Value {
	if row == nil {
		return nil
	}
	return row.Values(make([]change.Value, 0, row.Len()))
}

func tuple(row []change.Value) change.Tuple {
	if row == nil {
		return nil
	}
	return change.NewTuple(row...)
}

type rowKey struct {
	table *table
	key   string
}

func keyOf(t *table, row []change.Value) rowKey {
	return rowKey{t, string(history.AppendKey(nil, row, t.key))}
}

// fold follows rows through their changes.
type fold struct {
	rows    []*lineage
	live    map[rowKey][]*lineage // by present key; only a keyless table has several
	origins map[rowKey]*lineage   // by first key
}

func (f *fold) add(t *table, before, after []change.Value, flaw string) {
	var l *lineage
	if before != nil {
		l = f.resume(keyOf(t, before), before)
	}
	if l == nil {
		l = &lineage{table: t, before: tuple(before)}
		f.rows = append(f.rows, l)
		if before != nil && !t.keyless {
			key := keyOf(t, before)
			if earlier := f.origins[key]; earlier != nil { // another transaction has used its key since
				earlier.broken = true
			}
			f.origins[key] = l
		}
	}
	l.flaw = cmp.Or(l.flaw, flaw)
	if l.after = tuple(after); after == nil {
		return
	}
	key := keyOf(t, after)
	if !t.keyless {
		if earlier := f.take(key); earlier != nil {
			earlier.broken = true
		}
	}
	f.live[key] = append(f.live[key], l)
}

// resume returns the lineage that ends in a row, or nil.
func (f *fold) resume(key rowKey, row []change.Value) *lineage {
	l := f.take(key)
	if l == nil {
		return nil
	}
	if !agree(values(l.after), row) {
		l.broken = true
		return nil
	}
	first := values(l.before)
	for i := range first {
		if first[i].Kind == change.Unchanged { // a column that was added in between
			first[i] = row[i]
		}
	}
	l.before = tuple(first)
	return l
}

func (f *fold) take(key rowKey) *lineage {
	rows := f.live[key]
	if len(rows) == 0 {
		return nil
	}
	if f.live[key] = rows[:len(rows)-1]; len(rows) == 1 {
		delete(f.live, key)
	}
	return rows[len(rows)-1]
}

// pair makes an update of a row that was deleted and one that was inserted with its key, so that whatever refers to it is left alone.
func (f *fold) pair() {
	for _, deleted := range f.rows {
		if deleted.broken || deleted.before == nil || deleted.after != nil {
			continue
		}
		t, row := deleted.table, values(deleted.before)
		key := keyOf(t, row)
		for _, inserted := range f.live[key] {
			if inserted.before == nil && inserted.after != nil && !inserted.broken && t.layout(row, nil) == t.layout(nil, values(inserted.after)) {
				deleted.after, inserted.after = inserted.after, nil
				deleted.flaw = cmp.Or(deleted.flaw, inserted.flaw)
				break
			}
		}
	}
}

// agree compares the values that both rows have.
func agree(a, b []change.Value) bool {
	return slices.EqualFunc(a, b, func(x, y change.Value) bool {
		return x.Kind == change.Unchanged || y.Kind == change.Unchanged || x.Kind == y.Kind && bytes.Equal(x.Data, y.Data)
	})
}
