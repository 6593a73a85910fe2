package site

import (
	"errors"
	"slices"

	"waybill/internal/keyspace"
)

// The reasons that a split or a merge is refused.
var (
	ErrIsBound     = errors.New("a range starts there already")
	ErrNotBound    = errors.New("no two ranges meet there")
	ErrTwoOwners   = errors.New("the two ranges are on different shards")
	ErrRangeMoving = errors.New("the range is moving")
)

// Split returns the placement with a new range that starts at a position.
func (p *Placed) Split(at keyspace.Position) (*Placed, error) {
	i := p.Find(at)
	parent := p.Ranges[i]
	switch {
	case parent.Start == at:
		return nil, ErrIsBound
	case parent.Move != nil:
		return nil, ErrRangeMoving
	}
	low, high := parent, parent
	low.End, low.ID, low.Parents = at, p.nextID(), []int64{parent.ID}
	high.Start, high.ID, high.Parents = at, low.ID+1, low.Parents
	return p.replace(i, i+1, low, high), nil
}

// Merge returns the placement with the range that starts at a position joined to the one before it.
func (p *Placed) Merge(at keyspace.Position) (*Placed, error) {
	i := p.Find(at)
	if i == 0 || p.Ranges[i].Start != at {
		return nil, ErrNotBound
	}
	low, high := p.Ranges[i-1], p.Ranges[i]
	switch {
	case low.Move != nil || high.Move != nil:
		return nil, ErrRangeMoving
	case low.Shard != high.Shard:
		return nil, ErrTwoOwners
	}
	return p.replace(i-1, i+1, Range{
		Interval: keyspace.Interval{Start: low.Start, End: high.End},
		ID:       p.nextID(), Parents: []int64{low.ID, high.ID},
		Shard: low.Shard, Epoch: max(low.Epoch, high.Epoch),
	}), nil
}

// WithRange returns the placement with r in place of the range that has its start.
func (p *Placed) WithRange(r Range) *Placed {
	i := p.Find(r.Start)
	return p.replace(i, i+1, r)
}

func (p *Placed) replace(from, to int, ranges ...Range) *Placed {
	next := *p
	next.Ranges = slices.Concat(p.Ranges[:from], ranges, p.Ranges[to:])
	return &next
}

// nextID never repeats an id, because a range is only ever replaced by ranges with greater ones.
func (p *Placed) nextID() int64 {
	var greatest int64
	for _, r := range p.Ranges {
		greatest = max(greatest, r.ID)
	}
	return greatest + 1
}
