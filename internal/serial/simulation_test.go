package serial

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"waybill/internal/keyspace"
)

var onlySeed = flag.Uint64("seed", 0, "run the simulation with just this seed")

const (
	simShards = 100
	simKeys   = 256
	simSteps  = 12_000
)

func position(key int) keyspace.Position {
	if key%simKeys == 0 {
		return ""
	}
	return keyspace.Position([]byte{byte(key)})
}

// span is a range of the simulated source: keys from start up to end.
type span struct {
	start, end, owner int
	epoch             int64
	next              int // while closed, the next owner; otherwise -1
}

func (s span) interval() keyspace.Interval {
	return keyspace.Interval{Start: position(s.start), End: position(s.end)}
}

// entry is a transaction in a shard's log: a write, a barrier, or neither.
type entry struct {
	key, version int
	barrier      *Barrier
}

// simLane is a source shard's log, and its lane to the one target.
type simLane struct {
	name string
	log  []entry

	// These three survive a crash.
	cursor   int
	owes     keyspace.Set // keys to reconcile at the next sync point
	lostSlot bool

	gate     Gate
	live     keyspace.Set // as last read: only an eviction or a crash refreshes it
	snapshot map[int]int  // what a reconciliation that is under way has yet to write
}

type world struct {
	random         *rand.Rand
	failOpen       bool
	errorRate      float64
	spans          []span
	lanes          []*simLane
	byName         map[string]*simLane
	reached        Reached
	source, target [simKeys]int // each key's version
	seen           map[string]int
}

func newWorld(seed uint64, failOpen bool) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), failOpen: failOpen, errorRate: 0.3, byName: map[string]*simLane{}, seen: map[string]int{}}
	for i := range simShards {
		// A lane begins with its first copy, which may come in the middle of a move.
		l := &simLane{name: fmt.Sprint("s", i), lostSlot: true}
		w.lanes, w.byName[l.name] = append(w.lanes, l), l
		w.spans = append(w.spans, span{i * simKeys / simShards, (i + 1) * simKeys / simShards, i, 1, -1})
	}
	return w
}

func (w *world) step() error {
	i, l := w.random.IntN(len(w.spans)), w.lanes[w.random.IntN(simShards)]
	switch n := w.random.IntN(1000); {
	case n < 200:
		w.write(w.spans[i])
	case n < 230:
		l.log = append(l.log, entry{})
	case n < 300:
		w.move(&w.spans[i])
	case n < 310:
		w.split(i)
	case n < 340:
		w.merge(i)
	case n < 350:
		w.restart(l)
	case n < 355:
		l.lostSlot = true
		w.restart(l)
	default:
		return w.run(l)
	}
	return nil
}

func (w *world) write(s span) {
	if key := s.start + w.random.IntN(s.end-s.start); s.next < 0 {
		w.source[key]++
		w.lanes[s.owner].log = append(w.lanes[s.owner].log, entry{key: key, version: w.source[key]})
	}
}

// move closes an open range, and opens a closed one. Half go to a neighbour's owner, so that merges happen.
func (w *world) move(s *span) {
	b := &Barrier{Kind: Close, Interval: s.interval()}
	peer := s.owner
	if s.next >= 0 {
		b.Kind, s.owner, s.next, s.epoch = Open, s.next, -1, s.epoch+1
	} else {
		peer = w.random.IntN(simShards)
		if at := slices.Index(w.spans, *s); at > 0 && w.random.IntN(2) == 0 {
			peer = w.spans[at-1].owner
		}
		if peer == s.owner {
			return
		}
		s.next = peer
	}
	b.Epoch, b.Peer = s.epoch, w.lanes[peer].name
	w.lanes[s.owner].log = append(w.lanes[s.owner].log, entry{barrier: b})
}

func (w *world) split(i int) {
	if s := w.spans[i]; s.next < 0 && s.end-s.start > 1 {
		s.start += 1 + w.random.IntN(s.end-s.start-1)
		w.spans[i].end = s.start
		w.spans = slices.Insert(w.spans, i+1, s)
		w.seen["split"]++
	}
}

func (w *world) merge(i int) {
	if i == 0 {
		return
	}
	if low, high := &w.spans[i-1], w.spans[i]; low.owner == high.owner && low.next < 0 && high.next < 0 {
		low.end, low.epoch = high.end, max(low.epoch, high.epoch)
		w.spans = slices.Delete(w.spans, i, i+1)
		w.seen["merge"]++
	}
}

// restart loses all that a lane holds in memory.
func (w *world) restart(l *simLane) {
	l.gate, l.snapshot, l.live = Gate{}, nil, w.reached.Live(l.name)
}

// store commits a new record together with its effect.
func (w *world) store(l *simLane, next Reached, effect Effect) {
	w.reached, l.live, l.owes = next, next.Live(l.name), keyspace.Combine(l.owes, effect.Reconcile, func(a, b bool) bool { return a || b })
	for _, name := range effect.Evict {
		w.restart(w.byName[name])
		w.seen["evict"]++
	}
}

