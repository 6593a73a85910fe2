package reshard

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// Design is how a database can be sharded by one column.
type Design struct {
	Placement string              `json:"placement"`
	Tables    []pg.Name           `json:"tables"` // parents first
	Hash      []string            `json:"hash"`
	Keys      map[string][]string `json:"keys"`
	Reference []pg.Name           `json:"reference"`
	Changes   []Change            `json:"changes"` // in the order in which to make them
}

// Change is something that must be done before a Design can be used.
type Change struct {
	Why string `json:"why"`
	SQL string `json:"sql"`
}

// designer works out a Design from a database's catalog.
type designer struct {
	Design
	major   int
	tables  map[pg.Name]*pg.Table // the roots
	foreign []site.ForeignKey
	keyOf   map[pg.Name]string // the column that places each table
	keyType string

	onUpdate []updateTrigger
}

// updateTrigger is one of the application's that an UPDATE of a table would fire. On and Trigger are quoted.
type updateTrigger struct {
	pg.Name     // the table's root
	On, Trigger string
	Always      bool
}

const updateTriggersSQL = `
SELECT n.nspname, r.relname, t.tgrelid::regclass::text, quote_ident(t.tgname), t.tgenabled = 'A'
FROM pg_trigger t JOIN pg_class r ON r.oid = coalesce(pg_partition_root(t.tgrelid), t.tgrelid) JOIN pg_namespace n ON n.oid = r.relnamespace
WHERE NOT t.tgisinternal AND t.tgenabled IN ('O', 'A') AND t.tgtype & 16 > 0
  AND (SELECT pronamespace FROM pg_proc WHERE oid = t.tgfoid) IS DISTINCT FROM to_regnamespace('waybill')
ORDER BY 3, 4`

// Plan follows a database's foreign keys from a column, given as schema.table.column. It changes nothing.
func Plan(ctx context.Context, database pg.Endpoint, root string) (Design, error) {
	d := &designer{Design: Design{Keys: map[string][]string{}, Reference: []pg.Name{}, Changes: []Change{}}, keyOf: map[pg.Name]string{}}
	err := database.With(ctx, func(conn *pgx.Conn) error {
		if err := d.read(ctx, conn); err != nil {
			return err
		}
		if err := d.start(root); err != nil {
			return err
		}
		d.spread()
		return d.widen(ctx, conn)
	})
	return d.Design, err
}

func (d *designer) read(ctx context.Context, conn *pgx.Conn) error {
	catalog, err := schema.Describe(ctx, conn, schema.Selection{})
	if err != nil {
		return err
	}
	var roots []pg.Name
	for _, leaf := range catalog.Leaves() {
		roots = append(roots, leaf.Root)
	}
	if d.tables, err = pg.LoadTables(ctx, conn, roots...); err != nil {
		return err
	}
	d.major = pg.Major(conn.PgConn())
	rows, _ := conn.Query(ctx, updateTriggersSQL) // CollectRows reports the error
	if d.onUpdate, err = pgx.CollectRows(rows, pgx.RowToStructByPos[updateTrigger]); err != nil {
		return err
	}
	d.foreign, err = site.ReadForeignKeys(ctx, conn)
	d.foreign = slices.DeleteFunc(d.foreign, func(k site.ForeignKey) bool { return d.tables[k.Table] == nil || d.tables[k.Parent] == nil })
	return err
}

var lastIdentifier = regexp.MustCompile(`^(.+)\.("(?:[^"]|"")+"|[^."]+)$`)

