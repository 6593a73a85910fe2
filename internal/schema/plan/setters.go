package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// setter gives the ways to change one setting of an object. It changes nothing itself.
type setter = func(p *Planner, have, goal *object) []Way

// toggle sets a flag of a relation.
func toggle(name attribute, on, off string) setter {
	return func(p *Planner, have, goal *object) []Way {
		if goal.has(name) {
			return statement(p.applied.alterOnly(have) + on)
		}
		return statement(p.applied.alterOnly(have) + off)
	}
}

func columnSetting(clause string, name attribute, usual string) setter {
	return func(p *Planner, have, goal *object) []Way {
		return statement(p.applied.alterColumn(have) + clause + cmp.Or(goal.get(name), usual))
	}
}

// indexRole sets something that a table says about one of its indexes.
func indexRole(name attribute, on, off string) setter {
	return func(p *Planner, have, goal *object) []Way {
		alter := p.applied.alterOnly(p.applied.get(have.parent))
		if goal.has(name) {
			return statement(alter + on + pg.Ident(have.name))
		}
		if off == "" {
			return nil
		}
		return statement(alter + off)
	}
}

func setParameters(p *Planner, have, goal *object) []Way {
	sql := p.applied.alter(have) + goal.get(attrParameters)
	// Its position here may be outside the new bounds, and the right one follows.
	return []Way{{SQL: sql, On: Rows, Else: statement(sql + " RESTART")}}
}

func setGeneration(p *Planner, have, goal *object) []Way {
	column := p.applied.get(have.parent)
	return statement(p.applied.alter(p.applied.get(column.parent)) + "ALTER " + pg.Ident(column.name) + " SET GENERATED " + goal.get(attrGeneration))
}

func setRelease(p *Planner, have, goal *object) []Way {
	update := p.applied.alter(have) + "UPDATE" // another PostgreSQL version ships other releases
	return []Way{{SQL: update + " TO " + pg.Literal(goal.get(attrRelease)), On: AnyCause, Else: statement(update)}}
}

// setConstraint follows ADD CONSTRAINT ... USING INDEX.
func setConstraint(p *Planner, have, goal *object) []Way {
	class, timing, _ := strings.Cut(goal.get(attrConstraint), "/")
	name := pg.Ident(have.name)
	return statement(p.applied.alterOnly(p.applied.get(have.parent)) + "ADD CONSTRAINT " + name + " " + class + " USING INDEX " + name + " " + timing)
}

// partitionedMethodSince is the version from which a partitioned table may name the access method of its future partitions.
const partitionedMethodSince = 17

func isHeap(table *object) bool { return cmp.Or(table.get(attrAccessMethod), "heap") == "heap" }

func setAccessMethod(p *Planner, have, goal *object) []Way {
	switch {
	case goal.has(attrPartitionKey) && p.Major < partitionedMethodSince && isHeap(goal):
		return nil
	case goal.has(attrPartitionKey) && !goal.has(attrAccessMethod):
		return statement(p.applied.alterOnly(have) + "SET ACCESS METHOD DEFAULT")
	}
	return statement(p.applied.alterOnly(have) + "SET ACCESS METHOD " + pg.Ident(cmp.Or(goal.get(attrAccessMethod), "heap")))
}

func setBody(p *Planner, have, goal *object) []Way {
	if have.name != goal.name || have.parent != goal.parent {
		return refuse(errNotYet) // the statement would make a second one
	}
	if !goal.has(attrBody) {
		return nil
	}
	return statement(bodySQL(p.applied, goal))
}

func afterBody(p *Planner, have, goal *object) {
	if have.is(kindView) {
		p.state.record(have.with(attrOptions, goal.get(attrOptions)))
	}
	if have.is(kindTrigger) { // replacing enables it
		for _, trigger := range append(p.applied.copies(have), have) {
			p.state.unset(trigger.key, attrEnabled)
		}
	}
}

