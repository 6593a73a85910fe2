// Package load makes a lane's target equal to a snapshot of its source, where the
// stream cannot: by a first copy, a recovery, or the reconcile of some tables.
//
// Invariant: every step can be done again, and what is still owed is stored
// before the step that would hide it. So a load that is killed starts over safely.
package load

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/share"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
	"waybill/internal/task"
	"waybill/internal/unstreamed"
)

// loading is one snapshot, and the lanes that are loaded from it.
type loading struct {
	*source.Snapshot
	ranges   *site.Map // the source shard's own copy
	loaded   cursor.Loaded
	activity string // see unstreamed.Activity

	dump   func() (*schema.Script, error) // runs pg_dump in the snapshot, at most once
	failed atomic.Bool                    // loading some lane has failed
	topics sync.Once
}

// Run loads the lanes that the stream alone cannot bring up to date, all from one snapshot.
func Run(ctx context.Context, s *source.Shard, lanes []*lane.Lane) error {
	return run(ctx, s, lanes, func(ld *loading, l *lane.Lane) error {
		accepted, reason := acceptances(l), l.Stored().Recovery
		if reason != "" {
			l.Lease.Report(string(cursor.Recovering), reason)
		}
		if reason != "" && len(accepted) == 0 {
			if err := ld.holdIfDestructive(ctx, l); err != nil {
				return err
			}
		}
		ld.topics.Do(func() { copyTopics(ctx, s) })
		var outcome reconcile.Outcome
		var err error
		if l.Stored().Phase == cursor.Ready {
			outcome, err = ld.recover(ctx, l)
		} else {
			err = ld.firstCopy(ctx, l)
		}
		var unfinished error
		if now, reason := l.State(); now == cursor.AwaitingSchema {
			unfinished = fmt.Errorf("the source is accepted, but its rows must wait: %s", reason)
		}
		for _, r := range accepted {
			if err == nil {
				err = r.Answer(ctx, outcome, unfinished)
			}
		}
		return err
	})
}

// copyTopics brings over the messages that the stream will skip. It comes before the schema, which may call waybill.send.
// A failure holds up no rows: upkeep tries again, and a command that waits for the link hears of it.
func copyTopics(ctx context.Context, s *source.Shard) {
	link := s.Link
	if !link.CarriesTopics(link.Row) {
		return
	}
	var found bool
	err := s.Endpoint.Briefly(ctx, func(conn *pgx.Conn) (err error) {
		found, err = pg.HasTopics(ctx, conn)
		return err
	})
	if found {
		err = link.Topics.Copy(ctx, link.ID, link.From, link.To, nil)
	}
	if err != nil && ctx.Err() == nil {
		s.Log.Warn("could not copy the source's topics", "error", err)
	}
}

func run(ctx context.Context, s *source.Shard, lanes []*lane.Lane, load func(*loading, *lane.Lane) error) error {
	lanes = slices.DeleteFunc(slices.Clone(lanes), func(l *lane.Lane) bool { return !l.Stored().NeedsLoad() })
	if len(lanes) == 0 {
		return nil
	}
	s.Endpoint.Anticipate(ctx, 2) // for the snapshot, and for what goes on beside it
	return s.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		ld := &loading{Snapshot: &source.Snapshot{Conn: conn}}
		ld.dump = sync.OnceValues(func() (*schema.Script, error) { return schema.Dump(ctx, s.Endpoint, ld.ID, s.Link.Selection()) })
		// During a move's fence, no lane's share has the range.
		if err := s.AwaitOwner(ctx, lane.AwaitingMove(lanes), func() error { return ld.take(ctx, s) }); err != nil {
			return err
		}
		// A history that has this heartbeat has everything in the snapshot.
		after, err := s.Beats.Write(ctx, rand.Text())
		if err != nil {
			return err
		}
		ld.loaded = cursor.Loaded{
			Snapshot: ld.Export.Snapshot, Until: after.Snapshot.Xmax,
			Landmark: cursor.Landmark{Cluster: s.History.Cluster, Timeline: s.History.Timeline, Heartbeat: after.ID, Horizon: ld.Xmin},
		}
		return errors.Join(task.Each(lanes, func(_ int, l *lane.Lane) error {
			err := task.Guard(func() error { return load(ld, l) })
			if err != nil {
				ld.failed.Store(true)
			}
			return noteOutcome(l, err)
		})...)
	})
}

