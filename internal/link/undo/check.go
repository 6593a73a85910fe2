package undo

import (
	"cmp"
	"context"
	_ "embed" // the catalog queries
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
)

// Conflicts are found before anything is written, by asking what the tables would hold
// afterwards: their rows, less those that the stages take, and with those that the stages put.

var (
	//go:embed unique.sql
	uniqueSQL string
	//go:embed foreign.sql
	foreignSQL string
)

// rule finds the lines of a stage that would break a constraint.
type rule struct {
	stage             *stage
	condition, reason string
	lock              string // keeps it true until the commit
}

func (s *shard) check(ctx context.Context, u *undoing, repeated bool) error {
	for _, st := range s.ordered {
		if _, err := s.tx.Exec(ctx, "ANALYZE "+st.name+" (layout, takes, puts)"); err != nil {
			return err
		}
	}
	if err := s.readRules(ctx); err != nil {
		return err
	}
	if u.Apply {
		if err := s.silenceTriggers(ctx); err != nil {
			return err
		}
	}
	for _, st := range s.ordered {
		var err error
		if st.takes() {
			err = st.locate(ctx, u.result)
		}
		if err == nil && repeated && st.keyless { // nothing else would tell its rows from their twins
			_, err = st.reject(ctx, u.result, "true", "the transaction has been taken back already")
		}
		if err != nil {
			return err
		}
	}
	return s.enforce(ctx, u.result)
}

// locate finds and locks the rows that the undo takes, and fills in their columns that history has no values for.
func (st *stage) locate(ctx context.Context, r *Result) error {
	for n, layout := range st.layouts {
		sql := st.locateSQL(n, layout)
		added := st.list(layout, false, func(i int, c *pg.Column) string {
			return fmt.Sprintf("a%d = %s, b%[1]d = %[2]s", i, asStaged("t", c))
		})
		if added != "" {
			sql += fmt.Sprintf("; UPDATE %s s SET %s FROM ONLY %s t WHERE t.ctid = s.place AND s.layout = %d", st.name, added, st.Name.SQL(), n)
		}
		if _, err := st.shard.tx.Exec(ctx, sql); err != nil {
			return fmt.Errorf("find the rows of %s: %w", st.Name, err)
		}
		if st.keyless && added != "" {
			if _, err := st.reject(ctx, r, st.ambiguousSQL(n, layout), "several rows match it, which differ only in columns that history lacks"); err != nil {
				return err
			}
		}
	}
	if _, err := st.reject(ctx, r, "takes AND place IS NULL", changedSince); err != nil {
		return err
	}
	return st.spareUnrecordedValues(ctx, r)
}

// spareUnrecordedValues keeps a row that the undo would delete if a column that history lacks may have been
// written since: it has another value than the one that ADD COLUMN gave every row.
func (st *stage) spareUnrecordedValues(ctx context.Context, r *Result) error {
	for n, layout := range st.layouts {
		written := st.list(layout, false, func(i int, c *pg.Column) string {
			return fmt.Sprintf(`%s IS DISTINCT FROM
				(SELECT (attmissingval::text::text[])[1] FROM pg_attribute WHERE attrelid = %d AND attname = %s)`,
				asText("a"+strconv.Itoa(i)), st.OID, pg.Literal(c.Name))
		})
		if written == "" {
			continue
		}
		condition := fmt.Sprintf("NOT puts AND layout = %d AND true IN (%s)", n, written)
		if _, err := st.reject(ctx, r, condition, "the row has a value in a column that history lacks, which may have been written since"); err != nil {
			return err
		}
	}
	return nil
}

// images is the known columns, or the others, of a row t and of what a line s takes. Rows are
// compared by their text, which every type has, and which tells 1.0 from 1.00.
func (st *stage) images(layout []bool, known bool) (actual, wanted string) {
	image := func(item func(int, *pg.Column) string) string {
		return "ROW(" + st.list(layout, known, item) + `)::text COLLATE "C"`
	}
	return image(func(_ int, c *pg.Column) string { return "t." + pg.Ident(c.Name) }),
		image(func(i int, _ *pg.Column) string { return "s.a" + strconv.Itoa(i) })
}

// ambiguousSQL holds for the lines of a keyless table that could mean any of several unequal rows.
func (st *stage) ambiguousSQL(n int, layout []bool) string {
	actual, wanted := st.images(layout, true)
	unknown, _ := st.images(layout, false)
	return fmt.Sprintf("s.takes AND s.layout = %d AND %s IN (SELECT %s FROM ONLY %s t GROUP BY 1 HAVING min(%s) <> max(%[5]s))",
		n, wanted, actual, st.Name.SQL(), unknown)
}

