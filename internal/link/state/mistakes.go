package state

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/cluster"
	"waybill/internal/link/share"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/site"
)

// These checks catch a Spec that names its sides the wrong way round, or names a copy of one.

// eachUpstream shows check the links into each of a Spec's source shards.
func eachUpstream(ctx context.Context, spec Spec, check func(*pgx.Conn, Row) error) error {
	for _, shard := range spec.From.Shards {
		err := shard.Briefly(ctx, func(conn *pgx.Conn) error {
			links, err := ReadRows(ctx, conn)
			for _, upstream := range links {
				err = cmp.Or(err, check(conn, upstream))
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// RefuseToWriteSource fails if a link runs the other way and reads a table that spec would write.
func RefuseToWriteSource(ctx context.Context, spec Spec) error {
	return eachUpstream(ctx, spec, func(conn *pgx.Conn, upstream Row) error {
		writers := identify(ctx, spec.To.Shards)
		if upstream.Dropping || !meet(writers, upstream.Sources) {
			return nil
		}
		leaves, err := share.ListLeaves(ctx, conn, schema.Selection{Tables: spec.Tables, Exclude: spec.ExcludeTables})
		if i := slices.IndexFunc(leaves, upstream.Covers); i >= 0 {
			return &pg.UserError{
				What:  "will not write to " + spec.To.Home().Address(),
				Cause: fmt.Sprintf("it is the source of the link between these two, which ships %s from there", leaves[i].Name),
				Next:  "swap the two sides",
			}
		}
		return err
	})
}

// refuseToWriteLeader fails for a new link that would undo a handover, whose reverse link may have yet to exist.
func refuseToWriteLeader(ctx context.Context, spec Spec) error {
	var handovers []Handover
	err := spec.To.Home().Briefly(ctx, func(conn *pgx.Conn) (err error) {
		handovers, err = ReadHandovers(ctx, conn)
		return err
	})
	if cluster.NoDatabase(err) {
		return nil
	}
	if err != nil || len(handovers) == 0 {
		return err
	}
	sources := identify(ctx, spec.From.Shards)
	for _, h := range handovers {
		if !h.Leads || !meet(sources, h.Peers) {
			continue
		}
		var leaves []schema.Leaf
		err := spec.From.Home().Briefly(ctx, func(conn *pgx.Conn) (err error) {
			leaves, err = share.ListLeaves(ctx, conn, schema.Selection{Tables: spec.Tables, Exclude: spec.ExcludeTables})
			return err
		})
		if i := slices.IndexFunc(leaves, h.Retired.Covers); i >= 0 {
			return &pg.UserError{
				What:  "will not write to " + spec.To.Home().Address(),
				Cause: fmt.Sprintf("it has taken over the writes to %s from this source", leaves[i].Name),
				Next:  "give the link its earlier name or table patterns until the source has rejoined, or drop it by those",
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// RefuseUpstream fails for a source in the middle of a chain. What the link before
// it writes would pass a fence, and never reach the new leader.
func (l *Link) RefuseUpstream(ctx context.Context) error {
	return eachUpstream(ctx, l.Spec, func(conn *pgx.Conn, upstream Row) error {
		if upstream.ID == SuccessorID(l.ID) {
			return nil
		}
		leaves, err := share.ListLeaves(ctx, conn, l.Selection())
		if i := slices.IndexFunc(leaves, upstream.Covers); i >= 0 {
			return &pg.UserError{
				What: fmt.Sprintf("cannot switch over: another link, from %s, writes %s on the source", upstream.Sources[0].Address, leaves[i].Name),
				Next: "switch that link over first, or drop it",
			}
		}
		return err
	})
}

// refuseTwinTarget fails for a new link whose target has the identity of a
// database that feeds its source. That one's changes would pass for the target's own echoes.
func refuseTwinTarget(ctx context.Context, spec Spec) error {
	return eachUpstream(ctx, spec, func(_ *pgx.Conn, upstream Row) error {
		for _, target := range identify(ctx, spec.To.Shards) {
			twin := func(feeder Peer) bool { return SameIdentity(target, feeder) && !sameAddress(target, feeder) }
			if i := slices.IndexFunc(upstream.Sources, twin); i >= 0 {
				return &pg.UserError{
					What: fmt.Sprintf("cannot tell %s from %s, which feeds this link's source", target.Address, upstream.Sources[i].Address),
					Next: "if it is a copy, run DROP SCHEMA waybill CASCADE in it; if it is the same database, use the same address",
				}
			}
		}
		return nil
	})
}

// refuseCopiedTarget keeps a copy from moving the slot that its original reads.
// A shard that was restored in place, or beside others that are unchanged, is no copy.
func (l *Link) refuseCopiedTarget(entry Registration, targets []Peer) error {
	if len(entry.Targets) == 0 || meet(targets, entry.Targets) {
		return nil
	}
	original := entry.Targets[0].Address
	drop := pg.Command("drop", "--from", l.From.Home().WithoutSecrets(), "--to", "postgres://"+original)
	return Refusal{&pg.UserError{
		What: "will not ship to " + targets[0].Address, Cause: "it is a copy of the link's target, " + original,
		Next: "if the original is gone for good, give up its slot and try again: " + drop,
	}}
}

// TargetIsCopy reports that the link's target is a copy, so that the slots are its
// original's. It fails for a side that could be either: a physical copy at an address not on record.
func (l *Link) TargetIsCopy(ctx context.Context, d Direction) (bool, error) {
	entries := make([]Registration, len(l.From.Shards))
	sources, failures := identifyAnd(ctx, l.From.Shards, func(ctx context.Context, i int, q pg.Querier) (err error) {
		entries[i], err = ReadRegistration(ctx, q, l.ID)
		return err
	})
	if err := d.unread(l.From.Shards, failures); err != nil {
		return false, err
	}
	if err := l.refuseMoved(sources, l.stored.Sources); err != nil {
		return false, err
	}
	targets := identify(ctx, l.To.Shards)
	for _, entry := range entries {
		if l.refuseCopiedTarget(entry, targets) != nil {
			return true, nil
		}
		if err := l.refuseMoved(targets, entry.Targets); err != nil {
			return false, err
		}
	}
	return false, nil
}

// CopiedSide finds a side of a reversed link that is only a copy: it has the handover, and the other side knows another database.
// A side that is away is taken for the original; one that answers with an error is in doubt.
func (d Direction) CopiedSide(ctx context.Context) (copied site.Site, found bool, err error) {
	type view struct {
		own, other []Peer
		handedOver bool
	}
	var views [2]view
	sides := [2]site.Site{d.From, d.To}
	for i, side := range sides {
		v := &views[i]
		var failures []error
		v.own, failures = identifyAnd(ctx, side.Shards, func(ctx context.Context, shard int, q pg.Querier) error {
			if shard > 0 {
				return nil
			}
			handovers, err := ReadHandovers(ctx, q)
			if err != nil {
				return err
			}
			if at := slices.IndexFunc(handovers, func(h Handover) bool { return h.Family == d.Last.Family }); at >= 0 {
				v.other, v.handedOver = handovers[at].Peers, true
				return nil
			}
			entry, err := ReadRegistration(ctx, q, d.Last.Family) // of an old source that has yet to rejoin
			v.other = entry.Targets
			return err
		})
		if err := d.unread(side.Shards, failures); err != nil {
			return copied, false, err
		}
	}
	for i, v := range views {
		known := views[1-i].other
		if v.handedOver && len(known) > 0 && !meet(v.own, known) {
			return sides[i], true, nil
		}
	}
	return copied, false, nil
}

// unread is the failures of a look at shards, less those of the shards that have been away since Orient.
func (d Direction) unread(shards []pg.Endpoint, failures []error) error {
	for i, failure := range failures {
		if failure != nil && (d.Saw(shards[i]) || !pg.Unavailable(failure)) {
			return fmt.Errorf("tell %s from a copy of it: %w", shards[i], failure)
		}
	}
	return nil
}

func (l *Link) refuseMoved(shards, recorded []Peer) error {
	if anyPair(shards, recorded, sameAddress) || !anyPair(shards, recorded, SameIdentity) {
		return nil
	}
	return &pg.UserError{
		What:  "will not drop the link",
		Cause: fmt.Sprintf("%s may be only a copy of the database that the link knows at %s", shards[0].Address, recorded[0].Address),
		Next:  "use that address; if the database has moved, record the new one first with " + l.Command("sync", "--once"),
	}
}
