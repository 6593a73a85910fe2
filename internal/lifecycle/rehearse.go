package lifecycle

import (
	"context"
	"fmt"
	"time"

	"waybill/internal/lifecycle/partition"
	"waybill/internal/lifecycle/segment"
)

// rehearse counts what run would do, and writes nothing.
func (m *move) rehearse(ctx context.Context) error {
	for _, p := range m.seg.parts {
		if err := m.rehearsePart(ctx, p); err != nil {
			return fmt.Errorf("%s: %w", p, err)
		}
	}
	return nil
}

func (m *move) rehearsePart(ctx context.Context, p *part) (err error) {
	if p.shard.work == nil {
		if p.shard.work, err = dial(ctx, p.shard.Endpoint); err != nil {
			return err
		}
	}
	tx, err := p.snapshot(ctx)
	if err != nil {
		return err
	}
	defer rollback(ctx, tx)
	v, err := m.judge.survey(ctx, tx, m.stage, p)
	if err != nil {
		return err
	}
	m.count(p, v)
	m.tally.dropped = m.tally.dropped || p.whole()
	m.report.Orphans.add(m.Catalog, m.Name, v.orphans)

	doomed := segment.Window{From: segment.Min, To: m.expiresBefore(p.table)}
	if m.moved(p, v) == 0 || !v.first.Before(doomed.To) {
		return nil
	}
	var rows int64
	err = tx.QueryRow(ctx, "SELECT count(*) FROM "+v.movingRows(p).SQL()+" AND "+p.table.Axis.Where(doomed)).Scan(&rows)
	m.tally.RowsExpired += rows
	return err
}

// expiresBefore is the point before which a row is due at every later stage, so that one run moves and deletes it.
func (m *move) expiresBefore(table *partition.Table) time.Time {
	limit := segment.Max
	for _, st := range m.stages[m.stage.index+1:] {
		if st.keepsForEver() {
			return segment.Min
		}
		cutoff := table.Axis.Point(m.cutoff(st))
		staying := table.Axis.Grid(st.Segment).Cell(cutoff).From
		if holder := st.holder(table.Name); holder != nil { // its partitions need not be on the grid
			for _, p := range holder.tables[table.Name].Partitions {
				if p.Window.Contains(cutoff) {
					staying = p.Window.From
					break
				}
				if !p.Window.To.After(cutoff) {
					staying = later(staying, p.Window.To)
				}
			}
		}
		limit = earlier(limit, staying)
	}
	return limit
}
