package link

import (
	"cmp"
	"context"
	"crypto/rand"
	"path/filepath"
	"time"

	"github.com/jackc/pgx/v5"

	"waybill/internal/capture"
	"waybill/internal/change"
	"waybill/internal/pg"
	"waybill/internal/reconcile"
	"waybill/internal/schema"
	"waybill/internal/site"
	"waybill/internal/trust"
)

// verifyIdle verifies a lane that no node owns. It owns the lane meanwhile, and applies nothing.
// With yield set, it leaves the lane to a node that is only between two sessions.
func (l *link) verifyIdle(ctx context.Context, source, target int, options VerifyOptions, yield bool) (report *reconcile.Report, err error) {
	s := newSession(newReader(l.Spec, source, true), l)
	lanes, err := s.claim(ctx, []int{target}, false)
	if err != nil {
		return nil, err
	}
	defer lanes[0].close(nil)
	err = s.source.Briefly(ctx, func(conn *pgx.Conn) (err error) {
		if yield {
			if present, err := isHeld(ctx, conn, presenceLock, l.lane(source)); err != nil || present {
				return cmp.Or(err, errNodeAbout)
			}
		}
		lanes[0].attendant.set(Stopped, "no node is running, and a verification is")
		if err := l.includeRenamed(ctx, conn); err != nil {
			return err
		}
		identity, err := pg.Identity(ctx, conn)
		if err == nil {
			s.origin, s.echoes = pg.Origin(identity), []pg.Origin{lanes[0].identity}
			s.placing, err = l.place(ctx, source, conn)
		}
		return err
	})
	if err == nil {
		err = lanes[0].loadOwnership(ctx)
	}
	if err != nil {
		return nil, err
	}
	return lanes[0].verify(ctx, idle{lanes[0]}, options, 0)
}

// idle examines a lane that stands still. It reads ahead in a copy of the slot to learn which tables are behind.
type idle struct{ *lane }

func (e idle) look(ctx context.Context, v *view) (err error) {
	if v.target, err = pg.ExportSnapshot(ctx, v.targetConn); err != nil {
		return err
	}
	v.takenAt, v.standing = time.Now(), *e.shared.Load()
	return e.lookAtSource(ctx, v)
}

func (e idle) lookAtSource(ctx context.Context, v *view) (err error) {
	if v.source, err = pg.ExportSnapshot(ctx, v.sourceConn); err != nil {
		return err
	}
	fingerprint, err := schema.Fingerprint(ctx, v.sourceConn)
	if err != nil {
		return err
	}
	v.allUnapplied = fingerprint != e.record.Fingerprint || e.needsRebuild()
	v.readAhead = func() error { return e.readAhead(ctx, v) }
	v.sequences, err = schema.ReadSequences(ctx, v.sourceConn, e.link.selection())
	return err
}

func (e idle) mend(ctx context.Context, work func(pg.Export, func(change.OID) bool) error) error {
	return e.source.With(ctx, func(conn *pgx.Conn) error {
		v := &view{sourceConn: conn}
		if err := e.lookAtSource(ctx, v); err != nil {
			return err
		}
		if err := v.learnUnapplied(); err != nil {
			return err
		}
		return work(v.source, func(table change.OID) bool { return v.allUnapplied || v.unapplied[table] })
	})
}

// readAhead lists the tables that the stream has yet to change. A stream that cannot be trusted says nothing of any.
func (e idle) readAhead(ctx context.Context, v *view) error {
	return e.source.With(ctx, func(conn *pgx.Conn) error {
		slot, err := capture.ReadSlot(ctx, conn, e.slot)
		if v.allUnapplied = !slot.Usable; err != nil || !slot.Usable {
			return err
		}
		if e.history, err = capture.ReadHistory(ctx, e.source); err != nil {
			return err
		}
		evidence, err := e.gather(ctx, conn, slot)
		if err != nil {
			return err
		}
		// Its commit flushes every transaction that the snapshot sees, so that the slot has them.
		if _, err := conn.Exec(ctx, "SET synchronous_commit = local; INSERT INTO waybill.heartbeat (id, link) VALUES ('"+rand.Text()+"', "+pg.Literal(e.key.link)+")"); err != nil {
			return err
		}
		ahead := &lookahead{lane: e.lane, view: v}
		if e.record.Snapshot != "" {
			if ahead.loaded, err = change.ParseSnapshot(e.record.Snapshot); err != nil {
				return err
			}
		}
		if v.unapplied, err = e.unstreamed(ctx, conn); err != nil {
			return err
		}
		for _, table := range e.record.Stale {
			v.unapplied[table] = true
		}
		stream := capture.Stream{
			Source: e.source, Slot: e.slot, Publication: e.link.publication(),
			SpoolDir: filepath.Join(e.spec.DataDir, "spool"), From: e.cursor.last.LSN,
		}
		if err := stream.Peek(ctx, ahead); err != nil && !passing(err) {
			return err
		} else if err != nil {
			ahead.first = nil
		}
		evidence.Listened, evidence.First = true, ahead.first
		verdict, _ := trust.Decide(e.shipped(), evidence)
		v.allUnapplied = verdict != trust.Trust || ahead.first == nil || ahead.moved
		return nil
	})
}

// unstreamed lists the link's tables that can change with no trace in the stream, such as unlogged ones.
func (e idle) unstreamed(ctx context.Context, q pg.Querier) (map[change.OID]bool, error) {
	leaves, err := listLeaves(ctx, q, e.link.selection())
	if err != nil {
		return nil, err
	}
	tables := map[change.OID]bool{}
	for _, leaf := range leaves {
		tables[leaf.OID] = true
	}
	for table := range e.published {
		delete(tables, table)
	}
	return tables, nil
}

// lookahead is a capture.Handler that notes which tables a lane would change.
type lookahead struct {
	lane   *lane
	view   *view
	loaded change.Snapshot
	first  *change.Txn
	counts bool
	moved  bool // a range has come or gone, so the lane's share is not the source's
}

func (a *lookahead) Begin(txn change.Txn) error {
	if a.first == nil {
		a.first = &txn
	}
	a.counts = !txn.Same(a.lane.cursor.last) && (a.loaded.Xmax == 0 || !a.loaded.Sees(txn.XID))
	return nil
}

func (a *lookahead) Change(c change.Change) error {
	switch rel := c.Relation; {
	case rel.Schema != "waybill" && a.counts:
		a.view.unapplied[rel.OID] = true
	case a.counts && inserts(c, site.BarrierTable):
		a.moved = true
	case rel.Schema == "waybill" && rel.Name == pg.MarkerTable.Name:
		a.counts = a.counts && !a.lane.isEcho(c)
	}
	return nil
}

func (a *lookahead) Commit() error { return nil }
func (a *lookahead) Idle() error   { return nil }
