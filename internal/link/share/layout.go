// Package share says which rows of each table go from one source shard to one target shard.
//
// Invariant: over all of a link's lanes, every row of the source site is in a
// share of each target shard that should hold it, and in only one.
package share

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/keyspace"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/rows"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// Layout is the two sites' placements, as they bear on one source shard.
type Layout struct {
	From, To *site.Map
	shard    string
	home     bool // it supplies the tables that are on every shard

	reference []pg.Name // the source's, which refuse writes on any other shard

	rules rows.Rules
	ruled map[change.OID]*rows.Rule // by table or part

	meanings map[change.OID]string // of their filters

	existing map[change.OID]bool // the source's tables when From and To were matched with them

	// live stands in for From's ranges, by placement. It is nil where no lane's cursor says otherwise.
	live map[string]keyspace.Set
}

const betweenOwners = " is between two owners; if no move is running, run it again"

// These last only for the moment in which a range changes owner.
var (
	ErrTargetMoving = errors.New("a range of the target" + betweenOwners)
	ErrSourceMoving = errors.New("a range of the source" + betweenOwners)
)

// Install reads both sites' maps, storing the first ones if need be, and finds their tables on a source shard.
func Install(ctx context.Context, source *pgx.Conn, from, to site.Site, shard int) (l Layout, err error) {
	l = Layout{shard: from.Shards[shard].Name, home: shard == 0, reference: from.Reference}
	if l.From, err = install(ctx, source, from); err != nil {
		return l, err
	}
	if l.To, err = install(ctx, source, to); err != nil {
		return l, err
	}
	if hasRange(l.To, site.Range.Closed) {
		return l, ErrTargetMoving
	}
	if !l.HasPlacements() {
		return l, nil
	}
	leaves, err := ListLeaves(ctx, source, schema.Selection{})
	l.existing = map[change.OID]bool{}
	for _, leaf := range leaves {
		l.existing[leaf.RootOID] = true
	}
	return l, err
}

func install(ctx context.Context, source *pgx.Conn, s site.Site) (*site.Map, error) {
	m, err := s.Install(ctx, source)
	if err != nil {
		return nil, err
	}
	if err := m.Enrol(ctx, source); err != nil {
		return nil, err
	}
	if m, err = m.In(ctx, source); err != nil {
		return nil, err
	}
	return m, m.RequireWholeKeys()
}

// Plan is Install for two sites that no link joins. It stores nothing.
func Plan(ctx context.Context, source *pgx.Conn, from, to site.Site, shard int) (l Layout, err error) {
	l = Layout{shard: from.Shards[shard].Name, home: shard == 0, reference: from.Reference}
	if l.From, err = from.Plan(ctx, source); err != nil {
		return l, err
	}
	l.To, err = to.Plan(ctx, source)
	return l, err
}

func hasRange(m *site.Map, test func(site.Range) bool) bool {
	return slices.ContainsFunc(m.Placements(), func(p *site.Placed) bool { return slices.ContainsFunc(p.Ranges, test) })
}

// ReadSourceMap reads a source shard's own copy of its site's map. The error is
// ErrSourceMoving if the shard has given up a range that its next owner may not have opened.
func ReadSourceMap(ctx context.Context, q pg.Querier, s site.Site, shard string) (*site.Map, error) {
	m, err := site.ReadMap(ctx, q, s)
	if err == nil && hasRange(m, func(r site.Range) bool { return r.Closed() && r.Move.From == shard }) {
		return nil, ErrSourceMoving
	}
	return m, err
}

// HasPlacements reports that either site spreads some table over its shards.
func (l Layout) HasPlacements() bool { return len(l.From.Placements())+len(l.To.Placements()) > 0 }

// Plain reports that every change goes to every target shard.
func (l Layout) Plain() bool { return l.home && !l.HasPlacements() }

// Holding is the layout with the source's ranges as of a lane's cursor.
func (l Layout) Holding(live map[string]keyspace.Set) Layout {
	l.live = live
	return l
}

// OnSource is a table's placement on the source site, or nil if it is on every shard.
func (l Layout) OnSource(leaf schema.Leaf) *site.Placed { return l.placementIn(l.From, leaf) }

// OnTarget is the same on the target site.
func (l Layout) OnTarget(leaf schema.Leaf) *site.Placed { return l.placementIn(l.To, leaf) }

// placementIn goes by OID, since a table has other names at other places in the stream.
func (l Layout) placementIn(m *site.Map, leaf schema.Leaf) *site.Placed {
	if l.existing[leaf.RootOID] {
		return m.PlacedByOID(leaf.RootOID)
	}
	return m.Placed(leaf.Root)
}

