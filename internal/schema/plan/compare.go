package plan

import (
	"cmp"
	"maps"
	"slices"

	"waybill/internal/pg"
)

// Sides is what a comparison knows of two databases, besides their descriptions.
type Sides struct {
	Source, Target           string // the shards' names
	SourceMajor, TargetMajor int
	Database, Role           string // the target's name, and Waybill's role there
	SourceRole               string // the role that reads an unlinked source, whose grants are its own affair

	Sharded  bool     // so each shard may count its sequences in a way of its own
	Unlinked bool     // so a publication may be what keeps the two alike
	Peers    []*State // the link's other source shards, with which the target need not agree yet
	RowsOnly bool     // only the differences that are InRows are wanted

	// Ask has the target run SQL that returns one boolean, and undoes it. It returns nil if that is refused.
	Ask func(sql string) *bool
}

// Difference is one way in which a target's definitions are not its source's.
type Difference struct {
	pg.Finding
	Meant    bool // it is of a kind that people often intend
	InRows   bool // it changes which rows show in a table
	Prospect Prospect

	goal, actual *object   // either may be nil
	attribute    attribute // "" if one of them is
}

// comparison is one run of Compare.
type comparison struct {
	Sides
	state          *State
	source, target *Objects
	found          []Difference

	releases map[string]bool                 // of the target's extensions
	added    map[pg.Ignore]bool              // what was added to the source's extensions
	strays   map[key]bool                    // see strayRows
	tables   map[*Objects]map[string]*object // see twin
}

// Compare lists how the target's objects differ from those that a state wants, by name. It takes nothing
// on trust from what the state has applied. What the state holds back or ignores is no difference.
func Compare(s *State, target *Objects, sides Sides) []Difference {
	c := &comparison{Sides: sides, state: s, source: s.wanted, target: target}
	c.releases, c.added, c.tables = target.releases(), s.wanted.entriesWith(attrAdded), map[*Objects]map[string]*object{}
	c.strays = c.strayRows()
	c.within(key{}, key{})
	if sides.RowsOnly {
		c.found = slices.DeleteFunc(c.found, func(d Difference) bool { return !d.InRows })
	}
	for i, d := range c.found {
		c.found[i].Prospect = c.prospect(d)
	}
	slices.SortStableFunc(c.found, func(a, b Difference) int { return cmp.Compare(a.Name, b.Name) })
	return c.found
}

// Wanting returns a state that wants a catalog, in the manner of a stored one.
func Wanting(catalog *Objects, sel Selection, stored *State) *State {
	s := NewState("")
	s.wanted, s.Selection, s.Phase = catalog, sel, Complete
	if stored != nil {
		s.Holding, s.Released, s.problems = stored.Holding, stored.Released, stored.problems
	}
	return s
}

// within compares the parts of an object that both sides have.
func (c *comparison) within(source, target key) {
	unmatched := map[string]*object{}
	for k := range c.target.within[target] {
		unmatched[c.target.localAddress(c.target.get(k))] = c.target.get(k)
	}
	for _, o := range c.source.sorted(c.source.within[source]) {
		address := c.source.localAddress(o)
		goal, actual := c.state.goal(o.key), unmatched[address]
		delete(unmatched, address)
		switch {
		case goal == nil || c.isIncidental(c.source, goal):
		case goal.has(attrAdded):
			if lacksMember(goal, actual, c.releases) {
				c.missing(goal)
			}
		case actual == nil:
			c.missing(goal)
		default:
			c.attributes(goal, actual)
			c.order(goal, actual)
			c.within(goal.key, actual.key)
		}
	}
	ofTarget := Wanting(c.target, c.state.Selection, nil)
	for _, address := range slices.Sorted(maps.Keys(unmatched)) {
		if o := unmatched[address]; ofTarget.belongs(o, maxNeeds) && !c.isIncidental(c.target, o) && !c.strays[o.key] {
			c.extra(o)
		}
	}
}

// isIncidental reports an object that says nothing of its own, or that each side has for Waybill's sake.
func (c *comparison) isIncidental(set *Objects, o *object) bool {
	if set == c.target && o.is(kindStatement) {
		isOwnGrant := o.get(attrClass) == string(pg.KindGrant) && o.get(attrRole) == c.Role
		return isOwnGrant || o.get(attrAdded) == addedPerhaps || o.get(attrClass) == string(pg.KindTablespace)
	}
	return o.is(kindForeignKey) && o.has(attrClone) // each server names these itself
}

func (c *comparison) missing(goal *object) {
	if !c.peersAgree(goal, "") {
		return
	}
	d := Difference{Finding: c.finding(c.source, goal, "", "is missing"), goal: goal}
	switch {
	case goal.is(kindColumn):
		d.Detail = "column " + pg.Ident(goal.name) + " is missing"
	case goal.has(attrAdded):
		d.Detail = goal.name + ": " + errAdded.Error()
	case goal.is(kindStatement):
		d.Detail = "lacks " + goal.name + parenthesised(goal.get(attrValue))
	}
	c.add(d)
}

