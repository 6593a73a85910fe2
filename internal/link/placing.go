package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// placing says which rows one source shard supplies, and which target shards they belong on.
type placing struct {
	from, to  *site.Map
	shardName string
	home      bool // it supplies the tables that are on every shard

	// live stands in for from's ranges, by placement. It is nil where no lane's cursor says otherwise.
	live map[string]keyspace.Set
}

const betweenOwners = " is between two owners; if no move is running, run it again"

var (
	errTargetMoving = fmt.Errorf("a range of the target%s: %w", betweenOwners, errRestart)
	errSourceMoving = errors.New("a range of the source" + betweenOwners)
)

func hasRange(m *site.Map, test func(site.Range) bool) bool {
	return slices.ContainsFunc(m.Placements(), func(p *site.Placed) bool { return slices.ContainsFunc(p.Ranges, test) })
}

// isClosing reports a range that a shard has given up, and that its next owner may not have opened.
func isClosing(m *site.Map, shard string) bool {
	return hasRange(m, func(r site.Range) bool { return r.Closed() && r.Move.From == shard })
}

// awaitOpen repeats try for as long as it fails with closed, which is the moment in which a range changes owner.
func (s *session) awaitOpen(ctx context.Context, lanes []*lane, closed error, try func() error) error {
	for attempt, began := 0, time.Now(); ; attempt++ {
		if err := try(); !errors.Is(err, closed) || s.forCommand && time.Since(began) > retryLimit {
			return err
		}
		for _, l := range lanes {
			l.attendant.set(Waiting, "a range"+betweenOwners)
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, holdPoll, time.Second)); err != nil {
			return err
		}
	}
}

func (s *session) placeWhenOpen(ctx context.Context, source pg.Querier, lanes []*lane) error {
	return s.awaitOpen(ctx, lanes, errTargetMoving, func() (err error) {
		s.placing, err = s.link.place(ctx, s.shard, source)
		return err
	})
}

// assignments names the placements, on both sites, of each table that has one.
func (l *link) assignments() map[string]string {
	assigned := map[string]string{}
	for side, placements := range [][]site.Placement{l.From.Placements, l.To.Placements} {
		for _, p := range placements {
			for _, table := range p.Tables {
				assigned[table.SQL()] += []string{"from ", " to "}[side] + p.Name
			}
		}
	}
	return assigned
}

// place reads both sites' maps, storing the first ones if need be.
func (l *link) place(ctx context.Context, shard int, source pg.Querier) (p placing, err error) {
	p = placing{shardName: l.From.Shards[shard].Name, home: shard == 0}
	if p.from, err = l.From.Install(ctx, source); err == nil {
		p.to, err = l.To.Install(ctx, source)
	}
	if err == nil && hasRange(p.to, site.Range.Closed) {
		err = errTargetMoving
	}
	return p, err
}

// supplied is the condition on the source shard's rows, "" for all. It reports
// false for a table that another shard supplies.
func (p placing) supplied(root pg.Name) (string, bool) {
	switch placed := p.from.Placed(root); {
	case placed == nil:
		return "", p.home
	case p.live == nil:
		return placed.Predicate(p.shardName), true
	default:
		return placed.Key.Predicate(p.live[placed.Name], ""), true
	}
}

// truncated is the condition on the rows that a TRUNCATE removes from a target shard. It spares
// a range that is moving in, whose copy follows another shard's lane.
func (p placing) truncated(root pg.Name, target string) string {
	supplied, _ := p.supplied(root) // the router has left out what this shard does not supply
	if placed := p.to.Placed(root); placed != nil && slices.ContainsFunc(placed.Ranges, func(r site.Range) bool { return r.Move != nil }) {
		return both(supplied, placed.Predicate(target))
	}
	return both(supplied, "")
}

// owned is the condition on the rows that belong on a target shard, "" for all.
func (p placing) owned(root pg.Name, target string) string {
	if placed := p.to.Placed(root); placed != nil {
		return placed.Predicate(target)
	}
	return ""
}

// scopes is one lane's share of some tables.
func (p placing) scopes(leaves []schema.Leaf, target string) []reconcile.Scope {
	var scopes []reconcile.Scope
	for _, leaf := range leaves {
		if supplied, ok := p.supplied(leaf.Root); ok {
			scopes = append(scopes, reconcile.Scope{Table: leaf.Name, Where: both(supplied, p.owned(leaf.Root, target))})
		}
	}
	return scopes
}

// strays covers the rows on a target shard that belong on another. The home shard's lanes look for them.
func (p placing) strays(leaves []schema.Leaf, target string) []reconcile.Scope {
	var scopes []reconcile.Scope
	for _, leaf := range leaves {
		if placed := p.to.Placed(leaf.Root); placed != nil && p.home {
			scopes = append(scopes, reconcile.Scope{Table: leaf.Name, Where: placed.Misplaced(target)})
		}
	}
	return scopes
}

func both(a, b string) string {
	switch always := func(condition string) bool { return condition == "" || condition == "true" }; {
	case always(a) && always(b):
		return ""
	case always(a):
		return b
	case always(b):
		return a
	}
	return "(" + a + ") AND (" + b + ")"
}
