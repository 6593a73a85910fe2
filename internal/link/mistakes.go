package link

import (
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"waybill/internal/pg"
	"waybill/internal/schema"
)

// These checks catch a Spec that names its sides the wrong way round, or names a copy of one.

// refuseToWriteSource fails if a link runs the other way and reads a table that spec would write.
func refuseToWriteSource(ctx context.Context, spec Spec) error {
	writers := identify(ctx, spec.To.Shards)
	return onSources(ctx, spec, func(conn *pgx.Conn) error {
		links, err := readLinks(ctx, conn)
		links = slices.DeleteFunc(links, func(l stored) bool {
			return l.Dropping || !anyPair(writers, l.Sources, sameIdentity) && !anyPair(writers, l.Sources, sameAddress)
		})
		if err != nil || len(links) == 0 {
			return err
		}
		leaves, err := listLeaves(ctx, conn, schema.Selection{Tables: spec.Tables, Exclude: spec.ExcludeTables})
		for _, opposite := range links {
			covered := func(leaf schema.Leaf) bool {
				return (&link{stored: opposite}).selection().Includes(leaf.Name, leaf.Root)
			}
			if i := slices.IndexFunc(leaves, covered); i >= 0 {
				return &pg.UserError{
					What:  "will not write to " + spec.To.Home().Address(),
					Cause: fmt.Sprintf("it is the source of the link between these two, which ships %s from there", leaves[i].Name),
					Next:  "swap the two sides",
				}
			}
		}
		return err
	})
}

func onSources(ctx context.Context, spec Spec, check func(*pgx.Conn) error) error {
	for _, shard := range spec.From.Shards {
		if err := shard.Briefly(ctx, check); err != nil {
			return err
		}
	}
	return nil
}

func anyPair(ours, theirs []peer, same func(a, b peer) bool) bool {
	return slices.ContainsFunc(ours, func(a peer) bool {
		return slices.ContainsFunc(theirs, func(b peer) bool { return same(a, b) })
	})
}

// identify describes the shards that answer, and the others by address alone.
func identify(ctx context.Context, shards []pg.Endpoint) []peer {
	peers := make([]peer, len(shards))
	_ = glance(ctx, shards, func(ctx context.Context, i int, conn *pgx.Conn) (err error) {
		peers[i].Identity, err = pg.Identity(ctx, conn)
		return err
	})
	for i, shard := range shards {
		peers[i].Name, peers[i].Address = shard.Name, shard.Address()
	}
	return peers
}

// refuseTwinTarget fails for a new link whose target has the identity of a
// database that feeds its source. That one's changes would pass for the target's own echoes.
func refuseTwinTarget(ctx context.Context, spec Spec) error {
	targets := identify(ctx, spec.To.Shards)
	return onSources(ctx, spec, func(conn *pgx.Conn) error {
		links, err := readLinks(ctx, conn)
		for _, upstream := range links {
			for _, feeder := range upstream.Sources {
				twin := func(target peer) bool { return sameIdentity(target, feeder) && !sameAddress(target, feeder) }
				if i := slices.IndexFunc(targets, twin); i >= 0 {
					return &pg.UserError{
						What: fmt.Sprintf("cannot tell %s from %s, which feeds this link's source", targets[i].Address, feeder.Address),
						Next: "if it is a copy, run DROP SCHEMA waybill CASCADE in it; if it is the same database, use the same address",
					}
				}
			}
		}
		return err
	})
}

// refuseCopiedTarget keeps a copy from moving the slot that its original reads.
// A shard that was restored in place, or beside others that are unchanged, is no copy.
func (s Spec) refuseCopiedTarget(entry registration, targets []peer) error {
	if len(entry.Targets) == 0 || anyPair(targets, entry.Targets, sameIdentity) || anyPair(targets, entry.Targets, sameAddress) {
		return nil
	}
	from := s.From.Home().WithoutSecrets()
	original := entry.Targets[0].Address
	return &pg.UserError{
		What: "will not ship to " + targets[0].Address, Cause: "it is a copy of the link's target, " + original,
		Next: "if the original is gone for good, give up its slot and try again: " + pg.Command("drop", "--from", from, "--to", "postgres://"+original),
	}
}

// dropsACopy reports that the link's target is a copy, so that the slots are its
// original's. It fails for a shard that could be either: a physical copy at an address not on record.
func (l *link) dropsACopy(ctx context.Context) (bool, error) {
	sources, targets := identify(ctx, l.From.Shards), identify(ctx, l.To.Shards)
	entries := make([]registration, len(sources))
	// Drop reports a source that does not answer.
	_ = glance(ctx, l.From.Shards, func(ctx context.Context, i int, conn *pgx.Conn) error {
		all, err := readRegistrations(ctx, conn)
		if at := slices.IndexFunc(all, func(r registration) bool { return r.Link == l.ID }); at >= 0 {
			entries[i] = all[at]
		}
		return err
	})
	if err := l.refuseMoved(sources, l.storedSources); err != nil {
		return false, err
	}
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

func (s Spec) refuseMoved(shards, recorded []peer) error {
	if anyPair(shards, recorded, sameAddress) || !anyPair(shards, recorded, sameIdentity) {
		return nil
	}
	return &pg.UserError{
		What:  "will not drop the link",
		Cause: fmt.Sprintf("%s may be only a copy of the database that the link knows at %s", shards[0].Address, recorded[0].Address),
		Next:  "use that address; if the database has moved, record the new one first with " + s.Command("sync", "--once"),
	}
}
