package plan

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
)

func (p *Planner) create(k key) {
	goal := p.state.goal(k)
	if goal == nil || p.applied.get(k) != nil {
		return
	}
	if goal.parent != (key{}) && p.applied.get(goal.parent) == nil && !p.wanted.get(goal.parent).is(kindSchema) {
		return // its parent's problem stands for it
	}
	err := p.ready(goal)
	if err == nil {
		err = p.tryCreate(goal)
	}
	action := "create"
	if goal.is(kindStatement) {
		action = "carry"
	}
	p.note(k, action, p.wanted.carriesRows(goal), err)
}

func (p *Planner) tryCreate(goal *object) error {
	switch {
	case goal.is(kindColumn):
		return p.addColumn(goal)
	case goal.is(kindForeignKey) && goal.has(attrClone): // the target makes its own, perhaps under another name
		p.state.record(goal)
		return nil
	case goal.is(kindDefaultGrants):
		p.state.record(bare(goal).withUsualGrants())
		return nil
	case goal.is(kindStatement):
		outcome := p.emit("carry", goal.key, nil, setStatement(p, nil, goal)...)
		if outcome.Err == nil {
			p.state.record(goal)
		}
		return outcome.Err
	}
	var twins []twin
	if goal.restricts() {
		twins = futureTwins(p, goal)
	}
	sql, err := createSQL(p, goal)
	err = cmp.Or(await(twins, func(t twin) bool { return t.want != nil }), err)
	fresh := Way{SQL: sql, Obstacle: err, Read: readOf(p.applied, goal)}
	if goal.has(attrVaries) && goal.has(attrValid) { // the source's own rows may no longer pass
		fresh.On, fresh.Else = AnyCause, statement(sql+" NOT VALID")
	}
	ways := slices.Concat([]Way{existing(p, goal)}, overInvalid(p.applied, goal, fresh), []Way{fresh})
	outcome := p.emit("create", goal.key, evaluation(p.applied, goal), ways...)
	switch {
	case outcome.Err != nil:
		return outcome.Err
	case outcome.Sent:
		p.result.EndBatch = p.result.EndBatch || goal.is(kindLabel)
		for _, t := range twins {
			t.record(bare(t.want))
			t.setProblem(t.want.key, problem{})
		}
		p.state.record(bare(goal))
	default: // a constraint that came from its ancestor's is only as valid as that
		p.state.record(bare(goal).with(attrValid, ""))
	}
	recordActual(p.state, goal, outcome)
	return nil
}

// existing uses an object that the target has already: a cascade or another source shard made it, or a user did.
func existing(p *Planner, goal *object) Way {
	way := Way{If: p.applied.lookup(goal), Read: readOf(p.applied, goal)}
	if goal.is(kindTable) && !slices.ContainsFunc(twinsOf(p, goal), func(t twin) bool { return t.have != nil }) {
		way.First = "DO " + pg.Literal("BEGIN IF EXISTS (SELECT FROM ONLY "+p.applied.sqlName(goal)+") THEN "+
			"RAISE 'the target has a table of that name, with rows that Waybill did not put there'; END IF; END")
	}
	if goal.has(attrJoined) {
		way.First = takeFromScriptSQL(p.applied, goal) + way.First
	}
	return way
}

// overInvalid creates an index in the place of one that a failed build has left.
func overInvalid(applied *Objects, goal *object, fresh Way) []Way {
	if !goal.is(kindIndex) {
		return nil
	}
	fresh.If = fmt.Sprintf("SELECT true FROM pg_class JOIN pg_index ON indexrelid = oid WHERE relname = %s AND indrelid = (%s)",
		pg.Literal(goal.name), applied.lookup(applied.get(goal.parent)))
	fresh.SQL = dropSQL(applied, goal) + "; " + fresh.SQL
	return []Way{fresh}
}

// readOf asks for an object's description, if the target may have given it anything of its own.
func readOf(applied *Objects, o *object) Lookup {
	if kinds[o.kind].family == "" {
		return Lookup{}
	}
	return Lookup{applied.lookup(o), kinds[o.kind].family}
}