func setDefault(p *Planner, have, goal *object) []Way {
	if goal.has(attrDefault) {
		return statement(p.applied.alterColumn(have) + "SET DEFAULT " + goal.text(attrDefault))
	}
	return statement(p.applied.alterColumn(have) + "DROP DEFAULT")
}

func setOptions(p *Planner, have, goal *object) []Way {
	alter := p.applied.alterOnly(have)
	if have.is(kindColumn) {
		alter = p.applied.alterColumn(have)
	}
	var statements []string
	if have.has(attrOptions) {
		statements = append(statements, alter+"RESET ("+optionList(have.get(attrOptions), false)+")")
	}
	if goal.has(attrOptions) {
		statements = append(statements, alter+"SET ("+optionList(goal.get(attrOptions), true)+")")
	}
	// A partitioned index takes its options only at creation.
	if have.is(kindIndex) && p.applied.get(have.parent).has(attrPartitionKey) {
		return nil
	}
	return statement(strings.Join(statements, "; "))
}

// optionList turns a list of name=value into SQL.
func optionList(list string, withValues bool) string {
	options, _ := parseList(list) // PostgreSQL wrote it
	for i, option := range options {
		name, value, _ := strings.Cut(option, "=")
		if options[i] = pg.Ident(name); strings.HasPrefix(name, "toast.") {
			options[i] = "toast." + pg.Ident(strings.TrimPrefix(name, "toast."))
		}
		if withValues {
			options[i] += " = " + pg.Literal(value)
		}
	}
	return strings.Join(options, ", ")
}

func setValid(p *Planner, have, goal *object) []Way {
	if !goal.has(attrValid) || have.has(attrClone) {
		return nil
	}
	way := Way{SQL: p.applied.alter(p.applied.get(have.parent)) + "VALIDATE CONSTRAINT " + pg.Ident(have.name)}
	if goal.has(attrVaries) {
		way.On = Rows // the source's own rows may no longer pass, and then there is no more to do
	}
	return []Way{way}
}

func setEnabled(p *Planner, have, goal *object) []Way {
	verb := map[string]string{"": "ENABLE", "D": "DISABLE", "A": "ENABLE ALWAYS", "R": "ENABLE REPLICA"}[goal.get(attrEnabled)]
	if have.is(kindEventTrigger) {
		return statement(p.applied.alter(have) + verb)
	}
	return statement(p.applied.alterOnly(p.applied.get(have.parent)) + verb + " " + kinds[have.kind].keyword + " " + pg.Ident(have.name))
}

func setReplicaIdentity(p *Planner, have, goal *object) []Way {
	word, ok := map[string]string{"": "DEFAULT", "f": "FULL", "n": "NOTHING"}[goal.get(attrReplicaIdentity)]
	if !ok {
		return nil // the index says so itself
	}
	return statement(p.applied.alterOnly(have) + "REPLICA IDENTITY " + word)
}

func setComment(p *Planner, have, goal *object) []Way {
	return statement("COMMENT ON " + p.applied.spec(have) + " IS " + pg.Literal(goal.get(attrComment)))
}

func setConstraintComment(p *Planner, have, goal *object) []Way {
	return statement("COMMENT ON CONSTRAINT " + pg.Ident(have.name) + " ON " + p.applied.sqlName(p.applied.get(have.parent)) +
		" IS " + pg.Literal(goal.get(attrConstraintComment)))
}

func setOwnedBy(p *Planner, have, goal *object) []Way {
	if !goal.has(attrOwnedBy) {
		return statement(p.applied.alter(have) + "OWNED BY NONE")
	}
	column := p.applied.get(goal.ref(attrOwnedBy))
	if column == nil {
		return refuse(errNotYet)
	}
	return statement(p.applied.alter(have) + "OWNED BY " + strings.TrimPrefix(p.applied.spec(column), "COLUMN "))
}

