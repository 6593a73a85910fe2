package bucket

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/RoaringBitmap/roaring/v2"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// model runs a tracker beside a sorted list of what it must hold.
type model struct {
	t       *testing.T
	rng     *rand.Rand
	storage *memory
	options Options
	tracker *Tracker

	held      []Entry // sorted
	unsettled []Entry // popped, but pending again after a restart
	now       int64
	restarts  int
	writing   bool
	seen      Stats
}

func TestTrackerMatchesASortedList(t *testing.T) {
	var seen Stats
	for seed := range uint64(60) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			m := newModel(t, seed)
			for range 250 {
				m.step()
			}
			m.finish()
			seen = seen.plus(m.seen)
		})
	}
	if seen.Trimmed == 0 || seen.Merged == 0 || seen.Rebuilt == 0 {
		t.Errorf("the runs missed a path: %+v", seen)
	}
}

func (s Stats) plus(other Stats) Stats {
	return Stats{Trimmed: s.Trimmed + other.Trimmed, Merged: s.Merged + other.Merged, Rebuilt: s.Rebuilt + other.Rebuilt}
}

func newModel(t *testing.T, seed uint64) *model {
	rng := rand.New(rand.NewPCG(seed, 0))
	m := &model{t: t, rng: rng, storage: newMemory()}
	m.options = Options{SealEntries: 1 + rng.IntN(20), SegmentEntries: 1 + rng.IntN(6), SegmentSpan: 20 * time.Microsecond, MaxBuckets: 1 + rng.IntN(9)}
	m.restart()
	return m
}

// fault fails some operations, and lets delivery and intake run in the middle of some writes.
func (m *model) fault(operation, _ string) error {
	if m.writing && (operation == "put" || operation == "delete") && m.rng.IntN(2) == 0 {
		m.writing = false
		m.add()
		// A real Pop would wait for the seal that is running here.
		if len(m.tracker.missing) == 0 && m.tracker.sealing.TryLock() {
			m.tracker.sealing.Unlock()
			m.pop()
		}
	}
	if m.rng.IntN(12) == 0 {
		return errInjected
	}
	return nil
}

func (m *model) tolerate(err error) {
	m.t.Helper()
	if err != nil && !errors.Is(err, errInjected) {
		m.t.Fatal(err)
	}
}

func (m *model) step() {
	switch n := m.rng.IntN(100); {
	case n < 35:
		m.add()
	case n < 55:
		m.pop()
	case n < 85:
		m.writing = true
		if n < 70 {
			m.tolerate(m.tracker.Seal(m.t.Context()))
		} else {
			m.tolerate(m.tracker.Tidy(m.t.Context()))
		}
		m.writing = false
	case n < 89:
		m.expire()
	case n < 92:
		m.damage()
	case n < 95:
		m.restore()
	case n < 99:
		m.restart()
	default:
		m.tolerate(m.tracker.Clear(m.t.Context()))
		m.held, m.unsettled = nil, nil
	}
	m.checkCount()
}

func (m *model) add() {
	dues := make([]int64, 1+m.rng.IntN(8))
	for i := range dues {
		dues[i] = m.now - 10 + m.rng.Int64N(300)
	}
	entries := m.storage.newLedger(dues...)
	m.tracker.Add(entries)
	m.hold(entries...)
}

func (m *model) hold(entries ...Entry) {
	m.held = append(m.held, entries...)
	slices.SortFunc(m.held, Entry.Compare)
}

func (m *model) gone(e Entry) bool { return e.Ledger < m.storage.first }

func (m *model) pop() {
	m.now += m.rng.Int64N(12)
	limit := 1 + m.rng.IntN(15)
	popped, err := m.tracker.Pop(m.t.Context(), m.now, limit)
	m.tolerate(err)
	// Entries of deleted ledgers come out too, until they are trimmed.
	live := slices.DeleteFunc(slices.Clone(popped), m.gone)
	if len(live) > len(m.held) || !slices.Equal(live, m.held[:len(live)]) || len(live) > 0 && live[len(live)-1].Due > m.now {
		m.t.Fatalf("at %d popped %v from %v", m.now, live, m.held)
	}
	if m.held = m.held[len(live):]; err == nil && len(popped) < limit && len(m.held) > 0 && m.held[0].Due <= m.now {
		m.t.Fatalf("at %d, %v was left behind", m.now, m.held[0])
	}
	if len(live) > 0 && m.rng.IntN(3) == 0 {
		m.unsettled = append(m.unsettled, live[m.rng.IntN(len(live))])
	}
}

