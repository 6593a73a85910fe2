package plan

import (
	"maps"
	"slices"

	"waybill/internal/change"
)

// want notes what the source now has.
func (s *State) want(o *object) {
	o = s.staysOmitted(o)
	if s.wanted.get(o.key).equal(o) {
		return
	}
	if have := s.applied.get(o.key); have != nil && (have.kind != o.kind || have.get(attrShape) != o.get(attrShape)) {
		s.rekey(have, s.retiredKey(have.key)) // no ALTER makes the one into the other
	}
	s.wanted.put(o)
	s.touch(o.key)
	s.setProblem(o.key, problem{})
}

const beyondCatalogs = 1 << 20

func (k key) retired() bool { return k.catalog >= beyondCatalogs }

// retiredKey is an unused key that no source object can have, so whatever is applied under it gets dropped.
func (s *State) retiredKey(k key) key {
	for k.catalog += beyondCatalogs; s.applied.get(k) != nil; {
		k.catalog += beyondCatalogs
	}
	return k
}

func (s *State) rekey(have *object, k key) {
	s.applied.remove(have.key)
	s.touch(have.key)
	renamed := *have
	renamed.key = k
	s.record(&renamed)
	for _, part := range s.applied.sorted(s.applied.within[have.key]) {
		s.rekey(part.at(k, part.name), s.retiredKey(part.key))
	}
}

// AbsorbEvent takes in one command. It returns false if the event speaks of a
// table or type that no event has described.
func (s *State) AbsorbEvent(e Event) (understood bool) {
	for _, dropped := range e.dropped {
		s.removeTree(s.wanted, resolve(s, dropped))
	}
	described := map[key]bool{}
	reselects := len(e.dropped) > 0
	ruled := len(s.Selection.Rules.Active()) > 0
	if ruled {
		e.objects = inVeilingOrder(e.objects)
	}
	for _, o := range e.objects {
		if ruled {
			o = s.wanted.veiled(s.Selection.Rules, o)
		}
		// Any change to a materialized view gives its contents a new mark. Here it is known which was a refresh.
		if have := s.applied.get(o.key); have.has(attrContents) && o.has(attrContents) && have.get(attrContents) == s.wanted.get(o.key).get(attrContents) {
			s.record(have.with(attrContents, o.get(attrContents)))
		}
		s.want(o)
		described[o.key] = true
		reselects = reselects || o.is(kindTable, kindSchema, kindView, kindMatview, kindForeignTable)
	}
	understood = true
	for _, o := range e.objects {
		understood = understood && (o.parent == key{} || s.wanted.get(o.parent) != nil)
		// PostgreSQL reports no drop for what ALTER COLUMN TYPE rebuilds, nor for DROP IDENTITY.
		var replaced []*object
		switch {
		case o.is(kindIndex, kindCheck, kindForeignKey, kindTrigger, kindStatistics, kindIdentity):
			replaced = slices.DeleteFunc(s.wanted.parts(o.parent, o.kind), func(old *object) bool {
				return described[old.key] || old.name != o.name && o.kind != kindIdentity
			})
		case o.is(kindColumn) && !o.has(attrIsIdentity):
			replaced = s.wanted.parts(o.key, kindIdentity)
		}
		for _, old := range replaced {
			s.removeTree(s.wanted, old.key)
		}
	}
	s.outdate(relationKey(e.refreshed))
	if reselects && !s.Selection.All() {
		s.review()
	}
	return understood
}

// Renames reports whether an event gives any known object another name.
func (s *State) Renames(e Event) bool {
	return slices.ContainsFunc(e.objects, func(o *object) bool {
		old := s.wanted.get(o.key)
		return old != nil && (old.name != o.name || old.parent != o.parent)
	})
}

func resolve(s *State, dropped droppedObject) key {
	if s.wanted.get(dropped.key) != nil || dropped.index.Name == "" {
		return dropped.key
	}
	for k, o := range s.wanted.byKey {
		if o.kind == kindIndex && o.name == dropped.index.Name && s.wanted.name(o) == dropped.index {
			return k
		}
	}
	return dropped.key
}

// AbsorbCatalog takes in everything that the source has.
func (s *State) AbsorbCatalog(catalog *Objects) {
	s.letGo(catalog)
	for k := range s.wanted.byKey {
		if catalog.get(k) == nil {
			s.wanted.remove(k)
			s.touch(k)
		}
	}
	for _, last := range []bool{false, true} { // a partition's column is omitted with its root's
		for _, o := range catalog.byKey {
			if last == (o.is(kindColumn) && catalog.get(o.parent).has(attrPartitionOf)) {
				s.want(o)
			}
		}
	}
	s.review()
}

// Disturbed lists the tables whose rows may differ after unseen DDL took the
// source from one catalog to the next: their values changed under old xmins, or
// rows that were streamed meanwhile went to columns of the same name but another meaning.
func (s *State) Disturbed(after *Objects) []change.OID {
	before := s.wanted
	changed := map[key]bool{}
	for k, o := range after.byKey {
		old := before.get(k)
		if old.equal(o) {
			continue
		}
		switch o.kind {
		case kindTable:
			changed[k] = changed[k] || old != nil && old.get(attrUnlogged) != o.get(attrUnlogged)
		case kindLabel:
			changed[o.parent] = changed[o.parent] || old != nil && old.name != o.name
		case kindColumn:
			changed[o.parent] = changed[o.parent] || columnDisturbs(before, after, o)
		}
	}
	for k, old := range before.byKey {
		if old.kind == kindColumn && after.get(k) == nil && after.get(old.parent).is(kindComposite) {
			changed[old.parent] = true
		}
	}
	maps.DeleteFunc(changed, func(_ key, is bool) bool { return !is })
	spreadToUsers(after, changed)
	var tables []change.OID
	for k := range changed {
		if after.get(k).is(kindTable) {
			tables = append(tables, k.oid)
		}
	}
	return tables
}

