package lifecycle

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// findWriter puts a stage on the side of its links that takes the writes.
func (s *session) findWriter(ctx context.Context, st *stage) (err error) {
	if st.Writer == nil {
		return nil
	}
	began := time.Now()
	st.writer, err = st.Writer(ctx)
	st.Site = st.writer.Site
	st.askAgain = time.Now().Add(10 * time.Since(began)) // a side that is down makes the question slow
	if s.readOnly {
		return nil
	}
	return err
}

// requireSameWriter stops a run that a handover has overtaken.
func (s *session) requireSameWriter(ctx context.Context, st *stage) error {
	if st == nil || st.Writer == nil || time.Now().Before(st.askAgain) {
		return nil
	}
	before := st.writer.Turns
	if err := s.findWriter(ctx, st); err != nil || st.writer.Turns == before {
		return err
	}
	return fmt.Errorf("site %s took over the writes during the run; run again", st.Site.Name)
}

// noteTurn finds out whether another database has aged a stage's rows since this one last did.
func (s *session) noteTurn(ctx context.Context, st *stage) error {
	if s.readOnly || st.Cold() {
		return nil
	}
	err := st.shards[0].control.QueryRow(ctx, "SELECT coalesce(max(turns), 0) FROM waybill.lifecycle_groups WHERE name = $1",
		s.Name).Scan(&st.settledTurns)
	st.turned = st.settledTurns < 0 || st.writer.Turns > 0 && st.writer.Turns != st.settledTurns
	return err
}

// keepers is where the group keeps a copy of its memory, for a side that takes over: in the
// second stage, which both sides use, or else on each side that could. Without a link there is none.
func (s *session) keepers() (keepers []site.Site) {
	others := s.stages[0].writer.Others
	if second := s.stages[1]; len(others) > 0 && !second.Cold() {
		return []site.Site{second.Site}
	}
	return others
}

// memorySQL reads what a group knows that is in no user's table.
const memorySQL = `SELECT last_id, jsonb_build_object(
	  'files', (SELECT jsonb_agg(t) FROM waybill.lifecycle_files t WHERE group_name = $1),
	  'holds', (SELECT jsonb_agg(t) FROM waybill.lifecycle_holds t WHERE group_name = $1),
	  'columns', (SELECT jsonb_agg(t) FROM waybill.lifecycle_columns t WHERE group_name = $1),
	  'tables', (SELECT jsonb_agg(t) FROM (SELECT name, group_name, renamed_to FROM waybill.lifecycle_tables
	             WHERE group_name = $1 AND renamed_to IS NOT NULL) t))
	FROM waybill.lifecycle_groups WHERE name = $1`

// copyMemory replaces one database's memory of the group with another's, unless it is the newer. Ids tell, as they only grow.
func (s *session) copyMemory(ctx context.Context, from, to *pgx.Conn) error {
	var lastID int64
	var memory []byte
	if err := from.QueryRow(ctx, memorySQL, s.Name).Scan(&lastID, &memory); err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, to, func(tx pgx.Tx) error {
		tag, err := tx.Exec(ctx, `INSERT INTO waybill.lifecycle_groups AS g (name, last_id) VALUES ($1, $2)
			ON CONFLICT (name) DO UPDATE SET last_id = $2 WHERE g.last_id < $2`, s.Name, lastID)
		if err != nil || tag.RowsAffected() == 0 {
			return err
		}
		for _, part := range []string{"files", "holds", "columns", "tables"} {
			table := "waybill.lifecycle_" + part
			insert := fmt.Sprintf(`INSERT INTO %s OVERRIDING SYSTEM VALUE
				SELECT * FROM jsonb_populate_recordset(NULL::%[1]s, nullif($1::jsonb -> '%s', 'null'))`, table, part)
			if part == "tables" { // each database has rows of its own there
				insert += " ON CONFLICT DO NOTHING"
			} else if _, err := tx.Exec(ctx, "DELETE FROM "+table+" WHERE group_name = $1", s.Name); err != nil {
				return err
			}
			if _, err := tx.Exec(ctx, insert, memory); err != nil {
				return err
			}
		}
		_, err = tx.Exec(ctx, `SELECT setval(s, max) FROM pg_get_serial_sequence('waybill.lifecycle_holds', 'id') s,
			(SELECT max(id) FROM waybill.lifecycle_holds) holds WHERE max > coalesce(pg_sequence_last_value(s), 0)`)
		return err
	})
}

