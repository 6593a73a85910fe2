package lifecycle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"waybill/internal/lifecycle/archive"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/progress"
)

// Wanted says what to restore: a subject's rows from the archive, or else rows
// from the cold stage. A zero time leaves that end open.
type Wanted struct {
	Subject      *string
	Since, Until time.Time
	Where        string // SQL; "" is every row
}

// Restored is the result of Restore.
type Restored struct {
	Group string `json:"group"`
	Stage string `json:"stage"`
	Rows  int64  `json:"rows_restored"` // held by Holds, whether or not they were there already
	Holds []Hold `json:"holds"`

	// Parentless rows stay in their files, since a row that they refer to has been deleted.
	Parentless int64 `json:"rows_without_parent"`
}

// restorer brings files back into the last PostgreSQL stage.
type restorer struct {
	*session
	Wanted
	into  *stage
	holds []hold // that it fills
	fresh []hold // those of them that it placed
	task  progress.Task

	rows, parentless int64
}

// Restore copies rows back into the last PostgreSQL stage, and holds them
// there until Release. The files stay. Repeating it, or widening its range,
// doubles nothing. If it fails, it takes back the holds that it placed.
func Restore(ctx context.Context, spec Spec, wanted Wanted) (Restored, error) {
	s := newSession(spec, false)
	defer s.close(ctx)
	r := &restorer{session: s, Wanted: wanted, task: progress.Start(ctx, "restore "+spec.Name, 0, progress.Rows)}
	defer r.task.Done()
	if err := r.open(ctx); err != nil {
		return Restored{}, err
	}
	if err := r.restore(ctx); err != nil {
		return Restored{}, errors.Join(err, r.undo(ctx))
	}
	_, err := s.home().control.Exec(ctx, "DELETE FROM waybill.lifecycle_holds WHERE group_name = $1 AND held_starts IS NULL", s.Name)
	if err = cmp.Or(err, s.readHolds(ctx)); err != nil {
		return Restored{}, err
	}
	restored := Restored{Group: s.Name, Stage: r.into.Name, Rows: r.rows, Parentless: r.parentless}
	var others bool // they have any rows that this restore passed over
	for _, h := range s.holds {
		if r.covers(h) {
			restored.Holds = append(restored.Holds, h.public())
		}
		others = others || r.meets(h)
	}
	if len(restored.Holds) > 0 {
		return restored, nil
	}
	none := &pg.UserError{What: "found no such rows in group " + s.Name, Next: "to list its cold segments and its orphans, run " + s.Command("status")}
	if r.parentless > 0 {
		none.Cause, none.Next = fmt.Sprintf("the parents of all %d were deleted", r.parentless), "put those back, and restore again"
	} else if others {
		none.What += ", but for any that other holds have restored"
	}
	return restored, none
}

const undoPatience = 10 * time.Minute

// undo ends the session, since an interruption has closed its connections, and releases the fresh holds in a new one.
func (r *restorer) undo(ctx context.Context) error {
	if len(r.fresh) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoPatience)
	defer cancel()
	r.close(ctx)
	for _, h := range r.fresh {
		if _, err := Release(ctx, r.Spec, h.ID, false); err != nil {
			return &pg.UserError{What: fmt.Sprintf("hold %d remains", h.ID), Next: "run " + r.Command("release", "--hold", fmt.Sprint(h.ID)), Err: err}
		}
	}
	return nil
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

func sameSubject(a, b *string) bool { return a == nil && b == nil || a != nil && b != nil && *a == *b }

// meets reports a hold that may have some of the rows.
func (w Wanted) meets(h hold) bool {
	return sameSubject(w.Subject, h.Subject) && h.asked().Overlaps(w.window())
}

// covers reports a hold that asked for the same rows, in some of the time.
func (w Wanted) covers(h hold) bool { return w.meets(h) && h.Condition == condition(w.Where) }

