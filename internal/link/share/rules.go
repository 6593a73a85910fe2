package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/publish"
	"waybill/internal/rows"
	"waybill/internal/schema"
	"waybill/internal/site"
)

func tableOf(r *rows.Rule) pg.Name { return pg.Name{Schema: r.Schema, Name: r.Table} }

func refuseRule(r *rows.Rule, cause, next string) *pg.UserError {
	return &pg.UserError{What: "the rule for " + tableOf(r).String() + " cannot be followed", Cause: cause, Next: next}
}

// subjectSQL is a Rule's Subject, for pg_class c.
const subjectSQL = `concat_ws('/', (SELECT oid FROM pg_database WHERE datname = current_database()), c.oid, c.reltype)`

// Learn checks the rules that are new against the source's home, and returns them with what it says. It changes nothing.
func Learn(ctx context.Context, from, to site.Site, rules rows.Rules) (rows.Rules, error) {
	isNew := func(r rows.Rule) bool { return r.Active() && r.Subject == "" }
	if !slices.ContainsFunc(rules, isNew) {
		return rules, nil
	}
	learnt := slices.Clone(rules)
	err := from.Home().With(ctx, func(conn *pgx.Conn) error {
		for i := range learnt {
			if !isNew(learnt[i]) {
				continue
			}
			if err := learn(ctx, conn, &learnt[i], rules, slices.Concat(from.Placements, to.Placements)); err != nil {
				return err
			}
		}
		return nil
	})
	return learnt, err
}

func learn(ctx context.Context, conn *pgx.Conn, r *rows.Rule, all rows.Rules, placements []site.Placement) error {
	table, err := pg.LoadTable(ctx, conn, tableOf(r))
	if _, missing := errors.AsType[*pg.NoTableError](err); missing {
		return refuseRule(r, "the source has no such table", "correct its name")
	}
	if err != nil {
		return err
	}
	var inherits, extensions bool
	err = conn.QueryRow(ctx, `SELECT `+subjectSQL+`, relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE c.oid IN (inhrelid, inhparent)),
		EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (1259, c.oid, 'e'))
		FROM pg_class c WHERE oid = $1`, table.OID).Scan(&r.Subject, &inherits, &extensions)
	switch {
	case err != nil:
		return err
	case table.Root != table.Name:
		return refuseRule(r, "it is a partition", "give the rule to "+table.Root.String())
	case inherits:
		return refuseRule(r, "the table inherits or is inherited from", "leave the tables out with exclude_tables instead")
	case extensions:
		return refuseRule(r, "the table belongs to an extension, whose rows are carried whole", "remove the rule")
	}
	if err := learnColumns(ctx, conn, r, table, all); err != nil {
		return err
	}
	for _, p := range placements {
		if slices.Contains(p.Tables, table.Name) {
			if at := slices.IndexFunc(p.ColumnsOf(table.Name), func(c string) bool { return slices.Contains(r.Omit, c) }); at >= 0 {
				return refuseRule(r, "it omits a column of placement "+p.Name, "take that out of omit")
			}
		}
	}
	if r.Where == "" {
		return nil
	}
	if err := learnCondition(ctx, conn, r, table); err != nil {
		return err
	}
	obstacle, err := publish.IdentityObstacle(ctx, conn, r)
	if obstacle != "" {
		return refuseRule(r, obstacle, "add the columns of where to the table's replica identity")
	}
	return err
}

// neededSQL finds a column among $2 that rows cannot be written without, or that a carried column would give away.
const neededSQL = `
SELECT a.attname, why FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = ANY ($2), LATERAL (
  SELECT 'identifies its rows' FROM pg_index
  WHERE indrelid = c.oid AND (indisprimary OR indisreplident) AND a.attnum = ANY (indkey[:indnkeyatts - 1])
  UNION ALL SELECT 'partitions it' FROM pg_depend WHERE (classid, objid, objsubid, deptype) = (1259, c.oid, a.attnum, 'i')
  UNION ALL SELECT format('goes into the generated column %I', g.attname)
  FROM pg_attribute g JOIN pg_attrdef f ON (f.adrelid, f.adnum) = (g.attrelid, g.attnum)
  JOIN pg_depend d ON (d.classid, d.objid, d.objsubid) IN ((2604, f.oid, 0), (1259, c.oid, g.attnum))
    AND (d.refclassid, d.refobjid, d.refobjsubid) = (1259, c.oid, a.attnum)
  WHERE g.attrelid = c.oid AND g.attgenerated <> '' AND g.attname <> ALL ($2)) reason(why)
WHERE coalesce(pg_partition_root(c.oid), c.oid) = $1::oid LIMIT 1`