// start places the root's table, or the one that its column refers to, and names the key.
func (d *designer) start(root string) error {
	parts := lastIdentifier.FindStringSubmatch(root)
	if parts == nil {
		return &pg.UserError{What: pg.Literal(root) + " is not a column's name", Next: "write it as schema.table.column"}
	}
	table, err := pg.ParseName(parts[1])
	if err != nil {
		return err
	}
	parsed, err := pg.ParseName(parts[2])
	if err != nil {
		return err
	}
	if d.tables[table] == nil {
		return &pg.UserError{What: "cannot plan from " + root, Err: &pg.NoTableError{Table: table}, Next: "correct --root"}
	}
	column := d.tables[table].Column(parsed.Name)
	if column == nil {
		return &pg.UserError{What: fmt.Sprintf("table %s has no column %s", table, pg.Ident(parsed.Name)), Next: "correct --root"}
	}
	if _, allowed := keyspace.TypeOf(column.BaseOID); !allowed || column.Generated {
		return &pg.UserError{What: root + " cannot place rows", Next: "choose a column that is not generated, of the types " + keyspace.AllowedTypes}
	}
	name := column.Name
	if at := slices.IndexFunc(d.foreign, func(k site.ForeignKey) bool {
		return k.Table == table && k.Parent != table && slices.Equal(k.Columns, []string{name})
	}); at >= 0 {
		table, name = d.foreign[at].Parent, d.foreign[at].ParentColumns[0]
	}
	d.Placement, d.keyType, d.Hash = table.Name, column.Type, []string{d.usualName(table, name)}
	d.place(table, name)
	return nil
}

// usualName is what most of the tables that refer to a column call it.
func (d *designer) usualName(table pg.Name, column string) string {
	usual, uses := column, map[string]int{}
	for _, k := range d.foreign {
		if name := k.Referring(column); k.Parent == table && k.Table != table && name != "" {
			uses[name]++
			if uses[name] > uses[usual] {
				usual = name
			}
		}
	}
	return usual
}

func (d *designer) place(table pg.Name, column string) {
	d.Tables, d.keyOf[table] = append(d.Tables, table), column
	if column != d.Hash[0] {
		d.Keys[table.String()] = []string{column}
	}
}

// spread places every table that has the key, or refers to one that is placed. The rest are reference tables.
func (d *designer) spread() {
	names := slices.SortedFunc(maps.Keys(d.tables), func(a, b pg.Name) int { return strings.Compare(a.String(), b.String()) })
	unplaced := func() []pg.Name {
		return slices.DeleteFunc(slices.Clone(names), func(table pg.Name) bool { return d.keyOf[table] != "" })
	}
	// The surest evidence goes first, and starts again after each table.
	for slices.ContainsFunc(unplaced(), d.placeByReference) || slices.ContainsFunc(unplaced(), d.placeByName) ||
		slices.ContainsFunc(unplaced(), d.placeByParent) {
		continue
	}
	d.Reference = unplaced()
}

func (d *designer) placeByReference(table pg.Name) bool {
	for _, k := range d.foreign {
		if column := k.Referring(d.keyOf[k.Parent]); k.Table == table && column != "" {
			d.place(table, column)
			return true
		}
	}
	return false
}

// placeByName does not go by a name, such as id, that the table uses for a key of its own.
func (d *designer) placeByName(table pg.Name) bool {
	t := d.tables[table]
	column := t.Column(d.Hash[0])
	ownKey := d.keyOf[d.Tables[0]] == d.Hash[0] && len(t.Key) == 1 && t.Key[0].Column == d.Hash[0]
	if column == nil || ownKey {
		return false
	}
	d.place(table, column.Name)
	return true
}

