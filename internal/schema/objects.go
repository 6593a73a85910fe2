package schema

import (
	"maps"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// objects is a set of descriptions, with the relations among them.
type objects struct {
	byKey  map[key]*object
	within map[key]map[key]bool // parent -> its parts
	below  map[key]map[key]bool // table or composite type -> the tables that take their columns from it
}

func newObjects() *objects {
	return &objects{byKey: map[key]*object{}, within: map[key]map[key]bool{}, below: map[key]map[key]bool{}}
}

func (s *objects) get(k key) *object { return s.byKey[k] }

func (s *objects) put(o *object) {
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
func (s *objects) remove(k key) {
	o := s.byKey[k]
	if o == nil {
		return
	}
	delete(s.byKey, k)
	if delete(s.within[o.parent], k); len(s.within[o.parent]) == 0 {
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
	return slices.Concat(o.refs("partition_of"), o.refs("inherits"), o.refs("of_type"))
}

func (s *objects) sorted(keys map[key]bool) []*object {
	list := make([]*object, 0, len(keys))
	for _, k := range slices.SortedFunc(maps.Keys(keys), key.compare) {
		list = append(list, s.byKey[k])
	}
	return list
}

// parts lists the objects of one kind whose parent is k. Columns come in table order.
func (s *objects) parts(k key, of kind) []*object {
	return slices.DeleteFunc(s.sorted(s.within[k]), func(o *object) bool { return o.kind != of })
}

// named finds the part of parent that has like's kind and name.
func (s *objects) named(parent key, like *object) *object {
	for k := range s.within[parent] {
		if o := s.byKey[k]; o.name == like.name && o.kind == like.kind {
			return o
		}
	}
	return nil
}

// heirs lists every table below k, each after one of its ancestors.
func (s *objects) heirs(k key) []*object {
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
func (s *objects) copies(o *object) []*object {
	if !o.is(kindColumn, kindCheck, kindTrigger) || o.has("no_inherit") {
		return nil
	}
	var copies []*object
	for _, heir := range s.heirs(o.parent) {
		if c := s.named(heir.key, o); c != nil && (o.kind != kindTrigger || c.has("clone")) {
			copies = append(copies, c)
		}
	}
	return copies
}

// inherited reports whether a column or check constraint has a namesake in an ancestor of its table.
func (s *objects) inherited(o *object) bool {
	return o.is(kindColumn, kindCheck) && slices.ContainsFunc(s.get(o.parent).ancestors(), func(ancestor key) bool {
		original := s.named(ancestor, o)
		return original != nil && !original.has("no_inherit")
	})
}

// maxDepth bounds walks up an inheritance tree, which a missed event could make circular.
const maxDepth = 64

// depth is the length of the longest chain of ancestors above a table.
func (s *objects) depth(table *object, limit int) int {
	deepest := 0
	for _, ancestor := range table.ancestors() {
		if limit > 0 {
			deepest = max(deepest, 1+s.depth(s.get(ancestor), limit-1))
		}
	}
	return deepest
}

// lineage lists a table's first ancestor, and that one's, up to the top.
func (s *objects) lineage(table key) []key {
	var line []key
	for above := s.get(table).ancestors(); len(above) > 0 && len(line) < maxDepth; above = s.get(above[0]).ancestors() {
		line = append(line, above[0])
	}
	return line
}

// root is the top of a table's partition tree.
func (s *objects) root(table *object) *object {
	for range maxDepth {
		above := s.get(table.ref("partition_of"))
		if above == nil {
			break
		}
		table = above
	}
	return table
}

// schemaOf returns the schema that o is in, or nil.
func (s *objects) schemaOf(o *object) *object {
	for o != nil && o.kind != kindSchema {
		o = s.get(o.parent)
	}
	return o
}

// name qualifies o, which need not be in the set, by the set's name for its schema.
func (s *objects) name(o *object) pg.Name {
	name := pg.Name{Name: o.name}
	if schema := s.schemaOf(o); schema != nil {
		name.Schema = schema.name
	}
	return name
}

// arguments is a function's argument types under their present names.
func (s *objects) arguments(routine *object) string {
	fields, _ := parseList(routine.get("arguments")) // PostgreSQL wrote it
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
func (s *objects) address(o *object) string {
	address := string(o.kind) + "\x00" + o.name
	if o.kind == kindRoutine {
		address += s.arguments(o)
	}
	if parent := s.get(o.parent); parent != nil {
		return s.address(parent) + "\x00" + address
	}
	return address
}

func (s *objects) byAddress() map[string]*object {
	index := make(map[string]*object, len(s.byKey))
	for _, o := range s.byKey {
		index[s.address(o)] = o
	}
	return index
}

// label names o for people.
func (s *objects) label(o *object) string {
	parent := s.get(o.parent)
	switch {
	case o.kind == kindOther:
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
