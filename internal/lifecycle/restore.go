package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/archive"
	"waybill/internal/lifecycle/cold"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/rows"
)

// Wanted says what to restore: a subject's rows from the archive, or else rows
// from the cold stage. A zero time leaves that end open.
type Wanted struct {
	Subject      *string
	Since, Until time.Time
}

// Restored is the result of Restore.
type Restored struct {
	Group string `json:"group"`
	Stage string `json:"stage"`
	Rows  int64  `json:"rows_restored"` // held by Holds, whether or not they were there already
	Holds []Hold `json:"holds"`
}

// restorer brings files back into the last PostgreSQL stage.
type restorer struct {
	*session
	Wanted
	into  *stage
	conn  *pgx.Conn // where each file is unpacked
	holds []hold
	rows  int64
	task  progress.Task
}

var unpacked = pg.Name{Schema: "pg_temp", Name: "waybill_unpacked"}

// Restore copies rows back into the last PostgreSQL stage, and holds them
// there until Release. The files stay. Repeating it, or widening its range,
// doubles nothing.
func Restore(ctx context.Context, spec Spec, wanted Wanted) (Restored, error) {
	s := newSession(spec, false)
	defer s.close()
	r := &restorer{session: s, Wanted: wanted, task: progress.Start(ctx, "restore "+spec.Name, 0, progress.Rows)}
	defer r.task.Done()
	if err := r.open(ctx); err != nil {
		return Restored{}, err
	}
	restore := r.fromCold
	if wanted.Subject != nil {
		restore = r.fromArchive
	}
	err := restore(ctx)
	_, tidyErr := s.home().control.Exec(ctx, "DELETE FROM waybill.lifecycle_holds WHERE group_name = $1 AND held_starts IS NULL", s.Name)
	if err = cmp.Or(err, tidyErr, s.readHolds(ctx)); err != nil {
		return Restored{}, err
	}
	restored := Restored{Group: s.Name, Stage: r.into.Name, Rows: r.rows}
	for _, h := range s.holds {
		if r.covers(h) {
			restored.Holds = append(restored.Holds, h.public())
		}
	}
	if len(restored.Holds) == 0 {
		return restored, &pg.UserError{
			What: "found no such rows in group " + s.Name, Next: "to list its cold segments and its orphans, run " + s.Command("status"),
		}
	}
	return restored, nil
}

func (w Wanted) window() segment.Window {
	window := segment.Window{From: w.Since, To: w.Until}
	if w.Since.IsZero() {
		window.From = segment.Min
	}
	if w.Until.IsZero() {
		window.To = segment.Max
	}
	return segment.Between(window.Seconds())
}

func (w Wanted) covers(h hold) bool {
	same := w.Subject == nil && h.Subject == nil || w.Subject != nil && h.Subject != nil && *w.Subject == *h.Subject
	return same && h.asked().Overlaps(w.window())
}

func (r *restorer) open(ctx context.Context) error {
	if r.window().Empty() {
		return &pg.UserError{What: "the range to restore is empty", Next: "give --since a time before --until"}
	}
	if err := r.connectAll(ctx); err != nil {
		return err
	}
	for _, st := range r.stages {
		if !st.Cold() {
			r.into = st
		}
	}
	if r.Subject == nil && r.next(r.into) == nil {
		return &pg.UserError{What: "group " + r.Name + " has no cold stage", Next: "name a subject with --subject to restore it from the archive"}
	}
	r.conn = r.into.shards[0].control
	var err error
	if r.into.shardMap, err = r.into.Site.Install(ctx, r.conn); err != nil {
		return err
	}
	if err := r.requireSettled(ctx); err != nil {
		return err
	}
	return r.placeHolds(ctx)
}

// requireSettled refuses while a part is open: its rows may be in a file and in their stage at once.
func (r *restorer) requireSettled(ctx context.Context) error {
	const slack = 24 * time.Hour // a part's window may be in wall-clock time
	starts, ends := r.window().Seconds()
	for _, h := range r.session.holds {
		if r.covers(h) { // it is filled in all of its range
			starts, ends = min(starts, h.Starts), max(ends, h.Ends)
		}
	}
	asked := segment.Between(starts, ends)
	asked.From, asked.To = asked.From.Add(-slack), asked.To.Add(slack)
	for _, st := range r.stages {
		for _, sh := range st.shards {
			open, err := r.livingParts(ctx, sh)
			if err != nil {
				return err
			}
			if at := slices.IndexFunc(open, func(o openPart) bool { return o.window().Overlaps(asked) }); at >= 0 {
				return &pg.UserError{
					What: fmt.Sprintf("seg-%s is partly moved out of stage %s", open[at].Segment, st.Name),
					Next: "restore once that is finished; to finish it, run " + r.Command("run"),
				}
			}
		}
	}
	return nil
}

// placeHolds reuses the holds on any of the range, and adds one for each piece that has none.
func (r *restorer) placeHolds(ctx context.Context) error {
	var taken []segment.Window
	for _, h := range r.session.holds {
		if r.covers(h) {
			r.holds, taken = append(r.holds, h), append(taken, h.asked())
		}
	}
	for _, free := range r.window().Without(taken) {
		h := hold{Stage: r.into.Name, Subject: r.Subject}
		h.Starts, h.Ends = free.Seconds()
		err := r.home().control.QueryRow(ctx, `INSERT INTO waybill.lifecycle_holds (group_name, stage, subject, starts, ends)
			VALUES ($1, $2, $3, $4, $5) RETURNING id`, r.Name, h.Stage, h.Subject, h.Starts, h.Ends).Scan(&h.ID)
		if err != nil {
			return err
		}
		r.holds = append(r.holds, h)
	}
	return nil
}

