package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/keyspace"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/task"
	"waybill/internal/trust"
)

// Weighing reads both sides, so a node repeats it only this often while the source stays the same.
const reweighEvery = 5 * time.Minute

type resyncRequest = job.Asked[state.ResyncOptions, reconcile.Outcome]

// acceptances are the requests that let a held recovery go on.
func acceptances(l *lane.Lane) []resyncRequest {
	return slices.DeleteFunc(state.Resync.Pending(l.Lease), func(r resyncRequest) bool { return !r.Question.AcceptSource })
}

// holdIfDestructive stops a recovery, before it writes, if its source is a
// stranger or it would remove much of the target. That may be the only copy left.
func (ld *loading) holdIfDestructive(ctx context.Context, l *lane.Lane) error {
	s, stored := l.Source, l.Stored()
	last := s.Memory.Weighed.Load()
	if stored.Held != "" && last != nil && last.Server == s.Seat.Server && time.Since(last.At) < reweighEvery {
		return l.Record(ctx, cursor.TooDestructive(stored.Held))
	}
	why := trust.Stranger(stored.Shipped(), stored.Seat, s.History, s.Seat)
	toll, err := ld.weigh(ctx, l, why != "")
	if err != nil {
		return fmt.Errorf("learn what a recovery would remove from %s: %w", l.Target.Name, err)
	}
	if why == "" && !trust.TooMany(toll.removed(), toll.held) {
		return nil
	}
	toll.objects = l.Mirror.WouldDrop(ld.Catalog, stored.Forked)
	s.Memory.Weighed.Store(&source.Weighing{Server: s.Seat.Server, At: time.Now()})
	reason := fmt.Sprintf("the recovery of %s is held: %s, and it would remove %s", l.Target.Name, cmp.Or(why, stored.Recovery), toll)
	return l.Record(ctx, cursor.TooDestructive(l.Storable(reason)))
}

// toll is what a recovery would remove from a target.
type toll struct {
	held    int64             // rows that the lane's share has now
	tables  map[pg.Name]int64 // rows that would go
	objects []string
}

func (t toll) removed() (rows int64) {
	for _, n := range t.tables {
		rows += n
	}
	return rows
}

func (t toll) String() string {
	var tables []string
	for name, rows := range t.tables {
		if rows > 0 {
			tables = append(tables, fmt.Sprintf("%d of %s", rows, name))
		}
	}
	slices.Sort(tables)
	text := fmt.Sprintf("%d of the target's %d rows", t.removed(), t.held)
	if len(tables) > 0 {
		text += " (" + firstFew(tables) + ")"
	}
	if len(t.objects) > 0 {
		text += ", and " + firstFew(t.objects)
	}
	return text
}

func firstFew(items []string) string {
	const shown = 8
	if len(items) <= shown {
		return strings.Join(items, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(items[:shown], ", "), len(items)-shown)
}

// weigh counts rows on both sides. Those from before the horizon are on the
// target and stay, which settles most recoveries. A summary of the keys settles most adoptions.
// Otherwise, or if exact is set, it compares the rows.
func (ld *loading) weigh(ctx context.Context, l *lane.Lane, exact bool) (toll, error) {
	// The rows of a range that has moved away stay on the target, for its new owner.
	owned := map[string]keyspace.Set{}
	for _, placed := range ld.ranges.Placements() {
		owned[placed.Name] = placed.Owned(l.Source.Endpoint.Name)
	}
	j, layout, horizon, forked := l.Job(ld.Export), l.Layout().Holding(owned), l.Stored().Horizon, l.Stored().Forked
	if forked {
		horizon = 0
	}
	ours, theirs := l.Leaves(), ld.Catalog.Leaves()
	held := layout.Scopes(ours, l.Target.Name)
	for i := range held {
		held[i].Rule = nil
	}
	var onTarget map[pg.Name]reconcile.Tally
	counting := task.Go(func() (err error) {
		onTarget, err = reconcile.Count(ctx, j.Target, held, 0)
		return err
	})
	onSource, err := reconcile.Count(ctx, j.Source, layout.Scopes(theirs, l.Target.Name), horizon)
	if err := errors.Join(counting.Wait(), err); err != nil {
		return toll{}, err
	}
	successorOf := successors(ours, theirs, forked)
	t := toll{tables: map[pg.Name]int64{}}
	var atMost int64
	var doubtful []schema.Leaf
	for _, leaf := range ours {
		rows := onTarget[leaf.Name].Rows
		next, survives := successorOf[leaf.Name]
		kept, counted := onSource[next]
		t.held += rows
		switch {
		case !survives && !forked && ld.Catalog.Lacks(leaf.OID):
			t.tables[leaf.Name] = rows
			atMost += rows
		case counted && rows > kept.Old:
			t.tables[leaf.Name] = max(0, rows-kept.Rows)
			atMost += rows - kept.Old
			if next == leaf.Name && kept.Rows > 0 {
				doubtful = append(doubtful, leaf)
			}
		}
	}
	if !exact && !trust.TooMany(atMost, t.held) {
		return t, nil
	}
	_, err = layout.EachReadable(doubtful, l.Target.Name, func(scopes []reconcile.Scope) error {
		if !exact {
			shared, err := j.Shared(ctx, scopes)
			stillAtMost := atMost
			for name, rows := range shared {
				stillAtMost -= max(0, rows-onSource[name].Old)
			}
			if err != nil || !trust.TooMany(stillAtMost, t.held) {
				return err
			}
		}
		report, err := j.Compare(ctx, scopes, reconcile.CompareOptions{RowsOnly: true, MaxKeys: 1})
		if err != nil {
			return err
		}
		for _, table := range report.Tables {
			if len(table.KeyColumns) > 0 { // without a key, a changed row looks like a removed one
				t.tables[table.Table] = table.Extra
			}
		}
		return nil
	})
	return t, err
}

// successors names the source's table for each of the target's: by OID, or after a fork by name.
func successors(ours, theirs []schema.Leaf, forked bool) map[pg.Name]pg.Name {
	identify := func(leaf schema.Leaf) schema.Leaf {
		if forked {
			return schema.Leaf{Name: leaf.Name}
		}
		return schema.Leaf{OID: leaf.OID}
	}
	present := map[schema.Leaf]pg.Name{}
	for _, leaf := range theirs {
		present[identify(leaf)] = leaf.Name
	}
	next := map[pg.Name]pg.Name{}
	for _, leaf := range ours {
		if name, found := present[identify(leaf)]; found {
			next[leaf.Name] = name
		}
	}
	return next
}
