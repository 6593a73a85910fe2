package link

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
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

	existing map[change.OID]bool // the source's tables when from and to were matched with them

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

func (s *session) placeWhenOpen(ctx context.Context, source *pgx.Conn, lanes []*lane) error {
	return s.awaitOpen(ctx, lanes, errTargetMoving, func() (err error) {
		s.placing, err = s.link.place(ctx, s.shard, source)
		return err
	})
}

// assignments names the placements, on both sites, of each of these tables that has one.
func (p placing) assignments(leaves []schema.Leaf) map[string]string {
	assigned := map[string]string{}
	for _, leaf := range leaves {
		if text := describePlacement("from ", p.onSource(leaf)) + describePlacement(" to ", p.onTarget(leaf)); text != "" {
			assigned[leaf.Root.SQL()] = text
		}
	}
	return assigned
}

func describePlacement(side string, placed *site.Placed) string {
	switch {
	case placed == nil:
		return ""
	case placed.KeyRenamed():
		return side + placed.Name + " by " + placed.Key.String()
	}
	return side + placed.Name
}

// place reads both sites' maps, storing the first ones if need be, and finds their tables on the source.
func (l *link) place(ctx context.Context, shard int, source *pgx.Conn) (p placing, err error) {
	p = placing{shardName: l.From.Shards[shard].Name, home: shard == 0}
	if p.from, err = placeOn(ctx, source, l.From); err != nil {
		return p, err
	}
	if p.to, err = placeOn(ctx, source, l.To); err != nil {
		return p, err
	}
	if hasRange(p.to, site.Range.Closed) {
		return p, errTargetMoving
	}
	if len(l.From.Placements)+len(l.To.Placements) == 0 {
		return p, nil
	}
	leaves, err := listLeaves(ctx, source, schema.Selection{})
	p.existing = map[change.OID]bool{}
	for _, leaf := range leaves {
		p.existing[leaf.RootOID] = true
	}
	return p, err
}

func placeOn(ctx context.Context, source *pgx.Conn, s site.Site) (*site.Map, error) {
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

// requirePlacing restarts the session if a table has joined or left a placement, or a key was renamed, as q sees the
// source. It returns the target's map, with its tables called as they are there.
func (s *session) requirePlacing(ctx context.Context, q pg.Querier) (*site.Map, error) {
	from, err := s.from.In(ctx, q)
	if err != nil {
		return nil, err
	}
	to, err := s.to.In(ctx, q)
	if err != nil {
		return nil, err
	}
	if !from.SameMembers(s.from) || !to.SameMembers(s.to) {
		s.restart(errRestart)
		return nil, errRestart
	}
	return to, nil
}

// onSource is a table's placement on the source site, or nil if it is on every shard.
func (p placing) onSource(leaf schema.Leaf) *site.Placed { return p.placementIn(p.from, leaf) }

// onTarget is the same on the target site.
func (p placing) onTarget(leaf schema.Leaf) *site.Placed { return p.placementIn(p.to, leaf) }

// placementIn goes by OID, since a table has other names at other places in the stream.
func (p placing) placementIn(m *site.Map, leaf schema.Leaf) *site.Placed {
	if p.existing[leaf.RootOID] {
		return m.PlacedByOID(leaf.RootOID)
	}
	return m.Placed(leaf.Root)
}

// supplied is the condition on the source shard's rows, "" for all. It reports
// false for a table that another shard supplies.
func (p placing) supplied(leaf schema.Leaf) (string, bool) {
	switch placed := p.onSource(leaf); {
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
func (p placing) truncated(leaf schema.Leaf, target string) string {
	supplied, _ := p.supplied(leaf) // the router has left out what this shard does not supply
	if placed := p.onTarget(leaf); placed != nil && slices.ContainsFunc(placed.Ranges, func(r site.Range) bool { return r.Move != nil }) {
		return both(supplied, placed.Predicate(target))
	}
	return both(supplied, "")
}

// owned is the condition on the rows that belong on a target shard, "" for all.
func (p placing) owned(leaf schema.Leaf, target string) string {
	if placed := p.onTarget(leaf); placed != nil {
		return placed.Predicate(target)
	}
	return ""
}

// scopes is one lane's share of some tables.
func (p placing) scopes(leaves []schema.Leaf, target string) []reconcile.Scope {
	var scopes []reconcile.Scope
	for _, leaf := range leaves {
		if supplied, ok := p.supplied(leaf); ok {
			scopes = append(scopes, reconcile.Scope{Table: leaf.Name, Where: both(supplied, p.owned(leaf, target))})
		}
	}
	return scopes
}

// strays covers the rows on a target shard that belong on another. The home shard's lanes look for them.
func (p placing) strays(leaves []schema.Leaf, target string) []reconcile.Scope {
	var scopes []reconcile.Scope
	for _, leaf := range leaves {
		if placed := p.onTarget(leaf); placed != nil && p.home {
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
