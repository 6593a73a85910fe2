package plan

import (
	"cmp"
	_ "embed"
	"fmt"
	"slices"

	"waybill/internal/pg"
)

func columnSQL(p *Planner, column *object) string {
	sql := pg.Ident(column.name) + " " + column.text(attrType) + column.get(attrCollation)
	switch {
	case column.has(attrVirtual) && p.Major >= 18:
		sql += " GENERATED ALWAYS AS (" + column.text(attrGenerated) + ") VIRTUAL"
	case column.has(attrGenerated):
		sql += " GENERATED ALWAYS AS (" + column.text(attrGenerated) + ") STORED"
	}
	return sql
}

func (p *Planner) addColumn(goal *object) error {
	table := p.applied.get(goal.parent)
	fill := oldRowsValue(p, goal)
	present := Way{If: p.applied.lookup(goal)}
	if _, cascaded := p.filled[goal.key]; !cascaded {
		present.Read = readOf(p.applied, table)
	}
	outcome := p.emit("create", goal.key, evaluation(p.applied, goal), present, columnWay(p, table, goal, fill))
	if outcome.Err != nil {
		return outcome.Err
	}
	p.state.record(bare(goal))
	if !outcome.Sent {
		p.takeColumn(table, goal, outcome)
		return nil
	}
	if outcome.Way.Stale {
		p.markStale(table.key)
		fill = ""
	}
	for _, heir := range p.applied.heirs(table.key) {
		if c := p.wanted.named(heir.key, goal); c != nil && (c.has(attrInherited) || table.is(kindComposite)) {
			p.filled[c.key] = fill
		}
	}
	return nil
}

func columnWay(p *Planner, table, goal *object, fill string) Way {
	if table.is(kindView, kindMatview) || comesFromAbove(p, goal) {
		return Way{Obstacle: errNotYet}
	}
	for _, earlier := range p.wanted.parts(goal.parent, kindColumn) {
		missing := earlier.key.column < goal.key.column && p.applied.get(earlier.key) == nil
		if missing && !goal.has(attrGenerated) && !earlier.has(attrGenerated) {
			return Way{Obstacle: p.blockedBy(earlier.key)} // or the columns would end up in another order
		}
	}
	if table.is(kindComposite) {
		return Way{SQL: p.applied.alter(table) + "ADD ATTRIBUTE " + columnSQL(p, goal) + p.applied.typedTablesToo(table)}
	}
	way := Way{SQL: addColumnSQL(p, table, goal, fill)}
	if table.is(kindTable) { // if the old rows cannot be given their value from here, they will be fetched
		unfilled := addColumnSQL(p, table, goal, "")
		way.On, way.Else = Rows, []Way{{SQL: unfilled, Stale: true, On: Rows, Else: onceEmptied(p.applied, table, unfilled)}}
	}
	return way
}

// oldRowsValue is the literal that rows older than a column show on the source, or "" for NULL.
// The default's text would not do: now() has moved on, and the default may have changed.
func oldRowsValue(p *Planner, column *object) string {
	if !p.wanted.get(column.parent).has(attrPartitionKey) {
		return column.get(attrMissing)
	}
	for _, c := range p.wanted.copies(column) {
		if c.has(attrMissing) {
			return c.get(attrMissing)
		}
	}
	return ""
}

func addColumnSQL(p *Planner, table, column *object, fill string) string {
	alter := p.applied.alter(table)
	sql := alter + "ADD COLUMN " + columnSQL(p, column)
	if column.has(attrGenerated) || fill == "" && !column.has(attrUses) { // a domain's own default must not fill it either
		return sql
	}
	return sql + " DEFAULT " + cmp.Or(fill, "NULL") + "; " + alter + "ALTER " + pg.Ident(column.name) + " DROP DEFAULT"
}

// takeColumn uses a column that the target has already.
func (p *Planner) takeColumn(table, goal *object, outcome Outcome) {
	if fill, cascaded := p.filled[goal.key]; cascaded {
		if fill != goal.get(attrMissing) {
			p.Stale[table.key.oid] = true
		}
		return
	}
	if found := outcome.Actual.named(relationKey(outcome.OID), goal); found != nil {
		p.state.record(adopted(goal, found, false))
		// Another source shard's default, or another moment's, has been filling this one's rows.
		if len(p.Peers) > 0 && !goal.has(attrMissing) && !found.has(attrMissing) && !found.has(attrDefault) {
			return
		}
	}
	p.Stale[table.key.oid] = true
}

