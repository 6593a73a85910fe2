package verify

import (
	"context"

	"waybill/internal/pg"
	"waybill/internal/reconcile"
)

// addUnstreamed compares the large objects and the extensions' rows. A running lane carries them first, so
// that only what changes in between is left out. With no node, such a change is a reason for no verdict.
func (v verifier) addUnstreamed(ctx context.Context, found *finding) error {
	if v.options.Partial() {
		return nil
	}
	if v.lane.Source.Index != 0 {
		return v.addUnshippedObjects(ctx, found.report)
	}
	_, running := v.still.(Live)
	if running {
		if err := v.lane.CarryUnstreamed(ctx); err != nil {
			return err
		}
	}
	j := v.lane.Unstreamed()
	j.Workers = v.workers
	compared, err := j.Compare(ctx)
	if err != nil {
		return err
	}
	found.report.Merge(&compared.Report)
	found.unstreamedDiffer = !compared.Equal()
	if !running {
		found.doubts = append(found.doubts, compared.Pending...)
	}
	return nil
}

// addUnshippedObjects reports the large objects that only another source shard than the home has.
func (v verifier) addUnshippedObjects(ctx context.Context, report *reconcile.Report) error {
	if v.lane.Index != 0 {
		return nil
	}
	s, j := v.lane.Source, v.lane.Unstreamed()
	home := s.Link.From.Home()
	j.Target = reconcile.Side{Endpoint: home}
	names, err := j.Lacking(ctx)
	for _, name := range names {
		detail := "large objects are read from " + home.Name + " alone, which does not have this one alike"
		report.Objects = append(report.Objects, pg.NewFinding(pg.KindLargeObject, name, s.Endpoint.Name, detail))
	}
	return err
}
