package unstreamed

import (
	"context"
	"encoding/hex"
	"maps"
	"slices"
	"strconv"
	"strings"

	"waybill/internal/change"
	"waybill/internal/history"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
)

// statementBytes is about how much of the objects' contents one statement takes.
const statementBytes = 4 << 20

// writer makes some of the target's large objects equal to the source's.
type writer struct {
	*stamper
	roles roles

	shortfalls     int
	firstShortfall pg.Finding
}

// batch is the objects of one transaction, and what is to be done to them.
type batch struct {
	list           []*standing
	source, target map[change.OID]*object

	save, remove, create, alter []change.OID
	outcome                     reconcile.Outcome
}

func (w *writer) writeAll(ctx context.Context, list []*standing) (err error) {
	if w.roles == nil {
		if w.roles, err = readRoles(ctx, w.target); err != nil {
			return err
		}
	}
	for some := range slices.Chunk(list, objectsPerBatch) {
		if w.Throttle != nil {
			if err := w.Throttle(ctx, len(some)); err != nil {
				return err
			}
		}
		b := &batch{list: some}
		if err := w.write(ctx, func() error { return w.writeBatch(ctx, b) }); err != nil {
			return err
		}
		w.outcome.Add(b.outcome)
	}
	return nil
}

func (w *writer) writeBatch(ctx context.Context, b *batch) error {
	for _, step := range []func(context.Context, *batch) error{w.plan, w.save, w.replace, w.alter} {
		if err := step(ctx, b); err != nil {
			return err
		}
	}
	for _, o := range b.list {
		o.carried.finding = w.difference(o.id, b.source[o.id], b.target[o.id])
		if o.carried.finding == nil || o.stamp == "" {
			continue
		}
		if o.foreign {
			o.carried.finding.Detail = "another link has carried an object of this OID"
		}
		if w.shortfalls++; w.shortfalls == 1 {
			w.firstShortfall = *o.carried.finding
		}
	}
	return w.record(ctx, b.list)
}

func (w *writer) plan(ctx context.Context, b *batch) (err error) {
	ids := make([]change.OID, len(b.list))
	for i, o := range b.list {
		ids[i] = o.id
	}
	if b.target, err = describe(ctx, w.target, ids, ids); err != nil {
		return err
	}
	if b.source, err = describe(ctx, w.source, ids, slices.Collect(maps.Keys(b.target))); err != nil {
		return err
	}
	for _, o := range b.list {
		source, target := b.source[o.id], b.target[o.id]
		forbidden := source != nil && !source.Readable || target != nil && (!target.Readable || !target.Owned || o.foreign)
		switch {
		case forbidden || w.difference(o.id, source, target) == nil:
			continue
		case target == nil:
			b.create = append(b.create, o.id)
			b.outcome.Inserted++
		case source == nil:
			b.remove = append(b.remove, o.id)
			b.outcome.Deleted++
		case source.Digest != target.Digest:
			b.remove, b.create = append(b.remove, o.id), append(b.create, o.id)
			b.outcome.Updated++
		}
		if source != nil {
			b.alter = append(b.alter, o.id)
		}
		fromSource := o.carried.stamp != "" && o.carried.stamp != unknownStamp && o.carried.finding == nil
		if !fromSource && slices.Contains(b.remove, o.id) {
			b.save = append(b.save, o.id)
		}
	}
	return nil
}

func (w *writer) save(ctx context.Context, b *batch) error {
	if len(b.save) == 0 {
		return nil
	}
	err := readPieces(ctx, w.target, b.save, func(id change.OID, offset int64, data []byte) error {
		reason := "overwritten"
		if b.source[id] == nil {
			reason = "deleted"
		}
		return w.Saver.Save(history.LargeObjects, reason, map[string]*string{
			"loid": new(nameOf(id)), "owner": &b.target[id].Owner,
			"offset": new(strconv.FormatInt(offset, 10)), "data": new(`\x` + hex.EncodeToString(data)),
		})
	})
	if err != nil {
		return err
	}
	b.outcome.Saved = int64(len(b.save))
	return w.Saver.Sync()
}

func (w *writer) replace(ctx context.Context, b *batch) error {
	if len(b.remove)+len(b.create) == 0 {
		return nil
	}
	_, err := w.target.Exec(ctx, "SELECT count(lo_unlink(id)) FROM unnest($1::oid[]) id", b.remove)
	if err != nil {
		return err
	}
	for _, id := range b.remove {
		delete(b.target, id)
	}
	var ids []change.OID
	var offsets []int64
	var pieces [][]byte
	var size int
	flush := func() error {
		_, err := w.target.Exec(ctx, `SELECT count(lo_put(CASE start WHEN 0 THEN lo_create(id) ELSE id END, start, data))
			FROM unnest($1::oid[], $2::int8[], $3::bytea[]) piece(id, start, data)`, ids, offsets, pieces)
		ids, offsets, pieces, size = nil, nil, nil, 0
		return err
	}
	err = readPieces(ctx, w.source, b.create, func(id change.OID, offset int64, data []byte) error {
		ids, offsets, pieces = append(ids, id), append(offsets, offset), append(pieces, data)
		if size += len(data); size < statementBytes {
			return nil
		}
		return flush()
	})
	if err != nil {
		return err
	}
	if err := flush(); err != nil {
		return err
	}
	return w.reread(ctx, b, b.create)
}

// reread describes some of the target's objects again, whose contents are the source's by now.
func (w *writer) reread(ctx context.Context, b *batch, ids []change.OID) error {
	now, err := describe(ctx, w.target, ids, nil)
	for id, o := range now {
		o.Digest = b.source[id].Digest
		b.target[id] = o
	}
	return err
}

func (w *writer) alter(ctx context.Context, b *batch) error {
	var statements []string
	var altered []change.OID
	for _, id := range b.alter {
		have := b.target[id]
		if sql := alterSQL(have, goal(b.source[id], have, w.Ignore), w.roles); sql != nil {
			statements, altered = append(statements, sql...), append(altered, id)
		}
	}
	if altered == nil {
		return nil
	}
	if _, err := w.target.Exec(ctx, strings.Join(statements, ";")); err != nil {
		return err
	}
	if err := w.reread(ctx, b, altered); err != nil {
		return err
	}
	for _, id := range altered {
		if !slices.Contains(b.create, id) && w.difference(id, b.source[id], b.target[id]) == nil {
			b.outcome.Updated++
		}
	}
	return nil
}
