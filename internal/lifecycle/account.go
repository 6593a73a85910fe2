package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/blob"
	"waybill/internal/fault"
	"waybill/internal/lifecycle/archive"
	"waybill/internal/lifecycle/cold"
	"waybill/internal/lifecycle/segment"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/rows"
)

// accountant gives a part's rows a place outside their stage: the next stage, or the archive.
type accountant struct{ *session }

// account makes sure that every row of a survey, but for the gaps, exists
// outside its stage exactly once or is counted as discarded.
func (ac accountant) account(ctx context.Context, tx pgx.Tx, st *stage, p *part, v *survey) error {
	if err := ac.begin(ctx, p); err != nil {
		return err
	}
	if err := ac.archiveOrphans(ctx, tx, st, p, v); err != nil {
		return &pg.UserError{What: "cannot archive the orphans", Next: "the segment stays; mend the archive and run again", Err: err}
	}
	if err := ac.countOrphans(ctx, p, v.orphans); err != nil {
		return err
	}
	if err := fault.At(ctx, "archived"); err != nil {
		return err
	}
	next := ac.next(st)
	if next == nil || p.mirror {
		return nil
	}
	cells, err := cellsOf(ctx, tx, p, v, next.Segment)
	if err != nil {
		return err
	}
	task := progress.Start(ctx, fmt.Sprintf("%s seg-%s: %s to %s", ac.Name, p.segment, p, next.Name), v.moving, progress.Rows)
	defer task.Done()
	var copied int64
	if next.Cold() {
		copied, err = ac.export(ctx, tx, next, p, v, cells, task)
	} else {
		copied, err = ac.load(ctx, next, shipment{
			id: fmt.Sprintf("part %016x", p.id), table: p.table.Name, window: p.Window, cells: cells,
			conn: tx.Conn(), rows: v.movingRows(p), columns: v.relation.Columns, task: task,
		})
	}
	if err == nil && copied != v.moving {
		err = fmt.Errorf("stage %s took %d of its %d rows", next.Name, copied, v.moving)
	}
	if err != nil {
		return err
	}
	return fault.At(ctx, "copied")
}

// cellsOf lists the next stage's segments that a part's rows go to.
func cellsOf(ctx context.Context, tx pgx.Tx, p *part, v *survey, length segment.Length) ([]segment.Window, error) {
	if v.moving == 0 {
		return nil, nil
	}
	grid := p.table.Axis.Grid(length)
	switch first, last := grid.Cell(v.first), grid.Cell(v.last); {
	case first.Equal(last):
		return []segment.Window{first}, nil
	case first.To.Equal(last.From) && v.gaps == 0:
		return []segment.Window{first, last}, nil
	}
	return p.table.Cells(ctx, tx, v.movingRows(p), grid, segment.Max)
}

// export writes a file for each cell, and removes those of an earlier pass that it has not replaced.
func (ac accountant) export(ctx context.Context, tx pgx.Tx, to *stage, p *part, v *survey, cells []segment.Window, task progress.Task) (int64, error) {
	axis := p.table.Axis
	var total int64
	var keys []string
	for _, key := range p.copies {
		if err := blob.Tidy(to.store, key); err != nil {
			return 0, err
		}
	}
	for _, cell := range cells {
		key := cold.Key(ac.Name, p.table.Name, axis.Name(cell), p.id)
		if err := p.announce(ctx, key); err != nil {
			return 0, err
		}
		file := cold.Export{
			Group: ac.Name, Table: p.table.Name, Segment: axis.Moments(cell), Progress: task,
			Conn: tx.Conn(), Columns: v.relation.Columns, Rows: v.movingRows(p),
		}
		if len(cells) > 1 {
			file.Rows = file.Rows.And(rows.Condition(axis.Where(cell)))
		}
		if err := ac.forget(ctx, to.shelf(), key); err != nil {
			return 0, err
		}
		written, err := file.Write(ctx, to.store, key)
		if err != nil {
			return 0, err
		}
		if err := ac.record(ctx, to.shelf(), coldFile(key, axis.Name(cell), p.id, written)); err != nil {
			return 0, err
		}
		total, keys = total+written.Rows, append(keys, key)
	}
	for _, key := range p.copies {
		if !slices.Contains(keys, key) {
			if err := ac.deleteFile(ctx, to.shelf(), key); err != nil {
				return 0, err
			}
		}
	}
	return total, nil
}

