package reconcile

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"waybill/internal/history"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

const (
	updateBytes        = 4 << 20 // of values in one UPDATE
	exclusionViolation = "23P01"
)

// Why a row was saved.
const (
	reasonDeleted     = "deleted"
	reasonOverwritten = "overwritten"
	reasonMisplaced   = "misplaced"
)

// claim makes the open transaction one of Waybill's own, if this process still owns the job.
func (j Job) claim(ctx context.Context, target *session) error {
	return target.exec(ctx, j.claimSQL())
}

func (j Job) claimSQL() string { return j.Origin.MarkSQL() + ";\n" + j.Guard }

// write carries out a plan in the target's open transaction. Rows that must go
// are gone before any arrives, so a unique value is free to move between rows.
func (w *worker) write(ctx context.Context, p *pair, todo *plan) (Outcome, error) {
	outcome := todo.outcome()
	if outcome.Rows() == 0 {
		return outcome, nil
	}
	if err := w.job.claim(ctx, w.target); err != nil {
		return Outcome{}, err
	}
	if _, err := onBoth(ctx, w, func(ctx context.Context, s *session) (struct{}, error) { return struct{}{}, s.exec(ctx, byAddress) }); err != nil {
		return Outcome{}, err
	}
	unchanged, err := w.watchGenerated(ctx, p, todo)
	if err != nil {
		return Outcome{}, err
	}
	if err := todo.extra.each(func(run []difference) error { return w.remove(ctx, p, run) }); err != nil {
		return Outcome{}, err
	}
	if err := todo.changed.each(func(run []difference) error { return w.overwrite(ctx, p, run, &todo.missing) }); err != nil {
		return Outcome{}, err
	}
	err = todo.missing.each(func(run []difference) error {
		rows, err := w.copyRows(ctx, p, atSQL(addresses(run).source), nil)
		return expectRows(p, rows, len(run), err)
	})
	if err != nil {
		return Outcome{}, err
	}
	if futile, err := unchanged(); err != nil || futile {
		return Outcome{}, err
	}
	if w.job.Saver == nil {
		return outcome, nil
	}
	outcome.Saved = outcome.Updated + outcome.Deleted
	return outcome, w.job.Saver.Sync()
}

// copyRows copies the scope's rows that match filter. onRows may be nil.
func (w *worker) copyRows(ctx context.Context, p *pair, filter string, onRows func(int64)) (int64, error) {
	report := func(rows int) error {
		if onRows != nil {
			onRows(int64(rows))
		}
		return w.job.throttle(ctx, rows)
	}
	if err := w.source.prime(ctx); err != nil {
		return 0, err
	}
	from := Selection{w.source.conn, p.offered().And(rows.Condition(filter)), p.written()}
	return from.CopyTo(ctx, Destination{w.target.conn, p.confinement(), p.binary(), report})
}

// deleteWhere deletes the scope's rows that also match filter, and counts them.
func (s *session) deleteWhere(ctx context.Context, p *pair, filter string) (int64, error) {
	via := p.confinement()
	return via.Exec(ctx, s.conn.PgConn(), "DELETE"+Scope{Table: via.Table(), View: p.View}.from(s)+" AND "+filter)
}

func expectRows(p *pair, got int64, want int, err error) error {
	if err != nil || got == int64(want) {
		return err
	}
	return &pg.UserError{
		What:  fmt.Sprintf("table %s was left as it was", p.Table),
		Cause: fmt.Sprintf("a write reached %d rows instead of %d", got, want),
		Next:  "stop whatever else writes to it on the target, or the trigger or rule that diverts writes, and try again",
	}
}

func (w *worker) remove(ctx context.Context, p *pair, run []difference) error {
	if err := w.job.throttle(ctx, len(run)); err != nil {
		return err
	}
	tids := addresses(run).target
	if err := w.save(ctx, p, tids, reasonDeleted); err != nil {
		return err
	}
	return w.deleteRows(ctx, p, tids)
}

func (w *worker) deleteRows(ctx context.Context, p *pair, tids []tid) error {
	rows, err := w.target.deleteWhere(ctx, p, atSQL(tids))
	return expectRows(p, rows, len(tids), err)
}

func (w *worker) save(ctx context.Context, p *pair, tids []tid, reason string) error {
	if w.job.Saver == nil {
		return nil
	}
	_, err := w.target.save(ctx, w.job.Saver, p, reason, " AND "+atSQL(tids))
	return err
}

// save hands saver the scope's rows, and counts them. rest ends the query.
func (s *session) save(ctx context.Context, saver *history.Saver, p *pair, reason, rest string) (int64, error) {
	if err := s.prime(ctx); err != nil {
		return 0, err
	}
	sql := "SELECT " + pg.Idents(columnNames(p.target.Columns)) + p.from(s) + rest
	return saver.SaveQuery(ctx, s.conn.PgConn(), p.Table, reason, sql)
}

func textOf(value []byte) *string {
	if value == nil {
		return nil
	}
	return new(string(value))
}

// overwrite gives target rows their source rows' values. Rows that cannot be
// updated in place are deleted, and added to missing.
func (w *worker) overwrite(ctx context.Context, p *pair, run []difference, missing *spool) error {
	if err := w.job.throttle(ctx, len(run)); err != nil {
		return err
	}
	tids := addresses(run)
	if err := w.save(ctx, p, tids.target, reasonOverwritten); err != nil {
		return err
	}
	if updated, err := w.tryUpdate(ctx, p, run); err != nil || updated {
		return err
	}
	for _, at := range tids.source {
		if err := missing.add(difference{source: at}); err != nil {
			return err
		}
	}
	return w.deleteRows(ctx, p, tids.target)
}