func (r *restorer) open(ctx context.Context) error {
	if r.window().Empty() {
		return &pg.UserError{What: "the range to restore is empty", Next: "give --since a time before --until"}
	}
	if err := r.connectAll(ctx); err != nil {
		return err
	}
	r.into = r.lastSite()
	var err error
	if r.into.shardMap, err = r.into.Site.Install(ctx, r.into.shards[0].control); err != nil {
		return err
	}
	for _, h := range r.session.holds {
		switch {
		case h.Keeping:
			return h.halfKept(r.Spec)
		case h.Inherited && r.meets(h):
			return &pg.UserError{
				What: fmt.Sprintf("hold %d was placed before the last handover, and cannot take more rows", h.ID),
				Next: "first run " + r.Command("release", "--hold", fmt.Sprint(h.ID)),
			}
		}
	}
	return r.requireSettled(ctx, r.reach())
}

// reach is the time that was asked for, and that of the holds which share some of it: they are filled whole.
func (r *restorer) reach() segment.Window {
	reach := r.window()
	for _, h := range r.session.holds {
		if r.covers(h) {
			reach = segment.Window{From: earlier(reach.From, h.asked().From), To: later(reach.To, h.asked().To)}
		}
	}
	return reach
}

var errUnsettled = errors.New("its rows may be in two stages")

