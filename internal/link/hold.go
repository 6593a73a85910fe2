package link

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/trust"
)

// Weighing reads both sides, so a node repeats it only this often while the source stays the same.
const reweighEvery = 5 * time.Minute

// weighing is the source against which a reader last held a recovery.
type weighing struct {
	source   trust.Source
	timeline int64
	at       time.Time
}

// sourceNow is the database that the session has reached.
func (s *session) sourceNow() trust.Source {
	return trust.Source{Identity: string(s.origin), Address: s.source.Address()}
}

// acceptances are the requests that let a held recovery go on.
func (l *lane) acceptances() []request {
	return slices.DeleteFunc(l.attendant.pending(askResync), func(r request) bool { return !r.Question.Resync.AcceptSource })
}

// holdIfDestructive stops a recovery, before it writes, if its source is a
// stranger or it would remove much of the target. That may be the only copy left.
func (l *lane) holdIfDestructive(ctx context.Context, p *picture) error {
	last := l.weighed.Load()
	if l.record.Held != "" && last != nil && last.source == l.sourceNow() && last.timeline == l.history.Timeline &&
		time.Since(last.at) < reweighEvery {
		return l.heldError()
	}
	why := trust.Stranger(l.shipped(), l.record.Source, l.history, l.sourceNow())
	toll, err := l.weigh(ctx, p, why != "")
	if err != nil {
		return fmt.Errorf("learn what a recovery would remove from %s: %w", l.target.Name, err)
	}
	if why == "" && !trust.TooMany(toll.removed(), toll.held) {
		return nil
	}
	toll.objects = l.mirror.WouldDrop(p.catalog, l.record.Forked)
	l.record.Held = l.storable(fmt.Sprintf("the recovery of %s is held: %s, and it would remove %s",
		l.target.Name, cmp.Or(why, l.record.Recovery), toll))
	if err := l.save(ctx); err != nil {
		return err
	}
	l.weighed.Store(&weighing{l.sourceNow(), l.history.Timeline, time.Now()})
	return l.heldError()
}

func (l *lane) heldError() error { return &blockedError{l.spec.adviseHeld(l.record.Held)} }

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
// target and stay, which settles most recoveries. Otherwise, or if exact is set, it compares keys.
func (l *lane) weigh(ctx context.Context, p *picture, exact bool) (toll, error) {
	job, share, horizon := l.job(p.snapshot), l.placed(), l.record.Horizon
	if l.record.Forked {
		horizon = 0
	}
	ours, theirs := l.mirror.Leaves(), p.catalog.Leaves()
	onTarget, err := reconcile.Count(ctx, job.Target, share.scopes(ours, l.target.Name), 0)
	if err != nil {
		return toll{}, err
	}
	onSource, err := reconcile.Count(ctx, job.Source, share.scopes(theirs, l.target.Name), horizon)
	if err != nil {
		return toll{}, err
	}
	successorOf := successors(ours, theirs, l.record.Forked)
	t := toll{tables: map[pg.Name]int64{}}
	var atMost int64
	var doubtful []schema.Leaf
	for _, leaf := range ours {
		rows := onTarget[leaf.Name].Rows
		next, survives := successorOf[leaf.Name]
		source, counted := onSource[next]
		t.held += rows
		switch {
		case !survives && !l.record.Forked && p.catalog.Lacks(leaf.OID):
			t.tables[leaf.Name] = rows
			atMost += rows
		case counted && rows > source.Old:
			t.tables[leaf.Name] = max(0, rows-source.Rows)
			atMost += rows - source.Old
			if next == leaf.Name && source.Rows > 0 {
				doubtful = append(doubtful, leaf)
			}
		}
	}
	if !exact && !trust.TooMany(atMost, t.held) {
		return t, nil
	}
	_, err = l.tolerantly(doubtful, func(scopes []reconcile.Scope) error {
		report, err := job.Compare(ctx, scopes, reconcile.CompareOptions{RowsOnly: true, MaxKeys: 1})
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
