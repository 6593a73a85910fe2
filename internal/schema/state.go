package schema

import (
	"cmp"
	"maps"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// state is what one source shard wants of the target, and how much of it the
// target has. Both sets are keyed by the source's OIDs. Its methods do no I/O.
type state struct {
	source    string
	selection Selection
	phase     Phase
	revision  int64 // counts saves, so that a copy in memory knows when it is old

	holding  holding
	released bool // Release has ended the holding for good
	early    bool // the first copy is under way: what belongs after the rows waits

	wanted, applied *objects
	problems        map[key]problem
	unsettled       map[key]bool // includes every object whose goal is not applied
	unsaved         map[key]bool
}

// holding is what must be kept from acting on replicated rows.
type holding struct {
	all            bool // there is no replica mode: every trigger, rule and foreign key
	forcedSecurity bool // the role cannot bypass row security
}

// problem is why an object is not as the source has it.
type problem struct {
	text      string
	needsRows bool // only other rows, or a commit, can mend it
}

func newState(source string) *state {
	return &state{source: source, wanted: newObjects(), applied: newObjects(),
		problems: map[key]problem{}, unsettled: map[key]bool{}, unsaved: map[key]bool{}}
}

func (s *state) touch(k key) { s.unsettled[k], s.unsaved[k] = true, true }

// record notes what the target now has.
func (s *state) record(o *object) {
	s.applied.put(o)
	s.touch(o.key)
}

// forget notes that the target no longer has an object, nor its parts.
func (s *state) forget(k key) { s.removeTree(s.applied, k) }

func (s *state) removeTree(from *objects, k key) {
	for _, part := range from.sorted(from.within[k]) {
		s.removeTree(from, part.key)
	}
	if from.get(k) != nil {
		from.remove(k)
		s.touch(k)
	}
}

// unset notes that the target has lost some settings of an object, so that they are applied again.
func (s *state) unset(k key, names ...string) {
	for _, name := range names {
		if o := s.applied.get(k); o.has(name) {
			s.record(o.with(name, ""))
		}
	}
}

func (s *state) setProblem(k key, p problem) {
	if s.problems[k] == p {
		return
	}
	if s.problems[k], s.unsaved[k] = p, true; p.text == "" {
		delete(s.problems, k)
	}
}

// review finds every unsettled object, after a change that could affect any.
func (s *state) review() {
	for k := range s.wanted.byKey {
		if !s.goal(k).equal(s.applied.get(k)) {
			s.unsettled[k] = true
		}
	}
	for k := range s.applied.byKey {
		if s.wanted.get(k) == nil {
			s.unsettled[k] = true
		}
	}
}

// goal is what the target should have of an object now, or nil for nothing.
func (s *state) goal(k key) *object {
	o := s.wanted.get(k)
	if o == nil || !s.belongs(o, maxNeeds) {
		return nil
	}
	if s.early && s.applied.get(k) == nil && (kinds[o.kind].late || o.is(kindCheck) && !o.has("valid")) {
		return nil
	}
	if !s.selection.all() {
		o = s.withoutStrangers(o)
	}
	if s.released {
		return o
	}
	switch enabled := o.get("enabled"); {
	case o.kind == kindForeignKey && s.holding.all:
		return nil
	case o.is(kindTrigger, kindRule, kindEventTrigger) && (s.holding.all || enabled == "A" || enabled == "R"):
		return o.with("enabled", "D")
	case s.holding.forcedSecurity:
		return o.with("force_row_security", "")
	}
	return o
}

// maxNeeds bounds the chain of views and functions that belongs follows.
const maxNeeds = 24

// belongs reports whether the selection puts o on the target. What is there
// already stays followed, even if a rename takes it out of the selection.
func (s *state) belongs(o *object, limit int) bool {
	if o == nil {
		return false
	}
	if limit == 0 || s.applied.get(o.key) != nil {
		return true
	}
	if o.parent != (key{}) && !s.belongs(s.wanted.get(o.parent), limit-1) {
		return false
	}
	if s.selection.all() {
		return true
	}
	stranger := func(k key) bool { return s.wanted.get(k) != nil && !s.belongs(s.wanted.get(k), limit-1) }
	switch name := s.wanted.name(o); {
	case o.is(kindTable, kindForeignTable):
		return s.selection.Includes(name, s.wanted.name(s.wanted.root(o)))
	case o.is(kindView, kindMatview) && matchesAny(s.selection.Exclude, name, name):
		return false
	case o.has("owned_by"):
		return !stranger(o.ref("owned_by")) || slices.ContainsFunc(o.refs("used_by"), func(k key) bool { return !stranger(k) })
	case o.has("clone") && stranger(s.wanted.get(o.parent).ref("partition_of")):
		return false
	}
	return !slices.ContainsFunc(o.refs("needs"), stranger)
}

// withoutStrangers cuts o's ties to objects that the selection leaves out.
func (s *state) withoutStrangers(o *object) *object {
	for _, tie := range []string{"partition_of", "inherits", "owned_by", "attached_to"} {
		o = o.with(tie, joinKeys(slices.DeleteFunc(o.refs(tie), func(k key) bool { return !s.belongs(s.wanted.get(k), maxNeeds) })))
	}
	if !o.has("partition_of") {
		o = o.with("bound", "")
	}
	return o
}

// reselect changes the selection. What it now leaves out is forgotten, and stays on the target.
func (s *state) reselect(sel Selection) {
	s.selection = sel
	fresh := state{selection: sel, wanted: s.wanted, applied: newObjects()}
	for _, k := range slices.Collect(maps.Keys(s.applied.byKey)) {
		if o := s.wanted.get(k); o != nil && !fresh.belongs(o, maxNeeds) {
			s.forget(k)
		}
	}
	for _, o := range s.applied.byKey {
		if cut := s.withoutStrangers(o); cut != o {
			s.record(cut)
		}
	}
	s.review()
}

// Leaf is a selected table that holds rows.
type Leaf struct {
	OID  change.OID // on the source
	Name pg.Name
	Root pg.Name // the top of its partition tree, or Name

	RootOID change.OID
}

// findLeaves lists the selected tables that are both wanted and applied, by their applied names.
func findLeaves(wanted, applied *objects, sel Selection) map[change.OID]Leaf {
	leaves := map[change.OID]Leaf{}
	for schema := range wanted.within[key{}] {
		for k := range wanted.within[schema] {
			table, have := wanted.get(k), applied.get(k)
			if !table.is(kindTable) || table.has("partition_key") || !have.is(kindTable) {
				continue
			}
			root := wanted.root(table)
			leaf := Leaf{OID: k.oid, Name: applied.name(have), Root: wanted.name(root), RootOID: root.key.oid}
			if !sel.Includes(wanted.name(table), leaf.Root) {
				continue
			}
			if have := applied.get(root.key); have != nil {
				leaf.Root = applied.name(have)
			}
			leaves[k.oid] = leaf
		}
	}
	return leaves
}

func sortedLeaves(leaves map[change.OID]Leaf) []Leaf {
	return slices.SortedFunc(maps.Values(leaves), func(a, b Leaf) int {
		return cmp.Or(cmp.Compare(a.Name.Schema, b.Name.Schema), cmp.Compare(a.Name.Name, b.Name.Name))
	})
}