// noteOutcome keeps a server's refusal in status through the attempts that follow, until one of them succeeds.
func noteOutcome(l *lane.Lane, err error) error {
	switch code := pg.Code(state.Lasting(err)); {
	case err == nil:
		l.Lease.Note(state.LoadNote, "")
	case code != "" && code != pg.QueryCanceled:
		if _, explained := errors.AsType[*pg.UserError](err); !explained {
			err = fmt.Errorf("%w; mend that on %s, or change the row on %s, and the next attempt goes on from there",
				err, l.Target.Name, l.Source.Endpoint.Name)
		}
		l.Lease.Note(state.LoadNote, err.Error())
	}
	return err
}

// take exports the snapshot.
func (ld *loading) take(ctx context.Context, s *source.Shard) (err error) {
	if ld.Conn.PgConn().TxStatus() != 'I' {
		if _, err := ld.Conn.Exec(ctx, "ROLLBACK"); err != nil {
			return err
		}
	}
	if ld.Published, err = s.Publish(ctx, ld.Conn); err != nil {
		return err
	}
	if ld.Export, err = pg.ExportSnapshot(ctx, ld.Conn); err != nil {
		return err
	}
	if err := s.Describe(ctx, ld.Snapshot); err != nil {
		return err
	}
	if ld.ranges, err = share.ReadSourceMap(ctx, ld.Conn, s.Link.From, s.Endpoint.Name); err != nil {
		return err
	}
	if ld.activity, err = unstreamed.Activity(ctx, ld.Conn); err != nil {
		return err
	}
	ld.Catalog, err = schema.Describe(ctx, ld.Conn, s.Link.Selection())
	return err
}

// match stores that the target has the snapshot's schema, and the rows of all but the stale tables.
func match(ctx context.Context, l *lane.Lane, snapshot *source.Snapshot) error {
	// The target's own moves, and a link from it, can then follow its placed tables through renames.
	if err := snapshot.TargetMap.Enrol(ctx, l.Conn); err != nil {
		return err
	}
	matched := cursor.Matched{Fingerprint: snapshot.Fingerprint}
	for _, leaf := range l.Leaves() {
		why, polled := snapshot.Published.Polled[leaf.OID]
		_, streamed := snapshot.Published.Membership[leaf.OID]
		switch {
		case polled:
			matched.Polled = append(matched.Polled, fmt.Sprintf("%s is compared from time to time, not streamed: %s", leaf.Name, why))
		case !streamed:
			l.Note(cursor.Staled{leaf.OID}) // it came too late to be published before the snapshot
		}
	}
	if len(l.Stored().Stale) == 0 {
		if err := l.Mirror.Settle(ctx); err != nil {
			return err
		}
	}
	l.ForgetTables()
	l.Note(cursor.Placed(l.Source.Layout.Assignments(l.Leaves())), cursor.Published(snapshot.Published.Membership))
	return l.Record(ctx, matched)
}

// reconciler adds up what one job does to a lane's tables.
type reconciler struct {
	lane    *lane.Lane
	job     reconcile.Job
	outcome reconcile.Outcome
	unread  []change.OID // still owed: rewritten after the snapshot, or left to a Preload
}

// recover makes tables equal by horizon, or by digest if that is 0.
func (r *reconciler) recover(ctx context.Context, leaves []schema.Leaf, horizon change.XID) error {
	return r.each(ctx, leaves, func(scopes []reconcile.Scope) (reconcile.Outcome, error) {
		if horizon == 0 {
			return r.job.Equalize(ctx, scopes)
		}
		return r.job.Recover(ctx, scopes, horizon)
	})
}

func (r *reconciler) each(ctx context.Context, leaves []schema.Leaf, work func([]reconcile.Scope) (reconcile.Outcome, error)) error {
	unread, err := r.lane.Layout().EachReadable(leaves, r.lane.Target.Name, func(scopes []reconcile.Scope) error {
		return r.lane.Admitting(ctx, func() error {
			done, err := work(scopes)
			r.outcome.Add(done)
			return err
		})
	})
	r.unread = append(r.unread, unread...)
	return err
}
