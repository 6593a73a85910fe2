package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
)

// Adopted is the result of Adopt.
type Adopted struct {
	Group     string         `json:"group"`
	DryRun    bool           `json:"dry_run,omitempty"`
	Tables    []AdoptedTable `json:"tables"`
	Obstacles []string       `json:"obstacles"` // what must change first
	Warnings  []string       `json:"warnings,omitempty"`
}

// AdoptedTable is one table on one shard.
type AdoptedTable struct {
	Table     string     `json:"table"`
	Shard     string     `json:"shard"`
	Already   bool       `json:"already"`             // it was partitioned before
	Partition string     `json:"partition,omitempty"` // has the old rows
	Until     *time.Time `json:"until,omitempty"`     // and takes new ones up to this time
}

// Adopt turns the first stage's plain tables into partitioned ones, while the application writes.
// It changes none of them unless it can change all, and can be run again after any failure.
func Adopt(ctx context.Context, spec Spec) (Adopted, error) {
	result := Adopted{Group: spec.Name, DryRun: spec.Options.DryRun, Tables: []AdoptedTable{}, Obstacles: []string{}}
	if err := spec.Validate(); err != nil {
		return result, err
	}
	s := newSession(spec, spec.Options.DryRun)
	defer s.close(ctx)
	s.adopting, s.report = true, newReport(s.now, spec.Options)
	first := s.stages[0]
	if err := s.connect(ctx, first); err != nil {
		return result, err
	}
	if err := s.findObstacles(ctx, &result); err != nil || len(result.Obstacles) > 0 {
		return result, err
	}
	for _, sh := range first.shards {
		for _, name := range s.Tables {
			table, err := s.adopt(ctx, sh, name)
			if err != nil {
				return result, fmt.Errorf("adopt %s on %s: %w", name, sh.Name, err)
			}
			result.Tables = append(result.Tables, table)
		}
	}
	if s.Premake == 0 {
		s.report.warn(s.Name, "nothing makes partitions ahead, so new rows will gather in the default partition; set premake and a schedule")
	}
	err := errors.Join(s.premake(ctx), s.nameEndless(ctx, first))
	result.Warnings = s.report.Warnings
	return result, err
}

func (s *session) plain(name pg.Name) partition.Plain {
	return partition.Plain{Name: name, Time: s.Time, Reading: partition.Reading{Zone: s.zone(), Unit: s.Epoch}}
}

func (s *session) findObstacles(ctx context.Context, result *Adopted) error {
	first := s.stages[0]
	for _, sh := range first.shards {
		for _, name := range s.Tables {
			if table := sh.tables[name]; table != nil {
				if s.Time != "" && table.Time != s.Time {
					s.report.warn(s.Name, fmt.Sprintf("%s is partitioned by %s, and ages by that column", name, table.Axis.Column))
				}
				continue
			}
			if s.Time == "" {
				return &pg.UserError{What: fmt.Sprintf("group %s does not say which column of %s is its time", s.Name, name), Next: "name it in the file, as in time: created_at"}
			}
			obstacles, err := s.plain(name).Obstacles(ctx, sh.control)
			if err != nil {
				return fmt.Errorf("%s: %w", sh.Name, err)
			}
			if first.shardMap.Placed(name) != nil {
				obstacles = append(obstacles, "it is in the site's shard map, which would go on guarding only the old rows; partition it before you shard it")
			}
			for _, obstacle := range obstacles {
				result.Obstacles = append(result.Obstacles, fmt.Sprintf("%s on %s: %s", name, sh.Name, obstacle))
			}
		}
	}
	return nil
}

