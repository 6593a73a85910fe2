package plan

import (
	"regexp"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// Some DDL runs code before it has touched a row, with the rights of whoever sends it. Reading a constant of a
// type that holds a domain runs the domain's checks. Immutable functions are called to simplify a generated
// column, a partition key, and the indexes of the tables between which a foreign key is checked.

// Author is the role that must run such DDL, unless that is a superuser or Waybill is none.
type Author struct {
	Role   string
	Schema string // in which the DDL creates something, or ""

	References pg.Name // the table that a foreign key refers to
}

// StandIn owns what a role would that the target lacks. It has no rights of its own.
const StandIn = "pg_database_owner"

var (
	typedConstant = regexp.MustCompile(`^("(?:[^"]|"")+"|\w+)\.("(?:[^"]|"")+"|\w+)`)
	computing     = regexp.MustCompile(`(?s)^CREATE (?:UNLOGGED |FOREIGN )?TABLE .*(?:GENERATED ALWAYS AS \(|PARTITION BY)|^CREATE (?:OR REPLACE )?AGGREGATE`)
	checksKey     = regexp.MustCompile(`FOREIGN KEY|VALIDATE CONSTRAINT`)
	onTable       = regexp.MustCompile(`^(?:CREATE|ALTER) (?:UNLOGGED |FOREIGN |UNIQUE )?(?:TABLE|INDEX) `)
	word          = regexp.MustCompile(`'(?:[^']|'')*'|("(?:[^"]|"")+"|\w+)(\.?)`)
)

// runsCode reports a statement that may run users' code as it is read.
func (s *Objects) runsCode(sql string) bool {
	for _, rest := range strings.Split(sql, "'::")[1:] {
		if name := typedConstant.FindStringSubmatch(rest); name != nil && s.mayHoldDomain(pg.Name{Schema: unquote(name[1]), Name: unquote(name[2])}) {
			return true
		}
	}
	return computing.MatchString(sql) && s.namesCode(sql)
}

// SchemasNamed lists the schemas that DDL on a table names. Other DDL may hold a query, in which an alias would pass for one.
func SchemasNamed(sql string) (schemas []string) {
	if !onTable.MatchString(sql) {
		return nil
	}
	for _, found := range word.FindAllStringSubmatch(sql, -1) {
		if name := unquote(found[1]); found[2] != "" && !slices.Contains(schemas, name) {
			schemas = append(schemas, name)
		}
	}
	return schemas
}

func unquote(name string) string {
	if inner, quoted := strings.CutPrefix(name, `"`); quoted {
		return strings.ReplaceAll(strings.TrimSuffix(inner, `"`), `""`, `"`)
	}
	return name
}

// anyInSchemas tests the objects that are directly in a schema.
func (s *Objects) anyInSchemas(test func(schema, o *object) bool) bool {
	for _, schema := range s.parts(key{}, kindSchema) {
		for k := range s.within[schema.key] {
			if test(schema, s.get(k)) {
				return true
			}
		}
	}
	return false
}

// mayHoldDomain is false for an enum, and for an extension's type. A multirange is known only by its range.
func (s *Objects) mayHoldDomain(name pg.Name) bool {
	return s.anyInSchemas(func(schema, o *object) bool {
		return o.name == name.Name && schema.name == name.Schema && !o.is(kindEnum) ||
			o.is(kindRange) && strings.Contains(o.get(attrDefinition), name.Name)
	})
}

// namesCode errs on the side of yes: the text has the name of a function or a type that can reach one, or a user's operator.
// Where there is a user's cast, any type can.
func (s *Objects) namesCode(sql string) bool {
	if !strings.Contains(sql, ".") {
		return false
	}
	isCast := func(o *object) bool { return o.get(attrClass) == "cast" }
	return strings.Contains(sql, "OPERATOR(") || slices.ContainsFunc(s.parts(key{}, kindOther), isCast) || s.anyInSchemas(func(_, o *object) bool {
		return o.is(kindRoutine, kindDomain, kindComposite, kindRange) && (strings.Contains(sql, "."+o.name) || strings.Contains(sql, "."+pg.Ident(o.name)))
	})
}

// plansCode reports a foreign key between tables whose indexes or statistics objects may call users' functions.
func (s *Objects) plansCode(foreignKey *object) bool {
	tables := []key{foreignKey.parent, foreignKey.ref(attrNeeds)}
	for _, heir := range slices.Concat(s.heirs(tables[0]), s.heirs(tables[1])) {
		tables = append(tables, heir.key)
	}
	calls := func(o *object) bool { return s.namesCode(o.get(attrDefinition)) }
	return slices.ContainsFunc(tables, func(table key) bool { return slices.ContainsFunc(s.parts(table, kindIndex), calls) }) ||
		s.anyInSchemas(func(_, o *object) bool {
			return o.is(kindStatistics) && slices.Contains(tables, o.ref(attrNeeds)) && calls(o)
		})
}

// owned is o, or the object that it is part of. It is nil if neither has an owner.
func (s *Objects) owned(o *object) *object {
	for o != nil && !o.has(attrOwner) {
		o = s.get(o.parent)
	}
	return o
}

// author is nil unless one of the ways to change an object may run users' code as it is read.
func (p *Planner) author(k key, ways []Way) *Author {
	o := p.wanted.get(k)
	whole := p.wanted.owned(o)
	at := slices.IndexFunc(ways, func(way Way) bool {
		return p.wanted.runsCode(way.SQL) || o.is(kindForeignKey) && checksKey.MatchString(way.SQL) && p.wanted.plansCode(o)
	})
	if whole == nil || at < 0 {
		return nil
	}
	author := &Author{Role: whole.get(attrOwner)}
	if p.state.Selection.ignoresAspect(p.wanted, whole, attrOwner) {
		author.Role = StandIn
	}
	if !o.is(kindForeignKey) {
		author.Schema = p.wanted.name(whole).Schema
	} else if referenced := p.applied.get(o.ref(attrNeeds)); referenced != nil {
		author.References = p.applied.name(referenced)
	}
	return author
}
