package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// prepare connects every stage and readies the later ones for the first one's rows.
func (mg *migration) prepare(ctx context.Context) error {
	first, admitting := mg.stages[0], admission{mg.session}
	if err := mg.connect(ctx, first); err != nil {
		return err
	}
	// The application's writes need these partitions, so no hold and no later stage's outage may delay them.
	if err := errors.Join(mg.premake(ctx), admitting.admit(ctx, first)); err != nil {
		return err
	}
	if err := mg.checkTables(); err != nil {
		return err
	}
	var err error
	if mg.judge, err = newJudge(ctx, mg.session); err != nil {
		return err
	}
	if err := mg.connectLater(ctx); err != nil || !mg.View || mg.readOnly {
		return err
	}
	return mg.keepViews(ctx)
}

// connectAll connects every stage, for a command other than a run.
func (s *session) connectAll(ctx context.Context) error {
	if err := s.Validate(); err != nil {
		return err
	}
	if err := s.connect(ctx, s.stages[0]); err != nil {
		return err
	}
	if err := (admission{s}).admit(ctx, s.stages[0]); err != nil {
		return err
	}
	return s.connectLater(ctx)
}

func (s *session) connectLater(ctx context.Context) error {
	if err := s.trackColumns(ctx); err != nil {
		return err
	}
	for _, st := range s.stages[1:] {
		if err := s.connect(ctx, st); err != nil {
			return err
		}
		if err := (admission{s}).admit(ctx, st); err != nil {
			return err
		}
		if err := s.followAll(ctx, s.stages[st.index-1], st); err != nil {
			return err
		}
		if err := (admission{s}).recordTables(ctx, st); err != nil {
			return err
		}
	}
	if err := s.readHolds(ctx); err != nil {
		return err
	}
	if err := s.takeOver(ctx); err != nil {
		return err
	}
	s.admitted = true
	return nil
}

// checkTables tells one table's absence, which must not stop the others, from that of the whole group.
func (mg *migration) checkTables() error {
	first := mg.stages[0]
	if !slices.ContainsFunc(mg.Tables, func(name pg.Name) bool { return first.holder(name) != nil }) {
		return mg.schemaGone()
	}
	for _, name := range mg.Tables {
		if first.holder(name) == nil {
			mg.report.warn(mg.Name, fmt.Sprintf("site %s has no table %s", first.Site.Name, name))
		}
	}
	for _, column := range slices.Concat(mg.Fields, mg.Entity, []string{mg.Version, mg.ElementID}) {
		if column != "" && !slices.ContainsFunc(mg.Tables, func(name pg.Name) bool {
			holder := first.holder(name)
			return holder != nil && holder.tables[name].Column(column) != nil
		}) {
			mg.report.warn(mg.Name, fmt.Sprintf("no table has a column %s; check fields, entity, version and element_id", pg.Ident(column)))
		}
	}
	return nil
}

func (s *session) schemaGone() error {
	return &pg.UserError{
		What:  "the group's whole schema is gone",
		Cause: fmt.Sprintf("site %s has none of its tables, such as %s", s.stages[0].Site.Name, s.Tables[0]),
		Next:  "check the address and the tables' names, or remove the group",
	}
}

func (s *session) premake(ctx context.Context) error {
	if s.Premake == 0 || s.readOnly {
		return nil
	}
	first := s.stages[0]
	for _, sh := range first.shards {
		for _, table := range sh.tables {
			if !table.UnitKnown {
				return fmt.Errorf("table %s: %w", table.Name, partition.ErrUnit)
			}
			grid, point := table.Axis.Grid(first.Segment), table.Axis.Point(s.now)
			for range s.Premake + 1 {
				cell := grid.Cell(point)
				err := table.Cover(ctx, sh.work, cell)
				if errors.Is(err, partition.ErrManaged) {
					s.report.warn(s.Name, fmt.Sprintf("premake leaves %s on %s alone: %v", table.Name, sh.Name, partition.ErrManaged))
					break
				}
				if errors.Is(err, partition.ErrReferenced) {
					s.report.warn(s.Name, fmt.Sprintf("the rows of seg-%s stay in the default partition on %s: %v", table.Axis.Name(cell), sh.Name, err))
				} else if err != nil {
					return fmt.Errorf("%s: %w", sh.Name, err)
				}
				point = cell.To
			}
		}
	}
	return nil
}

func (s *session) followAll(ctx context.Context, from, to *stage) error {
	if to.Cold() || s.readOnly {
		return nil
	}
	if err := s.renameColumns(ctx, to); err != nil {
		return err
	}
	for _, name := range s.Tables {
		if holder := from.holder(name); holder != nil {
			if err := s.follow(ctx, holder, to, name); err != nil {
				return err
			}
		}
	}
	// The first map needs the types of all the site's keys, which other groups may have yet to bring.
	var err error
	if to.shardMap, err = to.Site.Install(ctx, to.shards[0].control); err != nil {
		var second error
		if to.shardMap, second = to.Site.Install(ctx, s.home().control); second != nil {
			return err
		}
	}
	return nil
}

// follow brings one table of a stage in step with a shard of the stage before.
func (s *session) follow(ctx context.Context, from *shard, to *stage, name pg.Name) error {
	source := from.tables[name]
	for _, sh := range to.shards {
		if target := sh.tables[name]; target != nil && target.Time != source.Time {
			return &pg.UserError{
				What: fmt.Sprintf("table %s on %s is not partitioned by %s, as it is on %s", name, sh.Name, source.Axis.Column, from.Name),
				Next: "give the time column one name in every stage",
			}
		}
		for _, c := range s.histories[name].Columns {
			if target := sh.tables[name]; c.Guessed && target != nil && target.Column(c.Name) == nil {
				s.warn(guess(name, c))
			}
		}
		if err := source.Follow(ctx, from.control, sh.work, s.histories[name]); err != nil {
			return fmt.Errorf("prepare %s on %s: %w", name, sh.Name, err)
		}
		if err := s.readTable(ctx, sh, name); err != nil {
			return err
		}
	}
	return nil
}

// loadMap reads a stage's shard map. Without one, no range can be moving.
func (st *stage) loadMap(ctx context.Context) error {
	m, err := st.Site.Load(ctx)
	if errors.Is(err, site.ErrNoMap) {
		return nil
	}
	if err == nil {
		st.shardMap = m
	}
	return err
}

// moving reports that some of a table's rows are on two shards at once.
func moving(m *site.Map, table pg.Name) bool {
	placed := m.Placed(table)
	return placed != nil && slices.ContainsFunc(placed.Ranges, func(r site.Range) bool { return r.Move != nil })
}
