package reconcile

import (
	"context"
	"errors"
	"slices"
	"sync"

	"waybill/internal/pg"
)

const notPopulated = "55000"

// ViewDigests is the rows of one materialized view on both sides.
type ViewDigests struct {
	Source, Target Digest

	Forbidden bool // the role may not read it on one side
}

// DigestViews reads materialized views at present, so the job must have no snapshots: a refresh
// would hide the rows from one. It leaves out those that are dropped, altered or emptied meanwhile.
func (j Job) DigestViews(ctx context.Context, views []pg.Name) (map[pg.Name]ViewDigests, error) {
	scopes := make([]Scope, len(views))
	for i, name := range views {
		scopes[i] = Scope{Table: name, materialized: true}
	}
	first, pairs, err := j.start(ctx, scopes, false)
	if err != nil {
		return nil, err
	}
	defer first.close()
	pairs = slices.DeleteFunc(pairs, func(p *pair) bool { return p.source == nil || p.target == nil })
	var mu sync.Mutex
	found := map[pg.Name]ViewDigests{}
	return found, share(ctx, first, batches(pairs), func(ctx context.Context, w *worker, batch []*pair) error {
		return w.digestViews(ctx, batch, func(p *pair, digests ViewDigests) {
			mu.Lock()
			defer mu.Unlock()
			found[p.Table] = digests
		})
	})
}

// digestViews takes a batch apart if one of its views cannot be read.
func (w *worker) digestViews(ctx context.Context, batch []*pair, add func(*pair, ViewDigests)) error {
	err := w.holding(ctx, batch, func() error {
		digests, err := w.digests(ctx, batch)
		for i := 0; i < len(batch) && err == nil; i++ {
			add(batch[i], ViewDigests{Source: digests.source[i], Target: digests.target[i]})
		}
		return err
	})
	forbidden := pg.Code(err) == pg.InsufficientPrivilege
	if !forbidden && !errors.Is(err, ErrRewritten) && pg.Code(err) != notPopulated {
		return err
	}
	if err := together(ctx, w.source.end, w.target.end); err != nil {
		return err
	}
	if len(batch) == 1 {
		if forbidden {
			add(batch[0], ViewDigests{Forbidden: true})
		}
		return nil
	}
	for one := range slices.Chunk(batch, 1) {
		if err := w.digestViews(ctx, one, add); err != nil {
			return err
		}
	}
	return nil
}
