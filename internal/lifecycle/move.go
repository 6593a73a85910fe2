package lifecycle

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"waybill/internal/fault"
	"waybill/internal/lifecycle/partition"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// attempts is how often a part is redone because it changed while it was moving.
const attempts = 4

// errChanged reports that rows were written between their copy and their removal.
var errChanged = errors.New("it is still being written to")

// move is the work on one segment.
type move struct {
	*session
	judge      *judge
	accountant accountant

	stage *stage
	seg   *dueSegment
	tally *SegmentReport
}

// run accounts for every part, and only then drops any. A gap keeps the
// partitions in place, so there the other rows are deleted one by one.
func (m *move) run(ctx context.Context) error {
	if err := m.removeMirrors(ctx); err != nil {
		return err
	}
	if err := m.visitAll(ctx); err != nil {
		return err
	}
	if err := m.accountant.writeManifests(ctx, m.unsettled()...); err != nil {
		return err
	}
	if err := errors.Join(m.requireSameWriter(ctx, m.stage), m.requireSameWriter(ctx, m.next(m.stage))); err != nil {
		return err
	}
	for _, p := range m.unsettled() {
		var err error
		if m.hasGaps() {
			err = m.visit(ctx, p, true)
		} else {
			err = m.drop(ctx, p)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// visitAll comes back to a part whose keys the next stage has already. After a range
// move, the earlier load of another part may hold them until that is visited.
func (m *move) visitAll(ctx context.Context) error {
	parts := slices.DeleteFunc(slices.Clone(m.seg.parts), func(p *part) bool { return p.mirror })
	for i, first := 0, len(parts); i < len(parts); i++ {
		p := parts[i]
		if err := m.visit(ctx, p, !p.whole() || m.hasGaps()); pg.Code(err) == pg.UniqueViolation && i < first-1 {
			parts = append(parts, p)
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (m *move) hasGaps() bool { return m.tally.SeriesGapRows > 0 }

// unsettled lists the parts that are accounted for, and have yet to leave.
func (m *move) unsettled() []*part {
	return slices.DeleteFunc(slices.Clone(m.seg.parts), func(p *part) bool { return p.accounted == nil })
}

// visit accounts for a part. With sweep, or if it has gaps, it also deletes the rows that it accounted for.
func (m *move) visit(ctx context.Context, p *part, sweep bool) error {
	var err error
	for range attempts {
		err = m.visitOnce(ctx, p, sweep)
		if errors.Is(err, errBehind) {
			if err := m.catchUp(ctx, p); err != nil {
				return err
			}
		} else if !errors.Is(err, errChanged) {
			break
		}
	}
	if err != nil {
		return fmt.Errorf("%s: %w", p, err)
	}
	return nil
}

func (m *move) catchUp(ctx context.Context, p *part) error {
	if err := m.readTables(ctx, m.stage); err != nil {
		return err
	}
	if p.shard.tables[p.table.Name] == nil {
		return &pg.NoTableError{Table: p.table.Name}
	}
	if m.stage.index == 0 {
		if err := m.trackColumns(ctx); err != nil {
			return err
		}
	}
	if err := m.renameColumns(ctx, m.next(m.stage)); err != nil {
		return err
	}
	return m.follow(ctx, p.shard, m.next(m.stage), p.table.Name)
}

func (m *move) visitOnce(ctx context.Context, p *part, sweep bool) error {
	p.accounted = nil
	tx, err := p.snapshot(ctx)
	if err != nil {
		return err
	}
	defer rollback(ctx, tx)
	if err := fault.At(ctx, "snapshot"); err != nil {
		return err
	}
	v, err := m.judge.survey(ctx, tx, m.stage, p)
	if err != nil {
		return err
	}
	if sweep = sweep || v.gaps > 0; sweep && p.detached {
		rollback(ctx, tx)
		if err := m.reattach(ctx, p); err != nil {
			return err
		}
		return m.visitOnce(ctx, p, true)
	}
	if sweep && p.id == 0 && v.moving+v.orphaned == 0 {
		m.count(p, v)
		return nil
	}
	if sweep {
		if err := p.table.RequireUnreferenced(ctx, tx, v.leavingRows(p).SQL()); err != nil {
			return err // before any row is in two stages
		}
	}
	if err := m.accountant.account(ctx, tx, m.stage, p, v); err != nil {
		return err
	}
	if !sweep {
		p.accounted = v
		return nil
	}
	return m.sweep(ctx, tx, p, v)
}

const serializationFailure = "40001"

// sweep deletes in the snapshot that was accounted for. So a later row stays,
// and a row that has changed since fails the transaction.
func (m *move) sweep(ctx context.Context, tx pgx.Tx, p *part, v *survey) error {
	if err := m.accountant.writeManifests(ctx, p); err != nil {
		return err
	}
	if _, err := tx.Exec(ctx, pg.ShortLocksSQL+"; "+partition.Origin.MarkSQL()); err != nil {
		return err
	}
	write := partition.Write{Events: partition.Delete, Partitions: []partition.Partition{p.Partition}, Catalog: p.shard.control}
	removed, err := p.table.Remove(ctx, tx, write, v.leavingRows(p).SQL())
	switch code := pg.Code(err); {
	case code == serializationFailure || pg.Locked(err):
		return errChanged
	case err != nil:
		return err
	case removed != v.moving+v.orphaned:
		return fmt.Errorf("only %d of %d rows were deleted", removed, v.moving+v.orphaned)
	}
	if err := m.requireSameMap(ctx, p.shard.control); err != nil { // the transaction's snapshot is too old to tell
		return err
	}
	if err := settle(ctx, tx, p.id, m.moved(p, v), false); err != nil {
		return err
	}
	if err := tx.Commit(ctx); err != nil {
		return err
	}
	p.id = 0
	m.count(p, v)
	return fault.At(ctx, "settled")
}

// drop detaches a part, compares it once more and drops it. Locking it while
// it is attached would make a late writer the victim of a deadlock.
func (m *move) drop(ctx context.Context, p *part) error {
	if err := m.detach(ctx, p); err != nil {
		return fmt.Errorf("detach %s: %w", p, err)
	}
	if err := fault.At(ctx, "detached"); err != nil {
		return err
	}
	for range attempts {
		err := pg.WithShortLocks(ctx, p.shard.work, "drop "+p.String(), func(tx pgx.Tx) error { return m.dropUnchanged(ctx, tx, p) })
		if err == nil {
			m.count(p, p.accounted)
			p.id, p.detached, p.accounted = 0, false, nil
			m.tally.dropped = true
			return fault.At(ctx, "settled")
		}
		if !errors.Is(err, errChanged) {
			return fmt.Errorf("drop %s: %w", p, err)
		}
		// Late rows. Now that it is detached no more come, so one more pass is enough.
		if err := m.visit(ctx, p, false); err != nil || p.accounted == nil {
			return err
		}
		if err := m.accountant.writeManifests(ctx, p); err != nil {
			return err
		}
	}
	return fmt.Errorf("%s: %w", p, errChanged)
}

func (m *move) dropUnchanged(ctx context.Context, tx pgx.Tx, p *part) error {
	if _, err := tx.Exec(ctx, "LOCK "+p.Name.SQL()); err != nil {
		return err
	}
	now, err := p.fingerprint(ctx, tx)
	if err != nil {
		return err
	}
	if now != p.accounted.fingerprint {
		return errChanged
	}
	if err := settle(ctx, tx, p.id, m.moved(p, p.accounted), true); err != nil {
		return err
	}
	_, err = tx.Exec(ctx, "DROP TABLE "+p.Name.SQL())
	return err
}

func (m *move) detach(ctx context.Context, p *part) error {
	if p.detached {
		return nil
	}
	err := pg.WithShortLocks(ctx, p.shard.work, "detach "+p.String(), func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "ALTER TABLE "+p.table.Name.SQL()+" DETACH PARTITION "+p.Name.SQL()); err != nil {
			return err
		}
		if err := m.requireSameMap(ctx, tx); err != nil {
			return err
		}
		return p.markDetached(ctx, tx, true)
	})
	p.detached = err == nil
	return err
}

// requireSameMap fails if a range move began during the run, which may have copied rows to another shard.
func (m *move) requireSameMap(ctx context.Context, q pg.Querier) error {
	now, err := site.ReadMap(ctx, q, m.stage.Site)
	switch {
	case errors.Is(err, site.ErrNoMap):
		return nil
	case err == nil && now.Version() > m.stage.shardMap.Version():
		return errors.New("the shard map changed during the run; run again")
	}
	return err
}

func (m *move) reattach(ctx context.Context, p *part) error {
	err := pg.WithShortLocks(ctx, p.shard.work, "attach "+p.String(), func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, partition.Origin.MarkSQL()); err != nil {
			return err
		}
		if err := p.table.Attach(ctx, tx, p.Partition); err != nil {
			return err
		}
		return p.markDetached(ctx, tx, false)
	})
	if err != nil {
		return fmt.Errorf("%s is detached with all of its rows, and could not be attached again: %w", p, err)
	}
	p.detached = false
	return nil
}

func (p *part) markDetached(ctx context.Context, tx pgx.Tx, detached bool) error {
	_, err := tx.Exec(ctx, "UPDATE waybill.lifecycle_parts SET detached = $2 WHERE id = $1", p.id, detached)
	return err
}

// abandon puts back whatever is detached, so that a segment which stays can be read.
func (m *move) abandon(ctx context.Context) error {
	ctx, cancel := afterwards(ctx)
	defer cancel()
	var err error
	for _, p := range m.seg.parts {
		if p.detached {
			err = errors.Join(err, m.reattach(ctx, p))
		}
	}
	return err
}

// moved is how many of a survey's rows go to another stage.
func (m *move) moved(p *part, v *survey) int64 {
	if m.next(m.stage) == nil || p.mirror {
		return 0
	}
	return v.moving
}

// count reports a part whose fate is final for this run.
func (m *move) count(p *part, v *survey) {
	if p.mirror {
		return
	}
	m.tally.RowsMoved += m.moved(p, v)
	m.tally.RowsExpired += v.moving - m.moved(p, v)
	m.tally.OrphanRows += v.orphaned
	if m.tally.SeriesGapRows += v.gaps; v.gaps == 0 {
		return
	}
	const shown = 5
	examples := strings.Join(v.missingSeries[:min(shown, len(v.missingSeries))], ", ")
	m.tally.Reason = fmt.Sprintf("series-index gap: %d rows belong to series that are missing from %s, such as %s; they move when their series exists again",
		m.tally.SeriesGapRows, m.Series.Table, examples)
}
