package lifecycle

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

// hold is one restore: what was asked for, and the time that its rows span.
type hold struct {
	ID         int64     `json:"id"`
	Stage      string    `json:"stage"`
	Subject    *string   `json:"subject"`
	Condition  condition `json:"condition"`
	Starts     int64     `json:"starts"`
	Ends       int64     `json:"ends"`
	HeldStarts int64     `json:"held_starts"` // equal to HeldEnds until there are rows
	HeldEnds   int64     `json:"held_ends"`

	// See the schema.
	Inherited bool  `json:"inherited"`
	Keeping   bool  `json:"keeping"`
	Kept      int64 `json:"kept"`
}

func (h hold) asked() segment.Window { return segment.Between(h.Starts, h.Ends) }

func (h hold) held() segment.Window { return segment.Between(h.HeldStarts, h.HeldEnds) }

func (h hold) reason(group Spec) string {
	return "it holds restored rows until you run " + group.Command("release", "--hold", fmt.Sprint(h.ID))
}

// loadPrefix starts the names of the hold's receipts.
func (h hold) loadPrefix() string { return fmt.Sprintf("hold %d of ", h.ID) }

func (h hold) public() Hold {
	shown := Hold{ID: h.ID, Stage: h.Stage, Where: string(h.Condition), From: h.held().From, To: h.held().To}
	if h.Subject != nil {
		shown.Subject = *h.Subject
	}
	return shown
}

func (s *session) readHolds(ctx context.Context) (err error) {
	if !s.home().installed {
		return nil
	}
	// Through JSON, because a status may meet a schema without the newer columns. CollectRows reports the error.
	rows, _ := s.home().control.Query(ctx, "SELECT to_jsonb(h) FROM waybill.lifecycle_holds h WHERE group_name = $1 ORDER BY id", s.Name)
	all, err := pgx.CollectRows(rows, pgx.RowTo[hold])
	s.holds = slices.DeleteFunc(slices.Clone(all), func(h hold) bool { return h.Kept != 0 })
	s.kept = slices.DeleteFunc(all, func(h hold) bool { return h.Kept == 0 })
	return err
}

// holdOn returns a hold on some of a stage's time, or nil.
func (s *session) holdOn(st *stage, moments segment.Window) *hold {
	for i, h := range s.holds {
		// A restore goes to the last site, which may have been renamed since.
		renamed := st == s.lastSite() && !slices.ContainsFunc(s.stages, func(other *stage) bool { return other.Name == h.Stage })
		if (h.Stage == st.Name || renamed) && h.held().Overlaps(moments) {
			return &s.holds[i]
		}
	}
	return nil
}

// extendHold must commit before the rows that it protects.
func (r *restorer) extendHold(ctx context.Context, h hold, moments segment.Window) error {
	starts, ends := moments.Seconds()
	_, err := r.home().control.Exec(ctx, `UPDATE waybill.lifecycle_holds
		SET held_starts = least(held_starts, $2), held_ends = greatest(held_ends, $3) WHERE id = $1 AND group_name = $4`, h.ID, starts, ends, r.Name)
	return err
}

// Released is the result of Release.
type Released struct {
	Group       string `json:"group"`
	Hold        Hold   `json:"hold"`
	RowsRemoved int64  `json:"rows_removed"`
}

// Release ends a hold. Its rows are copies, so it deletes them; with keep they
// stay, and age like any others, and it is the cold files that give them up.
func Release(ctx context.Context, spec Spec, id int64, keep bool) (Released, error) {
	s := newSession(spec, false)
	defer s.close(ctx)
	if err := s.connectAll(ctx); err != nil {
		return Released{}, err
	}
	at := slices.IndexFunc(s.holds, func(h hold) bool { return h.ID == id })
	if at < 0 {
		return Released{}, &pg.UserError{What: fmt.Sprintf("group %s has no hold %d", s.Name, id), Next: "to list its holds, run " + s.Command("status")}
	}
	released := Released{Group: s.Name, Hold: s.holds[at].public()}
	var err error
	released.RowsRemoved, err = s.release(ctx, s.holds[at], keep)
	return released, err
}

func (s *session) release(ctx context.Context, h hold, keep bool) (removed int64, err error) {
	switch {
	case h.Keeping && !keep:
		return 0, h.halfKept(s.Spec)
	case keep && h.Subject == nil:
		err = s.withdraw(ctx, h)
	case !keep && h.Inherited:
		removed, err = s.removeInherited(ctx, h)
	}
	if err != nil {
		return removed, err
	}
	for _, st := range s.stages {
		for _, sh := range st.shards {
			rows, err := s.takeBackHold(ctx, st, sh, h, keep || h.Inherited)
			if err != nil {
				return removed, fmt.Errorf("%s: %w", sh.Name, err)
			}
			removed += rows
		}
	}
	if h.Inherited { // the search for rows that the other side had moved has passed over its segments
		if _, err := s.lastSite().shards[0].control.Exec(ctx, unsettleSQL, s.Name); err != nil {
			return removed, err
		}
	}
	if !keep || h.Subject == nil {
		_, err = s.home().control.Exec(ctx, "DELETE FROM waybill.lifecycle_holds WHERE group_name = $1 AND id = $2", s.Name, h.ID)
		return removed, err
	}
	// The archive is never pruned, so the hold stays to say which of its rows are live again.
	_, err = s.home().control.Exec(ctx, "UPDATE waybill.lifecycle_holds SET kept = $3 WHERE group_name = $1 AND id = $2", s.Name, h.ID, s.began)
	return removed, err
}