func (ac accountant) archiveOrphans(ctx context.Context, tx pgx.Tx, st *stage, p *part, v *survey) error {
	if ac.Options.Policy == Discard || v.orphaned == 0 && !p.archived {
		return nil
	}
	on, err := ac.archiveShelf(ctx)
	if err != nil {
		return err
	}
	a, name := on.archive, archive.Part{Segment: p.segment, Shard: p.shard.index, ID: p.id}
	if err := a.Tidy(name); err != nil {
		return err
	}
	if v.orphaned == 0 {
		return ac.deleteFile(ctx, on, a.Key(name))
	}
	if err := ac.forget(ctx, on, a.Key(name)); err != nil {
		return err
	}
	layout, err := ac.layout(ctx, tx, p, v.relation)
	if err != nil {
		return err
	}
	if err := p.announceArchive(ctx); err != nil {
		return err
	}
	task := progress.Start(ctx, fmt.Sprintf("%s seg-%s: %s to the archive", ac.Name, p.segment, p), v.orphaned, progress.Rows)
	defer task.Done()
	err = a.Write(ctx, name, st.Name, layout, func(yield func([][]byte) error) error {
		result := tx.Conn().PgConn().ExecParams(ctx, "SELECT "+layout.SelectList()+" FROM "+p.rows().SQL()+" AND "+v.isOrphan, nil, nil, nil, nil)
		var err error
		for err == nil && result.NextRow() {
			err = yield(result.Values())
			task.Add(1)
		}
		tag, closeErr := result.Close()
		if err = errors.Join(err, closeErr); err == nil && tag.RowsAffected() != v.orphaned {
			err = fmt.Errorf("read %d of %d orphans", tag.RowsAffected(), v.orphaned)
		}
		return err
	})
	if err != nil {
		return err
	}
	f := file{Archived: true, Key: a.Key(name), Root: p.table.Name.String(), Segment: p.segment, ID: p.id, Rows: v.orphaned}
	f.Starts, f.Ends = p.moments().Seconds()
	if f.SHA256, f.Bytes, err = on.checksum(ctx, f.Key); err != nil {
		return err
	}
	return ac.record(ctx, on, f)
}

// layout takes names and types from the part itself: the registry no longer has them.
func (ac accountant) layout(ctx context.Context, tx pgx.Tx, p *part, relation *pg.Table) (l archive.Layout, err error) {
	l = archive.Layout{
		Table: p.table.Name, Columns: relation.Columns, Axis: p.table.Axis, Time: p.table.Time, Stream: ac.Catalog == Stream,
		Version: ac.Version, ElementID: ac.ElementID, Fields: ac.Fields, Entity: ac.Entity,
	}
	if ac.Subject != nil {
		l.Subject = ac.Subject.Column
	}
	if ac.Series != nil {
		l.Series = ac.Series.Column
	}
	for _, key := range relation.Key {
		l.Key = append(l.Key, key.Column)
	}
	l.Indexed, err = p.Indexed(ctx, tx)
	return l, err
}

// writeManifests brings up to date the manifest of each segment that the parts have touched.
func (ac accountant) writeManifests(ctx context.Context, parts ...*part) error {
	written := map[string]bool{}
	for _, p := range parts {
		if !p.archived || written[p.segment] {
			continue
		}
		written[p.segment] = true
		on, err := ac.archiveShelf(ctx)
		if err == nil {
			err = on.archive.WriteManifest(ctx, p.segment, ac.now)
		}
		if err != nil {
			return &pg.UserError{What: "cannot write the archive's manifest", Next: "the segment stays; mend the archive and run again", Err: err}
		}
	}
	return nil
}