func (r *restorer) fromCold(ctx context.Context) error {
	st := r.next(r.into)
	files, err := r.coldFiles(ctx, st)
	if err != nil {
		return err
	}
	for _, file := range files {
		if !slices.ContainsFunc(r.holds, func(h hold) bool { return h.asked().Overlaps(file.window) }) {
			continue
		}
		err := cold.With(ctx, st.store, file.Key, func(f *cold.File) error {
			if err := f.Unpack(ctx, r.conn, unpacked); err != nil {
				return err
			}
			names := make([]string, len(f.Columns))
			for i, c := range f.Columns {
				names[i] = c.Name
			}
			return r.place(ctx, file.Key, f.Table, names)
		})
		if err != nil {
			return fmt.Errorf("restore %s: %w", file.Key, err)
		}
	}
	return nil
}

func (r *restorer) fromArchive(ctx context.Context) error {
	a, err := r.archive(ctx)
	if err != nil {
		return err
	}
	parts, err := a.Parts(ctx)
	if err != nil {
		return err
	}
	for _, p := range parts {
		some, err := a.MayHold(ctx, p, *r.Subject)
		if err == nil && some {
			err = r.fromPart(ctx, a, p)
		}
		if err != nil {
			return fmt.Errorf("restore part %016x of seg-%s: %w", p.ID, p.Segment, err)
		}
	}
	return nil
}

var errEnough = errors.New("read far enough")

func (r *restorer) fromPart(ctx context.Context, a archive.Archive, p archive.Part) error {
	var first *archive.Record // a file's records all have the same columns
	if err := a.Read(ctx, p, func(record *archive.Record) error { first = record; return errEnough }); !errors.Is(err, errEnough) {
		return err
	}
	table, err := pg.ParseName(first.Table)
	if err != nil {
		return err
	}
	names := slices.Sorted(maps.Keys(first.Columns()))
	definitions := make([]string, len(names))
	for i, name := range names {
		definitions[i] = pg.Ident(name) + " text"
	}
	if _, err := r.conn.Exec(ctx, "CREATE TABLE "+unpacked.SQL()+" ("+strings.Join(definitions, ", ")+")"); err != nil {
		return err
	}
	err = pg.CopyValues(ctx, r.conn, unpacked, func(yield func([][]byte) error) error {
		return a.Read(ctx, p, func(record *archive.Record) error {
			if record.Measure != *r.Subject {
				return nil
			}
			row, err := record.Row(names)
			if err != nil {
				return err
			}
			return yield(row)
		})
	})
	if err != nil {
		return err
	}
	return r.place(ctx, fmt.Sprintf("archived part %016x", p.ID), table, names)
}

// place loads the unpacked rows under the holds that ask for them, and drops their table.
func (r *restorer) place(ctx context.Context, file string, name pg.Name, columns []string) error {
	name = cmp.Or(r.renames[name], name)
	table := r.into.shards[0].tables[name]
	if table == nil {
		return &pg.UserError{What: fmt.Sprintf("stage %s has no table %s", r.into.Name, name), Next: "create it there, list it in the group, and restore again"}
	}
	if moving(r.into.shardMap, name) {
		return &pg.UserError{What: fmt.Sprintf("a range of %s is moving between shards", name), Next: "let the move end, and restore again"}
	}
	ship := shipment{table: name, conn: r.conn, task: r.task}
	casts := make([]string, len(columns))
	for i, column := range columns {
		c := table.Column(column)
		if c == nil {
			return &pg.UserError{What: fmt.Sprintf("table %s in stage %s has no column %s", name, r.into.Name, pg.Ident(column)), Next: "add it, and restore again"}
		}
		ship.columns = append(ship.columns, *c)
		casts[i] = pg.Ident(column)
		if !c.CheckedInput { // any other stays text until the load, which confines the checks that reading it runs
			casts[i] += "::" + c.BaseType + " AS " + pg.Ident(column)
		}
	}
	typed := "(SELECT " + strings.Join(casts, ", ") + " FROM " + unpacked.SQL() + ") typed"
	for _, h := range r.holds {
		ship.id = h.loadPrefix() + file
		ship.rows = rows.Query{From: typed, View: rows.Condition(table.Axis.Where(table.Axis.Points(h.asked())))}
		if err := r.loadUnder(ctx, h, ship); err != nil {
			return err
		}
	}
	_, err := r.conn.Exec(ctx, "DROP TABLE "+unpacked.SQL())
	return err
}

func (r *restorer) loadUnder(ctx context.Context, h hold, ship shipment) (err error) {
	table := r.into.shards[0].tables[ship.table]
	ship.cells, err = table.Cells(ctx, r.conn, ship.rows, table.Axis.Grid(r.into.Segment), segment.Max)
	if err != nil || len(ship.cells) == 0 {
		return err
	}
	ship.window = segment.Window{From: ship.cells[0].From, To: ship.cells[len(ship.cells)-1].To}
	if err := r.extendHold(ctx, h, table.Axis.Moments(ship.window).Intersect(h.asked())); err != nil {
		return err
	}
	rows, err := r.load(ctx, r.into, ship)
	r.rows += rows
	return err
}
