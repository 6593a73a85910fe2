package plan

import (
	"maps"
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Objects is a set of descriptions, with the relations among them.
type Objects struct {
	byKey  map[key]*object
	within map[key]map[key]bool // parent -> its parts
	below  map[key]map[key]bool // table or composite type -> the tables that take their columns from it
}

// NewObjects returns an empty set.
func NewObjects() *Objects {
	return &Objects{byKey: map[key]*object{}, within: map[key]map[key]bool{}, below: map[key]map[key]bool{}}
}

func (s *Objects) get(k key) *object { return s.byKey[k] }

// Add takes in one description, as a catalog query wrote it.
func (s *Objects) Add(description string) error {
	o, err := parseObject(description)
	if err == nil {
		s.put(o)
	}
	return err
}

// HasTable reports whether the set has a table of this OID.
func (s *Objects) HasTable(oid change.OID) bool { return s.get(relationKey(oid)) != nil }

func (s *Objects) put(o *object) {
	s.remove(o.key)
	s.byKey[o.key] = o
	relate(s.within, o.parent, o.key)
	for _, ancestor := range o.ancestors() {
		relate(s.below, ancestor, o.key)
	}
}

func relate(index map[key]map[key]bool, from, to key) {
	if index[from] == nil {
		index[from] = map[key]bool{}
	}
	index[from][to] = true
}

// remove takes out one object, and leaves its parts.
func (s *Objects) remove(k key) {
	o := s.byKey[k]
	if o == nil {
		return
	}
	delete(s.byKey, k)
	delete(s.within[o.parent], k)
	if len(s.within[o.parent]) == 0 {
		delete(s.within, o.parent)
	}
	for _, ancestor := range o.ancestors() {
		delete(s.below[ancestor], k)
	}
}

// ancestors lists what a table directly takes its columns from.
func (o *object) ancestors() []key {
	if !o.is(kindTable, kindForeignTable) {
		return nil
	}
	return slices.Concat(o.refs(attrPartitionOf), o.refs(attrInherits), o.refs(attrOfType))
}

func (s *Objects) sorted(keys map[key]bool) []*object {
	list := make([]*object, 0, len(keys))
	for _, k := range slices.SortedFunc(maps.Keys(keys), key.compare) {
		list = append(list, s.byKey[k])
	}
	return list
}

// parts lists the objects of one kind whose parent is k. Columns come in table order.
func (s *Objects) parts(k key, of kind) []*object {
	return slices.DeleteFunc(s.sorted(s.within[k]), func(o *object) bool { return o.kind != of })
}

// named finds the part of parent that has like's kind and name.
func (s *Objects) named(parent key, like *object) *object {
	for k := range s.within[parent] {
		if o := s.byKey[k]; o.name == like.name && o.kind == like.kind {
			return o
		}
	}
	return nil
}

// heirs lists every table below k, each after one of its ancestors.
func (s *Objects) heirs(k key) []*object {
	var heirs []*object
	seen := map[key]bool{k: true}
	for queue := []key{k}; len(queue) > 0; queue = queue[1:] {
		for _, heir := range s.sorted(s.below[queue[0]]) {
			if !seen[heir.key] {
				seen[heir.key] = true
				heirs, queue = append(heirs, heir), append(queue, heir.key)
			}
		}
	}
	return heirs
}

// copies lists o's namesakes in the tables below its own, which PostgreSQL changes along with it.
func (s *Objects) copies(o *object) []*object {
	if !o.is(kindColumn, kindCheck, kindTrigger) || o.has(attrNoInherit) {
		return nil
	}
	var copies []*object
	for _, heir := range s.heirs(o.parent) {
		if c := s.named(heir.key, o); c != nil && (o.kind != kindTrigger || c.has(attrClone)) {
			copies = append(copies, c)
		}
	}
	return copies
}

// inherited reports whether a column or check constraint has a namesake in an ancestor of its table.
func (s *Objects) inherited(o *object) bool {
	return o.is(kindColumn, kindCheck) && slices.ContainsFunc(s.get(o.parent).ancestors(), func(ancestor key) bool {
		original := s.named(ancestor, o)
		return original != nil && !original.has(attrNoInherit)
	})
}

// maxDepth bounds walks up an inheritance tree, which a missed event could make circular.
const maxDepth = 64

// depth is the length of the longest chain of ancestors above a table.
func (s *Objects) depth(table *object, limit int) int {
	deepest := 0
	for _, ancestor := range table.ancestors() {
		if limit > 0 {
			deepest = max(deepest, 1+s.depth(s.get(ancestor), limit-1))
		}
	}
	return deepest
}

// lineage lists a table's first ancestor, and that one's, up to the top.
func (s *Objects) lineage(table key) []key {
	var line []key
	for above := s.get(table).ancestors(); len(above) > 0 && len(line) < maxDepth; above = s.get(above[0]).ancestors() {
		line = append(line, above[0])
	}
	return line
}

// root is the top of a table's partition tree.
func (s *Objects) root(table *object) *object {
	for range maxDepth {
		above := s.get(table.ref(attrPartitionOf))
		if above == nil {
			break
		}
		table = above
	}
	return table
}

// schemaOf returns the schema that o is in, or nil.
func (s *Objects) schemaOf(o *object) *object {
	for o != nil && o.kind != kindSchema {
		o = s.get(o.parent)
	}
	return o
}

// name qualifies o, which need not be in the set, by the set's name for its schema.
func (s *Objects) name(o *object) pg.Name {
	name := pg.Name{Name: o.name}
	if schema := s.schemaOf(o); schema != nil {
		name.Schema = schema.name
	}
	return name
}

// arguments is a function's argument types under their present names.
func (s *Objects) arguments(routine *object) string {
	fields, _ := parseList(routine.get(attrArguments)) // PostgreSQL wrote it
	types := make([]string, len(fields))
	for i, field := range fields {
		ref, text, _ := strings.Cut(field, " ")
		if types[i] = text; s.get(parseKey(ref)) != nil {
			types[i] = s.name(s.get(parseKey(ref))).SQL()
			if strings.HasSuffix(text, "[]") {
				types[i] += "[]"
			}
		}
	}
	return "(" + strings.Join(types, ", ") + ")"
}

// address identifies o by names alone, so it is the same in every database.
func (s *Objects) address(o *object) string {
	if parent := s.get(o.parent); parent != nil {
		return s.address(parent) + "\x00" + s.localAddress(o)
	}
	return s.localAddress(o)
}

// localAddress tells o from the other parts of its parent.
func (s *Objects) localAddress(o *object) string {
	if o.kind == kindRoutine {
		return string(o.kind) + "\x00" + o.name + s.arguments(o)
	}
	return string(o.kind) + "\x00" + o.name
}

func (s *Objects) byAddress() map[string]*object {
	index := make(map[string]*object, len(s.byKey))
	for _, o := range s.byKey {
		index[s.address(o)] = o
	}
	return index
}

// label names o for people.
func (s *Objects) label(o *object) string {
	parent := s.get(o.parent)
	switch {
	case o.is(kindStatement) && o.get(attrClass) == string(pg.KindSetting):
		return "setting " + o.name
	case o.is(kindOther, kindStatement):
		return o.name
	case o.kind == kindRoutine:
		return "function " + s.name(o).String() + s.arguments(o)
	case parent == nil:
		return string(o.kind) + " " + pg.Ident(o.name)
	case kinds[o.kind].inSchema:
		return string(o.kind) + " " + s.name(o).String()
	}
	return string(o.kind) + " " + pg.Ident(o.name) + " of " + s.label(parent)
}
