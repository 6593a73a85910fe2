package unstreamed

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/rows"
)

// A configuration table is made by its extension, which also says which of its rows are the user's.
// It is not streamed, since the extension's scripts write to it on both sides.

// table is one of the source's configuration tables.
type table struct {
	reconcile.Scope
	stamp      string
	unreadable error

	carried entry
}

// entry is what the ledger has for a table or a large object. Its stamp is "" if it has nothing.
type entry struct {
	stamp   string
	finding *pg.Finding
}

// listTables stamps the link's configuration tables, and looks them up in the ledger.
func (v *visit) listTables(ctx context.Context) ([]*table, error) {
	var tables []*table
	var name pg.Name
	var extension, filter string
	found, _ := v.source.Query(ctx, `SELECT n.nspname, c.relname, e.extname,
			coalesce(nullif(regexp_replace(k.filter, '^\s*(where\M)?', '', 'i'), ''), 'true')
		FROM pg_extension e, unnest(e.extconfig, e.extcondition) k(oid, filter)
		JOIN pg_class c ON c.oid = k.oid AND c.relkind = 'r' JOIN pg_namespace n ON n.oid = c.relnamespace
		WHERE `+pg.UserSchemas+` ORDER BY c.oid`, pg.Once) // ForEachRow reports the error
	_, err := pgx.ForEachRow(found, []any{&name.Schema, &name.Name, &extension, &filter}, func() error {
		ignored := v.Ignore.Has(pg.KindExtension, extension) || v.Ignore.Has(pg.KindSchema, name.Schema) ||
			v.Ignore.Has(pg.KindTable, name.String())
		if !ignored && v.Selection.Includes(name, name) {
			tables = append(tables, &table{Scope: reconcile.Scope{Table: name, View: rows.Condition(filter)}})
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list the extensions' tables: %w", err)
	}
	for _, t := range tables {
		if err := errors.Join(v.stampTable(ctx, t), v.lookUpTable(ctx, t)); err != nil {
			return nil, fmt.Errorf("look at table %s: %w", t.Table, err)
		}
	}
	return tables, nil
}

func (v *visit) stampTable(ctx context.Context, t *table) error {
	sql := "SELECT concat(count(*), '/', sum(hashtextextended(ROW(t.*)::text, 0))) FROM " + t.Rows().SQL()
	err := pg.ReadWithShortLocks(ctx, v.source, "read table "+t.Table.String(), func() error {
		return v.source.QueryRow(ctx, sql, pgx.QueryExecModeExec).Scan(&t.stamp)
	})
	if refused(err) {
		t.stamp, t.unreadable = "unreadable", err
		return nil
	}
	return err
}

func (v *visit) lookUpTable(ctx context.Context, t *table) error {
	if !v.hasLedger {
		return nil
	}
	err := v.target.QueryRow(ctx, "SELECT stamp, finding FROM waybill.extension_table WHERE link = $1 AND name = $2",
		v.Link, t.Table.String()).Scan(&t.carried.stamp, &t.carried.finding)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil
	}
	return err
}

// refused tells a failure that only a person can mend from one of the moment.
func refused(err error) bool {
	if pg.Unavailable(err) || pg.Locked(err) || errors.Is(err, reconcile.ErrRewritten) {
		return false
	}
	_, explained := errors.AsType[*pg.UserError](err)
	code := pg.Code(err)
	return explained || code != "" && slices.Contains([]string{"22", "23", "42", "P0"}, code[:2])
}

func (v *visit) carryTables(ctx context.Context) error {
	tables, err := v.listTables(ctx)
	if err != nil {
		return err
	}
	if err := v.forgetOtherTables(ctx, tables); err != nil {
		return err
	}
	return v.equalize(ctx, slices.DeleteFunc(tables, func(t *table) bool {
		return t.stamp == t.carried.stamp && (t.carried.finding == nil || !v.Retry)
	}))
}

func (v *visit) forgetOtherTables(ctx context.Context, tables []*table) error {
	if !v.hasLedger {
		return nil
	}
	names := []string{}
	for _, t := range tables {
		names = append(names, t.Table.String())
	}
	_, err := v.target.Exec(ctx, "DELETE FROM waybill.extension_table WHERE link = $1 AND name <> ALL ($2)", v.Link, names)
	return err
}

func (v *visit) repairTables(ctx context.Context) error {
	tables, err := v.listTables(ctx)
	if err != nil {
		return err
	}
	for _, t := range tables {
		t.carried = entry{}
	}
	return v.equalize(ctx, tables)
}

// equalize goes over the tables again while that gets anywhere: without replica mode, their foreign keys set an order.
func (v *visit) equalize(ctx context.Context, tables []*table) error {
	for len(tables) > 0 {
		var failed []*table
		for _, t := range tables {
			if err := v.equalizeOne(ctx, t); err != nil {
				return err
			}
			if t.carried.finding != nil {
				failed = append(failed, t)
			}
		}
		if len(failed) == len(tables) {
			break
		}
		tables = failed
	}
	for _, t := range tables {
		slog.Warn("not carried: " + t.carried.finding.String())
	}
	return nil
}

func (v *visit) equalizeOne(ctx context.Context, t *table) error {
	j, err := v.Job.Job, t.unreadable
	if t.carried.stamp != "" && t.carried.finding == nil {
		j.Saver = nil // the rows are the source's
	}
	if err == nil {
		var done reconcile.Outcome
		done, err = j.Equalize(ctx, []reconcile.Scope{t.Scope})
		v.outcome.Add(done)
	}
	if err != nil && !refused(err) {
		return err
	}
	t.carried = entry{stamp: t.stamp}
	if err != nil {
		t.carried.finding = new(v.tableFinding(t, err))
	}
	if err := v.needLedger(ctx); err != nil || !v.hasLedger {
		return err
	}
	return v.write(ctx, func() error {
		_, err := v.target.Exec(ctx, `INSERT INTO waybill.extension_table VALUES ($1, $2, $3, $4)
			ON CONFLICT (link, name) DO UPDATE SET stamp = $3, finding = $4`, v.Link, t.Table.String(), t.stamp, t.carried.finding)
		return err
	})
}

func (v *visit) tableFinding(t *table, cause error) pg.Finding {
	detail := pg.Storable(v.target.PgConn(), "belongs to an extension, and its rows cannot be carried: "+cause.Error())
	return pg.NewFinding(pg.KindTable, t.Table.String(), v.Target.Endpoint.Name, detail)
}

func (v *visit) compareTables(ctx context.Context, c *Comparison) error {
	tables, err := v.listTables(ctx)
	if err != nil {
		return err
	}
	for _, t := range tables {
		report, err := &reconcile.Report{}, t.unreadable
		if err == nil {
			report, err = v.Job.Job.Compare(ctx, []reconcile.Scope{t.Scope}, reconcile.CompareOptions{RowsOnly: true})
		}
		if refused(err) {
			c.Objects = append(c.Objects, v.tableFinding(t, err))
			continue
		}
		if err != nil {
			return err
		}
		// Its columns are the affair of its extension, whose version may differ.
		report.Objects = slices.DeleteFunc(report.Objects, func(f pg.Finding) bool { return f.Kind == pg.KindColumn })
		switch {
		case v.Link != "" && t.stamp != t.carried.stamp && !report.Equal():
			c.Pending = append(c.Pending, t.Table.String())
		case t.stamp == t.carried.stamp && t.carried.finding != nil:
			c.Objects = append(c.Objects, *t.carried.finding)
		default:
			c.Merge(report)
		}
	}
	return nil
}
