package schema

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/pg"
)

func (r *run) columnSQL(column *object) string {
	sql := pg.Ident(column.name) + " " + column.text("type") + column.get("collation")
	switch {
	case column.has("virtual") && pg.Major(r.conn) >= 18:
		sql += " GENERATED ALWAYS AS (" + column.text("generated") + ") VIRTUAL"
	case column.has("generated"):
		sql += " GENERATED ALWAYS AS (" + column.text("generated") + ") STORED"
	}
	return sql
}

func (r *run) addColumn(goal *object) error {
	table := r.applied.get(goal.parent)
	if r.exists(goal) {
		r.takeColumn(table, goal)
		return nil
	}
	if table.is(kindView, kindMatview) || r.comesFromAbove(goal) {
		return errNotYet
	}
	for _, earlier := range r.wanted.parts(goal.parent, kindColumn) {
		if earlier.key.column < goal.key.column && r.applied.get(earlier.key) == nil && !goal.has("generated") && !earlier.has("generated") {
			return r.blockedBy(earlier.key) // or the columns would end up in another order
		}
	}
	var err error
	fill := r.oldRowsValue(goal)
	if table.is(kindComposite) {
		err = r.exec(r.applied.alter(table) + "ADD ATTRIBUTE " + r.columnSQL(goal) + r.applied.typedTablesToo(table))
	} else if err = r.exec(r.addColumnSQL(table, goal, fill)); needsRows(err) && table.is(kindTable) {
		// The old rows cannot be given their value from here, so they will be fetched.
		r.markStale(table.key)
		fill = ""
		if err = r.exec(r.addColumnSQL(table, goal, fill)); needsRows(err) {
			err = r.onceEmptied(table, r.addColumnSQL(table, goal, fill))
		}
	}
	if err != nil {
		return err
	}
	r.record(bare(goal))
	for _, heir := range r.applied.heirs(table.key) {
		if c := r.wanted.named(heir.key, goal); c != nil && (c.has("inherited") || table.is(kindComposite)) {
			r.filled[c.key] = fill
		}
	}
	return nil
}

// oldRowsValue is the literal that rows older than a column show on the source, or "" for NULL.
// The default's text would not do: now() has moved on, and the default may have changed.
func (r *run) oldRowsValue(column *object) string {
	if !r.wanted.get(column.parent).has("partition_key") {
		return column.get("missing")
	}
	for _, c := range r.wanted.copies(column) {
		if c.has("missing") {
			return c.get("missing")
		}
	}
	return ""
}

func (r *run) addColumnSQL(table, column *object, fill string) string {
	alter := r.applied.alter(table)
	sql := alter + "ADD COLUMN " + r.columnSQL(column)
	if column.has("generated") || fill == "" && !column.has("uses") { // a domain's own default must not fill it either
		return sql
	}
	return sql + " DEFAULT " + cmp.Or(fill, "NULL") + "; " + alter + "ALTER " + pg.Ident(column.name) + " DROP DEFAULT"
}

// takeColumn uses a column that the target has already.
func (r *run) takeColumn(table, goal *object) {
	r.record(bare(goal))
	if fill, cascaded := r.filled[goal.key]; cascaded {
		if fill != goal.get("missing") {
			r.stale[table.key.oid] = true
		}
		return
	}
	actual, whole := r.inspect(table, r.locate(table))
	if found := actual.named(whole, goal); found != nil {
		r.record(adopted(goal, found, false))
		// Another source shard's default, or another moment's, has been filling this one's rows.
		if len(r.m.peers) > 0 && !goal.has("missing") && !found.has("missing") && !found.has("default") {
			return
		}
	}
	r.stale[table.key.oid] = true
}

// onceEmptied runs a statement that a stale table's rows are in the way of.
func (r *run) onceEmptied(table *object, sql string) error {
	r.markStale(table.key)
	r.beforeLoss(table)
	clear(r.futile)
	name := r.applied.sqlName(table)
	if r.exec("TRUNCATE "+name+"; "+sql) == nil {
		return nil
	}
	return r.exec("DELETE FROM " + name + "; " + sql) // TRUNCATE is refused for a table that foreign keys refer to
}

// setType gets the structure right by the gentlest means that works. If the
// source did not simply cast, it rewrote the table, which is stale already.
func (r *run) setType(have, goal *object) error {
	table := r.applied.get(have.parent)
	name, newType := pg.Ident(have.name), goal.text("type")+goal.get("collation")
	switch {
	case table.is(kindView, kindMatview):
		return nil
	case r.applied.inherited(have):
		return errNotYet
	case r.wanted.get(goal.ref("uses")) != nil && r.applied.get(goal.ref("uses")) == nil:
		return r.blockedBy(goal.ref("uses"))
	case table.is(kindComposite):
		return r.exec(r.applied.alter(table) + "ALTER ATTRIBUTE " + name + " TYPE " + newType + r.applied.typedTablesToo(table))
	}
	if _, err := r.value("SELECT " + pg.Literal(goal.text("type")) + "::regtype"); err != nil {
		return err
	}
	alter := r.applied.alter(table) + "ALTER " + name
	statements := []string{alter + " TYPE " + newType}
	if table.is(kindTable) && !have.has("generated") {
		if !have.has("is_identity") {
			statements[0] = alter + " DROP DEFAULT; " + statements[0]
		}
		using := statements[0] + " USING "
		statements = []string{using + name + "::" + goal.text("type"), using + name + "::text::" + goal.text("type"), using + "NULL"}
	}
	r.beforeLoss(table)
	if err := r.retype(table, have, statements); err != nil {
		return err
	}
	for _, column := range append(r.applied.copies(have), have) {
		r.unset(column.key, "default", "storage", "compression")
	}
	return nil
}