func learnColumns(ctx context.Context, conn *pgx.Conn, r *rows.Rule, table *pg.Table, all rows.Rules) error {
	if !r.Omits() {
		return nil
	}
	for _, name := range slices.Concat(r.Omit, r.Keep) {
		if table.Column(name) == nil {
			return refuseRule(r, "the table has no column "+pg.Ident(name), "correct its name")
		}
	}
	// A rule that follows its table to a new name has decided on no more columns than before.
	if at := slices.IndexFunc(all, func(old rows.Rule) bool { return old.Subject == r.Subject }); at >= 0 && r.Known == nil {
		r.Known = all[at].Known
	}
	if r.Known == nil {
		for _, column := range table.Columns {
			r.Known = append(r.Known, column.Name)
		}
	}
	// A later column may take the name of one that is gone, and nobody has decided on it.
	r.Known = slices.DeleteFunc(slices.Clone(r.Known), func(name string) bool { return table.Column(name) == nil })
	if !slices.ContainsFunc(table.Columns, func(c pg.Column) bool { return !c.Generated && r.Carries(c.Name) }) {
		return refuseRule(r, "it omits every column", "leave the table out with exclude_tables instead")
	}
	var column, why string
	err := conn.QueryRow(ctx, neededSQL, table.OID, r.Omit).Scan(&column, &why)
	if err == nil {
		return refuseRule(r, fmt.Sprintf("it omits %s, which %s", pg.Ident(column), why), "change omit")
	}
	if errors.Is(err, pgx.ErrNoRows) {
		return nil
	}
	return err
}

// mayQuoteSQL reports an index's predicate whose errors may show a value. A link's errors are stored on its target.
const mayQuoteSQL = `indpred::text ~ '\{(COERCEVIAIO|COERCETODOMAIN|ARRAYCOERCE|JSON|XML)' OR EXISTS (
	SELECT FROM regexp_matches(indpred::text, ':(op)?funcid (\d+)', 'g') call JOIN pg_proc p ON p.oid = call[2]::oid
	WHERE NOT p.proleakproof AND (call[1] IS NULL OR p.oid >= 16384))`

// learnCondition has the server read Where as the predicate of an index, on a temporary table that it then
// takes back. So it is one boolean expression over the row alone, which gives the same answer at any time.
func learnCondition(ctx context.Context, conn *pgx.Conn, r *rows.Rule, table *pg.Table) error {
	path, err := pg.OperatorPath(ctx, conn, r.Where)
	if err != nil {
		return err
	}
	tx, err := conn.Begin(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback(ctx) }() // the session ends if that fails
	if _, err := tx.Exec(ctx, "CREATE TEMPORARY TABLE "+pg.Ident(r.Table)+" (LIKE "+table.Name.SQL()+");"+path.SetSQL()); err != nil {
		return fmt.Errorf("read the rule for %s: %w", table.Name, err)
	}
	probe := "pg_temp." + pg.Ident(r.Table)
	_, err = conn.PgConn().ExecParams(ctx, "CREATE INDEX ON "+probe+" ((1)) WHERE ("+r.Where+"\n)", nil, nil, nil, nil).Close()
	if err != nil && !pg.Unavailable(err) {
		refusal := refuseRule(r, "", "write where as for a partial index: over the row's own columns, with immutable functions")
		refusal.Err = err
		return refusal
	}
	if err != nil {
		return err
	}
	if _, err := tx.Exec(ctx, "SET LOCAL search_path = pg_catalog, pg_temp"); err != nil {
		return err
	}
	var mayQuote bool
	err = tx.QueryRow(ctx, `SELECT pg_get_expr(indpred, indrelid), `+mayQuoteSQL+`, (
			SELECT json_agg(json_build_object('name', attname, 'collate', 'COLLATE ' || nullif(attcollation, 0)::regcollation) ORDER BY attnum)
			FROM pg_attribute WHERE attrelid = indrelid AND attnum IN (
				SELECT refobjsubid FROM pg_depend WHERE (classid, objid, refobjid) = (1259, indexrelid, indrelid)))
		FROM pg_index WHERE indrelid = $1::text::regclass AND indpred IS NOT NULL
		UNION ALL SELECT 'true', false, NULL LIMIT 1`, probe).Scan(&r.Condition, &mayQuote, &r.Reads)
	for _, operand := range r.Reads {
		if table.Column(operand.Name).Generated {
			return refuseRule(r, "where reads the generated column "+pg.Ident(operand.Name), "use the columns that it is computed from")
		}
		if mayQuote && !r.Carries(operand.Name) {
			return refuseRule(r, "an error of a cast or a function in where could quote the omitted column "+pg.Ident(operand.Name)+" to the target",
				"use only built-in operators in where, or carry the column")
		}
	}
	return err
}

