package pg

import (
	"context"
	_ "embed" // the catalog query
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
)

// Table is what reading and writing a table's rows needs to know about it.
type Table struct {
	OID         change.OID
	Name        Name
	Root        Name // the top of its partition tree, or Name
	Partitioned bool // it holds no rows itself
	Unlogged    bool
	Columns     []Column // in table order, without dropped ones

	// Key is the replica identity index, or else an immediate primary key. It
	// is empty for a keyless table.
	Key []KeyPart

	// OtherUnique is set if a unique or exclusion index besides Key's could
	// reject rows that arrive out of order.
	OtherUnique bool

	mayReachCode bool
	code         code
}

// Column is one column of a Table.
type Column struct {
	Name           string     `json:"name"`
	Type           string     `json:"type"`      // as SQL, with its modifier
	BareType       string     `json:"bare_type"` // as SQL, without the modifier, so a cast never truncates
	TypeOID        change.OID `json:"type_oid"`
	TypeMod        int32      `json:"type_mod"`
	ArrayOID       change.OID `json:"array_oid"` // 0 if the type has no array type
	NotNull        bool       `json:"not_null"`
	Generated      bool       `json:"generated"`
	Virtual        bool       `json:"virtual"`
	IdentityAlways bool       `json:"identity_always"`

	// The base type is the column's own, or the one beneath all its domains.
	BaseType string     `json:"base_type"` // as SQL, without a modifier
	BaseOID  change.OID `json:"base_oid"`
	Listable bool       `json:"listable"` // the base type has an array type, delimited by commas

	// Lax is set for a domain with a constraint that is not valid, which a stored value may break.
	Lax bool `json:"lax"`

	// Binary is set if the type's binary form means the same in every database.
	Binary bool `json:"binary"`

	// CheckedInput is set if reading even a value of the base type runs code that
	// must be confined, as for an array of a domain. Such values travel as text.
	CheckedInput bool `json:"-"`
}

// KeyPart is one column of a key, with the operator that its index answers.
type KeyPart struct {
	Column string `json:"column"`
	Equals string `json:"equals"` // such as OPERATOR(pg_catalog.=)
}

// Column returns the named column, or nil.
func (t *Table) Column(name string) *Column {
	for i := range t.Columns {
		if t.Columns[i].Name == name {
			return &t.Columns[i]
		}
	}
	return nil
}

// Stored lists the columns that a writer supplies: all but the generated ones.
func (t *Table) Stored() []string {
	names := make([]string, 0, len(t.Columns))
	for _, c := range t.Columns {
		if !c.Generated {
			names = append(names, c.Name)
		}
	}
	return names
}

// Binary reports whether every column can travel in binary.
func (t *Table) Binary() bool {
	for _, c := range t.Columns {
		if !c.Binary {
			return false
		}
	}
	return true
}

//go:embed table.sql
var tablesSQL string

// UserSchemas is a condition on pg_namespace n that leaves out the system's schemas and Waybill's.
const UserSchemas = `n.nspname !~ '^(pg_|information_schema$|waybill$)'`

// UserRelation is a condition on pg_class c that leaves out what an extension has made, and its configuration tables.
// A table that joined its extension later is the user's: another command made it a member than made its row type.
const UserRelation = `NOT EXISTS (SELECT FROM pg_depend member WHERE member.deptype = 'e' AND member.classid = 1259 AND member.objid = c.oid
	AND (c.relkind NOT IN ('r', 'p') OR c.oid = ANY ((SELECT extconfig FROM pg_extension WHERE oid = member.refobjid)::oid[])
		OR EXISTS (SELECT FROM pg_depend born WHERE born.classid = 1247 AND born.objid = c.reltype AND born.deptype = 'i'
			AND born.xmin = member.xmin AND born.cmin = member.cmin)))`

// UserTables describes every plain and partitioned table in users' schemas, by name.
func UserTables(ctx context.Context, q Querier) ([]*Table, error) {
	return QueryTables(ctx, q, `SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE c.relkind IN ('r', 'p') AND `+UserSchemas)
}

// LoadTables describes the named tables. Those that do not exist are left out.
func LoadTables(ctx context.Context, q Querier, names ...Name) (map[Name]*Table, error) {
	return loadRelations(ctx, q, "'r', 'p'", names)
}

// LoadViews is LoadTables for materialized views.
func LoadViews(ctx context.Context, q Querier, names ...Name) (map[Name]*Table, error) {
	return loadRelations(ctx, q, "'m'", names)
}

func loadRelations(ctx context.Context, q Querier, kinds string, names []Name) (map[Name]*Table, error) {
	schemas, relations := make([]string, len(names)), make([]string, len(names))
	for i, name := range names {
		schemas[i], relations[i] = name.Schema, name.Name
	}
	tables, err := QueryTables(ctx, q, `SELECT DISTINCT c.oid FROM unnest($1::name[], $2::name[]) w(schema, name)
		JOIN pg_namespace n ON n.nspname = w.schema
		JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = w.name AND c.relkind IN (`+kinds+`)`, schemas, relations)
	byName := make(map[Name]*Table, len(tables))
	for _, t := range tables {
		byName[t.Name] = t
	}
	return byName, err
}

// LoadTable describes one table. If it does not exist, the error is a *NoTableError.
func LoadTable(ctx context.Context, q Querier, name Name) (*Table, error) {
	tables, err := LoadTables(ctx, q, name)
	if err == nil && tables[name] == nil {
		err = &NoTableError{name}
	}
	return tables[name], err
}

// NoTableError reports that the catalog was read and has no such table.
type NoTableError struct{ Table Name }

func (e *NoTableError) Error() string { return fmt.Sprintf("table %s does not exist", e.Table) }

// QueryTables describes the tables whose OIDs a query lists, in a column named oid.
func QueryTables(ctx context.Context, q Querier, wanted string, names ...[]string) ([]*Table, error) {
	arguments := []any{Once}
	for _, list := range names {
		arguments = append(arguments, list)
	}
	rows, _ := q.Query(ctx, "WITH RECURSIVE wanted AS ("+wanted+"),\n"+tablesSQL, arguments...) // CollectRows reports the error
	tables, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (*Table, error) {
		var t Table
		return &t, row.Scan(&t.OID, &t.Name.Schema, &t.Name.Name, &t.Root.Schema, &t.Root.Name,
			&t.Partitioned, &t.Unlogged, &t.Columns, &t.Key, &t.OtherUnique, &t.mayReachCode)
	})
	if err != nil {
		return nil, fmt.Errorf("describe tables: %w", err)
	}
	return tables, describeCode(ctx, q, tables)
}