// tryUpdate updates all of the rows or none. It declines if one takes a unique
// value that another has yet to give up, or needs a new GENERATED ALWAYS identity.
func (w *worker) tryUpdate(ctx context.Context, p *pair, run []difference) (bool, error) {
	columns := p.written()
	if !slices.ContainsFunc(columns, func(c pg.Column) bool { return !c.IdentityAlways }) {
		return false, nil
	}
	mayDecline := p.target.OtherUnique || slices.ContainsFunc(columns, func(c pg.Column) bool {
		return c.IdentityAlways && !slices.Contains(columnNames(p.key), c.Name)
	})
	if !mayDecline {
		rows, _, err := w.update(ctx, p, run)
		return true, expectRows(p, rows, len(run), err)
	}
	if err := w.target.exec(ctx, "SAVEPOINT in_place"); err != nil {
		return false, err
	}
	rows, conflict, err := w.update(ctx, p, run)
	switch {
	case err != nil && !conflict:
		return false, err
	case conflict || rows != int64(len(run)):
		return false, w.target.exec(ctx, "ROLLBACK TO in_place; RELEASE in_place")
	}
	return true, w.target.exec(ctx, "RELEASE in_place")
}

// update sends values as arrays of text, which needs no right to temporary
// tables. After a conflict, both connections are still fit for use.
func (w *worker) update(ctx context.Context, p *pair, run []difference) (rows int64, conflict bool, err error) {
	targets := make(map[string]tid, len(run))
	for _, d := range run {
		targets[d.source.String()] = d.target
	}
	columns := p.written()
	batch := updateBatch{values: make([][]*string, len(columns))}
	var refused error
	flush := func() error {
		updated, err := batch.send(ctx, w.target, p, columns)
		rows += updated
		if code := pg.Code(err); code == pg.UniqueViolation || code == exclusionViolation {
			refused, err = err, nil
		}
		return err
	}
	sql := "SELECT ctid, " + pg.Idents(columnNames(columns)) + p.from(w.source) + " AND " + atSQL(addresses(run).source)
	err = w.source.scan(ctx, sql, func(values [][]byte) error {
		if refused != nil {
			return nil
		}
		if batch.add(targets[string(values[0])], values[1:]); batch.bytes < updateBytes {
			return nil
		}
		return flush()
	})
	if err == nil && len(batch.targets) > 0 {
		err = flush()
	}
	if err != nil {
		return 0, false, err
	}
	return rows, refused != nil, refused
}

type updateBatch struct {
	targets []tid
	values  [][]*string // by column
	bytes   int
}

func (b *updateBatch) add(target tid, row [][]byte) {
	b.targets = append(b.targets, target)
	for i, value := range row {
		b.values[i] = append(b.values[i], textOf(value))
		b.bytes += len(value) + 24 // with a pointer and a string header
	}
}

func (b *updateBatch) send(ctx context.Context, target *session, p *pair, columns []pg.Column) (int64, error) {
	targets, values := tidArray(b.targets), b.values
	*b = updateBatch{values: make([][]*string, len(b.values))}
	if via := p.confinement(); via.Needed() { // which takes no parameters
		arrays := []string{pg.Literal(targets)}
		for _, column := range values {
			arrays = append(arrays, textArray(column))
		}
		return via.Exec(ctx, target.conn.PgConn(), updateSQL(p, columns, arrays))
	}
	arguments, arrays := []any{targets}, []string{"$1"}
	for i, column := range values {
		arguments, arrays = append(arguments, column), append(arrays, fmt.Sprintf("$%d", i+2))
	}
	tag, err := target.conn.Exec(ctx, updateSQL(p, columns, arrays), arguments...)
	return tag.RowsAffected(), err
}

func textArray(values []*string) string {
	literals := make([]string, len(values))
	for i, value := range values {
		literals[i] = "NULL"
		if value != nil {
			literals[i] = pg.Literal(*value)
		}
	}
	return "ARRAY[" + strings.Join(literals, ", ") + "]"
}

// updateSQL takes the SQL of an array of the rows' addresses, and then of one for each column.
func updateSQL(p *pair, columns []pg.Column, arrays []string) string {
	given := []string{"unnest(" + arrays[0] + "::text::tid[]) AS waybill_at"}
	conditions := []string{"t.ctid = u.waybill_at", "(" + p.view().Where() + ")"}
	var assignments []string
	for i, c := range columns {
		given = append(given, fmt.Sprintf("unnest(%s::text[]) AS waybill_%d", arrays[i+1], i))
		assignment := pg.Ident(c.Name) + " = " + c.FromText(fmt.Sprintf("u.waybill_%d", i))
		if c.IdentityAlways {
			conditions = append(conditions, "t."+assignment)
		} else {
			assignments = append(assignments, assignment)
		}
	}
	return fmt.Sprintf("UPDATE ONLY %s t SET %s FROM (SELECT %s) u WHERE %s",
		p.confinement().Table().SQL(), strings.Join(assignments, ", "), strings.Join(given, ", "), strings.Join(conditions, " AND "))
}