// bequeath ends each session that may have changed the memory. It does without a keeper that is down.
func (s *session) bequeath(ctx context.Context) {
	ctx, cancel := afterwards(ctx)
	defer cancel()
	for _, keeper := range s.keepers() {
		err := keeper.Home().With(ctx, func(conn *pgx.Conn) error {
			if err := pg.RefuseWidePublications(ctx, conn, keeper.Ignore); err != nil {
				return err
			}
			if err := pg.Migrate(ctx, conn, component); err != nil {
				return err
			}
			return s.copyMemory(ctx, s.home().control, conn)
		})
		if err != nil {
			slog.Warn("cannot leave a copy of the group's catalog for a failover", "group", s.Name, "site", keeper.Name, "cause", err)
		}
	}
}

// inherit takes the newest memory that can be reached. The second stage must be; the side that failed need not.
func (s *session) inherit(ctx context.Context) error {
	first := s.stages[0]
	first.drained = first.writer.Planned && first.settledTurns >= 0 && first.writer.Turns == first.settledTurns+1
	for _, keeper := range slices.Concat(first.writer.Others, s.keepers()) {
		linked := slices.ContainsFunc(first.writer.Others, func(other site.Site) bool { return other.Name == keeper.Name })
		err := s.inheritFrom(ctx, keeper, linked)
		if err != nil && !linked {
			return fmt.Errorf("read the group's catalog from site %s: %w", keeper.Name, err)
		}
		if err != nil {
			first.drained = false
			slog.Info("going on without the other side's record", "group", s.Name, "site", keeper.Name, "cause", err)
		}
	}
	return nil
}