func (c *comparison) extra(actual *object) {
	if slices.ContainsFunc(c.Peers, func(peer *State) bool { return counterpart(c.target, actual, peer.wanted) != nil }) {
		return
	}
	d := Difference{Finding: c.finding(c.target, actual, "", "is extra: "+c.Source+" does not have it"), actual: actual}
	// A replica may have objects of its own, but these would show in the rows that both sides hold.
	d.Meant = !actual.is(kindColumn, kindLabel, kindIdentity)
	switch {
	case actual.is(kindStatement):
		d.Detail = "has " + actual.name + parenthesised(actual.get(attrValue)) + ", unlike " + c.Source
		d.Fix = c.advice(actual, attrUndo)
		d.Meant = actual.has(attrMeant) || actual.has(attrByHand) || actual.get(attrClass) != string(pg.KindGrant)
	case actual.is(kindColumn):
		d.Detail = "column " + pg.Ident(actual.name) + " is extra: " + c.Source + " has no such column"
		d.Fix = dropSQL(c.target, actual)
	case c.added[c.target.looseEntry(actual)]:
		d.Detail = "is no longer followed: on " + c.Source + " it belongs to an extension"
	case !actual.is(kindLabel, kindDefaultGrants) && !actual.has(attrClone):
		d.Fix = dropSQL(c.target, actual)
	}
	c.found = append(c.found, d)
}

func parenthesised(text string) string {
	if text == "" {
		return ""
	}
	return " (" + text + ")"
}

// finding names an object, and says which part of it is meant if the name does not.
func (c *comparison) finding(set *Objects, o *object, name attribute, detail string) pg.Finding {
	entry := set.entry(o)
	f := pg.Finding{Kind: entry.Kind, Name: entry.Pattern, Shard: c.Target, Detail: detail, Ignore: set.aspectEntry(o, name)}
	switch {
	case o.is(kindColumn) && f.Kind == pg.KindTable && (name == "" || name == attrType || name == attrGenerated):
		f.Kind, f.Ignore = pg.KindColumn, pg.Ignore{} // rows cannot be carried without it
	case o.is(kindRoutine):
		f.Detail = set.arguments(o) + " " + detail
	case o.is(kindLabel):
		f.Detail = "label " + pg.Literal(o.name) + " " + detail
	}
	return f
}

// add takes a difference in something that the source has.
func (c *comparison) add(d Difference) {
	if d.goal.is(kindStatement) {
		replicates := d.Kind == pg.KindPublication || d.Kind == pg.KindSubscription
		d.Meant, d.Fix = d.goal.has(attrMeant) || c.Unlinked && replicates, c.advice(d.goal, attrStatement)
	}
	if p := c.state.problems[d.goal.key]; p.text != "" && !d.goal.has(attrByHand) {
		d.Detail += "; " + p.text
	}
	c.found = append(c.found, d)
}

// advice is a statement for the user to run, unless it would show a secret.
func (c *comparison) advice(o *object, which attribute) string {
	if which == attrStatement && o.get(attrValue) == secretValue {
		return ""
	}
	return inDatabase(o.get(which), c.Database)
}

// secretValue stands for a setting's value in describe_statements.sql.
const secretValue = "a secret"

// peersAgree reports whether every source shard has the object, and has the attribute as this one does.
func (c *comparison) peersAgree(goal *object, name attribute) bool {
	return !slices.ContainsFunc(c.Peers, func(peer *State) bool {
		theirs := counterpart(c.source, goal, peer.wanted)
		return theirs == nil || c.value(peer.wanted, theirs, name) != c.value(c.source, goal, name)
	})
}

// order compares the order of a table's columns, which SELECT * shows, or of an enum's labels.
// A table below another is read through that one, and pg_dump too gives it its ancestors' order.
func (c *comparison) order(goal, actual *object) {
	if !goal.is(kindTable, kindForeignTable, kindComposite, kindEnum) || len(goal.ancestors()) > 0 || len(c.Peers) > 0 {
		return
	}
	names := func(set *Objects, o *object) (names []string) {
		for _, part := range slices.Concat(set.parts(o.key, kindColumn), set.labels(o.key)) {
			names = append(names, part.name)
		}
		return names
	}
	wanted, found := names(c.source, goal), names(c.target, actual)
	alike := slices.Equal(wanted, found) || !slices.Equal(slices.Sorted(slices.Values(wanted)), slices.Sorted(slices.Values(found)))
	if !alike && !c.state.Selection.ignoresAspect(c.source, goal, attrOrder) {
		c.differs(goal, actual, attrOrder, pg.Idents(wanted), pg.Idents(found))
		// A column that a rule once omitted has come last.
		name := c.source.name(goal)
		c.found[len(c.found)-1].Meant = c.state.Selection.Rules.Remembered(name.Schema, name.Name) != nil
	}
}
