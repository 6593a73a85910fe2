package health

import (
	"errors"
	"testing"
	"time"

	"go.uber.org/goleak"

	"waybill/internal/capture"
	"waybill/internal/cursor"
	"waybill/internal/job"
	"waybill/internal/link/state"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var noon = time.Date(2026, 6, 1, 12, 0, 0, 0, time.UTC)

func healthyLane(behind time.Duration) laneFacts {
	f := laneFacts{
		source: sourceFacts{now: noon, slot: capture.Slot{Usable: true}},
		report: job.Status{Owned: true, Owner: "node", State: string(cursor.Streaming)}, verdict: &state.Verdict{Age: 60},
	}
	f.stored.ShipTime, f.stored.Phase = noon.Add(-behind), cursor.Ready
	return f
}

func TestHealthNeedsEvidence(t *testing.T) {
	away := errors.New("away")
	for _, c := range []struct {
		name  string
		alter func(*laneFacts)
		want  Health
	}{
		{"verified and current", func(*laneFacts) {}, Healthy},
		{"never verified", func(f *laneFacts) { f.verdict = nil }, Unverified},
		{"verified too long ago", func(f *laneFacts) { f.verdict.Age = 7201 }, Unverified},
		{"gained a range since", func(f *laneFacts) { f.stored.RangesGained++ }, Unverified},
		{"recovered since", func(f *laneFacts) { f.stored.Recoveries++ }, Unverified},
		{"slot gone, unnoticed", func(f *laneFacts) { f.source.slot.Usable = false }, Unverified},
		{"ten seconds behind", func(f *laneFacts) { f.stored.ShipTime = noon.Add(-10 * time.Second) }, Lagging},
		{"blocked just now", func(f *laneFacts) { f.stored.Blocked = "it rejects a row" }, Lagging},
		{"its node stopped just now", func(f *laneFacts) { f.report.Owned = false }, Lagging},
		{"its node is frozen", func(f *laneFacts) { f.report.Age = 7 }, Lagging},
		{"its node is reconnecting", func(f *laneFacts) { f.report.Owned, f.source.nodeRuns = false, true }, Lagging},
		{"a topic's standby is stale", func(f *laneFacts) { f.report.Notes = map[string]string{state.TopicsNote: "no"} }, Lagging},
		{"source away", func(f *laneFacts) { f.source.err = away }, Unavailable},
		{"target away", func(f *laneFacts) { f.err = away }, Unavailable},
		{"drifted since", func(f *laneFacts) { f.stored.RowsDrifted++ }, Diverged},
		{"differs, and away", func(f *laneFacts) { f.verdict.Differences, f.source.err = []state.Difference{{Table: "t"}}, away }, Diverged},
	} {
		lane := healthyLane(0)
		c.alter(&lane)
		got := assess(state.Spec{File: "waybill.yaml", Name: "dr"}, []laneFacts{healthyLane(0), lane}, false, limits{MaxHealthyLag, time.Hour})
		if got.Health != c.want || (got.Reason == "") != (c.want == Healthy) {
			t.Errorf("%s: %s (%s), want %s", c.name, got.Health, got.Reason, c.want)
		}
	}
}

func TestAnUnavailableSourceLeavesTheLagButNotTheSafeTime(t *testing.T) {
	away := healthyLane(time.Hour)
	away.source.err = errors.New("away")
	got := assess(state.Spec{File: "waybill.yaml", Name: "dr"}, []laneFacts{healthyLane(time.Second), away}, false, limits{MaxHealthyLag, time.Hour})
	if *got.LagSeconds != 1 || !got.SafeTime.Equal(noon.Add(-time.Hour)) {
		t.Errorf("status is %+v", got)
	}
}
