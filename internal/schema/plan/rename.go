package plan

import (
	"cmp"
	"crypto/sha256"
	"fmt"

	"waybill/internal/pg"
)

// place is a name within a schema or a table. Kinds are not told apart, which
// errs on the safe side: tables, indexes, views and types do share their names.
type place struct {
	scope key
	name  string
}

func (s *Objects) place(o *object) place {
	if schema := s.schemaOf(o); kinds[o.kind].inSchema && schema != nil {
		return place{schema.key, o.name}
	}
	return place{o.parent, o.name}
}

// park gives a temporary name to each object whose name another needs. That
// solves swaps, and keeps new views and defaults from binding to the old holder.
func (p *Planner) park(agenda []key) {
	claimed := map[place]bool{}
	var leaving []*object
	consider := func(k key) {
		have, goal := p.applied.get(k), p.state.goal(k)
		stays := have != nil && goal != nil && p.applied.place(have) == p.wanted.place(goal)
		if goal != nil && !stays {
			claimed[p.wanted.place(goal)] = true
		}
		if have != nil && !stays {
			leaving = append(leaving, have)
		}
	}
	for _, k := range agenda {
		consider(k)
		if have, goal := p.applied.get(k), p.state.goal(k); have.is(kindTable, kindMatview) && goal != nil && have.parent != goal.parent {
			for _, index := range p.applied.parts(k, kindIndex) { // they move with it
				consider(index.key)
			}
		}
	}
	p.occupied = map[place]key{}
	for _, o := range leaving {
		have := p.applied.get(o.key)
		if at := p.applied.place(have); claimed[at] {
			p.vacate(have)
			p.occupied[at] = have.key // ready sees whether it has left
		}
	}
}

func (p *Planner) vacate(have *object) {
	if p.applied.inherited(have) || have.has(attrClone) || have.is(kindOther, kindStatement, kindExtension, kindDefaultGrants) {
		return
	}
	goal, twins := p.state.goal(have.key), twinsOf(p, have)
	err := awaitMove(p, have, goal, twins)
	if err == nil {
		_, err = p.moveAll(have, twins, parkingName(have))
	}
	p.note(have.key, "rename", goal != nil && namesRows(p, have), err)
}

func parkingName(have *object) string {
	return fmt.Sprintf("moving_%.8x", sha256.Sum256([]byte(have.key.String()+have.name)))
}

// namesRows reports whether rows, or the DDL for them, refer to o by name.
func namesRows(p *Planner, o *object) bool {
	return p.applied.carriesRows(o) || o.is(kindSchema, kindEnum, kindDomain, kindRange, kindComposite)
}

func awaitMove(p *Planner, have, goal *object, twins []twin) error {
	if goal == nil {
		return awaitDrop(p, have, twins)
	}
	return await(twins, func(t twin) bool {
		if t.want == nil {
			return t.have != nil
		}
		moves := p.applied.get(have.parent).is(kindSchema)
		return t.want.name == goal.name && (!moves || t.wanted.name(t.want) == p.wanted.name(goal) && t.applied.get(t.want.parent) != nil)
	})
}

func (p *Planner) rename(k key) {
	have, goal := p.applied.get(k), p.state.goal(k)
	if have == nil && goal.is(kindSchema) {
		p.create(k) // something may be moving into it
	}
	if have == nil || goal == nil || have.name == goal.name && have.parent == goal.parent {
		return
	}
	if p.applied.inherited(have) {
		p.note(k, "rename", false, errNotYet)
		return
	}
	p.note(k, "rename", namesRows(p, have), p.tryRename(have, goal))
}

func (p *Planner) tryRename(have, goal *object) error {
	twins := twinsOf(p, have)
	if err := awaitMove(p, have, goal, twins); err != nil {
		return err
	}
	if err := p.ready(goal); err != nil {
		return err
	}
	// A cascade may have renamed it already, or someone may have done it by hand.
	done := []Way{{If: p.applied.lookup(have.at(goal.parent, goal.name)), Unless: p.applied.lookup(have)}}
	if have.is(kindForeignKey) && have.has(attrClone) {
		done = settle(false)
	}
	if have.parent != goal.parent {
		if have.name != goal.name { // neither name need be free in the other schema
			parked, err := p.moveAll(have, twins, parkingName(have), done...)
			if err != nil {
				return err
			}
			done = settle(parked)
		}
		have = p.applied.get(have.key)
		schema := cmp.Or(goal.get(attrSchema), p.applied.name(goal).Schema)
		move := Way{SQL: "ALTER " + p.applied.spec(have) + " SET SCHEMA " + pg.Ident(schema)}
		outcome := p.emit("move", have.key, nil, append(done, move)...)
		if outcome.Err != nil {
			return outcome.Err
		}
		done = settle(outcome.Sent)
		recordMove(p.state, have.key, goal.parent)
		for _, t := range twins {
			if t.want != nil {
				recordMove(t.State, t.have.key, t.want.parent)
			}
		}
	}
	have = p.applied.get(have.key)
	if have.name == goal.name {
		return nil
	}
	_, err := p.moveAll(have, twins, goal.name, done...)
	return err
}

// settle turns the question whether a move was done already into the answer that its first step gave.
func settle(sent bool) []Way {
	if sent {
		return nil
	}
	return []Way{{}} // always applies, and does nothing
}

// ready returns an error unless goal's parent exists and its name is free.
func (p *Planner) ready(goal *object) error {
	if goal.parent != (key{}) && p.applied.get(goal.parent) == nil {
		return p.blockedBy(goal.parent)
	}
	at := p.applied.place(goal)
	if holder := p.applied.get(p.occupied[at]); holder != nil && holder.key != goal.key && p.applied.place(holder) == at {
		return p.blockedBy(holder.key)
	}
	return nil
}

// moveAll renames an object on the target, unless one of the given ways applies, and in every state that has it.
func (p *Planner) moveAll(have *object, twins []twin, name string, ways ...Way) (sent bool, err error) {
	way := Way{SQL: renameSQL(p.applied, have, name)}
	if have.is(kindOther) {
		way = renameOther(have, p.wanted.get(have.key))
	}
	outcome := p.emit("rename", have.key, nil, append(ways, way)...)
	if outcome.Err != nil {
		return false, outcome.Err
	}
	recordName(p.state, have.key, name)
	for _, t := range twins {
		if t.have != nil {
			recordName(t.State, t.have.key, name)
		}
	}
	return outcome.Sent, nil
}

func recordName(s *State, k key, name string) {
	have := s.applied.get(k)
	for _, o := range append(s.applied.copies(have), have) {
		s.record(o.at(o.parent, name))
	}
}

func recordMove(s *State, k, schema key) {
	have := s.applied.get(k)
	for _, sequence := range s.applied.parts(have.parent, kindSequence) {
		if column := s.applied.get(sequence.ref(attrOwnedBy)); column != nil && column.parent == k {
			s.record(sequence.at(schema, sequence.name))
		}
	}
	s.record(have.at(schema, have.name))
}

func renameSQL(s *Objects, o *object, name string) string {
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
