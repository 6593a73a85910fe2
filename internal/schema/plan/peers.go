package plan

import (
	"slices"
	"strings"
)

// Several source shards feed one target, each with OIDs of its own and at its
// own pace. What cannot harm another shard's rows is applied when it first
// arrives, and the later arrivals find it there. The rest is applied by whichever
// shard sends it last, which also records it in the others' states.

// awaitedError is the failure of a step that other source shards have yet to send.
type awaitedError struct{ sources []string }

func (e *awaitedError) Error() string {
	return "waiting for the same change from source shard " + strings.Join(e.sources, ", ")
}

// twin is a peer's view of one of the target's objects.
type twin struct {
	*State
	have, want *object // either may be nil
}

// counterpart finds the object in set that has the address which o has in from.
func counterpart(from *Objects, o *object, set *Objects) *object {
	var parent key
	if o.parent != (key{}) {
		above := counterpart(from, from.get(o.parent), set)
		if above == nil {
			return nil
		}
		parent = above.key
	}
	for k := range set.within[parent] {
		if c := set.get(k); c.name == o.name && c.kind == o.kind && (o.kind != kindRoutine || set.arguments(c) == from.arguments(o)) {
			return c
		}
	}
	return nil
}

// twinsOf gives each peer's view of an applied object.
func twinsOf(p *Planner, have *object) []twin {
	twins := make([]twin, len(p.Peers))
	for i, peer := range p.Peers {
		twins[i] = twin{State: peer, have: counterpart(p.applied, have, peer.applied)}
		if twins[i].have != nil {
			twins[i].want = peer.goal(twins[i].have.key)
		}
	}
	return twins
}

// futureTwins gives the view of each peer that has the parent of an object which is not applied yet.
func futureTwins(p *Planner, goal *object) []twin {
	var twins []twin
	for _, t := range twinsOf(p, p.applied.get(goal.parent)) {
		if t.want != nil {
			twins = append(twins, twin{State: t.State, want: t.wanted.named(t.want.key, goal)})
		}
	}
	return twins
}

// await returns an *awaitedError unless every twin agrees.
func await(twins []twin, agrees func(twin) bool) error {
	var sources []string
	for _, t := range slices.DeleteFunc(slices.Clone(twins), agrees) {
		sources = append(sources, t.Source)
	}
	if len(sources) > 0 {
		return &awaitedError{sources}
	}
	return nil
}

// restricts reports whether o could reject the rows of a shard that does not have it yet.
func (o *object) restricts() bool {
	return o.is(kindCheck, kindForeignKey) || o.is(kindIndex) && (o.has(attrUnique) || o.has(attrConstraint))
}

// awaitDrop returns an *awaitedError while a peer needs an object. One that has
// yet to add a column will: it must not find a later column of that name in its place.
func awaitDrop(p *Planner, have *object, twins []twin) error {
	return await(twins, func(t twin) bool {
		return t.want == nil && (t.have != nil || !have.is(kindColumn) || have.key.retired())
	})
}

// takeOver lets an object that the source has dropped and created again stay
// on the target, if the peers have it as it now is. A peer that is ahead may
// have done both before this source first had it, and would be awaited for ever.
func (p *Planner) takeOver() {
	if len(p.Peers) == 0 {
		return
	}
	for _, k := range p.agenda() {
		have := p.applied.get(k)
		if have == nil || p.wanted.get(k) != nil || have.is(kindColumn, kindLabel) || have.restricts() {
			continue
		}
		next := counterpart(p.applied, have, p.wanted)
		if next == nil || p.applied.get(next.key) != nil {
			continue
		}
		users := slices.DeleteFunc(twinsOf(p, have), func(t twin) bool { return t.want == nil })
		wanted := outline(p.wanted, next)
		if len(users) == 0 || slices.ContainsFunc(users, func(t twin) bool { return !slices.Equal(outline(t.wanted, t.want), wanted) }) {
			continue
		}
		p.state.rekey(have.with(attrShape, next.get(attrShape)), next.key)
		for _, part := range p.applied.sorted(p.applied.within[next.key]) {
			if part.is(kindColumn, kindLabel) && p.wanted.named(next.key, part) != nil {
				p.state.forget(part.key) // to be found again under its new key
			}
		}
	}
}

// outline is what two databases' objects share if one can stand for the other.
func outline(s *Objects, o *object) []string {
	outline := []string{o.get(attrDefinition), o.get(attrPartitionKey), o.text(attrBody), o.text(attrFixedBody)}
	for _, part := range slices.Concat(s.parts(o.key, kindColumn), s.labels(o.key)) {
		outline = append(outline, part.name, part.text(attrType), part.text(attrGenerated))
	}
	return outline
}