// recordActual records a new object and its columns or labels as the target really has them.
func recordActual(s *State, goal *object, outcome Outcome) {
	parts := slices.Concat(s.wanted.parts(goal.key, kindColumn), s.wanted.parts(goal.key, kindLabel))
	if outcome.Actual == nil { // nothing was read, as in a preview
		for _, part := range parts {
			born := bare(part)
			if outcome.Sent && s.bornNotNull(part) != "" {
				born = born.with(attrNotNull, part.get(attrNotNull))
			}
			s.record(born)
		}
		return
	}
	whole := outcome.Actual.get(key{catalog: goal.key.catalog, oid: outcome.OID})
	if whole == nil {
		return // on the target it belongs to an extension
	}
	s.record(adopted(goal, whole, outcome.Sent))
	for _, part := range parts {
		if found := outcome.Actual.named(whole.key, part); found != nil {
			s.record(adopted(part, found, outcome.Sent))
		}
	}
}

func createSQL(p *Planner, goal *object) (string, error) {
	s, parent, definition := p.applied, p.applied.get(goal.parent), goal.get(attrDefinition)
	create := "CREATE " + s.spec(goal)
	switch goal.kind {
	case kindSchema:
		if goal.has(attrFromExtension) && p.state.goal(goal.ref(attrFromExtension)) != nil {
			return "", errNotYet // the extension's script would fail on finding it there
		}
		return create, nil
	case kindExtension:
		return create + " SCHEMA " + pg.Ident(cmp.Or(s.name(goal).Schema, goal.get(attrSchema))), nil
	case kindCollation:
		return create + " (" + definition + ")", nil
	case kindEnum:
		var labels []string
		for _, label := range p.wanted.labels(goal.key) {
			labels = append(labels, pg.Literal(label.name))
		}
		return create + " AS ENUM (" + strings.Join(labels, ", ") + ")", nil
	case kindLabel:
		return s.alter(parent) + "ADD VALUE " + pg.Literal(goal.name) + labelPosition(p, goal), nil
	case kindDomain:
		return create + " AS " + definition, nil
	case kindRange:
		return create + " AS RANGE (" + definition + ")", nil
	case kindComposite:
		return create + " AS (" + columnList(p, goal, false) + ")", nil
	case kindSequence:
		return create + " " + goal.get(attrParameters), nil
	case kindIdentity:
		if !parent.has(attrNotNull) || parent.has(attrDefault) {
			return "", errNotYet
		}
		return fmt.Sprintf("%sALTER %s ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)", s.alter(s.get(parent.parent)),
			pg.Ident(parent.name), goal.get(attrGeneration), s.sqlName(goal), goal.get(attrParameters)), nil
	case kindTable, kindForeignTable:
		return tableSQL(p, goal), nil
	case kindMatview:
		return create + " AS " + definition + " WITH NO DATA", nil
	case kindIndex:
		return indexSQL(s, goal), nil
	case kindCheck, kindForeignKey:
		return constraintSQL(p, goal)
	case kindPolicy:
		return create + " " + definition + " " + goal.text(attrBody), nil
	case kindStatistics:
		return definition, nil
	case kindEventTrigger:
		return create + " " + definition, nil
	case kindOther:
		if definition == "" {
			return "", errByHand
		}
		return definition, nil
	}
	if goal.has(attrClone) {
		return "", errNotYet
	}
	if goal.has(attrFixedBody) {
		return goal.text(attrFixedBody), nil
	}
	return bodySQL(s, goal), nil
}

// tableSQL makes a partition on its own, to be attached once it has its indexes
// and constraints: they then keep the source's names.
func tableSQL(p *Planner, goal *object) string {
	sql := "CREATE "
	if goal.has(attrUnlogged) {
		sql += "UNLOGGED "
	}
	sql += p.applied.spec(goal) + " (" + columnList(p, goal, inheritsAtBirth(p, goal)) + ")"
	if inheritsAtBirth(p, goal) {
		var parents []string
		for _, k := range goal.refs(attrInherits) {
			parents = append(parents, p.applied.sqlName(p.applied.get(k)))
		}
		sql += " INHERITS (" + strings.Join(parents, ", ") + ")"
	}
	if goal.has(attrPartitionKey) {
		sql += " PARTITION BY " + goal.get(attrPartitionKey)
	}
	return sql + " " + goal.get(attrDefinition)
}