func setOfType(p *Planner, have, goal *object) []Way {
	if !goal.has(attrOfType) {
		return statement(p.applied.alter(have) + "NOT OF")
	}
	composite := p.applied.get(goal.ref(attrOfType))
	if composite == nil {
		return refuse(errNotYet)
	}
	return statement(p.applied.alter(have) + "OF " + p.applied.sqlName(composite))
}

// attached is a query for whether one relation is attached to another: another source shard may have seen to it.
func attached(applied *Objects, o, ancestor *object) string {
	return "SELECT true FROM pg_inherits WHERE inhrelid = (" + applied.lookup(o) + ") AND inhparent = (" + applied.lookup(ancestor) + ")"
}

func setInherits(p *Planner, have, goal *object) []Way {
	var expected, needed []string
	add := func(clause, test string, parent *object) {
		sql := p.applied.alter(have) + clause + p.applied.sqlName(parent)
		needed = append(needed, fmt.Sprintf("CASE WHEN %s (%s) THEN %s END", test, attached(p.applied, have, parent), pg.Literal(sql)))
		if slices.Contains(have.refs(attrInherits), parent.key) != slices.Contains(goal.refs(attrInherits), parent.key) {
			expected = append(expected, sql)
		}
	}
	for _, k := range have.refs(attrInherits) {
		if parent := p.applied.get(k); parent != nil && !slices.Contains(goal.refs(attrInherits), k) {
			add("NO INHERIT ", "EXISTS", parent)
		}
	}
	for _, k := range goal.refs(attrInherits) {
		if p.applied.get(k) == nil {
			return refuse(errNotYet)
		}
		add("INHERIT ", "NOT EXISTS", p.applied.get(k))
	}
	if len(needed) == 0 {
		return nil
	}
	return []Way{{SQL: strings.Join(expected, "; "), Writer: "SELECT concat_ws('; ', " + strings.Join(needed, ", ") + ")"}}
}

func setBound(p *Planner, have, goal *object) []Way {
	if !goal.has(attrBound) {
		parent := p.applied.get(have.ref(attrPartitionOf))
		if parent == nil {
			return nil
		}
		return []Way{{Unless: attached(p.applied, have, parent)},
			{SQL: p.applied.alter(parent) + "DETACH PARTITION " + p.applied.sqlName(have)}}
	}
	parent := p.applied.get(goal.ref(attrPartitionOf))
	if parent == nil || have.has(attrBound) {
		return refuse(errNotYet)
	}
	done := Way{If: attached(p.applied, have, parent)}
	// Attached without its indexes, it would be given others, under names that the source does not have.
	for _, index := range p.wanted.parts(have.key, kindIndex) {
		if index.has(attrAttachedTo) && p.state.goal(index.key) != nil && p.applied.get(index.key) == nil {
			return []Way{done, {Obstacle: errNotYet}}
		}
	}
	// So it would with indexes that are not valid, as they are until its own partitions' are attached to them.
	for _, heir := range p.wanted.heirs(have.key) {
		for _, index := range p.wanted.parts(heir.key, kindIndex) {
			if p.state.goal(index.key).has(attrAttachedTo) && !p.applied.get(index.key).has(attrAttachedTo) {
				return []Way{done, {Obstacle: errNotYet}}
			}
		}
	}
	return []Way{done, {SQL: p.applied.alter(parent) + "ATTACH PARTITION " + p.applied.sqlName(have) + " " + goal.text(attrBound)}}
}

func setAttachedTo(p *Planner, have, goal *object) []Way {
	if !goal.has(attrAttachedTo) {
		return nil // detaching its table has done that
	}
	parent := p.applied.get(goal.ref(attrAttachedTo))
	if parent == nil || !p.applied.get(have.parent).has(attrBound) {
		return refuse(errNotYet)
	}
	return statement(p.applied.alter(parent) + "ATTACH PARTITION " + p.applied.sqlName(have))
}

func setContents(p *Planner, have, goal *object) []Way {
	if goal.has(attrContents) {
		return statement("REFRESH " + p.applied.spec(have))
	}
	return statement("REFRESH " + p.applied.spec(have) + " WITH NO DATA")
}
