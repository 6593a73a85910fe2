package unstreamed

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/progress"
	"waybill/internal/task"
)

const (
	// objectsPerBatch keeps a transaction's locks well within the server's lock table.
	objectsPerBatch = 500

	maxListed = 100
)

func (v *visit) carryObjects(ctx context.Context) error {
	s, err := v.newStamper(ctx)
	if err == nil && s != nil {
		err = s.carry(ctx)
	} else if err == nil && v.hasLedger {
		_, err = v.target.Exec(ctx, "DELETE FROM waybill.large_object WHERE link = $1 AND finding IS NOT NULL", v.Link)
	}
	if err != nil {
		return fmt.Errorf("carry large objects to %s: %w", v.Target.Endpoint.Name, err)
	}
	return nil
}

func (s *stamper) carry(ctx context.Context) error {
	if err := s.takeClaim(ctx); err != nil {
		return err
	}
	changed, err := s.changedBuckets(ctx)
	if err != nil || len(changed) == 0 {
		return err
	}
	if err := s.needLedger(ctx); err != nil {
		return err
	}
	steps := progress.Start(ctx, "carrying large objects to "+s.Target.Endpoint.Name, int64(len(changed)), progress.Steps)
	defer steps.Done()
	w := &writer{stamper: s}
	defer w.warn()
	for buckets := range slices.Chunk(changed, bucketsPerList) {
		ids, err := s.within(ctx, buckets)
		if err != nil {
			return err
		}
		list, err := s.standings(ctx, ids)
		if err != nil {
			return err
		}
		list = slices.DeleteFunc(list, func(o *standing) bool { return o.stamp == o.carried.stamp && (o.carried.finding == nil || !s.Retry) })
		if err := w.writeAll(ctx, list); err != nil {
			return err
		}
		steps.Add(int64(len(buckets)))
	}
	return nil
}

func (w *writer) warn() {
	if w.shortfalls > 0 {
		slog.Warn("not carried: "+w.firstShortfall.String(), "large_objects", w.shortfalls)
	}
}

func (v *visit) repairObjects(ctx context.Context) error {
	s, err := v.newStamper(ctx)
	if err != nil || s == nil {
		return err
	}
	w := &writer{stamper: s}
	err = s.eachDiffering(ctx, func(list []*standing, _ []*pg.Finding) error {
		for _, o := range list {
			o.carried.stamp = unknownStamp
		}
		if err := s.needLedger(ctx); err != nil {
			return err
		}
		return w.writeAll(ctx, list)
	})
	if err != nil {
		return fmt.Errorf("repair large objects on %s: %w", v.Target.Endpoint.Name, err)
	}
	return nil
}

func (v *visit) compareObjects(ctx context.Context, c *Comparison) error {
	s, err := v.newStamper(ctx)
	if err != nil || s == nil {
		return err
	}
	claimed, err := s.claimed(ctx)
	if err != nil {
		return err
	}
	var differing int
	err = s.eachDiffering(ctx, func(list []*standing, findings []*pg.Finding) error {
		for i, o := range list {
			pending := v.Link != "" && (claimed || o.stamp != o.carried.stamp)
			if pending && len(c.Pending) < maxListed {
				c.Pending = append(c.Pending, "large object "+nameOf(o.id))
			}
			if pending {
				continue
			}
			if differing++; differing <= maxListed {
				c.Objects = append(c.Objects, *findings[i])
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("compare large objects with %s: %w", v.Target.Endpoint.Name, err)
	}
	if differing > maxListed {
		more := fmt.Sprintf("%d more differ", differing-maxListed)
		c.Objects = append(c.Objects, pg.NewFinding(pg.KindLargeObject, "*", v.Target.Endpoint.Name, more))
	}
	return nil
}

// eachDiffering reads every large object on both sides, and visits those that differ, some at a time.
func (s *stamper) eachDiffering(ctx context.Context, visit func([]*standing, []*pg.Finding) error) error {
	const all = "SELECT ARRAY(SELECT oid FROM pg_largeobject_metadata)"
	var onSource, onTarget []change.OID
	if err := s.source.QueryRow(ctx, all, pg.Once).Scan(&onSource); err != nil {
		return err
	}
	if err := s.target.QueryRow(ctx, all, pg.Once).Scan(&onTarget); err != nil {
		return err
	}
	for batch := range slices.Chunk(union(onSource, onTarget), objectsPerBatch) {
		found, err := s.differences(ctx, batch)
		if err != nil {
			return err
		}
		batch = slices.DeleteFunc(batch, func(id change.OID) bool { return found[id] == nil })
		if len(batch) == 0 {
			continue
		}
		list, err := s.standings(ctx, batch)
		if err != nil {
			return err
		}
		list = slices.DeleteFunc(list, func(o *standing) bool { return o.foreign && o.stamp == "" })
		findings := make([]*pg.Finding, len(list))
		for i, o := range list {
			findings[i] = found[o.id]
		}
		if err := visit(list, findings); err != nil {
			return err
		}
	}
	return nil
}

func (v *visit) differences(ctx context.Context, ids []change.OID) (map[change.OID]*pg.Finding, error) {
	var source, target map[change.OID]*object
	both, ctx := task.WithContext(ctx)
	both.Go(func() (err error) {
		source, err = describe(ctx, v.source, ids, ids)
		return err
	})
	both.Go(func() (err error) {
		target, err = describe(ctx, v.target, ids, ids)
		return err
	})
	if err := both.Wait(); err != nil {
		return nil, err
	}
	found := map[change.OID]*pg.Finding{}
	for _, id := range ids {
		found[id] = v.difference(id, source[id], target[id])
	}
	return found, nil
}

// Lacking names the source's large objects that the target does not have alike. It reads no ledger.
func (j Job) Lacking(ctx context.Context) (names []string, err error) {
	j.Link = ""
	_, err = j.visit(ctx, false, func(v *visit, ctx context.Context) error {
		s, err := v.newStamper(ctx)
		if err != nil || s == nil {
			return err
		}
		return s.eachDiffering(ctx, func(list []*standing, _ []*pg.Finding) error {
			for _, o := range list {
				if o.stamp != "" && len(names) < maxListed {
					names = append(names, nameOf(o.id))
				}
			}
			return nil
		})
	})
	return names, err
}
