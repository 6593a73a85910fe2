package plan

import (
	"cmp"
	_ "embed"
	"fmt"
	"strconv"

	"waybill/internal/pg"
)

// Family is a group of kinds that one catalog query describes.
type Family string

// The families.
const (
	Relations  Family = "relations"
	Types      Family = "types"
	Routines   Family = "routines"
	Containers Family = "containers"
	Others     Family = "others"
	Rest       Family = "rest"
	Statements Family = "statements"
)

// OthersSQL lists the objects of the family Others.
//
//go:embed others.sql
var OthersSQL string

// OtherNameSQL names one of those, given pg_identify_object's columns. Versions differ in how they word a transform, and json.
const OtherNameSQL = `type || ' ' || regexp_replace(CASE type WHEN 'transform' THEN replace(identity, ' on language ', ' language ') ELSE identity END,
	'pg_catalog[.]"?json"?(?=[^a-z_"]|$)', 'json', 'g')`

// traits is how one kind of object is named, found and ordered.
type traits struct {
	class    pg.Kind // in a finding, and in an ignore list
	rank     int     // creation order; what this gets wrong, a later pass mends
	keyword  string  // in ALTER, DROP and COMMENT
	inSchema bool    // its name is qualified by its schema
	late     bool    // the first copy creates it after the rows
	grantOn  string  // in GRANT
	family   Family  // set if the target may give a new one grants or defaults of its own

	// lookup finds it on the target, given its name and its schema's or parent's OID.
	lookup string
}

const (
	findRelation = "SELECT oid FROM pg_class WHERE relname = %s AND relnamespace = (%s) AND relkind IN "
	findType     = "SELECT oid FROM pg_type WHERE typname = %s AND typnamespace = (%s) AND typtype = "
)

