package link

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"waybill/internal/change"
)

// stop is a place in a queue where an applier waits to be released.
type stop struct {
	applier  *applier
	durable  bool
	arrived  chan struct{}
	released chan struct{}
	failure  error // ends the applier; set before the release
}

// meeting brings a feed's lanes to one position: just after a heartbeat, or
// after exactly the transactions that a snapshot sees. The heartbeat is written
// after the snapshot, so nothing that the snapshot sees can follow it.
type meeting struct {
	beat     string
	snapshot *change.Snapshot
	stops    []*stop
	placed   bool
	before   change.LSN // the stops precede this position
	exact    chan bool
	leaving  sync.Once
}

func (f *feed) newMeeting(snapshot *change.Snapshot) *meeting {
	m := &meeting{beat: rand.Text(), snapshot: snapshot, exact: make(chan bool, 1)}
	for _, a := range f.appliers {
		m.stops = append(m.stops, &stop{applier: a, durable: snapshot == nil, arrived: make(chan struct{}), released: make(chan struct{})})
	}
	return m
}

// meetBefore places the stops before the first transaction that the snapshot
// does not see. One that waits for a synchronous standby is in the log while
// still invisible, and others overtake it: then no position equals the snapshot.
func (f *feed) meetBefore(txn change.Txn) {
	switch m := f.meeting; {
	case m.snapshot == nil:
	case m.placed && m.snapshot.Sees(txn.XID):
		f.endMeeting(false)
	case !m.placed && !m.snapshot.Sees(txn.XID):
		m.place(txn.LSN)
	}
}

func (f *feed) meetAfter(beat change.Txn) {
	if !f.meeting.placed {
		f.meeting.place(beat.LSN + 1)
	}
	f.endMeeting(true)
}

func (m *meeting) place(before change.LSN) {
	m.placed, m.before = true, before
	for _, s := range m.stops {
		s.applier.queue.offer(entry{stop: s})
	}
}

func (f *feed) endMeeting(exact bool) {
	f.meeting.exact <- exact
	f.meeting = nil
}

// await returns the stops that their appliers have reached, or false if the
// meeting is not exact. It also gives up on a lane that keeps the others held beyond patience.
func (f *feed) await(ctx context.Context, m *meeting, patience time.Duration) (reached []*stop, exact bool, err error) {
	if _, err := f.beats.write(ctx, m.beat); err != nil {
		return nil, false, err
	}
	select {
	case exact = <-m.exact:
	case <-ctx.Done():
		return nil, false, context.Cause(ctx)
	}
	var late <-chan time.Time
	holds := patience > 0
	if holds && len(m.stops) > 1 {
		late = time.After(patience)
	}
	for _, s := range m.stops {
		if !exact {
			break
		}
		select {
		case <-s.arrived:
			reached = append(reached, s)
			// After a restart a lane can be ahead of the stream.
			exact = !holds || !slices.ContainsFunc(s.applier.lanes, func(l *lane) bool { return l.cursor.last.LSN >= m.before && l.cursor.last.XID != 0 })
		case <-s.applier.ended:
		case <-late:
			exact = false
		case <-ctx.Done():
			return nil, false, context.Cause(ctx)
		}
	}
	return reached, exact, nil
}

// leave releases every stop, reached or not.
func (m *meeting) leave() {
	m.leaving.Do(func() {
		for _, s := range m.stops {
			close(s.released)
		}
	})
}

func (f *feed) convene(m *meeting) {
	f.gate.Lock()
	defer f.gate.Unlock()
	f.meeting = m
}

// reach returns the lanes once they have durably applied everything committed before the call. It holds none.
func (f *feed) reach(ctx context.Context) ([]*lane, error) {
	m := f.newMeeting(nil)
	m.leave()
	f.convene(m)
	reached, _, err := f.await(ctx, m, 0)
	return lanesAt(reached), err
}

func lanesAt(stops []*stop) []*lane {
	var lanes []*lane
	for _, s := range stops {
		lanes = append(lanes, s.applier.lanes...)
	}
	return lanes
}

// unseen lists the transactions that a feed has passed on, and that no
// heartbeat's snapshot has yet shown to be visible on the source.
type unseen struct {
	mu   sync.Mutex
	txns []change.Txn
}

func (u *unseen) add(txn change.Txn, latest *change.Snapshot) {
	if !latest.Sees(txn.XID) {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.txns = append(u.txns, txn)
	}
}

func (u *unseen) list() []change.Txn {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Clone(u.txns)
}

// bound keeps the slot from passing such a transaction: a recovery's snapshot would miss it too.
func (u *unseen) bound(at change.LSN, latest *change.Snapshot) change.LSN {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.txns = slices.DeleteFunc(u.txns, func(txn change.Txn) bool { return latest.Sees(txn.XID) }); len(u.txns) > 0 {
		return min(at, u.txns[0].LSN)
	}
	return at
}