func (st *stage) locateSQL(n int, layout []bool) string {
	actual, wanted := st.images(layout, true)
	lines := fmt.Sprintf("s.takes AND s.layout = %d", n)
	lock := st.shard.locking("UPDATE OF t")
	if st.keyless {
		return fmt.Sprintf(`WITH wanted AS (SELECT n, image, row_number() OVER (PARTITION BY image) AS nth
				FROM (SELECT s.n, %[3]s AS image FROM %[1]s s WHERE %[5]s) lines),
			held AS MATERIALIZED (SELECT t.ctid AS place, %[4]s AS image FROM ONLY %[2]s t
				WHERE %[4]s IN (SELECT image FROM wanted) AND %[6]s%[7]s),
			found AS (SELECT *, row_number() OVER (PARTITION BY image) AS nth FROM held)
			UPDATE %[1]s s SET place = found.place FROM wanted JOIN found USING (image, nth) WHERE wanted.n = s.n`,
			st.name, st.Name.SQL(), wanted, actual, lines, st.stays("t"), lock)
	}
	conditions := []string{lines, "(" + actual + " = " + wanted + ") IS TRUE"} // which keeps the planner to the key
	for i, at := range st.key {
		conditions = append(conditions, fmt.Sprintf("%s %s s.a%d", stored("t", st.columns[at]), st.Key[i].Equals, at))
	}
	return fmt.Sprintf(`WITH found AS MATERIALIZED (SELECT s.n, t.ctid AS place FROM %[1]s s, ONLY %[2]s t WHERE %[3]s%[4]s)
		UPDATE %[1]s s SET place = found.place FROM found WHERE found.n = s.n`, st.name, st.Name.SQL(), strings.Join(conditions, " AND "), lock)
}

// stays is the condition that the undo does not take a row, which may be another partition's.
func (st *stage) stays(alias string) string {
	if !st.takes() {
		return "true"
	}
	return fmt.Sprintf("NOT EXISTS (SELECT FROM %s taken WHERE taken.place = %s.ctid AND %[2]s.tableoid = %d)", st.name, alias, st.OID)
}

// enforce goes on until no rule finds anything, since a row that stays as it is can be in the way of another.
func (s *shard) enforce(ctx context.Context, r *Result) error {
	for again := true; again; {
		again = false
		for _, rule := range s.rules {
			if rule.lock != "" && s.writes {
				if _, err := s.tx.Exec(ctx, rule.lock); err != nil {
					return fmt.Errorf("lock the rows that %s refers to: %w", rule.stage.Name, err)
				}
			}
			found, err := rule.stage.reject(ctx, r, rule.condition, rule.reason)
			if err != nil {
				return err
			}
			again = again || found
		}
	}
	return nil
}

// giveUpSplitRows is for an undo that has conflicts. One shard cannot tell whether a row's other half is among them.
func (s *shard) giveUpSplitRows(ctx context.Context, r *Result) error {
	for _, st := range s.ordered {
		if _, err := st.reject(ctx, r, "split", "the row must go back to another shard, which only an undo with no conflicts does"); err != nil {
			return err
		}
	}
	return s.enforce(ctx, r)
}

func (s *shard) readRules(ctx context.Context) error {
	var names []pg.Name
	for _, st := range s.ordered {
		names = append(names, st.Name)
	}
	// A table has another OID on each shard, and may have other code.
	here, err := pg.LoadTables(ctx, s.tx, names...)
	if err != nil {
		return err
	}
	for _, st := range s.ordered {
		if here[st.Name] == nil {
			return &pg.NoTableError{Table: st.Name}
		}
		own := *st.table
		own.Table = here[st.Name]
		st.table = &own
	}
	indexes, err := fromCatalog[uniqueIndex](ctx, s, uniqueSQL)
	if err != nil {
		return err
	}
	for _, index := range indexes {
		s.addUniqueRule(index)
	}
	keys, err := fromCatalog[foreignKey](ctx, s, foreignSQL)
	for _, key := range keys {
		s.addForeignRules(key)
	}
	return err
}

// fromCatalog runs a query about the shard's staged tables.
func fromCatalog[T any](ctx context.Context, s *shard, sql string) ([]T, error) {
	var tables []change.OID
	for _, st := range s.ordered {
		tables = append(tables, st.OID)
	}
	return about[T](ctx, s, sql, tables)
}

