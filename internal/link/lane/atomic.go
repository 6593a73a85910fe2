package lane

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"waybill/internal/apply"
	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/task"
)

// spansShards reports a batch that must commit on several shards or on none.
func (w *Worker) spansShards() bool {
	writers := 0
	for _, b := range w.batchers {
		if b.writing() {
			writers++
		}
	}
	return writers > 1
}

// commitAtomically writes and prepares in shard order, so that readers cannot
// deadlock. The first shard's commit is the decision, and its cursor records it.
func (w *Worker) commitAtomically(ctx context.Context) error {
	first, decision := w.batchers[0], rand.Text()
	prepared := slices.DeleteFunc(slices.Clone(w.batchers[1:]), func(b *batcher) bool { return !b.writing() })
	for _, b := range slices.Concat(w.batchers[:1], prepared) {
		if err := b.write(ctx); err != nil {
			return b.explain(ctx, err)
		}
	}
	name := func(l *Lane) string { return pg.Literal(l.Source.Key.PreparedName(l.Index, decision)) }
	for _, b := range prepared {
		if err := b.lane.writer.Finish(ctx, b.lane.tail(), "PREPARE TRANSACTION "+name(b.lane)); err != nil {
			return fmt.Errorf("prepare on %s: %w", b.lane.Target.Name, err)
		}
	}
	// Once anything is prepared, finishing is quicker than leaving it to a successor.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), state.CommandPatience)
	defer cancel()
	first.lane.Note(cursor.Decided(decision))
	if err := first.lane.writer.Finish(ctx, append(first.lane.tail(), apply.Statement{SQL: job.Durably}), "COMMIT"); err != nil {
		return fmt.Errorf("commit on %s: %w", first.lane.Target.Name, err)
	}
	first.committed()
	return errors.Join(task.Each(prepared, func(_ int, b *batcher) error {
		if _, err := b.lane.Conn.Exec(ctx, "COMMIT PREPARED "+name(b.lane)); err != nil {
			return fmt.Errorf("commit on %s: %w", b.lane.Target.Name, err)
		}
		b.committed()
		return nil
	})...)
}