// Assignments names the placements, on both sites, of each of these tables that has one, and its rule.
func (l Layout) Assignments(leaves []schema.Leaf) map[string]string {
	assigned := map[string]string{}
	for _, leaf := range leaves {
		if text := describe("from ", l.OnSource(leaf)) + describe(" to ", l.OnTarget(leaf)); text != "" {
			assigned[leaf.Root.SQL()] = text
		}
		if rule := l.Rule(leaf); rule != nil {
			assigned[RuleKey(leaf)] = rule.String() + cmp.Or(l.meanings[leaf.OID], l.meanings[leaf.RootOID])
		}
	}
	return assigned
}

func describe(side string, placed *site.Placed) string {
	switch {
	case placed == nil:
		return ""
	case placed.KeyRenamed():
		return side + placed.Name + " by " + placed.Key.String()
	}
	return side + placed.Name
}

// Supplied is the source shard's part of a table, or nil if another shard supplies all of it.
func (l Layout) Supplied(leaf schema.Leaf) rows.View {
	switch placed := l.OnSource(leaf); {
	case placed == nil && l.home:
		return rows.All
	case placed == nil:
		return nil
	case l.live == nil:
		return placed.Rows(placed.Owned(l.shard))
	default:
		return placed.Rows(l.live[placed.Name])
	}
}

// owned is the rows of a table that belong on a target shard.
func (l Layout) owned(leaf schema.Leaf, target string) rows.View {
	if placed := l.OnTarget(leaf); placed != nil {
		return placed.Rows(placed.Owned(target))
	}
	return rows.All
}

// Truncated is the rows that a TRUNCATE removes from a target shard. It spares
// a range that is moving in, whose copy follows another shard's lane.
func (l Layout) Truncated(leaf schema.Leaf, target string) rows.View {
	supplied := l.Supplied(leaf)
	if supplied == nil {
		supplied = rows.All // the router has left out what this shard does not supply
	}
	placed := l.OnTarget(leaf)
	if placed != nil && slices.ContainsFunc(placed.Ranges, func(r site.Range) bool { return r.Move != nil }) {
		return rows.And(supplied, l.owned(leaf, target))
	}
	return supplied
}

// Scopes is one lane's share of some tables.
func (l Layout) Scopes(leaves []schema.Leaf, target string) []reconcile.Scope {
	var scopes []reconcile.Scope
	for _, leaf := range leaves {
		if supplied := l.Supplied(leaf); supplied != nil {
			scopes = append(scopes, reconcile.Scope{Table: leaf.Name, View: rows.And(supplied, l.owned(leaf, target)), Rule: l.Rule(leaf)})
		}
	}
	return scopes
}

// Strays covers the rows on a target shard that belong on another. The home shard's lanes look for them.
func (l Layout) Strays(leaves []schema.Leaf, target string) []reconcile.Scope {
	var scopes []reconcile.Scope
	for _, leaf := range leaves {
		if placed := l.OnTarget(leaf); placed != nil && l.home {
			scopes = append(scopes, reconcile.Scope{Table: leaf.Name, View: placed.Misplaced(target)})
		}
	}
	return scopes
}

// Unsupplied keeps the tables that this shard can be written in, and the home supplies.
func (l Layout) Unsupplied(leaves []schema.Leaf) []schema.Leaf {
	return slices.DeleteFunc(slices.Clone(leaves), func(leaf schema.Leaf) bool {
		return l.Supplied(leaf) != nil || slices.Contains(l.reference, leaf.Root)
	})
}

// EachReadable runs work on a lane's share of tables, and returns those that were
// rewritten after the snapshot. Otherwise one table that is truncated every
// minute would keep a long job from ever ending.
func (l Layout) EachReadable(leaves []schema.Leaf, target string, work func([]reconcile.Scope) error) ([]change.OID, error) {
	scopes := l.Scopes(leaves, target)
	if len(scopes) == 0 {
		return nil, nil
	}
	if err := work(scopes); !errors.Is(err, reconcile.ErrRewritten) {
		return nil, err
	}
	if len(leaves) == 1 {
		return []change.OID{leaves[0].OID}, nil
	}
	first, err := l.EachReadable(leaves[:len(leaves)/2], target, work)
	if err != nil {
		return nil, err
	}
	second, err := l.EachReadable(leaves[len(leaves)/2:], target, work)
	return append(first, second...), err
}
