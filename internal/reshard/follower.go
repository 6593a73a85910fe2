package reshard

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/rows"
)

// follower keeps the new shard's copy of the range in step with the old owner,
// for as long as the tables keep their shape.
type follower struct {
	*mover
	tables  tables
	targets map[pg.Name]*pg.Table
}

const (
	// A round this quick leaves so little behind that the next can run in the pause.
	quickRound = 50 * time.Millisecond
	mostRounds = 20

	takeChanges = "copy the latest changes" // what a round waits for a lock to do
)

// start makes the old owner log its changes.
func (f *follower) start(ctx context.Context) error {
	if err := f.log().start(ctx, f.tables.leaves); err != nil {
		return err
	}
	// The triggers are part of the shape from here on. Nothing else may differ.
	surveyed := f.tables.fromShape
	shape, err := f.shape(ctx, f.from.conn)
	if f.tables.fromShape = shape; err == nil && !slices.EqualFunc(surveyed, shape, func(a, b leafShape) bool { return a.like(b) && a.Storage == b.Storage }) {
		return fmt.Errorf("%w: a table on %s was altered", errChanged, f.from.Name)
	}
	return err
}

func (m *mover) job(snapshot pg.Export) reconcile.Job {
	return reconcile.Job{
		Source: reconcile.Side{Endpoint: m.from.Endpoint, Snapshot: snapshot}, Target: reconcile.Side{Endpoint: m.to.Endpoint},
		Origin: pg.OriginMove, Guard: m.owner.leases[m.to.Name].GuardSQL(), Gauge: m.owner.leases[m.to.Name].Gauge(),
	}
}

// copy makes the new shard's rows equal to a snapshot. After an interruption it writes only what differs.
func (f *follower) copy(ctx context.Context) (rows int64, err error) {
	err = f.from.With(ctx, func(conn *pgx.Conn) error {
		snapshot, err := pg.ExportSnapshot(ctx, conn)
		if err != nil {
			return err
		}
		outcome, err := f.job(snapshot).Equalize(ctx, f.scopes(f.tables))
		rows = outcome.Rows()
		return err
	})
	for _, root := range f.tables.roots {
		if err == nil {
			_, err = f.to.conn.Exec(ctx, "ANALYZE (SKIP_LOCKED) "+root.SQL())
		}
	}
	return rows, err
}

// verify brings the copy to one snapshot of the old owner, and compares every row.
func (f *follower) verify(ctx context.Context) (rows int64, err error) {
	err = pg.RetryLocked(ctx, takeChanges, func() error {
		return f.round(ctx, func(snapshot pg.Export) error {
			report, err := f.job(snapshot).Compare(ctx, f.scopes(f.tables), reconcile.CompareOptions{RowsOnly: true, MaxKeys: 3})
			if err != nil {
				return err
			}
			if rows = report.RowsCompared; report.Equal() {
				return nil
			}
			var text strings.Builder
			if err := report.WriteText(&text); err != nil {
				return err
			}
			return fmt.Errorf("%w: the rows on %s differ from those on %s:\n%s", errChanged, f.to.Name, f.from.Name, strings.TrimSpace(text.String()))
		})
	})
	return rows, err
}

// catchUp runs rounds until one is quick, or they no longer get shorter.
func (f *follower) catchUp(ctx context.Context) error {
	previous := time.Duration(1<<63 - 1)
	for range mostRounds {
		started := time.Now()
		if err := f.round(ctx, nil); err != nil {
			return err
		}
		took := time.Since(started)
		if took < quickRound || took > previous {
			break
		}
		previous = took
	}
	return nil
}

// changed is the keys of one table that the log holds, as a JSON array of arrays.
type changed struct {
	Leaf change.OID
	Keys string
	Lost bool
}

// round takes the log in a snapshot, and replaces the rows that it names, so that
// the copy equals that snapshot. then, if set, runs while the snapshot lasts. The
// new shard commits first: a crash in between only repeats the work.
func (f *follower) round(ctx context.Context, then func(pg.Export) error) error {
	return f.withParents(ctx, func() error { return f.tryRound(ctx, then) })
}