func (m *model) expire() {
	m.storage.first = min(m.storage.first+LedgerID(m.rng.IntN(12)), LedgerID(len(m.storage.ledgers)+1))
	for id := range m.storage.first - 1 {
		m.storage.ledgers[id+1] = nil
	}
	m.held, m.unsettled = slices.DeleteFunc(m.held, m.gone), slices.DeleteFunc(m.unsettled, m.gone)
}

func (m *model) damage() {
	if names := slices.Sorted(maps.Keys(m.storage.snapshots)); len(names) > 0 {
		name := names[m.rng.IntN(len(names))]
		if data := m.storage.snapshots[name]; m.rng.IntN(3) > 0 {
			data[m.rng.IntN(len(data))] ^= 1 << m.rng.IntN(8)
		} else {
			delete(m.storage.snapshots, name)
		}
	}
}

func (m *model) restore() {
	for _, e := range m.unsettled {
		m.tracker.Restore(e.Ledger, roaring.BitmapOf(e.Index))
	}
	m.hold(m.unsettled...)
	m.unsettled = nil
}

func (m *model) restart() {
	if m.tracker != nil {
		m.seen = m.seen.plus(m.tracker.Stats())
	}
	m.hold(m.unsettled...)
	m.unsettled = nil
	m.restarts++
	m.options.Tag = fmt.Sprint(m.restarts)
	// Open reads in parallel, so its faults cannot come from the seeded source as it goes.
	for failAt, err := m.rng.IntN(20), errInjected; err != nil; failAt = -1 {
		var mu sync.Mutex
		m.storage.before = func(string, string) error {
			mu.Lock()
			defer mu.Unlock()
			if failAt--; failAt == 0 {
				return errInjected
			}
			return nil
		}
		m.tracker, err = Open(m.t.Context(), m.storage, m.options, pendingOf(m.held))
		m.tolerate(err)
	}
	m.storage.before = m.fault
}

// checkCount requires the count to be the list's, plus what is left of deleted ledgers.
func (m *model) checkCount() {
	all := holdings{}.addAll(m.tracker.mutable.held).addAll(m.tracker.missing)
	for _, b := range m.tracker.buckets {
		all.addAll(b.held)
		if b.snapshot != nil && len(b.head) > m.options.SegmentEntries {
			m.t.Fatalf("%d entries of one bucket are loaded", len(b.head))
		}
	}
	maps.DeleteFunc(all, func(id LedgerID, _ *roaring.Bitmap) bool { return id >= m.storage.first })
	if got, want := m.tracker.Stats().Delayed, int64(len(m.held))+all.count(); got != want {
		m.t.Fatalf("the count is %d, want %d", got, want)
	}
	if len(m.held) > 0 && m.tracker.Earliest() > m.held[0].Due {
		m.t.Fatalf("the earliest is %d, but %v is held", m.tracker.Earliest(), m.held[0])
	}
}

// finish ends the faults. The tracker must then come within its limit, drain, and leave no snapshot.
func (m *model) finish() {
	m.restart()
	m.storage.before = func(string, string) error { return nil }
	must(m.t, errors.Join(m.tracker.Seal(m.t.Context()), m.tracker.Tidy(m.t.Context())))
	if got := m.tracker.Stats().Buckets; got > m.options.MaxBuckets {
		m.t.Fatalf("%d buckets are left", got)
	}
	for m.now += 1000; len(m.held) > 0; {
		m.pop()
	}
	m.pop()
	must(m.t, m.tracker.Tidy(m.t.Context()))
	if m.checkCount(); len(m.storage.snapshots) > 0 {
		m.t.Fatalf("%d snapshots are left", len(m.storage.snapshots))
	}
}
