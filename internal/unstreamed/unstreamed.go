// Package unstreamed carries the data that neither a stream nor a dump of the
// schema holds: large objects, and the users' rows in extensions' configuration tables.
//
// Each of those has a stamp, which changes whenever it does. A ledger on the target
// holds the stamps as last carried. So a carry reads only what has changed, and a
// comparison can tell damage from a change that has yet to be carried.
//
// Invariant: a stamp enters the ledger only with or after its data, or with the finding that says why that is missing.
package unstreamed

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// Component is the ledger. It is made for the first thing that there is to carry.
var Component = pg.Component{Name: "unstreamed", Steps: []string{`
-- A stamp of 0 stands for an object that is the link's, but of which nothing is known. Object 0 claims all that there are.
CREATE TABLE waybill.large_object (link text, id oid, stamp numeric NOT NULL, finding jsonb, PRIMARY KEY (link, id));
CREATE INDEX ON waybill.large_object (link, id) WHERE finding IS NOT NULL;
CREATE TABLE waybill.extension_table (link text, name text, stamp text NOT NULL, finding jsonb, PRIMARY KEY (link, name));
`}, Drop: "DROP TABLE waybill.large_object, waybill.extension_table"}

// Job works on one source and one target, each as it is at the time of the call. Nothing else may write for its
// link meanwhile. Saver must be set for a writer: it keeps whatever is replaced that did not come from the source.
type Job struct {
	reconcile.Job
	Link      string // "" if no link joins the two, and so no ledger
	Selection schema.Selection
	Ignore    pg.IgnoreList

	// Retry has a carry try again what an earlier one could not do, even if that has not changed.
	Retry bool
}

// visit is a Job with a connection to each side. The source's is in a snapshot.
type visit struct {
	Job
	source, target *pgx.Conn
	hasLedger      bool
	outcome        reconcile.Outcome
}

// visit takes any snapshot of the target first, so that its ledger is never ahead of the source.
func (j Job) visit(ctx context.Context, writing bool, steps ...func(*visit, context.Context) error) (reconcile.Outcome, error) {
	v := &visit{Job: j}
	defer func() {
		j.Source.Endpoint.Release(v.source)
		j.Target.Endpoint.Release(v.target)
	}()
	err := v.open(ctx, writing)
	for _, step := range steps {
		if err == nil {
			err = step(v, ctx)
		}
	}
	return v.outcome, err
}

func (v *visit) open(ctx context.Context, writing bool) (err error) {
	if v.target, err = v.Target.Endpoint.Connect(ctx); err != nil {
		return err
	}
	if !writing {
		if v.Target.Snapshot, err = pg.ExportSnapshot(ctx, v.target); err != nil {
			return err
		}
	}
	version, err := pg.Version(ctx, v.target, Component)
	if err != nil {
		return err
	}
	v.hasLedger = version > 0 && v.Link != ""
	if v.source, err = v.Source.Endpoint.Connect(ctx); err != nil {
		return err
	}
	v.Source.Snapshot, err = pg.ExportSnapshot(ctx, v.source)
	return err
}

// needLedger comes before a write.
func (v *visit) needLedger(ctx context.Context) error {
	if v.hasLedger || v.Link == "" {
		return nil
	}
	v.hasLedger = true
	return pg.Migrate(ctx, v.target, Component)
}

// write runs work in one of Waybill's own transactions on the target.
func (v *visit) write(ctx context.Context, work func() error) error {
	begin := pgx.TxOptions{BeginQuery: "BEGIN; " + v.Origin.MarkSQL() + "; " + v.Guard}
	return pgx.BeginTxFunc(ctx, v.target, begin, func(pgx.Tx) error { return work() })
}

// Carry brings over what has changed. What it cannot carry is no error: Uncarried names that.
func (j Job) Carry(ctx context.Context) (reconcile.Outcome, error) {
	return j.visit(ctx, true, (*visit).carryTables, (*visit).carryObjects)
}

