package reconcile

import (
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

	var next atomic.Int64
	drain := func(ctx context.Context, s *session) error {
		for i := next.Add(1) - 1; i < int64(len(indexes)); i = next.Add(1) - 1 {
			if err := j.reportIndex(ctx, s, indexes[i], checker, found); err != nil {
				return fmt.Errorf("check index %s on %s: %w", indexes[i].name, s.shard, err)
			}
			task.Add(1)
		}
		return nil
	}
	steps := []func(context.Context) error{func(ctx context.Context) error { return drain(ctx, first) }}
	for range min(j.workers(), len(indexes)) - 1 {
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
	err = s.begin(ctx, "describe indexes", func() error {
		if err := s.exec(ctx, useIndexes); err != nil {
			return err
		}
		rows, _ := s.conn.Query(ctx, indexSQL, oids) // CollectRows reports the error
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
		return s.conn.QueryRow(ctx, amcheckSQL).Scan(&checker)
	})
	if err != nil {
		return nil, checker, err
	}
	indexes = slices.DeleteFunc(indexes, func(x index) bool { return x.valid && x.table.pages == 0 })
	slices.SortStableFunc(indexes, func(a, b index) int { return int(b.table.pages - a.table.pages) })
	return indexes, checker, s.end(ctx)
}

func (j Job) reportIndex(ctx context.Context, s *session, x index, checker amcheck, found *findings) error {
	var v verdict
	var err error
	if x.valid {
		v, err = s.checkIndex(ctx, x, checker)
	} else {
		v, err = j.judgeInvalid(ctx, x)
	}
	switch {
	case err != nil:
	case v.fault != "":
		found.add(Report{Objects: []pg.Finding{{Kind: pg.KindIndex, Name: x.name.String(), Shard: s.shard, Detail: v.fault}}})
	case v.unchecked != "":
		found.add(Report{Unchecked: []pg.Finding{{Kind: pg.KindIndex, Name: x.name.String(), Shard: s.shard, Detail: v.unchecked}}})
	}
	return err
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

func (s *session) checkIndex(ctx context.Context, x index, checker amcheck) (verdict, error) {
	s.mode = atPresent
	if x.confinement().Role != 0 {
		s.mode = confining
	}
	if err := s.hold(ctx, x.table); err != nil {
		return verdict{}, err
	}
	v, err := s.examine(ctx, x, checker)
	if failure, ok := errors.AsType[*pgconn.PgError](err); ok {
		switch {
		case failure.Code == dataCorrupted || failure.Code == indexCorrupted:
			v, err = verdict{fault: "is corrupt: " + failure.Message}, nil
		case pg.Missing(err) || failure.Code == pg.InsufficientPrivilege || failure.Code == tooNewToCheck || failure.Code == readOnly:
			v, err = verdict{unchecked: failure.Message}, nil // dropped meanwhile, or it calls what this role may not
		}
	}
	if err != nil {
		return verdict{}, err
	}
	return v, s.end(ctx)
}

// examine uses the best method that there is for the index.
func (s *session) examine(ctx context.Context, x index, checker amcheck) (verdict, error) {
	switch x.method {
	case "btree":
		// amcheck acts as the table's owner, which is no help if another role wrote the code. Nor does it lend a path.
		if via := x.confinement(); checker != "" && via.Table() == x.table.Name && via.Path == "" {
			return verdict{}, s.exec(ctx, fmt.Sprintf("SELECT %s(%s::regclass, true)", checker, pg.Literal(x.name.SQL())))
		}
		return s.scanIndex(ctx, x, x.btreeProbes(s.hasher))
	case "hash":
		return s.scanIndex(ctx, x, x.hashProbes())
	case "gist", "spgist":
		return s.scanIndex(ctx, x, x.searchProbes("IS NOT NULL"))
	case "gin":
		if search, ok := broadSearches[x.keys[0].Type]; ok {
			return s.scanIndex(ctx, x, x.searchProbes(search))
		}
	}
	return verdict{unchecked: "no scan can compare this " + x.method + " index with its table"}, nil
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
