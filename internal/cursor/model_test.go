package cursor

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"waybill/internal/change"
	"waybill/internal/serial"
	"waybill/internal/trust"
)

// world is a source, a slot, a target and one lane between them, with none of the I/O.
// Its methods are what can happen, and do with each action what package lane does.
type world struct {
	// The source.
	log      []txn
	clock    int // never goes back, so a restored source's transactions have other times
	slot     change.LSN
	poisoned map[string]bool // rows that the target rejects

	// The target: what a crash of its server leaves, and what it shows.
	durable, target contents
	saved           map[string]bool // rows that were set aside or saved before a fork removed them

	// The lane, which is nil while no process owns it.
	m       *Machine
	batch   []string // rows in its open transaction
	flights []flight // sent, and yet to be answered
	next    int      // in the log
	skip    bool     // a user has asked to skip
	gateway serial.Verdict
}

type txn struct {
	change.Txn
	row     string // "" for a heartbeat or a barrier
	beat    string
	barrier bool
}

// flight is a batch that was sent ahead. The target has it already, unless it or an earlier one was refused.
type flight struct {
	rows             []string
	durable, refused bool
}

type contents struct {
	rows   map[string]int
	stored Stored
}

func (c contents) clone() contents { return contents{maps.Clone(c.rows), c.stored} }

const firstXID = 100

func newWorld() *world {
	empty := contents{rows: map[string]int{}, stored: Stored{Record: Record{Phase: New}}}
	return &world{durable: empty, target: empty.clone(), poisoned: map[string]bool{}, saved: map[string]bool{}, gateway: serial.Go}
}

func position(index int) change.LSN { return change.LSN(10 * (index + 1)) }

func (w *world) append(t txn) txn {
	w.clock++
	t.Txn = change.Txn{XID: uint32(firstXID + len(w.log)), LSN: position(len(w.log)), Time: time.Unix(int64(w.clock), 0)}
	w.log = append(w.log, t)
	return t
}

func (w *world) write(row string) { w.append(txn{row: row}) }
func (w *world) beat() txn        { return w.append(txn{beat: fmt.Sprint("beat ", w.clock)}) }

// snapshotAt sees the first n transactions.
func snapshotAt(n int) change.Snapshot {
	return change.Snapshot{Xmin: change.XID(firstXID + n), Xmax: change.XID(firstXID + n)}
}

func (w *world) sourceRows() (rows []string) {
	for _, t := range w.log {
		if t.row != "" {
			rows = append(rows, t.row)
		}
	}
	return rows
}

func (w *world) kill() { w.m, w.batch, w.flights = nil, nil, nil }

func (w *world) crashTarget() {
	w.kill()
	w.target = w.durable.clone()
}

func (w *world) loseSlot() {
	w.kill()
	w.slot = position(len(w.log)) - 1
}

// restore takes the source, with its slot, back to its first n transactions.
func (w *world) restore(n int) {
	w.kill()
	w.log, w.slot = w.log[:n], min(w.slot, position(n)-1)
}

// commit stores the batch with the cursor. The slot follows only a durable one.
func (w *world) commit(durably bool) {
	w.settle()
	w.send(durably, false)
	w.land()
}

// send is the first half of commit.
func (w *world) send(durably, refused bool) {
	unsaved := w.m.Unsaved()
	refused = refused || slices.ContainsFunc(w.flights, func(f flight) bool { return f.refused })
	f := flight{rows: w.batch, durable: durably || unsaved.Record, refused: refused}
	w.batch, w.flights = nil, append(w.flights, f)
	w.m.Step(Sent{})
	if refused {
		return
	}
	for _, row := range f.rows {
		w.target.rows[row]++
	}
	if w.target.stored.Position = w.m.Stored().Position; unsaved.Record {
		w.target.stored = *w.m.Stored()
	}
	if f.durable {
		w.durable = w.target.clone()
	}
}

// land takes the answer to the oldest flight. Those that were refused join the batch again.
func (w *world) land() {
	if f := w.flights[0]; !f.refused {
		w.m.Step(Acknowledged{})
		if w.flights = w.flights[1:]; f.durable {
			w.slot = max(w.slot, w.m.Confirmable())
		}
		return
	}
	w.m.Step(Returned{})
	for _, f := range w.flights {
		w.batch = append(w.batch, f.rows...)
	}
	w.flights = nil
}

func (w *world) settle() {
	for len(w.flights) > 0 {
		w.land()
	}
}

// do carries out the actions that commit outside a batch.
func (w *world) do(e Event) Action {
	action := w.m.Step(e)
	if action == Store || action == Restart || action == Halt {
		if len(w.flights) > 0 {
			panic(fmt.Sprintf("%T asks for a rollback while a batch is in flight", e))
		}
		w.batch = nil
		w.commit(true)
	}
	if action == Restart || action == Halt {
		w.kill()
	}
	return action
}

