package plan

import (
	"cmp"
	"errors"
	"strings"

	"waybill/internal/pg"
)

// Operators, casts, text search objects, foreign servers and the like are all of
// one kind. The catalog query writes the SQL for each, so little is left to do here.

var errByHand = errors.New("this is not carried; make the same change on the target by hand")

const partPrefix = "part "

// identity is an object's name as statements take it, which for many of these includes types.
func (o *object) identity() string { return strings.TrimPrefix(o.name, o.get(attrClass)+" ") }

func otherSpec(o *object) string {
	switch class := o.get(attrClass); class {
	case "user mapping":
		return "USER MAPPING FOR " + strings.Replace(o.identity(), " on server ", " SERVER ", 1)
	case "transform":
		return "TRANSFORM " + o.identity()
	default:
		return strings.ToUpper(strings.ReplaceAll(class, "-", " ")) + " " + o.identity()
	}
}

// otherGrantSpec is what follows GRANT ... ON.
func otherGrantSpec(o *object) string {
	if o.get(attrClass) == "server" {
		return "FOREIGN " + otherSpec(o)
	}
	return otherSpec(o)
}

// renameOther moves and renames an object. Its name also changes with those of its types, and then no SQL is needed.
func renameOther(have, goal *object) Way {
	var statements []string
	if from, to := have.get(attrQualifier), goal.get(attrQualifier); from != to && from != "" {
		statements = append(statements, "ALTER "+otherSpec(have)+" SET SCHEMA "+to)
		have = have.at(have.parent, have.get(attrClass)+" "+to+strings.TrimPrefix(have.identity(), from))
	}
	if name := goal.get(attrShortName); name != have.get(attrShortName) {
		statements = append(statements, "ALTER "+otherSpec(have)+" RENAME TO "+pg.Ident(name))
	}
	if statements == nil {
		return Way{Obstacle: errNotYet}
	}
	return Way{SQL: strings.Join(statements, "; ")}
}

// partSetting is the setting of one part, such as an option of a foreign server.
func partSetting(name attribute) setting {
	return setting{name: name, set: func(_ *Planner, have, goal *object) []Way {
		clauses, _ := parseList(cmp.Or(goal.get(name), have.get(name))) // PostgreSQL wrote it
		if len(clauses) != 3 {
			return refuse(errMalformedList)
		}
		alter := "ALTER " + otherSpec(have) + " "
		add, change, remove := alter+clauses[0], alter+clauses[1], alter+clauses[2]
		if !goal.has(name) {
			return statement(remove)
		}
		if clauses[1] == "" {
			change = remove + "; " + add
		}
		return []Way{{SQL: add, On: AnyCause, Else: statement(change)}}
	}}
}
