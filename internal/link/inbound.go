package link

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/pg"
	"waybill/internal/site"
)

// When a range moves between two shards of a link's target, its rows come with
// the old shard's cursors and go on under the new shard's. So each reader is asked
// to hold its lanes at one position. That is only an attempt: the cursors are
// compared as the new shard opens, and a lane whose two differ recovers.

const (
	askHold requestKind = "hold"

	holdPoll     = 20 * time.Millisecond
	holdPatience = 3 * time.Second // for a reader to bring its lanes together
	holdLimit    = 5 * time.Second // for the move to fence, once they are
)

// Inbound is the lanes of all links into one shard. It needs no Spec, and no node to be running.
type Inbound struct {
	Site  site.Site
	Shard pg.Endpoint
}

func inboundLanes(ctx context.Context, q pg.Querier) ([]laneKey, error) {
	links, err := readLinks(ctx, q)
	var keys []laneKey
	for _, l := range links {
		for _, source := range l.Sources {
			keys = append(keys, laneKey{l.ID, source.Key})
		}
	}
	return keys, err
}

// Ready reports whether any link writes to the shard, and fails while one is making its first copy.
func (in Inbound) Ready(ctx context.Context, q pg.Querier) (linked bool, err error) {
	keys, err := inboundLanes(ctx, q)
	for _, key := range keys {
		_, r, _, err := readPosition(ctx, q, key)
		if err != nil {
			return true, err
		}
		if r.Phase != phaseReady {
			return true, fmt.Errorf("%w on %s", ErrFirstCopy, in.Shard.Name)
		}
	}
	return len(keys) > 0, err
}

// ErrFirstCopy reports a shard whose tables a link is still filling.
var ErrFirstCopy = errors.New("a link has not finished its first copy")

// Hold asks each running reader to stop all of its lanes at one position, until
// they are interrupted. For a reader that is not running, it settles what is in doubt.
func (in Inbound) Hold(ctx context.Context, q pg.Querier) error {
	keys, err := inboundLanes(ctx, q)
	if err != nil {
		return err
	}
	failures := make([]error, len(keys))
	var asking sync.WaitGroup
	for i, key := range keys {
		asking.Go(func() {
			failures[i] = in.Shard.With(ctx, func(conn *pgx.Conn) error { return in.hold(ctx, conn, key) })
		})
	}
	asking.Wait()
	return errors.Join(failures...)
}

func (in Inbound) hold(ctx context.Context, conn *pgx.Conn, key laneKey) error {
	patience, cancel := context.WithTimeout(ctx, holdPatience)
	defer cancel()
	_, err := askOn(patience, conn, key, question{Kind: askHold}, whileOwned)
	switch {
	case errors.Is(err, errUnowned):
		return settleInDoubt(ctx, conn, in.Site.Home(), key)
	case err != nil && ctx.Err() == nil && patience.Err() != nil:
		slog.Info("a link is behind, so its lanes may have to recover after the move", "shard", in.Shard.Name)
		return nil
	}
	return err
}

// Interrupt starts a new epoch for every lane, in the transaction that changes
// the shard's map. No commit under the old map can follow. Call Evict afterwards.
func (in Inbound) Interrupt(ctx context.Context, tx pgx.Tx) error {
	if version, err := pg.Version(ctx, tx, targetComponent); err != nil || version == 0 {
		return err
	}
	if _, err := tx.Exec(ctx, "UPDATE waybill.cursor SET epoch = epoch + 1"); err != nil {
		return fmt.Errorf("interrupt the lanes into %s: %w", in.Shard.Name, err)
	}
	return nil
}

// Evict ends the copies and repairs that interrupted lanes were in the middle of.
func (in Inbound) Evict(ctx context.Context, q pg.Querier) error {
	keys, err := inboundLanes(ctx, q)
	for _, key := range keys {
		err = errors.Join(err, evict(ctx, q, writerLock, key))
	}
	return err
}

// Enrol makes a shard that was furnished from another a target of that one's
// links. Each lane begins with a recovery by digest.
func (in Inbound) Enrol(ctx context.Context, conn *pgx.Conn, model pg.Querier) error {
	links, err := readLinks(ctx, model)
	if err != nil {
		return err
	}
	for _, row := range links {
		if err := (&link{stored: row}).store(ctx, conn); err != nil {
			return err
		}
		for _, source := range row.Sources {
			key := laneKey{row.ID, source.Key}
			_, r, _, err := readPosition(ctx, model, key)
			if err != nil {
				return err
			}
			start := record{Phase: phaseReady, landmark: r.landmark, Source: r.Source, Recovery: "the shard is new to the link"}
			start.Horizon = 0
			err = pgx.BeginFunc(ctx, conn, func(pgx.Tx) error {
				return execute(ctx, conn, apply.Statement{SQL: `WITH c AS (INSERT INTO waybill.cursor (link, source) VALUES ($1, $2) ON CONFLICT DO NOTHING)
					INSERT INTO waybill.lane (link, source, phase) VALUES ($1, $2, 'ready') ON CONFLICT DO NOTHING`, Args: []string{key.link, key.source}}, start.statement(key))
			})
			if err != nil {
				return fmt.Errorf("add %s to link %s: %w", in.Shard.Name, row.Label, err)
			}
		}
	}
	return nil
}

