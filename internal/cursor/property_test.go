package cursor

import (
	"errors"
	"flag"
	"fmt"
	"testing"

	"pgregory.net/rapid"

	"waybill/internal/serial"
)

// -rapid.seed and -rapid.checks on the command line override these.
func TestMain(m *testing.M) {
	_ = errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "3000"), flag.Set("rapid.nofailfile", "true"))
	m.Run()
}

func TestNoInterleavingLosesOrRepeatsARow(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld()
		for range rapid.IntRange(1, 120).Draw(t, "steps") {
			if rapid.IntRange(0, 9).Draw(t, "kind") < 6 {
				w.work(t)
			} else {
				w.disturb(t)
			}
			if breach := w.breach(); breach != "" {
				t.Fatalf("%s; the lane is %s", breach, w)
			}
		}
		w.converge(t)
	})
}

// work does whatever is next for the lane.
func (w *world) work(t *rapid.T) {
	switch {
	case w.m == nil:
		w.start()
	case w.m.Stored().NeedsLoad():
		w.load(rapid.IntRange(1, 6).Draw(t, "steps before a kill"))
	case w.next < len(w.log):
		for n := rapid.IntRange(1, 6).Draw(t, "transactions"); n > 0 && w.m != nil && w.next < len(w.log); n-- {
			w.deliver()
		}
	case w.m.Stored().Owes():
		w.align()
	default:
		w.write(fmt.Sprint("row ", w.clock))
	}
	if w.m == nil || w.m.Stored().NeedsLoad() {
		return
	}
	switch next := rapid.SampledFrom([]string{"commit", "send", "send", "land", "go on"}).Draw(t, "next"); {
	case next == "send" && w.m.MaySendAhead():
		w.send(rapid.Bool().Draw(t, "durably"), rapid.IntRange(0, 3).Draw(t, "fate") == 0)
	case next == "land" && len(w.flights) > 0:
		w.land()
	case next != "go on":
		w.commit(rapid.Bool().Draw(t, "durably"))
	}
}

func (w *world) disturb(t *rapid.T) {
	row := fmt.Sprint("row ", w.clock)
	events := []func(){
		func() { w.write(row) },
		func() { w.write(row); w.beat() },
		func() { w.write(row); w.poisoned[row] = true },
		func() { clear(w.poisoned) },
		func() { w.skip = true },
		func() { w.append(txn{barrier: true}) },
		func() {
			w.gateway = rapid.SampledFrom([]serial.Verdict{serial.Wait, serial.Go, serial.Recover}).Draw(t, "verdict")
		},
		w.kill,
		w.crashTarget,
		w.loseSlot,
		func() { w.restore(rapid.IntRange(0, len(w.log)).Draw(t, "kept")) },
		func() {
			if w.m != nil && !w.m.Stored().NeedsLoad() {
				w.do(Staled{1})
			}
		},
	}
	events[rapid.IntRange(0, len(events)-1).Draw(t, "event")]()
}

// converge ends all trouble, and requires that the target then comes to hold just the source's rows.
func (w *world) converge(t *rapid.T) {
	clear(w.poisoned)
	w.skip, w.gateway = false, serial.Go
	w.kill()
	for round := 0; w.m == nil || w.m.Stored().NeedsLoad() || w.next < len(w.log); round++ {
		switch {
		case round > 10_000:
			t.Fatalf("the lane never catches up; it is %s", w)
		case w.m == nil:
			w.start()
		case w.m.Stored().NeedsLoad():
			w.load(-1)
		default:
			w.deliver()
		}
	}
	w.commit(true)
	if w.m.Stored().Owes() {
		w.align()
	}
	if now, _ := w.m.State(); now != Streaming {
		t.Fatalf("the lane ends up %s", w)
	}
	surplus := w.target.clone().rows
	for _, row := range w.sourceRows() {
		if n := surplus[row]; n > 1 || n == 0 && !w.saved[row] {
			t.Fatalf("%s arrived %d times; the lane is %s", row, n, w)
		}
		delete(surplus, row)
	}
	for row := range surplus {
		t.Fatalf("the target keeps %s, which the source has lost", row)
	}
}
