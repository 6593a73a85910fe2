package reader

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/link/load"
	"waybill/internal/link/source"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/task"
)

// A schema that cannot be read under this many snapshots, which takes over a minute, never will be.
const maxUnreadable = 100

// syncPoints brings a feed's lanes to one position: just after a heartbeat, or
// after exactly the transactions that a snapshot sees.
type syncPoints struct {
	source  *source.Shard
	workers []*lane.Worker
	unseen  *source.Unseen

	turn sync.Mutex // one at a time

	// The stream takes mu at each transaction's start and end. So it starts none while a snapshot is being taken.
	mu          sync.Mutex
	open        *rendezvous
	overlapping bool
}

// rendezvous is one attempt. Its heartbeat is written after its snapshot, so nothing that the snapshot sees can follow that.
type rendezvous struct {
	beat     string
	snapshot *change.Snapshot // nil to meet just after the heartbeat
	stops    []*lane.Stop
	before   change.LSN // the stops precede this position; 0 until they are placed
	noticed  bool       // by the stream
	exact    chan bool
}

// convene needs mu.
func (p *syncPoints) convene(snapshot *change.Snapshot) *rendezvous {
	p.open = &rendezvous{beat: rand.Text(), snapshot: snapshot, exact: make(chan bool, 1)}
	for _, w := range p.workers {
		p.open.stops = append(p.open.stops, w.NewStop(snapshot == nil))
	}
	return p.open
}

func (r *rendezvous) place(before change.LSN) {
	r.before = before
	for _, s := range r.stops {
		s.Worker.Inlet.Place(s)
	}
}

// release lets every stop go, reached or not.
func (r *rendezvous) release() {
	for _, s := range r.stops {
		s.Release(nil)
	}
}

// conclude needs mu.
func (p *syncPoints) conclude(exact bool) {
	p.open.exact <- exact
	p.open = nil
}

// The stream calls the next four.

// begin places the stops before the first transaction that the snapshot does not
// see. One that waits for a synchronous standby is in the log while still invisible,
// and others overtake it: then no position equals the snapshot.
//
// It reports the first transaction since a snapshot was taken.
func (p *syncPoints) begin(txn change.Txn) (pastSnapshot bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unseen.Add(txn)
	r := p.open
	if r == nil || r.snapshot == nil {
		return false
	}
	switch seen := r.snapshot.Sees(txn.XID); {
	case seen && r.before != 0:
		p.conclude(false)
	case !seen && r.before == 0:
		r.place(txn.LSN)
	}
	pastSnapshot, r.noticed = !r.noticed, true
	return pastSnapshot
}

func (p *syncPoints) end(txn change.Txn, beats []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.overlapping = false
	if p.open == nil || !slices.Contains(beats, p.open.beat) {
		return
	}
	if p.open.before == 0 {
		p.open.place(txn.LSN + 1)
	}
	p.conclude(true)
}

// beginOverlap reports whether transactions may be merged from here until end, which would leave no place for a stop.
func (p *syncPoints) beginOverlap() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.overlapping = p.open == nil || p.open.snapshot == nil
	return p.overlapping
}

// abandon is for a full queue: lanes that have stopped wait for a heartbeat which is behind it.
func (p *syncPoints) abandon() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.open != nil && p.open.before != 0 {
		p.conclude(false)
	}
}

// await returns the stops that their workers have reached, or false if the rendezvous is not exact.
// If they are to be held, it gives up on a lane that keeps the others waiting beyond patience.
func (p *syncPoints) await(ctx context.Context, r *rendezvous, patience time.Duration) (reached []*lane.Stop, exact bool, err error) {
	if _, err := p.source.Beats.Write(ctx, r.beat); err != nil {
		return nil, false, err
	}
	select {
	case exact = <-r.exact:
	case <-ctx.Done():
	}
	if !exact {
		return nil, false, context.Cause(ctx)
	}
	limited, holds := ctx, patience > 0
	if holds && len(r.stops) > 1 {
		var cancel context.CancelFunc
		limited, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	}
	for _, s := range r.stops {
		furthest, err := s.Await(limited)
		switch {
		case errors.Is(err, lane.ErrDetached):
		case err != nil, holds && furthest >= r.before:
			return nil, false, context.Cause(ctx)
		default:
			reached = append(reached, s)
		}
	}
	return reached, true, nil
}

// afterHeartbeat convenes the lanes after a new heartbeat. The caller has the turn.
func (p *syncPoints) afterHeartbeat() *rendezvous {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.convene(nil)
}

// catchUp returns the lanes once they have durably applied everything committed before the call. It holds none.
func (p *syncPoints) catchUp(ctx context.Context) ([]*lane.Handle, error) {
	p.turn.Lock()
	defer p.turn.Unlock()
	return p.catchUpInTurn(ctx)
}

func (p *syncPoints) catchUpInTurn(ctx context.Context) (lanes []*lane.Handle, err error) {
	r := p.afterHeartbeat()
	r.release()
	reached, _, err := p.await(ctx, r, 0)
	for _, s := range reached {
		lanes = append(lanes, s.Worker.Handles...)
	}
	return lanes, err
}

// syncPoint is a source snapshot, with lanes held at exactly that position.
type syncPoint struct {
	source.Snapshot
	stops []*lane.Stop

	// preloaded has the lanes that an earlier attempt has let go on. Were they let go again, a busy link might never meet.
	preloaded map[*lane.Handle]bool
}

