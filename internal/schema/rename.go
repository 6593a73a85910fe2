package schema

import (
	"cmp"
	"fmt"
	"math/rand/v2"

	"waybill/internal/pg"
)

// place is a name within a schema or a table. Kinds are not told apart, which
// errs on the safe side: tables, indexes, views and types do share their names.
type place struct {
	scope key
	name  string
}

func (s *objects) place(o *object) place {
	if schema := s.schemaOf(o); kinds[o.kind].inSchema && schema != nil {
		return place{schema.key, o.name}
	}
	return place{o.parent, o.name}
}

// park gives a temporary name to each object whose name another needs. That
// solves swaps, and keeps new views and defaults from binding to the old holder.
func (r *run) park(agenda []key) {
	claimed := map[place]bool{}
	var leaving []*object
	consider := func(k key) {
		have, goal := r.applied.get(k), r.goal(k)
		stays := have != nil && goal != nil && r.applied.place(have) == r.wanted.place(goal)
		if goal != nil && !stays {
			claimed[r.wanted.place(goal)] = true
		}
		if have != nil && !stays {
			leaving = append(leaving, have)
		}
	}
	for _, k := range agenda {
		consider(k)
		if have, goal := r.applied.get(k), r.goal(k); have.is(kindTable, kindMatview) && goal != nil && have.parent != goal.parent {
			for _, index := range r.applied.parts(k, kindIndex) { // they move with it
				consider(index.key)
			}
		}
	}
	r.occupied = map[place]key{}
	for _, o := range leaving {
		have := r.applied.get(o.key)
		if at := r.applied.place(have); claimed[at] && !r.vacate(have) {
			r.occupied[at] = have.key
		}
	}
}

func (r *run) vacate(have *object) bool {
	if r.applied.inherited(have) || have.has("clone") || have.is(kindOther, kindExtension, kindDefaultGrants) {
		return false
	}
	goal, twins := r.goal(have.key), r.twins(have)
	err := r.awaitMove(have, goal, twins)
	if err == nil {
		err = r.moveAll(have, twins, parkingName(), false)
	}
	return r.report(have.key, "rename", goal != nil && r.namesRows(have), err)
}

func parkingName() string { return fmt.Sprintf("moving_%016x", rand.Uint64()) }

// namesRows reports whether rows, or the DDL for them, refer to o by name.
func (r *run) namesRows(o *object) bool {
	return r.applied.carriesRows(o) || o.is(kindSchema, kindEnum, kindDomain, kindRange, kindComposite)
}

func (r *run) awaitMove(have, goal *object, twins []twin) error {
	if goal == nil {
		return r.awaitDrop(have, twins)
	}
	return await(twins, func(t twin) bool {
		if t.want == nil {
			return t.have != nil
		}
		moves := r.applied.get(have.parent).is(kindSchema)
		return t.want.name == goal.name && (!moves || t.wanted.name(t.want) == r.wanted.name(goal) && t.applied.get(t.want.parent) != nil)
	})
}

func (r *run) rename(k key) {
	have, goal := r.applied.get(k), r.goal(k)
	if have == nil && goal.is(kindSchema) {
		r.create(k) // something may be moving into it
	}
	if have == nil || goal == nil || have.name == goal.name && have.parent == goal.parent {
		return
	}
	if r.applied.inherited(have) {
		r.report(k, "rename", false, errNotYet)
		return
	}
	r.report(k, "rename", r.namesRows(have), r.tryRename(have, goal))
}

func (r *run) tryRename(have, goal *object) error {
	twins := r.twins(have)
	if err := r.awaitMove(have, goal, twins); err != nil {
		return err
	}
	if err := r.ready(goal); err != nil {
		return err
	}
	// A cascade has renamed it already, or someone has done it by hand.
	moved := have.at(goal.parent, goal.name)
	done := have.is(kindForeignKey) && have.has("clone") || !r.exists(have) && r.exists(moved)
	if have.parent != goal.parent {
		if have.name != goal.name && !done { // neither name need be free in the other schema
			if err := r.moveAll(have, twins, parkingName(), false); err != nil {
				return err
			}
		}
		if have = r.applied.get(have.key); !done {
			if err := r.exec("ALTER " + r.applied.spec(have) + " SET SCHEMA " + pg.Ident(cmp.Or(goal.get("schema"), r.applied.name(goal).Schema))); err != nil {
				return err
			}
		}
		r.recordMove(have.key, goal.parent)
		for _, t := range twins {
			if t.want != nil {
				t.recordMove(t.have.key, t.want.parent)
			}
		}
	}
	if have = r.applied.get(have.key); have.name == goal.name {
		return nil
	}
	return r.moveAll(have, twins, goal.name, done)
}

// ready returns an error unless goal's parent exists and its name is free.
func (r *run) ready(goal *object) error {
	if goal.parent != (key{}) && r.applied.get(goal.parent) == nil {
		return r.blockedBy(goal.parent)
	}
	at := r.applied.place(goal)
	if holder := r.applied.get(r.occupied[at]); holder != nil && holder.key != goal.key && r.applied.place(holder) == at {
		return r.blockedBy(holder.key)
	}
	return nil
}

// moveAll renames an object on the target, unless that is done, and in every state that has it.
func (r *run) moveAll(have *object, twins []twin, name string, done bool) error {
	if have.is(kindOther) && !done {
		return errByHand
	}
	if !done {
		if err := r.exec(r.applied.renameSQL(have, name)); err != nil {
			return err
		}
	}
	r.recordName(have.key, name)
	for _, t := range twins {
		if t.have != nil {
			t.recordName(t.have.key, name)
		}
	}
	return nil
}

func (s *state) recordName(k key, name string) {
	have := s.applied.get(k)
	for _, o := range append(s.applied.copies(have), have) {
		s.record(o.at(o.parent, name))
	}
}

func (s *state) recordMove(k, schema key) {
	have := s.applied.get(k)
	for _, sequence := range s.applied.parts(have.parent, kindSequence) {
		if column := s.applied.get(sequence.ref("owned_by")); column != nil && column.parent == k {
			s.record(sequence.at(schema, sequence.name))
		}
	}
	s.record(have.at(schema, have.name))
}

func (s *objects) renameSQL(o *object, name string) string {
	parent, change := s.get(o.parent), pg.Ident(o.name)+" TO "+pg.Ident(name)
	switch {
	case o.is(kindLabel):
		return s.alter(parent) + "RENAME VALUE " + pg.Literal(o.name) + " TO " + pg.Literal(name)
	case o.is(kindColumn) && parent.is(kindComposite):
		return s.alter(parent) + "RENAME ATTRIBUTE " + change + s.typedTablesToo(parent)
	case o.is(kindColumn):
		return s.alter(parent) + "RENAME COLUMN " + change
	case o.is(kindCheck, kindForeignKey):
		return s.alter(parent) + "RENAME CONSTRAINT " + change
	}
	return "ALTER " + s.spec(o) + " RENAME TO " + pg.Ident(name)
}
