package lifecycle

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/lifecycle/registry"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// judge says which subjects and series are gone. It is asked only after the
// rows in question have been read, so what it then reads is newer than they are.
type judge struct {
	session  *session
	subjects *registry.List // nil if each table is a subject
	series   *registry.List

	// A measure's registry is read once. Rows of transactions from horizons on may be newer than that.
	snapshot *registry.Snapshot
	horizons map[*shard]int64

	// The subjects that this run has met, those of them that are newly missing, and the last run's orphans.
	seen, vanished, earlier map[string]bool
}

func newJudge(ctx context.Context, s *session) (j *judge, err error) {
	j = &judge{session: s, seen: map[string]bool{}, vanished: map[string]bool{}}
	if j.subjects, err = j.openList(ctx, s.Subject); err != nil {
		return nil, err
	}
	j.series, err = j.openList(ctx, s.Series)
	return j, err
}

func (j *judge) openList(ctx context.Context, l *Lookup) (*registry.List, error) {
	if l == nil {
		return nil, nil
	}
	first := j.session.stages[0]
	list := &registry.List{Table: l.Table, Key: l.Key, Placed: first.places(l.Table)}
	for _, sh := range first.shards {
		list.Shards = append(list.Shards, sh.control)
	}
	return list, list.Open(ctx)
}

// places reports whether a table is spread over the stage's shards. The map, if there is one, follows renames.
func (st *stage) places(table pg.Name) bool {
	lists := func(p site.Placement) bool { return slices.Contains(p.Tables, table) }
	return st.shardMap.Placed(table) != nil || slices.ContainsFunc(st.Site.Placements, lists)
}

// missingSubjects returns those of a part's subjects that are gone. tx is the snapshot that they were found in.
func (j *judge) missingSubjects(ctx context.Context, tx pgx.Tx, p *part, subjectSQL string, names []string) ([]string, error) {
	switch {
	case len(names) == 0:
		return nil, nil
	case j.subjects == nil:
		return j.missingTable(ctx, p.table.Name)
	case j.session.Catalog == Stream:
		return j.subjects.Missing(ctx, names)
	}
	if j.snapshot != nil {
		gone, err := j.snapshot.Missing(ctx, names)
		if err != nil || len(gone) == 0 {
			return nil, err
		}
		if newer, err := j.anyNewer(ctx, tx, p, among(subjectSQL, gone)); err != nil || !newer {
			return gone, err
		}
	}
	if err := j.readRegistry(ctx); err != nil {
		return nil, err
	}
	return j.snapshot.Missing(ctx, names)
}

func (j *judge) readRegistry(ctx context.Context) (err error) {
	j.snapshot, j.horizons = nil, map[*shard]int64{}
	for _, st := range j.session.stages {
		for _, sh := range st.shards {
			var horizon int64
			if err := sh.control.QueryRow(ctx, "SELECT pg_snapshot_xmin(pg_current_snapshot())::text::int8").Scan(&horizon); err != nil {
				return fmt.Errorf("%s: %w", sh.Name, err)
			}
			j.horizons[sh] = horizon
		}
	}
	j.snapshot, err = j.subjects.Snapshot(ctx)
	return err
}

// anyNewer reports whether some rows may have been written since the registry was read.
func (j *judge) anyNewer(ctx context.Context, tx pgx.Tx, p *part, condition string) (newer bool, err error) {
	err = tx.QueryRow(ctx, "SELECT EXISTS (SELECT FROM "+p.rows().SQL()+" AND "+condition+
		" AND ((xmin::text::int8 - $1) & 4294967295) < pg_snapshot_xmax(pg_current_snapshot())::text::int8 - $1)", j.horizons[p.shard]).Scan(&newer)
	return newer, err
}

// missingTable judges a table that is its own subject by the first stage's catalogs.
func (j *judge) missingTable(ctx context.Context, name pg.Name) ([]string, error) {
	others := false
	for _, sh := range j.session.stages[0].shards {
		tables, err := pg.LoadTables(ctx, sh.control, j.session.Tables...)
		if err != nil || tables[name] != nil {
			return nil, err
		}
		others = others || len(tables) > 0
	}
	if !others {
		return nil, j.session.schemaGone()
	}
	return []string{name.String()}, nil
}
