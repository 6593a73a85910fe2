package schema

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/change"
	"waybill/internal/pg"
)

func (r *run) create(k key) {
	goal := r.goal(k)
	if goal == nil || r.applied.get(k) != nil {
		return
	}
	if goal.parent != (key{}) && r.applied.get(goal.parent) == nil && !r.wanted.get(goal.parent).is(kindSchema) {
		return // its parent's problem stands for it
	}
	err := r.ready(goal)
	if err == nil {
		err = r.tryCreate(goal)
	}
	r.report(k, "create", r.wanted.carriesRows(goal), err)
}

func (r *run) tryCreate(goal *object) error {
	switch {
	case goal.is(kindColumn):
		return r.confined(goal, func() error { return r.addColumn(goal) })
	case goal.is(kindForeignKey) && goal.has("clone"): // the target makes its own, perhaps under another name
		r.record(goal)
		return nil
	case goal.is(kindDefaultGrants):
		r.record(bare(goal).withUsualGrants())
		return nil
	}
	if oid := r.locate(goal); oid != "" {
		return r.take(goal, oid)
	}
	var twins []twin
	if goal.restricts() {
		twins = r.futureTwins(goal)
		if err := await(twins, func(t twin) bool { return t.want != nil }); err != nil {
			return err
		}
	}
	sql, err := r.createSQL(goal)
	if err == nil {
		err = r.confined(goal, func() error { return r.exec(sql) })
	}
	if err != nil {
		return err
	}
	r.effects.EndBatch = r.effects.EndBatch || goal.is(kindLabel)
	for _, t := range twins {
		t.record(bare(t.want))
		t.setProblem(t.want.key, problem{})
	}
	if r.record(bare(goal)); kinds[goal.kind].family != "" {
		r.readBack(goal, r.locate(goal), true)
	}
	return nil
}

// take uses an object that the target has already: a cascade or another source shard made it, or a user did.
func (r *run) take(goal *object, oid string) error {
	if goal.is(kindTable) && !slices.ContainsFunc(r.twins(goal), func(t twin) bool { return t.have != nil }) {
		row, err := r.value("SELECT true FROM ONLY " + r.applied.sqlName(goal) + " LIMIT 1")
		if err != nil {
			return err
		}
		if row != "" {
			return errors.New("the target has a table of that name, with rows that Waybill did not put there")
		}
	}
	// A constraint that came from its ancestor's is only as valid as that.
	if r.record(bare(goal).with("valid", "")); kinds[goal.kind].family != "" {
		r.readBack(goal, oid, false)
	}
	return nil
}

// inspect describes one of the target's objects and its parts, and returns its key there.
func (r *run) inspect(o *object, oidText string) (*objects, key) {
	actual := newObjects()
	oid, err := parseOID(oidText)
	if err == nil && r.fatal == nil {
		r.abort(kinds[o.kind].family.describe(r.ctx, r.m.conn, []change.OID{oid}, actual))
	}
	return actual, key{catalog: o.key.catalog, oid: oid}
}

// readBack records an object and its columns or labels as the target really has them.
func (r *run) readBack(goal *object, oid string, fresh bool) {
	actual, whole := r.inspect(goal, oid)
	if actual.get(whole) == nil {
		return // on the target it belongs to an extension
	}
	r.record(adopted(goal, actual.get(whole), fresh))
	for _, part := range r.wanted.sorted(r.wanted.within[goal.key]) {
		if !part.is(kindColumn, kindLabel) {
			continue
		}
		if found := actual.named(whole, part); found != nil {
			r.record(adopted(part, found, fresh))
		}
	}
}

func (r *run) createSQL(goal *object) (string, error) {
	s, parent, definition := r.applied, r.applied.get(goal.parent), goal.get("definition")
	create := "CREATE " + s.spec(goal)
	switch goal.kind {
	case kindSchema:
		return create, nil
	case kindExtension:
		return create + " SCHEMA " + pg.Ident(cmp.Or(s.name(goal).Schema, goal.get("schema"))), nil
	case kindCollation:
		return create + " (" + definition + ")", nil
	case kindEnum:
		var labels []string
		for _, label := range r.wanted.labels(goal.key) {
			labels = append(labels, pg.Literal(label.name))
		}
		return create + " AS ENUM (" + strings.Join(labels, ", ") + ")", nil
	case kindLabel:
		return s.alter(parent) + "ADD VALUE " + pg.Literal(goal.name) + r.labelPosition(goal), nil
	case kindDomain:
		return create + " AS " + definition, nil
	case kindRange:
		return create + " AS RANGE (" + definition + ")", nil
	case kindComposite:
		return create + " AS (" + r.columnList(goal, false) + ")", nil
	case kindSequence:
		return create + " " + goal.get("parameters"), nil
	case kindIdentity:
		if !parent.has("not_null") || parent.has("default") {
			return "", errNotYet
		}
		return fmt.Sprintf("%sALTER %s ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)", s.alter(s.get(parent.parent)),
			pg.Ident(parent.name), goal.get("generation"), s.sqlName(goal), goal.get("parameters")), nil
	case kindTable, kindForeignTable:
		return r.tableSQL(goal), nil
	case kindMatview:
		return create + " AS " + definition + " WITH NO DATA", nil
	case kindIndex:
		return s.indexSQL(goal), nil
	case kindCheck, kindForeignKey:
		return r.constraintSQL(goal)
	case kindPolicy:
		return create + " " + definition + " " + goal.text("body"), nil
	case kindStatistics:
		return definition, nil
	case kindEventTrigger:
		return create + " " + definition, nil
	case kindOther:
		return "", errByHand
	}
	if goal.has("clone") {
		return "", errNotYet
	}
	if goal.has("fixed_body") {
		return goal.text("fixed_body"), nil
	}
	return s.bodySQL(goal), nil
}