func (h hold) halfKept(group Spec) error {
	return &pg.UserError{
		What: fmt.Sprintf("a release of hold %d with --keep was cut short, so some of its rows may have no other copy", h.ID),
		Next: "to finish it, run " + group.Command("release", "--hold", fmt.Sprint(h.ID), "--keep"),
	}
}

// withdraw takes a hold's rows out of the cold files. It goes by the rows that are in
// the stage now, so whatever was not restored, or has been changed since, stays in its file.
func (s *session) withdraw(ctx context.Context, h hold) error {
	st, home := s.lastSite(), s.lastSite().shards[0]
	if s.next(st) == nil {
		return nil
	}
	if err := s.requireSettled(ctx, h.held()); err != nil {
		return err
	}
	on := s.next(st).shelf()
	files, err := s.inventory(ctx, on)
	if err != nil {
		return err
	}
	files = slices.DeleteFunc(files, func(f file) bool { return f.missing || !f.window().Overlaps(h.held()) })
	for _, f := range files {
		if err := s.requireIntact(ctx, on, f); err != nil {
			return err
		}
	}
	_, err = s.home().control.Exec(ctx, "UPDATE waybill.lifecycle_holds SET keeping = true WHERE group_name = $1 AND id = $2", s.Name, h.ID)
	for _, same := range grouped(files, func(f file) string { return s.tableOf(f).String() }) {
		if table := home.tables[s.tableOf(same[0])]; table != nil && err == nil {
			err = s.withdrawTable(ctx, h, table, same)
		}
	}
	return err
}

func (s *session) withdrawTable(ctx context.Context, h hold, table *partition.Table, files []file) error {
	st, home := s.lastSite(), s.lastSite().shards[0]
	t, err := newTwins(ctx, home.control, table)
	if err != nil {
		return err
	}
	// Another hold's release will delete its rows, so those must stay in their files.
	own := table.During(table.Axis.Points(h.held())).And(rows.Condition(fmt.Sprintf(`NOT xmin = ANY (ARRAY(
		SELECT xid::xid FROM waybill.lifecycle_receipts WHERE load LIKE 'hold %%' AND NOT starts_with(load, %s)))`, pg.Literal(h.loadPrefix()))))
	for _, sh := range st.shards {
		if !st.mirrors(sh, table.Name) && err == nil {
			err = t.add(ctx, sh.work, own)
		}
	}
	on := s.next(st).shelf()
	for i := 0; i < len(files) && err == nil; i++ {
		var live rowSet
		err = s.unpack(ctx, home, on, files[i], nil, func(u unpacked) (err error) {
			live, err = selectRows(ctx, u.conn, t.among(u.rows, rowNumber))
			return err
		})
		if err == nil && live != nil {
			_, err = s.rewrite(ctx, on, files[i:i+1], live)
		}
	}
	return err
}

// removeInherited deletes the rows in a hold's time that are still in the files which it read.
func (s *session) removeInherited(ctx context.Context, h hold) (removed int64, err error) {
	st := s.lastSite()
	on, err := s.shelfOf(ctx, h.Subject)
	if err != nil {
		return 0, err
	}
	for _, sh := range st.shards {
		for name, table := range sh.tables {
			t, err := newTwins(ctx, sh.work, table)
			if err == nil {
				err = s.addFiles(ctx, t, sh, on, h.Subject, []segment.Window{h.held()})
			}
			window := table.Axis.Points(h.held())
			for _, p := range table.All() {
				var rows int64
				if err == nil && p.Window.Overlaps(window) {
					rows, err = t.remove(ctx, p, window)
				}
				if !st.mirrors(sh, name) {
					removed += rows
				}
			}
			if err != nil {
				return removed, fmt.Errorf("%s: %w", sh.Name, err)
			}
		}
	}
	return removed, nil
}

func (s *session) takeBackHold(ctx context.Context, st *stage, sh *shard, h hold, keep bool) (removed int64, err error) {
	rows, _ := sh.work.Query(ctx, receiptsSQL+"starts_with(load, $2) ORDER BY xid DESC", s.Name, h.loadPrefix()) // CollectRows reports the error
	receipts, err := pgx.CollectRows(rows, pgx.RowToStructByPos[receipt])
	if err != nil || len(receipts) == 0 {
		return 0, err
	}
	if err := st.loadMap(ctx); err != nil {
		return 0, err
	}
	for i := 0; i < len(receipts) && !keep; i++ {
		if name, err := pg.ParseName(receipts[i].Table); err == nil && moving(st.shardMap, name) {
			return 0, &pg.UserError{What: fmt.Sprintf("a range of %s is moving between shards", name), Next: "let the move end, and release again"}
		}
		if err := s.requireInPlace(ctx, st, receipts[i].Load); err != nil {
			return 0, err
		}
	}
	err = pg.WithShortLocks(ctx, sh.work, "remove the restored rows", func(tx pgx.Tx) error {
		removed = 0
		if _, err := tx.Exec(ctx, partition.Origin.MarkSQL()); err != nil {
			return err
		}
		for _, r := range receipts {
			name, err := pg.ParseName(r.Table)
			if err != nil {
				return err
			}
			var rows int64
			if keep || sh.tables[name] == nil {
				err = r.forget(ctx, tx)
			} else {
				rows, err = r.takeBack(ctx, tx, sh.tables[name])
			}
			if err != nil {
				return err
			}
			if !st.mirrors(sh, name) {
				removed += rows
			}
		}
		return nil
	})
	return removed, err
}
