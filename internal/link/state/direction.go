package state

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"waybill/internal/link/fence"
	"waybill/internal/pg"
)

// Direction is the way in which a link runs now.
type Direction struct {
	Spec             // From takes the writes
	Turned bool      // that is the reverse of the Spec that was given
	Last   *Handover // nil if the link was never reversed
	Fenced bool      // a switchover that is not yet decided has fenced the source

	// Restored says that the old source is back at a time before the last handover. Last then reads as a failover's, until it rejoins.
	Restored bool

	seen   sides    // as the Spec was given
	unseen []string // the addresses of the shards that did not answer
}

// Generation counts the link's reversals.
func (d Direction) Generation() int64 {
	if d.Last == nil {
		return 0
	}
	return d.Last.Generation
}

// Lineage lists the ids that the link has had since it was first reversed, oldest first. It is nil if it never was.
func (d Direction) Lineage() []string {
	if d.Last == nil {
		return nil
	}
	ids := []string{d.Last.Family}
	for range d.Generation() {
		ids = append(ids, SuccessorID(ids[len(ids)-1]))
	}
	return ids
}

// Orient goes by the latest handover on the shards that answer. Missing one
// does no harm: a retired link can commit nothing, and FindOrCreate will not revive it.
func Orient(ctx context.Context, spec Spec) Direction {
	shards, targets := slices.Concat(spec.To.Shards, spec.From.Shards), len(spec.To.Shards)
	seen := make([]sighting, len(shards))
	peers, failures := identifyAnd(ctx, shards, func(ctx context.Context, i int, q pg.Querier) error { return seen[i].read(ctx, q) })
	var all []Handover
	for _, s := range seen {
		all = append(all, s.handovers...)
	}
	d, family := Direction{Spec: spec}, ""
	for i := range shards {
		onTarget, others := i < targets, peers[:targets]
		if onTarget {
			others = peers[targets:]
		}
		id, h := seen[i].choose(spec, others, all)
		if h == nil && id != "" && onTarget {
			d, family = Direction{Spec: spec}, id // it means a link that was never reversed
			break
		}
		if h != nil && (h.Generation > d.Generation() || h.Generation == d.Generation() && h.Leads && !d.Last.Leads) {
			d.Last, d.Turned, family = h, h.Leads == onTarget, id
		}
	}
	d.seen = sides{sources: peers[targets:], failures: failures[:targets]}
	d.seen.untouched = errors.Join(failures...) == nil && !slices.ContainsFunc(peers, func(p Peer) bool { return p.Identity != "" })
	for _, s := range seen[:targets] {
		d.seen.links = append(d.seen.links, s.links)
	}
	sources, followers := seen[targets:], seen[:targets]
	if d.Turned {
		d.Spec, sources, followers = spec.Reversed(), followers, sources
	}
	d.Fenced = slices.ContainsFunc(sources, func(s sighting) bool { return slices.Contains(s.fences, family) })
	if d.noteUnseen(shards, failures); len(d.unseen) == 0 {
		d.Restored, failures = d.wasRestored(ctx, followers)
		d.noteUnseen(d.To.Shards, failures)
	}
	if d.Restored {
		d.Last.AwaitRejoin()
	}
	return d
}

func (d *Direction) noteUnseen(shards []pg.Endpoint, failures []error) {
	for i, failure := range failures {
		if failure != nil {
			d.unseen = append(d.unseen, shards[i].Address())
		}
	}
}

