package trust

import (
	"testing"
	"time"

	"waybill/internal/change"
)

func TestDecide(t *testing.T) {
	last := change.Txn{XID: 700, LSN: 500, Time: time.Unix(1000, 0)}
	promoted := func(at change.LSN) func(*Shipped, *Evidence) {
		return func(_ *Shipped, e *Evidence) {
			e.History.Timeline, e.History.Ancestors = 2, map[int64]change.LSN{1: at}
		}
	}
	for _, c := range []struct {
		name  string
		alter func(*Shipped, *Evidence)
		want  Verdict
	}{
		{"resends the last transaction", func(*Shipped, *Evidence) {}, Trust},
		{"slot moved back by a crash", func(_ *Shipped, e *Evidence) { e.SlotStart = 100 }, Trust},
		{"failover slot on a standby that had everything", promoted(501), Trust},
		{"loaded from a snapshot", func(s *Shipped, e *Evidence) { s.Last, e.Listened = change.Txn{LSN: 500}, false }, Trust},
		{"not yet read", func(_ *Shipped, e *Evidence) { e.Listened = false }, Listen},

		{"slot recreated", func(_ *Shipped, e *Evidence) { e.SlotStart = 501 }, ByHorizon},
		{"slot recreated after a snapshot", func(s *Shipped, e *Evidence) { s.Last, e.SlotStart = change.Txn{LSN: 500}, 501 }, ByHorizon},
		{"slot or publication gone", func(_ *Shipped, e *Evidence) { e.SlotUsable = false }, ByHorizon},
		{"empty stream", func(_ *Shipped, e *Evidence) { e.First = nil }, ByHorizon},

		{"restored copy, only the time differs", func(_ *Shipped, e *Evidence) { e.First.Time = time.Unix(1001, 0) }, ByDigest},
		{"another transaction there", func(_ *Shipped, e *Evidence) { e.First.XID++ }, ByDigest},
		{"no transaction there", func(_ *Shipped, e *Evidence) { e.First.LSN++ }, ByDigest},
		{"log ends before the cursor", func(_ *Shipped, e *Evidence) { e.History.End = 499 }, ByDigest},
		{"heartbeat gone with the slot", func(_ *Shipped, e *Evidence) { e.SlotUsable, e.HasHeartbeat = false, false }, ByDigest},
		{"promoted behind the target", promoted(500), ByDigest},
		{"sibling timeline", func(s *Shipped, e *Evidence) { promoted(900)(s, e); s.Timeline = 3 }, ByDigest},
		{"another cluster", func(_ *Shipped, e *Evidence) { e.History.Cluster = "b" }, ByDigest},

		{"unreadable", func(_ *Shipped, e *Evidence) { e.Read = false }, Wait},
	} {
		first := last
		shipped := Shipped{Cluster: "a", Timeline: 1, Last: last}
		evidence := Evidence{
			Read: true, History: History{Cluster: "a", Timeline: 1, End: 1000}, HasHeartbeat: true,
			SlotUsable: true, SlotStart: 500, Listened: true, First: &first,
		}
		c.alter(&shipped, &evidence)
		if got, reason := Decide(shipped, evidence); got != c.want {
			t.Errorf("%s: verdict %d (%s), want %d", c.name, got, reason, c.want)
		}
	}
}
