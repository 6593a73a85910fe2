package reconcile

import (
	"context"
	_ "embed" // the catalog query
	"fmt"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/progress"
)

//go:embed survey.sql
var surveySQL string

// useIndexes lifts heapOnly for the rest of a unit.
const useIndexes = "SET LOCAL enable_indexscan = on; SET LOCAL enable_indexonlyscan = on; SET LOCAL enable_sort = on"

// table is one side's table, as its snapshot knows it.
type table struct {
	*pg.Table
	storage
	materialized bool
}

type storage struct {
	filenode   change.OID
	pages      int64 // of the heap
	totalPages int64 // with TOAST
	rows       int64 // an estimate
	attnums    []int16
}

// describedBy reports whether fields, which are tableoid and then every column, are this table's.
func (t *table) describedBy(fields []pgconn.FieldDescription) bool {
	if len(fields) != len(t.Columns)+1 || fields[0].TableOID != t.OID {
		return false
	}
	for i, c := range t.Columns {
		// A domain is described as its base type, so only built-in types can be compared.
		field := fields[i+1]
		if int16(field.TableAttributeNumber) != t.attnums[i] || c.TypeOID < firstAssignedOID && field.DataTypeOID != c.TypeOID {
			return false
		}
	}
	return true
}

// survey describes the scopes' tables. Those that do not exist are left out.
func (s *session) survey(ctx context.Context, scopes []Scope) (map[pg.Name]*table, error) {
	var tables map[pg.Name]*table
	err := s.begin(ctx, "measure tables", func(opening string) error {
		return pg.Together(ctx, s.conn, pg.Do(ctx, opening+useIndexes), func(q pg.Querier) (err error) {
			tables, err = loadTables(ctx, q, scopes)
			return err
		})
	})
	if err != nil {
		return nil, fmt.Errorf("survey %s: %w", s.shard, err)
	}
	return tables, s.end(ctx)
}

func loadTables(ctx context.Context, q pg.Querier, scopes []Scope) (map[pg.Name]*table, error) {
	names := make([]pg.Name, len(scopes))
	for i, scope := range scopes {
		names[i] = scope.Table
	}
	load, materialized := pg.LoadTables, len(scopes) > 0 && scopes[0].materialized
	if materialized {
		load = pg.LoadViews
	}
	described, err := load(ctx, q, names...)
	if err != nil {
		return nil, err
	}
	if err := pg.RequireSafeReads(ctx, q, slices.Collect(maps.Values(described))...); err != nil {
		return nil, err
	}
	byOID := make(map[change.OID]*pg.Table, len(described))
	oids := make([]change.OID, 0, len(described))
	for _, t := range described {
		byOID[t.OID], oids = t, append(oids, t.OID)
	}
	tables := make(map[pg.Name]*table, len(described))
	var oid change.OID
	var found storage
	rows, _ := q.Query(ctx, surveySQL, pg.Once, oids) // ForEachRow reports the error
	_, err = pgx.ForEachRow(rows, []any{&oid, &found.filenode, &found.pages, &found.totalPages, &found.rows, &found.attnums}, func() error {
		t := &table{byOID[oid], found, materialized}
		if tables[t.Name] = t; len(t.attnums) != len(t.Columns) {
			return fmt.Errorf("table %s: %w", t.Name, ErrRewritten)
		}
		return nil
	})
	return tables, err
}

// pair is a scope with its table on each side.
type pair struct {
	Scope
	source, target *table // nil where it does not exist

	// columns are those that both sides have, by name. One whose types differ
	// has TypeOID 0, and so is compared as text.
	columns []pg.Column
	key     []pg.Column // among columns; none if neither side has a key there
	equals  []string    // the key's operators

	throttled bool // its rows are written at a limited rate

	progress progress.Task // nil if nothing shows the work on it
	counted  int64         // the rows that progress has heard of
}

func newPair(scope Scope, source, target *table) *pair {
	p := &pair{Scope: scope, source: source, target: target}
	if source == nil || target == nil {
		return p
	}
	for _, c := range p.sent() {
		if other := target.Column(c.Name); other != nil {
			if other.Type != c.Type {
				c.TypeOID = 0
			}
			c.CheckedInput = c.CheckedInput || other.CheckedInput
			p.columns = append(p.columns, c)
		}
	}
	sortByName(p.columns)
	if !p.useKey(target.Key) {
		p.useKey(source.Key)
	}
	return p
}

// sends reports whether the source has a column, and offers it.
func (p *pair) sends(column string) bool {
	return p.source.Column(column) != nil && p.Rule.Carries(column)
}