// retype tries statements in turn. Only the first is known to give the source's values.
func (r *run) retype(table, column *object, statements []string) (err error) {
	for _, obstacles := range []string{"", usersOfColumnSQL, rulesOnColumnSQL} {
		if obstacles != "" {
			sql, _ := r.value(fmt.Sprintf(dependentsSQL, obstacles, r.applied.lookup(table), pg.Literal(column.name))) // only a lost session fails
			if sql == "" || r.sweep(sql, &object{}) != nil {
				continue
			}
			clear(r.futile)
		}
		for i, sql := range statements {
			if err = r.exec(sql); err == nil {
				if i > 0 {
					r.markStale(table.key)
				}
				return nil
			}
		}
		if needsRows(err) {
			if err = r.onceEmptied(table, statements[len(statements)-1]); err == nil {
				return nil
			}
		}
	}
	return err
}

// Unseen DDL may have dropped what depended on a column, changed its type, and put the rest back.
const (
	usersOfColumnSQL = "d.classid IN ('pg_rewrite'::regclass, 'pg_trigger'::regclass, 'pg_policy'::regclass, 'pg_proc'::regclass)"
	rulesOnColumnSQL = "k.contype IN ('c', 'f', 'x') OR x.relkind IN ('i', 'I')"
)

var dependentsSQL = loadSQL("dependents")

func (r *run) setGenerated(have, goal *object) error {
	table := r.applied.get(have.parent)
	alter := r.applied.alter(table) + "ALTER " + pg.Ident(have.name)
	switch {
	case have.text("generated") == goal.text("generated"):
		return nil // a change of type has stored it anew
	case r.applied.inherited(have) && r.applied.named(table.ancestors()[0], have).has("generated") && !goal.has("generated"):
		return errNotYet
	case !goal.has("generated"):
		return r.exec(alter + " DROP EXPRESSION IF EXISTS")
	case have.has("generated") && pg.Major(r.conn) >= 17:
		sql := alter + " SET EXPRESSION AS (" + goal.text("generated") + ")"
		if err := r.exec(sql); !needsRows(err) {
			return err
		}
		return r.onceEmptied(table, sql)
	}
	// The only way on this server is to add the column again.
	r.markStale(table.key)
	r.beforeLoss(table)
	return r.sweep(r.applied.dropSQL(have)+" CASCADE", have)
}

func (r *run) setNotNull(have, goal *object) error {
	if have.is(kindDomain) {
		return r.exec(r.applied.alter(have) + setOrDrop(goal.has("not_null")) + " NOT NULL")
	}
	table, column := r.applied.get(have.parent), pg.Ident(have.name)
	// PostgreSQL 18 names these constraints, and would make an inherited one local if it were set again.
	present, err := r.value(fmt.Sprintf(`SELECT 'as ' || coalesce((SELECT conname FROM pg_constraint
		WHERE conrelid = attrelid AND contype = 'n' AND conkey[1] = attnum), '')
		FROM pg_attribute WHERE attrelid = (%s) AND attname = %s AND attnotnull`, r.applied.lookup(table), pg.Literal(have.name)))
	presentName, wantedName := strings.TrimPrefix(present, "as "), goal.text("not_null")
	switch {
	case err != nil || present == "" && !goal.has("not_null"):
		return err
	case !goal.has("not_null"):
		err = r.exec(r.applied.alterToDrop(table) + "ALTER " + column + " DROP NOT NULL")
		for _, c := range r.applied.copies(have) {
			if r.goal(c.key).has("not_null") {
				r.unset(c.key, "not_null")
			}
		}
		return err
	case present != "":
		if presentName != "" && wantedName != "" && presentName != wantedName {
			// Only the name is at stake, and an inherited constraint may not be renamed.
			_ = r.exec(r.applied.alter(table) + "RENAME CONSTRAINT " + pg.Ident(presentName) + " TO " + pg.Ident(wantedName))
		}
		return r.fatal
	}
	alter := r.applied.alter(table)
	if slices.ContainsFunc(r.wanted.copies(goal), func(c *object) bool { return !c.has("not_null") }) {
		alter = r.applied.alterOnly(table)
	}
	if wantedName != "" && pg.Major(r.conn) >= 18 {
		if err := r.exec(alter + "ADD CONSTRAINT " + pg.Ident(wantedName) + " NOT NULL " + column); err == nil || needsRows(err) {
			return err
		}
	}
	return r.exec(alter + "ALTER " + column + " SET NOT NULL")
}

func setOrDrop(set bool) string {
	if set {
		return "SET"
	}
	return "DROP"
}

func (r *run) setStorage(have, goal *object) error {
	storage := goal.get("storage")
	if storage == "" { // before 16 there is no SET STORAGE DEFAULT
		var err error
		if storage, err = r.value("SELECT typstorage FROM pg_type WHERE oid = " + pg.Literal(goal.text("type")) + "::regtype"); err != nil {
			return err
		}
	}
	words := map[string]string{"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}
	return r.exec(r.applied.alterColumn(have) + "SET STORAGE " + words[storage])
}
