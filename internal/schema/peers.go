package schema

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
	*state
	have, want *object // either may be nil
}

// counterpart finds the object in set that has the address which o has in from.
func counterpart(from *objects, o *object, set *objects) *object {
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

// twins gives each peer's view of an applied object.
func (r *run) twins(have *object) []twin {
	twins := make([]twin, len(r.m.peers))
	for i, peer := range r.m.peers {
		twins[i] = twin{state: peer, have: counterpart(r.applied, have, peer.applied)}
		if twins[i].have != nil {
			twins[i].want = peer.goal(twins[i].have.key)
		}
	}
	return twins
}

// futureTwins gives the view of each peer that has the parent of an object which is not applied yet.
func (r *run) futureTwins(goal *object) []twin {
	var twins []twin
	for _, t := range r.twins(r.applied.get(goal.parent)) {
		if t.want != nil {
			twins = append(twins, twin{state: t.state, want: t.wanted.named(t.want.key, goal)})
		}
	}
	return twins
}

// await returns an *awaitedError unless every twin agrees.
func await(twins []twin, agrees func(twin) bool) error {
	var sources []string
	for _, t := range slices.DeleteFunc(slices.Clone(twins), agrees) {
		sources = append(sources, t.source)
	}
	if len(sources) > 0 {
		return &awaitedError{sources}
	}
	return nil
}

// restricts reports whether o could reject the rows of a shard that does not have it yet.
func (o *object) restricts() bool {
	return o.is(kindCheck, kindForeignKey) || o.is(kindIndex) && (o.has("unique") || o.has("constraint"))
}
