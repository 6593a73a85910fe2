package plan

import (
	"maps"
	"slices"

	"waybill/internal/change"
)

// A shard whose change waits for the others sends nothing further. If it has taken that change back, only its catalog can tell.

// Withdraw is AbsorbCatalog for such a shard, once the others are known to have sent all that they have. What it has
// dropped and made again stands for what the target has. It returns the tables whose rows may differ for that reason.
func (s *State) Withdraw(catalog *Objects) (stale []change.OID) {
	stale = s.Disturbed(catalog)
	s.AbsorbCatalog(catalog)
	for again := true; again; {
		again = false
		for _, k := range slices.SortedFunc(maps.Keys(s.applied.byKey), key.compare) {
			have := s.applied.get(k)
			if have == nil || s.wanted.get(k) != nil {
				continue
			}
			next := counterpart(s.applied, have, s.wanted)
			switch {
			case next != nil && s.applied.get(next.key) == nil && s.standsFor(next, have):
				s.rekey(have.with(attrShape, next.get(attrShape)), next.key)
				stale, again = append(stale, next.key.oid), true
			case have.is(kindColumn) && !k.retired():
				s.rekey(have, s.retiredKey(k)) // so its drop awaits no peer that has never had it
			}
		}
	}
	return stale
}

func (s *State) standsFor(wanted, applied *object) bool {
	return wanted.parent == applied.parent && wanted.text(attrType) == applied.text(attrType) &&
		sameDefinition(applied, wanted) && slices.Equal(outline(s.wanted, wanted), outline(s.applied, applied))
}

// HasUnsharedDrops reports a column whose drop waits only for peers to add it first.
func (s *State) HasUnsharedDrops(peers []*State) bool {
	for k := range s.unsettled {
		have := s.applied.get(k)
		shares := func(peer *State) bool { return counterpart(s.applied, have, peer.wanted) != nil }
		if have.is(kindColumn) && s.wanted.get(k) == nil && !slices.ContainsFunc(peers, shares) {
			return true
		}
	}
	return false
}

// WouldWait reports whether rows would still wait for the peers after a Withdraw. It changes nothing.
func WouldWait(s *State, catalog *Objects, options Options) bool {
	s = clone(s)
	s.Withdraw(catalog)
	_, planner := foresee(s, options)
	_, _ = planner.Judge() // a refusal is no wait
	return planner.Result().Waiting != ""
}

// Knows reports that a catalog has no change which the state has yet to hear of. Statements come with no event.
func (s *State) Knows(catalog *Objects) bool {
	for _, pair := range [][2]*Objects{{s.wanted, catalog}, {catalog, s.wanted}} {
		for k, o := range pair[0].byKey {
			if other := pair[1].get(k); !o.is(kindStatement) && (other == nil || !matches(o, other)) {
				return false
			}
		}
	}
	return true
}