// each has the workers run work on each of their lanes, one after another. It passes over those that have ended.
func (point *syncPoint) each(work func(*lane.Lane) error) error {
	for _, s := range point.stops {
		err := s.Hold(func(lanes []*lane.Lane) (err error) {
			for _, l := range lanes {
				err = cmp.Or(err, work(l))
			}
			return err
		})
		if err != nil && !errors.Is(err, lane.ErrDetached) {
			return err
		}
	}
	return nil
}

// at holds the lanes, brings their schemas and stale tables into line, and runs
// work. The snapshot lives on conn, and outlasts the hold. poll is as in load.Aligning.
func (p *syncPoints) at(ctx context.Context, conn *pgx.Conn, poll bool, work func(*syncPoint) error) error {
	p.turn.Lock()
	defer p.turn.Unlock()
	preloaded := map[*lane.Handle]bool{}
	for attempt, unreadable := 0, 0; ; attempt++ {
		// Catching up first keeps the snapshot young.
		if _, err := p.catchUpInTurn(ctx); err != nil {
			return err
		}
		point := &syncPoint{Snapshot: source.Snapshot{Conn: conn}, preloaded: preloaded}
		met, err := p.try(ctx, point, poll, pg.Backoff(attempt, 500*time.Millisecond, time.Minute), work)
		if met || err != nil && !errors.Is(err, schema.ErrChanged) && !pg.Locked(err) {
			return err
		}
		if errors.Is(err, schema.ErrChanged) {
			unreadable++
		}
		if unreadable == maxUnreadable {
			return &pg.UserError{What: "cannot read the schema of " + p.source.Endpoint.Name, Cause: err.Error(), Next: "try again when its DDL has ended"}
		}
		if _, err := conn.Exec(ctx, "ROLLBACK"); err != nil {
			return err
		}
		if attempt%60 == 15 {
			p.source.Log.Warn("still waiting for a snapshot that equals a position in the stream; " +
				"DDL may be running, or a commit waiting for a synchronous standby")
		}
		if err := pg.Sleep(ctx, pg.Backoff(attempt, 2*time.Millisecond, time.Second)); err != nil {
			return err
		}
	}
}

func (p *syncPoints) try(ctx context.Context, point *syncPoint, poll bool, patience time.Duration, work func(*syncPoint) error) (met bool, err error) {
	if point.Published, err = p.source.Publish(ctx, point.Conn); err != nil {
		return false, err
	}
	r, err := p.takeSnapshot(ctx, point)
	if r == nil {
		return false, err
	}
	defer r.release()
	if point.stops, met, err = p.await(ctx, r, patience); err != nil || !met {
		return false, err
	}
	if err := p.source.Describe(ctx, &point.Snapshot); err != nil {
		return false, err
	}
	var behind bool
	_ = point.each(func(l *lane.Lane) error { // which cannot fail
		behind = behind || l.Stored().Fingerprint != point.Fingerprint || len(l.Stored().Stale) > 0 || poll && l.OwesDDL()
		return nil
	})
	if behind {
		if point.Catalog, err = schema.TryDescribe(ctx, point.Conn, p.source.Link.Selection()); err != nil {
			return false, err
		}
	}
	point.align(ctx, poll)
	if preloaders := point.preloaders(); len(preloaders) > 0 {
		r.release()
		task.Each(preloaders, func(_ int, preload func(context.Context)) error {
			preload(ctx)
			return nil
		})
		return false, nil // the next attempt ends their work
	}
	return true, work(point)
}

func (point *syncPoint) preloaders() (all []func(context.Context)) {
	_ = point.each(func(l *lane.Lane) error { // which cannot fail
		if preload := load.Preloader(l, &point.Snapshot); preload != nil {
			all, point.preloaded[l.Handle] = append(all, preload), true
		}
		return nil
	})
	return all
}

// align ends the workers of the lanes for which that fails, and leaves them out of the sync point.
func (point *syncPoint) align(ctx context.Context, poll bool) {
	failures := task.Each(point.stops, func(_ int, s *lane.Stop) error {
		return s.Hold(func(lanes []*lane.Lane) error {
			return errors.Join(task.Each(lanes, func(_ int, l *lane.Lane) error {
				return load.Align(ctx, l, &point.Snapshot, load.Aligning{Poll: poll, MayPreload: !point.preloaded[l.Handle]})
			})...)
		})
	})
	var aligned []*lane.Stop
	for i, s := range point.stops {
		if failures[i] != nil {
			s.Release(failures[i])
		} else {
			aligned = append(aligned, s)
		}
	}
	point.stops = aligned
}

// takeSnapshot returns no rendezvous if the lanes have already been sent something that the snapshot lacks.
func (p *syncPoints) takeSnapshot(ctx context.Context, point *syncPoint) (r *rendezvous, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	sent := p.unseen.List()
	if point.Export, err = pg.ExportSnapshot(ctx, point.Conn); err != nil {
		return nil, err
	}
	if p.overlapping || slices.ContainsFunc(sent, func(txn change.Txn) bool { return !point.Sees(txn.XID) }) {
		return nil, nil
	}
	return p.convene(&point.Export.Snapshot), nil
}
