// Package lane writes one source shard's changes to one target shard. Package
// cursor makes its decisions, and this one carries them out.
//
// Invariant: a batch's rows and the cursor that covers them commit in one target
// transaction, so after a crash the stored cursor says where to resume.
package lane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/apply"
	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/history"
	"waybill/internal/job"
	"waybill/internal/link/share"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/schema/plan"
)

// durableEvery bounds how long the slot waits for a lane that meets no heartbeat.
const durableEvery = time.Second

// Handle is what any goroutine may use of a lane.
type Handle struct {
	Source *source.Shard
	Index  int // in the target site
	Target pg.Endpoint
	Lease  *job.Lease

	mirror   *schema.Mirror
	standing atomic.Pointer[Standing]

	carrying sync.Mutex  // the data that has no stream
	carried  bool        // at least once
	mayHold  atomic.Bool // the target may have some, which the source may no longer have
}

// Standing is a lane as of the last commit that changed its record.
type Standing struct {
	cursor.Stored
	Layout share.Layout // with the source's ranges as of the cursor
	Stuck  bool
}

// Standing returns the lane's latest. It never changes.
func (h *Handle) Standing() *Standing { return h.standing.Load() }

// Leaves lists the link's tables that hold rows, by their present names on the target.
func (h *Handle) Leaves() []schema.Leaf { return h.mirror.Leaves() }

// RuledColumns is the mirror's.
func (h *Handle) RuledColumns(table change.OID) []plan.Column { return h.mirror.RuledColumns(table) }

// OwesDDL reports that the target refused some, or that more is selected than it has.
func (h *Handle) OwesDDL() bool { return h.mirror.Owes() }

// Job reconciles the lane's target with a snapshot of its source.
func (h *Handle) Job(snapshot pg.Export) reconcile.Job {
	j := reconcile.Job{
		Source: reconcile.Side{Endpoint: h.Source.Endpoint, Snapshot: snapshot},
		Target: reconcile.Side{Endpoint: h.Target},
		Origin: h.Source.Origin(),
		Guard:  h.Lease.GuardSQL(),
		Gauge:  h.Lease.Gauge(),
	}
	if h.Source.Memory.Throttle != nil {
		j.Throttle = h.Source.Memory.Admit
	}
	return j
}

// Lane belongs to one goroutine: the one that claimed it, and from then on its
// Worker's. Its machine runs ahead of the target while a batch is built, so after
// an error the lane is closed and claimed afresh.
type Lane struct {
	*Handle
	Conn   *pgx.Conn // holds the owner's lock
	Mirror *schema.Mirror

	Preload  *Preload          // nil unless one is under way
	repaired reconcile.Outcome // at sync points, for the verification that asked

	machine *cursor.Machine
	writer  *apply.Writer
	ranges  ranges
	watch   lockWatch
	tables  map[*change.Relation]*binding
	stream  *Stream // nil until a Worker has the lane

	descriptions descriptions

	recorder  *history.Recorder    // nil unless the link keeps history
	kept      map[schema.Loss]bool // by the present change of schema
	savedIn   string               // the file of the last Saving, if it saved any row
	alignedAt time.Time            // no table that is not stale has left the stream before this

	streamedUntil time.Time // the ship time before a claim to a range took it back

	staleFor map[change.OID]int // how many reconciles each table has outlasted

	distance  distance
	floor     change.LSN // where the slot stood when the lane was judged
	undurable bool       // the target has yet to be made to flush the last commit
	durableAt time.Time
	closing   sync.Once
}

// Stored is what the lane's next commit will store. The caller must not change it, nor keep the pointer.
func (l *Lane) Stored() *cursor.Stored { return l.machine.Stored() }

// State is the lane's state, with its reason.
func (l *Lane) State() (cursor.State, string) { return l.machine.State() }

// Streams reports that a Worker has the lane.
func (l *Lane) Streams() bool { return l.stream != nil }

// Layout is the session's, with the source's ranges as of the lane's cursor.
func (l *Lane) Layout() share.Layout { return l.Source.Layout.Holding(l.ranges.live) }

// Note tells the machine of events that ask for nothing but to be stored with the next commit.
func (l *Lane) Note(events ...cursor.Event) {
	for _, e := range events {
		l.machine.Step(e)
	}
}

// Do tells the machine of an event, and carries out an action that commits outside a batch. It returns any other.
func (l *Lane) Do(ctx context.Context, e cursor.Event) (cursor.Action, error) {
	action := l.machine.Step(e)
	if action != cursor.Store && action != cursor.Restart && action != cursor.Halt {
		return action, nil
	}
	if err := l.writer.Rollback(ctx); err != nil {
		return action, err
	}
	if err := l.Store(ctx); err != nil {
		return action, err
	}
	switch now, reason := l.State(); action {
	case cursor.Restart:
		return action, fmt.Errorf("%s: %w", cmp.Or(reason, string(now)), state.ErrRestart)
	case cursor.Halt:
		if now != cursor.Held {
			now, reason = cursor.Blocked, l.Stored().Blocked
		}
		return action, &state.Halt{Spec: l.Source.Link.Spec, State: now, Reason: reason}
	}
	return action, nil
}

// Record is Do for an event whose action the caller need not know.
func (l *Lane) Record(ctx context.Context, e cursor.Event) error {
	_, err := l.Do(ctx, e)
	return err
}

