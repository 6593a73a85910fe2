package link

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
)

// blockedError is a transaction that the target rejects.
type blockedError struct{ reason string }

func (e *blockedError) Error() string { return e.reason }

// explain turns the target's refusal of a batch into a stored way forward.
// First the lane reads the batch again and applies it one transaction at a
// time, which finds the culprit and ships everything before it. Then it blocks.
func (l *lane) explain(ctx context.Context, err error) error {
	rejected, byRow := errors.AsType[*apply.RejectedError](err)
	_, byShape := errors.AsType[*apply.MismatchError](err)
	_, byDDL := errors.AsType[ddlError](err)
	if !byRow && !byShape && !byDDL || pg.Unavailable(err) || passing(err) || ctx.Err() != nil {
		return err
	}
	if l.txn.LSN == unplaced {
		return fmt.Errorf("%w: %w", errOverlapEnded, err)
	}
	if err := l.rewind(ctx); err != nil {
		return err
	}
	outcome := fmt.Errorf("%w: %w", errRestart, err)
	switch unlogged, checkErr := l.schemaMovedUnlogged(ctx); {
	case checkErr != nil:
		return checkErr
	case unlogged && byRow:
		l.record.markStale(rejected.Source)
	case l.record.CarefulUntil != 0:
		l.record.CarefulUntil = l.txn.LSN
		l.record.Blocked = l.storable(fmt.Sprintf("%s rejects the transaction at %s: %v", l.target.Name, l.txn.LSN, cause(err, rejected)))
		outcome = &blockedError{l.spec.adviseBlocked(l.record.Blocked)}
	default:
		l.record.CarefulUntil = l.txn.LSN
	}
	if err := l.save(ctx); err != nil {
		return err
	}
	return outcome
}

func cause(err error, rejected *apply.RejectedError) error {
	if rejected != nil {
		return rejected
	}
	return err
}

// rewind takes the lane back to its stored position.
func (l *lane) rewind(ctx context.Context) error {
	if err := l.writer.Rollback(ctx); err != nil {
		return err
	}
	return l.reload(ctx)
}

// distrust gives up on a stream in mid-batch, and stores that a recovery is due.
func (l *lane) distrust(ctx context.Context, reason string) error {
	if err := l.rewind(ctx); err != nil {
		return err
	}
	l.record.Recovery = reason
	return errors.Join(l.save(ctx), fmt.Errorf("%s: %w", reason, errRestart))
}

// schemaMovedUnlogged reports DDL that no event trigger told of, which may be why a row does not fit.
func (l *lane) schemaMovedUnlogged(ctx context.Context) (moved bool, err error) {
	if l.events {
		return false, nil
	}
	err = l.source.With(ctx, func(conn *pgx.Conn) error {
		now, err := schema.Fingerprint(ctx, conn)
		moved = now != l.record.Fingerprint
		return err
	})
	return moved, err
}

func (l *lane) newBatch() *apply.Batch {
	if l.record.CarefulUntil != 0 {
		return apply.NewOrderedBatch()
	}
	return apply.NewBatch()
}

func (l *lane) storable(message string) string { return pg.Storable(l.conn.PgConn(), message) }

// skipping is a blocking transaction on its way to a file.
type skipping struct {
	asked   []request
	saver   *reconcile.Saver
	changes int64
}

func (l *lane) beginSkip() bool {
	if l.record.Blocked == "" || l.txn.LSN != l.record.CarefulUntil {
		return false
	}
	var asked []request
	for _, r := range l.attendant.pending(askSkip) {
		if r.Question.At == l.txn.LSN {
			asked = append(asked, r)
		}
	}
	if len(asked) > 0 {
		l.skip = &skipping{asked: asked, saver: reconcile.NewSaver(l.spec.DataDir, "skipped")}
	}
	return len(asked) > 0
}

var opNames = map[change.Op]string{change.Insert: "insert", change.Update: "update", change.Delete: "delete", change.Truncate: "truncate"}

// save relies on the stream being text, as it is for a lane that is blocked.
func (s *skipping) save(c change.Change) error {
	s.changes++
	table, reason := pg.Name{Schema: c.Relation.Schema, Name: c.Relation.Name}, "skipped "+opNames[c.Op]
	if c.Op == change.Update && c.Old != nil {
		if err := s.saver.Save(table, reason+", before", textRow(c.Relation, c.Old, true)); err != nil {
			return err
		}
	}
	if c.Op == change.Delete {
		return s.saver.Save(table, reason, textRow(c.Relation, c.Old, true))
	}
	return s.saver.Save(table, reason, textRow(c.Relation, c.New, false))
}

// textRow leaves out the columns that the stream did not send.
func textRow(rel *change.Relation, tuple change.Tuple, keyOnly bool) map[string]*string {
	row := map[string]*string{}
	for i, v := range tuple.Values(nil) {
		switch column := rel.Columns[i]; {
		case v.Kind == change.Unchanged, keyOnly && !column.Key:
		case v.Kind == change.Null:
			row[column.Name] = nil
		default:
			row[column.Name] = new(string(v.Data))
		}
	}
	return row
}

// endSkip makes the file durable before the cursor passes. The target now differs, and health must say so.
func (l *lane) endSkip() error {
	l.record.RowsDiscarded += l.skip.changes
	l.record.RowsDrifted += l.skip.changes
	return l.skip.saver.Sync()
}

func (l *lane) answerSkip(ctx context.Context) error {
	s := l.skip
	l.skip = nil
	done := &Skipped{From: l.source.Name, To: l.target.Name, File: s.saver.Path(), Changes: s.changes}
	l.log.Warn("skipped a transaction", "to", done.To, "changes", done.Changes, "file", done.File)
	err := s.saver.Close()
	for _, r := range s.asked {
		err = errors.Join(err, l.attendant.answer(ctx, r, answer{Skipped: done}))
	}
	return err
}