// onceEmptied runs a statement that a table's rows are in the way of.
// TRUNCATE is refused for a table that foreign keys refer to.
func onceEmptied(applied *Objects, table *object, sql string) []Way {
	name := applied.sqlName(table)
	return []Way{{SQL: "TRUNCATE " + name + "; " + sql, Loses: rowsOf(applied, table), Stale: true,
		On: AnyCause, Else: []Way{{SQL: "DELETE FROM " + name + "; " + sql, Stale: true}}}}
}

// rowsOf lists the tables that hold the rows of a table, and of those below it.
func rowsOf(applied *Objects, table *object) (tables []Table) {
	for _, t := range append(applied.heirs(table.key), table) {
		if t.is(kindTable) && !t.has(attrPartitionKey) {
			tables = append(tables, Table{Loss{Table: applied.name(t)}, applied.lookup(t)})
		}
	}
	return tables
}

// valuesOf is rowsOf for what goes with a table or a column. Nothing goes with any other object.
func valuesOf(applied *Objects, o *object) (tables []Table) {
	switch {
	case o.is(kindTable):
		tables = rowsOf(applied, o)
	case o.is(kindColumn):
		tables = rowsOf(applied, applied.get(o.parent))
	}
	for i := range tables {
		if tables[i].Dropped = o.is(kindTable); o.is(kindColumn) {
			tables[i].Column = o.name
		}
	}
	return tables
}

// setType gets the structure right by the gentlest means that works. If the
// source did not simply cast, it rewrote the table, which is stale already.
func setType(p *Planner, have, goal *object) []Way {
	table := p.applied.get(have.parent)
	name, newType := pg.Ident(have.name), goal.text(attrType)+goal.get(attrCollation)
	switch {
	case table.is(kindView, kindMatview):
		return nil
	case p.applied.inherited(have):
		return refuse(errNotYet)
	case p.wanted.get(goal.ref(attrUses)) != nil && p.applied.get(goal.ref(attrUses)) == nil:
		return refuse(p.blockedBy(goal.ref(attrUses)))
	case table.is(kindComposite):
		return statement(p.applied.alter(table) + "ALTER ATTRIBUTE " + name + " TYPE " + newType + p.applied.typedTablesToo(table))
	}
	alter := p.applied.alter(table) + "ALTER " + name
	sql := alter + " TYPE " + newType
	way := Way{SQL: sql, On: Rows, Else: onceEmptied(p.applied, table, sql)}
	if table.is(kindTable) && !have.has(attrGenerated) {
		if !have.has(attrIsIdentity) {
			sql = alter + " DROP DEFAULT; " + sql
		}
		// Only the plain cast is known to give the source's values.
		using, cast := sql+" USING ", "::"+goal.text(attrType)
		cleared := Way{SQL: using + "NULL", Stale: true, On: Rows, Else: onceEmptied(p.applied, table, using+"NULL")}
		byText := Way{SQL: using + name + "::text" + cast, Stale: true, On: AnyCause, Else: []Way{cleared}}
		way = Way{SQL: using + name + cast, On: AnyCause, Else: []Way{byText}}
	}
	way.First, way.Loses = "SELECT "+pg.Literal(goal.text(attrType))+"::regtype", valuesOf(p.applied, have)
	return []Way{way}
}

func afterType(p *Planner, have, _ *object) {
	if p.applied.get(have.parent).is(kindComposite) {
		return
	}
	for _, column := range append(p.applied.copies(have), have) {
		p.state.unset(column.key, attrDefault, attrStorage, attrCompression)
	}
}

// retype plans a refused change of type again, after dropping more and more of what depends on the column.
func (p *Planner) retype(have, goal *object, refused Outcome) Outcome {
	table := p.applied.get(have.parent)
	for _, obstacles := range []string{usersOfColumnSQL, rulesOnColumnSQL} {
		if refused.Err == nil || !refused.Sent || table.is(kindComposite) {
			break
		}
		writer := fmt.Sprintf(dependentsSQL, obstacles, p.applied.lookup(table), pg.Literal(have.name))
		swept := p.emit("drop what depends on", have.key, nil, Way{Writer: writer, Cascade: cascade(p, key{})})
		if swept.Sent && swept.Err == nil {
			p.recordLosses(swept.Losses)
			refused = p.emit("set the type of", have.key, evaluation(p.applied, goal), setType(p, have, goal)...)
		}
	}
	return refused
}

