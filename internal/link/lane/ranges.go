package lane

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"waybill/internal/apply"
	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/keyspace"
	"waybill/internal/link/share"
	"waybill/internal/link/state"
	"waybill/internal/schema"
	"waybill/internal/serial"
	"waybill/internal/site"
)

// A source shard's ranges come and go while its lane runs. What the lane may
// write is therefore not read from the source's present map, but from the epochs
// that its target has reached, which commit with its cursor.

// ranges is the keys that a lane may write, as of its cursor. Its maps are never changed in place.
type ranges struct {
	live map[string]keyspace.Set // by placement

	// superseded has the placements in which the lane's stream has yet to close
	// a range that a later owner has taken over.
	superseded map[string]bool
}

// with takes a shard's keys in one placement from the epochs.
func (r ranges) with(placement, shard string, epochs serial.Reached) ranges {
	live, held := epochs.Live(shard), epochs.Lanes[shard].Held.Where(func(epoch int64) bool { return epoch > 0 })
	next := ranges{live: map[string]keyspace.Set{}, superseded: map[string]bool{}}
	maps.Copy(next.live, r.live)
	maps.Copy(next.superseded, r.superseded)
	next.live[placement], next.superseded[placement] = live, !slices.Equal(held, live)
	return next
}

// ReadRanges runs once the lane is claimed and its source located. Whatever takes keys from it later also starts a new epoch.
func (l *Lane) ReadRanges(ctx context.Context) error {
	s := l.Source
	// A lane that joins late may find the shard's own map newer than the session's.
	own, err := site.ReadMap(ctx, l.Conn, s.Link.To)
	if errors.Is(err, site.ErrNoMap) || err == nil && own.Version() > s.Layout.To.Version() {
		return s.StartOver()
	}
	if err != nil {
		return err
	}
	for _, p := range s.Layout.From.Placements() {
		epochs, err := state.ReadEpochs(ctx, l.Conn, s.Key.Link, p.Name)
		if err != nil {
			return err
		}
		l.ranges = l.ranges.with(p.Name, s.Endpoint.Name, epochs)
		if _, known := epochs.Lanes[s.Endpoint.Name]; !known {
			l.Note(cursor.ShareChanged("the target has no record of which ranges of " + p.Name + " it has received"))
		}
	}
	leaves, placed := l.Leaves(), l.Stored().Placed
	now := s.Layout.Assignments(leaves)
	for _, leaf := range leaves {
		if root := leaf.Root.SQL(); placed != nil && now[root] != placed[root] {
			l.Note(cursor.Staled{leaf.OID}, cursor.ShareChanged("the placement of "+leaf.Root.String()+" has changed"))
		}
		if rule := share.RuleKey(leaf); now[rule] != placed[rule] {
			l.Note(cursor.Staled{leaf.OID}, cursor.Altered{Doubt: true}) // its columns may be others too
		}
	}
	if len(leaves) > 0 {
		l.Note(cursor.Placed(now))
	}
	l.share(l.Stored())
	return nil
}

// moveEpochs changes a placement's epochs in the lane's open transaction.
func (l *Lane) moveEpochs(ctx context.Context, placement string, move func(serial.Reached) (serial.Reached, serial.Effect)) (serial.Effect, error) {
	link := l.Source.Key.Link
	epochs, err := state.LockEpochs(ctx, l.Conn, link, placement)
	if err != nil {
		return serial.Effect{}, err
	}
	epochs, effect := move(epochs)
	l.ranges = l.ranges.with(placement, l.Source.Endpoint.Name, epochs)
	l.Note(cursor.Counted{}) // so that the commit is durable, and shows in the lane's standing
	l.ForgetTables()
	return effect, state.StoreEpochs(ctx, l.Conn, link, placement, epochs)
}

// LeavesOf lists the tables of one of the source's placements.
func (h *Handle) LeavesOf(placement string) []schema.Leaf {
	return slices.DeleteFunc(h.Leaves(), func(leaf schema.Leaf) bool {
		p := h.Source.Layout.OnSource(leaf)
		return p == nil || p.Name != placement
	})
}

// requireUnrivalled keeps a shard that has missed a move from taking the range's rows off the target. The next session deposes it.
func (l *Lane) requireUnrivalled(ctx context.Context, m *site.Map) error {
	if !l.Stored().Forked {
		return nil // without a Rewind, the lane leaves a later owner's keys alone
	}
	s, shard := l.Source, l.Source.Endpoint.Name
	for _, placed := range m.Placements() {
		epochs, err := state.ReadEpochs(ctx, l.Conn, s.Key.Link, placed.Name)
		if err != nil {
			return err
		}
		for _, rival := range epochs.Rivals(shard, placed.View(shard)) {
			if err := s.Link.From.RequireOwner(ctx, shard, m, rival); err != nil {
				return err
			}
		}
	}
	return nil
}

// TakeOver gives a lane that is being loaded the ranges that its source owns in
// a map. The tables of those that it gains are stale until it has compared them,
// and lanes that still ship an earlier epoch of them are stopped.
func (l *Lane) TakeOver(ctx context.Context, m *site.Map) error {
	if len(l.Source.Link.From.Placements) == 0 {
		if l.Stored().Phase != cursor.Ready {
			return nil
		}
		return state.ForgetEpochs(ctx, l.Conn, l.Source.Key.Link) // the file may have had placements
	}
	if err := l.requireUnrivalled(ctx, m); err != nil {
		return err
	}
	if _, err := l.writer.Write(ctx, nil, apply.NewBatch()); err != nil { // which begins a transaction
		return err
	}
	shard, overtaken := l.Source.Endpoint.Name, []string(nil)
	for _, placed := range m.Placements() {
		effect, err := l.moveEpochs(ctx, placed.Name, func(epochs serial.Reached) (serial.Reached, serial.Effect) {
			if l.Stored().Forked {
				epochs = epochs.Rewind(shard, placed.View(shard))
			}
			return epochs.Resume(shard, placed.View(shard))
		})
		if err != nil {
			return err
		}
		if len(effect.Reconcile) > 0 {
			if err := l.owe(ctx, placed.Name); err != nil {
				return err
			}
		}
		overtaken = append(overtaken, effect.Evict...)
	}
	var evicted []job.Job
	tail := l.tail()
	for _, peer := range l.Source.Link.Sources {
		if slices.Contains(overtaken, peer.Name) {
			other := state.LaneKey{Link: l.Source.Key.Link, Source: peer.Key}.Job()
			evicted, tail = append(evicted, other), append(tail, apply.Statement{SQL: other.InterruptSQL()})
		}
	}
	if err := l.writer.Finish(ctx, tail, "COMMIT"); err != nil {
		return fmt.Errorf("take over ranges on %s: %w", l.Target.Name, err)
	}
	l.committed()
	for _, other := range evicted {
		if err := other.EvictWriters(ctx, l.Conn); err != nil {
			return err
		}
	}
	return nil
}

// owe follows a claim to keys of a placement. Until the lane has compared them, it is no further than any that shipped them before.
func (l *Lane) owe(ctx context.Context, placement string) error {
	for _, leaf := range l.LeavesOf(placement) {
		l.Note(cursor.Staled{leaf.OID})
	}
	safe, err := state.SafeTime(ctx, l.Conn, l.Source.Key.Link)
	if err != nil {
		return fmt.Errorf("read the safe time on %s: %w", l.Target.Name, err)
	}
	l.streamedUntil = l.streamed()
	var shipped cursor.Claimed
	if safe != nil {
		shipped = cursor.Claimed(*safe)
	}
	l.Note(shipped)
	return nil
}