func (f *follower) tryRound(ctx context.Context, then func(pg.Export) error) error {
	return pgx.BeginTxFunc(ctx, f.from.conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, `WITH taken AS (DELETE FROM waybill.move_log WHERE move = $1 RETURNING leaf, key)
			SELECT leaf, json_agg(DISTINCT key)::text, bool_or(key IS NULL) FROM taken GROUP BY leaf`, f.id) // CollectRows reports the error
		log, err := pgx.CollectRows(rows, pgx.RowToStructByPos[changed])
		if err == nil && len(log) > 0 {
			err = pgx.BeginFunc(ctx, f.to.conn, func(to pgx.Tx) error { return f.replace(ctx, to, log) })
		}
		if err != nil {
			return explain(fmt.Errorf("copy the latest changes from %s to %s: %w", f.from.Name, f.to.Name, err))
		}
		if then == nil {
			return nil
		}
		var snapshot pg.Export
		if err := tx.QueryRow(ctx, "SELECT pg_export_snapshot()").Scan(&snapshot.ID); err != nil {
			return fmt.Errorf("export a snapshot: %w", err)
		}
		return then(snapshot)
	})
}

// explain turns the failure of a statement that names a vanished table or column into errChanged.
func explain(err error) error {
	if pg.Missing(err) || pg.Code(err) == pg.UndefinedColumn {
		return errors.Join(errChanged, err)
	}
	return err
}

func (f *follower) replace(ctx context.Context, to pgx.Tx, log []changed) error {
	if _, err := to.Exec(ctx, pg.OriginMove.MarkSQL()); err != nil {
		return err
	}
	for _, entry := range log {
		at := slices.IndexFunc(f.tables.leaves, func(t *pg.Table) bool { return t.OID == entry.Leaf })
		if at < 0 {
			continue // it was detached from the placement, and kept its triggers
		}
		t := f.tables.leaves[at]
		if entry.Lost {
			return fmt.Errorf("%w: the key of %s was altered", errChanged, t.Name)
		}
		if err := f.replaceRows(ctx, t, entry.Keys); err != nil {
			return err
		}
	}
	return nil
}

func (f *follower) replaceRows(ctx context.Context, t *pg.Table, keys string) error {
	target, err := f.target(ctx, t.Name)
	if err != nil {
		return err
	}
	via, logged := target.Confinement(pg.AllColumns), f.withKeys(t, keys)
	stale := reconcile.Scope{Table: via.Table(), View: logged}
	if _, err := via.Exec(ctx, f.to.conn.PgConn(), "DELETE FROM "+stale.Rows().SQL()); err != nil {
		return err
	}
	fresh := reconcile.Selection{
		Conn: f.from.conn, Rows: reconcile.Scope{Table: t.Name, View: logged}.Rows(),
		Columns: slices.DeleteFunc(slices.Clone(target.Columns), func(c pg.Column) bool { return c.Generated }),
	}
	if _, err := fresh.CopyTo(ctx, reconcile.Destination{Conn: f.to.conn, Via: via}); err != nil {
		return err
	}
	return f.requireParents(ctx, t, logged)
}

// target describes a table of the new shard, once, so that the pause stays short.
func (f *follower) target(ctx context.Context, name pg.Name) (*pg.Table, error) {
	if t := f.targets[name]; t != nil {
		return t, nil
	}
	t, err := pg.LoadTable(ctx, f.to.conn, name)
	if _, absent := errors.AsType[*pg.NoTableError](err); absent {
		err = errors.Join(errChanged, err)
	}
	if err != nil {
		return nil, err
	}
	if f.targets == nil {
		f.targets = map[pg.Name]*pg.Table{}
	}
	f.targets[name] = t
	return t, nil
}

// withKeys is the range's rows with the given keys, in a table called t. IS TRUE
// keeps the planner from scanning the whole range instead of looking up the keys.
func (f *follower) withKeys(t *pg.Table, keys string) rows.View {
	var match []string
	for i, part := range f.log().key(t) {
		match = append(match, part.column.Matches(part.value("t."), part.equals, fmt.Sprintf("(k.key ->> %d)", i)))
	}
	return rows.Condition(fmt.Sprintf("(%s) IS TRUE AND EXISTS (SELECT FROM json_array_elements(%s) k(key) WHERE %s)",
		f.where(t.Root, "t."), pg.Literal(keys), strings.Join(match, " AND ")))
}