// wasRestored tells a restore from a drop that reached only the old source, which leaves no trace of the link there.
func (d Direction) wasRestored(ctx context.Context, followers []sighting) (restored bool, failures []error) {
	knows := func(generation int64) func(sighting) bool {
		return func(s sighting) bool {
			return slices.ContainsFunc(s.handovers, func(h Handover) bool { return h.Family == d.Last.Family && h.Generation >= generation })
		}
	}
	if d.Last == nil || !d.Last.Leads || d.Last.Phase != Joined || slices.ContainsFunc(followers, knows(d.Generation())) {
		return false, nil
	}
	// They may have been read just before they joined, so this looks again.
	followers, entries := make([]sighting, len(followers)), make([]Registration, len(followers))
	peers, failures := identifyAnd(ctx, d.To.Shards, func(ctx context.Context, i int, q pg.Querier) (err error) {
		if entries[i], err = ReadRegistration(ctx, q, d.Last.Family); err != nil {
			return err
		}
		return followers[i].read(ctx, q)
	})
	replaced := slices.ContainsFunc(peers, func(p Peer) bool { return !anyPair([]Peer{p}, d.Last.Peers, SameIdentity) })
	if errors.Join(failures...) != nil || replaced || slices.ContainsFunc(followers, knows(d.Generation())) {
		return false, failures
	}
	return entries[0].Link != "" || slices.ContainsFunc(followers, knows(1)), nil
}

// Saw reports whether a shard answered Orient.
func (d Direction) Saw(shard pg.Endpoint) bool { return !slices.Contains(d.unseen, shard.Address()) }

// sighting is what one shard knows that bears on a link's direction.
type sighting struct {
	links     []Row
	handovers []Handover
	fences    []string // those that are up
}

func (s *sighting) read(ctx context.Context, q pg.Querier) error {
	return pg.Together(ctx, q, pg.Into(ctx, &s.links, ReadRows), pg.Into(ctx, &s.handovers, ReadHandovers), pg.Into(ctx, &s.fences, fence.ListRaised))
}

// choose picks the family that a Spec means, and its handover if it has had one.
func (s *sighting) choose(spec Spec, peers []Peer, all []Handover) (family string, h *Handover) {
	var candidates []Row
	for _, h := range s.handovers {
		row := h.Retired
		row.ID, row.Sources = h.Family, h.Peers
		candidates = append(candidates, row)
	}
	for _, l := range s.links {
		if !slices.ContainsFunc(all, func(h Handover) bool { return l.ID == h.Retired.ID || l.ID == SuccessorID(h.Retired.ID) }) {
			candidates = append(candidates, l)
		}
	}
	row, _ := choose(spec, peers, candidates)
	if at := slices.IndexFunc(s.handovers, func(h Handover) bool { return h.Family == row.ID }); at >= 0 {
		h = &s.handovers[at]
	}
	return row.ID, h
}

// RequireLink fails if there is no link to work on: --from and --to name it as it
// ran before, or a switchover has ended it. A file's link keeps its name.
func (d Direction) RequireLink() error {
	if d.Ended() || d.Turned && d.Name == "" {
		return d.HandedOver()
	}
	return nil
}

// Ended reports that the last switchover started no reverse link.
func (d Direction) Ended() bool { return d.Last != nil && d.Last.OneWay }

// HandedOver is the error for a command that takes the link to run the old way.
func (d Direction) HandedOver() error {
	leader := d.From.Home().Address()
	if d.Ended() {
		return &pg.UserError{
			What: fmt.Sprintf("a one-way switchover ended this link, and %s takes the writes now", leader),
			Next: "to lift the old source's fence, run " + d.Command("drop"),
		}
	}
	return &pg.UserError{
		What: fmt.Sprintf("this link was reversed, and %s takes the writes now", leader),
		Next: "swap --from and --to, or end the link with " + d.Command("drop"),
	}
}

// Unfinished is the error for a command that must wait until the last handover is complete.
func (d Direction) Unfinished() error {
	words := []string{"failover"}
	if d.Last.Planned {
		words = []string{"switchover"}
	}
	if d.Last.Planned && d.File != "" && !d.Turned {
		words = append(words, "--back")
	}
	again := d.Reversed().Command(words...)
	if d.File != "" && len(d.Last.Together) > 1 {
		again = pg.Command(append(words, "-c", d.File)...)
	}
	return &pg.UserError{
		What: fmt.Sprintf("a %s to %s was cut short", words[0], d.From.Home().Address()),
		Next: "first run that again: " + again,
	}
}