// start claims the lane, which makes its predecessor's commits durable, and judges the slot.
func (w *world) start() {
	w.beat()
	w.durable, w.batch = w.target.clone(), nil
	w.m, _ = Start(w.target.stored) // it wrote the snapshot's text itself
	w.next = slices.IndexFunc(w.log, func(t txn) bool { return t.LSN >= w.slot })
	w.do(Judged{Source: trust.Seat{Addresses: []string{"east"}}, Evidence: trust.Evidence{
		Read: true, SlotUsable: true, SlotStart: w.slot,
		History:      trust.History{Cluster: "c", Timeline: 1, End: position(len(w.log) - 1)},
		HasHeartbeat: slices.ContainsFunc(w.log, func(t txn) bool { return t.beat != "" && t.beat == w.target.stored.Heartbeat }),
	}})
}

// load is a first copy or a recovery, which is killed after some of its steps unless they are many.
func (w *world) load(steps int) {
	rows, snapshot := w.sourceRows(), snapshotAt(len(w.log))
	after := w.beat()
	mark := Landmark{Cluster: "c", Timeline: 1, Heartbeat: after.beat, Horizon: snapshot.Xmin}
	before := *w.m.Stored()
	for i, step := range []func(){
		func() { w.do(Anchored(mark)) },
		func() { w.reconcile(rows, before) },
		func() {
			w.do(Reconciled{})
			w.do(Loaded{Snapshot: snapshot, Landmark: mark, Until: snapshot.Xmax + 1})
			w.do(Matched{Fingerprint: "schema"})
		},
	} {
		if i == steps {
			w.kill()
			return
		}
		step()
	}
}

// reconcile goes by digest after a fork. Otherwise it trusts the horizon, and adds only the rows past it.
func (w *world) reconcile(rows []string, before Stored) {
	if before.Forked {
		for row := range w.target.rows {
			w.saved[row] = true
		}
		clear(w.target.rows)
	}
	maps.DeleteFunc(w.target.rows, func(row string, _ int) bool { return !slices.Contains(rows, row) })
	for _, t := range w.log {
		owed := before.Forked || before.Phase != Ready || before.Owes() || change.XID(t.XID) >= before.Horizon
		if owed && slices.Contains(rows, t.row) {
			w.target.rows[t.row] = 1
		}
	}
}

// deliver gives the lane the stream's next transaction.
func (w *world) deliver() Action {
	t := w.log[w.next]
	treatment := w.do(Began{Txn: t.Txn, SkipAsked: w.skip})
	if treatment == Restart {
		return treatment
	}
	ended, action := Ended{Txn: t.Txn}, Proceed
	switch {
	case treatment == Ignore:
		w.next++
		return treatment
	case t.beat != "":
		action = w.do(Beat{ID: t.beat, Snapshot: snapshotAt(w.next + 1)})
	case treatment == Cover:
	case t.barrier:
		w.settle()
		action = w.do(MetBarrier{Kind: serial.Open, Decision: serial.Decision{Verdict: w.gateway, Reason: "its last owner is behind"}})
	case treatment == SetAside:
		w.saved[t.row], w.skip, ended.SetAside = true, false, 1
	case w.poisoned[t.row]:
		w.settle()
		return w.do(Rejected{At: t.LSN, Reason: "the target rejects " + t.row})
	case !w.m.Stored().IsStale(1):
		w.batch, ended.Applied = append(w.batch, t.row), 1
	}
	if action == Restart {
		return action
	}
	// Even a lane that ignored Wait must not get past the barrier.
	switch w.do(ended) {
	case Wait:
		return Wait
	case Commit:
		w.commit(false)
	}
	w.next++
	return treatment
}

// align is a sync point at the lane's position, which reconciles its one table.
func (w *world) align() {
	w.commit(false)
	for _, t := range w.log {
		if t.row != "" && t.LSN <= w.m.Stored().Last.LSN {
			w.target.rows[t.row] = 1
		}
	}
	w.do(Reconciled{})
	w.do(Matched{Fingerprint: "schema"})
}

// breach describes how the target breaks the lane's rules, or is "".
func (w *world) breach() string {
	stored := w.target.stored
	for row, n := range w.target.rows {
		if n > 1 {
			return row + " was applied twice"
		}
	}
	if w.m != nil && len(w.flights) == 0 && !w.m.Unsaved().Record && !reflect.DeepEqual(w.m.Stored().Record, stored.Record) {
		return "the target lacks a change of the record, and no commit will bring it"
	}
	forked := !slices.ContainsFunc(w.log, func(t txn) bool { return t.beat != "" && t.beat == stored.Heartbeat }) ||
		stored.Last.XID != 0 && !slices.ContainsFunc(w.log, func(t txn) bool { return t.Same(stored.Last) })
	if forked {
		return "" // the next session must notice, which converge checks
	}
	for _, t := range w.log {
		missing := t.row != "" && w.target.rows[t.row] == 0 && !w.saved[t.row]
		switch {
		case missing && t.LSN <= stored.Last.LSN && !stored.NeedsLoad() && !stored.Owes():
			return fmt.Sprintf("the cursor is at %s, past %s", stored.Last.LSN, t.row)
		case missing && !t.Time.After(stored.ShipTime) && !stored.Forked:
			return "the ship time vouches for " + t.row
		}
	}
	return ""
}

func (w *world) String() string {
	now, reason := State("stopped"), ""
	if w.m != nil {
		now, reason = w.m.State()
	}
	text := fmt.Sprint(now, " ", slices.Sorted(maps.Keys(w.target.rows)))
	if reason != "" {
		text += ": " + reason
	}
	return text
}