func (w *world) run(l *simLane) error {
	switch {
	case l.snapshot != nil:
		return w.reconcile(l)
	case l.lostSlot:
		w.resume(l)
	case l.cursor < len(l.log):
		return w.ship(l)
	case len(l.owes) > 0:
		w.takeSnapshot(l, l.owes)
	}
	return nil
}

func (w *world) resume(l *simLane) {
	var view View
	for _, s := range w.spans {
		ended := s.epoch - 1
		if s.next >= 0 {
			ended++
		} else if w.lanes[s.owner] == l {
			view.Owned = view.Owned.With(s.interval(), s.epoch)
		}
		if n := len(view.Ended); n == 0 || view.Ended[n-1].Value != ended {
			view.Ended = append(view.Ended, keyspace.Step[int64]{Start: position(s.start), Value: ended})
		}
	}
	next, effect := w.reached.Resume(l.name, view)
	w.store(l, next, effect)
	w.takeSnapshot(l, l.live)
}

func (w *world) takeSnapshot(l *simLane, keys keyspace.Set) {
	l.snapshot, l.cursor = map[int]int{}, len(l.log)
	for key := range simKeys {
		if at := []byte(position(key)); keys.At(at) && l.live.At(at) {
			l.snapshot[key] = w.source[key]
		}
	}
}

func (w *world) reconcile(l *simLane) error {
	for _, key := range slices.Sorted(maps.Keys(l.snapshot)) {
		if l.snapshot[key] < w.target[key] {
			return fmt.Errorf("order: %s takes key %d back from version %d to %d", l.name, key, w.target[key], l.snapshot[key])
		}
		w.target[key] = l.snapshot[key]
	}
	l.snapshot, l.owes, l.lostSlot = nil, nil, false
	return nil
}

func (w *world) ship(l *simLane) error {
	e, failed := l.log[l.cursor], false
	decision := l.gate.Admit(e.barrier, func(string) (Reached, error) {
		if failed = w.random.Float64() < w.errorRate; failed {
			return Reached{}, errors.New("the target did not answer")
		}
		return w.reached, nil
	})
	if failed && w.failOpen {
		decision.Verdict, l.gate = Go, Gate{}
	}
	if w.seen[decision.Verdict.String()]++; decision.Verdict == Wait {
		return nil
	}
	l.cursor++
	switch at := []byte(position(e.key)); {
	case e.barrier != nil:
		next, effect := w.reached.Pass(l.name, *e.barrier, len(l.owes) == 0)
		if failed {
			effect = Effect{} // the fault: the lane believes that all is in order
		}
		w.store(l, next, effect)
	case e.version == 0 || l.owes.At(at): // a lane skips what it is about to reconcile
	case !l.live.At(at):
		w.seen["discard"]++
	case w.target[e.key] != e.version-1:
		return fmt.Errorf("order: %s brings version %d of key %d, which is at %d", l.name, e.version, e.key, w.target[e.key])
	default:
		w.target[e.key] = e.version
	}
	return nil
}

func busy(l *simLane) bool { return l.cursor < len(l.log) || l.lostSlot || len(l.owes) > 0 }

// settle stops the faults and the writes. Every lane must then reach the end of its log, with nothing lost.
func (w *world) settle() error {
	w.errorRate = 0
	for i := range w.spans {
		if w.spans[i].next >= 0 {
			w.move(&w.spans[i])
		}
	}
	for round := 0; slices.ContainsFunc(w.lanes, busy); round++ {
		if round > simSteps {
			return fmt.Errorf("progress: %s is stuck", w.lanes[slices.IndexFunc(w.lanes, busy)].name)
		}
		for _, l := range w.lanes {
			if err := w.run(l); err != nil {
				return err
			}
		}
	}
	if w.source != w.target {
		return fmt.Errorf("loss: the source has %v and the target %v", w.source, w.target)
	}
	if keys := w.reached.Abandoned(); len(keys) > 0 {
		return fmt.Errorf("progress: %v would hold the safe time for ever", keys)
	}
	return nil
}

func (w *world) simulate() error {
	for range simSteps {
		if err := w.step(); err != nil {
			return err
		}
	}
	return w.settle()
}

func TestSimulation(t *testing.T) {
	seeds := []uint64{1, 2, 3, 4, 5, 6, 7, 8}
	if *onlySeed != 0 {
		seeds = []uint64{*onlySeed}
	}
	for _, seed := range seeds {
		w := newWorld(seed, false)
		err := w.simulate()
		t.Logf("-seed=%d: %v", seed, w.seen)
		if err != nil {
			t.Fatal(err)
		}
		for _, event := range []string{"split", "merge", "evict", "discard", "wait", "recover"} {
			if seed == 1 && w.seen[event] == 0 {
				t.Errorf("the simulation never reached: %s", event)
			}
		}
	}
}

func TestSimulationCatchesFailOpen(t *testing.T) {
	for seed := uint64(1); seed <= 3; seed++ {
		if err := newWorld(seed, true).simulate(); err == nil || !strings.HasPrefix(err.Error(), "order:") {
			t.Errorf("-seed=%d: an error that counts as a yes ended with: %v", seed, err)
		}
	}
}