var kinds = map[kind]traits{
	kindSchema: {class: pg.KindSchema, rank: 1, keyword: "SCHEMA", grantOn: "SCHEMA", family: Containers,
		lookup: "SELECT oid FROM pg_namespace WHERE nspname = %[1]s"},
	kindExtension: {class: pg.KindExtension, rank: 2, keyword: "EXTENSION",
		lookup: "SELECT oid FROM pg_extension WHERE extname = %[1]s"},
	kindCollation: {class: pg.KindCollation, rank: 3, keyword: "COLLATION", inSchema: true,
		lookup: "SELECT min(oid) FROM pg_collation WHERE collname = %s AND collnamespace = (%s)"},
	kindEnum: {class: pg.KindType, rank: 4, keyword: "TYPE", inSchema: true, grantOn: "TYPE", family: Types,
		lookup: findType + "'e'"},
	kindLabel: {class: pg.KindType, rank: 4,
		lookup: "SELECT oid FROM pg_enum WHERE enumlabel = %s AND enumtypid = (%s)"},
	kindDomain: {class: pg.KindType, rank: 5, keyword: "DOMAIN", inSchema: true, grantOn: "TYPE", family: Types,
		lookup: findType + "'d'"},
	kindRange: {class: pg.KindType, rank: 5, keyword: "TYPE", inSchema: true, grantOn: "TYPE", family: Types,
		lookup: findType + "'r'"},
	kindComposite: {class: pg.KindType, rank: 5, keyword: "TYPE", inSchema: true, grantOn: "TYPE", family: Relations,
		lookup: findRelation + "('c')"},
	kindSequence: {class: pg.KindSequence, rank: 6, keyword: "SEQUENCE", inSchema: true, grantOn: "SEQUENCE", family: Relations,
		lookup: findRelation + "('S')"},
	kindRoutine: {class: pg.KindFunction, rank: 7, keyword: "ROUTINE", inSchema: true, grantOn: "ROUTINE", family: Routines},
	kindTable: {class: pg.KindTable, rank: 8, keyword: "TABLE", inSchema: true, grantOn: "TABLE", family: Relations,
		lookup: findRelation + "('r', 'p')"},
	kindForeignTable: {class: pg.KindTable, rank: 8, keyword: "FOREIGN TABLE", inSchema: true, grantOn: "TABLE", family: Relations,
		lookup: findRelation + "('f')"},
	kindColumn: {class: pg.KindColumn, rank: 8,
		lookup: "SELECT attnum FROM pg_attribute WHERE attname = %s AND attrelid = (%s)"},
	kindIdentity: {class: pg.KindSequence, rank: 9, keyword: "SEQUENCE", inSchema: true, grantOn: "SEQUENCE", family: Relations,
		lookup: findRelation + "('S')"},
	kindView: {class: pg.KindView, rank: 10, keyword: "VIEW", inSchema: true, grantOn: "TABLE", family: Relations,
		lookup: findRelation + "('v')"},
	kindMatview: {class: pg.KindView, rank: 10, keyword: "MATERIALIZED VIEW", inSchema: true, grantOn: "TABLE", family: Relations,
		lookup: findRelation + "('m')"},
	kindIndex: {class: pg.KindIndex, rank: 11, keyword: "INDEX", inSchema: true, late: true,
		lookup: "SELECT oid FROM pg_class JOIN pg_index ON indexrelid = oid WHERE relname = %s AND indrelid = (%s) AND (indisvalid OR relkind = 'I')"},
	kindCheck: {class: pg.KindConstraint, rank: 12, keyword: "CONSTRAINT",
		lookup: "SELECT oid FROM pg_constraint WHERE conname = %s AND contype = 'c' AND greatest(conrelid, contypid) = (%s)"},
	kindForeignKey: {class: pg.KindConstraint, rank: 13, keyword: "CONSTRAINT", late: true,
		lookup: "SELECT oid FROM pg_constraint WHERE conname = %s AND contype = 'f' AND conrelid = (%s)"},
	kindTrigger: {class: pg.KindTrigger, rank: 14, keyword: "TRIGGER", late: true,
		lookup: "SELECT oid FROM pg_trigger WHERE tgname = %s AND tgrelid = (%s)"},
	kindRule: {class: pg.KindRule, rank: 14, keyword: "RULE", late: true,
		lookup: "SELECT oid FROM pg_rewrite WHERE rulename = %s AND ev_class = (%s)"},
	kindPolicy: {class: pg.KindPolicy, rank: 14, keyword: "POLICY", late: true,
		lookup: "SELECT oid FROM pg_policy WHERE polname = %s AND polrelid = (%s)"},
	kindStatistics: {class: pg.KindStatistics, rank: 14, keyword: "STATISTICS", inSchema: true, late: true,
		lookup: "SELECT oid FROM pg_statistic_ext WHERE stxname = %s AND stxnamespace = (%s)"},
	kindOther:         {class: pg.KindObject, rank: 7, family: Others},
	kindStatement:     {rank: 15, late: true},
	kindOmitted:       {rank: 15},
	kindDefaultGrants: {class: pg.KindGrant, rank: 16, late: true},
	kindEventTrigger: {class: pg.KindTrigger, rank: 17, keyword: "EVENT TRIGGER", late: true,
		lookup: "SELECT oid FROM pg_event_trigger WHERE evtname = %[1]s"},
}

// lookup is a query for o's OID on the target, or a column's number. It finds nothing if o is not there.
func (s *Objects) lookup(o *object) string {
	switch o.kind {
	case kindRoutine:
		return "SELECT to_regprocedure(" + pg.Literal(s.name(o).SQL()+s.arguments(o)) + ")::oid"
	case kindOther:
		return "SELECT id FROM (" + OthersSQL + ") o, pg_identify_object(catalog, id, 0) " +
			"WHERE " + OtherNameSQL + " = " + pg.Literal(o.name)
	case kindDefaultGrants:
		return "SELECT oid FROM pg_roles WHERE rolname = " + pg.Literal(o.get(attrRole))
	}
	scope, within := s.get(o.parent), ""
	if o.kind == kindIdentity {
		scope = s.schemaOf(o)
	}
	if scope != nil {
		within = s.lookup(scope)
	}
	return fmt.Sprintf(kinds[o.kind].lookup, pg.Literal(o.name), within)
}

