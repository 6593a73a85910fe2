package lifecycle

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
)

// trackColumns brings each table's history up to date with the first stage.
func (s *session) trackColumns(ctx context.Context) error {
	id := int64(math.MaxInt64)
	if !s.readOnly {
		var err error
		if id, err = s.nextID(ctx); err != nil {
			return err
		}
		s.began = cmp.Or(s.began, id-1)
	}
	column, known := s.Options.AcceptCast, false
	for _, name := range s.Tables {
		if err := s.trackTable(ctx, name, id); err != nil {
			return err
		}
		known = known || s.histories[name].Column(column).Name != ""
	}
	if column != "" && !known {
		return &pg.UserError{What: "no table of the group has a column " + pg.Ident(column), Next: "correct --accept-cast"}
	}
	return nil
}

func (s *session) trackTable(ctx context.Context, name pg.Name, id int64) error {
	var history partition.History
	if s.home().current {
		err := s.home().control.QueryRow(ctx, `SELECT coalesce(
			(SELECT history FROM waybill.lifecycle_columns WHERE group_name = $1 AND root = $2), '{}')`, s.Name, name.String()).Scan(&history)
		if err != nil {
			return err
		}
	}
	s.histories[name] = history
	holder := s.stages[0].holder(name)
	if holder == nil {
		return nil
	}
	database, err := pg.Identity(ctx, holder.control)
	if err != nil {
		return err
	}
	if s.histories[name], err = holder.tables[name].Track(ctx, holder.control, history, database, id); err != nil || s.readOnly {
		return err
	}
	for i, c := range s.histories[name].Columns {
		if c.Name == s.Options.AcceptCast {
			s.histories[name].Columns[i].Accepted = id
		} else if history.Version > 0 {
			s.warnOfChange(name, history, c)
		}
	}
	_, err = s.home().control.Exec(ctx, `INSERT INTO waybill.lifecycle_columns VALUES ($1, $2, $3)
		ON CONFLICT (group_name, root) DO UPDATE SET history = excluded.history`, s.Name, name.String(), s.histories[name])
	return err
}

// warnOfChange says what the rows that have left cannot follow for certain.
func (s *session) warnOfChange(table pg.Name, before partition.History, c partition.TrackedColumn) {
	var old partition.TrackedColumn
	for _, other := range before.Columns {
		if s.histories[table].Present(other.Name, before.LastRenaming()) == c.Name {
			old = other
		}
	}
	files := s.stages[len(s.stages)-1].Cold() || s.Subject != nil
	switch {
	case c.Unknown && !old.Unknown:
		s.warn(fmt.Sprintf("column %s of %s gave each row a value of its own; in rows that had left it is NULL", pg.Ident(c.Name), table))
	case c.Guessed && !old.Guessed:
		s.warn(guess(table, c))
	case old.Name == "" || old.Type == c.Type || !files:
	case partition.Widens(old.Type, c.Type):
		s.warn(fmt.Sprintf("column %s of %s is now %s; rows in files keep their values, whatever a USING clause did to the others",
			pg.Ident(c.Name), table, c.Type))
	default:
		s.warn(s.retypedError(table, c.Name, old.Type, c.Type).Error())
	}
}

// warn says a thing once in a command, in its report if it has one.
func (s *session) warn(text string) {
	if slices.Contains(s.warned, text) {
		return
	}
	if s.warned = append(s.warned, text); s.report != nil {
		s.report.warn(s.Name, text)
	} else {
		slog.Warn(text, "group", s.Name)
	}
}

// renameColumns repeats in a later stage the renamings that it has yet to make.
func (s *session) renameColumns(ctx context.Context, st *stage) error {
	for _, sh := range st.shards {
		err := pg.WithShortLocks(ctx, sh.work, "rename columns", func(tx pgx.Tx) error { return s.renameColumnsOn(ctx, tx, st, sh) })
		if err != nil {
			return fmt.Errorf("%s: %w", sh.Name, err)
		}
	}
	return s.readTables(ctx, st)
}

func (s *session) renameColumnsOn(ctx context.Context, tx pgx.Tx, st *stage, sh *shard) error {
	var followed int64
	if err := tx.QueryRow(ctx, "SELECT followed FROM waybill.lifecycle_groups WHERE name = $1", s.Name).Scan(&followed); err != nil {
		return err
	}
	if st.turned { // its link has brought the earlier ones
		followed = max(followed, s.began)
	}
	last := followed
	for name, history := range s.histories {
		for _, renaming := range history.RenamingsAfter(followed) {
			if last = max(last, renaming.ID); sh.tables[name] == nil {
				continue
			}
			if err := renaming.Rename(ctx, tx, name); err != nil {
				return err
			}
		}
	}
	_, err := tx.Exec(ctx, "UPDATE waybill.lifecycle_groups SET followed = $2 WHERE name = $1 AND followed < $2", s.Name, last)
	return err
}
