package handover

import (
	"context"
	"errors"
	"slices"

	"waybill/internal/pg"
	"waybill/internal/reference"
	"waybill/internal/schema"
	"waybill/internal/sequence"
	"waybill/internal/site"
	"waybill/internal/task"
)

// shards is what a sharded site needs in order to take the writes, or to give them up.
type shards struct{ *move }

func (s shards) Check(ctx context.Context) ([]pg.Finding, error) {
	return nil, sequence.RequireChoice(ctx, s.From)
}

func (s shards) Prepare(ctx context.Context) error { return openShards(ctx, s.From) }

// Drain brings the old source's reference tables up to date, since the reverse link presumes every shard's equal to the home's.
func (s shards) Drain(ctx context.Context) error {
	if err := sequence.RequireChoice(ctx, s.From); err != nil { // again, since the link has just set the sequences
		return err
	}
	tables := reference.Tables{Home: s.To.Home(), Roots: slices.DeleteFunc(slices.Clone(s.To.Reference), func(table pg.Name) bool {
		return !s.old.Covers(schema.Leaf{Name: table, Root: table})
	})}
	return errors.Join(task.Each(s.To.Shards, func(_ int, shard pg.Endpoint) error { return tables.Refresh(ctx, shard, s.DataDir) })...)
}

// Open is for the sequences that have come since Prepare.
func (s shards) Open(ctx context.Context) error { return sequence.Interleave(ctx, s.From) }

// openShards readies a site for applications: each shard takes only its own writes, and gives out only its own ids.
func openShards(ctx context.Context, s site.Site) error {
	if len(s.Reference) > 0 {
		if err := errors.Join(task.Each(s.Shards, func(_ int, shard pg.Endpoint) error { return s.FenceShard(ctx, shard) })...); err != nil {
			return err
		}
	}
	return sequence.Interleave(ctx, s)
}
