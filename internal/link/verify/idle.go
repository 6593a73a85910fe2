package verify

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/cursor"
	"waybill/internal/link/lane"
	"waybill/internal/link/share"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/publish"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/sequence"
	"waybill/internal/site"
)

var (
	errNodeAbout = errors.New("a node is about to claim the lane")
	errUnapplied = errors.New("the target has changes yet to apply")
)

// runIdle verifies a lane that no node owns. It owns the lane meanwhile, and applies nothing.
// With yield set, it leaves the lane to a node that is only between two sessions.
func runIdle(ctx context.Context, link *state.Link, from, to int, options state.VerifyOptions, yield bool) (*reconcile.Report, error) {
	s := source.New(link, from, source.NewMemory(link.Spec, true))
	lanes, err := lane.Claim(ctx, s, []int{to}, false)
	if err != nil {
		return nil, err
	}
	l := lanes[0]
	defer lane.Close(nil, l)
	err = s.Endpoint.Briefly(ctx, func(conn *pgx.Conn) error {
		if yield {
			if announced, err := s.Key.Announced(ctx, conn); err != nil || announced {
				return cmp.Or(err, errNodeAbout)
			}
		}
		l.Lease.Report(state.Stopped, "no node is running, and a verification is")
		// It applies nothing, so it compares renamed tables without storing that they are followed.
		err := publish.RequireNames(ctx, conn, link.Publication(), link.Selection())
		if renamed, ok := errors.AsType[*publish.RenamedError](err); ok {
			link.Followed, err = slices.Concat(link.Followed, renamed.Patterns), nil
		}
		if err != nil {
			return err
		}
		entry, err := state.ReadRegistration(ctx, conn, link.ID)
		if err != nil {
			return err
		}
		return s.Locate(ctx, conn, entry)
	})
	if err != nil {
		return nil, err
	}
	if err := l.ReadRanges(ctx); err != nil {
		return nil, err
	}
	return verifier{lane: l.Handle, still: idle{l}, options: options}.run(ctx)
}

// idle is a lane that stands still. It reads ahead in a copy of the slot to learn which tables are behind.
type idle struct{ lane *lane.Lane }

func (e idle) look(ctx context.Context, in *instant) (err error) {
	if in.target, err = pg.ExportSnapshot(ctx, in.targetConn); err != nil {
		return err
	}
	in.takenAt, in.standing = time.Now(), e.lane.Standing()
	return e.lookAtSource(ctx, in)
}

func (e idle) lookAtSource(ctx context.Context, in *instant) (err error) {
	if in.source, err = pg.ExportSnapshot(ctx, in.sourceConn); err != nil {
		return err
	}
	fingerprint, err := schema.Fingerprint(ctx, in.sourceConn)
	if err != nil {
		return err
	}
	s, stored := e.lane.Source, e.lane.Stored()
	in.schemaUnapplied = fingerprint != stored.Fingerprint || stored.NeedsLoad()
	in.allUnapplied = in.schemaUnapplied
	in.readAhead = func() error {
		return s.Endpoint.With(ctx, func(conn *pgx.Conn) error { return readAhead(ctx, conn, s, stored, in) })
	}
	in.sequences, err = sequence.Read(ctx, in.sourceConn, s.Link.Selection())
	return err
}

func (e idle) hold(ctx context.Context, work func(*lane.Lane, pg.Export, func(change.OID) bool) error) error {
	return e.lane.Source.Endpoint.With(ctx, func(conn *pgx.Conn) error {
		in := &instant{sourceConn: conn}
		if err := e.lookAtSource(ctx, in); err != nil {
			return err
		}
		if err := in.learnUnapplied(); err != nil {
			return err
		}
		return work(e.lane, in.source, func(table change.OID) bool { return in.allUnapplied || in.unapplied[table] })
	})
}

// readAhead lists the tables that the stream has yet to change. A stream that cannot be trusted says nothing of any.
func readAhead(ctx context.Context, conn *pgx.Conn, s *source.Shard, stored *cursor.Stored, in *instant) error {
	in.allUnapplied = true
	slot, err := capture.ReadSlot(ctx, conn, s.Slot)
	if err != nil || !slot.Usable {
		return err
	}
	if s.History, err = capture.ReadHistory(ctx, s.Endpoint); err != nil {
		return err
	}
	evidence, err := s.Evidence(ctx, conn, stored.Heartbeat)
	if err != nil {
		return err
	}
	evidence.SlotUsable, evidence.SlotStart = true, slot.Confirmed
	// Its commit flushes every transaction that the snapshot sees, so that the slot has them.
	beats, err := state.OpenHeartbeats(ctx, s.Endpoint, s.Key.Link)
	if err != nil {
		return err
	}
	defer beats.Close()
	if _, err := beats.Write(ctx, rand.Text()); err != nil {
		return err
	}

	// Stale tables are behind already, and unlogged ones can change with no trace in the stream.
	leaves, err := share.ListLeaves(ctx, conn, s.Link.Selection())
	if err != nil {
		return err
	}
	in.unapplied = map[change.OID]bool{}
	for _, leaf := range leaves {
		if _, published := stored.Published[leaf.OID]; !published || stored.IsStale(leaf.OID) {
			in.unapplied[leaf.OID] = true
		}
	}
	// The lane's own machine, on a copy of its position, says what the lane would do with each transaction.
	ahead := &lookahead{source: s, unapplied: in.unapplied}
	if ahead.machine, err = cursor.Start(*stored); err != nil {
		return err
	}
	ahead.machine.Step(cursor.Judged{Evidence: evidence, Source: s.Seat})
	stream := s.Stream()
	stream.From = stored.Last.LSN
	err = stream.Peek(ctx, ahead)
	if state.Passing(err) {
		return nil
	}
	in.allUnapplied = !ahead.heard || ahead.moved || ahead.machine.Stored().NeedsLoad()
	return err
}

// lookahead is a capture.Handler that notes which tables a lane would change.
type lookahead struct {
	source    *source.Shard
	machine   *cursor.Machine
	unapplied map[change.OID]bool

	heard  bool // some transaction
	counts bool // the present one would be applied
	moved  bool // a range has come or gone, so the lane's share is not the source's
}

func (a *lookahead) Begin(txn change.Txn) error {
	a.heard, a.counts = true, a.machine.Step(cursor.Began{Txn: txn}) == cursor.Apply
	return nil
}

func (a *lookahead) Change(c change.Change) error {
	switch rel := c.Relation; {
	case !a.counts:
	case rel.Schema != "waybill":
		a.unapplied[rel.OID] = true
	case state.Inserts(c, site.BarrierTable):
		a.moved = true
	case rel.Name == pg.MarkerTable.Name:
		a.counts = !a.source.IsEcho(c)
	}
	return nil
}

func (a *lookahead) Commit() error { return nil }
func (a *lookahead) Idle() error   { return nil }