func about[T any](ctx context.Context, s *shard, sql string, tables []change.OID) ([]T, error) {
	rows, _ := s.tx.Query(ctx, sql, tables) // CollectRows reports the error
	found, err := pgx.CollectRows(rows, pgx.RowTo[T])
	if err != nil {
		return nil, fmt.Errorf("read the tables' constraints and triggers: %w", err)
	}
	return found, nil
}

func (s *shard) stagesOf(tables ...change.OID) []*stage {
	return slices.DeleteFunc(slices.Clone(s.ordered), func(st *stage) bool { return !slices.Contains(tables, st.OID) })
}

type uniqueIndex struct {
	Table                 change.OID
	Name, Predicate       string
	Deferrable, Exclusion bool
	NullsEqual            bool `json:"nulls_equal"`
	Parts                 []struct{ Column, Expression, Equals string }
}

// addUniqueRule leaves to the write whatever it cannot foresee.
func (s *shard) addUniqueRule(index uniqueIndex) {
	st := s.stagesOf(index.Table)[0]
	if index.Deferrable && st.puts() {
		s.addDeferrableRule(st, index)
	}
	if index.Exclusion || !st.puts() {
		return
	}
	// An expression may call the owner's code, or read a column that is not staged.
	canCompute := !st.Confinement(pg.AllColumns).Needed() && len(st.columns) == len(st.Columns)
	if index.Predicate != "" && !canCompute {
		return
	}
	var values, equal, plain []string
	for i, part := range index.Parts {
		actual := "(" + part.Expression + ")"
		if at := st.comparable(part.Column); at >= 0 {
			actual = stored("t", st.columns[at])
			plain = append(plain, fmt.Sprintf("%s %s s.b%d", actual, part.Equals, at))
		} else if part.Column != "" || !canCompute {
			return
		}
		values = append(values, fmt.Sprintf("%s AS k%d", part.Expression, i))
		equal = append(equal, fmt.Sprintf("%s %s put.k%d", actual, part.Equals, i))
	}
	reason := "another row has its value in " + index.Name + " now"
	if index.Predicate == "" && len(plain) == len(index.Parts) {
		s.rules = append(s.rules, rule{stage: st, reason: reason, condition: fmt.Sprintf(
			"s.puts AND EXISTS (SELECT FROM ONLY %s t WHERE %s AND %s)", st.Name.SQL(), strings.Join(plain, " AND "), st.stays("t"))})
		return
	}
	// Expressions name the table's columns, so the stage must go by those names.
	named := st.list(nil, true, func(i int, c *pg.Column) string { return fmt.Sprintf("b%d AS %s", i, pg.Ident(c.Name)) })
	predicate := cmp.Or(index.Predicate, "true")
	s.rules = append(s.rules, rule{stage: st, reason: reason, condition: fmt.Sprintf(
		`s.n IN (SELECT put.n FROM (SELECT "waybill line" AS n, %s FROM (SELECT n AS "waybill line", %s FROM %s WHERE puts) r WHERE %s) put
		WHERE EXISTS (SELECT FROM ONLY %s t WHERE %s AND %[4]s AND %[7]s))`,
		strings.Join(values, ", "), named, st.name, predicate, st.Name.SQL(), strings.Join(equal, " AND "), st.stays("t"))})
}

// addDeferrableRule completes the rule of a constraint that a trigger keeps, and so replica mode does not:
// no other session may add a row meanwhile, and no two lines may put the same value.
func (s *shard) addDeferrableRule(st *stage, index uniqueIndex) {
	conditions := []string{"later.puts AND later.n > s.n"}
	for _, part := range index.Parts {
		at := st.comparable(part.Column)
		s.needsTriggers = s.needsTriggers || !st.alwaysKnown(at)
		conditions = append(conditions, fmt.Sprintf("later.b%d %s s.b%[1]d", at, part.Equals))
	}
	if s.needsTriggers = s.needsTriggers || index.Exclusion || index.NullsEqual; s.needsTriggers {
		return
	}
	s.rules = append(s.rules, rule{
		stage: st, reason: "another of these rows has its value in " + index.Name,
		condition: fmt.Sprintf("s.puts AND EXISTS (SELECT FROM %s later WHERE %s)", st.name, strings.Join(conditions, " AND ")),
		lock:      "LOCK ONLY " + st.Name.SQL() + " IN SHARE ROW EXCLUSIVE MODE",
	})
}

