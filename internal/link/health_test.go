package link

import (
	"errors"
	"testing"
	"time"

	"waybill/internal/capture"
)

var noon = time.Date(2026, 6, 1, 12, 0, 0, 0, time.UTC)

func healthyLane(behind time.Duration) laneFacts {
	f := laneFacts{
		source: sourceFacts{now: noon, slot: capture.Slot{Usable: true}}, owned: true,
		cursor: cursor{shipTime: noon.Add(-behind)}, record: record{Phase: phaseReady},
	}
	f.report, f.verdict = &ownerReport{State: Streaming}, &verdict{Age: 60}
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
		{"gained a range since", func(f *laneFacts) { f.record.RangesGained++ }, Unverified},
		{"recovered since", func(f *laneFacts) { f.record.Recoveries++ }, Unverified},
		{"slot gone, unnoticed", func(f *laneFacts) { f.source.slot.Usable = false }, Unverified},
		{"ten seconds behind", func(f *laneFacts) { f.cursor.shipTime = noon.Add(-10 * time.Second) }, Lagging},
		{"source away", func(f *laneFacts) { f.source.err = away }, Unavailable},
		{"target away", func(f *laneFacts) { f.err = away }, Unavailable},
		{"drifted since", func(f *laneFacts) { f.record.RowsDrifted++ }, Diverged},
		{"differs, and away", func(f *laneFacts) { f.verdict.Differences, f.source.err = []Difference{{Table: "t"}}, away }, Diverged},
	} {
		lane := healthyLane(0)
		c.alter(&lane)
		got := assess(Spec{File: "waybill.yaml", Name: "dr"}, []laneFacts{healthyLane(0), lane}, false, time.Hour)
		if got.Health != c.want || (got.Reason == "") != (c.want == Healthy) {
			t.Errorf("%s: %s (%s), want %s", c.name, got.Health, got.Reason, c.want)
		}
	}
}

func TestAnUnavailableSourceLeavesTheLagButNotTheSafeTime(t *testing.T) {
	away := healthyLane(time.Hour)
	away.source.err = errors.New("away")
	got := assess(Spec{File: "waybill.yaml", Name: "dr"}, []laneFacts{healthyLane(time.Second), away}, false, time.Hour)
	if *got.LagSeconds != 1 || !got.SafeTime.Equal(noon.Add(-time.Hour)) {
		t.Errorf("status is %s", asJSON(got))
	}
}

func TestTheSlotWaitsForEveryLaneUntilOneIsGivenUp(t *testing.T) {
	p := newPins(2)
	p.move(0, 900, landmark{})
	if p.giveUpUnfed() || p.confirmable() != 0 {
		t.Fatal("the slot moved for a lane whose cursor is unknown")
	}
	p.setFed(0, true)
	p.move(1, 500, landmark{})
	if got := p.confirmable(); got != 500 {
		t.Fatalf("confirmed %s", got)
	}
	if !p.giveUpUnfed() || p.confirmable() != 900 {
		t.Fatal("an absent lane still holds the slot")
	}
	if p.setFed(1, true) {
		t.Error("a lane that was given up is fed without being judged again")
	}
	if got := p.holdSlot(1, 500); got != 900 {
		t.Errorf("a returning lane was told that the slot is at %s, with 900 on its way", got)
	}
}
