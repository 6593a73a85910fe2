package lane

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/history"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// A lane that keeps no history has no recorder, and this file only purges what it once kept.

func (l *Lane) openHistory(ctx context.Context) (err error) {
	s := l.Source
	l.alignedAt = l.Stored().ShipTime
	if s.Link.HistoryMS != 0 {
		l.Mirror.BeforeLoss = l.keep
		if err := l.purgeLeafless(ctx); err != nil {
			return err
		}
	}
	if s.Link.HistoryMS < 0 {
		return history.Suspend(ctx, l.Conn, s.Key.Link, s.Key.Source, l.Stored().Last.Time)
	}
	if !s.Link.KeepsHistory() {
		return nil
	}
	// Without a file every source is called "source", even after a switchover.
	name := s.Endpoint.Name
	if s.Link.Name == "" {
		name = s.Key.Source[:8]
	}
	own := history.Lane{Link: s.Key.Link, Key: s.Key.Source, Source: name, Keep: s.Link.HistoryKeep(), Omissions: omissions(s.Link.Row)}
	if l.recorder, err = history.Open(ctx, l.Conn, own, l.Stored().Last.Time); err != nil {
		return err
	}
	l.recorder.Begin = func(ctx context.Context) error {
		_, err := l.writer.Write(ctx, l.head(), nil)
		return err
	}
	return nil
}

// purgeLeafless is for a table whose partitions have all been dropped. To omit its column destroys no value, so keep would not hear of it.
func (l *Lane) purgeLeafless(ctx context.Context) error {
	for _, rule := range l.Source.Link.Ruled.Active() {
		root := pg.Name{Schema: rule.Schema, Name: rule.Table}
		if slices.ContainsFunc(l.Leaves(), func(leaf schema.Leaf) bool { return leaf.Root == root }) {
			continue
		}
		for _, column := range rule.Omit {
			if err := history.Purge(ctx, l.Conn, history.Loss{Table: root, Column: column}, root, l.Stored().Last.Time); err != nil {
				return err
			}
		}
	}
	return nil
}

func omissions(link state.Row) (list []string) {
	for _, rule := range link.Ruled.Active() {
		if rule.Where != "" {
			list = append(list, "a rule left out some rows of "+pg.Name{Schema: rule.Schema, Name: rule.Table}.String())
		}
	}
	if len(link.Included)+len(link.Excluded) > 0 {
		list = append(list, "the link left some tables out")
	}
	return list
}

// records reports whether the lane keeps a table's history. One that is on every target shard has it on the first.
func (l *Lane) records(leaf schema.Leaf) bool {
	return l.recorder != nil && (l.Index == 0 || l.Source.Layout.OnTarget(leaf) != nil)
}

// keep sets aside the values that DDL is about to destroy, unless this change of schema has done so already.
func (l *Lane) keep(ctx context.Context, loss schema.Loss) error {
	leaves := l.Leaves()
	at := slices.IndexFunc(leaves, func(leaf schema.Leaf) bool { return leaf.Name == loss.Table })
	if at >= 0 && loss.Column != "" && !l.Source.Layout.Rule(leaves[at]).Carries(loss.Column) {
		return history.Purge(ctx, l.Conn, history.Loss(loss), leaves[at].Root, l.Stored().Last.Time)
	}
	if l.recorder == nil || at >= 0 && !l.records(leaves[at]) {
		return nil
	}
	if l.kept[loss] || loss.Column != "" && l.kept[schema.Loss{Table: loss.Table}] {
		return nil
	}
	if l.kept == nil {
		l.kept = map[schema.Loss]bool{}
	}
	l.kept[loss] = true
	behind := at >= 0 && l.Stored().IsStale(leaves[at].OID)
	return l.recorder.Keep(ctx, history.Loss(loss), behind)
}

// keepRewritten is for DDL that gave rows new values on the source. The target gets those by a reconcile, and no DDL need announce it.
func (l *Lane) keepRewritten(ctx context.Context, events []schema.Event) error {
	for _, e := range events {
		if leaf, known := l.Mirror.Table(e.Rewritten); known && l.records(leaf) && !l.Stored().IsStale(leaf.OID) {
			if err := l.keep(ctx, schema.Loss{Table: leaf.Name}); err != nil {
				return err
			}
		}
	}
	return nil
}