// Store durably commits what is unsaved, outside a batch.
func (l *Lane) Store(ctx context.Context) error {
	l.durableAt = time.Time{}
	if err := l.writer.Apply(ctx, nil, apply.NewBatch(), l.tail()); err != nil {
		return fmt.Errorf("store the cursor on %s: %w", l.Target.Name, err)
	}
	l.committed()
	return nil
}

// tail ends each of the lane's transactions.
func (l *Lane) tail() []apply.Statement {
	key, stored, unsaved := l.Source.Key, l.Stored(), l.machine.Unsaved()
	// A cursor that a crash takes back is harmless: the slot moves only after a durable commit.
	l.undurable = !unsaved.Record && time.Since(l.durableAt) < durableEvery
	progress := state.Progress{Position: stored.Position, Durable: !l.undurable}
	if unsaved.Record {
		progress.Record = &stored.Record
		if mark, known := l.Source.Pins.Global(l.Index, stored.Landmark); known {
			progress.Global = &mark
		}
	}
	tail := []apply.Statement{key.Advance(l.Lease.Epoch(), progress)}
	if unsaved.Published {
		tail = append(tail, key.Published(stored.Published))
	}
	return tail
}

// receipt is what a commit means for others, once the target has taken it.
type receipt struct{ durable, changesRecord bool }

// sent follows the sending of each tail.
func (l *Lane) sent() receipt {
	r := receipt{durable: !l.undurable, changesRecord: l.machine.Unsaved().Record}
	l.Note(cursor.Sent{})
	l.descriptions = descriptions{}
	if r.durable {
		l.durableAt = time.Now()
	}
	return r
}

// acknowledged follows the commit of the oldest tail that was sent.
func (l *Lane) acknowledged(r receipt) {
	l.Note(cursor.Acknowledged{})
	saved := l.machine.Saved()
	if at := l.machine.Confirmable(); r.durable && l.stream != nil && at != 0 {
		l.Source.Pins.Move(l.Index, l.stream.Unseen.Bound(at), saved.Landmark)
	}
	if r.changesRecord {
		owed := l.Standing().Owes()
		l.share(saved)
		if l.stream != nil && !owed && saved.Owes() {
			l.stream.Owing()
		}
	}
}

// committed follows a commit that the lane has waited for.
func (l *Lane) committed() { l.acknowledged(l.sent()) }

func (l *Lane) share(stored *cursor.Stored) {
	now, _ := l.State()
	l.standing.Store(&Standing{*stored, l.Layout(), now == cursor.Stuck})
}

// Report shows the lane's state in status.
func (l *Lane) Report() {
	now, reason := l.State()
	if now == cursor.Blocked {
		now, reason = cursor.Isolating, "" // it is trying again, and halts if that fails
	}
	l.Lease.Report(string(now), reason)
}

// Storable makes a message safe to store on the lane's target.
func (l *Lane) Storable(message string) string { return pg.Storable(l.Conn.PgConn(), message) }

// Saving runs work with a job that first saves each row that it overwrites or deletes.
func (l *Lane) Saving(snapshot pg.Export, label string, work func(reconcile.Job) (reconcile.Outcome, error)) (outcome reconcile.Outcome, err error) {
	outcome, l.savedIn, err = l.SavingAside(snapshot, label, work)
	l.Note(cursor.Counted{RowsSaved: outcome.Saved})
	return outcome, err
}

// SavingAside is Saving for another goroutine than the lane's, which leaves the counting to the caller.
func (h *Handle) SavingAside(snapshot pg.Export, label string, work func(reconcile.Job) (reconcile.Outcome, error),
) (outcome reconcile.Outcome, file string, err error) {
	j := h.Job(snapshot)
	j.Saver = history.NewSaver(h.Source.Link.DataDir, label)
	outcome, err = work(j)
	h.logSaved(outcome, j.Saver)
	file = j.Saver.Path()
	return outcome, file, errors.Join(err, j.Saver.Close())
}

func (h *Handle) logSaved(outcome reconcile.Outcome, saver *history.Saver) {
	if outcome.Saved > 0 {
		h.Source.Log.Info("saved the target's rows before changing them", "to", h.Target.Name, "rows", outcome.Saved, "file", saver.Path())
	}
}

// Alter runs a change of schema, after which tables may have other names, or other placements.
func (l *Lane) Alter(ctx context.Context, run func() (schema.Effects, error)) (schema.Effects, error) {
	l.watch.need(ctx, l.Target)
	defer l.ForgetTables()
	effects, err := l.alter(run)
	effects.Waiting = l.nameShards(effects.Waiting)
	if err == nil && l.recorder != nil {
		err = l.recorder.Protect(ctx)
	}
	return effects, err
}

func (l *Lane) alter(run func() (schema.Effects, error)) (schema.Effects, error) {
	if !l.Source.Layout.HasPlacements() {
		return run()
	}
	before, placed := l.Leaves(), l.Stored().Placed
	effects, err := run()
	if err != nil {
		return effects, err
	}
	now := l.Source.Layout.Assignments(l.Leaves())
	for _, old := range before {
		if leaf, exists := l.Mirror.Table(old.OID); exists && placed != nil && now[leaf.Root.SQL()] != placed[old.Root.SQL()] {
			l.Note(cursor.Staled{leaf.OID})
		}
	}
	l.Note(cursor.Placed(now))
	return effects, nil
}

// ForgetTables follows anything that may have changed the target's tables, or the lane's share of them.
func (l *Lane) ForgetTables() {
	l.tables, l.descriptions = map[*change.Relation]*binding{}, descriptions{}
	l.writer.Forget()
	clear(l.kept)
}