func (p *pair) sent() []pg.Column {
	return slices.DeleteFunc(slices.Clone(p.source.Columns), func(c pg.Column) bool { return !p.Rule.Carries(c.Name) })
}

func (p *pair) useKey(parts []pg.KeyPart) bool {
	var key []pg.Column
	var equals []string
	for _, part := range parts {
		at := slices.IndexFunc(p.columns, func(c pg.Column) bool { return c.Name == part.Column })
		if at < 0 {
			return false
		}
		key, equals = append(key, p.columns[at]), append(equals, part.Equals)
	}
	p.key, p.equals = key, equals
	return len(key) > 0
}

// keyHash places a row among the others. A keyless row is its own key.
func (p *pair) keyHash(s *session) string {
	if len(p.key) == 0 {
		return s.row(p.columns)
	}
	return s.key(p.key)
}

func (p *pair) totalPages() int64 { return max(p.source.totalPages, p.target.totalPages) }

// small tables are not worth narrowing down.
func (p *pair) small() bool { return p.totalPages() <= smallPages }

// batched tables cost more in round trips than in reading.
func (p *pair) batched() bool { return p.small() || p.totalPages() <= batchedPages && !p.throttled }

// written lists the target's columns that a writer supplies. Columns that only
// the target has keep their values, or take their defaults.
func (p *pair) written() []pg.Column {
	var columns []pg.Column
	for _, c := range p.target.Columns {
		if !c.Generated && p.sends(c.Name) {
			columns = append(columns, c)
		}
	}
	return columns
}

// binary reports whether rows can travel in their binary form.
func (p *pair) binary() bool {
	return p.source.Binary() && p.target.Binary() && !slices.ContainsFunc(p.columns, func(c pg.Column) bool { return c.TypeOID == 0 })
}

// confinement is how the target's table is written.
func (p *pair) confinement() pg.Confinement { return p.target.Confinement(len(p.written())) }

// writable says why the target's table cannot take the source's rows, if it cannot.
func (p *pair) writable(j Job) error {
	refuse := func(cause string) *pg.UserError {
		return &pg.UserError{
			What:  fmt.Sprintf("cannot write table %s on %s", p.Table, j.Target.Endpoint.Name),
			Cause: cause,
			Next:  "define it there as it is on " + j.Source.Endpoint.Name + ", and try again",
		}
	}
	switch {
	case p.source == nil:
		return fmt.Errorf("table %s is not on %s: %w", p.Table, j.Source.Endpoint.Name, ErrRewritten)
	case p.target == nil:
		return refuse("it does not exist")
	case p.source.Partitioned != p.target.Partitioned:
		return refuse("it is partitioned on one side only")
	}
	for _, c := range p.sent() {
		if p.target.Column(c.Name) != nil {
			continue
		}
		refusal := refuse("it has no column " + pg.Ident(c.Name))
		if p.Rule.Omits() { // to define it there could let an omitted column through
			refusal.Next = "if a column that the rule left out has taken that name, list it under omit or keep"
		}
		return refusal
	}
	return nil
}

// schemaDifferences lists how the two tables' columns differ, and reports
// whether their rows can be compared all the same.
func (p *pair) schemaDifferences(j Job) (differences []pg.Finding, comparable bool) {
	source := j.Source.Endpoint.Name
	add := func(kind pg.Kind, format string, arguments ...any) {
		differences = append(differences, pg.Finding{
			Kind: kind, Name: p.Table.String(), Shard: j.Target.Endpoint.Name, Detail: fmt.Sprintf(format, arguments...),
		})
	}
	switch {
	case p.target == nil:
		add(pg.KindTable, "is missing")
	case p.source == nil:
		add(pg.KindTable, "is extra: %s has no such table", source)
	case p.source.Partitioned != p.target.Partitioned:
		add(pg.KindTable, "is partitioned on one side only")
	}
	if differences != nil {
		return differences, false
	}
	for _, c := range p.sent() {
		if other := p.target.Column(c.Name); other == nil {
			add(pg.KindColumn, "column %s is missing", pg.Ident(c.Name))
		} else if other.Type != c.Type {
			add(pg.KindColumn, "column %s is %s, but %s on %s", pg.Ident(c.Name), other.Type, c.Type, source)
		}
	}
	for _, c := range p.target.Columns {
		if !p.sends(c.Name) {
			add(pg.KindColumn, "column %s is extra: %s has no such column", pg.Ident(c.Name), source)
		}
	}
	return differences, true
}

func columnNames(columns []pg.Column) []string {
	names := make([]string, len(columns))
	for i, c := range columns {
		names[i] = c.Name
	}
	return names
}
