package plan

import (
	"errors"
	"strings"

	"waybill/internal/pg"
)

// An extension's members, and what users put in the system's schemas, are not followed. A statement stands for each:
// see unfollowed.sql. The catalogs only hint at which members a user has added, so the target's extension has the last word.

// The values of attrAdded.
const (
	addedSurely  = "surely"
	addedPerhaps = "perhaps"
)

var errAdded = errors.New("ALTER EXTENSION added it, so it is not carried; take it out of the extension on the source")

// comesWithExtension reports a member that is its extension's affair.
func (o *object) comesWithExtension() bool {
	return o.is(kindStatement) && o.has(attrRelease) && !o.has(attrAdded)
}

// releases lists the extensions that have members here, each with its release.
func (s *Objects) releases() map[string]bool {
	releases := map[string]bool{}
	for k := range s.within[key{}] {
		if o := s.get(k); o.is(kindStatement) && o.has(attrRelease) {
			releases[o.get(attrRelease)] = true
		}
	}
	return releases
}

// lacksMember judges a source's member by its namesake on a target, which may be nil, and by that target's releases.
func lacksMember(goal, actual *object, releases map[string]bool) bool {
	if actual != nil { // nothing keeps two that were added by hand alike
		return goal.get(attrAdded) == addedSurely && actual.get(attrAdded) == addedSurely
	}
	return goal.get(attrAdded) == addedSurely || releases[goal.get(attrRelease)] // another release may have done away with it
}

// looseEntry is an object's entry without its quotes, which PostgreSQL also puts around keywords.
func (s *Objects) looseEntry(o *object) pg.Ignore {
	entry := s.entry(o)
	entry.Pattern = strings.ReplaceAll(entry.Pattern, `"`, "")
	return entry
}

// entriesWith has the loose entry of each statement that has an attribute.
func (s *Objects) entriesWith(name attribute) map[pg.Ignore]bool {
	entries := map[pg.Ignore]bool{}
	for k := range s.within[key{}] {
		if o := s.get(k); o.has(name) {
			entries[s.looseEntry(o)] = true
		}
	}
	return entries
}

// letGo forgets the objects that a catalog still has but no longer describes, so that they are not dropped.
func (s *State) letGo(catalog *Objects) {
	for k := range catalog.within[key{}] {
		if was := catalog.get(k).ref(attrStandsFor); was != (key{}) && catalog.get(was) == nil {
			s.forget(was)
		}
	}
}

// letGoByName is letGo for a catalog with other OIDs. In doubt, as between overloaded functions, an object stays.
func (s *State) letGoByName(catalog *Objects, addresses map[string]*object) {
	unfollowed := catalog.entriesWith(attrStandsFor)
	for k, have := range s.applied.byKey {
		isWhole := have.parent == key{} || s.applied.get(have.parent).is(kindSchema)
		if isWhole && !have.is(kindStatement) && addresses[s.applied.address(have)] == nil && unfollowed[s.applied.looseEntry(have)] {
			s.forget(k)
		}
	}
}
