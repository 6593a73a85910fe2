package link

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/link/fence"
	"waybill/internal/pg"
)

// bearing is the direction in which a link runs now.
type bearing struct {
	Spec             // From takes the writes
	turned bool      // that is the reverse of the Spec that was given
	last   *handover // nil if the link was never reversed
	fenced bool      // a switchover that is not yet decided has fenced the source
}

func (b bearing) generation() int64 {
	if b.last == nil {
		return 0
	}
	return b.last.Generation
}

func (s Spec) reversed() Spec {
	s.From, s.To = s.To, s.From
	return s
}

// orient goes by the latest handover on the shards that answer. Missing one
// does no harm: a retired link can commit nothing, and propose will not revive it.
func orient(ctx context.Context, spec Spec) bearing {
	shards, targets := slices.Concat(spec.To.Shards, spec.From.Shards), len(spec.To.Shards)
	peers, seen := make([]peer, len(shards)), make([]sighting, len(shards))
	_ = glance(ctx, shards, func(ctx context.Context, i int, conn *pgx.Conn) (err error) {
		if peers[i].Identity, err = pg.Identity(ctx, conn); err != nil || peers[i].Identity == "" {
			return err
		}
		return seen[i].read(ctx, conn)
	})
	var all []handover
	for i, shard := range shards {
		peers[i].Address, all = shard.Address(), append(all, seen[i].handovers...)
	}
	b, family := bearing{Spec: spec}, ""
	for i := range shards {
		onTarget, others := i < targets, peers[:targets]
		if onTarget {
			others = peers[targets:]
		}
		id, h := seen[i].choose(spec, others, all)
		if h == nil && id != "" && onTarget {
			b, family = bearing{Spec: spec}, id // it means a link that was never reversed
			break
		}
		if h != nil && (h.Generation > b.generation() || h.Generation == b.generation() && h.Leads && !b.last.Leads) {
			b.last, b.turned, family = h, h.Leads == onTarget, id
		}
	}
	sources := seen[targets:]
	if b.turned {
		b.Spec, sources = spec.reversed(), seen[:targets]
	}
	b.fenced = slices.ContainsFunc(sources, func(s sighting) bool { return slices.Contains(s.fences, family) })
	return b
}

// sighting is what one shard knows that bears on a link's direction.
type sighting struct {
	links     []stored
	handovers []handover
	fences    []string // those that are up
}

func (s *sighting) read(ctx context.Context, q pg.Querier) (err error) {
	if s.links, err = readLinks(ctx, q); err != nil {
		return err
	}
	if s.handovers, err = readHandovers(ctx, q); err != nil {
		return err
	}
	s.fences, err = fence.ListRaised(ctx, q)
	return err
}

// choose picks the family that a Spec means, and its handover if it has had one.
func (s *sighting) choose(spec Spec, peers []peer, all []handover) (family string, h *handover) {
	var candidates []stored
	for _, h := range s.handovers {
		row := h.Retired
		row.ID, row.Sources = h.Family, h.Peers
		candidates = append(candidates, row)
	}
	for _, l := range s.links {
		if !slices.ContainsFunc(all, func(h handover) bool { return l.ID == h.Retired.ID || l.ID == successorID(h.Retired.ID) }) {
			candidates = append(candidates, l)
		}
	}
	row, _ := choose(spec, peers, candidates)
	if at := slices.IndexFunc(s.handovers, func(h handover) bool { return h.Family == row.ID }); at >= 0 {
		h = &s.handovers[at]
	}
	return row.ID, h
}

// current is the Spec for a command that works on the link as it runs now. A
// file's link keeps its name; --from and --to say which way the user means.
func current(ctx context.Context, spec Spec) (Spec, error) {
	b := orient(ctx, spec)
	return b.Spec, b.refuseStaleFlags()
}

func findCurrent(ctx context.Context, spec Spec) (*link, error) {
	spec, err := current(ctx, spec)
	if err != nil {
		return nil, err
	}
	return find(ctx, spec)
}

func (b bearing) refuseStaleFlags() error {
	if b.turned && b.Name == "" {
		return b.handedOver()
	}
	return nil
}

// annotate adds to a status what is left to do of a handover.
func (b bearing) annotate(status Status) Status {
	switch {
	case b.last != nil && !b.last.Finished:
		status.Reason = b.unfinished().Error()
	case b.last != nil && !b.last.Joined:
		status.Reason = "the old source has not rejoined since the failover; " + status.Reason
	case b.fenced:
		status.Reason = "the source is fenced by a switchover; if that was cut short, run it again"
	default:
		return status
	}
	if status.Health != Diverged {
		status.Health = Unavailable
	}
	return status
}

func (b bearing) handedOver() error {
	return &pg.UserError{
		What: fmt.Sprintf("this link was reversed, and %s takes the writes now", b.From.Home().Address()),
		Next: "swap --from and --to, or end the link with " + b.Command("drop"),
	}
}