// noteConverted is for such DDL that only a comparison of catalogs has found. It came before now, by either clock.
func (l *Lane) noteConverted(ctx context.Context, tables []change.OID) error {
	at := slices.MaxFunc([]time.Time{time.Now(), l.Stored().Last.Time}, time.Time.Compare)
	for _, table := range tables {
		if leaf, known := l.Mirror.Table(table); known && l.records(leaf) {
			err := l.recorder.StoreGap(ctx, history.Gap{
				Since: &at, Until: at, Tables: []string{leaf.Name.String()}, Converted: leaf.Name.SQL(),
				Reason: "a comparison of the schemas found that the table was rewritten or converted",
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// KeepsHistory reports whether the lane does.
func (l *Lane) KeepsHistory() bool { return l.recorder != nil }

// streamed is how far the lane has the history of its own source, which a range from another shard does not shorten.
func (l *Lane) streamed() time.Time {
	return slices.MaxFunc([]time.Time{l.Stored().ShipTime, l.streamedUntil}, time.Time.Compare)
}

// NoteGap records that the lane has reached a snapshot without the stream, for all of its tables.
// It follows the Saving that did so.
func (l *Lane) NoteGap(ctx context.Context, snapshot *source.Snapshot, reason string) error {
	if l.recorder == nil {
		return nil
	}
	gap := history.Gap{Until: snapshot.Time, Reason: l.Storable(reason), File: l.savedIn}
	if shipped := l.streamed(); !shipped.IsZero() {
		gap.Since = &shipped
	}
	l.alignedAt = snapshot.Time
	return l.recorder.StoreGap(ctx, gap)
}

// NoteReconciled is NoteGap for some tables. known says that the lane has held its ship time since they left the stream.
func (l *Lane) NoteReconciled(ctx context.Context, snapshot *source.Snapshot, tables []schema.Leaf, known bool) error {
	if l.recorder == nil || len(tables) == 0 {
		return nil
	}
	since := l.alignedAt
	if known {
		since = l.streamed()
	}
	gap := history.Gap{Since: &since, Until: snapshot.Time, Reason: "tables were compared with the source, and not streamed"}
	for _, leaf := range tables {
		gap.Tables = append(gap.Tables, leaf.Name.String())
	}
	l.alignedAt = snapshot.Time
	return l.recorder.StoreGap(ctx, gap)
}

// startHistory begins a transaction that the lane applies.
func (b *batcher) startHistory(ctx context.Context, txn change.Txn) error {
	r := b.lane.recorder
	r.Start(txn)
	b.truncated = b.truncated[:0]
	if b.writing() || r.Pending() {
		return nil
	}
	return r.Tend(ctx)
}

// record must come before a change joins the batch.
func (b *batcher) record(ctx context.Context, t *history.Table, c change.Change) error {
	if c.Op == change.Truncate {
		return b.recordTruncate(ctx, t)
	}
	if err := b.makeRoom(ctx, t); err != nil {
		return err
	}
	b.lane.recorder.Add(t, c)
	return nil
}

// makeRoom writes the batch, unless the recorder admits a change to a table's rows into it.
func (b *batcher) makeRoom(ctx context.Context, t *history.Table) error {
	b.truncated = b.truncated[:0]
	if b.lane.recorder.Admits(t) {
		return nil
	}
	return b.write(ctx)
}

// recordTruncate first has the target catch up. The tables of one statement stay together, as their foreign keys demand.
func (b *batcher) recordTruncate(ctx context.Context, t *history.Table) error {
	if len(b.truncated) == 0 || slices.Contains(b.truncated, t) {
		if err := b.write(ctx); err != nil {
			return err
		}
	}
	b.truncated = append(b.truncated, t)
	return rejection(b.lane.recorder.Truncate(ctx, t))
}

// seal must come before the batch is written. It returns the statements that store its history.
func (b *batcher) seal(ctx context.Context) ([]apply.Statement, error) {
	if b.lane.recorder == nil {
		return nil, nil
	}
	b.truncated = b.truncated[:0]
	pages, err := b.lane.recorder.Seal(ctx)
	statements := make([]apply.Statement, len(pages))
	for i, s := range pages {
		statements[i] = apply.Statement(s)
	}
	return statements, rejection(err)
}

func (l *Lane) tailAfter(pages []apply.Statement) []apply.Statement {
	if len(pages) == 0 {
		return l.tail()
	}
	return append(pages, l.tail()...)
}

// rejection blocks the lane for a key or a right that the write would have been refused for too.
func rejection(err error) error {
	unread, ok := errors.AsType[*history.ReadError](err)
	if code := pg.Code(err); ok && (strings.HasPrefix(code, "22") || strings.HasPrefix(code, "42")) {
		return &apply.RejectedError{Table: unread.Table, Err: unread.Err}
	}
	return err
}
