package reconcile

import (
	"cmp"
	"context"
	_ "embed" // the catalog query
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/progress"
)

//go:embed index.sql
var indexSQL string

const (
	dataCorrupted  = "XX001"
	indexCorrupted = "XX002"
	readOnly       = "25006" // a standby cannot confine a query
	tooNewToCheck  = "40001" // amcheck's answer for an index that this snapshot may not use
)

// index is one of the target's indexes.
type index struct {
	table     *table
	name      pg.Name
	method    string
	valid     bool
	building  bool     // or being dropped, concurrently
	predicate string   // "true" unless it is partial
	columns   []string // all that it stores; none if it stores an expression
	keys      []indexKey
}

type indexKey struct {
	Value      string `json:"value"`
	Operator   string `json:"operator"` // "comes before" in a B-tree, equality in a hash index
	Type       string `json:"type"`     // that its operator class takes
	NullsFirst bool   `json:"nulls_first"`
	NotNull    bool   `json:"not_null"`
}

// verdict is what a check made of an index. The zero value finds no fault.
type verdict struct{ fault, unchecked string }

// amcheck is the name of that extension's B-tree check, or "" if the role cannot call it.
type amcheck string

const amcheckSQL = `SELECT coalesce(max(format('%s.bt_index_check', p.pronamespace::regnamespace)), '')
FROM pg_extension e JOIN pg_depend d ON d.refobjid = e.oid AND d.classid = 'pg_proc'::regclass AND d.deptype = 'e'
JOIN pg_proc p ON p.oid = d.objid AND p.proname = 'bt_index_check' AND p.pronargs = 2
WHERE e.extname = 'amcheck' AND has_schema_privilege(p.pronamespace, 'USAGE') AND has_function_privilege(p.oid, 'EXECUTE')`

// checkIndexes checks the target as it is now: an index must agree with its table at any instant.
func (j Job) checkIndexes(ctx context.Context, pairs []*pair, found *findings) error {
	open := func(ctx context.Context) (*session, error) {
		return connect(ctx, Side{Endpoint: j.Target.Endpoint}, false, true)
	}
	first, err := open(ctx)
	if err != nil {
		return err
	}
	defer first.close()
	indexes, checker, err := first.listIndexes(ctx, pairs)
	if err != nil {
		return fmt.Errorf("list the indexes on %s: %w", first.shard, err)
	}
	task := progress.Start(ctx, "checking indexes on "+first.shard, int64(len(indexes)), progress.Steps)
	defer task.Done()

	groups := groupIndexes(indexes)
	var next atomic.Int64
	drain := func(ctx context.Context, s *session) error {
		for i := next.Add(1) - 1; i < int64(len(groups)); i = next.Add(1) - 1 {
			if err := j.reportIndexes(ctx, s, groups[i], checker, found); err != nil {
				return err
			}
			task.Add(int64(len(groups[i])))
		}
		return nil
	}
	steps := []func(context.Context) error{func(ctx context.Context) error { return drain(ctx, first) }}
	for range min(j.workers(), len(groups)) - 1 {
		steps = append(steps, func(ctx context.Context) error {
			s, err := open(ctx)
			if err != nil {
				return err
			}
			defer s.close()
			return drain(ctx, s)
		})
	}
	return together(ctx, steps...)
}

// listIndexes puts those of the largest tables first. A valid index of a table
// with no pages is left out, since it can lack nothing.
func (s *session) listIndexes(ctx context.Context, pairs []*pair) (indexes []index, checker amcheck, err error) {
	tables := map[change.OID]*table{}
	var oids []change.OID
	for _, p := range pairs {
		tables[p.target.OID], oids = p.target, append(oids, p.target.OID)
	}
	err = s.begin(ctx, "describe indexes", func(opening string) error {
		if err := s.exec(ctx, opening+useIndexes); err != nil {
			return err
		}
		rows, _ := s.conn.Query(ctx, indexSQL, pg.Once, oids) // CollectRows reports the error
		indexes, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (x index, err error) {
			var oid change.OID
			if err = row.Scan(&oid, &x.name.Name, &x.method, &x.valid, &x.building, &x.predicate, &x.columns, &x.keys); err == nil {
				x.table, x.name.Schema = tables[oid], tables[oid].Name.Schema
			}
			return x, err
		})
		if err != nil {
			return err
		}
		return s.conn.QueryRow(ctx, amcheckSQL, pg.Once).Scan(&checker)
	})
	if err != nil {
		return nil, checker, err
	}
	indexes = slices.DeleteFunc(indexes, func(x index) bool { return x.valid && x.table.pages == 0 })
	slices.SortStableFunc(indexes, func(a, b index) int { return int(b.table.pages - a.table.pages) })
	return indexes, checker, s.end(ctx)
}

// groupIndexes puts those of small tables together, since their checks cost more in round trips than in reading.
func groupIndexes(indexes []index) (groups [][]index) {
	var small []index
	for _, x := range indexes {
		if x.valid && x.table.pages <= batchedPages && !x.confinement().Needed() {
			small = append(small, x)
		} else {
			groups = append(groups, []index{x})
		}
	}
	return slices.AppendSeq(groups, slices.Chunk(small, batchTables))
}