type foreignKey struct {
	Name          string
	Temporal      bool
	Equals        []string // each takes the parent's value first
	Child, Parent keyEnd
}

type keyEnd struct {
	Name, Rows string
	Leaves     []change.OID
	Columns    []struct{ Name, Base string }
}

// actual lists the key's values in a row of the table.
func (e keyEnd) actual(alias string) (values []string) {
	for _, c := range e.Columns {
		values = append(values, alias+"."+pg.Ident(c.Name)+"::"+c.Base)
	}
	return values
}

// staged lists them on one side of a stage's line, as in s.b.
func (e keyEnd) staged(st *stage, side string) (values []string) {
	for _, c := range e.Columns {
		values = append(values, side+strconv.Itoa(st.comparable(c.Name)))
	}
	return values
}

// foreseeable reports that the stages have every value of the key.
func (e keyEnd) foreseeable(stages []*stage) bool {
	for _, st := range stages {
		for _, c := range e.Columns {
			if !st.alwaysKnown(st.comparable(c.Name)) {
				return false
			}
		}
	}
	return true
}

func (k foreignKey) matches(parent, child []string) string {
	conditions := make([]string, len(parent))
	for i := range conditions {
		conditions[i] = parent[i] + " " + k.Equals[i] + " " + child[i]
	}
	return strings.Join(conditions, " AND ")
}

// afterwards lists tests, any of which says that one end of the key will have a row that matches.
func (e keyEnd) afterwards(stages []*stage, matches func(values []string) string) (actual string, staged []string) {
	conditions := []string{matches(e.actual("t"))}
	for _, st := range stages {
		conditions = append(conditions, st.stays("t"))
		if st.puts() {
			staged = append(staged, fmt.Sprintf("EXISTS (SELECT FROM %s o WHERE o.puts AND %s)", st.name, matches(e.staged(st, "o.b"))))
		}
	}
	return fmt.Sprintf("EXISTS (SELECT FROM %s t WHERE %s)", e.Rows, strings.Join(conditions, " AND ")), staged
}

func sameText(key []string) func(other []string) string {
	return func(other []string) string {
		return fmt.Sprintf("ROW(%s)::text = ROW(%s)::text", strings.Join(other, ", "), strings.Join(key, ", "))
	}
}

func none(tests []string) string {
	return strings.Join(slices.Concat([]string{"true"}, tests), " AND NOT ")
}

func (s *shard) addForeignRules(k foreignKey) {
	children, parents := s.stagesOf(k.Child.Leaves...), s.stagesOf(k.Parent.Leaves...)
	if k.Temporal || !k.Child.foreseeable(children) || !k.Parent.foreseeable(parents) {
		s.needsTriggers = true
		return
	}
	for _, st := range children {
		if !st.puts() {
			continue
		}
		old, now := k.Child.staged(st, "s.b"), k.Child.staged(st, "s.a")
		refers := fmt.Sprintf("s.puts AND num_nulls(%s) = 0 AND (NOT s.takes OR ROW(%[1]s)::text <> ROW(%s)::text)",
			strings.Join(old, ", "), strings.Join(now, ", "))
		actual, staged := k.Parent.afterwards(parents, func(parent []string) string { return k.matches(parent, old) })
		s.rules = append(s.rules, rule{
			stage: st, condition: refers + " AND " + none(append(staged, actual)),
			reason: fmt.Sprintf("the row of %s that it refers to by %s is gone", k.Parent.Name, k.Name),
			lock: fmt.Sprintf("SELECT count(*) FROM (SELECT FROM %s t WHERE EXISTS (SELECT FROM %s s WHERE %s AND %s) FOR KEY SHARE OF t) held",
				k.Parent.Rows, st.name, refers, k.matches(k.Parent.actual("t"), old)),
		})
	}
	for _, st := range parents {
		if !st.takes() {
			continue
		}
		now := k.Parent.staged(st, "s.a")
		_, replaced := k.Parent.afterwards(parents, sameText(now))
		actual, staged := k.Child.afterwards(children, func(child []string) string { return k.matches(now, child) })
		for _, referred := range append(staged, actual) {
			s.rules = append(s.rules, rule{
				stage: st, condition: "s.takes AND " + none(replaced) + " AND " + referred,
				reason: fmt.Sprintf("a row of %s refers to it now, by %s", k.Child.Name, k.Name),
			})
		}
	}
}