// requireSettled refuses while a part in some time is open.
func (s *session) requireSettled(ctx context.Context, moments segment.Window) error {
	const slack = 24 * time.Hour // a part's window may be in wall-clock time
	moments.From, moments.To = moments.From.Add(-slack), moments.To.Add(slack)
	for _, st := range s.stages {
		for _, sh := range st.shards {
			open, err := s.livingParts(ctx, sh)
			if err != nil {
				return err
			}
			if at := slices.IndexFunc(open, func(o openPart) bool { return o.window().Overlaps(moments) }); at >= 0 {
				return &pg.UserError{
					What: fmt.Sprintf("seg-%s is partly moved out of stage %s", open[at].Segment, st.Name),
					Next: "try again once that is finished; to finish it, run " + s.Command("run"), Err: errUnsettled,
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
		h := hold{Stage: r.into.Name, Subject: r.Subject, Condition: condition(r.Where)}
		h.Starts, h.Ends = free.Seconds()
		err := r.home().control.QueryRow(ctx, `INSERT INTO waybill.lifecycle_holds (group_name, stage, subject, starts, ends, condition)
			VALUES ($1, $2, $3, $4, $5, $6) RETURNING id`, r.Name, h.Stage, h.Subject, h.Starts, h.Ends, r.Where).Scan(&h.ID)
		if err != nil {
			return err
		}
		r.holds, r.fresh = append(r.holds, h), append(r.fresh, h)
	}
	return nil
}

// shelfOf is where a subject's rows are, or else the cold stage.
func (s *session) shelfOf(ctx context.Context, subject *string) (shelf, error) {
	if subject != nil {
		return s.archiveShelf(ctx)
	}
	if st := s.next(s.lastSite()); st != nil {
		return st.shelf(), nil
	}
	return shelf{}, &pg.UserError{What: "group " + s.Name + " has no cold stage", Next: "name a subject with --subject to restore it from the archive"}
}

func (r *restorer) restore(ctx context.Context) error {
	on, err := r.shelfOf(ctx, r.Subject)
	if err != nil {
		return err
	}
	files, err := r.sources(ctx, on)
	if err != nil {
		return err
	}
	if err := r.placeHolds(ctx); err != nil {
		return err
	}
	for _, f := range files {
		if err := r.requireIntact(ctx, on, f); err != nil {
			return err
		}
		if err := r.unpack(ctx, r.into.shards[0], on, f, r.Subject, func(u unpacked) error { return r.place(ctx, f, u) }); err != nil {
			return fmt.Errorf("restore %w", err)
		}
	}
	return nil
}

// sources lists the files to read, parents' first. It fails if any is known to be missing or damaged.
func (r *restorer) sources(ctx context.Context, on shelf) (sources []file, err error) {
	home := r.into.shards[0]
	unfit, depths := map[pg.Name]bool{}, map[pg.Name]int{}
	for name, table := range home.tables {
		fits, err := condition(r.Where).fits(ctx, home, table)
		if err != nil {
			return nil, err
		}
		if !fits {
			unfit[name] = true
		}
		if depths[name], err = r.depth(ctx, table, len(r.Tables)); err != nil {
			return nil, err
		}
	}
	if len(unfit) > 0 && len(unfit) == len(home.tables) {
		return nil, condition(r.Where).fitsNone(r.Tables)
	}
	files, err := r.inventory(ctx, on)
	if err != nil {
		return nil, err
	}
	var gaps error
	for _, f := range files {
		wanted := f.window().Overlaps(r.reach()) && !unfit[r.tableOf(f)]
		if part, _ := archive.PartOf(f.Key); wanted && on.archived() && !f.missing {
			if wanted, err = on.archive.MayHold(ctx, part, *r.Subject); err != nil {
				return nil, err
			}
		}
		if wanted && f.faulty() {
			gaps = errors.Join(gaps, r.requireIntact(ctx, on, f))
		}
		if wanted {
			sources = append(sources, f)
		}
	}
	slices.SortStableFunc(sources, func(a, b file) int { return depths[r.tableOf(a)] - depths[r.tableOf(b)] })
	return sources, gaps
}

// place loads a file's rows under the holds that ask for them.
func (r *restorer) place(ctx context.Context, f file, u unpacked) (err error) {
	name := u.table.Name
	if moving(r.into.shardMap, name) {
		return &pg.UserError{What: fmt.Sprintf("a range of %s is moving between shards", name), Next: "let the move end, and restore again"}
	}
	if len(u.strays) > 0 {
		return strayError(name, u.strays[0])
	}
	for _, c := range u.table.Columns {
		if doubt := u.doubts[c.Name]; doubt != nil {
			return doubt
		}
	}
	// The load's name outlasts an erasure, which gives the file another.
	source := fmt.Sprintf("%s/part-%016x.parquet", f.folder(), f.origin())
	if f.Archived {
		source = fmt.Sprintf("archived part %016x", f.ID)
	}
	for _, h := range r.holds {
		ship := shipment{id: h.loadPrefix() + source, table: name, conn: u.conn, columns: u.columns, task: r.task}
		if ship.rows, err = r.choose(ctx, h, f, u); err != nil {
			return err
		}
		if err := r.loadUnder(ctx, h, ship); err != nil {
			return err
		}
	}
	return nil
}

func (r *restorer) loadUnder(ctx context.Context, h hold, ship shipment) (err error) {
	table := r.into.shards[0].tables[ship.table]
	ship.cells, err = table.Cells(ctx, ship.conn, ship.rows, table.Axis.Grid(r.into.Segment), segment.Max)
	if err != nil || len(ship.cells) == 0 {
		return err
	}
	ship.window = segment.Window{From: ship.cells[0].From, To: ship.cells[len(ship.cells)-1].To}
	if err := r.extendHold(ctx, h, table.Axis.Moments(ship.window).Intersect(h.asked())); err != nil {
		return err
	}
	rows, err := r.load(ctx, r.into, ship)
	r.rows += rows
	const notNullViolation = "23502"
	if refusal, is := errors.AsType[*pgconn.PgError](err); is && refusal.Code == notNullViolation && refusal.ColumnName != "" {
		column := pg.Ident(refusal.ColumnName)
		return &pg.UserError{
			What: fmt.Sprintf("its rows left before column %s of %s had to have a value, and some have none", column, table.Name),
			Next: fmt.Sprintf("run ALTER TABLE %s ALTER COLUMN %s DROP NOT NULL in stage %s, and restore again", table.Name, column, r.into.Name),
		}
	}
	return err
}
