package plan

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"waybill/internal/pg"
)

// Two versions print one definition differently, and even one version prints it differently
// after a dump and a restore. So where texts differ, the target parses both and prints them again.
// It does so only in statements that it need not plan, since planning runs functions.

// sqlToken finds quoted text and parentheses.
var (
	sqlToken       = regexp.MustCompile(`'[^']*'|"(?:[^"]|"")*"|[()]`)
	needlessQuotes = regexp.MustCompile(`^"[a-z_][a-z0-9_]*"$`)
)

// sameMeaning reports whether two texts of an attribute say the same. actual is the target's object.
func (c *comparison) sameMeaning(actual *object, name attribute, a, b string) bool {
	isSQL := []attribute{attrBody, attrFixedBody, attrDefinition, attrConstraintDefinition, attrDefault, attrGenerated, attrPartitionKey}
	switch {
	case a == "" || b == "":
		return false
	case name == attrType, actual.is(kindOther):
		return unquoted(a) == unquoted(b)
	case !slices.Contains(isSQL, name):
		return false
	case actual.is(kindView, kindMatview):
		return c.printAlike(a, b, viewProbe) == alike
	case actual.is(kindRule):
		table := c.target.get(actual.parent)
		return c.printAlike(a, b, ruleProbe(c.target.name(table))) == alike
	case actual.is(kindRoutine):
		return c.printAlike(a, b, routineProbe(c.target.name(actual))) == alike
	case actual.is(kindCollation):
		return c.printAlike(a, b, collationProbe) == alike
	case name == attrDefault || name == attrGenerated:
		a, b = "("+a+")", "("+b+")"
	}
	return c.sameExpressions(a, b, c.scope(actual))
}

// sameExpressions compares two texts that are alike outside their parentheses.
func (c *comparison) sameExpressions(a, b, scope string) bool {
	outsideA, groupsA := splitGroups(a)
	outsideB, groupsB := splitGroups(b)
	return unquoted(outsideA) == unquoted(outsideB) && slices.EqualFunc(groupsA, groupsB, func(a, b string) bool {
		if unquoted(a) == unquoted(b) {
			return true
		}
		query := func(group string) string { return "SELECT ROW((" + group + ")) IS NULL AS probe" + scope }
		verdict := c.printAlike(query(a), query(b), viewProbe)
		// What is no expression, such as an index's columns with their classes, may have some inside.
		return verdict == alike || verdict == unreadable && c.sameExpressions(a, b, scope)
	})
}

// scope is the FROM clause that an object's expressions are read under.
func (c *comparison) scope(o *object) string {
	whole := c.target.get(o.parent)
	switch {
	case o.is(kindTable):
		whole = o
	case o.is(kindStatistics, kindStatement):
		whole = c.target.get(o.ref(attrNeeds))
	}
	switch {
	case whole == nil || whole.is(kindSchema):
		return ""
	case whole.is(kindDomain):
		return " FROM (SELECT NULL::" + whole.get(attrDefinition) + " AS value) domain"
	case o.is(kindTrigger):
		return fmt.Sprintf(" FROM %s old, %[1]s new", c.target.sqlName(whole))
	}
	return " FROM " + c.target.sqlName(whole)
}

// splitGroups takes out what is between each outermost pair of parentheses.
func splitGroups(text string) (outside string, groups []string) {
	depth, from := 0, 0
	for _, at := range sqlToken.FindAllStringIndex(text, -1) {
		switch token := text[at[0]:at[1]]; {
		case token == "(" && depth == 0:
			outside, from, depth = outside+text[from:at[1]], at[1], 1
		case token == ")" && depth == 1:
			groups, from, depth = append(groups, text[from:at[0]]), at[0], 0
		case token == "(":
			depth++
		case token == ")":
			depth--
		}
	}
	return outside + text[from:], groups
}

// unquoted drops the quotes that a version puts around a name because it has made that a keyword.
func unquoted(text string) string {
	return sqlToken.ReplaceAllStringFunc(text, func(token string) string {
		if needlessQuotes.MatchString(token) {
			return strings.Trim(token, `"`)
		}
		return token
	})
}

// probe makes a temporary object from a text. It gives the statement, a query that prints the object, and its drop.
type probe func(text string) (create, printed, drop string)

func viewProbe(query string) (create, printed, drop string) {
	return "CREATE TEMP VIEW waybill_probe AS " + query, "pg_get_viewdef('pg_temp.waybill_probe'::regclass)", "DROP VIEW pg_temp.waybill_probe"
}

func collationProbe(definition string) (create, printed, drop string) {
	return "CREATE COLLATION pg_temp.waybill_probe (" + definition + ")",
		"(SELECT (to_jsonb(c) - 'oid')::text FROM pg_collation c WHERE collnamespace = pg_my_temp_schema())",
		"DROP COLLATION pg_temp.waybill_probe"
}

// identifier matches a name as PostgreSQL prints it.
const identifier = `(?:"(?:[^"]|"")*"|[^\s".]+)`

var (
	ruleTable     = regexp.MustCompile(`^(CREATE RULE ` + identifier + ` AS\s+ON \w+ TO )` + identifier + `\.` + identifier)
	routineSchema = regexp.MustCompile(`^(CREATE OR REPLACE \w+ )` + identifier + `\.`)
)

func ruleProbe(table pg.Name) probe {
	return func(rule string) (create, printed, drop string) {
		create, _, drop = viewProbe("TABLE " + table.SQL())
		return create + "; " + ruleTable.ReplaceAllString(rule, "${1}pg_temp.waybill_probe"),
			"(SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = 'pg_temp.waybill_probe'::regclass AND rulename <> '_RETURN')", drop
	}
}

func routineProbe(routine pg.Name) probe {
	return func(definition string) (create, printed, drop string) {
		return routineSchema.ReplaceAllString(definition, "${1}pg_temp."),
			"(SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = pg_my_temp_schema())",
			"DROP ROUTINE pg_temp." + pg.Ident(routine.Name)
	}
}

// likeness is what came of having the target print two texts.
type likeness int

const (
	unreadable likeness = iota
	unlike
	alike
)

func (c *comparison) printAlike(a, b string, try probe) likeness {
	if unquoted(a) == unquoted(b) {
		return alike
	}
	createA, printed, drop := try(a)
	createB, _, _ := try(b)
	answer := c.Ask(strings.Join([]string{
		createA, "SELECT set_config('waybill.probe', " + printed + ", true)", drop,
		createB, "SELECT current_setting('waybill.probe') = " + printed,
	}, "\n;"))
	switch {
	case answer == nil:
		return unreadable
	case *answer:
		return alike
	}
	return unlike
}