// Unseen DDL may have dropped what depended on a column, changed its type, and put the rest back.
const (
	usersOfColumnSQL = "d.classid IN ('pg_rewrite'::regclass, 'pg_trigger'::regclass, 'pg_policy'::regclass, 'pg_proc'::regclass)"
	rulesOnColumnSQL = "k.contype IN ('c', 'f', 'x') OR x.relkind IN ('i', 'I')"
)

//go:embed dependents.sql
var dependentsSQL string

func setGenerated(p *Planner, have, goal *object) []Way {
	table := p.applied.get(have.parent)
	alter := p.applied.alter(table) + "ALTER " + pg.Ident(have.name)
	switch {
	case have.text(attrGenerated) == goal.text(attrGenerated):
		return nil // a change of type has stored it anew
	case p.applied.inherited(have) && p.applied.named(table.ancestors()[0], have).has(attrGenerated) && !goal.has(attrGenerated):
		return refuse(errNotYet)
	case !goal.has(attrGenerated):
		return statement(alter + " DROP EXPRESSION IF EXISTS")
	case have.has(attrGenerated) && p.Major >= 17:
		sql := alter + " SET EXPRESSION AS (" + goal.text(attrGenerated) + ")"
		return []Way{{SQL: sql, On: Rows, Else: onceEmptied(p.applied, table, sql)}}
	}
	// The only way on this server is to add the column again.
	return []Way{{SQL: dropSQL(p.applied, have) + " CASCADE", Cascade: cascade(p, have.key), Loses: rowsOf(p.applied, table), Stale: true}}
}

func setNotNull(p *Planner, have, goal *object) []Way {
	if have.is(kindDomain) {
		return statement(p.applied.alter(have) + setOrDrop(goal.has(attrNotNull)) + " NOT NULL")
	}
	table, column := p.applied.get(have.parent), pg.Ident(have.name)
	present := fmt.Sprintf("SELECT attnum FROM pg_attribute WHERE attrelid = (%s) AND attname = %s AND attnotnull",
		p.applied.lookup(table), pg.Literal(have.name))
	if !goal.has(attrNotNull) {
		return []Way{{Unless: present}, {SQL: p.applied.alterToDrop(table) + "ALTER " + column + " DROP NOT NULL"}}
	}
	alter := p.applied.alter(table)
	if slices.ContainsFunc(p.wanted.copies(goal), func(c *object) bool { return !c.has(attrNotNull) }) {
		alter = p.applied.alterOnly(table)
	}
	unnamed, name := statement(alter+"ALTER "+column+" SET NOT NULL"), goal.text(attrNotNull)
	if name == "" || p.Major < 18 {
		return append([]Way{{If: present}}, unnamed...)
	}
	// PostgreSQL 18 names these constraints, and would make an inherited one local if it were set again.
	// An inherited one may not be renamed either, and then only the name is at stake.
	rename := fmt.Sprintf(`SELECT %s || quote_ident(conname) || %s FROM pg_constraint
WHERE conrelid = (%s) AND contype = 'n' AND conkey[1] = (%s) AND conname <> %s`,
		pg.Literal(p.applied.alter(table)+"RENAME CONSTRAINT "), pg.Literal(" TO "+pg.Ident(name)),
		p.applied.lookup(table), present, pg.Literal(name))
	return []Way{{If: present, Writer: rename, On: AnyCause},
		{SQL: alter + "ADD CONSTRAINT " + pg.Ident(name) + " NOT NULL " + column, On: AnyCause &^ Rows, Else: unnamed}}
}

// afterNotNull notes that partitions lose NOT NULL with their parent.
func afterNotNull(p *Planner, have, goal *object) {
	for _, c := range p.applied.copies(have) {
		if !goal.has(attrNotNull) && p.state.goal(c.key).has(attrNotNull) {
			p.state.unset(c.key, attrNotNull)
		}
	}
}

func setOrDrop(set bool) string {
	if set {
		return "SET"
	}
	return "DROP"
}

func setStorage(p *Planner, have, goal *object) []Way {
	set := p.applied.alterColumn(have) + "SET STORAGE "
	if word, ok := map[string]string{"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}[goal.get(attrStorage)]; ok {
		return statement(set + word)
	}
	// Before 16 there is no SET STORAGE DEFAULT.
	return []Way{{SQL: set + "DEFAULT", Writer: "SELECT " + pg.Literal(set) + ` || CASE typstorage
WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END
FROM pg_type WHERE oid = ` + pg.Literal(goal.text(attrType)) + "::regtype"}}
}
