package plan

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/rows"
)

// What a link's rules leave out is described by a stub, which has a name and nothing else: even a column's default
// is a value, and descriptions are stored on the target. Whatever needs an omitted column is left out with it.

// The attributes of a column's stub.
const (
	attrOmittedBy attribute = "omitted_by" // the schema and the table of the rule
	attrOmittedAs attribute = "omitted_as" // the name that the column had then
	attrKeptThen  attribute = "kept_then"  // the rule's keep at the time, which was about other columns
)

func stub(o *object) *object {
	return &object{key: o.key, parent: o.parent, kind: kindOmitted, name: o.name}
}

// ruleOf finds the rule of a table or partition.
func (s *Objects) ruleOf(rules rows.Rules, table *object) *rows.Rule {
	if !table.is(kindTable) {
		return nil
	}
	name, root := s.name(table), s.name(s.root(table))
	return cmp.Or(rules.Covering(root.Schema, root.Name), rules.Covering(name.Schema, name.Name))
}

// veiled is o, or its stub. The set has what o depends on, veiled already.
func (s *Objects) veiled(rules rows.Rules, o *object) *object {
	parent := s.get(o.parent)
	switch rule := s.ruleOf(rules, parent); {
	case o.is(kindColumn) && !rule.Carries(o.name):
		return stub(o).with(attrOmittedBy, formatList([]string{rule.Schema, rule.Table})).with(attrOmittedAs, o.name).
			with(attrKeptThen, formatList(rule.Keep))
	case o.is(kindColumn, kindTable, kindOmitted):
		return o
	case parent.is(kindOmitted), s.get(o.ref(attrOwnedBy)).is(kindOmitted), s.mentionsOmitted(o, parent):
		return stub(o)
	}
	for _, k := range o.refs(attrNeeds) {
		needed := s.get(k)
		rule := s.ruleOf(rules, needed)
		lacksParents := o.is(kindForeignKey) && rule != nil && rule.Where != ""
		if lacksParents || needed.is(kindOmitted) || s.mentionsOmitted(o, needed) {
			return stub(o)
		}
	}
	return o
}

var nameOrString = regexp.MustCompile(`"(?:[^"]|"")*"|'(?:[^']|'')*'|[\pL\pN_$]+`)

// mentionsOmitted goes by names, since descriptions do not say which columns an object needs.
func (s *Objects) mentionsOmitted(o, table *object) bool {
	omitted := s.omittedColumns(table)
	if len(omitted) == 0 {
		return false
	}
	text := strings.Join([]string{o.get(attrDefinition), o.text(attrBody), o.text(attrFixedBody)}, " ")
	return slices.ContainsFunc(nameOrString.FindAllString(text, -1), func(token string) bool {
		if token[0] == '"' {
			token = strings.ReplaceAll(token[1:len(token)-1], `""`, `"`)
		}
		return slices.Contains(omitted, token)
	})
}

func (s *Objects) omittedColumns(table *object) (names []string) {
	if !table.is(kindTable) {
		return nil
	}
	for k := range s.within[table.key] {
		if part := s.get(k); part.has(attrOmittedBy) {
			names = append(names, part.name)
		}
	}
	return names
}

// inVeilingOrder puts objects after what decides whether they are omitted.
func inVeilingOrder(objects []*object) []*object {
	rank := func(o *object) int {
		if at := slices.Index([]kind{kindSchema, kindTable, kindColumn}, o.kind); at >= 0 {
			return at - 3
		}
		return kinds[o.kind].rank
	}
	return slices.SortedStableFunc(slices.Values(objects), func(a, b *object) int { return cmp.Compare(rank(a), rank(b)) })
}

// Veil replaces what the rules leave out of a source's catalog with stubs.
func (s *Objects) Veil(rules rows.Rules) {
	for again := len(rules.Active()) > 0; again; { // for views upon views
		again = false
		for _, o := range inVeilingOrder(slices.Collect(maps.Values(s.byKey))) {
			if next := s.veiled(rules, o); next != o {
				s.put(next)
				again = true
			}
		}
	}
}

// staysOmitted keeps a column out that has escaped its rule: it was renamed, or its table was.
// Its table's rows then cannot be written, until the file says what is meant.
func (s *State) staysOmitted(o *object) *object {
	old := s.wanted.get(o.key)
	if o.is(kindColumn) && !old.has(attrOmittedBy) {
		old = s.inheritedStub(o)
	}
	by, _ := parseList(old.get(attrOmittedBy)) // veiled wrote it
	if len(by) != 2 || !o.is(kindColumn) {
		return o
	}
	rule := cmp.Or(s.wanted.ruleOf(s.Selection.Rules, s.wanted.get(o.parent)), s.Selection.Rules.For(by[0], by[1]))
	keptThen, _ := parseList(old.get(attrKeptThen))
	if rule.Carries(old.get(attrOmittedAs)) || slices.Contains(rule.Keep, o.name) && !slices.Contains(keptThen, o.name) {
		return o
	}
	return old.at(o.parent, o.name)
}

// inheritedStub is the stub of a partition's column if its root's is one, or nil.
func (s *State) inheritedStub(column *object) *object {
	table := s.wanted.get(column.parent)
	if len(s.Selection.Rules) == 0 || !table.has(attrPartitionOf) {
		return nil
	}
	for k := range s.wanted.within[s.wanted.root(table).key] {
		if o := s.wanted.get(k); o.has(attrOmittedBy) && o.name == column.name {
			return o.inPlaceOf(column)
		}
	}
	return nil
}

func (o *object) inPlaceOf(other *object) *object {
	moved := *o
	moved.key, moved.parent = other.key, other.parent
	return &moved
}

// escaped has the stubs that staysOmitted holds back, under the keys of their namesakes in a catalog whose OIDs are new.
func (s *State) escaped(addresses map[string]*object) *Objects {
	stubs := NewObjects()
	for _, old := range s.wanted.byKey {
		if !old.has(attrOmittedBy) {
			continue
		}
		if twin := addresses[s.wanted.address(&object{parent: old.parent, kind: kindColumn, name: old.name})]; twin != nil {
			stubs.put(old.inPlaceOf(twin))
			s.touch(twin.key)
		}
	}
	return stubs
}

// Column is a column of a table on the source.
type Column struct {
	Number  int16
	Name    string
	Omitted bool
}

// RuledColumns lists the columns of each table that has a rule, in their order.
func (s *State) RuledColumns(leaves map[change.OID]Leaf) map[change.OID][]Column {
	columns := map[change.OID][]Column{}
	for oid := range leaves {
		table := relationKey(oid)
		if s.wanted.ruleOf(s.Selection.Rules, s.wanted.get(table)) == nil {
			continue
		}
		for _, o := range s.wanted.sorted(s.wanted.within[table]) {
			if o.is(kindColumn) || o.has(attrOmittedBy) {
				columns[oid] = append(columns[oid], Column{o.key.column, o.name, o.is(kindOmitted)})
			}
		}
	}
	return columns
}

// Conceal is an event as it may be stored on the target while it waits.
func (s *State) Conceal(e Event) Event {
	if len(s.Selection.Rules.Active()) == 0 {
		return e
	}
	var objects []string
	for _, o := range e.objects {
		objects = append(objects, string(s.wanted.veiled(s.Selection.Rules, o).encode()))
	}
	fields, _ := parseList(e.Text) // ParseEvent has read it
	for pair := range slices.Chunk(fields, 2) {
		if pair[0] == "objects" {
			pair[1] = formatList(objects)
		}
	}
	e.Text = formatList(fields)
	return e
}