func columnDisturbs(before, after *Objects, column *object) bool {
	old, oldTable, table := before.get(column.key), before.get(column.parent), after.get(column.parent)
	if oldTable == nil {
		return false
	}
	namesake := before.named(column.parent, column)
	// TRUNCATE and VACUUM FULL give a new file too, but only ALTER TABLE also writes to a column's catalog row.
	rewritten := oldTable.get(attrFilenode) != table.get(attrFilenode) && old.get(attrVersion) != column.get(attrVersion)
	return rewritten || namesake != nil && namesake.key != column.key || old == nil && table.is(kindComposite) ||
		old != nil && (old.stamp(attrType) != column.stamp(attrType) || old.stamp(attrGenerated) != column.stamp(attrGenerated))
}

// spreadToUsers adds the types and tables that are built from those in changed.
func spreadToUsers(all *Objects, changed map[key]bool) {
	for size := 0; size < len(changed); {
		size = len(changed)
		for k, o := range all.byKey {
			if !changed[o.ref(attrUses)] {
				continue
			}
			if o.kind == kindColumn {
				k = o.parent
			}
			changed[k] = true
		}
	}
}

// rebind matches each index or foreign key that the source has rebuilt with
// the one that the target has, which spares the target the same work.
func (s *State) rebind() {
	for _, k := range slices.Collect(maps.Keys(s.unsettled)) {
		have := s.applied.get(k)
		if !have.is(kindIndex, kindForeignKey) || s.wanted.get(k) != nil {
			continue
		}
		twin := s.wanted.named(have.parent, have)
		if twin == nil || s.applied.get(twin.key) != nil || s.losesColumn(have.parent) {
			continue
		}
		differs := func(name attribute) bool { return have.get(name) != twin.get(name) }
		if !slices.ContainsFunc([]attribute{attrShape, attrDefinition, attrConstraint}, differs) && (twin.has(attrValid) || !have.has(attrValid)) {
			s.rekey(have, twin.key)
		}
	}
}

func (s *State) losesColumn(table key) bool {
	return slices.ContainsFunc(s.applied.parts(table, kindColumn), func(c *object) bool { return s.wanted.get(c.key) == nil })
}

// Rebase takes in a catalog whose OIDs say nothing about the earlier ones, by
// matching names. It returns the tables whose rows may differ for that reason.
func (s *State) Rebase(catalog *Objects) (stale []change.OID) {
	old, addresses := s.applied, catalog.byAddress()
	s.letGoByName(catalog, addresses)
	for k := range s.wanted.byKey {
		s.touch(k)
	}
	stale = s.Disturbed(catalog)
	s.wanted, s.applied = s.escaped(addresses), NewObjects()
	keys, taken := map[key]key{}, map[key]bool{}
	for k, have := range old.byKey {
		if twin := addresses[old.address(have)]; twin != nil && sameDefinition(have, twin) {
			keys[k] = twin.key
			continue
		}
		retired := s.retiredKey(k)
		for taken[retired] || old.get(retired) != nil {
			retired = s.retiredKey(retired)
		}
		keys[k], taken[retired] = retired, true
	}
	for k, have := range old.byKey {
		s.touch(k)
		s.record(rebased(have, catalog.get(keys[k]), keys).with(attrKept, keptMark(old, have, catalog.get(keys[k]))))
		if have.is(kindTable) && keys[k] != k {
			stale = append(stale, keys[k].oid)
		}
	}
	s.AbsorbCatalog(catalog)
	return stale
}

// keptMark marks a table or column that the source lacks: it may hold the only copy of its rows.
func keptMark(old *Objects, have, twin *object) string {
	if twin == nil && old.carriesRows(have) {
		return "t"
	}
	return ""
}

func sameDefinition(have, twin *object) bool {
	if !have.is(kindIndex, kindCheck, kindForeignKey, kindPolicy, kindStatistics, kindEventTrigger) {
		return true
	}
	return have.get(attrDefinition) == twin.get(attrDefinition) && have.get(attrUnique) == twin.get(attrUnique)
}

// rebased is an applied object under the new keys. twin is the source's namesake, or nil.
func rebased(have, twin *object, keys map[key]key) *object {
	o := have.at(keys[have.parent], have.name)
	o.key = keys[have.key]
	for _, tie := range []attribute{attrPartitionOf, attrInherits, attrOfType, attrOwnedBy, attrAttachedTo} {
		var refs []key
		for _, k := range have.refs(tie) {
			refs = append(refs, keys[k])
		}
		o = o.with(tie, joinKeys(refs))
	}
	if twin == nil {
		return o
	}
	for _, s := range settings {
		if s.stamped && have.text(s.name) == twin.text(s.name) && o.get(s.companion) == twin.get(s.companion) {
			o = o.with(s.name, twin.get(s.name))
		} else if s.stamped && have.has(s.name) {
			o = o.with(s.name, "? "+have.text(s.name))
		}
	}
	return o.with(attrShape, twin.get(attrShape)).with(attrArguments, twin.get(attrArguments))
}
