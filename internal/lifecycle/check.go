package lifecycle

import (
	"context"
	"fmt"
	"slices"

	"waybill/internal/pg"
)

// Check lists what would stop a run of a group. It changes nothing.
func Check(ctx context.Context, spec Spec) (obstacles []error) {
	if err := spec.Validate(); err != nil {
		return []error{err}
	}
	s := newSession(spec, true)
	defer s.close(ctx)
	for _, st := range s.stages {
		for _, err := range s.checkStage(ctx, st) {
			if err != nil {
				obstacles = append(obstacles, fmt.Errorf("stage %s: %w", st.Name, err))
			}
		}
	}
	return obstacles
}

func (s *session) checkStage(ctx context.Context, st *stage) (results []error) {
	if err := s.connect(ctx, st); err != nil {
		return []error{err}
	}
	if st.Cold() {
		_, err := st.store.List(ctx, "nothing/") // which takes the right to read, and no time
		return []error{err}
	}
	for _, sh := range st.shards {
		if !sh.installed {
			results = append(results, pg.RefuseWidePublications(ctx, sh.control, st.Site.Ignore), pg.RequireCreate(ctx, sh.control))
		}
	}
	if st.index == 0 && !slices.ContainsFunc(s.Tables, func(name pg.Name) bool { return st.holder(name) != nil }) {
		results = append(results, s.schemaGone())
	}
	return results
}