// Inherit accounts for a range that arrives from the shard that old reads. It
// runs in the transaction that opens the range, after both shards' Interrupt.
func (in Inbound) Inherit(ctx context.Context, tx pgx.Tx, old pg.Querier) error {
	keys, err := inboundLanes(ctx, tx)
	if err != nil {
		return err
	}
	// All are judged before any is changed, since one link's lanes share its epochs.
	inStep := map[string]bool{}
	for _, key := range keys {
		if inStep[key.link], err = sameEpochs(ctx, tx, old, key.link); err != nil {
			return err
		}
	}
	for _, key := range keys {
		if err := inherit(ctx, tx, old, key, inStep[key.link]); err != nil {
			return fmt.Errorf("hand the range over to the lanes into %s: %w", in.Shard.Name, err)
		}
	}
	return nil
}

// sameEpochs reports whether two target shards have come equally far through the source's own moves.
func sameEpochs(ctx context.Context, a, b pg.Querier, link string) (bool, error) {
	const sql = "SELECT coalesce(jsonb_object_agg(placement, epochs), '{}')::text FROM waybill.reached WHERE link = $1"
	var first, second string
	if err := errors.Join(a.QueryRow(ctx, sql, link).Scan(&first), b.QueryRow(ctx, sql, link).Scan(&second)); err != nil {
		return false, fmt.Errorf("compare the epochs of two shards: %w", err)
	}
	return first == second, nil
}

func inherit(ctx context.Context, tx pgx.Tx, old pg.Querier, key laneKey, sameEpochs bool) error {
	theirCursor, theirs, _, err := readPosition(ctx, old, key)
	if err != nil {
		return err
	}
	ourCursor, ours, _, err := readPosition(ctx, tx, key)
	if err != nil {
		return err
	}
	together := sameEpochs && theirCursor.last.Same(ourCursor.last) && theirs.Snapshot == ours.Snapshot && theirs.Recovery == ""
	if !together && ours.Recovery == "" {
		ours.Recovery = "a range arrived from a shard whose lane was at another position"
	}
	if !together {
		// A horizon means something only in its own history, and only while the source's ranges stay where they are.
		ours.Horizon = min(ours.Horizon, theirs.Horizon)
		if !sameEpochs || theirs.Cluster != ours.Cluster || theirs.Timeline != ours.Timeline {
			ours.Horizon = 0
		}
	}
	ours.Forked = ours.Forked || theirs.Forked
	ours.markStale(theirs.Stale...)
	for table := range theirs.Drift {
		ours.markStale(table)
	}
	ours.RangesGained++
	err = execute(ctx, tx.Conn(), ours.statement(key), apply.Statement{
		SQL:  "UPDATE waybill.cursor SET ship_time = CASE WHEN $3 <> '' THEN least(ship_time, nullif($3, '')::timestamptz) END WHERE link = $1 AND source = $2",
		Args: []string{key.link, key.source, timeText(theirCursor.shipTime)},
	})
	if err == nil && !sameEpochs {
		_, err = tx.Exec(ctx, "DELETE FROM waybill.reached WHERE link = $1", key.link)
	}
	return err
}

// serveHolds answers Inbound.Hold.
func (f *feed) serveHolds(ctx context.Context) error {
	for len(f.link.To.Placements) > 0 {
		if err := pg.Sleep(ctx, holdPoll); err != nil {
			return err
		}
		if slices.ContainsFunc(f.lanes(), func(l *lane) bool { return len(l.attendant.pending(askHold)) > 0 }) {
			if err := f.holdTogether(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

// holdTogether keeps the lanes at one durable position. The move's fence ends the session, and with it the hold.
func (f *feed) holdTogether(ctx context.Context) error {
	f.holding.Lock()
	defer f.holding.Unlock()
	m := f.newMeeting(nil)
	defer m.leave()
	f.convene(m)
	reached, exact, err := f.await(ctx, m, holdPatience)
	if !exact {
		f.answerHolds(ctx, f.lanes()) // or a move that has died would have them held again and again
		return err
	}
	for until := time.Now().Add(holdPoll); err == nil && time.Now().Before(until); err = pg.Sleep(ctx, holdPoll) {
		if f.answerHolds(ctx, lanesAt(reached)) {
			until = time.Now().Add(holdLimit)
		}
	}
	for _, s := range reached {
		s.failure = err
	}
	return err
}

func (f *feed) answerHolds(ctx context.Context, lanes []*lane) (asked bool) {
	for _, l := range lanes {
		for _, r := range l.attendant.pending(askHold) {
			asked = true
			_ = l.attendant.answer(ctx, r, answer{}) // without an answer the move goes on all the same
		}
	}
	return asked
}

// requireTargetMap restarts a session whose map is older than the shard's own, as it can be for a lane that joins late.
func (l *lane) requireTargetMap(ctx context.Context) error {
	own, err := site.ReadMap(ctx, l.conn, l.link.To)
	if errors.Is(err, site.ErrNoMap) || err == nil && own.Version() > l.to.Version() {
		l.restart(errRestart)
		return errRestart
	}
	return err
}