func (s *session) inheritFrom(ctx context.Context, keeper site.Site, linked bool) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	for i, endpoint := range keeper.Shards {
		err := endpoint.With(ctx, func(conn *pgx.Conn) error {
			version, err := pg.Version(ctx, conn, component)
			if err != nil || version == 0 {
				return err
			}
			open, err := (&shard{control: conn, installed: true}).openParts(ctx, s.Name)
			if err != nil {
				return err
			}
			if linked && len(open) > 0 {
				s.stages[0].drained = false
				s.warnOfDetached(open)
			}
			if i > 0 || version < len(component.Steps) {
				return nil
			}
			return s.copyMemory(ctx, conn, s.home().control)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *session) warnOfDetached(open []openPart) {
	for _, o := range open {
		if o.Detached && o.Name != "" {
			slog.Warn("the other side had copied and detached a partition; drop it once you have compared it with the next stage",
				"group", s.Name, "table", pg.Name{Schema: o.Schema, Name: o.Name})
		}
	}
}

// takeOver follows a handover. A side that has failed may have moved rows on without its link having
// removed them here. So the rows that are due, and that a later stage or the archive has already, are deleted.
func (s *session) takeOver(ctx context.Context) error {
	if s.readOnly || !slices.ContainsFunc(s.stages, func(st *stage) bool { return st.turned }) {
		return nil
	}
	sites := s.stages[:s.lastSite().index+1]
	if err := s.inheritHolds(ctx); err != nil {
		return err
	}
	for _, st := range sites {
		next := s.next(st)
		if next == nil || !st.turned && !next.turned {
			continue
		}
		if err := s.closeParts(ctx, st); err != nil {
			return err
		}
		if st.drained && !next.turned { // the switchover cut no run short, and its link has removed every row that moved
			continue
		}
		s.warn(fmt.Sprintf("stage %s has changed databases; if rows were erased that this one still had, erase them again", st.Name))
		if err := s.removeMoved(ctx, st); err != nil {
			return fmt.Errorf("look in stage %s for rows that the other side had moved: %w", st.Name, err)
		}
	}
	for _, st := range sites {
		_, err := st.shards[0].control.Exec(ctx, "UPDATE waybill.lifecycle_groups SET turns = $2 WHERE name = $1", s.Name, st.writer.Turns)
		if err != nil {
			return err
		}
		st.turned = false
	}
	return nil
}

// closeParts lets the copies of open parts stand. The other side may have relied on them, so no redo may take them back.
func (s *session) closeParts(ctx context.Context, st *stage) error {
	for _, sh := range st.shards {
		open, err := s.livingParts(ctx, sh)
		if err != nil {
			return err
		}
		for _, o := range open {
			if o.Detached {
				continue
			}
			st.drained = false
			if _, err := st.shards[0].control.Exec(ctx, unsettleSQL, s.Name); err != nil {
				return err
			}
			if err := settle(ctx, sh.control, o.ID, 0, false); err != nil {
				return err
			}
		}
	}
	return nil
}

// unsettleSQL makes every session search for moved rows, until one has finished that.
const unsettleSQL = `INSERT INTO waybill.lifecycle_groups (name, turns) VALUES ($1, -1) ON CONFLICT (name) DO UPDATE SET turns = -1`

func (s *session) inheritHolds(ctx context.Context) error {
	if last := s.lastSite(); !last.turned || last.writer.Turns == 0 { // a promoted standby has its receipts
		return nil
	}
	if _, err := s.home().control.Exec(ctx, "UPDATE waybill.lifecycle_holds SET inherited = true WHERE group_name = $1", s.Name); err != nil {
		return err
	}
	return s.readHolds(ctx)
}

func (s *session) removeMoved(ctx context.Context, st *stage) error {
	segments, err := s.discover(ctx, st)
	if err != nil {
		return err
	}
	for _, sh := range st.shards {
		for _, table := range sh.tables {
			var parts []*part
			for _, seg := range segments {
				for _, p := range seg.parts {
					if p.table == table && p.id == 0 && p.obstacle == "" && s.holdOn(st, seg.moments) == nil {
						parts = append(parts, p)
					}
				}
			}
			if err := s.removeMovedFrom(ctx, st, parts); err != nil {
				return err
			}
		}
	}
	return nil
}

// removeMovedFrom takes the parts of one table on one shard.
func (s *session) removeMovedFrom(ctx context.Context, st *stage, parts []*part) error {
	if len(parts) == 0 {
		return nil
	}
	sh, table := parts[0].shard, parts[0].table
	t, err := newTwins(ctx, sh.work, table)
	if err != nil {
		return err
	}
	var moments []segment.Window
	for _, p := range parts {
		for _, fresh := range p.moments().Without(moments) {
			moments = append(moments, fresh)
			if err := s.addLaterStages(ctx, t, st, table.Axis.Points(fresh)); err != nil {
				return err
			}
		}
	}
	shelves, err := s.shelves(ctx)
	for i := 0; i < len(shelves) && err == nil; i++ {
		err = s.addFiles(ctx, t, sh, shelves[i], nil, moments)
	}
	for i := 0; i < len(parts) && err == nil; i++ {
		var removed int64
		if removed, err = t.remove(ctx, parts[i].Partition, parts[i].Window); removed > 0 {
			slog.Info("removed rows that the other side had moved already", "group", s.Name, "part", parts[i].String(), "rows", removed)
		}
	}
	return err
}

func (s *session) addLaterStages(ctx context.Context, t twins, st *stage, window segment.Window) error {
	for _, after := range s.stages[st.index+1:] {
		for _, sh := range after.shards {
			table := sh.tables[t.table.Name]
			if table == nil || after.mirrors(sh, table.Name) {
				continue
			}
			if err := t.add(ctx, sh.control, table.During(window)); err != nil {
				return err
			}
		}
	}
	return nil
}
