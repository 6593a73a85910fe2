package schema

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"waybill/internal/pg"
)

type setter = func(r *run, have, goal *object) error

// toggle sets a flag of a relation.
func toggle(name, on, off string) setter {
	return func(r *run, have, goal *object) error {
		if goal.has(name) {
			return r.exec(r.applied.alterOnly(have) + on)
		}
		return r.exec(r.applied.alterOnly(have) + off)
	}
}

func columnSetting(clause, name, usual string) setter {
	return func(r *run, have, goal *object) error {
		return r.exec(r.applied.alterColumn(have) + clause + cmp.Or(goal.get(name), usual))
	}
}

// indexRole sets something that a table says about one of its indexes.
func indexRole(name, on, off string) setter {
	return func(r *run, have, goal *object) error {
		alter := r.applied.alterOnly(r.applied.get(have.parent))
		if goal.has(name) {
			return r.exec(alter + on + pg.Ident(have.name))
		}
		if off == "" {
			return nil
		}
		return r.exec(alter + off)
	}
}

func (r *run) setParameters(have, goal *object) error {
	sql := r.applied.alter(have) + goal.get("parameters")
	if err := r.exec(sql); !needsRows(err) {
		return err
	}
	return r.exec(sql + " RESTART") // its position here is outside the new bounds, and the right one follows
}

func (r *run) setGeneration(have, goal *object) error {
	column := r.applied.get(have.parent)
	return r.exec(r.applied.alter(r.applied.get(column.parent)) + "ALTER " + pg.Ident(column.name) + " SET GENERATED " + goal.get("generation"))
}

func (r *run) setRelease(have, goal *object) error {
	if r.exec(r.applied.alter(have)+"UPDATE TO "+pg.Literal(goal.get("release"))) == nil {
		return nil
	}
	return r.exec(r.applied.alter(have) + "UPDATE") // another PostgreSQL version ships other releases
}

// setConstraint follows ADD CONSTRAINT ... USING INDEX.
func (r *run) setConstraint(have, goal *object) error {
	class, timing, _ := strings.Cut(goal.get("constraint"), "/")
	name := pg.Ident(have.name)
	return r.exec(r.applied.alterOnly(r.applied.get(have.parent)) + "ADD CONSTRAINT " + name + " " + class + " USING INDEX " + name + " " + timing)
}

func (r *run) setAccessMethod(have, goal *object) error {
	return r.exec(r.applied.alterOnly(have) + "SET ACCESS METHOD " + pg.Ident(cmp.Or(goal.get("access_method"), "heap")))
}

func (r *run) setBody(have, goal *object) error {
	if have.name != goal.name || have.parent != goal.parent {
		return errNotYet // the statement would make a second one
	}
	if !goal.has("body") {
		return nil
	}
	if err := r.exec(r.applied.bodySQL(goal)); err != nil {
		return err
	}
	if have.is(kindView) {
		r.record(have.with("options", goal.get("options")))
	}
	if have.is(kindTrigger) { // replacing enables it
		for _, trigger := range append(r.applied.copies(have), have) {
			r.unset(trigger.key, "enabled")
		}
	}
	return nil
}

func (r *run) setDefault(have, goal *object) error {
	if goal.has("default") {
		return r.exec(r.applied.alterColumn(have) + "SET DEFAULT " + goal.text("default"))
	}
	return r.exec(r.applied.alterColumn(have) + "DROP DEFAULT")
}

