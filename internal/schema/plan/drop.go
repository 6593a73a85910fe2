package plan

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"waybill/internal/pg"
)

var errKept = errors.New("the source's present history lacks it, and it may hold the only copy of some rows; drop it by hand when they are not needed")

func (p *Planner) drop(k key) {
	have := p.applied.get(k)
	if have == nil {
		return
	}
	parent := p.applied.get(have.parent)
	if parent != nil && parent.kind != kindSchema && p.state.goal(parent.key) == nil && have.kind != kindForeignKey {
		return // it goes with its parent
	}
	twins := twinsOf(p, have)
	err := p.tryDrop(have, twins)
	_, waits := errors.AsType[*awaitedError](err)
	if (waits || errors.Is(err, errKept)) && have.is(kindColumn) && have.has(attrNotNull) {
		// The column stays for now, and this source's rows have no value for it.
		nullable := have.with(attrNotNull, "")
		outcome := p.emit("allow nulls in", k, evaluation(p.applied, have), setNotNull(p, have, nullable)...)
		if outcome.Sent && outcome.Err == nil {
			afterNotNull(p, have, nullable)
		}
		if outcome.Err == nil {
			p.state.unset(k, attrNotNull)
		}
	}
	structural := p.applied.carriesRows(have) && !waits && !errors.Is(err, errKept) && !errors.Is(err, errNotYet)
	p.note(k, "drop", structural, err)
	if err == nil {
		p.recordDrop(have, twins)
	}
}

func (p *Planner) recordDrop(have *object, twins []twin) {
	p.state.forget(have.key)
	for _, t := range twins {
		if t.have != nil && t.want == nil {
			t.forget(t.have.key)
			t.setProblem(t.have.key, problem{})
		}
	}
}

func (p *Planner) tryDrop(have *object, twins []twin) error {
	if have.has(attrClone) || have.is(kindColumn) && p.applied.get(have.parent).is(kindView, kindMatview) {
		return nil // it is there exactly as long as what it comes from
	}
	if !have.restricts() {
		if err := awaitDrop(p, have, twins); err != nil {
			return err
		}
	}
	if have.is(kindStatement) {
		return p.emit("undo", have.key, nil, Way{SQL: inDatabase(have.get(attrUndo), p.state.database)}).Err
	}
	gone := Way{Unless: p.applied.lookup(have)}
	if have.is(kindDefaultGrants) && !have.has(attrKept) {
		return resetDefaultGrants(p, have, gone)
	}
	return p.emit("drop", have.key, nil, gone, dropWay(p, have)).Err
}

func dropWay(p *Planner, have *object) Way {
	if have.has(attrKept) || have.is(kindLabel) {
		return Way{Obstacle: errKept}
	}
	if p.applied.inherited(have) && have.has(attrInherited) {
		return Way{Obstacle: errNotYet}
	}
	for _, heir := range p.applied.heirs(have.key) {
		if have.is(kindTable) && (p.state.goal(heir.key) != nil || heir.has(attrKept)) {
			return Way{Obstacle: errNotYet} // a partition would go with it
		}
	}
	return Way{SQL: dropSQL(p.applied, have), Loses: valuesOf(p.applied, have)}
}

func dropSQL(s *Objects, o *object) string {
	parent := s.get(o.parent)
	switch {
	case o.is(kindColumn) && parent.is(kindComposite):
		return s.alter(parent) + "DROP ATTRIBUTE " + pg.Ident(o.name) + s.typedTablesToo(parent)
	case o.is(kindColumn):
		return s.alterToDrop(parent) + "DROP COLUMN " + pg.Ident(o.name)
	case o.is(kindIdentity):
		return s.alter(s.get(parent.parent)) + "ALTER " + pg.Ident(parent.name) + " DROP IDENTITY"
	case o.is(kindCheck, kindForeignKey) || o.has(attrConstraint):
		return s.alterToDrop(parent) + "DROP CONSTRAINT " + pg.Ident(o.name)
	}
	return leaveSQL(s, o) + "DROP " + s.spec(o)
}

// typedTablesToo ends a statement on a composite type's attribute.
func (s *Objects) typedTablesToo(composite *object) string {
	if len(s.below[composite.key]) > 0 {
		return " CASCADE"
	}
	return ""
}

// escalate tries a drop with CASCADE, when no order of plain steps gets past its dependents.
func (p *Planner) escalate() {
	for _, k := range slices.SortedFunc(maps.Keys(p.failures), key.compare) {
		have := p.applied.get(k)
		if f := p.failures[k]; f.action != "drop" || !Dependents.Covers(f.err) || have == nil || p.swept[k] {
			continue
		}
		p.swept[k] = true
		twins := twinsOf(p, have)
		outcome := p.emit("drop", k, nil, Way{SQL: dropSQL(p.applied, have) + " CASCADE", Cascade: cascade(p, k)})
		if outcome.Err == nil {
			p.recordLosses(outcome.Losses)
			p.recordDrop(have, twins)
			return
		}
	}
}

// Cascade says what a drop with CASCADE may take along: whatever can be made again.
// That leaves out rows other than its victim's, and objects that only the target has.
type Cascade struct {
	applied    map[string]key // by address
	expendable map[key]bool
}

// Losses is what a Cascade took.
type Losses struct{ objects, defaults []key }

func cascade(p *Planner, victim key) *Cascade {
	c := &Cascade{applied: map[string]key{}, expendable: map[key]bool{}}
	for address, have := range p.applied.byAddress() {
		c.applied[address] = have.key
		c.expendable[have.key] = have.key == victim || expendable(p, have)
	}
	return c
}

// Losses compares the target before and after the drop. After an error the drop must be undone.
func (c *Cascade) Losses(before, after *Objects) (lost Losses, err error) {
	for k, was := range before.byKey {
		mine, applied := c.applied[before.address(was)]
		switch now := after.get(k); {
		case now != nil && applied && was.has(attrDefault) && !now.has(attrDefault):
			lost.defaults = append(lost.defaults, mine)
		case now != nil:
		case c.expendable[mine]:
			lost.objects = append(lost.objects, mine)
		case after.get(was.parent) != nil || was.parent == key{} || before.get(was.parent).is(kindSchema):
			return Losses{}, fmt.Errorf("%s depends on it", before.label(was))
		}
	}
	return lost, nil
}

// recordLosses forgets whatever went, so that it is made again.
func (p *Planner) recordLosses(lost Losses) {
	for _, k := range lost.objects {
		p.state.forget(k)
	}
	for _, k := range lost.defaults {
		p.state.unset(k, attrDefault)
	}
	p.progress++
}

// expendable reports whether the target may lose an object for a while, or for good.
func expendable(p *Planner, have *object) bool {
	if !p.applied.carriesRows(have) {
		return true
	}
	return p.state.goal(have.key) == nil && !have.has(attrKept) && awaitDrop(p, have, twinsOf(p, have)) == nil
}
