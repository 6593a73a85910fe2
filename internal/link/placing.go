package link

import (
	"context"
	"slices"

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

// place reads both sites' maps, storing the first ones if need be.
func (l *link) place(ctx context.Context, shard int, source pg.Querier) (p placing, err error) {
	p = placing{shardName: l.From.Shards[shard].Name, home: shard == 0}
	if p.from, err = l.From.Install(ctx, source); err == nil {
		p.to, err = l.To.Install(ctx, source)
	}
	if err == nil && hasClosedRange(p.to) {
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