func (r *run) setOptions(have, goal *object) error {
	alter := r.applied.alterOnly(have)
	if have.is(kindColumn) {
		alter = r.applied.alterColumn(have)
	}
	var statements []string
	if have.has("options") {
		statements = append(statements, alter+"RESET ("+optionList(have.get("options"), false)+")")
	}
	if goal.has("options") {
		statements = append(statements, alter+"SET ("+optionList(goal.get("options"), true)+")")
	}
	// A partitioned index takes its options only at creation.
	if have.is(kindIndex) && r.applied.get(have.parent).has("partition_key") {
		return nil
	}
	return r.exec(strings.Join(statements, "; "))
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

func (r *run) setValid(have, goal *object) error {
	if !goal.has("valid") || have.has("clone") {
		return nil
	}
	return r.exec(r.applied.alter(r.applied.get(have.parent)) + "VALIDATE CONSTRAINT " + pg.Ident(have.name))
}

func (r *run) setEnabled(have, goal *object) error {
	verb := map[string]string{"": "ENABLE", "D": "DISABLE", "A": "ENABLE ALWAYS", "R": "ENABLE REPLICA"}[goal.get("enabled")]
	if have.is(kindEventTrigger) {
		return r.exec(r.applied.alter(have) + verb)
	}
	return r.exec(r.applied.alterOnly(r.applied.get(have.parent)) + verb + " " + kinds[have.kind].keyword + " " + pg.Ident(have.name))
}

func (r *run) setReplicaIdentity(have, goal *object) error {
	word, ok := map[string]string{"": "DEFAULT", "f": "FULL", "n": "NOTHING"}[goal.get("replica_identity")]
	if !ok {
		return nil // the index says so itself
	}
	return r.exec(r.applied.alterOnly(have) + "REPLICA IDENTITY " + word)
}

func (r *run) setComment(have, goal *object) error {
	return r.exec("COMMENT ON " + r.applied.spec(have) + " IS " + pg.Literal(goal.get("comment")))
}

func (r *run) setConstraintComment(have, goal *object) error {
	return r.exec("COMMENT ON CONSTRAINT " + pg.Ident(have.name) + " ON " + r.applied.sqlName(r.applied.get(have.parent)) +
		" IS " + pg.Literal(goal.get("constraint_comment")))
}

var errByHand = errors.New("this kind of object is copied once and not followed; make the same change by hand")

// checkDetails succeeds once someone has made the target's object like the source's.
func (r *run) checkDetails(have, goal *object) error {
	if actual, k := r.inspect(have, r.locate(have)); actual.get(k).get("details") != goal.get("details") {
		return errByHand
	}
	return nil
}

func (r *run) setOwnedBy(have, goal *object) error {
	if !goal.has("owned_by") {
		return r.exec(r.applied.alter(have) + "OWNED BY NONE")
	}
	column := r.applied.get(goal.ref("owned_by"))
	if column == nil {
		return errNotYet
	}
	return r.exec(r.applied.alter(have) + "OWNED BY " + strings.TrimPrefix(r.applied.spec(column), "COLUMN "))
}

func (r *run) setOfType(have, goal *object) error {
	if !goal.has("of_type") {
		return r.exec(r.applied.alter(have) + "NOT OF")
	}
	composite := r.applied.get(goal.ref("of_type"))
	if composite == nil {
		return errNotYet
	}
	return r.exec(r.applied.alter(have) + "OF " + r.applied.sqlName(composite))
}

// isBelow asks the target whether one relation is attached to another: another source shard may have seen to it.
func (r *run) isBelow(o, ancestor *object) bool {
	found, _ := r.value("SELECT true FROM pg_inherits WHERE inhrelid = (" + r.applied.lookup(o) + ") AND inhparent = (" + r.applied.lookup(ancestor) + ")")
	return found != "" // only a lost session fails, and then so does the next statement
}

func (r *run) setInherits(have, goal *object) error {
	var statements []string
	for _, k := range have.refs("inherits") {
		if parent := r.applied.get(k); parent != nil && !slices.Contains(goal.refs("inherits"), k) && r.isBelow(have, parent) {
			statements = append(statements, r.applied.alter(have)+"NO INHERIT "+r.applied.sqlName(parent))
		}
	}
	for _, k := range goal.refs("inherits") {
		if parent := r.applied.get(k); parent == nil {
			return errNotYet
		} else if !r.isBelow(have, parent) {
			statements = append(statements, r.applied.alter(have)+"INHERIT "+r.applied.sqlName(parent))
		}
	}
	if len(statements) == 0 {
		return nil
	}
	return r.exec(strings.Join(statements, "; "))
}

func (r *run) setBound(have, goal *object) error {
	if !goal.has("bound") {
		parent := r.applied.get(have.ref("partition_of"))
		if parent == nil || !r.isBelow(have, parent) {
			return nil
		}
		return r.exec(r.applied.alter(parent) + "DETACH PARTITION " + r.applied.sqlName(have))
	}
	parent := r.applied.get(goal.ref("partition_of"))
	if parent == nil || have.has("bound") {
		return errNotYet
	}
	if r.isBelow(have, parent) {
		return nil
	}
	// Attached without its indexes, it would be given others, under names that the source does not have.
	for _, index := range r.wanted.parts(have.key, kindIndex) {
		if index.has("attached_to") && r.goal(index.key) != nil && r.applied.get(index.key) == nil {
			return errNotYet
		}
	}
	return r.exec(r.applied.alter(parent) + "ATTACH PARTITION " + r.applied.sqlName(have) + " " + goal.text("bound"))
}

func (r *run) setAttachedTo(have, goal *object) error {
	if !goal.has("attached_to") {
		return nil // detaching its table has done that
	}
	parent := r.applied.get(goal.ref("attached_to"))
	if parent == nil || !r.applied.get(have.parent).has("bound") {
		return errNotYet
	}
	return r.exec(r.applied.alter(parent) + "ATTACH PARTITION " + r.applied.sqlName(have))
}

func (r *run) setContents(have, goal *object) error {
	if goal.has("contents") {
		return r.exec("REFRESH " + r.applied.spec(have))
	}
	return r.exec("REFRESH " + r.applied.spec(have) + " WITH NO DATA")
}