// Repair makes the target equal to the source, whatever the ledger says.
func (j Job) Repair(ctx context.Context) (reconcile.Outcome, error) {
	return j.visit(ctx, true, (*visit).repairTables, (*visit).repairObjects)
}

// Comparison is the result of a Compare.
type Comparison struct {
	reconcile.Report
	Pending []string // some of what differs, but has changed on the source since it was last carried
}

// Compare reads all of both sides.
func (j Job) Compare(ctx context.Context) (*Comparison, error) {
	c := &Comparison{}
	_, err := j.visit(ctx, false,
		func(v *visit, ctx context.Context) error { return v.compareTables(ctx, c) },
		func(v *visit, ctx context.Context) error { return v.compareObjects(ctx, c) })
	return c, err
}

// Activity is a text that changes within seconds of nearly any change to what a
// Job carries, and costs next to nothing. It is "" if a database has nothing of the kind.
func Activity(ctx context.Context, source pg.Querier) (activity string, err error) {
	err = source.QueryRow(ctx, `WITH configured(oid) AS (SELECT unnest(extconfig) FROM pg_extension)
		SELECT CASE WHEN EXISTS (SELECT FROM pg_largeobject_metadata) OR EXISTS (TABLE configured) THEN (
			SELECT concat(count(*), '/', sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid)))
			FROM (TABLE configured UNION ALL VALUES ('pg_largeobject'::regclass::oid), ('pg_largeobject_metadata'::regclass)) watched
		) ELSE '' END`, pg.Once).Scan(&activity)
	if err != nil {
		return "", fmt.Errorf("look for large objects and extensions' rows: %w", err)
	}
	return activity, nil
}

// ObjectsChanged reports whether a large object has changed on the source since it was last carried.
func (j Job) ObjectsChanged(ctx context.Context, source, target *pgx.Conn) (bool, error) {
	version, err := pg.Version(ctx, target, Component)
	if err != nil {
		return false, err
	}
	v := &visit{Job: j, source: source, target: target, hasLedger: version > 0}
	s, err := v.newStamper(ctx)
	if err != nil || s == nil {
		return false, err
	}
	changed, err := s.changedBuckets(ctx)
	return len(changed) > 0, err
}

// Uncarried names what the last carry into a target had to leave, in whole or in part.
func Uncarried(ctx context.Context, target pg.Querier, link string) ([]pg.Finding, error) {
	ours := " WHERE finding IS NOT NULL AND link = " + pg.Literal(link)
	findings, err := pg.Stored[pg.Finding](ctx, target, Component, fmt.Sprintf(
		"SELECT finding FROM waybill.extension_table %s UNION ALL (SELECT finding FROM waybill.large_object %[1]s ORDER BY id LIMIT %d)",
		ours, maxListed))
	if err != nil {
		return nil, fmt.Errorf("list what was not carried: %w", err)
	}
	return findings, nil
}

// Claim says that whatever a target holds is a copy of the source's, of unknown age. The
// next carry then compares it all, and also removes the large objects that the source lacks.
func Claim(ctx context.Context, target *pgx.Conn, link string) error {
	if err := Forget(ctx, target, link); err != nil {
		return err
	}
	var holds bool
	if err := target.QueryRow(ctx, "SELECT EXISTS (SELECT FROM pg_largeobject_metadata)").Scan(&holds); err != nil || !holds {
		return err
	}
	if err := pg.Migrate(ctx, target, Component); err != nil {
		return err
	}
	_, err := target.Exec(ctx, "INSERT INTO waybill.large_object VALUES ($1, 0, 0) ON CONFLICT DO NOTHING", link)
	return err
}

// Forget empties a link's ledger.
func Forget(ctx context.Context, target pg.Querier, link string) error {
	return pg.IfInstalled(ctx, target, Component, func() error {
		_, err := target.Exec(ctx, `WITH tables AS (DELETE FROM waybill.extension_table WHERE link = $1)
			DELETE FROM waybill.large_object WHERE link = $1`, link)
		return err
	})
}