func (j Job) reportIndexes(ctx context.Context, s *session, group []index, checker amcheck, found *findings) (err error) {
	verdicts := make([]verdict, 1)
	if group[0].valid {
		verdicts, err = s.checkIndexes(ctx, group, checker)
	} else {
		verdicts[0], err = j.judgeInvalid(ctx, group[0])
	}
	if err != nil {
		return fmt.Errorf("check index %s on %s: %w", group[0].name, s.shard, err)
	}
	for i, v := range verdicts {
		finding := pg.Finding{Kind: pg.KindIndex, Name: group[i].name.String(), Shard: s.shard, Detail: cmp.Or(v.fault, v.unchecked)}
		switch {
		case v.fault != "":
			found.add(Report{Objects: []pg.Finding{finding}})
		case v.unchecked != "":
			found.add(Report{Unchecked: []pg.Finding{finding}})
		}
	}
	return nil
}

// judgeInvalid excuses an invalid index that is being built, or is invalid on the source too.
func (j Job) judgeInvalid(ctx context.Context, x index) (verdict, error) {
	if x.building {
		return verdict{unchecked: "it is not valid yet"}, nil
	}
	var alike bool
	err := j.Source.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		return conn.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_index WHERE indexrelid = to_regclass($1) AND NOT indisvalid)", x.name.SQL()).Scan(&alike)
	})
	if alike {
		return verdict{unchecked: "it is invalid on both sides"}, err
	}
	return verdict{fault: "is invalid, or is not being kept up to date"}, err
}

func (s *session) checkIndexes(ctx context.Context, group []index, checker amcheck) ([]verdict, error) {
	s.mode = atPresent
	if group[0].confinement().Role != 0 {
		s.mode = confining
	}
	var tables []*table
	for _, x := range group {
		if !slices.Contains(tables, x.table) {
			tables = append(tables, x.table)
		}
	}
	if err := s.hold(ctx, tables...); err != nil {
		return nil, err
	}
	verdicts, err := s.examine(ctx, group, checker)
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok && !s.conn.IsClosed() {
		switch {
		case len(group) > 1:
			return s.checkOneByOne(ctx, group, checker)
		case failure.Code == dataCorrupted || failure.Code == indexCorrupted:
			verdicts, err = []verdict{{fault: "is corrupt: " + failure.Message}}, nil
		case pg.Missing(err) || failure.Code == pg.InsufficientPrivilege || failure.Code == tooNewToCheck || failure.Code == readOnly:
			verdicts, err = []verdict{{unchecked: failure.Message}}, nil // dropped meanwhile, or it calls what this role may not
		}
	}
	if err != nil {
		return nil, err
	}
	return verdicts, s.end(ctx)
}

// checkOneByOne finds out whose error has ended a group's check.
func (s *session) checkOneByOne(ctx context.Context, group []index, checker amcheck) (verdicts []verdict, err error) {
	if err := s.end(ctx); err != nil {
		return nil, err
	}
	for _, x := range group {
		one, err := s.checkIndexes(ctx, []index{x}, checker)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", x.name, err)
		}
		verdicts = append(verdicts, one...)
	}
	return verdicts, nil
}

// examine uses the best method that there is for each index.
func (s *session) examine(ctx context.Context, group []index, checker amcheck) ([]verdict, error) {
	scans := make([]*scan, len(group))
	var questions []*question
	for i, x := range group {
		// amcheck acts as the table's owner, which is no help if another role wrote the code. Nor does it lend a path.
		if via := x.confinement(); x.method == "btree" && checker != "" && via.Table() == x.table.Name && via.Path == "" {
			questions = append(questions, &question{sql: fmt.Sprintf("SELECT %s(%s::regclass, true)", checker, pg.Literal(x.name.SQL()))})
			continue
		}
		scans[i] = &scan{index: x, probes: x.probes(s.hasher)}
		questions = append(questions, scans[i].askPlans()...)
	}
	if err := s.answer(ctx, questions); err != nil {
		return nil, err
	}
	questions = nil
	for _, scan := range scans {
		more, err := scan.askNumbers()
		if err != nil {
			return nil, err
		}
		questions = append(questions, more...)
	}
	if err := s.answer(ctx, questions); err != nil {
		return nil, err
	}
	verdicts := make([]verdict, len(group))
	for i, scan := range scans {
		verdicts[i] = scan.verdict()
	}
	return verdicts, nil
}

// probes is empty for an index that no query can check.
func (x index) probes(h hasher) probes {
	switch search, searchable := broadSearches[x.keys[0].Type]; {
	case x.method == "btree":
		return x.btreeProbes(h)
	case x.method == "hash":
		return x.hashProbes()
	case x.method == "gist", x.method == "spgist":
		return x.searchProbes("IS NOT NULL")
	case x.method == "gin" && searchable:
		return x.searchProbes(search)
	}
	return probes{}
}

// RebuildIndex builds an index afresh from its table. Queries on the table wait meanwhile.
func RebuildIndex(ctx context.Context, target pg.Endpoint, index pg.Name) error {
	err := target.With(ctx, func(conn *pgx.Conn) error {
		return pg.LendPaths(ctx, conn, "REINDEX INDEX "+index.SQL(), func(sql string) error {
			return pg.WithShortLocks(ctx, conn, "rebuild index "+index.String(), func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, sql)
				return err
			})
		})
	})
	if err == nil {
		return nil
	}
	failure := &pg.UserError{What: fmt.Sprintf("cannot rebuild index %s on %s", index, target.Name), Err: err}
	switch pg.Code(err) {
	case pg.UniqueViolation, exclusionViolation:
		failure.Next = "repair the table's rows first, or drop the index if the source has none like it"
	case pg.InsufficientPrivilege:
		failure.Next = "run REINDEX INDEX " + index.SQL() + " there as the table's owner"
	}
	return failure
}
