package link

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/serial"
	"waybill/internal/site"
)

// A source shard's ranges come and go while its lane runs. What the lane may
// write is therefore not read from the source's present map, but from the epochs
// that its target has reached, which commit with its cursor.

// ownership is the keys that a lane may write, as of its cursor. It is immutable.
type ownership struct {
	live map[string]keyspace.Set // by placement

	// superseded lists the placements in which the lane's stream has yet to close
	// a range that a later owner has taken over.
	superseded []string
}

func readReached(ctx context.Context, q pg.Querier, link, placement, locking string) (serial.Reached, error) {
	var stored []byte
	err := q.QueryRow(ctx, "SELECT epochs FROM waybill.reached WHERE link = $1 AND placement = $2"+locking, link, placement).Scan(&stored)
	if errors.Is(err, pgx.ErrNoRows) {
		return serial.Reached{}, nil // which admits nothing
	}
	if err != nil {
		return serial.Reached{}, fmt.Errorf("read the epochs of placement %s: %w", placement, err)
	}
	return serial.ParseReached(stored)
}

// lockReached reads a placement's record in the lane's open transaction, and keeps other lanes from changing it.
func (l *lane) lockReached(ctx context.Context, placement string) (serial.Reached, error) {
	empty, err := serial.Reached{}.Encode()
	if err == nil {
		_, err = l.conn.Exec(ctx, "INSERT INTO waybill.reached VALUES ($1, $2, $3) ON CONFLICT DO NOTHING", l.key.link, placement, json.RawMessage(empty))
	}
	if err != nil {
		return serial.Reached{}, fmt.Errorf("lock the epochs of placement %s: %w", placement, err)
	}
	return readReached(ctx, l.conn, l.key.link, placement, " FOR UPDATE")
}

func (l *lane) storeReached(ctx context.Context, placement string, r serial.Reached) error {
	encoded, err := r.Encode()
	if err != nil {
		return err
	}
	l.own(placement, r)
	l.dirty = true
	return execute(ctx, l.conn, apply.Statement{
		SQL: "UPDATE waybill.reached SET epochs = $3 WHERE link = $1 AND placement = $2", Args: []string{l.key.link, placement, string(encoded)},
	})
}

// own takes the lane's keys in one placement from a record.
func (l *lane) own(placement string, r serial.Reached) {
	next := ownership{live: map[string]keyspace.Set{placement: r.Live(l.source.Name)}}
	for name, keys := range l.owns.live {
		if name != placement {
			next.live[name] = keys
		}
	}
	next.superseded = slices.DeleteFunc(slices.Clone(l.owns.superseded), func(name string) bool { return name == placement })
	if held := r.Lanes[l.source.Name].Held.Where(func(epoch int64) bool { return epoch > 0 }); !slices.Equal(held, next.live[placement]) {
		next.superseded = append(next.superseded, placement)
	}
	l.owns = next
	l.forgetTables() // a table's binding has the keys that a TRUNCATE removes
}

// loadOwnership runs once the lane is claimed. Whatever takes keys from it later also starts a new epoch.
func (l *lane) loadOwnership(ctx context.Context) error {
	if err := l.requireTargetMap(ctx); err != nil {
		return err
	}
	for _, p := range l.from.Placements() {
		r, err := readReached(ctx, l.conn, l.key.link, p.Name, "")
		if err != nil {
			return err
		}
		l.own(p.Name, r)
		if _, known := r.Lanes[l.source.Name]; !known && !l.needsRebuild() {
			l.record.Recovery = "the target has no record of which ranges of " + p.Name + " it has received"
		}
	}
	l.reassign()
	l.share()
	return nil
}

// enrolTarget lets the target's own moves, and a link from it, follow its placed tables through renames.
// The target's tables must be called as they are in the picture.
func (l *lane) enrolTarget(ctx context.Context, p *picture) error {
	return p.targetRanges.Enrol(ctx, l.conn)
}

// reassign owes a reconcile for each table that has joined or left a placement, which changes the lane's share of it.
func (l *lane) reassign() {
	now := l.assignments(l.mirror.Leaves())
	for _, leaf := range l.mirror.Leaves() {
		if root := leaf.Root.SQL(); l.record.Placed != nil && now[root] != l.record.Placed[root] {
			l.record.markStale(leaf.OID)
			if l.record.Phase == phaseReady {
				l.record.Recovery = cmp.Or(l.record.Recovery, "the placement of "+leaf.Root.String()+" has changed")
			}
		}
	}
	if len(l.mirror.Leaves()) > 0 {
		l.record.Placed = now
	}
}

// alter runs a change of schema, after which tables may have other names, or other placements.
func (l *lane) alter(run func() (schema.Effects, error)) (schema.Effects, error) {
	if len(l.link.From.Placements)+len(l.link.To.Placements) == 0 {
		return run()
	}
	before := l.mirror.Leaves()
	effects, err := run()
	if err != nil {
		return effects, err
	}
	now := l.assignments(l.mirror.Leaves())
	for _, old := range before {
		if leaf, exists := l.mirror.Table(old.OID); exists && l.record.Placed != nil && now[leaf.Root.SQL()] != l.record.Placed[old.Root.SQL()] {
			l.record.markStale(leaf.OID)
		}
	}
	l.record.Placed = now
	return effects, nil
}

