package lane

import (
	"context"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// Rewritten saves whole tables, for when it is not known which of their rows only the target has.
type Rewritten struct {
	lane  *Lane
	job   reconcile.Job
	saved map[pg.Name]int64
}

// SaveRewritten has a saving job save each table before DDL converts or empties it, until End.
func (l *Lane) SaveRewritten(j reconcile.Job) *Rewritten {
	r := &Rewritten{lane: l, job: j, saved: map[pg.Name]int64{}}
	l.Mirror.BeforeLoss = func(ctx context.Context, loss schema.Loss) error {
		if err := l.keep(ctx, loss); err != nil {
			return err
		}
		return r.Save(ctx, loss.Table)
	}
	return r
}

// Save saves a table, unless it has done so already.
func (r *Rewritten) Save(ctx context.Context, table pg.Name) (err error) {
	if _, done := r.saved[table]; !done {
		r.saved[table], err = r.job.Saver.SaveTable(ctx, r.lane.Conn.PgConn(), table, "rewritten")
	}
	return err
}

// End returns the number of rows saved.
func (r *Rewritten) End() (rows int64) {
	r.lane.Mirror.BeforeLoss = r.lane.keep
	for _, n := range r.saved {
		rows += n
	}
	return rows
}

// MendDefinitions removes the differences that accept takes, and first saves each table whose values it converts.
func (l *Lane) MendDefinitions(ctx context.Context, source pg.Export, label string, accept func(pg.Finding) bool) (reconcile.Outcome, error) {
	return l.Saving(source, label, func(j reconcile.Job) (reconcile.Outcome, error) {
		tables := l.SaveRewritten(j)
		_, err := l.Alter(ctx, func() (schema.Effects, error) { return l.Mirror.Mend(ctx, l.Source.Link.Comparison(l.Index), accept) })
		return reconcile.Outcome{Saved: tables.End()}, err
	})
}