// sqlName is how statements refer to an object that has a name of its own.
func (s *Objects) sqlName(o *object) string {
	switch {
	case o.kind == kindRoutine:
		return s.name(o).SQL() + s.arguments(o)
	case kinds[o.kind].inSchema:
		return s.name(o).SQL()
	}
	return pg.Ident(o.name)
}

// spec is what follows ALTER, DROP or COMMENT ON.
func (s *Objects) spec(o *object) string {
	keyword, parent := kinds[o.kind].keyword, s.get(o.parent)
	switch {
	case o.kind == kindOther:
		return otherSpec(o)
	case o.kind == kindColumn:
		return "COLUMN " + s.sqlName(parent) + "." + pg.Ident(o.name)
	case parent.is(kindDomain):
		return keyword + " " + pg.Ident(o.name) + " ON " + s.spec(parent)
	case o.is(kindCheck, kindForeignKey, kindTrigger, kindRule, kindPolicy):
		return keyword + " " + pg.Ident(o.name) + " ON " + s.sqlName(parent)
	}
	return keyword + " " + s.sqlName(o)
}

// alter starts a statement on o, and on the tables below it.
func (s *Objects) alter(o *object) string {
	if o.is(kindView, kindMatview) {
		return "ALTER TABLE " + s.sqlName(o) + " "
	}
	return "ALTER " + s.spec(o) + " "
}

// alterOnly starts a statement on o alone.
func (s *Objects) alterOnly(o *object) string {
	if o.is(kindTable, kindForeignTable) {
		return "ALTER TABLE ONLY " + s.sqlName(o) + " "
	}
	return s.alter(o)
}

// alterToDrop starts a statement that takes something from a table. Its
// partitions must lose it too, but a child by inheritance may keep it.
func (s *Objects) alterToDrop(table *object) string {
	if table.has(attrPartitionKey) {
		return s.alter(table)
	}
	return s.alterOnly(table)
}

// alterColumn starts a statement on one table's column, or on a domain.
func (s *Objects) alterColumn(o *object) string {
	if o.kind != kindColumn {
		return s.alter(o)
	}
	return s.alterOnly(s.get(o.parent)) + "ALTER " + pg.Ident(o.name) + " "
}

// carriesRows reports whether streamed rows depend on o's existence, name and type.
func (s *Objects) carriesRows(o *object) bool {
	return o.is(kindTable, kindLabel) || o.is(kindColumn) && s.get(o.parent).is(kindTable, kindComposite)
}

// position orders objects for creation: by rank, ancestors before heirs, then
// by age, with a table's columns and an enum's labels right after it.
type position struct {
	rank, depth int
	whole       key
	isPart      int
	within      float64
	key         key
}

func (s *Objects) position(o *object) position {
	p := position{rank: kinds[o.kind].rank, depth: s.depth(o, maxDepth), whole: o.key, key: o.key}
	if whole := s.get(o.parent); whole != nil && !whole.is(kindSchema) {
		p.depth = s.depth(whole, maxDepth)
		if o.is(kindColumn, kindLabel) {
			p.rank, p.whole, p.isPart, p.within = kinds[whole.kind].rank, whole.key, 1, o.order()
		}
		if whole.is(kindDomain) { // its checks cannot be validated once a table has an array or a record of it
			p.rank, p.depth = kinds[kindTable].rank, -1
		}
	}
	return p
}

func (o *object) order() float64 {
	order, _ := strconv.ParseFloat(o.get(attrOrder), 64) // 0 unless it is a label
	return order
}

func (p position) compare(q position) int {
	return cmp.Or(cmp.Compare(p.rank, q.rank), cmp.Compare(p.depth, q.depth), p.whole.compare(q.whole),
		cmp.Compare(p.isPart, q.isPart), cmp.Compare(p.within, q.within), p.key.compare(q.key))
}