// tableSQL makes a partition on its own, to be attached once it has its indexes
// and constraints: they then keep the source's names.
func (r *run) tableSQL(goal *object) string {
	sql := "CREATE "
	if goal.has("unlogged") {
		sql += "UNLOGGED "
	}
	sql += r.applied.spec(goal) + " (" + r.columnList(goal, r.inheritsAtBirth(goal)) + ")"
	if r.inheritsAtBirth(goal) {
		var parents []string
		for _, k := range goal.refs("inherits") {
			parents = append(parents, r.applied.sqlName(r.applied.get(k)))
		}
		sql += " INHERITS (" + strings.Join(parents, ", ") + ")"
	}
	if goal.has("partition_key") {
		sql += " PARTITION BY " + goal.get("partition_key")
	}
	return sql + " " + goal.get("definition")
}

// inheritsAtBirth reports whether a table can be created with INHERITS, which alone keeps its columns from being its own.
func (r *run) inheritsAtBirth(goal *object) bool {
	return goal.has("inherits") && !slices.ContainsFunc(goal.refs("inherits"), func(k key) bool {
		return r.applied.get(k) == nil || r.losesColumn(k) || slices.ContainsFunc(r.wanted.parts(k, kindColumn), func(c *object) bool {
			have := r.applied.get(c.key)
			return have == nil || have.name != c.name || have.stamp("type") != c.stamp("type")
		})
	}) && goal.get("inherits") == r.wanted.get(goal.key).get("inherits")
}

func (r *run) columnList(table *object, onlyOwn bool) string {
	var list []string
	for _, column := range r.wanted.parts(table.key, kindColumn) {
		if !onlyOwn || !column.has("inherited") {
			list = append(list, r.columnSQL(column))
		}
	}
	return strings.Join(list, ", ")
}

func (s *objects) labels(enum key) []*object {
	return slices.SortedFunc(slices.Values(s.parts(enum, kindLabel)), func(a, b *object) int { return cmp.Compare(a.order(), b.order()) })
}

func (r *run) labelPosition(label *object) string {
	for _, other := range r.wanted.labels(label.parent) {
		if have := r.applied.get(other.key); have != nil && other.order() > label.order() {
			return " BEFORE " + pg.Literal(have.name)
		}
	}
	return ""
}

func (s *objects) indexSQL(index *object) string {
	table := s.get(index.parent)
	if index.has("constraint") {
		return s.alterOnly(table) + "ADD CONSTRAINT " + pg.Ident(index.name) + " " + index.get("constraint_definition")
	}
	return "CREATE " + index.get("unique") + "INDEX " + pg.Ident(index.name) + " ON ONLY " + s.sqlName(table) + " " + index.get("definition")
}

func (r *run) constraintSQL(goal *object) (string, error) {
	table := r.applied.get(goal.parent)
	// Rows older than a check that is not valid may break it, and they may be yet to come.
	if goal.has("inherited") && r.comesFromAbove(goal) || goal.is(kindCheck) && !goal.has("valid") && !r.settling {
		return "", errNotYet
	}
	sql := r.applied.alter(table) + "ADD CONSTRAINT " + pg.Ident(goal.name) + " " + goal.get("definition")
	if !goal.has("valid") {
		sql += " NOT VALID"
	}
	return sql, nil
}

// comesFromAbove reports whether an ancestor that the target's table already has is going to supply this column or check.
func (r *run) comesFromAbove(goal *object) bool {
	return slices.ContainsFunc(r.applied.get(goal.parent).ancestors(), func(ancestor key) bool {
		original := r.wanted.named(ancestor, goal)
		return original != nil && r.applied.get(original.key) == nil
	})
}

// bodySQL creates or replaces a view, function, trigger or rule, or alters a policy.
func (s *objects) bodySQL(goal *object) string {
	body := goal.text("body")
	switch goal.kind {
	case kindView:
		options := ""
		if goal.has("options") {
			options = " WITH (" + optionList(goal.get("options"), true) + ")"
		}
		return "CREATE OR REPLACE " + s.spec(goal) + options + " AS " + body
	case kindPolicy:
		return "ALTER " + s.spec(goal) + " " + body
	case kindRoutine:
		return body
	}
	return "CREATE OR REPLACE " + strings.TrimPrefix(body, "CREATE ")
}
