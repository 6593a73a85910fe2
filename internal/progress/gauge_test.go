package progress

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAGaugeEstimatesOnlyWhatItCan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Gauge
		work := g.Start(t.Context(), Copying, "a -> b", 2, 100)
		unstarted, _ := g.Read()
		time.Sleep(10 * time.Second)
		work.Finish(1, 25)
		quarter, running := g.Read()
		if !running || quarter.TablesDone != 1 || *quarter.SecondsLeft != 31 {
			t.Errorf("after a quarter: %+v", quarter)
		}
		if both := Sum(quarter, unstarted); both.RowsTotal != 200 || both.SecondsLeft != nil {
			t.Errorf("beside work that has no estimate: %+v", both)
		}
		if half := quarter.Share(2); half.RowsTotal != 50 || *half.SecondsLeft != 11 {
			t.Errorf("as one of two shares: %+v", half)
		}
		work.Add(100)
		if past, _ := g.Read(); past.RowsTotal != 125 || past.SecondsLeft != nil {
			t.Errorf("past the estimate: %+v", past)
		}
		work.Done()
		if last, running := g.Read(); running || last.RowsDone != 125 {
			t.Errorf("after its end: %+v", last)
		}
	})
}