// WithRules is the layout of a link that has rules, which Learn has seen. It fails if a table
// has left its rule by taking another name, since all of it would be carried from then on.
func (l Layout) WithRules(ctx context.Context, q pg.Querier, selection schema.Selection) (Layout, error) {
	l.rules, l.ruled = selection.Rules.Active(), map[change.OID]*rows.Rule{}
	for i := range l.rules {
		r := &l.rules[i]
		var oid change.OID
		var renamed *pg.Name
		err := q.QueryRow(ctx, `SELECT coalesce(to_regclass($1)::oid, 0), (SELECT to_json(c.oid::regclass::text) FROM pg_class c
			WHERE c.oid = nullif(split_part($2, '/', 2), '')::oid AND `+subjectSQL+` = $2)`, pg.Once, tableOf(r).SQL(), r.Subject).Scan(&oid, &renamed)
		switch {
		case err != nil:
			return l, fmt.Errorf("find the table of a rule: %w", err)
		case renamed != nil && l.rules.For(renamed.Schema, renamed.Name) == nil && selection.Includes(*renamed, *renamed):
			return l, refuseRule(r, "its table is now called "+renamed.String(), "give that name a rule, or exclude it, and restart Waybill")
		case oid == 0:
			return l, refuseRule(r, "shard "+l.shard+" has no such table", "correct the rule or remove it, and restart Waybill")
		}
		l.ruled[oid] = r
	}
	return l, nil
}

// HasRules reports that the link carries only part of some table.
func (l Layout) HasRules() bool { return len(l.rules) > 0 }

// Rule is a table's rule, or nil. It goes by OID first, since a table has other names at other places in the stream.
func (l Layout) Rule(leaf schema.Leaf) *rows.Rule {
	return cmp.Or(l.ruled[leaf.RootOID], l.rules.For(leaf.Root.Schema, leaf.Root.Name), l.ruled[leaf.OID])
}

// RuleKey is where Assignments has a table's rule.
func RuleKey(leaf schema.Leaf) string { return ruleKeyPrefix + leaf.Name.SQL() }

const ruleKeyPrefix = "rule of "

// AssignsRule reports whether some Assignments were made under a rule.
func AssignsRule(assigned map[string]string) bool {
	for key := range assigned {
		if strings.HasPrefix(key, ruleKeyPrefix) {
			return true
		}
	}
	return false
}

// Undecided names the source's columns that are left out only because no rule has decided on them.
func Undecided(ctx context.Context, q pg.Querier, rules rows.Rules) (lines []string, err error) {
	for _, r := range rules.Active() {
		if !r.Omits() || r.Known == nil {
			continue
		}
		var columns []string
		err := q.QueryRow(ctx, `SELECT ARRAY(SELECT attname::text FROM pg_attribute
			WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum)`, tableOf(&r).SQL()).Scan(&columns)
		if err != nil {
			return nil, fmt.Errorf("list the columns of %s: %w", tableOf(&r), err)
		}
		for _, column := range columns {
			if r.Undecided(column) {
				lines = append(lines, fmt.Sprintf("column %s of %s is newer than its rule, and is left out; list it under omit or keep",
					pg.Ident(column), tableOf(&r)))
			}
		}
	}
	return lines, nil
}
