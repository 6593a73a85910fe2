package plan

import (
	"cmp"
	"maps"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// State is what one source shard wants of the target, and how much of it the
// target has. Both sets are keyed by the source's OIDs.
type State struct {
	Source    string
	Selection Selection
	Phase     Phase
	Revision  int64 // counts saves, so that a copy in memory knows when it is old
	Holding   Holding
	Released  bool // the holding has ended for good

	early           bool   // the first copy is under way: what belongs after the rows waits
	database        string // the target's name, once Recognise has told it
	wanted, applied *Objects
	before          *Objects // nil unless it is a Draft: what the target had before that
	problems        map[key]problem
	unsettled       map[key]bool // includes every object whose goal is not applied
	unsaved         map[key]bool
}

// Phase is how far the first copy of the schema has come.
type Phase int16

// The phases, in order. Their values are stored.
const (
	Empty    Phase = iota
	Created        // the tables exist; indexes, foreign keys and triggers may not
	Complete       // everything is followed
)

// Holding is what must be kept from acting on replicated rows.
type Holding struct {
	All            bool // there is no replica mode: every trigger, rule and foreign key
	ForcedSecurity bool // the role cannot bypass row security
}

// problem is why an object is not as the source has it.
type problem struct {
	text      string
	needsRows bool // only other rows, or a commit, can mend it

	// alarm is set if the target lacks something and time alone will not change that. It is the entry that would ignore it.
	alarm string
}

// NewState returns a state in which nothing is wanted or applied.
func NewState(source string) *State {
	return &State{Source: source, wanted: NewObjects(), applied: NewObjects(),
		problems: map[key]problem{}, unsettled: map[key]bool{}, unsaved: map[key]bool{}}
}

func (s *State) touch(k key) { s.unsettled[k], s.unsaved[k] = true, true }

// record notes what the target now has.
func (s *State) record(o *object) {
	s.applied.put(o)
	s.touch(o.key)
}

// forget notes that the target no longer has an object, nor its parts.
func (s *State) forget(k key) { s.removeTree(s.applied, k) }

func (s *State) removeTree(from *Objects, k key) {
	for _, part := range from.sorted(from.within[k]) {
		s.removeTree(from, part.key)
	}
	if from.get(k) != nil {
		from.remove(k)
		s.touch(k)
	}
}

// unset notes that the target has lost some settings of an object, so that they are applied again.
func (s *State) unset(k key, names ...attribute) {
	for _, name := range names {
		if o := s.applied.get(k); o.has(name) {
			s.record(o.with(name, ""))
		}
	}
}

func (s *State) setProblem(k key, p problem) {
	if s.problems[k] == p {
		return
	}
	s.problems[k], s.unsaved[k] = p, true
	if p.text == "" {
		delete(s.problems, k)
	}
}

// review finds every unsettled object, after a change that could affect any.
func (s *State) review() {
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
func (s *State) goal(k key) *object {
	o := s.wanted.get(k)
	if o == nil || !s.belongs(o, maxNeeds) {
		return nil
	}
	if s.early && s.applied.get(k) == nil && (kinds[o.kind].late || o.is(kindCheck) && !o.has(attrValid)) {
		return nil
	}
	if !s.Selection.All() {
		o = s.withoutStrangers(o)
	}
	if s.Released {
		return o
	}
	switch enabled := o.get(attrEnabled); {
	case s.wanted.get(o.parent).is(kindView): // no row is written to it, and its rules and triggers cannot be disabled
		return o
	case o.kind == kindForeignKey && s.Holding.All:
		return nil
	case o.is(kindTrigger, kindRule, kindEventTrigger) && (s.Holding.All || enabled == "A" || enabled == "R"):
		return o.with(attrEnabled, "D")
	case s.Holding.ForcedSecurity:
		return o.with(attrForceRowSecurity, "")
	}
	return o
}

// maxNeeds bounds the chain of views and functions that belongs follows.
const maxNeeds = 24

// belongs reports whether the selection puts o on the target. What is there
// already stays followed, even if a rename takes it out of the selection.
func (s *State) belongs(o *object, limit int) bool {
	if o == nil || o.is(kindOmitted) || o.comesWithExtension() {
		return false
	}
	if limit == 0 || s.applied.get(o.key) != nil {
		return true
	}
	if o.parent != (key{}) && !s.belongs(s.wanted.get(o.parent), limit-1) {
		return false
	}
	if s.Selection.All() {
		return true
	}
	stranger := func(k key) bool { return s.wanted.get(k) != nil && !s.belongs(s.wanted.get(k), limit-1) }
	switch name := s.wanted.name(o); {
	case s.Selection.ignores(s.wanted, o):
		return false
	case o.is(kindTable, kindForeignTable):
		return s.Selection.Includes(name, s.wanted.name(s.wanted.root(o)))
	case o.is(kindView, kindMatview) && matchesAny(s.Selection.Exclude, name, name):
		return false
	case o.has(attrOwnedBy):
		return !stranger(o.ref(attrOwnedBy)) || slices.ContainsFunc(o.refs(attrUsedBy), func(k key) bool { return !stranger(k) })
	case o.has(attrClone) && stranger(s.wanted.get(o.parent).ref(attrPartitionOf)):
		return false
	}
	return !slices.ContainsFunc(o.refs(attrNeeds), stranger)
}

// withoutStrangers cuts o's ties to objects that the selection leaves out.
func (s *State) withoutStrangers(o *object) *object {
	for _, tie := range []attribute{attrPartitionOf, attrInherits, attrOwnedBy, attrAttachedTo} {
		o = o.with(tie, joinKeys(slices.DeleteFunc(o.refs(tie), func(k key) bool { return !s.belongs(s.wanted.get(k), maxNeeds) })))
	}
	if !o.has(attrPartitionOf) {
		o = o.with(attrBound, "")
	}
	return o
}

// Resume puts a state to use after it was loaded, or another source's phase changed.
// early says that a first copy is under way.
func (s *State) Resume(sel Selection, holding Holding, early, loaded bool) {
	s.Selection.Rules = sel.Rules
	if loaded || s.early != early || s.Holding != holding {
		s.early, s.Holding = early, holding
		s.review()
	}
	if !sel.Equal(s.Selection) {
		reselect(s, sel)
	}
}

// reselect changes the selection. What it now leaves out is forgotten, and stays on the target.
func reselect(s *State, sel Selection) {
	s.Selection = sel
	for k := range s.problems {
		s.setProblem(k, problem{}) // the next plan finds those that remain
	}
	fresh := State{Selection: sel, wanted: s.wanted, applied: NewObjects()}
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

// Leaves finds the selected tables that the target has.
func (s *State) Leaves() map[change.OID]Leaf { return findLeaves(s.wanted, s.applied, s.Selection) }

// Leaves finds the selected tables in a catalog.
func (s *Objects) Leaves(sel Selection) map[change.OID]Leaf { return findLeaves(s, s, sel) }

// findLeaves lists the selected tables that are both wanted and applied, by their applied names.
func findLeaves(wanted, applied *Objects, sel Selection) map[change.OID]Leaf {
	leaves := map[change.OID]Leaf{}
	for schema := range wanted.within[key{}] {
		for k := range wanted.within[schema] {
			table, have := wanted.get(k), applied.get(k)
			if !table.is(kindTable) || table.has(attrPartitionKey) || !have.is(kindTable) {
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

// SortedLeaves orders leaves by name.
func SortedLeaves(leaves map[change.OID]Leaf) []Leaf {
	return slices.SortedFunc(maps.Values(leaves), func(a, b Leaf) int {
		return cmp.Or(cmp.Compare(a.Name.Schema, b.Name.Schema), cmp.Compare(a.Name.Name, b.Name.Name))
	})
}