// placeByParent gives a table the key of a row that it refers to: one that it must have, if there is such.
func (d *designer) placeByParent(table pg.Name) bool {
	t := d.tables[table]
	keys := slices.DeleteFunc(slices.Clone(d.foreign), func(k site.ForeignKey) bool { return k.Table != table || d.keyOf[k.Parent] == "" })
	if len(keys) == 0 {
		return false
	}
	required := slices.IndexFunc(keys, func(k site.ForeignKey) bool { return t.Column(k.Columns[0]).NotNull })
	k, column := keys[max(required, 0)], d.Hash[0]
	if t.Column(column) != nil {
		column = d.Placement + "_" + column
	}
	d.place(table, column)
	why := fmt.Sprintf("%s lacks the key, and gets it from %s; the application must fill it from now on", table, k.Parent)
	if required < 0 {
		why += fmt.Sprintf("; a row whose %s is NULL gets none, so give it one before the last statement", k.Columns[0])
	}
	fill := fmt.Sprintf("UPDATE %s t SET %s = p.%s FROM %s p WHERE %s;", table.SQL(), pg.Ident(column), pg.Ident(d.keyOf[k.Parent]), k.Parent.SQL(), k.Joins())
	d.change(why, "ALTER TABLE %s ADD %s %s;\n%s\nALTER TABLE %[1]s ALTER %[2]s SET NOT NULL;", table.SQL(), pg.Ident(column), d.keyType, d.quietly(table, fill))
	return true
}

// quietly keeps an update from firing the table's triggers, which would take it for the application's.
func (d *designer) quietly(table pg.Name, update string) string {
	var off, on string
	for _, t := range d.onUpdate {
		if t.Name != table {
			continue
		}
		enable := "ENABLE"
		if t.Always {
			enable = "ENABLE ALWAYS"
		}
		off += fmt.Sprintf("ALTER TABLE ONLY %s DISABLE TRIGGER %s;\n", t.On, t.Trigger)
		on += fmt.Sprintf("ALTER TABLE ONLY %s %s TRIGGER %s;\n", t.On, enable, t.Trigger)
	}
	if off == "" {
		return update
	}
	return "BEGIN;\n" + off + update + "\n" + on + "COMMIT;"
}

func (d *designer) change(why, format string, arguments ...any) {
	d.Changes = append(d.Changes, Change{why, fmt.Sprintf(format, arguments...)})
}

// widen adds the key to each unique key and foreign key among the placed tables that lacks it.
func (d *designer) widen(ctx context.Context, conn *pgx.Conn) error {
	narrow := slices.DeleteFunc(slices.Clone(d.foreign), func(k site.ForeignKey) bool {
		return d.keyOf[k.Parent] == "" || k.Referring(d.keyOf[k.Parent]) == d.keyOf[k.Table]
	})
	for _, k := range narrow {
		d.change(k.String()+" could lead to another shard", "ALTER TABLE %s DROP CONSTRAINT %s;", k.On.SQL(), pg.Ident(k.Name))
	}
	for _, table := range d.Tables {
		rows, _ := conn.Query(ctx, narrowIndexesSQL, table.SQL(), d.keyOf[table]) // CollectRows reports the error
		indexes, err := pgx.CollectRows(rows, pgx.RowToStructByPos[narrowIndex])
		if err != nil {
			return fmt.Errorf("read the indexes of %s: %w", table, err)
		}
		for _, index := range indexes {
			why := fmt.Sprintf("unique key %s can only hold within one %s", index.Index, d.keyOf[table])
			if index.Views != "" {
				why += "; drop these views first, and add that column to their GROUP BY: " + index.Views
			}
			d.change(why, "%s", index.with(d.keyOf[table]))
		}
	}
	for _, k := range narrow {
		// One that names the parent's key in another column is meant to lead elsewhere, and stays dropped.
		if k.Referring(d.keyOf[k.Parent]) == "" && !slices.Contains(k.Columns, d.keyOf[k.Table]) {
			d.change(k.String()+" stays within a shard with the key", "ALTER TABLE %s ADD CONSTRAINT %s %s;", k.On.SQL(), pg.Ident(k.Name), d.widened(k))
		}
	}
	return nil
}

var (
	// foreignKeyOptions finds what follows the two lists of columns.
	foreignKeyOptions = regexp.MustCompile(`^FOREIGN KEY \((?:"[^"]*"|[^")])*\) REFERENCES (?:"[^"]*"|[^")])*\)(?: MATCH FULL)?`)
	clearsOnUpdate    = regexp.MustCompile(`ON UPDATE SET (?:NULL|DEFAULT)`)
	clearsOnDelete    = regexp.MustCompile(`ON DELETE SET (?:NULL|DEFAULT)( \(.*\))?`)
)