// placed is the session's placing, with the source's ranges as of the lane's cursor.
func (l *lane) placed() placing { return l.holding(l.owns) }

func (p placing) holding(o ownership) placing {
	p.live = o.live
	return p
}

func (l *lane) leavesOf(placement string) []schema.Leaf {
	return slices.DeleteFunc(l.mirror.Leaves(), func(leaf schema.Leaf) bool {
		p := l.onSource(leaf)
		return p == nil || p.Name != placement
	})
}

// takeOver gives a lane that is being rebuilt the ranges that its source owns
// in the picture. The tables of those that it gains are stale until it has
// compared them, and lanes that still ship an earlier epoch of them are stopped.
func (l *lane) takeOver(ctx context.Context, p *picture) error {
	if len(l.link.From.Placements) == 0 {
		return nil
	}
	if err := l.write(ctx, nil); err != nil {
		return err
	}
	var evicted []laneKey
	for _, placed := range p.ranges.Placements() {
		r, err := l.lockReached(ctx, placed.Name)
		if err != nil {
			return err
		}
		view := placed.View(l.source.Name)
		if l.record.Forked {
			r = r.Rewind(l.source.Name, view)
		}
		next, effect := r.Resume(l.source.Name, view)
		if err := l.storeReached(ctx, placed.Name, next); err != nil {
			return err
		}
		for _, leaf := range l.leavesOf(placed.Name) {
			if len(effect.Reconcile) > 0 {
				l.record.markStale(leaf.OID)
			}
		}
		for _, source := range l.link.Sources {
			if slices.Contains(effect.Evict, source.Name) {
				evicted = append(evicted, laneKey{l.key.link, source.Key})
			}
		}
	}
	return l.commitEvicting(ctx, evicted)
}

func (l *lane) commitEvicting(ctx context.Context, others []laneKey) error {
	tail := l.tail()
	for _, key := range others {
		tail = append(tail, apply.Statement{SQL: "UPDATE waybill.cursor SET epoch = epoch + 1 WHERE link = $1 AND source = $2", Args: []string{key.link, key.source}})
	}
	if err := l.writer.Finish(ctx, tail, "COMMIT"); err != nil {
		return fmt.Errorf("take over ranges on %s: %w", l.target.Name, err)
	}
	l.committed()
	for _, key := range others {
		if err := evict(ctx, l.conn, writerLock, key); err != nil {
			return err
		}
	}
	return nil
}

// takeOverEmpty is takeOver for a lane that has loaded nothing. It leaves a
// table stale only if an earlier owner's lane has put rows in its share.
func (l *lane) takeOverEmpty(ctx context.Context, p *picture) error {
	if err := l.takeOver(ctx, p); err != nil {
		return err
	}
	var occupied []change.OID
	for _, placed := range p.ranges.Placements() {
		moved := slices.ContainsFunc(placed.Ranges, func(r site.Range) bool { return r.Epoch > 1 && r.OwnedBy(l.source.Name) })
		for _, leaf := range l.leavesOf(placed.Name) {
			if !moved {
				break
			}
			where := l.placed().scopes([]schema.Leaf{leaf}, l.target.Name)[0].Where
			tag, err := l.conn.Exec(ctx, "SELECT FROM ONLY "+leaf.Name.SQL()+" WHERE "+cmp.Or(where, "true")+" LIMIT 1")
			if err != nil {
				return fmt.Errorf("look for an earlier owner's rows in %s: %w", leaf.Name, err)
			}
			if tag.RowsAffected() > 0 {
				occupied = append(occupied, leaf.OID)
			}
		}
	}
	if len(l.record.Stale) == 0 {
		return nil
	}
	l.record.Stale = nil
	l.record.markStale(occupied...)
	return l.save(ctx)
}

// addSourceStrays reports rows that the source shard holds and does not own. No
// lane's share has them, so no other comparison would. Only the user can say
// which copy of such a row is right, so they are not among the rows that a repair mends.
func (l *lane) addSourceStrays(ctx context.Context, v *view, leaves []schema.Leaf, report *reconcile.Report) error {
	if l.index != 0 {
		return nil
	}
	for _, leaf := range leaves {
		placed := v.ranges.Placed(leaf.Root)
		if placed == nil {
			continue
		}
		scope := reconcile.Scope{Table: leaf.Name, Where: placed.Misplaced(l.source.Name)}
		strays, err := reconcile.Strays(ctx, reconcile.Side{Endpoint: l.source, Snapshot: v.source}, scope, 1)
		if err != nil && !errors.Is(err, reconcile.ErrRewritten) {
			return err
		}
		if err == nil && strays.Differences() > 0 {
			report.Objects = append(report.Objects, reconcile.ObjectDifference{
				Kind: reconcile.KindTable, Name: leaf.Name, Shard: l.source.Name,
				Detail: fmt.Sprintf("%d rows are on the wrong shard of the source; move or delete the rows WHERE %s", strays.Differences(), scope.Where),
			})
		}
	}
	left, err := homeLacks(ctx, l.source, l.link.From.Home(), l.unsupplied(leaves))
	report.Objects = append(report.Objects, left...)
	return err
}
