package reader

import (
	"context"
	"errors"
	"time"

	"waybill/internal/link/lane"
	"waybill/internal/link/state"
)

// carries is when upkeep last carried the large objects and the extensions' rows.
type carries struct {
	done      bool   // to every lane, since the feed began
	activity  string // of the source, just before
	notBefore time.Time
	failure   string
}

// carryUnstreamed carries to the lanes if the source shows activity, or if thorough is set. A target's refusal is a problem
// for those who wait, and no error: the rows go on streaming.
func (u *upkeep) carryUnstreamed(ctx context.Context, activity string, lanes []*lane.Handle, thorough bool) (problem, err error) {
	last := &u.carries
	if u.source.Index != 0 || !thorough && time.Now().Before(last.notBefore) {
		return nil, nil
	}
	if last.done && activity == last.activity && (!thorough || activity == "") {
		return nil, nil
	}
	began := time.Now()
	for _, h := range lanes {
		problem = errors.Join(problem, h.CarryAnyUnstreamed(ctx, activity))
	}
	last.done, last.activity = problem == nil && len(lanes) == len(u.feed.lanes()), activity
	last.notBefore = time.Now().Add(min(upkeepShare*time.Since(began), maxCarryPause))
	switch {
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case problem == nil:
		last.failure = ""
	case state.Lasting(problem) == nil && thorough:
		return nil, problem // the next session takes the request up
	case problem.Error() != last.failure:
		last.failure = problem.Error()
		u.source.Log.Warn("could not carry large objects or extensions' rows", "error", problem)
	}
	return problem, nil
}

// maxCarryPause keeps one long carry from holding back the next for hours.
const maxCarryPause = 10 * time.Minute
