package lane

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/history"
	"waybill/internal/job"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/schema"
)

// explain turns the target's refusal of a batch into a stored way forward. It returns any other error as it is.
func (b *batcher) explain(ctx context.Context, err error) error {
	rejected, byRow := errors.AsType[*apply.RejectedError](err)
	_, byShape := errors.AsType[*apply.MismatchError](err)
	_, byDDL := errors.AsType[ddlError](err)
	if !byRow && !byShape && !byDDL || state.Lasting(err) == nil || ctx.Err() != nil {
		return err
	}
	l, at := b.lane, b.ending.Txn.LSN
	if at == Unplaced {
		return fmt.Errorf("%w: %w", ErrOverlapEnded, err)
	}
	event := cursor.Rejected{At: at}
	if byRow {
		err = rejected
		unlogged, checkErr := schemaMovedUnlogged(ctx, l.Handle)
		if checkErr != nil {
			return checkErr
		}
		// If a check that the source has too rejects this very transaction, a reconcile gets the rows past it.
		if unlogged || l.Stored().IsolateUntil != 0 && l.Mirror.Excuses(rejected.Source, err) {
			event.Reshaped = rejected.Source
		}
	}
	event.Reason = l.Storable(fmt.Sprintf("%s rejects the transaction at %s: %v", l.Target.Name, at, err))
	l.Source.Log.Debug("a batch was rejected", "reason", event.Reason)
	return l.Record(ctx, event)
}

// schemaMovedUnlogged reports DDL that no event trigger told of, which may be why a row does not fit.
func schemaMovedUnlogged(ctx context.Context, h *Handle) (moved bool, err error) {
	if h.Source.LogsDDL {
		return false, nil
	}
	err = h.Source.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		now, err := schema.Fingerprint(ctx, conn)
		moved = now != h.Standing().Fingerprint
		return err
	})
	return moved, err
}

// skipping is a blocking transaction on its way to a file.
type skipping struct {
	asked   []job.Asked[change.LSN, state.Skipped]
	saver   *history.Saver
	changes int64
}

func skipRequests(l *Lane, txn change.Txn) []job.Asked[change.LSN, state.Skipped] {
	if l.Stored().Blocked == "" {
		return nil
	}
	return slices.DeleteFunc(state.Skip.Pending(l.Lease), func(r job.Asked[change.LSN, state.Skipped]) bool { return r.Question != txn.LSN })
}

// agreeOnSkip comes before each transaction. The lanes that commit together give it up together, or not at all.
func (w *Worker) agreeOnSkip(txn change.Txn) {
	var given change.LSN
	for _, b := range w.batchers {
		b.asked = skipRequests(b.lane, txn)
		if len(b.asked) > 0 && b.lane.Stored().IsolateUntil == txn.LSN {
			given = txn.LSN
		}
	}
	for _, b := range w.batchers {
		b.skipWith = given
	}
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

func (s *skipping) answer(ctx context.Context, l *Lane) error {
	done := state.Skipped{From: l.Source.Endpoint.Name, To: l.Target.Name, File: s.saver.Path(), Changes: s.changes}
	if len(s.asked) > 0 || s.changes > 0 {
		l.Source.Log.Warn("skipped a transaction", "to", done.To, "changes", done.Changes, "file", done.File)
	}
	err := s.saver.Close()
	for _, r := range s.asked {
		err = errors.Join(err, r.Answer(ctx, done, nil))
	}
	return err
}