func (s *session) adopt(ctx context.Context, sh *shard, name pg.Name) (AdoptedTable, error) {
	shown := AdoptedTable{Table: name.String(), Shard: sh.Name, Already: sh.tables[name] != nil}
	if s.readOnly {
		return shown, nil
	}
	length := s.stages[0].Segment
	if !shown.Already {
		if err := s.plain(name).Adopt(ctx, sh.work, length, s.now); err != nil {
			return shown, errors.Join(err, s.abandonAdoption(ctx, sh, name))
		}
		if err := s.readTable(ctx, sh, name); err != nil {
			return shown, err
		}
	}
	table := sh.tables[name]
	if table.Adopted() == nil {
		return shown, nil
	}
	old := *table.Adopted()
	shown.Partition, shown.Until = old.Name.String(), finite(table.Axis.Moment(old.Window.To))
	if shown.Until != nil && shown.Until.After(s.now.Add(2*length.Longest()).AddDate(0, 1, 0)) {
		s.report.warn(s.Name, fmt.Sprintf("%s has a row so far ahead that it takes all new rows until %s, and cannot expire before then",
			old.Name, shown.Until.Format(time.DateOnly)))
	}
	if shown.Until != nil && !shown.Already {
		if err := table.Cover(ctx, sh.work, table.Axis.Grid(length).Cell(old.Window.To)); err != nil {
			return shown, err
		}
	}
	return shown, table.IndexTime(ctx, sh.work, old)
}

func (s *session) refusePlain(ctx context.Context, sh *shard, name pg.Name) error {
	refusal := &pg.UserError{What: fmt.Sprintf("table %s on %s is not partitioned by range on a time column", name, sh.Name)}
	switch {
	case !slices.Contains(s.stages[0].shards, sh):
		refusal.Next = "partition it as the first stage's is, or drop it and let Waybill create it"
	case s.Time == "":
		refusal.Next = "name that column in the group, as in time: created_at, and run " + s.Command("adopt")
	default:
		refusal.Next = "to partition it while it is in use, run " + s.Command("adopt")
	}
	if s.readOnly {
		return refusal
	}
	return errors.Join(refusal, s.abandonAdoption(ctx, sh, name))
}

// abandonAdoption uses a new session, since an interruption has closed the one that was at work.
func (s *session) abandonAdoption(ctx context.Context, sh *shard, name pg.Name) error {
	ctx, cancel := afterwards(ctx)
	defer cancel()
	err := sh.With(ctx, func(conn *pgx.Conn) error { return s.plain(name).Abandon(ctx, conn) })
	if err != nil {
		return &pg.UserError{
			What: "the check waybill_adoption may still be on " + name.String() + ", where it will turn rows away from tomorrow on",
			Next: "drop it, or run " + s.Command("adopt"), Err: err,
		}
	}
	return nil
}

// nameEndless warns of the rows that no ttl will ever reach.
func (s *session) nameEndless(ctx context.Context, st *stage) error {
	for _, sh := range st.shards {
		for _, name := range s.Tables {
			if table := sh.tables[name]; table != nil && !st.keepsForEver() {
				if err := s.nameEndlessIn(ctx, sh, table); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

const endless = "it has no upper bound, so it can never expire"

func (s *session) nameEndlessIn(ctx context.Context, sh *shard, table *partition.Table) error {
	for _, p := range table.All() {
		var found bool
		why, where := endless, "true"
		switch {
		case p.Clause == partition.DefaultClause && !table.Column(table.Time).NotNull:
			why, where = "some of its rows have no time, so they can never expire", table.Axis.Column+" IS NULL"
		case p.Clause == partition.DefaultClause || p.Window.To.Before(segment.Max) || p.Unmovable:
			continue
		default:
			found = p.Window.From.Before(s.now)
		}
		if err := sh.control.QueryRow(ctx, "SELECT $1 OR EXISTS (SELECT FROM "+p.Name.SQL()+" WHERE "+where+")", found).Scan(&found); err != nil {
			return err
		}
		if found {
			s.report.warn(s.Name, fmt.Sprintf("partition %s on %s: %s", p.Name, sh.Name, why))
		}
	}
	return nil
}

// packAdopted gives back the space of the rows that have left an adopted partition. A failure costs only that space.
func (mg *migration) packAdopted(ctx context.Context, st *stage) {
	if mg.readOnly || st.index > 0 { // in a later stage, an open part's load is found by its rows' xmin
		return
	}
	for _, sh := range st.shards {
		for _, table := range sh.tables {
			old := table.Adopted()
			// A release finds its rows by their xmin too, which packing would change.
			if old == nil || old.Unmovable || mg.holdOn(st, table.Axis.Moments(old.Window)) != nil {
				continue
			}
			sh.unwatch()
			if err := table.Pack(ctx, sh.work, *old); err != nil {
				mg.report.warn(mg.Name, fmt.Sprintf("cannot give back the free space of %s on %s yet: %v; the next run tries again", old.Name, sh.Name, err))
			}
		}
	}
}
