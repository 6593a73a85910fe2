package reader

import (
	"context"
	"errors"
	"slices"

	"waybill/internal/change"
	"waybill/internal/link/lane"
	"waybill/internal/link/source"
	"waybill/internal/link/state"
	"waybill/internal/pg"
	"waybill/internal/schema"
	"waybill/internal/serial"
	"waybill/internal/site"
)

// intake is the stream's handler. It takes Waybill's own rows out of each
// transaction, and gives the rest to the router. It belongs to the stream's goroutine.
type intake struct {
	ctx    context.Context
	source *source.Shard
	points *syncPoints
	router *router
	out    *lane.Fanout

	txn     change.Txn // as the lanes know it
	current marks
	overlap overlap
}

// marks is what a transaction's own rows have said of it.
type marks struct {
	begun   bool   // it has had a change
	echo    bool   // it came from one of the link's targets, and must not go back
	moving  bool   // it is a range move's copy or clean-up
	beat    string // the id of the link's heartbeat in it
	barrier *serial.Barrier
}

func newIntake(ctx context.Context, f *feed, lanes []*lane.Lane) *intake {
	out := &lane.Fanout{Full: f.points.abandon}
	for _, w := range f.workers {
		out.Inlets = append(out.Inlets, w.Inlet)
	}
	return &intake{
		ctx: ctx, source: f.source, points: f.points, out: out,
		router: newRouter(f.source, out, lanes, &f.unsupplied), overlap: newOverlap(f.source, lanes),
	}
}

// Begin implements capture.Handler.
func (in *intake) Begin(txn change.Txn) error {
	in.current = marks{}
	if !in.overlap.active {
		in.txn = txn
	}
	if pastSnapshot := in.points.begin(txn); pastSnapshot {
		in.router.forget()
	}
	return nil
}

// Change implements capture.Handler.
func (in *intake) Change(c change.Change) error {
	if in.overlap.active {
		if err := in.overlap.admit(c, c.Size()); err != nil {
			return err
		}
	}
	return in.take(&in.current, c)
}

func (in *intake) take(m *marks, c change.Change) error {
	first := !m.begun
	m.begun = true
	switch rel := c.Relation; {
	case rel.Schema != "waybill" && m.echo:
		return nil
	case rel.Schema != "waybill":
		return in.router.route(in.ctx, in.txn, c, m.moving)
	case rel.Name == pg.MarkerTable.Name:
		if first {
			m.echo, m.moving = in.source.IsEcho(c), source.OriginOf(c) == pg.OriginMove
		}
		return nil
	case state.Inserts(c, state.HeartbeatTable):
		beat, err := state.DecodeHeartbeat(c)
		if err != nil || beat.Link != in.source.Link.ID {
			return err
		}
		m.beat = beat.ID
	case state.Inserts(c, site.BarrierTable):
		if err := in.readBarrier(m, c); err != nil {
			return err
		}
	case c.Op != change.Insert, (m.echo || m.moving) && rel.Name == schema.LogTable.Name:
		return nil
	case rel.Name == schema.LogTable.Name:
		in.router.forget()
	}
	return in.out.Send(in.ctx, in.txn, lane.EveryShard, c)
}

// readBarrier relies on the column being text, which is the same in binary.
func (in *intake) readBarrier(m *marks, c change.Change) error {
	values, at := c.New.Values(nil), c.Relation.Index(site.BarrierColumn)
	if at < 0 || at >= len(values) || m.barrier != nil {
		return errors.New("waybill.barriers has lost a column, or one transaction wrote two barriers")
	}
	b, err := serial.ParseBarrier(values[at].Data)
	if err == nil && slices.ContainsFunc(in.source.Link.From.Placements, func(p site.Placement) bool { return p.Name == b.Placement }) {
		m.barrier = &b
	}
	return err
}

// Commit implements capture.Handler.
func (in *intake) Commit() error {
	beat := in.current.beat
	if in.overlap.active {
		if beat != "" {
			in.overlap.beats = append(in.overlap.beats, beat)
		}
		return nil
	}
	delete(in.overlap.awaited, beat)
	return in.end(in.current.barrier, beat)
}

func (in *intake) end(barrier *serial.Barrier, beats ...string) error {
	if err := in.out.End(in.ctx, in.txn, barrier); err != nil {
		return err
	}
	in.points.end(in.txn, beats)
	return nil
}

// Idle implements capture.Handler.
func (in *intake) Idle() error {
	in.out.Wake()
	return nil
}
