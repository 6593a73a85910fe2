package site

import (
	"errors"
	"fmt"
	"slices"

	"waybill/internal/change"
	"waybill/internal/keyspace"
	"waybill/internal/rows"
)

// ErrMoving reports a key whose range is between two owners. Load the map again.
var ErrMoving = errors.New("the key's range is changing owner")

// Router finds the shards of one relation's rows. It is not for concurrent use.
type Router struct {
	*rows.Locator
	owners keyspace.Steps[int] // 1 + the shard's index; 0 for a closed range
}

// Router prepares to route rows of rel.
func (p *Placed) Router(rel *change.Relation) (*Router, error) {
	locator, err := rows.NewLocator(p.Key, rel)
	if err != nil {
		return nil, fmt.Errorf("placement %s: %w", p.Name, err)
	}
	r := &Router{Locator: locator}
	for _, each := range p.Ranges {
		owner := 0
		if !each.Closed() {
			owner = 1 + slices.Index(p.shards, each.Shard)
		}
		if n := len(r.owners); n == 0 || r.owners[n-1].Value != owner {
			r.owners = append(r.owners, keyspace.Step[int]{Start: each.Start, Value: owner})
		}
	}
	return r, nil
}

// Route returns the index in Site.Shards of the shard that owns a row.
func (r *Router) Route(values []change.Value) (shard int, err error) {
	position, err := r.Position(values)
	if err != nil {
		return 0, err
	}
	if owner := r.owners.At(position); owner > 0 {
		return owner - 1, nil
	}
	return 0, ErrMoving
}
