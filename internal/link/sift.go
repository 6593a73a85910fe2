package link

import (
	"errors"
	"slices"

	"waybill/internal/change"
	"waybill/internal/keyspace"
	"waybill/internal/site"
)

// sieve tells which of one relation's rows the lane may write.
type sieve struct {
	keys       *site.Router // nil if the stream does not carry the rows' keys
	live       keyspace.Set
	superseded bool
	values     []change.Value
}

// sieveFor returns nil for a table that the source does not place.
func (l *lane) sieveFor(rel *change.Relation) *sieve {
	s, cached := l.sieves[rel]
	if cached {
		return s
	}
	leaf, known := l.mirror.Table(rel.OID)
	if placed := l.onSource(leaf); known && placed != nil {
		s = &sieve{live: l.owns.live[placed.Name], superseded: slices.Contains(l.owns.superseded, placed.Name)}
		if keys, err := placed.Router(rel); err == nil && placed.Identifies(rel) {
			s.keys = keys
		}
	}
	if l.sieves == nil {
		l.sieves = map[*change.Relation]*sieve{}
	}
	l.sieves[rel] = s
	return s
}

// sift discards and counts a change to a key that is another lane's: one of an epoch that a later
// owner's recovery has superseded, or of a stray. Deleting a stray must not delete the real row.
func (l *lane) sift(c change.Change) (kept change.Change, keep bool) {
	s := l.sieveFor(c.Relation)
	if s == nil || c.Op == change.Truncate || c.Op == opStale || s.keys == nil && !s.superseded {
		return c, true
	}
	live, dead := s.weigh(c)
	if live == dead { // its key crosses the bound, or cannot be read
		return change.Change{Op: opStale, Relation: c.Relation}, true
	}
	if dead {
		l.record.RowsDiscarded++
		l.dirty = true
	}
	return c, live
}

// weigh reports whether the change has a row inside the lane's keys, and whether it has one outside.
func (s *sieve) weigh(c change.Change) (live, dead bool) {
	for _, row := range [...]change.Tuple{c.Old, c.New} {
		if row == nil || s.keys == nil {
			continue
		}
		s.values = row.Values(s.values)
		switch position, err := s.keys.Position(s.values); {
		case errors.Is(err, site.ErrKeyUnchanged): // the old row has decided
		case err != nil:
			return true, true
		case s.live.At(position):
			live = true
		default:
			dead = true
		}
	}
	return live, dead
}
