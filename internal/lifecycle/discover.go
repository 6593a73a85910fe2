package lifecycle

import (
	"context"
	"fmt"
	"slices"
	"time"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/rows"
)

// dueSegment is the parts, of all tables and shards, that cover one interval.
type dueSegment struct {
	name    string
	moments segment.Window
	parts   []*part
}

func (p *part) moments() segment.Window { return p.table.Axis.Moments(p.Window) }

// cutoff is the moment by which a segment must have ended to leave a stage.
// TTLs add up.
func (s *session) cutoff(st *stage) time.Time {
	if st.keepsForEver() {
		return segment.Min
	}
	upTo, months := s.Stages[:st.index+1], 0
	for _, passed := range upTo {
		months += passed.TTLMonths
	}
	cutoff := monthsBefore(s.now.In(s.zone()), months)
	for _, passed := range upTo {
		cutoff = cutoff.Add(-passed.TTL)
	}
	return later(cutoff, segment.Min)
}

// monthsBefore counts as PostgreSQL does: a month before 31 March is the last of February.
func monthsBefore(t time.Time, months int) time.Time {
	if months == 0 {
		return t
	}
	before := t.AddDate(0, -months, 0)
	if before.Day() != t.Day() {
		return before.AddDate(0, 0, -before.Day())
	}
	return before
}

// discover lists, oldest first, the segments that are due or that an earlier run began.
func (s *session) discover(ctx context.Context, st *stage) ([]*dueSegment, error) {
	var parts []*part
	for _, sh := range st.shards {
		open, err := s.livingParts(ctx, sh)
		if err != nil {
			return nil, err
		}
		for _, name := range s.Tables {
			if table := sh.tables[name]; table != nil {
				found, err := s.partsOf(ctx, st, sh, table, open)
				if err != nil {
					return nil, fmt.Errorf("look through %s on %s: %w", name, sh.Name, err)
				}
				for _, p := range found {
					p.mirror = st.mirrors(sh, name)
				}
				parts = append(parts, found...)
			}
		}
	}
	slices.SortStableFunc(parts, func(a, b *part) int { return a.moments().Compare(b.moments()) })
	var segments []*dueSegment
	for _, p := range parts {
		if len(segments) == 0 || !segments[len(segments)-1].moments.Equal(p.moments()) {
			segments = append(segments, &dueSegment{name: p.segment, moments: p.moments()})
		}
		last := segments[len(segments)-1]
		last.parts = append(last.parts, p)
	}
	return segments, nil
}

// livingParts lists a shard's open parts. One whose table somebody has dropped
// is closed, and keeps whatever copies it has.
func (s *session) livingParts(ctx context.Context, sh *shard) ([]openPart, error) {
	open, err := sh.openParts(ctx, s.Name)
	for _, o := range open {
		if o.Name == "" && !s.readOnly && err == nil {
			err = settle(ctx, sh.control, o.ID, 0, false)
		}
	}
	return slices.DeleteFunc(open, func(o openPart) bool { return o.Name == "" }), err
}

func (s *session) partsOf(ctx context.Context, st *stage, sh *shard, table *partition.Table, open []openPart) ([]*part, error) {
	var parts []*part
	for _, o := range open {
		if o.Root == table.Name.String() {
			parts = append(parts, resume(sh, table, o))
		}
	}
	if st.keepsForEver() {
		return parts, nil
	}
	cutoff := table.Axis.Point(s.cutoff(st))
	candidates := slices.DeleteFunc(slices.Clone(table.Partitions), func(p partition.Partition) bool { return p.Window.To.After(cutoff) })
	for _, mixed := range []*partition.Partition{table.Default, table.Adopted()} {
		if mixed == nil || mixed != table.Default && !mixed.Window.To.After(cutoff) {
			continue
		}
		cells, err := table.Cells(ctx, sh.control, rows.Query{From: mixed.Name.SQL(), View: rows.All}, table.Axis.Grid(st.Segment), cutoff)
		if err != nil {
			return nil, err
		}
		for _, cell := range cells {
			candidates = append(candidates, partition.Partition{
				OID: mixed.OID, Name: mixed.Name, Clause: partition.DefaultClause, Window: cell, Unmovable: mixed.Unmovable,
			})
		}
	}
	resumed := slices.Clip(parts)
	for _, c := range candidates {
		if slices.ContainsFunc(resumed, func(p *part) bool { return p.OID == c.OID && (p.whole() || p.Window.Overlaps(c.Window)) }) {
			continue
		}
		p := &part{shard: sh, table: table, Partition: c, segment: table.Axis.Name(c.Window)}
		if c.Unmovable {
			p.obstacle = p.String() + " is a foreign table, or is being detached"
		}
		parts = append(parts, p)
	}
	return parts, nil
}

func resume(sh *shard, table *partition.Table, o openPart) *part {
	p := &part{
		shard: sh, table: table, id: o.ID, segment: o.Segment, archived: o.Archived, copies: o.Copies,
		Partition: partition.Partition{OID: o.OID, Name: pg.Name{Schema: o.Schema, Name: o.Name}, Clause: o.Clause, Window: o.window()},
	}
	attached := slices.ContainsFunc(table.All(), func(c partition.Partition) bool {
		return c.OID == o.OID && (!p.whole() || c.Clause == o.Clause && !c.Unmovable)
	})
	if p.detached = o.Detached && !attached; !attached && !o.Detached {
		p.obstacle = p.String() + " was detached by someone else while it was moving; attach it again as it was, or drop it"
	}
	return p
}

// obstacle says why a segment must stay as it is for now, or is "".
func (mg *migration) obstacle(ctx context.Context, st *stage, seg *dueSegment) (string, error) {
	if h := mg.holdOn(st, seg.moments); h != nil {
		return h.reason(mg.Spec), nil
	}
	for _, p := range seg.parts {
		if p.obstacle != "" {
			return p.obstacle, nil
		}
		if next := mg.next(st); moving(st.shardMap, p.table.Name) || next != nil && moving(next.shardMap, p.table.Name) {
			return fmt.Sprintf("a range of %s is moving between shards", p.table.Name), nil
		}
	}
	if st.index == 0 {
		return "", nil
	}
	// An open part's copy can still be taken back, which it could not if it had moved on.
	for _, sh := range mg.stages[st.index-1].shards {
		open, err := sh.openParts(ctx, mg.Name)
		if err != nil {
			return "", err
		}
		for _, o := range open {
			if slices.ContainsFunc(seg.parts, func(p *part) bool { return p.table.Name.String() == o.Root && p.Window.Overlaps(o.window()) }) {
				return fmt.Sprintf("rows are still arriving from seg-%s on %s", o.Segment, sh.Name), nil
			}
		}
	}
	return "", nil
}