func (d *designer) widened(k site.ForeignKey) string {
	options := foreignKeyOptions.ReplaceAllString(k.Definition, "")
	options = clearsOnUpdate.ReplaceAllString(options, "ON UPDATE NO ACTION /* SET would clear the key too */")
	if clears := clearsOnDelete.FindStringSubmatch(options); clears != nil && clears[1] == "" {
		spared := clears[0] + " (" + pg.Idents(k.Columns) + ")"
		if d.major < 15 {
			spared = "ON DELETE NO ACTION /* before PostgreSQL 15, SET would clear the key too */"
		}
		options = strings.Replace(options, clears[0], spared, 1)
	}
	return fmt.Sprintf("FOREIGN KEY (%s, %s) REFERENCES %s (%s, %s)%s", pg.Ident(d.keyOf[k.Table]), pg.Idents(k.Columns),
		k.References.SQL(), pg.Ident(d.keyOf[k.Parent]), pg.Idents(k.ParentColumns), options)
}

// narrowIndex is a unique or exclusion index that lacks its table's key. Its names are quoted.
type narrowIndex struct {
	Table, Index, Name string
	Constraint         string // its definition, if it backs one
	Head, Definition   string // of CREATE INDEX: up to the list of columns, and the whole
	Identity           bool
	Views              string // that rely on it
}

const narrowIndexesSQL = `
SELECT c.oid::regclass::text, x.oid::regclass::text, quote_ident(x.relname), coalesce(pg_get_constraintdef(k.oid), ''),
  format('CREATE UNIQUE INDEX %I ON %s%s USING %I (', x.relname, CASE x.relkind WHEN 'I' THEN 'ONLY ' END, c.oid::regclass, m.amname),
  pg_get_indexdef(x.oid), i.indisreplident, array_to_string(ARRAY(
    SELECT w.ev_class::regclass::text FROM pg_depend d JOIN pg_rewrite w ON w.oid = d.objid AND d.classid = w.tableoid
    WHERE d.refclassid = k.tableoid AND d.refobjid = k.oid ORDER BY 1), ', ')
FROM pg_class c JOIN pg_index i ON i.indrelid = c.oid AND (i.indisunique OR i.indisexclusion)
JOIN pg_class x ON x.oid = i.indexrelid AND NOT x.relispartition JOIN pg_am m ON m.oid = x.relam
LEFT JOIN pg_constraint k ON k.conindid = x.oid AND k.conrelid = c.oid AND k.contype IN ('p', 'u', 'x')
WHERE coalesce(pg_partition_root(c.oid), c.oid) = to_regclass($1)
  AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = $2 AND attnum = ANY (i.indkey[:i.indnkeyatts - 1]))
ORDER BY 1, 2`

// with is the SQL that makes the index again, with a first column.
func (x narrowIndex) with(column string) (sql string) {
	first := pg.Ident(column)
	if strings.HasPrefix(x.Constraint, "EXCLUDE") {
		sql, first = "CREATE EXTENSION IF NOT EXISTS btree_gist;\n", first+" WITH ="
	}
	if x.Constraint == "" {
		head := strings.Replace(x.Head, " ON ONLY ", " ON ", 1)
		sql += fmt.Sprintf("DROP INDEX %s;\n%s%s, %s;", x.Index, head, first, strings.TrimPrefix(x.Definition, x.Head))
	} else {
		sql += fmt.Sprintf("ALTER TABLE %s DROP CONSTRAINT %s, ADD CONSTRAINT %[2]s %s;", x.Table, x.Name, strings.Replace(x.Constraint, "(", "("+first+", ", 1))
	}
	if x.Identity {
		sql += fmt.Sprintf("\nALTER TABLE %s REPLICA IDENTITY USING INDEX %s;", x.Table, x.Name)
	}
	return sql
}