// inheritsAtBirth reports whether a table can be created with INHERITS, which alone keeps its columns from being its own.
func inheritsAtBirth(p *Planner, goal *object) bool {
	return goal.has(attrInherits) && !slices.ContainsFunc(goal.refs(attrInherits), func(k key) bool {
		return p.applied.get(k) == nil || p.state.losesColumn(k) || slices.ContainsFunc(p.wanted.parts(k, kindColumn), func(c *object) bool {
			have := p.applied.get(c.key)
			return have == nil || have.name != c.name || have.stamp(attrType) != c.stamp(attrType)
		})
	}) && goal.get(attrInherits) == p.wanted.get(goal.key).get(attrInherits)
}

func columnList(p *Planner, table *object, onlyOwn bool) string {
	var list []string
	for _, column := range p.wanted.parts(table.key, kindColumn) {
		switch {
		case !onlyOwn:
			list = append(list, columnSQL(p, column)+p.state.bornNotNull(column))
		case column.has(attrInherited):
		case column.has(attrDefault) && len(table.refs(attrInherits)) > 1:
			// Its parents may have different defaults, which it must settle at once. The real one follows.
			list = append(list, columnSQL(p, column)+" DEFAULT NULL")
		default:
			list = append(list, columnSQL(p, column))
		}
	}
	return strings.Join(list, ", ")
}

func (s *Objects) labels(enum key) []*object {
	return slices.SortedFunc(slices.Values(s.parts(enum, kindLabel)), func(a, b *object) int { return cmp.Compare(a.order(), b.order()) })
}

func labelPosition(p *Planner, label *object) string {
	for _, other := range p.wanted.labels(label.parent) {
		if have := p.applied.get(other.key); have != nil && other.order() > label.order() {
			return " BEFORE " + pg.Literal(have.name)
		}
	}
	return ""
}

func indexSQL(s *Objects, index *object) string {
	table := s.get(index.parent)
	if index.has(attrConstraint) {
		return s.alterOnly(table) + "ADD CONSTRAINT " + pg.Ident(index.name) + " " + index.get(attrConstraintDefinition)
	}
	return "CREATE " + index.get(attrUnique) + "INDEX " + pg.Ident(index.name) + " ON ONLY " + s.sqlName(table) + " " + index.get(attrDefinition)
}

func constraintSQL(p *Planner, goal *object) (string, error) {
	table := p.applied.get(goal.parent)
	// Rows older than a check that is not valid may break it, and they may be yet to come.
	if goal.has(attrInherited) && comesFromAbove(p, goal) || goal.is(kindCheck) && !goal.has(attrValid) && !p.Settling {
		return "", errNotYet
	}
	sql := p.applied.alter(table) + "ADD CONSTRAINT " + pg.Ident(goal.name) + " " + goal.get(attrDefinition)
	if !goal.has(attrValid) {
		sql += " NOT VALID"
	}
	return sql, nil
}

// comesFromAbove reports whether an ancestor that the target's table already has is going to supply this column or check.
func comesFromAbove(p *Planner, goal *object) bool {
	return slices.ContainsFunc(p.applied.get(goal.parent).ancestors(), func(ancestor key) bool {
		original := p.wanted.named(ancestor, goal)
		return original != nil && p.applied.get(original.key) == nil
	})
}

// bodySQL creates or replaces a view, function, trigger or rule, or alters a policy.
func bodySQL(s *Objects, goal *object) string {
	body := goal.text(attrBody)
	switch goal.kind {
	case kindView:
		options := ""
		if goal.has(attrOptions) {
			options = " WITH (" + optionList(goal.get(attrOptions), true) + ")"
		}
		return "CREATE OR REPLACE " + s.spec(goal) + options + " AS " + body
	case kindPolicy:
		return "ALTER " + s.spec(goal) + " " + body
	case kindRoutine:
		return body
	}
	return "CREATE OR REPLACE " + strings.TrimPrefix(body, "CREATE ")
}
