package lifecycle

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// hold is one restore: what was asked for, and the time that its rows span.
type hold struct {
	ID                   int64
	Stage                string
	Subject              *string
	Starts, Ends         int64
	HeldStarts, HeldEnds int64 // equal until there are rows
}

func (h hold) asked() segment.Window { return segment.Between(h.Starts, h.Ends) }

func (h hold) held() segment.Window { return segment.Between(h.HeldStarts, h.HeldEnds) }

func (h hold) reason(group Spec) string {
	return "it holds restored rows until you run " + group.Command("release", "--hold", fmt.Sprint(h.ID))
}

// loadPrefix starts the names of the hold's receipts.
func (h hold) loadPrefix() string { return fmt.Sprintf("hold %d of ", h.ID) }

func (h hold) public() Hold {
	shown := Hold{ID: h.ID, Stage: h.Stage, From: h.held().From, To: h.held().To}
	if h.Subject != nil {
		shown.Subject = *h.Subject
	}
	return shown
}

func (s *session) readHolds(ctx context.Context) (err error) {
	if !s.home().installed {
		return nil
	}
	rows, _ := s.home().control.Query(ctx, `SELECT id, stage, subject, starts, ends, coalesce(held_starts, 0), coalesce(held_ends, 0)
		FROM waybill.lifecycle_holds WHERE group_name = $1 ORDER BY id`, s.Name) // CollectRows reports the error
	s.holds, err = pgx.CollectRows(rows, pgx.RowToStructByPos[hold])
	return err
}

// holdOn returns a hold on some of a stage's time, or nil.
func (s *session) holdOn(st *stage, moments segment.Window) *hold {
	for i, h := range s.holds {
		if h.Stage == st.Name && h.held().Overlaps(moments) {
			return &s.holds[i]
		}
	}
	return nil
}

// extendHold must commit before the rows that it protects.
func (r *restorer) extendHold(ctx context.Context, h hold, moments segment.Window) error {
	starts, ends := moments.Seconds()
	_, err := r.home().control.Exec(ctx, `UPDATE waybill.lifecycle_holds
		SET held_starts = least(held_starts, $2), held_ends = greatest(held_ends, $3) WHERE id = $1`, h.ID, starts, ends)
	return err
}

// Released is the result of Release.
type Released struct {
	Group       string `json:"group"`
	Hold        Hold   `json:"hold"`
	RowsRemoved int64  `json:"rows_removed"`
}

// Release ends a hold. Its rows are copies, so it deletes them; with keep they
// stay, and age like any others.
func Release(ctx context.Context, spec Spec, id int64, keep bool) (Released, error) {
	s := newSession(spec, false)
	defer s.close()
	if err := s.connectAll(ctx); err != nil {
		return Released{}, err
	}
	at := slices.IndexFunc(s.holds, func(h hold) bool { return h.ID == id })
	if at < 0 {
		return Released{}, &pg.UserError{What: fmt.Sprintf("group %s has no hold %d", s.Name, id), Next: "to list its holds, run " + s.Command("status")}
	}
	released := Released{Group: s.Name, Hold: s.holds[at].public()}
	for _, st := range s.stages {
		for _, sh := range st.shards {
			rows, err := s.takeBackHold(ctx, st, sh, s.holds[at], keep)
			if err != nil {
				return released, fmt.Errorf("%s: %w", sh.Name, err)
			}
			released.RowsRemoved += rows
		}
	}
	_, err := s.home().control.Exec(ctx, "DELETE FROM waybill.lifecycle_holds WHERE id = $1", id)
	return released, err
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

// connectAll connects every stage, and moves no row.
func (s *session) connectAll(ctx context.Context) error {
	if err := s.Validate(); err != nil {
		return err
	}
	for _, st := range s.stages {
		if err := s.connect(ctx, st); err != nil {
			return err
		}
		if err := (admission{s}).admit(ctx, st); err != nil {
			return err
		}
	}
	return s.readHolds(ctx)
}
